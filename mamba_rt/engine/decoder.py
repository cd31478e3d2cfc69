"""The decode programs over a runner's cache. Each row of a batch continues one request, or is padding."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mamba_rt.backends.interface.inputs import Inputs
from mamba_rt.backends.interface.runtime import Batch, Tensor
from mamba_rt.backends.interface.sampling import MAX_TOP
from mamba_rt.engine.output import Alternatives
from mamba_rt.engine.runner import Runner
from mamba_rt.engine.sampler import Sampler
from mamba_rt.engine.scheduler import Running
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.utils.sizes import ceil_div

SHALLOW = 32  # a model of up to so many blocks steps so fast that one program takes more steps


class Drawn(NamedTuple):
    """What one launch drew for one request."""

    running: Running
    ids: list[int]
    logprobs: list[float]
    top: Sequence[Alternatives] = ()


Launch = Callable[[], list[Drawn]]  # calling it waits for the device


def row_buckets(most: int) -> list[int]:
    """The sizes of batch that get programs."""
    return [rows for rows in (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, most, 64)) if rows < most] + [
        most
    ]


class Decoder:
    """A launch takes its input tokens from the one before, on the device, so the host need not wait for them.

    `start` runs whole steps. For requests that need the host before a draw, or more than its token after it,
    `start_logits` and `start_draw` are the two halves of one step.
    """

    def __init__(self, runner: Runner, buckets: Sequence[int] = ()) -> None:
        self.runner, self.model, self.ops, self.rows = runner, runner.model, runner.ops, runner.room.sequences
        ops, rows, vocabulary = self.ops, self.rows, self.model.config.vocab_size
        self.buckets, self.decode_steps = buckets or [rows], 1
        if ops.traits.asynchronous:
            self.decode_steps = 8 if len(runner.cache.layers) <= SHALLOW else 4
        else:  # where a program costs nothing to make, and padding as much as a request
            self.buckets = range(1, rows + 1)
        self.sampler = Sampler(ops, vocabulary, runner.room.slots)
        # A row for each step: the tokens, then their log-probabilities. A program ends on the last row.
        self._drawn = ops.zeros((self.decode_steps, 2 * rows), np.int32)
        self._carried = ops.zeros((rows,), np.int32)
        counts = dict.fromkeys(["positions", "top"], ((rows,), np.int32))
        self._controls = Inputs(ops, **Sampler.fields(rows), **counts, **runner.place_fields(rows))
        self.mask_bytes = 4 * ceil_div(vocabulary, 32)
        self._batch: list[Running] = []  # of the last launch
        self._uploaded: Any = None  # the positions that the device has, and the pages that it knows
        self.programs: dict[tuple[str, int, int], Callable[[], Any]] = {}

    def start(self, batch: Sequence[Running], steps: int) -> Launch:
        """`steps` is 1 or `decode_steps`."""
        self._arrange(batch)
        self._run("steps", steps)
        return self._launched(steps)

    def start_logits(self, batch: Sequence[Running]) -> None:
        self._arrange(batch)
        self._run("logits")

    def start_draw(self, masks: Mapping[Running, np.ndarray]) -> Launch:
        batch = self._batch
        if masks:
            rows = np.zeros((len(batch), self.mask_bytes), np.uint8)
            for row, each in enumerate(batch):
                rows[row] = masks.get(each, 0)
            self.ops.write(self._masks[: len(batch)], rows.view(np.int32))
        top_ids, top_logprobs = map(self.ops.fetch, self._run("draw"))
        plain = self._launched(1)

        def wait() -> list[Drawn]:
            drawn = []
            for each, ids, logprobs in zip(plain(), top_ids().tolist(), top_logprobs().tolist(), strict=False):
                drawn.append(each._replace(top=[alternatives(ids[: each.running.top], logprobs)]))
            return drawn

        return wait

    def pause(self) -> Launch:
        """A launch that draws nothing. Waiting for it keeps the host from running far ahead of a long prompt."""
        arrived = self.ops.fetch(self._carried)

        def wait() -> list[Drawn]:
            arrived()
            return []

        return wait

    def all_programs(self) -> list[Callable[[], Any]]:
        """With padding for their inputs."""
        self._arrange([])
        for rows in self.buckets:
            for kind, steps in ("steps", self.decode_steps), ("steps", 1), ("logits", 1), ("draw", 1):
                self.program(kind, rows, steps)
        return list(self.programs.values())

    def step(self) -> Any:
        """The program for one step of the largest batch."""
        return self.program("steps", self.rows)

    def program(self, kind: str, rows: int, steps: int = 1) -> Callable[[], Any]:
        if (kind, rows, steps) not in self.programs:
            functions: dict[str, Callable[[], Any]] = {
                "steps": functools.partial(self._steps, rows, steps),
                "logits": functools.partial(self._keep_logits, rows),
                "draw": functools.partial(self._draw_kept, rows),
            }
            program = self.ops.compile(functions[kind])
            self.ops.reserve("generate fewer sequences at a time, or use a 16-bit dtype")
            self.programs[kind, rows, steps] = program
            if self.runner.meter:
                self.runner.meter.resume()
        return self.programs[kind, rows, steps]

    def _run(self, kind: str, steps: int = 1) -> Any:
        program = self.program(kind, self.buckets[bisect.bisect_left(self.buckets, len(self._batch))], steps)
        return self.runner.meter.call(self.ops, program) if self.runner.meter else program()

    def _arrange(self, batch: Sequence[Running]) -> None:
        """Gives the requests the first rows, in the order of their slots. While nothing changes, nothing is copied."""
        batch = sorted(batch, key=lambda each: each.slot.index)
        if batch == self._batch and self._uploaded == _progress(batch):
            return
        self._set_tokens(batch)
        host = self._controls.host
        host["positions"][:], host["top"][:] = -1, 0
        host["positions"][: len(batch)] = [each.position for each in batch]
        host["top"][: len(batch)] = [each.top for each in batch]
        self.sampler.set_rows(self._controls, batch)
        self.runner.set_places(self._controls, [each.slot for each in batch])
        self._controls.upload()
        self._batch = batch

    def _set_tokens(self, batch: Sequence[Running]) -> None:
        """The host writes the input tokens that it knows. The rest move from their rows of the last launch."""
        tokens, known = self._drawn[-1][: self.rows], np.zeros(self.rows, np.int32)
        last_rows = {each: row for row, each in enumerate(self._batch)}
        moves: list[list[int]] = []  # to, from, and how many
        for row, each in enumerate(batch):
            if not each.ahead:
                known[row] = (each.request.output or each.request.prompt)[-1]
            elif moves and [row, last_rows[each]] == [first + moves[-1][2] for first in moves[-1][:2]]:
                moves[-1][2] += 1
            else:
                moves.append([row, last_rows[each], 1])
        if moves:
            self.ops.copy(self._carried, tokens)
        self.ops.write(tokens, known)
        for target, source, count in moves:
            self.ops.copy(tokens[target : target + count], self._carried[source : source + count])

    def _launched(self, steps: int) -> Launch:
        batch, arrived = self._batch, self.ops.fetch(self._drawn)
        for each in batch:
            each.position += steps
        self._uploaded = _progress(batch)

        def wait() -> list[Drawn]:
            drawn = arrived()[-steps:].T
            ids, logprobs = drawn[: len(batch)], drawn[self.rows :][: len(batch)].view(np.float32)
            return list(map(Drawn, batch, ids.tolist(), logprobs.tolist()))

        return wait

    # The programs' ops.

    def _steps(self, rows: int, steps: int) -> None:
        for step in range(steps):
            tokens = self._drawn[step - steps - 1 if step else -1][:rows]
            self._draw(self._drawn[step - steps], self._logits(tokens))

    def _keep_logits(self, rows: int) -> None:
        self.ops.convert(self._kept_logits[:rows], self._logits(self._drawn[-1][:rows]))

    def _draw_kept(self, rows: int) -> tuple[Tensor, Tensor]:
        ops, logits = self.ops, self._kept_logits[:rows]
        top = ops.empty((rows, MAX_TOP), np.int32), ops.empty((rows, MAX_TOP), np.float32)
        self._draw(self._drawn[-1], logits, self._masks[:rows])
        ops.top_logprobs(*top, logits, self._controls["top"][:rows], self.sampler.vocabulary)
        return top

    def _logits(self, tokens: Tensor) -> Tensor:
        controls, rows = self._controls, tokens.shape[0]
        places = {name: controls[name][:rows] for name in ("slots", "page_table")}
        batch = Batch(controls["positions"][:rows].reshape(rows, 1), "decode", **places)
        return self.model.read_out(self.model.features(tokens, ForwardContext(batch, self.runner.cache.layers)))

    def _draw(self, drawn: Tensor, logits: Tensor, masks: Tensor = None) -> None:
        rows = logits.shape[0]
        self.sampler.draw(drawn[:rows], drawn[self.rows :][:rows].view(np.float32), logits, self._controls, masks)

    @functools.cached_property
    def _kept_logits(self) -> Tensor:
        return self.ops.zeros((self.rows, self.model.outputs), self.ops.wide)

    @functools.cached_property
    def _masks(self) -> Tensor:
        return self.ops.zeros((self.rows, self.mask_bytes // 4), np.int32)


def alternatives(ids: Sequence[int], logprobs: Sequence[float]) -> Alternatives:
    """An id of -1 says that the vocabulary has no more."""
    return {token: logprob for token, logprob in zip(ids, logprobs, strict=False) if token >= 0}


def _progress(batch: Sequence[Running]) -> list[tuple[int, int]]:
    return [(each.position, len(each.slot.pages)) for each in batch]
