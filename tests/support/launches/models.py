import numpy as np

from families import SMALL, WIDE, config_of
from mamba_rt.backends.interface.runtime import Carry
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.passes import Shape
from mamba_rt.engine.runner import Room, Runner
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import Carried, LossProgram


def record(backend):
    for dtype, cases in (("bf16", WIDE + SMALL), ("f32", WIDE[-1:])):
        for case in cases:
            net = LanguageModel(backend(dtype), config_of(case, dropout=0.1), training=True)
            loss_scale = Optimizer(net.parameters, OptimConfig()).loss_scale
            LossProgram(net, (16, 2048), loss_scale, dropout=True)
            carry = Carry(*(net.ops.zeros((1, net.stack.layout.width(64)), np.float32) for _ in range(2)))
            LossProgram(net, (1, 8192), loss_scale, carried=Carried(carry, carry, 64))
            Runner(net, Room.full(1, 64)).program(Shape(1, 64, aligned=False, scored=True))
            Runner(net, Room.full(8, 2048)).program(Shape(8, 2048))
            for slots in (1, 2):
                Loop(net, Room.full(slots, 64)).decoder.all_programs()
