"""Mixtures of experts. Each token takes `top_k` experts, and none is dropped:

    scores = softmax(logits) or sigmoid(logits)        the chosen experts have the highest scores + bias
    weights = scale * their scores, perhaps over their sum        y = sum of weight * expert(x)

Of equal scores, the lowest expert wins. `dispatch` gives each choice a row, with each expert's rows together, and all
experts' matrices lie one above the other in one weight. Padding takes no expert.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from mamba_rt.backends.interface.runtime import Batch, Parameter, Tensor

Routing: TypeAlias = Any  # the choices, their weights and their rows, in a backend's own form


@dataclass(frozen=True)
class Router:
    experts: int
    top_k: int
    sigmoid: bool = False
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # a token chooses within so many groups: those whose two best experts have the highest sum
    bias: Parameter | None = None  # has no gradient


class Balance(NamedTuple):
    """A loss for each token: coefficient * experts * the sum over experts of its share of the scores * their load.

    An expert's load is its share of the batch's choices. The gradient is that of sum(losses) * weight * loss_scale.
    """

    coefficient: float
    weight: Tensor
    loss_scale: Tensor


class MoeOps(Protocol):
    def route(
        self, counts: Tensor, router: Router, logits: Tensor, batch: Batch, matrices: Sequence[Parameter]
    ) -> Routing:
        """From wide logits. Fills `counts`, in int32, with the tokens that chose each expert.

        `matrices` are the experts' weights that the rows will meet, for which a backend may lay them out.
        """

    def route_backward(self, d_weights: Tensor, routing: Routing, balance: Balance | None) -> Tensor:
        """The logits' gradient."""

    def dispatch(self, x: Tensor, routing: Routing) -> Tensor:
        """A copy of the token for each choice. Rows that belong to no choice may hold anything."""

    def dispatch_backward(self, d_rows: Tensor, routing: Routing, plus: Tensor) -> Tensor:
        """dx + plus."""

    def expert_linear(self, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        """`linear` of each row with its expert's part of the weight."""

    def expert_linear_backward(self, dy: Tensor, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor: ...

    def quantized_expert_linear(self, rows: Tensor, place: Tensor, routing: Routing) -> Tensor: ...

    def combine(self, rows: Tensor, routing: Routing, plus: Tensor) -> Tensor:
        """Each token's weighted sum of its rows, plus `plus`, which may be None."""

    def combine_backward(self, dy: Tensor, rows: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The gradients of the rows and of the weights."""
