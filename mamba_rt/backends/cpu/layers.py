"""The layers that every family shares."""

from typing import Any

from mamba_rt.backends.cpu.runtime import CompiledRuntime, row_tasks
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor
from mamba_rt.utils.sizes import ceil_div

CONV_BLOCK = 256  # as in conv.cpp


class Layers(CompiledRuntime):
    def embed(self, tokens: Tensor, table: Parameter) -> Tensor:
        out = self.empty((len(tokens), table.value.shape[1]))
        self._by_rows(f"embed_{table.value.dtype.name}", out.shape, out, tokens, table)
        return out

    def embed_backward(self, d_out: Tensor, tokens: Tensor, order: Tensor, table: Parameter) -> None:
        self._add_rows(table.grad, d_out, tokens)

    def convert(self, target: Tensor, source: Tensor) -> None:
        if target.dtype == source.dtype == self.dtype and target.size:
            self._by_rows("scaled_sum", target.shape, target, source, None, 1.0)
        else:
            super().convert(target, source)

    def scaled_sum(self, scale: float, x: Tensor, rest: Tensor = None) -> Tensor:
        return self._map("scaled_sum", x, rest, float(scale))

    def squared_relu(self, x: Tensor) -> Tensor:
        return self._map("squared_relu", x)

    def gate(self, y: Tensor, z: Tensor) -> Tensor:
        return self._map("gate", y, z)

    def gate_backward(self, dy: Tensor, dz: Tensor, d_out: Tensor, y: Tensor, z: Tensor) -> None:
        self._by_rows("gate_backward", y.shape, dy, dz, d_out, y, z)

    def add_norm(
        self, residual: Tensor, branch: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        out, total = self.empty(residual.shape), residual if branch is None else self.empty(residual.shape)
        self._by_rows("add_norm", out.shape, out, total, residual, branch, weight, bias, float(eps))
        return out, total

    def add_norm_backward(
        self, d_out: Tensor, d_total: Tensor, total: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        d, d_weights = self.empty(total.shape), self._shares(total)
        self._by_rows("add_norm_backward", d.shape, d, d_weights, d_out, d_total, total, weight, bias, float(eps))
        self._add_rows(weight.grad, d_weights)
        if bias:
            self._add_rows(bias.grad, d_out)
        return d, d

    def gated_norm(self, y: Tensor, z: Tensor, weight: Parameter, eps: float, groups: int, gate_first: bool) -> Tensor:
        out = self._map("group_norm", self.gate(y, z) if gate_first else y, weight, y.shape[1] // groups, float(eps))
        return out if gate_first else self.gate(out, z)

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
        norm, d_weights = (weight, y.shape[1] // groups, float(eps)), self._shares(y)
        if gate_first:
            self._by_rows("group_norm_backward", y.shape, dy, d_weights, d_out, self.gate(y, z), *norm)
            self.gate_backward(dy, dz, dy, y, z)
        else:
            self.gate_backward(dy, dz, d_out, self._map("group_norm", y, *norm), z)
            self._by_rows("group_norm_backward", y.shape, dy, d_weights, dy, y, *norm)
        self._add_rows(weight.grad, d_weights)

    def conv(
        self, x: Tensor, weight: Parameter, bias: Parameter | None, batch: Batch, state: Carry, silu: bool = True
    ) -> Tensor:
        (channels, taps), out = weight.value.shape, self.empty(x.shape)
        self._note_mode(batch)
        tasks = batch.sequences * ceil_div(channels, CONV_BLOCK)
        self._launch("conv", tasks, batch, channels, taps, silu, x, weight, bias, state, out)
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
        channels, taps = weight.value.shape
        d_weights, d_biases = self.empty((batch.sequences, channels * taps)), self.empty((batch.sequences, channels))
        tasks = batch.sequences * ceil_div(channels, CONV_BLOCK)
        forward = batch, channels, taps, silu, x, weight, bias, state
        self._launch("conv_backward", tasks, *forward, dx, d_weights, d_biases, d_out, d_state)
        self._add_rows(weight.grad, d_weights)
        if bias:
            self._add_rows(bias.grad, d_biases)

    def _map(self, kernel: str, x: Tensor, *arguments: Any) -> Tensor:
        """For a kernel whose output has the shape of x."""
        out = self.empty(x.shape)
        self._by_rows(kernel, x.shape, out, x, *arguments)
        return out

    def _shares(self, x: Tensor) -> Tensor:
        """A row for each task over the rows of x, for its share of a parameter's gradient."""
        return self.empty((row_tasks(x.shape), x.shape[1]))
