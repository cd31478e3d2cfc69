"""The layers that every family shares, in NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor
from mamba_rt.backends.reference import maths
from mamba_rt.backends.reference.random import random_bits
from mamba_rt.backends.reference.runtime import CpuRuntime, through_slots

LOSS_BLOCK = 2048  # tokens whose logits exist at one time


class Layers(CpuRuntime):
    def embed(self, tokens: Tensor, table: Parameter) -> Tensor:
        return table.value[tokens]

    def embed_backward(self, d_out: Tensor, tokens: Tensor, order: Tensor, table: Parameter) -> None:
        ids, starts = np.unique(tokens[order], return_index=True)
        table.grad[ids] += np.add.reduceat(d_out[order], starts)

    def linear(self, x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False) -> Tensor:
        y = x @ weight.value.T
        return y + bias.value if bias else y

    def linear_backward(
        self, dy: Tensor, x: Tensor, weight: Parameter, bias: Parameter | None = None, dx: Tensor = None
    ) -> Tensor:
        if weight.grad is not None:
            weight.grad += dy.T @ x
        if bias:
            bias.grad += dy.sum(axis=0)
        return np.matmul(dy, weight.value, out=dx)

    def scaled_sum(self, scale: float, x: Tensor, rest: Tensor = None) -> Tensor:
        return scale * x if rest is None else scale * x + rest

    def scale_columns(self, x: Tensor, factors: Tensor) -> None:
        x *= factors

    def add_norm(
        self, residual: Tensor, branch: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = residual if branch is None else residual + branch
        out = maths.normalize(maths.center(total) if bias else total, eps)[0] * weight.value
        return out + bias.value if bias else out, total

    def add_norm_backward(
        self, d_out: Tensor, d_total: Tensor, total: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        unit, scale = maths.normalize(maths.center(total) if bias else total, eps)
        weight.grad += maths.column_dots(d_out, unit)
        d = maths.normalize_backward(d_out * weight.value, unit, scale)
        if bias:
            bias.grad += d_out.sum(axis=0)
            d = maths.center(d)
        if d_total is not None:
            d += d_total
        return d, d

    @through_slots
    def conv(
        self, x: Tensor, weight: Parameter, bias: Parameter | None, batch: Batch, state: Carry, silu: bool = True
    ) -> Tensor:
        conv = _Convolution(x, weight, batch, state)
        out = conv.outputs(bias).reshape(x.shape)
        if state.final is not None:
            state.final[...] = conv.inputs[conv.last].reshape(state.final.shape)
        return maths.silu(out) if silu else out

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
        conv = _Convolution(x, weight, batch, state)
        d = d_out.reshape(batch.sequences, batch.length, -1)
        if silu:
            d = d * maths.silu_slope(conv.outputs(bias))
        if bias:
            bias.grad += d.sum(axis=(0, 1))
        d_inputs = conv.backward(d, weight.grad)
        if d_state.final is not None:
            d_inputs[conv.last] += d_state.final.reshape(batch.sequences, conv.past, x.shape[1])
        dx[...] = d_inputs[:, conv.past :].reshape(dx.shape)
        if d_state.initial is not None:
            d_state.initial[...] = d_inputs[:, : conv.past].reshape(d_state.initial.shape)

    def gate(self, y: Tensor, z: Tensor) -> Tensor:
        return y * maths.silu(z)

    def gate_backward(self, dy: Tensor, dz: Tensor, d_out: Tensor, y: Tensor, z: Tensor) -> None:
        np.multiply(d_out * y, maths.silu_slope(z), out=dz)
        np.multiply(d_out, maths.silu(z), out=dy)

    def squared_relu(self, x: Tensor) -> Tensor:
        return np.square(np.maximum(x, 0))

    def squared_relu_backward(self, d_out: Tensor, x: Tensor) -> Tensor:
        return d_out * 2 * np.maximum(x, 0)

    def gated_norm(self, y: Tensor, z: Tensor, weight: Parameter, eps: float, groups: int, gate_first: bool) -> Tensor:
        x = self.gate(y, z) if gate_first else y
        out = maths.normalize(x.reshape(len(x), groups, -1), eps)[0].reshape(x.shape) * weight.value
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
        x = self.gate(y, z) if gate_first else y
        unit, scale = maths.normalize(x.reshape(len(x), groups, -1), eps)
        if not gate_first:
            self.gate_backward(dy, dz, d_out, unit.reshape(x.shape) * weight.value, z)
            d_out = dy
        weight.grad += maths.column_dots(d_out, unit.reshape(x.shape))
        dx = maths.normalize_backward((d_out * weight.value).reshape(unit.shape), unit, scale).reshape(x.shape)
        if gate_first:
            self.gate_backward(dy, dz, dx, y, z)
        else:
            dy[...] = dx

    def dropout(self, x: Tensor, rate: float, seed: Tensor, site: int) -> Tensor:
        bits = random_bits(random_bits(seed, site), np.arange(x.size)).reshape(x.shape) >> 32
        return np.where(bits < int(rate * 2**32), 0, x * (1 / (1 - rate)))

    def cross_entropy(
        self,
        features: Tensor,
        head: Parameter,
        bias: Parameter | None,
        targets: Tensor,
        weights: Tensor,
        loss_scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        losses, learning = self.empty(targets.shape, self.wide), loss_scale is not None
        d_features = self.empty(features.shape, self.dtype) if learning else None
        scales = np.where(targets >= 0, weights * loss_scale, 0) if learning else None
        for rows in (slice(first, first + LOSS_BLOCK) for first in range(0, len(targets), LOSS_BLOCK)):
            logits = self.linear(features[rows], head, bias, wide=True)
            d_logits = self.softmax_loss(losses[rows], logits, targets[rows], None if scales is None else scales[rows])
            if d_features is not None:
                self.linear_backward(d_logits, features[rows], head, bias, d_features[rows])
        return losses, d_features

    def softmax_loss(self, losses: Tensor, logits: Tensor, targets: Tensor, scales: Tensor) -> Tensor:
        """Fills `losses`. Given each row's scale, it returns the logits' gradient."""
        chosen = np.arange(len(targets)), targets
        shifted = logits - logits.max(axis=1, keepdims=True)
        shares = maths.decay(shifted)
        totals = shares.sum(axis=1)
        losses[...] = np.where(targets >= 0, np.log(totals) - shifted[chosen], 0)
        if scales is None:
            return None
        shares[chosen] -= totals
        return np.multiply(shares, (scales / totals)[:, None], out=shares)

    def squared_error(
        self, losses: Tensor, outputs: Tensor, targets: Tensor, weight: Tensor = None, loss_scale: Tensor = None
    ) -> Tensor:
        errors = np.where(np.isnan(targets), 0, outputs - targets)
        np.square(errors, out=losses)
        return None if weight is None else 2 * errors * weight * loss_scale


class _Convolution:
    """The inputs of a convolution as (sequences, past + length, channels), with the state in front."""

    def __init__(self, x: Tensor, weight: Parameter, batch: Batch, state: Carry) -> None:
        self.batch, self.taps = batch, np.ascontiguousarray(weight.value.T)
        self.past = len(self.taps) - 1
        shape = batch.sequences, self.past, x.shape[1]
        earlier = np.zeros(shape, x.dtype)
        if state.initial is not None:  # before a new document it may hold anything
            np.copyto(earlier, state.initial.reshape(shape), where=batch.positions[:, :1, None] != 0)
        self.inputs = np.concatenate([earlier, x.reshape(batch.sequences, batch.length, -1)], axis=1)
        unpadded = np.count_nonzero(batch.positions >= 0, axis=1)
        self.last = np.arange(batch.sequences)[:, None], unpadded[:, None] + np.arange(self.past)
        self.windows = sliding_window_view(self.inputs, self.past + 1, axis=1)
        # The few tokens whose window reaches back beyond their document are worked out apart.
        self.early = np.nonzero(batch.positions < self.past)
        self.sees = (self.past - np.arange(self.past + 1) <= batch.positions[self.early][:, None])[:, None]
        self.early_windows = np.where(self.sees, self.windows[self.early], 0)

    def outputs(self, bias: Parameter | None) -> np.ndarray:
        out = np.einsum("btck,kc->btc", self.windows, self.taps)
        out[self.early] = np.einsum("eck,kc->ec", self.early_windows, self.taps)
        if bias:
            out += bias.value
        return out

    def backward(self, d: np.ndarray, d_weight: np.ndarray) -> np.ndarray:
        """The gradient of `inputs`. Adds to `d_weight`."""
        (rows, tokens), d_early = self.early, d[self.early]
        padded = np.pad(d, [(0, 0), (self.past, self.past), (0, 0)])
        d = padded[:, self.past : self.past + self.batch.length]
        d[self.early] = 0
        d_weight += np.einsum("btck,btc->kc", self.windows, d).T + np.einsum("eck,ec->ck", self.early_windows, d_early)
        d_inputs = np.einsum("btck,kc->btc", sliding_window_view(padded, self.past + 1, axis=1), self.taps[::-1])
        for tap in range(self.past + 1):
            d_inputs[rows, tokens + tap] += self.sees[..., tap] * d_early * self.taps[tap]
        return d_inputs
