from typing import Protocol


class ProjectionsOps(Protocol):
    pass
