from families import config_of
from mamba_rt.api.backbone.network import Network
from mamba_rt.api.backbone.passes import Passes
from mamba_rt.api.backbone.stepper import Stepper
from mamba_rt.checkpoint.backbone import Settings
from mamba_rt.optim.adamw import OptimConfig


def record(backend):
    def network(**changes):
        return Network(backend("bf16"), Settings(config_of("mamba2-130m", **changes), 24, 6, None, OptimConfig(), 0))

    Stepper(network(), 4)
    Passes(network(bidirectional=True), (4, 256), continues=False, learning=True)
