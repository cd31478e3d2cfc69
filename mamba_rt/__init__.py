"""Train and run Mamba models.

These names, `mamba_rt.operators` and `mamba_rt.harness` are the public API; other submodules are private.
"""

from mamba_rt.backbone import Backbone, BackboneState, Stepper
from mamba_rt.errors import MambaError
from mamba_rt.model import Model, load
from mamba_rt.serving.reply import Piece
from mamba_rt.serving.state import State

__all__ = ["Backbone", "BackboneState", "MambaError", "Model", "Piece", "State", "Stepper", "load"]
