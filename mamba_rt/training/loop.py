"""The training loop. The host stays some steps ahead of the device, and waits only to validate or save."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from mamba_rt.backends.interface.core import Status
from mamba_rt.data import batches
from mamba_rt.data.batches import DataBatch
from mamba_rt.training import flops
from mamba_rt.training.diagnosis import first_fault
from mamba_rt.training.folder import RunFolder
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.reports import Reports
from mamba_rt.training.snapshot import Progress
from mamba_rt.training.step import Loss, Pending, TrainStep
from mamba_rt.training.text_data import Data
from mamba_rt.utils.errors import MambaError

WATCH_TOKENS = 1 << 14  # on a GPU, the host checks about one step in every this many tokens
MAX_AHEAD = 8  # steps
MAX_OVERFLOWS = 32  # in a row, in f16: by then the loss scale has long been 1


class Watched(NamedTuple):
    step: int
    loss: Loss
    status: Pending
    expert_counts: Pending | None


def steps_after(done: int, train_step: TrainStep, data: Data) -> Iterator[DataBatch]:
    train = train_step.config.train
    shape = train.accumulate, train.batch_size, train.seq_len
    return batches.training(data.train, shape, train_step.config.seed, done, train.carry_state, train_step.rows)


class TrainLoop:
    def __init__(
        self, recipe: Recipe, train_step: TrainStep, data: Data, folder: RunFolder, progress: Progress
    ) -> None:
        self.recipe, self.train_step, self.data, self.folder, self.progress = recipe, train_step, data, folder, progress
        self.ops, self.train = train_step.ops, train_step.config.train
        peak = flops.peak_speed(train_step.network, self.train.seq_len, train_step.group.size)
        self.reports = Reports(folder, self.train, progress.step, train_step.group.is_main, peak)
        self.stopped_by = self._signal = 0  # the signal that any rank received, and that this rank did
        self.timed_steps, self.timed_seconds = 0, 0.0  # without the first step, validation and saving
        self._watched: deque[Watched] = deque()
        self._first_step = progress.step + 1
        self._status = Status(*self.ops.read(train_step.optimizer.status).tolist())
        self._origin = time.perf_counter() - progress.elapsed
        self._lap = progress.step, time.perf_counter()

    def run(self) -> None:
        train, train_step, done = self.train, self.train_step, self.progress.step
        stride = max(1, WATCH_TOKENS // train.step_tokens) if self.ops.traits.asynchronous else 1
        ahead = min(stride, MAX_AHEAD)
        windows = steps_after(done, train_step, self.data)
        with self._catching_signals(), contextlib.closing(self.reports):
            for step in range(done + 1, train.steps + 1):
                loss = train_step.step(step, next(windows), functools.partial(self._catch_up, step - ahead))
                self.stopped_by = max(train_step.group.all_gather(self._signal))
                stopping = bool(self.stopped_by)
                validating = self.data.val is not None and self._due(step, train.eval_every)
                saving = stopping or self._due(step, train.save_every)
                pausing = validating or saving or step == self._first_step
                if pausing or step % stride == 0 or step % train.log_every == 0:
                    status = self.ops.fetch(train_step.optimizer.status)
                    self._watched.append(Watched(step, loss, status, train_step.expert_counts()))
                if pausing or not self.ops.traits.asynchronous:
                    self._catch_up(step, validating)
                if saving or self.progress.best_step == step:
                    self.progress.step, self.progress.elapsed = step, time.perf_counter() - self._origin
                    self.folder.save(self.recipe, train_step, self.progress)
                if pausing:
                    self._lap = step, time.perf_counter()
                if stopping:
                    break
        self.reports.finish()

    def _due(self, step: int, every: int) -> bool:
        return step == self.train.steps or (every > 0 and step % every == 0)

    def _catch_up(self, step: int, validating: bool = False) -> None:
        """Waits for the watched steps up to this one."""
        while self._watched and self._watched[0].step <= step:
            watched = self._watched.popleft()
            self._receive(watched, validating and watched.step == step)

    def _receive(self, watched: Watched, validating: bool) -> None:
        step, loss, status = watched.step, watched.loss.wait(), Status(*watched.status().tolist())
        self._check(step, loss, status)
        self.reports.advance(step)
        if not (validating or step == 1 or self._due(step, self.train.log_every)):
            return

        steps, seconds = step - self._lap[0], time.perf_counter() - self._lap[1]
        self._lap = step, self._lap[1] + seconds
        if step > self._first_step:
            self.timed_steps, self.timed_seconds = self.timed_steps + steps, self.timed_seconds + seconds
        record: dict[str, Any] = {"step": step, "loss": loss} if watched.loss.scored else {"step": step}
        if validating:
            record["val_loss"] = self._validate(step)
            if self.train_step.has_accuracy:
                record["val_accuracy"] = self.train_step.accuracy(self._held_out())
        record["lr"] = self.train_step.config.optim.learning_rate(step, self.train.steps)
        if math.isfinite(status.gradient_norm):
            record["grad_norm"] = status.gradient_norm
        if status.skipped:
            record["skipped"] = int(status.skipped)
        if watched.expert_counts and (counts := watched.expert_counts()).any():
            record["expert_load"] = float(counts.max() / counts.mean())
        record["tokens_per_second"] = round(steps * self.train.step_tokens / seconds)
        record["elapsed"] = round(time.perf_counter() - self._origin, 3)
        self.reports.log(record)

    def _check(self, step: int, loss: float, status: Status) -> None:
        """The device skips an update that is not finite. That stops the run, except for a few overflows in f16."""
        tolerated = MAX_OVERFLOWS if self.train_step.optimizer.scales_loss else 0
        if tolerated and status.updates > self._status.updates:
            self._status = status
        if status.skipped > self._status.skipped + tolerated:
            self._fail(step - int(status.clean_run))
        if not math.isfinite(loss):
            self._fail(step)

    def _held_out(self) -> Iterator[DataBatch]:
        return (batch.part(self.train_step.rows) for batch in self.data.validation(self.train))

    def _validate(self, step: int) -> float:
        progress, loss = self.progress, self.train_step.evaluate(self._held_out())
        if not math.isfinite(loss):
            self._fail(step + 1)
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_step, progress.best_loss = step, loss
        return loss

    def _fail(self, step: int) -> NoReturn:
        fault = first_fault(self.train_step, step, next(steps_after(step - 1, self.train_step, self.data)))
        kept = f"the checkpoint of step {self.progress.step} is intact" if self.progress.step else "nothing was saved"
        raise MambaError(f"step {step}: {fault}; {kept}; try a lower 'optim.lr'")

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """SIGINT and SIGTERM ask the loop to save and stop."""

        def note(number: int, _: object) -> None:
            self._signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        with contextlib.ExitStack() as stack:
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, note))
            yield
