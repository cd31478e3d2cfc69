"""Matrix products, straight from weights in f32, bf16 or quantised codes."""

from typing import Any

from mamba_rt.backends.cpu.runtime import CompiledRuntime
from mamba_rt.backends.interface.moe import Routing
from mamba_rt.backends.interface.quantized import Quantized
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.utils.sizes import ceil_div, round_up

TASK_TOKENS = 258  # a span of their inputs stays in the L2 cache
MIN_TASK_PRODUCTS = 1 << 15  # fewer take less time than handing them to another thread
TASKS_PER_THREAD = 4  # so that a slow thread holds nobody up for long
BACKWARD_TILE = 96, 128  # the rows and columns of a task


class Linear(CompiledRuntime):
    def linear(self, x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False) -> Tensor:
        y = self.empty((len(x), len(weight.value)))
        self._product(weight.value.dtype.name, y, x, bias, weight)
        return y

    def linear_backward(
        self, dy: Tensor, x: Tensor, weight: Parameter, bias: Parameter | None = None, dx: Tensor = None
    ) -> Tensor:
        if weight.grad is not None:
            self._matmul(weight.grad, dy.T, x, accumulate=True)
        if bias:
            self._add_rows(bias.grad, dy)
        dx = self.empty(x.shape) if dx is None else dx
        self._matmul(dx, dy, weight.value, accumulate=False)
        return dx

    def quantized_linear(
        self, x: Tensor, place: Quantized, bias: Parameter | None = None, wide: bool = False
    ) -> Tensor:
        layout, y = place.layout, self.empty((len(x), len(place.codes)))
        if not layout.in_order:
            x, given = self.empty((len(x), layout.columns.size)), x
            self._by_rows("gather_columns", x.shape, x, given, layout.columns)
        self._product(layout.format, y, x, bias, place.codes, place.scales, place.zeros, layout.columns.shape[1])
        return y

    def expert_linear(self, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        y = self.empty((len(rows), len(weight.value) // routing.router.experts))
        for own, part in routing.experts(len(weight.value)):
            self._product(weight.value.dtype.name, y[own], rows[own], None, weight.value[part])
        return y

    def expert_linear_backward(self, dy: Tensor, rows: Tensor, weight: Parameter, routing: Routing) -> Tensor:
        d_rows = self.empty(rows.shape)
        for own, part in routing.experts(len(weight.value)):
            expert = Parameter(weight.value[part], None if weight.grad is None else weight.grad[part])
            self.linear_backward(dy[own], rows[own], expert, dx=d_rows[own])
        return d_rows

    def _product(self, form: str, y: Tensor, x: Tensor, bias: Parameter | None, *weights: Any) -> None:
        """How the work is cut does not change a result's bits."""
        (tokens, outputs), inputs = y.shape, x.shape[1]
        if not tokens:
            return
        task_tokens = round_up(ceil_div(tokens, ceil_div(tokens, TASK_TOKENS)), 6)
        down = ceil_div(tokens, task_tokens)
        even_share = ceil_div(outputs, ceil_div(self.threads * TASKS_PER_THREAD, down))
        task_outputs = round_up(max(even_share, MIN_TASK_PRODUCTS // (min(tokens, task_tokens) * inputs)), 16)
        if tokens > 1:
            task_outputs = min(task_outputs, 256)
        sizes = tokens, outputs, inputs, task_tokens, task_outputs
        self._launch(f"linear_{form}", down * ceil_div(outputs, task_outputs), y, x, bias, *sizes, *weights)

    def _matmul(self, c: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
        tasks = ceil_div(c.shape[0], BACKWARD_TILE[0]) * ceil_div(c.shape[1], BACKWARD_TILE[1])
        steps = (stride // a.itemsize for stride in a.strides)
        self._launch(
            f"matmul_{b.dtype.name}", tasks, c, a[:, :1], *steps, b, *c.shape, len(b), accumulate, *BACKWARD_TILE
        )
