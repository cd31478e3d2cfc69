"""Train and run Mamba models. The names here are the whole public API; every submodule is private."""

from mamba_rt.errors import MambaError
from mamba_rt.model import Model, State, load

__all__ = ["MambaError", "Model", "State", "load"]
