from typing import Protocol


class ProductsOps(Protocol):
    pass
