"""The stack on float inputs, for a loss or a control loop of the caller's own. docs/backbone.md describes it."""

from mamba_rt.api.backbone.backbone import Backbone
from mamba_rt.api.backbone.state import BackboneState
from mamba_rt.api.backbone.stepper import Stepper

__all__ = ["Backbone", "BackboneState", "Stepper"]
