"""Train and run Mamba models.

These names and the modules `operators`, `pytorch` and `harness` are the public API; other submodules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from mamba_rt.api.backbone import Backbone, BackboneState, Stepper
    from mamba_rt.api.engine import Engine
    from mamba_rt.api.grpo import grpo
    from mamba_rt.api.model import Model, load
    from mamba_rt.api.trainer import Trainer
    from mamba_rt.engine.output import Output, Piece
    from mamba_rt.engine.request import SamplingParams
    from mamba_rt.engine.state import State

__all__ = [
    "Backbone",
    "BackboneState",
    "Engine",
    "MambaError",
    "Model",
    "Output",
    "Piece",
    "SamplingParams",
    "State",
    "Stepper",
    "Trainer",
    "grpo",
    "load",
]

# These are imported on first use, so that the commands can catch Ctrl-C before the slow imports begin.
_MODULES = {
    "Backbone": "api.backbone",
    "BackboneState": "api.backbone",
    "Stepper": "api.backbone",
    "Model": "api.model",
    "load": "api.model",
    "Trainer": "api.trainer",
    "grpo": "api.grpo",
    "Engine": "api.engine",
    "Output": "engine.output",
    "Piece": "engine.output",
    "SamplingParams": "engine.request",
    "State": "engine.state",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
