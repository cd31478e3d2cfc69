"""Weight matrices (outputs, inputs) that are 2:4 sparse or in four bits, held in arrays that a backend lays out."""

from typing import Protocol

import numpy as np

from mamba_rt.backends.interface.eager import Array, Form
from mamba_rt.backends.interface.quantized import Quantized
from mamba_rt.backends.interface.runtime import Tensor


class CompressedOps(Protocol):
    def sparse_prune(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`values` and `meta`: the two largest magnitudes of each four inputs, and a byte for where they were.

        Bits 0 and 1 of the byte are the first value's place, and bits 2 and 3 the second's, which here is later.
        A uint16 holds two such bytes. A tie goes to the earlier place, and NaN counts as infinite.
        """

    def sparse_form(self, shape: tuple[int, int]) -> Form:
        """Of what `sparse_arrange` makes for such a matrix."""

    def sparse_arrange(self, values: Tensor, meta: Tensor) -> Tensor:
        """Places may come in either order. Of two values that claim one place, the second is dropped."""

    def sparse_expand(self, arranged: Tensor, shape: tuple[int, int]) -> Tensor: ...

    def sparse_linear(self, x: Tensor, arranged: Tensor, outputs: int, bias: Tensor) -> Tensor:
        """x w^T + bias. The bias may be None, and of the backend's type or the wide one."""

    def int4_arrange(self, matrix: Quantized) -> tuple[np.ndarray, ...]:
        """On the host, the arrays that `int4_linear` wants where x lies."""

    def int4_linear(self, x: Tensor, parts: tuple[Array, ...], outputs: int, in_order: bool, bias: Tensor) -> Tensor:
        """The same for those arrays. `in_order` is their layout's."""
