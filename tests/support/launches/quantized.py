import numpy as np

from families import config_of
from mamba_rt.backends.interface.quantized import Layout
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.runner import Room
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.quantization import layouts_for


def record(backend):
    net = LanguageModel(
        backend("bf16"),
        config_of("mamba2", d_model=2560, n_layer=1),
        choose_layouts=lambda shapes: layouts_for(shapes, "int4"),
    )
    Loop(net, Room.full(1, 64)).decoder.step()

    experts = LanguageModel(
        backend("bf16"), config_of("moe-wide"), choose_layouts=lambda shapes: layouts_for(shapes, "int4")
    )
    Loop(experts, Room.full(2, 64)).decoder.step()

    ops = net.ops
    for format, rows in ("fp8", 1), ("int8", 2048):
        weight = ops.quantized(Layout.of(format, (2560, 5120), np.arange(5120) % 40))
        x = ops.empty((rows, 5120), ops.dtype)
        ops.compile(lambda x=x, weight=weight: ops.quantized_linear(x, weight))
        ops.compile(lambda weight=weight: ops.dequantize(weight))
