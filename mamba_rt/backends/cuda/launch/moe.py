"""Launches for mixtures of experts. Routing stays on the device, so every size here is a bound known beforehand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.gemm import TILE, Gemm
from mamba_rt.backends.cuda.launch.quantized import QuantizedLinear, Records
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap, vector_width
from mamba_rt.backends.interface.moe import Balance, Router
from mamba_rt.backends.interface.runtime import Batch, Parameter
from mamba_rt.utils.sizes import ceil_div

ROWS_PER_BLOCK = 4  # in the kernels that give a warp to each token or row


@dataclass(frozen=True)
class Routing:
    """kernels/moe/sort_choices.cu describes the rows."""

    router: Router
    logits: Tensor
    chosen: Tensor
    weights: Tensor
    counts: Tensor
    row_of_choice: Tensor
    choice_of_row: Tensor
    expert_of_tile: Tensor
    starts: Tensor

    @property
    def tile(self) -> int:
        return self.choice_of_row.size // self.expert_of_tile.size


class Moe(Gemm, QuantizedLinear):
    def route(
        self, counts: Tensor, router: Router, logits: Tensor, batch: Batch, matrices: Sequence[Parameter]
    ) -> Routing:
        tokens, experts = logits.shape
        choices = tokens * router.top_k
        chosen, weights = self.empty((choices,), np.int32), self.empty((choices,), self.wide)
        arguments = (
            chosen,
            weights,
            logits,
            value_of(router.bias),
            batch.positions.reshape(tokens),
            router.scale,
            tokens,
        )
        groups = {"GROUPS": router.groups, "TOP_GROUPS": router.top_groups}
        self.launch("moe/route", ceil_div(tokens, ROWS_PER_BLOCK), *arguments, **_router_constants(router), **groups)

        tile = self._tile(choices / experts, batch.backward, [each.value for each in matrices])
        tiles = min(choices, (choices + min(choices, experts) * (tile - 1)) // tile)
        threads = 1024 if choices > 2048 else 64
        by_warp = self.empty((experts * threads // 32,), np.int32)
        plan = [self.empty((size,), np.int32) for size in (choices, tiles * tile, tiles, experts + 1)]
        self.launch("moe/count_choices", experts, counts, by_warp, chosen, choices, THREADS=threads)
        self.launch("moe/sort_choices", experts, *plan, counts, by_warp, chosen, choices, tile, tiles, THREADS=threads)
        return Routing(router, logits, chosen, weights, counts, *plan)

    def route_backward(self, d_weights: Tensor, routing: Routing, balance: Balance | None) -> Tensor:
        router, tokens = routing.router, routing.logits.shape[0]
        d_logits = self.empty(routing.logits.shape, self.dtype)
        coefficient, weight, loss_scale = balance or (0.0, None, None)
        tensors = (
            d_logits,
            d_weights,
            routing.chosen,
            routing.weights,
            routing.logits,
            routing.counts,
            weight,
            loss_scale,
        )
        blocks = ceil_div(tokens, ROWS_PER_BLOCK)
        self.launch(
            "moe/route_backward", blocks, *tensors, coefficient, router.scale, tokens, **_router_constants(router)
        )
        return d_logits

    def dispatch(self, x: Tensor, routing: Routing) -> Tensor:
        return self._dispatch(x, routing, None, None)

    def dispatch_backward(self, d_rows: Tensor, routing: Routing, plus: Tensor) -> Tensor:
        return self._combine(d_rows, routing, plus, None)

    def combine(self, rows: Tensor, routing: Routing, plus: Tensor | None) -> Tensor:
        return self._combine(rows, routing, plus, routing.weights)

    def combine_backward(self, dy: Tensor, rows: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        d_weights = self.empty(routing.weights.shape, self.wide)
        return self._dispatch(dy, routing, d_weights, rows), d_weights

    def expert_linear(self, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        (n, k), tiles = (weight.value.shape[0] // routing.router.experts, rows.shape[1]), routing.expert_of_tile.size
        y = self.empty((rows.shape[0], n), self.dtype)
        if routing.tile >= TILE:
            self._experts_gemm(y, rows, weight.value, routing, transpose_b=True)
        else:
            shape = self.streamed_shape(routing.tile, n * tiles, k)
            arguments = y, rows, weight.value, routing.expert_of_tile, n, k
            self.launch("moe/experts_small_m", tiles * ceil_div(n, shape["ROWS"]), *arguments, Out=y.dtype, **shape)
        return y

    def expert_linear_backward(self, dy: Tensor, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        if weight.grad:
            self._experts_gemm(weight.grad, dy, rows, routing, transpose_a=True)
        d_rows = self.empty(rows.shape, self.dtype)
        self._experts_gemm(d_rows, dy, weight.value, routing)
        return d_rows

    def quantized_expert_linear(self, rows: Tensor, place: Records, routing: Routing) -> Tensor:
        y = self.empty((rows.shape[0], place.layout.shape[0] // routing.router.experts), self.dtype)
        self._quantized_gemm(y, self._in_groups(rows, place), place, None, routing.tile, routing.expert_of_tile)
        return y

    def _tile(self, mean_rows: float, backward: bool, matrices: list[Tensor | Records]) -> int:
        """The rows in a tile. Taller ones are faster, but each expert's last is half empty on average."""
        if any(isinstance(each, Records) for each in matrices):
            return TILE if backward else self.quantized_tile(math.ceil(1.5 * mean_rows))
        can_stream = all(cast(Tensor, each).aligned() for each in matrices) and not (backward or self.tf32)
        if can_stream and mean_rows <= 20:
            return 8 if mean_rows <= 4 else 16 if mean_rows <= 10 else 32
        return TILE if mean_rows <= 48 else 2 * TILE

    def _experts_gemm(
        self, out: Tensor, a: Tensor, b: Tensor, routing: Routing, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        experts, n, k = routing.router.experts, out.shape[1], a.shape[1]
        part, aligned = (out if transpose_a else b).shape[0] // experts, all(each.aligned() for each in (out, a, b))
        row_tiles = min(2, ceil_div(part, TILE)) if transpose_a else routing.tile // TILE
        down = experts * ceil_div(part, row_tiles * TILE) if transpose_a else routing.expert_of_tile.size
        constants: dict[str, Constant] = {"Out": out.dtype, "ROW_TILES": row_tiles}
        constants |= {"A_K_IN_ROW": not transpose_a, "B_K_IN_ROW": transpose_b}
        plan = routing.expert_of_tile, routing.starts
        if aligned and self.dtype.itemsize == 2 and self.device.target.hopper and part % 16 == 0:
            # The widest tile that wastes little. One warpgroup has no registers for more than two.
            col_tiles = min(
                (4, 3, 2) if row_tiles == 2 else (2,), key=lambda size: ceil_div(n, size * TILE) * (size + 0.5)
            )
            blocks = min(down * ceil_div(n, col_tiles * TILE), self.device.multiprocessors)
            maps = TensorMap(out, rows=16), TensorMap(a), TensorMap(b)
            constants |= {"COL_TILES": col_tiles, "CLUSTER": 1, "BOXES": 2}
            self.launch("moe/experts_wgmma", blocks, *maps, out, *plan, experts, part, n, k, **constants)
        else:
            constants |= {"COL_TILES": row_tiles, "ALIGNED": aligned, "TF32": self.tf32}
            self.launch(
                "moe/experts_tiled", down * ceil_div(n, row_tiles * TILE), out, a, b, *plan, part, n, k, **constants
            )

    def _dispatch(self, x: Tensor, routing: Routing, d_weights: Tensor | None, outputs: Tensor | None) -> Tensor:
        rows, weights = self.empty((routing.choice_of_row.size, x.shape[1]), self.dtype), d_weights and routing.weights
        tensors = rows, d_weights, x, outputs, weights, routing.choice_of_row, routing.starts[routing.router.experts :]
        blocks, vector = ceil_div(rows.shape[0], ROWS_PER_BLOCK), vector_width(8, x.shape[1], x)
        self.launch("moe/dispatch", blocks, *tensors, routing.router.top_k, x.shape[1], VEC=vector)
        return rows

    def _combine(self, rows: Tensor, routing: Routing, plus: Tensor | None, weights: Tensor | None) -> Tensor:
        out = self.empty((routing.logits.shape[0], rows.shape[1]), self.dtype)
        arguments = out, rows, plus, weights, routing.chosen, routing.row_of_choice
        self.elementwise("moe/combine", out.shape, *arguments, TOP_K=routing.router.top_k)
        return out


def _router_constants(router: Router) -> dict[str, Constant]:
    return {"EXPERTS": router.experts, "TOP_K": router.top_k, "SIGMOID": router.sigmoid, "NORMALIZE": router.normalize}
