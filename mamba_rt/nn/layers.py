"""Small layers that own their parameters."""

import functools

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.formats import Dense
from mamba_rt.nn.parameters import Role, Scope


def times(ops: Backend, multiplier: float, x: Tensor) -> Tensor:
    return x if multiplier == 1 else ops.scaled_sum(multiplier, x)


class Linear:
    def __init__(
        self,
        ops: Backend,
        scope: Scope,
        inputs: int,
        outputs: int,
        bias: bool,
        branches: int = 1,
        projection: bool = False,
    ) -> None:
        """A layer that writes to the residual stream starts smaller, by the root of the model's `branches`.

        Only a block's `projection` may be quantised, ternary or adapted by LoRA.
        """
        self.weight = scope.declare("weight", (outputs, inputs), Role.MATRIX, init.uniform((inputs * branches) ** -0.5))
        self.bias = scope.declare("bias", (outputs,), Role.VECTOR, init.constant(0)) if bias else None
        self.entry = scope.entry("weight")
        self.entry.format, self.entry.projection = Dense(ops, self.weight), projection

    def forward(self, x: Tensor) -> Tensor:
        return self.entry.format.forward(x, self.bias)

    def backward(self, x: Tensor, dy: Tensor) -> Tensor:
        return self.entry.format.backward(x, dy, self.bias)


class Conv:
    def __init__(self, ops: Backend, scope: Scope, channels: int, taps: int, bias: bool, silu: bool = True) -> None:
        self.ops, self.silu, self.state_size = ops, silu, (taps - 1) * channels
        self.weight = scope.declare("weight", (channels, 1, taps), Role.FILTER, init.uniform(taps**-0.5))
        self.bias = scope.declare("bias", (channels,), Role.VECTOR, init.uniform(taps**-0.5)) if bias else None

    def forward(self, x: Tensor, batch: Batch, state: Carry) -> Tensor:
        conv = functools.partial(self.ops.conv, x, self.weight, self.bias)
        return batch.updating(state, lambda own_batch, own_state: conv(own_batch, own_state, self.silu))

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
