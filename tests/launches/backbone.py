from families import config_of
from mamba_rt.backbone.network import Network, Settings
from mamba_rt.backbone.passes import Passes
from mamba_rt.backbone.stepper import Stepper
from mamba_rt.optim import OptimConfig


def record(backend):
    def network(**changes):
        return Network(backend("bf16"), Settings(config_of("mamba2-130m", **changes), 24, 6, None, OptimConfig(), 0))

    Stepper(network(), 4)
    Passes(network(bidirectional=True), (4, 256), continues=False, learning=True)
