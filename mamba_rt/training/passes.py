"""The program that takes one batch to its loss and, when learning, to gradients."""

from collections.abc import Callable

import numpy as np

from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.lm import LanguageModel, LossInputs
from mamba_rt.nn.stack import ForwardContext, Recompute
from mamba_rt.utils.sizes import round_up

SCALARS = 4  # int32 words ahead of the tokens: the dropout seed and the loss's weight


class LossProgram:
    """For batches of one shape. Given a `loss_scale`, it also adds to the gradients, with dropout if asked.

    `then` may add ops to the end of the program.
    """

    def __init__(
        self,
        model: LanguageModel,
        shape: tuple[int, int],
        loss_scale: Tensor = None,
        dropout: bool = False,
        recompute: Recompute = "none",
        state: Carry = Carry(),
        d_state: Carry = Carry(),
        capacity: int = 0,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        self.ops, self.shape, self.learning = model.ops, shape, loss_scale is not None
        # Everything that a batch brings lies in one buffer, so that it takes one copy.
        self._inputs = self.ops.zeros((SCALARS + 4 * round_up(shape[0] * shape[1], 4),), np.int32)
        seed, weight, tokens, targets, order, positions = self._parts(self._inputs)
        lesson = LossInputs(tokens, targets, order, weight, loss_scale)
        batch = Batch(positions.reshape(*shape), backward=self.learning, packed=True)
        run = ForwardContext(batch, state, d_state, capacity, seed if dropout else None, recompute)
        self._packed = np.zeros(self._inputs.shape, np.int32)
        self._host_parts, self._one_document = self._parts(self._packed), np.tile(np.arange(shape[1]), shape[0])

        def program() -> Tensor:
            losses = model.losses(lesson, run)
            then()
            return losses

        self.program = self.ops.compile(program)

    def __call__(
        self,
        tokens: np.ndarray,
        targets: np.ndarray,
        positions: np.ndarray | None = None,
        weight: float = 1.0,
        seed: int = 0,
    ) -> Callable[[], np.ndarray]:
        """Starts the batch. Calling the result waits for each token's loss.

        The gradient is that of `weight` times their sum. Without `positions`, each row is one document.
        """
        order = np.argsort(tokens, axis=None, kind="stable") if self.learning else 0
        given = seed, weight, tokens, targets, order, self._one_document if positions is None else positions
        for part, values in zip(self._host_parts, given, strict=True):
            part[:] = values.ravel() if isinstance(values, np.ndarray) else values
        self.ops.write(self._inputs, self._packed)
        return self.ops.fetch(self.program())

    def _parts(self, packed: Tensor) -> list[Tensor]:
        rows = packed[SCALARS:].reshape(4, (packed.shape[0] - SCALARS) // 4)
        scalars = [packed[:2].view(np.uint64), packed[2:4].view(self.ops.wide)[:1]]
        return scalars + [rows[index][: self.shape[0] * self.shape[1]] for index in range(4)]
