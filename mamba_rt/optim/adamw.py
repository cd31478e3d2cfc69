"""AdamW over the flat parameter buffers, with clipping, loss scaling and the learning-rate schedule."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mamba_rt.backends.interface.core import Status
from mamba_rt.backends.interface.runtime import Tensor, split
from mamba_rt.distributed.group import ALONE, ProcessGroup
from mamba_rt.nn.parameters import ALIGNMENT, Entry, Parameters, Role
from mamba_rt.utils.schema import Fraction, Natural, NotNegative, Positive, Rule

FIRST_LOSS_SCALE = 2.0**16  # in f16; other types have the range to do without
GROWTH_INTERVAL = 1000  # clean updates before the loss scale doubles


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
    """Building one takes no memory yet; `reset` comes before the first step, unless the tensors are restored.

    In a group, each rank keeps the moments of one shard of the weights, updates that shard and sends it to the others.
    """

    def __init__(self, parameters: Parameters, config: OptimConfig, group: ProcessGroup = ALONE) -> None:
        self.parameters, self.config, self.ops = parameters, config, parameters.ops
        self.scales_loss = self.ops.dtype == np.float16
        self.collectives = group.connect(self.ops)
        self._shards = {role: group.shards(span, ALIGNMENT) for role, span in parameters.spans.items()}
        own = {role: shards[group.rank] for role, shards in self._shards.items()}
        sizes = [shard.stop - shard.start for shard in own.values()]
        self.moments = self.ops.zeros((2, sum(sizes)), self.ops.wide)
        self._own = {role: (own[role], part) for role, part in zip(own, split(self.moments, *sizes), strict=True)}
        self.status = self.ops.zeros((len(Status._fields),), np.float64)
        self.loss_scale = self.ops.zeros((1,), self.ops.wide)
        self._learning_rate = self.ops.zeros((1,), self.ops.wide)
        self.program = self.ops.compile(self._update)
        self._share_masters = self.ops.compile(lambda: self._share(parameters.master, Role.MATRIX))

    def reset(self) -> None:
        self.ops.write(self.loss_scale, np.array([FIRST_LOSS_SCALE if self.scales_loss else 1]))

    def step(self, learning_rate: float) -> None:
        """Applies and clears the gradients. Ones that are not finite are counted and change nothing."""
        self.ops.write(self._learning_rate, np.array([learning_rate]))
        self.program()

    def all_reduce_gradients(self) -> None:
        """An op, which ends the last backward pass before a `step`."""
        if self.collectives:
            self.collectives.all_reduce(self.parameters.grads)

    def gather_masters(self) -> None:
        """Comes before weights are read, since a step sends the other ranks only the 16-bit copy of a matrix."""
        if self.collectives and self.parameters.copy is not None:
            self._share_masters()

    def moments_of(self, entry: Entry) -> tuple[Tensor, int]:
        """Two rows for those of a parameter's elements that are in this rank's shard, and the first one's index."""
        shard, moments = self._own[entry.role]
        offset = entry.offset - shard.start
        first, end = max(0, offset), max(0, offset + math.prod(entry.shape))
        return moments[:, first:end], first - offset

    def _update(self) -> None:
        flat, config, matrices = self.parameters, self.config, self.parameters.spans[Role.MATRIX].start
        self.ops.clip_and_unscale(
            self.status, self.loss_scale, flat.grads, config.clip, GROWTH_INTERVAL * self.scales_loss
        )
        copies: dict[Role, Tensor] = {} if flat.copy is None else {Role.MATRIX: flat.copy}
        for role, (shard, moments) in self._own.items():
            if shard.stop > shard.start:
                decay = config.vector_decay if role is Role.VECTOR else config.weight_decay
                copy = copies[role][shard.start - matrices : shard.stop - matrices] if role in copies else None
                buffers = flat.master[shard], copy, flat.grads[shard], moments
                self.ops.adamw(*buffers, self.status, self._learning_rate, config.betas, config.eps, decay)
        if self.collectives:
            self.collectives.clear(flat.grads)
            for role in self._shards:
                if role in copies:
                    self._share(copies[role], role, matrices)
                else:
                    self._share(flat.master, role)
        for entry in flat.learned.values():
            entry.format.refresh()

    def _share(self, flat: Tensor, role: Role, start: int = 0) -> None:
        if self.collectives:
            self.collectives.all_gather(
                [flat[shard.start - start : shard.stop - start] for shard in self._shards[role]]
            )
