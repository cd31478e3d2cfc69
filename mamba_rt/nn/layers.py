"""Small layers that own their parameters, and what the stack expects of a mixer."""

from typing import Any, Protocol

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.extras.projections import Coded, Projection
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Adapter, Role, Scope


def ternary(ops: Backend, scope: Scope, weight: Parameter, bias: Parameter | None = None) -> Projection:
    """BitNet's projection with a declared weight, whose codes `Parameters` keeps up to date."""
    entry = next(entry for entry in scope.entries.values() if entry.parameter is weight)
    entry.ternary = Coded(ops.zeros(entry.shape, ops.dtype), ops.zeros((1,), ops.wide))
    return Projection(weight, bias, entry.ternary)


class Linear:
    def __init__(self, ops: Backend, scope: Scope, inputs: int, outputs: int, bias: bool, branches: int = 1) -> None:
        """A layer that writes to the residual stream starts smaller, by the root of the model's `branches`."""
        self.ops = ops
        self.weight = scope.declare("weight", (outputs, inputs), Role.MATRIX, init.uniform((inputs * branches) ** -0.5))
        self.bias = scope.declare("bias", (outputs,), Role.VECTOR, init.constant(0)) if bias else None
        self.adapter: Adapter | None = None
        self.ternary: Projection | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.ternary:
            return self.ops.project(x, self.ternary)
        y = self.ops.linear(x, self.weight, self.bias)
        if not (lora := self.adapter):
            return y
        return self.ops.scaled_sum(1, self.ops.linear(self._low_rank(x, lora), lora.up.parameter), y)

    def backward(self, x: Tensor, dy: Tensor) -> Tensor:
        if self.ternary:
            return self.ops.project_backward(dy, x, self.ternary)
        ops, dx = self.ops, self.ops.linear_backward(dy, x, self.weight, self.bias)
        if not (lora := self.adapter):
            return dx
        d_low = ops.scaled_sum(lora.scale, ops.linear_backward(dy, self._low_rank(x, lora), lora.up.parameter))
        return ops.scaled_sum(1, ops.linear_backward(d_low, x, lora.down.parameter), dx)

    def _low_rank(self, x: Tensor, lora: Adapter) -> Tensor:
        return self.ops.scaled_sum(lora.scale, self.ops.linear(x, lora.down.parameter))


class Conv:
    def __init__(self, ops: Backend, scope: Scope, channels: int, taps: int, bias: bool, silu: bool = True) -> None:
        self.ops, self.silu, self.state_size = ops, silu, (taps - 1) * channels
        self.weight = scope.declare("weight", (channels, 1, taps), Role.FILTER, init.uniform(taps**-0.5))
        self.bias = scope.declare("bias", (channels,), Role.VECTOR, init.uniform(taps**-0.5)) if bias else None

    def forward(self, x: Tensor, batch: Batch, state: Carry) -> Tensor:
        return self.ops.conv(x, self.weight, self.bias, batch, state, self.silu)

    def backward(self, dx: Tensor, d_out: Tensor, x: Tensor, batch: Batch, state: Carry, d_state: Carry) -> None:
        self.ops.conv_backward(dx, d_out, x, self.weight, self.bias, batch, state, d_state, self.silu)


class AddNorm:
    """Adds the previous branch to the residual stream, and norms the total for the next."""

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        self.ops, self.eps, shape = ops, config.norm_eps, (config.d_model,)
        self.weight = scope.declare("weight", shape, Role.VECTOR, init.constant(1))
        self.bias = None if config.rms_norm else scope.declare("bias", shape, Role.VECTOR, init.constant(0))

    def forward(self, residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.add_norm(residual, branch, self.weight, self.bias, self.eps)

    def backward(self, total: Tensor, d_out: Tensor, d_total: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.add_norm_backward(d_out, d_total, total, self.weight, self.bias, self.eps)


class Mixer(Protocol):
    """A branch of the residual stream: `in_proj`, `forward`, `out_proj`. Built from `(ops, config, scope)`."""

    in_proj: Linear
    out_proj: Linear
    overwrites: bool  # whether `forward` spoils `projected`

    def state_size(self, capacity: int) -> int:
        """Columns of state for documents of up to `capacity` tokens. A larger capacity only appends columns."""

    def forward(self, projected: Tensor, batch: Batch, state: Carry) -> tuple[Tensor, Any]:
        """The output, and what `backward` needs."""

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_state: Carry) -> Tensor:
        """The gradient of `projected`. Also fills `d_state.initial`."""
