"""Mixtures of experts in NumPy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mamba_rt.backends.interface.moe import Balance, Router
from mamba_rt.backends.interface.quantized import Quantized
from mamba_rt.backends.interface.runtime import Batch, Parameter, Tensor
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.quantized import QuantizedLinear


@dataclass(frozen=True)
class Routing:
    """The arrays have a row for each token that is not padding."""

    router: Router
    real: np.ndarray  # for each token, whether it is one of those
    scores: np.ndarray  # (tokens, experts)
    chosen: np.ndarray  # (tokens, top_k)
    weights: np.ndarray  # (tokens, top_k)
    rows: np.ndarray  # (tokens, top_k)
    counts: np.ndarray

    def experts(self, weight_rows: int) -> Iterator[tuple[slice, slice]]:
        """For each expert that has any: its rows, and its rows of a weight."""
        ends, size = np.cumsum(self.counts), weight_rows // self.router.experts
        for expert in np.flatnonzero(self.counts):
            yield slice(ends[expert] - self.counts[expert], ends[expert]), slice(expert * size, (expert + 1) * size)

    def to_rows(self, by_choice: np.ndarray) -> np.ndarray:
        rows = np.empty((self.rows.size, by_choice.shape[-1]), by_choice.dtype)
        rows[self.rows] = by_choice
        return rows

    def with_padding(self, values: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(self.real), values.shape[1]), values.dtype)
        padded[self.real] = values
        return padded


class Moe(QuantizedLinear):
    def route(
        self, counts: Tensor, router: Router, logits: Tensor, batch: Batch, matrices: Sequence[Parameter]
    ) -> Routing:
        real = batch.positions.ravel() >= 0
        scores = maths.sigmoid(logits[real]) if router.sigmoid else _softmax(logits[real])
        chosen = choose(router, scores)
        weights = np.take_along_axis(scores, chosen, axis=1)
        if router.normalize:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        counts[...] = np.bincount(chosen.ravel(), minlength=router.experts)
        rows = np.argsort(np.argsort(chosen, axis=None, kind="stable")).reshape(chosen.shape)
        return Routing(router, real, scores, chosen, weights * router.scale, rows, counts.copy())

    def route_backward(self, d_weights: Tensor, routing: Routing, balance: Balance | None) -> Tensor:
        router, scores, d_chosen = routing.router, routing.scores, d_weights * routing.router.scale
        if router.normalize:
            total = np.take_along_axis(scores, routing.chosen, axis=1).sum(axis=1, keepdims=True) + 1e-20
            d_chosen = (d_chosen - np.vecdot(d_weights, routing.weights)[:, None]) / total
        d_scores = np.zeros_like(scores)
        np.put_along_axis(d_scores, routing.chosen, d_chosen, axis=1)
        if balance:
            loads = routing.counts / max(1, routing.counts.sum())
            d_shares = balance.coefficient * router.experts * loads * balance.weight * balance.loss_scale
            total = scores.sum(axis=1, keepdims=True)
            d_scores += (d_shares - (scores @ d_shares)[:, None] / total) / total
        if router.sigmoid:
            return routing.with_padding(d_scores * scores * (1 - scores))
        return routing.with_padding(scores * (d_scores - np.vecdot(d_scores, scores)[:, None]))

    def dispatch(self, x: Tensor, routing: Routing) -> Tensor:
        return routing.to_rows(x[routing.real, None])

    def dispatch_backward(self, d_rows: Tensor, routing: Routing, plus: Tensor) -> Tensor:
        return routing.with_padding(d_rows[routing.rows].sum(axis=1)) + plus

    def expert_linear(self, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        y = np.empty((len(rows), len(weight.value) // routing.router.experts), rows.dtype)
        for own, part in routing.experts(len(weight.value)):
            y[own] = rows[own] @ weight.value[part].T
        return y

    def expert_linear_backward(self, dy: Tensor, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        d_rows = np.empty_like(rows)
        for own, part in routing.experts(len(weight.value)):
            d_rows[own] = dy[own] @ weight.value[part]
            if weight.grad is not None:
                weight.grad[part] += dy[own].T @ rows[own]
        return d_rows

    def quantized_expert_linear(self, rows: Tensor, place: Quantized, routing: Routing) -> Tensor:
        outputs = place.layout.shape[0] // routing.router.experts
        y, layout = np.empty((len(rows), outputs), rows.dtype), replace(place.layout, shape=(outputs, rows.shape[1]))
        for own, part in routing.experts(place.layout.shape[0]):
            y[own] = self.quantized_linear(
                rows[own], Quantized(layout, place.codes[part], place.scales[part], place.zeros[part])
            )
        return y

    def combine(self, rows: Tensor, routing: Routing, plus: Tensor) -> Tensor:
        y = routing.with_padding((rows[routing.rows] * routing.weights[..., None]).sum(axis=1))
        return y if plus is None else y + plus

    def combine_backward(self, dy: Tensor, rows: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        dy = dy[routing.real, None]
        return routing.to_rows(dy * routing.weights[..., None]), np.vecdot(rows[routing.rows], dy)


def choose(router: Router, scores: np.ndarray) -> np.ndarray:
    """Each token's experts, the best first."""
    merits = scores + router.bias.value if router.bias else scores
    if router.groups > 1:
        grouped = merits.reshape(len(merits), router.groups, -1)
        ranks = np.argsort(_best_first(np.sort(grouped)[..., -2:].sum(axis=-1)))
        merits = np.where(ranks[..., None] < router.top_groups, grouped, -np.inf).reshape(merits.shape)
    return _best_first(merits)[:, : router.top_k]


def _best_first(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, axis=1, kind="stable")


def _softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)
