from typing import Protocol


class BagsOps(Protocol):
    pass
