"""What it takes to run the convolution and the scans on a caller's arrays, with states in their plain form."""

from typing import NamedTuple, Protocol

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.mamba3 import Mamba3Scan
from mamba_rt.backends.interface.runtime import Batch, Tensor


class PlainState(NamedTuple):
    """Mamba-3's, in the terms of mamba3.py. Each is a vector whose first axes are the sequence and the head.

    The columns of S and k are in the order of b's.
    """

    s: Tensor
    k: Tensor
    x: Tensor
    theta: Tensor


class StateUpdate(NamedTuple):
    """One token of a selective scan, in any float types. b, c and z have x's. The last four may be None."""

    state: Array  # (slots, heads, head_dim, size)
    x: Array  # (sequences, heads, head_dim), as are dt and z
    dt: Array
    a: Array  # (heads, head_dim, size)
    b: Array  # (sequences, groups, size), as is c
    c: Array
    skip: Array  # (heads, head_dim), as is dt_bias
    z: Array
    dt_bias: Array
    slots: Array  # (sequences,) in int32: each one's row of the state. One out of range is padding, and gets zeros.


class ScansOps(Protocol):
    def as_rows(self, array: Array, axes: int) -> Tensor:
        """`matrix`, as the models' ops expect activations and states: on a GPU, each row starts on 16 bytes."""

    def as_weights(self, array: Array) -> Tensor:
        """As they expect a parameter: a vector, or a matrix of the first axis by the rest, wide, dense and aligned."""

    def transposed(self, array: Array) -> Tensor:
        """The elements of an array of three axes, with the last two swapped, as a new vector."""

    def state_update(self, arrays: StateUpdate, softplus: bool) -> Tensor:
        """Updates the state in place, and returns the output as a vector.

        dt = dt + dt_bias, through softplus if asked      S = exp(dt a) S + dt x b      out = (S . c + skip x) silu(z)
        """

    def count_positions(self, resets: Tensor, shape: tuple[int, int], first: int) -> Tensor:
        """A batch's positions: 0 where `resets`, which may be None, is true, and from `first` ahead of any such."""

    def last_document(self, state: Tensor, channels: int, batch: Batch) -> Tensor:
        """A convolution's final state, or its gradient, with zeros for the tokens before each row's last document."""

    def mamba3_carry(self, scan: Mamba3Scan, plain: PlainState) -> Tensor:
        """The state as the scan carries it."""

    def mamba3_carry_backward(self, d_state: Tensor, scan: Mamba3Scan, state: Tensor) -> PlainState:
        """`state` is what `mamba3_carry` gave."""

    def mamba3_plain(self, scan: Mamba3Scan, state: Tensor) -> PlainState:
        """The other way, with theta from -pi to pi."""

    def mamba3_plain_backward(self, d_plain: PlainState, scan: Mamba3Scan, state: Tensor) -> Tensor:
        """Also adds to the gradient of mimo_x."""
