"""Launches for the layers that every family shares."""

from mamba_rt.backends.cuda.compiler import Constant
from mamba_rt.backends.cuda.launch.gemm import Gemm
from mamba_rt.backends.cuda.runtime import value_of
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter
from mamba_rt.utils.sizes import ceil_div

CONV_THREADS = 128
CONV_FORWARD, CONV_BACKWARD = (4, 64), (2, 128)  # the most channels and tokens for each thread


def row_shape(width: int, *tensors: Tensor | None) -> dict[str, int]:
    """The constants of kernels/layers/row.cuh."""
    vectors = width // (vector := vector_width(8, width, *tensors))
    return {"WIDTH": width, "VEC": vector, "THREADS": 32 * ceil_div(vectors, 32 * ceil_div(vectors, 512))}


class Layers(Gemm):
    def embed(self, tokens: Tensor, table: Parameter) -> Tensor:
        out = self.empty((tokens.size, table.value.shape[1]), self.wide)
        self.elementwise("layers/embed", out.shape, out, table.value, tokens)
        self.declare(writes=[out])
        return out

    def embed_backward(self, d_out: Tensor, tokens: Tensor, order: Tensor, table: Parameter) -> None:
        self.elementwise("layers/embed_backward", d_out.shape, table.grad, d_out, tokens, order, most=4)

    def scaled_sum(self, scale: float, x: Tensor, rest: Tensor | None = None) -> Tensor:
        out = self.empty(x.shape, x.dtype)
        self.elementwise("layers/scaled_sum", x.shape, out, float(scale), x, rest, T=x.dtype)
        return out

    def scale_columns(self, x: Tensor, factors: Tensor) -> None:
        self.elementwise("layers/scale_columns", x.shape, x, factors)

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows, width = residual.shape
        out, total = self.empty(residual.shape, self.dtype), self.empty(residual.shape, self.wide) if branch else None
        arguments = out, total, residual, branch, weight.value, value_of(bias), eps
        shape = row_shape(width, residual, branch)
        self.launch("layers/add_norm", rows, *arguments, None, None, **shape, CENTER=bool(bias), FP8=False)
        self.declare(writes=[out, total or out])
        self.can_remake(out, total or residual)
        return out, total or residual

    def add_norm_backward(
        self,
        d_out: Tensor,
        d_total: Tensor | None,
        total: Tensor,
        weight: Parameter,
        bias: Parameter | None,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        (rows, width), (parts, _) = total.shape, self.row_shares(total.shape[0])
        d_residual, d_branch = self.empty(total.shape, self.wide), self.empty(total.shape, self.dtype)
        partials = self.empty((parts, 2 * width), self.wide)
        arguments = d_residual, d_branch, partials, d_out, d_total, total, weight.value, value_of(bias), eps
        shape = row_shape(width, d_out, d_total, total)
        with self.remaking(total) as out:
            self.launch("layers/add_norm_backward", parts, out, *arguments, rows, **shape, CENTER=bool(bias))
        self.add_gradients(partials, weight, bias)
        return d_residual, d_branch

    def conv(
        self, x: Tensor, weight: Parameter, bias: Parameter | None, batch: Batch, state: Carry, silu: bool = True
    ) -> Tensor:
        out = self.empty(x.shape, self.dtype)
        blocks, _, constants = self._conv_shape(weight, batch, silu, CONV_FORWARD, x, state.initial, state.final)
        arguments = out, state.final, state.initial, x, weight.value, value_of(bias), batch.positions, batch.slots
        if batch.mode == "decode":
            self.launch("layers/conv_step", blocks, *arguments, batch.sequences, x.shape[1], **constants)
        else:
            self.launch("layers/conv", blocks, *arguments, *batch.positions.shape, x.shape[1], **constants)
        return out

    def conv_backward(
        self,
        dx: Tensor,
        d_out: Tensor,
        x: Tensor,
        weight: Parameter,
        bias: Parameter | None,
        batch: Batch,
        state: Carry,
        d_state: Carry,
        silu: bool = True,
    ) -> None:
        tensors = dx, d_out, x, state.initial, d_state.initial, d_state.final
        blocks, spans, constants = self._conv_shape(weight, batch, silu, CONV_BACKWARD, *tensors)
        partials = self.empty((spans, weight.value.size + x.shape[1]), self.wide)
        gradients = dx, d_state.initial, partials, d_out, d_state.final
        inputs = state.initial, x, weight.value, value_of(bias), batch.positions, *batch.positions.shape, x.shape[1]
        carried = bool(d_state.initial or d_state.final)
        self.launch("layers/conv_backward", blocks, *gradients, *inputs, **constants, CARRIED=carried)
        self.add_gradients(partials, weight, bias)

    def gate(self, y: Tensor, z: Tensor) -> Tensor:
        out = self.empty(y.shape, self.dtype)
        self.elementwise("layers/gate", y.shape, out, y, z)
        return out

    def gate_backward(self, dy: Tensor, dz: Tensor, d_out: Tensor, y: Tensor, z: Tensor) -> None:
        self.elementwise("layers/gate_backward", y.shape, dy, dz, d_out, y, z)

    def squared_relu(self, x: Tensor) -> Tensor:
        out = self.empty(x.shape, self.dtype)
        self.elementwise("layers/squared_relu", x.shape, out, x, None)
        return out

    def squared_relu_backward(self, d_out: Tensor, x: Tensor) -> Tensor:
        dx = self.empty(x.shape, self.dtype)
        self.elementwise("layers/squared_relu", x.shape, dx, x, d_out)
        return dx

    def gated_norm(self, y: Tensor, z: Tensor, weight: Parameter, eps: float, groups: int, gate_first: bool) -> Tensor:
        out, width = self.empty(y.shape, self.dtype), y.shape[1] // groups
        constants = {**row_shape(width, y, z), "GATE_FIRST": gate_first}
        arguments = out, y, z, weight.value, eps, groups, None, None
        self.launch("layers/gated_norm", y.shape[0] * groups, *arguments, **constants, FP8=False)
        self.declare(writes=[out])
        self.can_remake(out, y)
        return out

    def gated_norm_backward(
        self,
        dy: Tensor,
        dz: Tensor,
        d_out: Tensor,
        y: Tensor,
        z: Tensor,
        weight: Parameter,
        eps: float,
        groups: int,
        gate_first: bool,
    ) -> None:
        rows, width, (parts, _) = y.shape[0], y.shape[1] // groups, self.row_shares(y.shape[0])
        partials = self.empty((parts, y.shape[1]), self.wide)
        arguments = dy, dz, partials, d_out, y, z, weight.value, eps, groups, rows
        constants = {**row_shape(width, dy, dz, d_out, y, z), "GATE_FIRST": gate_first}
        with self.remaking(y) as out:
            self.launch("layers/gated_norm_backward", parts * groups, out, *arguments, **constants)
        self.add_gradients(partials, weight)

    def dropout(self, x: Tensor, rate: float, seed: Tensor, site: int) -> Tensor:
        self.elementwise("layers/dropout", x.shape, x, seed, site, int(rate * 2**32), 1 / (1 - rate), T=x.dtype)
        return x

    def row_shares(self, rows: int) -> tuple[int, int]:
        """Blocks, and rows for each, for a kernel whose blocks each leave a row of partial sums."""
        share = ceil_div(rows, 12 * self.device.multiprocessors)
        return ceil_div(rows, share), share

    def _conv_shape(
        self, weight: Parameter, batch: Batch, silu: bool, most: tuple[int, int], *tensors: Tensor | None
    ) -> tuple[int, int, dict[str, Constant]]:
        """Blocks, the spans of tokens that threads slide along, and the constants."""
        width, taps = weight.value.shape
        vector, span = vector_width(most[0], width, *tensors), most[1] if batch.sequences * batch.length >= 8192 else 8
        spans = batch.sequences * ceil_div(batch.length, span)
        constants: dict[str, Constant] = {"VEC": vector, "TAPS": taps, "SPAN": span, "SILU": silu}
        return ceil_div(spans * width // vector, CONV_THREADS), spans, constants
