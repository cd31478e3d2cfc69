"""The language model: an embedding, the stack and a head."""

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.inputs import Field, Inputs
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn import dragon, init
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig, prepare
from mamba_rt.nn.formats import AdapterRanks, ChooseLayouts, choose_formats
from mamba_rt.nn.layers import times
from mamba_rt.nn.parameters import Parameters, Role, Scope
from mamba_rt.nn.trunk import trunk
from mamba_rt.utils.errors import MambaError


class LanguageModel:
    def __init__(
        self,
        ops: Backend,
        config: ModelConfig,
        training: bool = False,
        finetune: FinetuneConfig = EVERYTHING,
        choose_layouts: ChooseLayouts | None = None,
        adapter_ranks: AdapterRanks | None = None,
    ) -> None:
        if config.bidirectional:
            raise MambaError("'model.bidirectional' would let a language model see the tokens that it is to predict")
        self.ops, self.config, self.outputs = ops, config, config.padded_vocab_size
        scope, shape = Scope({}), (config.padded_vocab_size, config.d_model)
        self.embedding = self.head = scope.declare("backbone.embedding.weight", shape, Role.MATRIX, init.normal(0.02))
        self.stack = trunk(ops, config, scope.within("backbone"))
        if not config.tie_embeddings:
            first = dragon.first_weights(*shape) if config.is_dragon else init.uniform(config.d_model**-0.5)
            self.head = scope.declare("lm_head.weight", shape, Role.MATRIX, first)
        choose_formats(ops, config, scope.entries, choose_layouts, adapter_ranks)
        prepare(ops, config, finetune, scope.entries, ends=[self.embedding, self.head])
        self.parameters = Parameters(ops, scope.entries, training)

    def input_fields(self, tokens: int) -> dict[str, Field]:
        """`x` holds the ids, and `order` their stable argsort."""
        return {"order": ((tokens,), np.int32), "x": ((tokens,), np.int32)}

    def embed(self, x: Tensor) -> Tensor:
        return times(self.ops, self.config.embedding_multiplier, self.ops.embed(x, self.embedding))

    def embed_backward(self, inputs: Inputs, d_embedded: Tensor) -> None:
        if self.embedding.grad is not None:
            d_embedded = times(self.ops, self.config.embedding_multiplier, d_embedded)
            self.ops.embed_backward(d_embedded, inputs["x"], inputs["order"], self.embedding)

    def features(self, tokens: Tensor, ctx: ForwardContext) -> Tensor:
        return self.stack.forward(self.embed(tokens), ctx)[0]

    def read_out(self, features: Tensor) -> Tensor:
        """The logits, in the wide type, over the padded vocabulary."""
        return self.ops.linear(times(self.ops, self.config.logits_multiplier, features), self.head, wide=True)

    def read_out_backward(self, features: Tensor, d_outputs: Tensor) -> Tensor:
        scaled = times(self.ops, self.config.logits_multiplier, features)
        return times(self.ops, self.config.logits_multiplier, self.ops.linear_backward(d_outputs, scaled, self.head))

    def cross_entropy(
        self, features: Tensor, targets: Tensor, weights: Tensor, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        ops, multiplier = self.ops, self.config.logits_multiplier
        losses, d_scaled = ops.cross_entropy(
            times(ops, multiplier, features), self.head, None, targets, weights, loss_scale
        )
        return losses, None if d_scaled is None else times(ops, multiplier, d_scaled)
