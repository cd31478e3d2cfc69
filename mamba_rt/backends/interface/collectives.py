"""How the devices of several ranks exchange tensors."""

from collections.abc import Sequence
from typing import Protocol

from mamba_rt.backends.interface.runtime import Tensor


class Collectives(Protocol):
    """Ops on lasting vectors. Like any op they are called from a program, which every rank must then run."""

    def all_reduce(self, vector: Tensor) -> None:
        """Gives every rank the sum over ranks. Each piece may set out once the program has last touched it."""

    def all_gather(self, parts: Sequence[Tensor]) -> None:
        """Gives every rank the values that rank i has in `parts[i]`."""

    def clear(self, vector: Tensor) -> None: ...
