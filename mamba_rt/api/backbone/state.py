"""What a backbone remembers of some sequences."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mamba_rt.api.backbone import arrays
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.utils.errors import MambaError

LAP = 1 << 29


class BackboneState:
    """A row of `values` for each sequence, and the tokens that each has read since it began. No call changes it."""

    def __init__(self, values: Any, lengths: ArrayLike) -> None:
        counts = arrays.on_host(lengths, "lengths")
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts.astype(np.int64) < 0).any():
            raise MambaError("'lengths' must hold a whole number from 0 up for each sequence")
        self._values = values if hasattr(values, "__dlpack__") else arrays.on_host(values, "values")
        self._lengths = counts.astype(np.int64)

    def __len__(self) -> int:
        return len(self._lengths)

    def __repr__(self) -> str:
        return f"<BackboneState of {len(self)} sequences, after up to {self._lengths.max(initial=0)} tokens>"

    @property
    def values(self) -> np.ndarray:
        """Read from the device, if they lie there."""
        return _read_only(arrays.on_host(self._values, "values"))

    @property
    def lengths(self) -> np.ndarray:
        return _read_only(self._lengths)

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the values where they lie."""
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._values.__dlpack_device__()


class StateRules:
    """Which states a backbone carries. Their values are compact rows of its `StateLayout`."""

    def __init__(self, network: FloatModel, capacity: int | None) -> None:
        self.ops, self.capacity, layout = network.ops, capacity or 0, network.stack.layout
        self._grows, self._rotates = layout.grows, network.config.rotates_by_position
        self._why_stateless = None
        if network.config.bidirectional:
            self._why_stateless = "bidirectional layers read whole sequences, so they carry no state and take no steps"
        elif layout.grows and not capacity:
            self._why_stateless = "attention layers carry a state only if the backbone is given a 'capacity'"
        self.size = 0 if self._why_stateless else layout.width(self.capacity, compact=True)

    def require_state(self) -> None:
        if self._why_stateless:
            raise MambaError(self._why_stateless)

    def unpack(self, state: BackboneState, sequences: int) -> tuple[Any, np.ndarray]:
        """The values, as `ops.take` takes them, and the lengths."""
        self.require_state()
        if not isinstance(state, BackboneState):
            raise MambaError(f"'state' must be a BackboneState, not {type(state).__name__}")
        if len(state) != sequences:
            raise MambaError(f"the state has {len(state)} sequences, and the inputs have {sequences}")
        return arrays.floats(self.ops, state._values, "state.values", (sequences, self.size)), state._lengths

    def check_room(self, lengths: np.ndarray) -> None:
        if self._grows and (longest := lengths.max()) > self.capacity:
            raise MambaError(f"a sequence of {longest} tokens does not fit the state's 'capacity' of {self.capacity}")
        if self._rotates and lengths.max() >= 2 * LAP:
            raise MambaError(f"with this 'model.dragon.position', a sequence must have fewer than {2 * LAP:,} tokens")


def next_positions(lengths: np.ndarray) -> np.ndarray:
    """Fit for 32 bits however long a loop runs. Mamba layers cannot tell late positions that lie a lap apart."""
    return np.minimum(lengths, LAP + lengths % LAP)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
