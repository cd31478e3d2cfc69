"""The kernels of one decode step, as planned for an H100 in bf16. A lost fusion changes no result, so it shows here."""

import pytest

from mamba_rt.backends import planning_backend
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.runner import Room
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.quantization import layouts_for
from mamba_rt.utils import schema

LAYERS = 2
KEYS = {
    "mamba1": {"layers": ["mamba1"]},
    "mamba2": {},
    "mamba3": {"layers": ["mamba3"]},
    "attention": {"layers": ["attention"], "attention": {"rotary_emb_dim": 64, "d_conv": 4}},
    "mlp": {"d_intermediate": 2048},
}
# A layer's kernels. With one sequence, each GEMV takes in the norm before it and the convolution after it.
ALONE = {
    "mamba1": "gemv_fused gemv_fused mamba1_step gemv_fused",
    "mamba2": "gemv_fused mamba2_step gemv_fused",
    "mamba3": "gemv_fused mamba3_step gemv_fused",
    "attention": "gemv_fused rotate attention_step_spans attention_step gemv_fused",
    "mlp": "gemv_fused mamba2_step gemv_fused gemv_fused gate gemv_fused",
}
BATCHED = {
    "mamba1": "add_norm {gemm} conv_step {gemm} mamba1_step {gemm}",
    "mamba2": "add_norm {gemm} conv_step mamba2_step gated_norm {gemm}",
    "mamba3": "add_norm {gemm} mamba3_step {gemm}",
    "attention": "add_norm {gemm} conv_step rotate attention_step_spans attention_step {gemm}",
    "mlp": "add_norm {gemm} conv_step mamba2_step gated_norm {gemm} add_norm {gemm} gate {gemm}",
}
each_batch = pytest.mark.parametrize(("sequences", "gemm"), [(16, "gemm_small_m_hopper"), (128, "gemm_wgmma")])
each_format = pytest.mark.parametrize("format", ["int8", "fp8", "int4"])


def decode_kernels(family, sequences, format=None):
    ops = planning_backend("bf16")
    ops.reserve = lambda advice: None
    config = schema.build(ModelConfig, {"d_model": 768, "n_layer": LAYERS, "vocab_size": 50277, **KEYS[family]})
    net = LanguageModel(ops, config, choose_layouts=lambda shapes: layouts_for(shapes, format) if format else {})
    return [launch.name for launch in Loop(net, Room.full(sequences, 1024)).decoder.step().launches]


def step_of(layer, head):
    return ["embed", *layer.split() * LAYERS, *head.split(), "sample"]


@pytest.mark.parametrize("family", KEYS)
def test_one_sequence(family):
    assert decode_kernels(family, 1) == step_of(ALONE[family], "gemv_fused")


@each_batch
@pytest.mark.parametrize("family", KEYS)
def test_a_batch(family, sequences, gemm):
    assert decode_kernels(family, sequences) == step_of(BATCHED[family].format(gemm=gemm), f"add_norm {gemm}")


@each_format
def test_one_sequence_with_quantised_weights(format):
    layer = "quantized_gemv_fused mamba2_step quantized_gemv_fused"
    assert decode_kernels("mamba2", 1, format) == step_of(layer, "gemv_fused")


@each_batch
@each_format
def test_a_batch_with_quantised_weights(format, sequences, gemm):
    layer = BATCHED["mamba2"].format(gemm="quantized_gemm")
    assert decode_kernels("mamba2", sequences, format) == step_of(layer, f"add_norm {gemm}")
