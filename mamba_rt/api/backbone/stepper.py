"""One token at a time. With NumPy arrays a step is one upload, one graph and one download."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mamba_rt.api.backbone import arrays
from mamba_rt.api.backbone.network import Network
from mamba_rt.api.backbone.state import BackboneState, check_room, next_positions, unpack
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.stack import ForwardContext
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import round_up


class Stepper:
    """Made by `Backbone.stepper`. Its state stays on the device, and each step changes it in place."""

    def __init__(self, network: Network, sequences: int) -> None:
        if network.why_stateless:
            raise MambaError(network.why_stateless)
        ops = self._ops = network.ops
        self._network, self._lengths = network, np.zeros(sequences, np.int64)

        input_words = round_up(sequences * network.inputs * network.input_dtype.itemsize, 16) // 4
        self._host_words = np.zeros(round_up(sequences, 4) + input_words, np.int32)
        self._words = ops.zeros(self._host_words.shape, np.int32)
        self._host_positions, self._host_x = self._parts(self._host_words)
        self._positions, self._x = positions, x = self._parts(self._words)

        self._opened = opened = ops.zeros((sequences, sum(network.stack.state_widths(network.capacity))), ops.wide)
        self._closed = closed = ops.zeros((sequences, network.state_size), ops.wide)
        run = ForwardContext(Batch(positions), Carry(opened, opened), capacity=network.capacity)
        self._step = ops.compile(lambda: network.forward(x, run)[0])
        self._close = ops.compile(lambda: network.close(closed, opened, positions))
        self._reopen = ops.compile(lambda: network.reopen(opened, closed))

    def step(self, x: Any, resets: ArrayLike | None = None) -> Any:
        """The outputs (sequences, outputs) for x (sequences, inputs). A sequence starts afresh where `resets` holds."""
        ops, network, lengths = self._ops, self._network, self._lengths
        x = arrays.floats(ops, x, "x", self._x.shape)
        if resets is not None:
            lengths = np.where(arrays.flags(resets, "resets", lengths.shape), 0, lengths)
        check_room(network, after := lengths + 1)
        self._host_positions[:, 0] = next_positions(lengths)
        if isinstance(x, np.ndarray):
            self._host_x[...] = x
            ops.write(self._words, self._host_words)
        else:
            ops.write(self._positions, self._host_positions)
            ops.take(self._x, x)
        y = self._step()
        self._lengths = after
        return arrays.result(ops, y, y.shape, like=x)

    def read_state(self) -> BackboneState:
        """The state as it is now. Later steps do not change it."""
        self._fill_closed()
        return BackboneState(self._ops.give(self._closed, self._closed.shape), self._lengths)

    def write_state(self, state: BackboneState) -> None:
        values, lengths = unpack(self._network, state, len(self._lengths))
        self._ops.take(self._closed, values)
        self._fill_opened()
        self._lengths = lengths

    def _settle(self) -> None:
        """Comes before any change of the weights, or the new ones would apply to the tokens that are still open."""
        self._fill_closed()
        self._fill_opened()

    def _fill_closed(self) -> None:
        self._ops.write(self._positions, next_positions(self._lengths))
        self._close()

    def _fill_opened(self) -> None:
        self._ops.clear(self._opened)
        self._reopen()

    def _parts(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """The positions and the inputs."""
        sequences, inputs = len(self._lengths), self._network.inputs
        x = words[round_up(sequences, 4) :].view(self._network.input_dtype)[: sequences * inputs]
        return words[:sequences].reshape(sequences, 1), x.reshape(sequences, inputs)
