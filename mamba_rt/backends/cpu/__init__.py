"""The compiled CPU backend: the reference, with its hot ops replaced by the kernels of `kernels/cpu/`."""

from mamba_rt.backends.cpu.attention import Attention
from mamba_rt.backends.cpu.layers import Layers
from mamba_rt.backends.cpu.linear import Linear
from mamba_rt.backends.cpu.mamba1 import Mamba1
from mamba_rt.backends.cpu.mamba2 import Mamba2
from mamba_rt.backends.cpu.mamba3 import Mamba3
from mamba_rt.backends.cpu.training import Training


class CompiledBackend(Linear, Layers, Mamba1, Mamba2, Mamba3, Attention, Training):
    pass
