"""Clipping and AdamW in NumPy."""

import math

import numpy as np

from mamba_rt.backends.interface.core import Status
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.backends.reference.runtime import CpuRuntime


class Optim(CpuRuntime):
    def clip_and_unscale(
        self, status: Tensor, loss_scale: Tensor, grads: Tensor, clip: float, growth_interval: int
    ) -> None:
        old, scale = Status(*status), float(loss_scale[0])
        norm = math.sqrt(np.square(grads).sum()) / scale
        finite = math.isfinite(norm)
        factor = (min(1, clip / (norm + 1e-6)) if clip else 1) / scale if finite else 0
        clean_run = old.clean_run + 1 if finite else 0
        if growth_interval and not finite:
            loss_scale[0] = max(scale / 2, 1)
        if growth_interval and clean_run == growth_interval:
            loss_scale[0], clean_run = scale * 2, 0
        status[...] = Status(old.updates + finite, old.skipped + (not finite), clean_run, norm, factor)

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
        now, rate, (mean, square) = Status(*status.tolist()), float(learning_rate[0]), moments
        if now.gradient_factor:
            grads *= now.gradient_factor
            mean += (1 - betas[0]) * (grads - mean)
            square += (1 - betas[1]) * (grads * grads - square)
            spread = np.sqrt(square / (1 - betas[1] ** now.updates)) + eps
            master *= 1 - rate * decay
            master -= rate / (1 - betas[0] ** now.updates) * mean / spread
        grads[...] = 0
