"""The programs that take whole sequences of one shape forward and, when learning, back."""

from typing import Any

import numpy as np

from mamba_rt.api.backbone import arrays
from mamba_rt.api.backbone.network import Network
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.stack import ForwardContext

SEED_WORDS = 4  # ahead of the positions, which they keep aligned


class Passes:
    """When learning, it holds one forward pass's activations until the next."""

    def __init__(self, network: Network, shape: tuple[int, int], continues: bool, learning: bool) -> None:
        ops, tokens = network.ops, shape[0] * shape[1]
        self.network, self.ops, self.shape = network, ops, shape

        def state(wanted: bool) -> Tensor:
            return ops.zeros((shape[0], network.state_size), ops.wide) if wanted and network.state_size else None

        self._words = ops.zeros((SEED_WORDS + tokens,), np.int32)
        self._x = x = ops.zeros((tokens, network.inputs), network.input_dtype)
        self._state = Carry(state(continues), state(True))
        self._d_state = Carry(state(continues and learning), state(learning))
        batch = Batch(self._words[SEED_WORDS:].reshape(*shape), backward=learning, packed=True)
        seed = self._words[:2].view(np.uint64) if learning else None
        run = ForwardContext(batch, self._state, self._d_state, network.capacity, seed, closed=True)
        saved: list[Any] = []

        def forward() -> Tensor:
            y, kept = network.forward(x, run)
            saved[:] = [kept] if learning else []
            return y

        if learning:
            self._dy = dy = ops.zeros((tokens, network.outputs), ops.dtype)
            self._forward, self._backward = ops.compile_halves(forward, lambda: network.backward(saved.pop(), dy, run))
        else:
            self._forward = ops.compile(forward)

    def forward(self, x: Any, initial: Any, positions: np.ndarray, seed: int = 0) -> tuple[Any, Any]:
        """The outputs, and the final state's values, which stay on the device."""
        ops, final = self.ops, self._state.final
        ops.write(self._words, np.concatenate([np.array([seed, 0], np.uint64).view(np.int32), positions.ravel()]))
        ops.take(self._x, x)
        if initial is not None:
            ops.take(self._state.initial, initial)
        y = arrays.result(ops, self._forward(), (*self.shape, self.network.outputs), like=x)
        return y, None if final is None else ops.give(final, final.shape)

    def backward(self, dy: Any, d_final: Any) -> tuple[Any, Any]:
        """The gradients of the inputs and of the initial state's values."""
        ops, d_initial = self.ops, self._d_state.initial
        ops.take(self._dy, dy)
        if d_final is not None:
            ops.take(self._d_state.final, d_final)
        elif self._d_state.final is not None:
            ops.clear(self._d_state.final)
        dx = arrays.result(ops, self._backward(), (*self.shape, self.network.inputs), like=dy)
        return dx, None if d_initial is None else arrays.result(ops, d_initial, d_initial.shape, like=dy)
