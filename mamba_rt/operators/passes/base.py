"""What every pass does with its arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor

GOING_ON = 8  # the position of a first token that follows a state: far enough for any filter to see all of that
Named = tuple[tuple[str, Array], ...]  # None for an array that is absent


class Pass(ABC):
    """A forward and a backward pass, which never write their arrays.

    A GPU may run the two apart. It then keeps what `forward` leaves for `backward`, but runs `load` again, so `load`
    is the place for whatever is cheaper to make again than to keep.
    """

    SAVES = True  # whether `backward` needs anything from `forward`

    def __init__(self, ops: ExtraOps, named: Named, settings: tuple, trains: bool = True) -> None:
        self.ops, self.trains = ops, trains
        self.arrays = {name: array for name, array in named if array is not None}
        self.gradients: dict[str, Tensor] = {}  # by their arrays' names
        self._parameters: dict[str, Parameter] = {}
        self.load(*settings)

    @classmethod
    def outputs(cls, ops: ExtraOps, named: Named, settings: tuple) -> Sequence[Tensor]:
        return cls(ops, named, settings, trains=False).forward()

    @classmethod
    def all_gradients(cls, ops: ExtraOps, named: Named, settings: tuple, d_outputs: Sequence[Array]) -> list[Tensor]:
        made = cls(ops, named, settings)
        if cls.SAVES:
            made.forward()
        return made.differentiate(*d_outputs)

    def differentiate(self, *d_outputs: Array) -> list[Tensor]:
        """The gradients of the float arrays that are present, in order."""
        for name, parameter in self._parameters.items():
            self.gradients[name] = parameter.grad = self.ops.blank(parameter.value.shape, self.ops.wide)
        self.backward(*d_outputs)
        return [self.gradients[name] for name in self.arrays if name != "resets"]

    @abstractmethod
    def load(self, *settings: Any) -> None: ...

    @abstractmethod
    def forward(self) -> Sequence[Tensor]: ...

    @abstractmethod
    def backward(self, d_out: Array, *d_rest: Array) -> None:
        """Fills `gradients`. Those of the outputs after the first may all be left out, and then read as zeros."""

    def as_rows(self, array: Array) -> Tensor:
        """Activations, whose first two axes are the sequence and the token."""
        return self.ops.as_rows(array, len(array.shape) - 2)

    def rows(self, name: str) -> Tensor:
        return self.as_rows(self.arrays[name]) if name in self.arrays else None

    def d_rows(self, name: str) -> Tensor:
        if name not in self.arrays:
            return None
        ops, (sequences, length, *rest) = self.ops, self.arrays[name].shape
        width = math.prod(rest)
        new = ops.empty if width % 8 else ops.unpadded  # the second needs no copy to become a result
        self.gradients[name] = new((sequences * length, width), ops.dtype)
        return self.gradients[name]

    def weights(self, name: str, zeros: int = 0) -> Parameter:
        """So many zeros stand in for an absent array."""
        ops = self.ops
        value = ops.as_weights(self.arrays[name]) if name in self.arrays else ops.blank((zeros,), ops.wide)
        return self._parameters.setdefault(name, Parameter(value))

    def optional(self, name: str) -> Parameter | None:
        return self.weights(name) if name in self.arrays else None

    def projection(self, name: str) -> Parameter:
        """A linear layer's weights, in the activations' type."""
        return self._parameters.setdefault(name, Parameter(self.typed(self.arrays[name], self.ops.dtype)))

    def typed(self, array: Array, dtype: Any) -> Tensor:
        """An array whose last axis becomes the columns, in this type."""
        matrix = self.ops.as_rows(array, 1)
        if matrix.dtype == dtype:
            return matrix
        self.ops.convert(converted := self.ops.empty(matrix.shape, dtype), matrix)
        return converted


class SequencePass(Pass):
    """Its arrays are `x`, and perhaps `resets` and an initial `state`. Its first setting asks for the final state."""

    def __init__(self, ops: ExtraOps, named: Named, settings: tuple, trains: bool = True) -> None:
        arrays, self.returns_state = dict(named), settings[0]
        self.goes_on = arrays.get("state") is not None
        shape = arrays["x"].shape[:2]
        positions = ops.count_positions(ops.matrix(arrays.get("resets")), shape, GOING_ON if self.goes_on else 0)
        decodes = shape[1] == 1 and self.goes_on and self.returns_state and not trains
        self.batch = Batch(positions, "decode" if decodes else "train", backward=trains)
        super().__init__(ops, named, settings[1:], trains)

    def carried(self, state: Array) -> Tensor:
        return None if state is None else self.ops.as_rows(state, len(state.shape) - 1)

    def new_state(self, width: int, wanted: bool) -> Tensor:
        return self.ops.empty((self.batch.sequences, width), self.ops.wide) if wanted else None

    def carry(self, width: int) -> Carry:
        return Carry(self.carried(self.arrays.get("state")), self.new_state(width, self.returns_state))

    def d_carry(self, width: int, d_final: Array = None) -> Carry:
        self.gradients["state"] = self.new_state(width, self.goes_on)
        return Carry(self.gradients["state"], self.carried(d_final))

    def with_state(self, out: Tensor, state: Carry) -> list[Tensor]:
        return [out, state.final] if self.returns_state else [out]
