"""The model on float inputs, for regression, classification and `Backbone`: a trunk between two linear layers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.inputs import Field, Inputs
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig, prepare
from mamba_rt.nn.formats import choose_formats
from mamba_rt.nn.layers import Linear
from mamba_rt.nn.parameters import Parameters, Scope
from mamba_rt.nn.trunk import trunk
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count


@dataclass(frozen=True)
class HeadConfig:
    task: Literal["regression", "classification", "forecast"] | None = None  # None: a language model
    per: Literal["step", "sequence"] = "step"  # a sequence's answer is the output at its last step
    inputs: Count | None = None  # None: as in the data
    outputs: Count | None = None  # values or classes
    horizon: Count | None = None  # steps that a forecast looks ahead

    def __post_init__(self) -> None:
        if not self.task and (self.per != "step" or self.inputs or self.outputs):
            raise MambaError("missing key 'head.task': say forecast, regression or classification")
        if self.horizon and self.task != "forecast":
            raise MambaError("'head.horizon' goes with head.task=forecast")

    @property
    def classifies(self) -> bool:
        return self.task == "classification"


class FloatModel:
    """Without `inputs` or `outputs`, that linear layer is left out and the model takes or gives `d_model` values."""

    def __init__(
        self,
        ops: Backend,
        config: ModelConfig,
        inputs: int | None,
        outputs: int | None,
        finetune: FinetuneConfig = EVERYTHING,
    ) -> None:
        if (config.embedding_multiplier, config.logits_multiplier) != (1, 1):
            raise MambaError("'model.embedding_multiplier' and 'model.logits_multiplier' are only for language models")
        self.ops, self.config, scope = ops, config, Scope({})
        self.inputs, self.outputs = inputs or config.d_model, outputs or config.d_model
        self.input_dtype = ops.dtype if inputs else ops.wide
        self.first = Linear(ops, scope.within("input"), inputs, config.d_model, bias=True) if inputs else None
        self.stack = trunk(ops, config, scope.within("backbone"))
        self.last = Linear(ops, scope.within("output"), config.d_model, outputs, bias=True) if outputs else None
        choose_formats(ops, config, scope.entries, None)
        prepare(ops, config, finetune, scope.entries, ends=[each.weight for each in (self.first, self.last) if each])
        self.parameters = Parameters(ops, scope.entries, training=True)

    def input_fields(self, tokens: int) -> dict[str, Field]:
        return {"x": ((tokens, self.inputs), self.input_dtype)}

    def embed(self, x: Tensor) -> Tensor:
        first = self.first
        return self.ops.linear(x, first.weight, first.bias, wide=True) if first else self._copy(x, self.ops.wide)

    def embed_backward(self, inputs: Inputs, d_embedded: Tensor) -> Tensor:
        """The gradient of x."""
        return self.first.backward(inputs["x"], self._copy(d_embedded, self.ops.dtype)) if self.first else d_embedded

    def read_out(self, features: Tensor) -> Tensor:
        last = self.last
        return self.ops.linear(features, last.weight, last.bias, wide=True) if last else features

    def read_out_backward(self, features: Tensor, d_outputs: Tensor) -> Tensor:
        last = self.last
        return self.ops.linear_backward(d_outputs, features, last.weight, last.bias) if last else d_outputs

    def cross_entropy(
        self, features: Tensor, targets: Tensor, weights: Tensor, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self.last
        return self.ops.cross_entropy(features, self.last.weight, self.last.bias, targets, weights, loss_scale)

    def _copy(self, x: Tensor, dtype: np.dtype) -> Tensor:
        made = self.ops.empty(x.shape, dtype)
        self.ops.convert(made, x)
        return made
