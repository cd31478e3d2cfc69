from typing import Protocol


class CompressedOps(Protocol):
    pass
