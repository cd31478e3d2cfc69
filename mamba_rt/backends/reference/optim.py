"""Clipping, AdamW and Muon in NumPy."""

import math
from collections.abc import Sequence

import numpy as np

from mamba_rt.backends.interface.core import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, Matrices, Status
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

    def muon(
        self,
        group: Sequence[Matrices],
        status: Tensor,
        learning_rate: Tensor,
        momentum: float,
        scale: float,
        decay: float,
    ) -> None:
        factor, rate = Status(*status.tolist()).gradient_factor, float(learning_rate[0])
        for each in group:
            if factor:
                gradient = each.grad * factor
                each.momentum[...] += (1 - momentum) * (gradient - each.momentum)
                direction = gradient + momentum * (each.momentum - gradient)
                update = _orthogonalized(direction.reshape(each.count, *each.shape))
                each.master[...] *= 1 - rate * decay
                each.master[...] -= rate * scale * update.reshape(each.master.shape)
            each.grad[...] = 0


def _orthogonalized(x: np.ndarray) -> np.ndarray:
    if x.shape[1] > x.shape[2]:
        return _orthogonalized(x.swapaxes(1, 2)).swapaxes(1, 2)
    (a, b, c), x = NEWTON_SCHULZ, x / np.maximum(np.linalg.norm(x, axis=(1, 2), keepdims=True), 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.swapaxes(1, 2)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
