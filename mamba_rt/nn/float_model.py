"""Regression and classification on float inputs. The parameters are those of a `Backbone` with the same sizes."""

from dataclasses import dataclass
from typing import Literal

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import FinetuneConfig, prepare
from mamba_rt.nn.layers import Linear
from mamba_rt.nn.parameters import Parameters, Scope
from mamba_rt.nn.stack import ForwardContext
from mamba_rt.nn.trunk import trunk
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count


@dataclass(frozen=True)
class HeadConfig:
    task: Literal["regression", "classification"] | None = None  # None: a language model
    per: Literal["step", "sequence"] = "step"  # a sequence's answer is the output at its last step
    inputs: Count | None = None  # None: as in the data
    outputs: Count | None = None  # values or classes

    def __post_init__(self) -> None:
        if not self.task and (self.per != "step" or self.inputs or self.outputs):
            raise MambaError("missing key 'head.task': say regression or classification")

    @property
    def classifies(self) -> bool:
        return self.task == "classification"


class HeadModel:
    def __init__(self, ops: Backend, config: ModelConfig, head: HeadConfig, finetune: FinetuneConfig) -> None:
        assert head.inputs and head.outputs
        self.ops, self.config, self.head, scope = ops, config, head, Scope({})
        self.first = Linear(ops, scope.within("input"), head.inputs, config.d_model, bias=True)
        self.stack = trunk(ops, config, scope.within("backbone"), causal=False)
        self.last = Linear(ops, scope.within("output"), config.d_model, head.outputs, bias=True)
        prepare(finetune, scope.entries, self.stack, ends=[self.first.weight, self.last.weight])
        self.parameters = Parameters(ops, scope.entries, training=True)

    def embed(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.first.weight, self.first.bias, wide=True)

    def outputs(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """In the wide type."""
        return self._wide_outputs(self.stack.forward(self.embed(x), ctx)[0])

    def losses(self, x: Tensor, targets: Tensor, weight: Tensor, loss_scale: Tensor, ctx: ForwardContext) -> Tensor:
        """Each target's loss. If the batch asks for a backward pass, also adds to the parameters' gradients."""
        ops, weight = self.ops, weight if ctx.batch.backward else None
        features, kept = self.stack.forward(self.embed(x), ctx)
        losses = ops.empty(targets.shape, ops.wide)
        if self.head.classifies:
            d_outputs = self.last.forward(features)  # logits, until their gradient replaces them
            ops.cross_entropy(losses, d_outputs, targets, weight, loss_scale)
        else:
            d_outputs = ops.squared_error(losses, self._wide_outputs(features), targets, weight, loss_scale)
        if ctx.batch.backward:
            d_embedded = ops.empty(features.shape, ops.dtype)
            ops.convert(d_embedded, self.stack.backward(kept, self.last.backward(features, d_outputs), ctx))
            self.first.backward(x, d_embedded)
        return losses

    def _wide_outputs(self, features: Tensor) -> Tensor:
        return self.ops.linear(features, self.last.weight, self.last.bias, wide=True)
