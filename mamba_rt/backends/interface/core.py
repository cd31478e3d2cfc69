"""The ops that every model family shares.

Results are new temporaries unless the caller passes the place for them. `dx` is the gradient of `x`.
A backward op adds the parameters' gradients to their `grad`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter, Tensor


class Status(NamedTuple):
    """The optimizer's scalars, which a tensor of five f64 keeps on the device."""

    updates: float  # applied so far
    skipped: float  # for a gradient that was not finite
    clean_run: float  # updates since the loss scale last changed
    gradient_norm: float  # before clipping
    gradient_factor: float  # clips and unscales the gradient; 0 skips the update


NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5  # a, b and c, from Keller Jordan's Muon


@dataclass(frozen=True)
class Matrices:
    """`count` matrices that lie one above the other, as the optimizer sees them."""

    master: Tensor
    copy: Tensor
    grad: Tensor
    momentum: Tensor
    count: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.master.shape[0] // self.count, self.master.shape[1]


class CoreOps(Protocol):
    def embed(self, tokens: Tensor, table: Parameter) -> Tensor:
        """The table's rows, in the wide type."""

    def embed_backward(self, d_out: Tensor, tokens: Tensor, order: Tensor, table: Parameter) -> None:
        """`order` is the stable argsort of `tokens`."""

    def linear(self, x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False) -> Tensor:
        """x weight^T + bias, in the wide type if asked."""

    def linear_backward(
        self, dy: Tensor, x: Tensor, weight: Parameter, bias: Parameter | None = None, dx: Tensor = None
    ) -> Tensor:
        """Returns dx. The weight may have no `grad`."""

    def scaled_sum(self, scale: float, x: Tensor, rest: Tensor = None) -> Tensor:
        """scale * x + rest, in the type of x."""

    def scale_columns(self, x: Tensor, factors: Tensor) -> None:
        """In place, by a wide vector."""

    def add_norm(
        self, residual: Tensor, branch: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of residual + branch, and that sum. LayerNorm with a bias, else RMSNorm. `branch` may be None."""

    def add_norm_backward(
        self, d_out: Tensor, d_total: Tensor, total: Tensor, weight: Parameter, bias: Parameter | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the residual and of the branch. `d_total` may be None."""

    def conv(
        self, x: Tensor, weight: Parameter, bias: Parameter | None, batch: Batch, state: Carry, silu: bool = True
    ) -> Tensor:
        """A depthwise causal convolution with weights (channels, taps). Its state is its last taps - 1 inputs."""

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
        """Fills `dx` and `d_state.initial`."""

    def gate(self, y: Tensor, z: Tensor) -> Tensor:
        """y * silu(z)."""

    def gate_backward(self, dy: Tensor, dz: Tensor, d_out: Tensor, y: Tensor, z: Tensor) -> None:
        """Fills `dy` and `dz`."""

    def squared_relu(self, x: Tensor) -> Tensor: ...

    def squared_relu_backward(self, d_out: Tensor, x: Tensor) -> Tensor: ...

    def gated_norm(self, y: Tensor, z: Tensor, weight: Parameter, eps: float, groups: int, gate_first: bool) -> Tensor:
        """rms(y * silu(z)) * weight, or else rms(y) * weight * silu(z), with each group of channels normed alone."""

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
        """Fills `dy` and `dz`."""

    def dropout(self, x: Tensor, rate: float, seed: Tensor, site: int) -> Tensor:
        """May overwrite `x`. The mask depends on the uint64 `seed` and on `site`, so this is its own backward."""

    def cross_entropy(
        self,
        features: Tensor,
        head: Parameter,
        bias: Parameter | None,
        targets: Tensor,
        weights: Tensor,
        loss_scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The losses of a linear head: minus what `score` gives for its wide logits, bit for bit. A target of -1 has 0.

        Given a `loss_scale`, also the features' gradient for sum(losses * weights) * loss_scale, and it adds to the
        head's. `weights` has one value for each token, or one for all.
        """

    def squared_error(
        self, losses: Tensor, outputs: Tensor, targets: Tensor, weight: Tensor = None, loss_scale: Tensor = None
    ) -> Tensor:
        """Fills `losses`, with 0 where the target is NaN. All three are matrices in the wide type.

        Given a `weight`, returns the outputs' gradient, for sum(losses) * weight * loss_scale.
        """

    def clip_and_unscale(
        self, status: Tensor, loss_scale: Tensor, grads: Tensor, clip: float, growth_interval: int
    ) -> None:
        """Sets `Status`. An overflow halves the loss scale and `growth_interval` clean updates double it, unless 0."""

    def adamw(
        self,
        master: Tensor,
        copy: Tensor,
        grads: Tensor,
        moments: Tensor,
        status: Tensor,
        learning_rate: Tensor,
        betas: tuple[float, float],
        eps: float,
        decay: float,
    ) -> None:
        """Updates the weights and their 16-bit `copy`, if any, and clears `grads`. `moments` has two rows."""

    def muon(
        self,
        group: Sequence[Matrices],
        status: Tensor,
        learning_rate: Tensor,
        momentum: float,
        scale: float,
        decay: float,
    ) -> None:
        """`adamw`'s counterpart for matrices of one shape, with Nesterov momentum.

        The direction is divided by its norm, and goes through NEWTON_SCHULZ_STEPS of x = a x + (b G + c G G) x, with
        G = x x^T. The weights move by `scale` times the rate times the result.
        """
