"""The programs that take a batch of float sequences to its loss, or to its right answers."""

import math
from collections.abc import Callable

import numpy as np

from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.float_model import HeadModel
from mamba_rt.nn.stack import ForwardContext, Recompute

SCALARS = 4  # int32 words ahead of the positions: the dropout seed and the loss's weight


class _Feed:
    """Where a batch's inputs lie on the device."""

    def __init__(self, model: HeadModel, shape: tuple[int, int]) -> None:
        self.ops = ops = model.ops
        self.x = ops.zeros((math.prod(shape), model.first.weight.value.shape[1]), ops.dtype)
        self._words = ops.zeros((SCALARS + math.prod(shape),), np.int32)
        self.seed, self.weight, positions = self._parts(self._words)
        self.positions = positions.reshape(*shape)

    def write(self, x: np.ndarray, positions: np.ndarray, weight: float = 1.0, seed: int = 0) -> None:
        words = np.zeros(self._words.shape, np.int32)
        for part, values in zip(self._parts(words), (seed, weight, positions.ravel()), strict=True):
            part[:] = values
        self.ops.write(self._words, words)
        self.ops.write(self.x, x)

    def _parts(self, words: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return words[:2].view(np.uint64), words[2:SCALARS].view(self.ops.wide)[:1], words[SCALARS:]


class HeadLossProgram:
    """What `LossProgram` is to a language model."""

    def __init__(
        self,
        model: HeadModel,
        shape: tuple[int, int],
        loss_scale: Tensor = None,
        dropout: bool = False,
        recompute: Recompute = "none",
        state: Carry = Carry(),
        d_state: Carry = Carry(),
        then: Callable[[], None] = lambda: None,
    ) -> None:
        ops, feed = self.ops, self._feed = model.ops, _Feed(model, shape)
        steps, outputs = math.prod(shape), model.last.weight.value.shape[0]
        self._targets = (
            ops.zeros((steps,), np.int32) if model.head.classifies else ops.zeros((steps, outputs), ops.wide)
        )
        batch, targets = Batch(feed.positions, backward=loss_scale is not None, packed=True), self._targets
        run = ForwardContext(batch, state, d_state, seed=feed.seed if dropout else None, recompute=recompute)

        def program() -> Tensor:
            losses = model.losses(feed.x, targets, feed.weight, loss_scale, run)
            then()
            return losses

        self.program = ops.compile(program)

    def __call__(
        self, x: np.ndarray, targets: np.ndarray, positions: np.ndarray, weight: float = 1.0, seed: int = 0
    ) -> Callable[[], np.ndarray]:
        self._feed.write(x, positions, weight, seed)
        self.ops.write(self._targets, targets)
        return self.ops.fetch(self.program())


class HitsProgram:
    """For classification. Calling its result waits for whether each step's likeliest class is its target."""

    def __init__(self, model: HeadModel, shape: tuple[int, int], state: Carry) -> None:
        ops, feed = self.ops, self._feed = model.ops, _Feed(model, shape)
        self.program = ops.compile(
            lambda: model.outputs(feed.x, ForwardContext(Batch(feed.positions, packed=True), state))
        )

    def __call__(self, x: np.ndarray, targets: np.ndarray, positions: np.ndarray) -> Callable[[], np.ndarray]:
        self._feed.write(x, positions)
        logits = self.ops.fetch(self.program())
        return lambda: logits().argmax(axis=1) == targets.ravel()
