"""Hands the caller's arrays to the programs for one shape, and their results back."""

from typing import Any

import numpy as np

from mamba_rt.api.backbone import arrays
from mamba_rt.api.backbone.state import StateRules
from mamba_rt.backends.interface.runtime import Carry, Tensor
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.training.passes import Carried, OutputPrograms


class ArrayPasses:
    def __init__(
        self, network: FloatModel, rules: StateRules, shape: tuple[int, int], continues: bool, learning: bool
    ) -> None:
        self.network, self.ops, self.shape = network, network.ops, shape

        def state(wanted: bool) -> Tensor:
            return self.ops.zeros((shape[0], rules.size), self.ops.wide) if wanted and rules.size else None

        self._state = Carry(state(continues), state(True))
        self._d_state = Carry(state(continues and learning), state(learning))
        carried = Carried(self._state, self._d_state, rules.capacity, compact=True)
        self._programs = OutputPrograms(network, shape, learning, carried)

    def forward(self, x: Any, initial: Any, positions: np.ndarray, seed: int = 0) -> tuple[Any, Any]:
        """The outputs, and the final state's values, which stay on the device."""
        ops, final = self.ops, self._state.final
        arrays.feed(ops, self._programs.inputs, x, seed=seed, positions=positions)
        if initial is not None:
            ops.take(self._state.initial, initial)
        y = arrays.result(ops, self._programs.forward(), (*self.shape, self.network.outputs), like=x)
        return y, None if final is None else ops.give(final, final.shape)

    def backward(self, dy: Any, d_final: Any) -> tuple[Any, Any]:
        """The gradients of the inputs and of the initial state's values."""
        ops, d_initial = self.ops, self._d_state.initial
        ops.take(self._programs.d_outputs, dy)
        if d_final is not None:
            ops.take(self._d_state.final, d_final)
        elif self._d_state.final is not None:
            ops.clear(self._d_state.final)
        dx = arrays.result(ops, self._programs.backward(), (*self.shape, self.network.inputs), like=dy)
        return dx, None if d_initial is None else arrays.result(ops, d_initial, d_initial.shape, like=dy)
