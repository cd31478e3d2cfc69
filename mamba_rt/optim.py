"""AdamW over the flat parameter buffers, with clipping, loss scaling and the learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mamba_rt.ops.core import Status
from mamba_rt.parameters import Parameters, Role
from mamba_rt.schema import Fraction, Natural, NotNegative, Positive, Rule

FIRST_LOSS_SCALE = 2.0**16  # in f16; other types have the range to do without
PATIENCE = 1000  # clean updates before the loss scale doubles


@dataclass(frozen=True)
class OptimConfig:
    lr: Positive = 1e-3
    warmup_steps: Natural = 0
    final_lr_fraction: Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)] = 0.1
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NotNegative = 0.1
    vector_decay: NotNegative = 0.0  # of biases, norm weights, A_log and D
    clip: NotNegative = 1.0  # 0 is off

    def learning_rate(self, step: int, steps: int) -> float:
        """For `step`, counted from 1: a linear warm-up, then a cosine down to its final fraction at `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - self.warmup_steps - 1) / max(1, steps - self.warmup_steps - 1)
        return self.lr * (1 - (1 - self.final_lr_fraction) * (1 - math.cos(math.pi * progress)) / 2)


class AdamW:
    """Building one takes no memory yet; `reset` comes before the first step, unless the tensors are restored."""

    def __init__(self, parameters: Parameters, config: OptimConfig) -> None:
        self.parameters, self.config, self.ops = parameters, config, parameters.ops
        self.scales_loss = self.ops.dtype == np.float16
        self.moments = self.ops.zeros((2, parameters.size), self.ops.wide)
        self.status = self.ops.zeros((len(Status._fields),), np.float64)
        self.loss_scale = self.ops.zeros((1,), self.ops.wide)
        self._learning_rate = self.ops.zeros((1,), self.ops.wide)
        self.program = self.ops.compile(self._update)

    def reset(self) -> None:
        self.ops.write(self.loss_scale, np.array([FIRST_LOSS_SCALE if self.scales_loss else 1]))

    def step(self, learning_rate: float) -> None:
        """Applies and clears the gradients. Ones that are not finite are counted and change nothing."""
        self.ops.write(self._learning_rate, np.array([learning_rate]))
        self.program()

    def _update(self) -> None:
        flat, config = self.parameters, self.config
        self.ops.judge_gradients(self.status, self.loss_scale, flat.grads, config.clip, PATIENCE * self.scales_loss)
        for role, span in flat.spans.items():
            if span.stop > span.start:
                decay = config.vector_decay if role is Role.VECTOR else config.weight_decay
                copy = flat.copy if role is Role.MATRIX else None
                buffers = flat.master[span], copy, flat.grads[span], self.moments[:, span]
                self.ops.adamw(*buffers, self.status, self._learning_rate, config.betas, config.eps, decay)
