"""The optimizer's settings, and the learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from mamba_rt.utils.schema import Fraction, Natural, NotNegative, Positive, Rule

SCHEDULE_KEYS = "warmup_steps", "decay_steps", "final_lr_fraction"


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
    decay_steps: Natural | None = None  # None: a cosine over all steps after the warm-up
    method: Literal["adamw", "muon"] = "adamw"  # for the blocks' matrices; all else takes AdamW
    momentum: Fraction = 0.95  # Muon's

    def learning_rate(self, step: int, steps: int) -> float:
        """For `step`, counted from 1. After a linear warm-up, it falls to its final fraction at `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_steps is None:
            progress = (step - self.warmup_steps - 1) / max(1, steps - self.warmup_steps - 1)
            fallen = (1 - math.cos(math.pi * progress)) / 2
        else:
            start = max(self.warmup_steps, steps - self.decay_steps)
            fallen = max(0, step - start) / max(1, steps - start)
        return self.lr * (1 - (1 - self.final_lr_fraction) * fallen)
