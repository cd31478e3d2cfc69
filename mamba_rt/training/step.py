"""Everything that a run keeps on the device, and the work of one step. Nothing here waits unless it says so."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Carry, Tensor
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.data.batches import DataBatch
from mamba_rt.distributed.group import ALONE, ProcessGroup
from mamba_rt.nn import quantization
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.finetune import FinetuneConfig
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.nn.formats import ChooseLayouts
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.config import RunConfig
from mamba_rt.training.objectives import CrossEntropy, Network, Objective, SquaredError
from mamba_rt.training.passes import Carried, LossProgram, OutputPrograms

Pending = Callable[[], np.ndarray]
Program = Callable[..., Pending]


@dataclass(frozen=True)
class Loss:
    """On its way from the device."""

    parts: list[Pending]
    scored: int
    group: ProcessGroup = ALONE  # whose losses are added up

    def wait(self) -> float:
        total = sum(float(part().sum(dtype=np.float64)) for part in self.parts)
        return sum(self.group.all_gather(total)) / max(1, self.scored)


def layouts_of(source: Checkpoint | None, finetune: FinetuneConfig) -> ChooseLayouts:
    """Projections are quantised if they are stored so, or if `finetune` asks for it."""
    if source:
        return functools.partial(source.layouts, quantize=finetune.quantize)
    return lambda shapes: quantization.layouts_for(shapes, finetune.quantize) if finetune.quantize else {}


def _network(ops: Backend, config: RunConfig, init: Checkpoint | None) -> tuple[Network, Objective]:
    head = config.head
    if not head.task:
        layouts = layouts_of(init, config.finetune)
        return LanguageModel(ops, config.model, True, config.finetune, layouts), CrossEntropy()
    network = FloatModel(ops, config.model, head.inputs, head.outputs, config.finetune)
    return network, CrossEntropy() if head.classifies else SquaredError()


class TrainStep:
    """Building one only plans its memory. It is given only its own `rows` of each of the group's batches."""

    def __init__(
        self,
        ops: Backend,
        config: RunConfig,
        group: ProcessGroup = ALONE,
        automatic: Recompute = "none",
        init: Checkpoint | None = None,
    ) -> None:
        """`automatic` is what train.recompute=auto stands for."""
        self.ops, self.config, self.group, train = ops, config, group, config.train
        self.recompute = automatic if train.recompute == "auto" else train.recompute
        self.network, objective = _network(ops, config, init)
        self.optimizer = Optimizer(self.network.parameters, config.optim, group)
        self._first_seed = int(np.random.default_rng(config.seed).integers(1 << 63))  # each pass's dropout has the next
        self._first_seed += group.rank << 44
        self.rows = group.shards(slice(0, train.batch_size))[group.rank]
        self.shape = self.rows.stop - self.rows.start, train.seq_len // train.segments
        self.segments = [np.s_[:, start : start + self.shape[1]] for start in range(0, train.seq_len, self.shape[1])]

        def new_state() -> Tensor:
            return ops.zeros((self.shape[0], self.network.stack.layout.width(compact=True)), ops.wide)

        segmented = train.segments > 1
        self.state = Carry(new_state(), new_state()) if segmented or train.carry_state else Carry()
        self.d_state = Carry(new_state(), new_state()) if segmented else Carry()
        self.carried = new_state() if train.carry_state else None  # from one batch to the next
        self._starts = [new_state() for _ in self.segments[1:]]  # of all but the last segment
        self._no_gradient = new_state() if segmented else None
        self._compile(objective, init)

    def _compile(self, objective: Objective, init: Checkpoint | None) -> None:
        config, train, segmented = self.config, self.config.train, len(self.segments) > 1
        balance_loss = train.balance_loss if "moe" in config.model.kinds else 0.0
        program = functools.partial(
            LossProgram, self.network, self.shape, objective=objective, balance_loss=balance_loss
        )
        learn = functools.partial(
            program, self.optimizer.loss_scale, True, self.recompute, Carried(self.state, self.d_state, compact=True)
        )
        self._backward: Program = learn()
        self._last_backward: Program = self._backward
        if self.optimizer.collectives:
            self._last_backward = learn(then=self.optimizer.all_reduce_gradients)
        carried = Carried(self.state, compact=True) if segmented else Carried()
        self._forward = program(dropout=True, carried=carried) if segmented else None
        self._score: Program = program(carried=carried)
        self._logits = OutputPrograms(self.network, self.shape, False, carried) if config.head.classifies else None

    @property
    def has_accuracy(self) -> bool:
        return self.config.head.classifies

    def load_reference(self, init: Checkpoint) -> None:
        """For an objective that compares the model with another."""

    def count(self, batch: DataBatch) -> int:
        """How many of the losses that are averaged it has."""
        return batch.scored

    def step(self, step: int, windows: DataBatch, meanwhile: Callable[[], None] = lambda: None) -> Loss:
        """Calls `meanwhile` whenever the device has just been given a pass to work on."""
        parts, scored = [], sum(self.group.all_gather(self.count(windows)))
        for part in self.passes(step, windows, scored):
            parts.append(part)
            meanwhile()
        self.optimizer.step(self.config.optim.learning_rate(step, self.config.train.steps))
        return Loss(parts, scored, self.group)

    def passes(self, step: int, windows: DataBatch, scored: int | None = None) -> Iterator[Pending]:
        """Adds the gradients of the mean loss over a step's batches, and gives the losses of each backward pass."""
        scored = sum(self.group.all_gather(self.count(windows))) if scored is None else scored
        weight, train = 1 / max(1, scored), self.config.train
        for number, batch in enumerate(map(DataBatch, *windows), step * train.accumulate):
            ending = self._backward if (number + 1) % train.accumulate else self._last_backward
            yield from self._through_time(batch, weight, self._first_seed + number * train.segments, ending)

    def expert_counts(self) -> Pending | None:
        """How many of the last batch's tokens chose each expert, with a row for each layer that has experts."""
        return self.ops.fetch(self.network.stack.expert_counts) if "moe" in self.config.model.kinds else None

    def evaluate(self, batches: Iterable[DataBatch]) -> float:
        """Waits for the mean loss, without dropout."""
        return self._mean(self._score, batches)

    def accuracy(self, batches: Iterable[DataBatch]) -> float:
        """Waits for the share of the targets that are a classifier's likeliest class."""
        return self._mean(self._hits, batches)

    def _hits(self, x: np.ndarray, targets: np.ndarray, positions: np.ndarray) -> Pending:
        assert self._logits
        self._logits.upload(x, positions)
        logits = self.ops.fetch(self._logits.forward())
        return lambda: logits().argmax(axis=1) == targets.ravel()

    def _mean(self, program: Program, batches: Iterable[DataBatch]) -> float:
        total, scored = 0.0, 0
        waiting: deque[Pending] = deque()
        for batch in batches:
            scored += self.count(batch)
            for segment in self.segments:
                waiting.append(program(*batch.part(segment)))
                if self._starts:
                    self.ops.copy(self.state.initial, self.state.final)
                if len(waiting) > 4:
                    total += Loss([waiting.popleft()], 1).wait()
        return sum(self.group.all_gather(total + Loss(list(waiting), 1).wait())) / sum(self.group.all_gather(scored))

    def profile(self) -> list[tuple[Any, float]]:
        """Each launch of a GPU's step, with its seconds."""
        runs: list[tuple[Any, int]] = [*self._launches(), (self.optimizer, 1)]
        return [timing for owner, count in runs for timing in owner.program.profile() * count]

    def _launches(self) -> list[tuple[Any, int]]:
        """The owner of each program of the passes, and how often a step runs it."""
        batches, segments = self.config.train.accumulate, len(self.segments)
        forward = [(self._forward, batches * (segments - 1))] if self._forward else []
        return [(self._backward, batches * segments), *forward]

    def _through_time(self, batch: DataBatch, weight: float, seed: int, ending: Program) -> Iterator[Pending]:
        """Forward over the segments, keeping the state that each starts from; then back, handing on its gradient."""
        ops, state, d_state, last = self.ops, self.state, self.d_state, len(self._starts)

        def run(program: Program | None, index: int) -> Pending:
            assert program
            segment = batch.part(self.segments[index]) if last else batch
            return program(*segment, weight, seed + index)

        if self.carried is not None:
            ops.copy(state.initial, self.carried)
        for index, start in enumerate(self._starts):
            ops.copy(start, state.initial)
            run(self._forward, index)
            ops.copy(state.initial, state.final)
        if last:
            ops.copy(d_state.final, self._no_gradient)
        yield run(self._backward if last else ending, last)
        if self.carried is not None:
            ops.copy(self.carried, state.final)
        for index in reversed(range(last)):
            ops.copy(state.initial, self._starts[index])
            ops.copy(d_state.final, d_state.initial)
            yield run(self._backward if index else ending, index)
