"""The language model: an embedding, the stack and a head."""

from dataclasses import dataclass

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn import dragon, init
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig, prepare
from mamba_rt.nn.parameters import Parameters, Role, Scope
from mamba_rt.nn.stack import ForwardContext
from mamba_rt.nn.trunk import trunk

LOSS_BLOCK = 8192  # tokens whose logits exist at one time


@dataclass(frozen=True)
class LossInputs:
    """The tensors that a loss is computed from. The first three hold an int32 for each token."""

    tokens: Tensor
    targets: Tensor  # -1 where there is no loss
    order: Tensor  # the stable argsort of the tokens
    weight: Tensor  # of each token's loss in the gradient
    loss_scale: Tensor


class LanguageModel:
    def __init__(
        self, ops: Backend, config: ModelConfig, training: bool = False, finetune: FinetuneConfig = EVERYTHING
    ) -> None:
        self.ops, self.config = ops, config
        scope, shape = Scope({}), (config.padded_vocab_size, config.d_model)
        self.embedding = self.head = scope.declare("backbone.embedding.weight", shape, Role.MATRIX, init.normal(0.02))
        self.stack = trunk(ops, config, scope.within("backbone"))
        if not config.tie_embeddings:
            first = dragon.first_weights(*shape) if config.is_dragon else init.uniform(config.d_model**-0.5)
            self.head = scope.declare("lm_head.weight", shape, Role.MATRIX, first)
        prepare(finetune, scope.entries, self.stack, ends=[self.embedding, self.head])
        self.parameters = Parameters(ops, scope.entries, training)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.ops.embed(tokens, self.embedding)

    def features(self, tokens: Tensor, ctx: ForwardContext) -> Tensor:
        return self.stack.forward(self.embed(tokens), ctx)[0]

    def logits(self, tokens: Tensor, ctx: ForwardContext) -> Tensor:
        """In the wide type, over the padded vocabulary."""
        return self.ops.linear(self.features(tokens, ctx), self.head, wide=True)

    def losses(self, lesson: LossInputs, ctx: ForwardContext) -> Tensor:
        """Each token's loss. If the batch asks for a backward pass, also adds to the parameters' gradients."""
        ops, learning = self.ops, ctx.batch.backward
        features, kept = self.stack.forward(self.embed(lesson.tokens), ctx)
        losses, d_features = ops.empty(lesson.tokens.shape, ops.wide), ops.empty(features.shape, ops.dtype)
        for first in range(0, features.shape[0], LOSS_BLOCK):
            block = slice(first, first + LOSS_BLOCK)
            logits = ops.linear(features[block], self.head)
            weight = lesson.weight if learning else None
            ops.cross_entropy(losses[block], logits, lesson.targets[block], weight, lesson.loss_scale)
            if learning:
                ops.linear_backward(logits, features[block], self.head, dx=d_features[block])
        if learning:
            d_embedded = self.stack.backward(kept, d_features, ctx)
            if self.embedding.grad is not None:
                ops.embed_backward(d_embedded, lesson.tokens, lesson.order, self.embedding)
        return losses
