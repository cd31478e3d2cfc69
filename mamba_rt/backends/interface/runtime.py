"""Tensors, and how work reaches a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

# A vector or a matrix with contiguous rows. Models only read its `shape` and `dtype` and take views of it, with
# NumPy's slices, `reshape` and `view`. Activations have one row for each token, sequence after sequence.
Tensor: TypeAlias = Any
Result = TypeVar("Result")
Mode = Literal["train", "prefill", "decode", "verify"]

PAGE = 64  # tokens in a page of the KV cache, and in a chunk of the scans

DTYPES: dict[str, np.dtype] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "tf32": np.dtype(np.float32),  # with the inputs of the linear layers' products rounded to 11 bits
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
}


def split(tensor: Tensor, *widths: int) -> list[Tensor]:
    """Views of neighbouring groups of columns."""
    edges = np.cumsum([0, *widths]).tolist()
    return [tensor[:, start : start + width] for start, width in zip(edges, widths, strict=False)]


@dataclass(eq=False)
class Parameter:
    """Backward ops add to `grad`, which is in the backend's wide type."""

    value: Tensor = None
    grad: Tensor = None


@dataclass(frozen=True)
class Carry:
    """A state, or its gradient, before and after a pass: a matrix in the wide type, with a row for each slot.

    A side that is None reads as zeros and is not written. Forward, both sides may be the same tensor.
    """

    initial: Tensor = None
    final: Tensor = None

    @property
    def in_place(self) -> bool:
        return self.initial is self.final is not None

    def split(self, *widths: int) -> list["Carry"]:
        sides = [[None] * len(widths) if side is None else split(side, *widths) for side in (self.initial, self.final)]
        return [Carry(first, first if self.in_place else last) for first, last in zip(*sides, strict=True)]


@dataclass(frozen=True)
class Batch:
    """How the rows of the activations form sequences, and where their states lie.

    `positions` (sequences, length) holds each token's place in its document, in int32. A 0 starts a document, which
    sees nothing before it. Trailing -1s are padding: they change no state, and their outputs' gradients must be zero.

    train     A row may hold several documents. States are optional, and have gradients.
    prefill   A row goes on with one document, and updates the cache in place.
    decode    The same for one token, with kernels of its own.
    verify    Prefill of a few tokens, of which the last may be taken back: see `updating`. Keys, values and pending
              tokens are written at once, since whatever comes next at their positions replaces them.
    """

    positions: Tensor
    mode: Mode
    backward: bool = False  # whether a backward pass follows
    lean: bool = False  # whether that may make a chunked scan's states again, to save the memory
    slots: Tensor = None  # (sequences,) in int32: each sequence's row of the states. None: the sequence's own number
    page_table: Tensor = None  # (sequences, pages) in int32: where each PAGE tokens of a sequence lie in the KV cache
    aligned: bool = False  # a promise that saves work: every row starts at a multiple of PAGE
    commits: list[Callable[[], Any]] = field(default_factory=list)  # that a pass in verify mode leaves to be done

    @property
    def sequences(self) -> int:
        return self.positions.shape[0]

    @property
    def length(self) -> int:
        return self.positions.shape[1]

    def updating(self, state: Carry, op: Callable[["Batch", Carry], Result]) -> Result:
        """Calls an op that updates a recurrent state. In verify mode it only reads the state, and joins `commits`.

        Those are called once the tokens that are taken back have become padding.
        """
        if self.mode != "verify":
            return op(self, state)
        prefill = replace(self, mode="prefill", commits=[])
        self.commits.append(lambda: op(prefill, state))
        return op(prefill, Carry(state.initial))


@dataclass(frozen=True)
class Traits:
    """What the layers above need to know of a device."""

    is_gpu: bool
    asynchronous: bool  # whether the host runs ahead of the device
    prefill_tokens: int  # the most that one pass should read
    cheap_tokens: int  # a pass of so many costs little more than a pass of one
    shortest_pass: int = PAGE  # tokens in a row of prefill. A device that pays for every token of padding has fewer
    keeps_pending: bool = False  # whether scans leave a chunk's tokens pending until it is full
    fp8: bool = False  # whether the large projections run in fp8


class Runtime(Protocol):
    description: str  # the device, for people
    dtype: np.dtype  # of activations
    wide: np.dtype  # of the residual stream, states, gradients and small parameters: f32, or f64 if `dtype` is
    traits: Traits

    @property
    def matrix_dtype(self) -> np.dtype:
        """Of weight matrices. It is `dtype`, but for bf16 on the CPU, where the activations stay in f32."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """A contiguous tensor that outlives programs. It takes memory from its first use."""

    def constant(self, values: np.ndarray) -> Tensor:
        """A lasting tensor that nobody writes. Equal values share one."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """A temporary of the program being compiled. A matrix's rows may be padded."""

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Fills a contiguous tensor, after all earlier work, converting the type. Does not wait."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """The same from another contiguous tensor of its type."""

    def fetch(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Starts reading a tensor as earlier work leaves it. Calling the result waits for the values."""

    def read(self, tensor: Tensor) -> np.ndarray:
        """`fetch`, and the wait."""

    def compile(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """A program that does the ops which `function` calls. Ops are only ever called from such a function.

        `function` may run once or on every call, so what varies must come in through tensors. A tensor or a tuple
        of tensors that it returns can be read until the next program runs.
        """

    def prepare(self, programs: Sequence[Callable[[], Any]]) -> None:
        """Builds the kernels of several programs side by side. Otherwise each program's first run builds its own."""

    def reserve(self, advice: str) -> None:
        """Claims memory for all tensors and programs so far, or raises an error that ends with `advice`."""

    def fits(self) -> bool:
        """Whether `reserve` would succeed."""

    def free_bytes(self) -> int | None:
        """What is left of the device's memory. None where the operating system hands it out as it is touched."""

    def compile_halves(self, first: Callable[[], Result], second: Callable[[], Any]) -> tuple[Callable, Callable]:
        """Two programs. What the first leaves for the second has memory of its own, so others may run between them."""

    def borrow(self, array: Any) -> Any:
        """A view, with a `shape`, of an array that lies on this backend's GPU. None for any other."""

    def take(self, tensor: Tensor, array: Any) -> None:
        """`write` for a NumPy array or a borrowed one, whose owner may change it as soon as this returns."""

    def give(self, tensor: Tensor, shape: tuple[int, ...]) -> Any:
        """A matrix's present values, in the wide type, as an array that stays on the device and speaks DLPack."""

    def clear(self, tensor: Tensor) -> None:
        """Fills a contiguous tensor with zeros, after all earlier work."""

    # Ops that only move values.

    def convert(self, target: Tensor, source: Tensor) -> None:
        """Fills a matrix from another of any float type."""

    def reverse(self, x: Tensor, batch: Batch, plus: Tensor = None) -> Tensor:
        """`x` with each document's tokens in reverse order, plus `plus` as it is. Padding stays in place."""
