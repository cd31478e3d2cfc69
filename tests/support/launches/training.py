from families import config_of
from mamba_rt.backends import with_fp8
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram


def record(backend):
    ops = backend("bf16")
    net = LanguageModel(with_fp8(ops, "fp8") if ops.device.target.hopper else ops, config_of("mamba2-130m"), True)
    LossProgram(net, (16, 2048), Optimizer(net.parameters, OptimConfig(method="muon")).loss_scale)
