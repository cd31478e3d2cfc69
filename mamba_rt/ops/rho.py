from typing import Protocol


class RhoOps(Protocol):
    pass
