"""Train and run Mamba models.

These names, `mamba_rt.operators` and `mamba_rt.harness` are the public API; other submodules are private.
"""

from mamba_rt.api.backbone import Backbone, BackboneState, Stepper
from mamba_rt.api.model import Model, load
from mamba_rt.engine.output import Piece
from mamba_rt.engine.state import State
from mamba_rt.utils.errors import MambaError

__all__ = ["Backbone", "BackboneState", "MambaError", "Model", "Piece", "State", "Stepper", "load"]
