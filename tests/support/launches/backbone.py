import threading

from families import config_of
from mamba_rt.api.backbone.passes import ArrayPasses
from mamba_rt.api.backbone.state import StateRules
from mamba_rt.api.backbone.stepper import Stepper
from mamba_rt.nn.float_model import FloatModel


def record(backend):
    def parts(**changes):
        network = FloatModel(backend("bf16"), config_of("mamba2-130m", **changes), 24, 6)
        return network, StateRules(network, None)

    Stepper(*parts(), 4, threading.RLock())
    ArrayPasses(*parts(bidirectional=True), (4, 256), continues=False, learning=True)
