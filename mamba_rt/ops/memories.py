from typing import Protocol


class MemoriesOps(Protocol):
    pass
