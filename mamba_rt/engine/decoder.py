"""The decode programs over a runner's cache. Each row of the batch continues one request, or is padding."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from mamba_rt.backends.interface.inputs import Inputs
from mamba_rt.backends.interface.runtime import Batch
from mamba_rt.backends.interface.sampling import Settings
from mamba_rt.engine.cache import Slot, runs
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.request import Request
from mamba_rt.engine.runner import Runner, set_place
from mamba_rt.nn.blocks import ForwardContext

SHALLOW = 32  # a model of up to so many blocks steps so fast that one program takes more steps
Drawn = tuple[list[list[int]], list[list[float]]]  # each row's tokens, and their log-probabilities


class Decoder:
    """`step` is the program for one token of each row, and `decode` for `decode_steps` tokens."""

    def __init__(self, runner: Runner) -> None:
        self.model, self.ops, self.cache, self.rows = runner.model, runner.ops, runner.cache, runner.room.sequences
        ops, rows = self.ops, self.rows
        self.decode_steps = 1
        if ops.traits.asynchronous:
            self.decode_steps = 8 if len(self.cache.layers) <= SHALLOW else 4
        self._seen = ops.zeros((rows, self.model.config.vocab_size), np.uint8)
        # A row for each step: the tokens, then their log-probabilities. A program ends on the last row.
        self._drawn = ops.zeros((self.decode_steps, 2 * rows), np.int32)
        settings = (rows, len(Settings._fields)), np.float32
        fields = {"seeds": ((rows,), np.uint64), "settings": settings, "positions": ((rows,), np.int32)}
        self._controls = Inputs(ops, **fields, **runner.place_fields(rows))
        self.positions = self._controls.host["positions"]  # of each row's next input, as the device will have it
        self.positions[:] = -1
        self._changed = True
        self.decode = ops.compile(functools.partial(self._decode, self.decode_steps))
        self.step = ops.compile(functools.partial(self._decode, 1))
        ops.reserve("generate fewer sequences at a time, or use a 16-bit dtype")

    def admit(self, rows: list[int], requests: Sequence[Request], slots: Sequence[Slot]) -> None:
        """Each slot holds all but the last token of its request's prompt."""
        ops, host = self.ops, self._controls.host
        last_tokens = np.array([request.prompt[-1] for request in requests])
        for source, target in runs(rows):
            ops.write(self._drawn[-1][target], last_tokens[source])
        host["seeds"][rows] = np.array([request.seed for request in requests], np.uint64)
        host["positions"][rows] = [request.first_position for request in requests]
        wanted = np.array([[getattr(each.sampling, name) for name in Settings._fields] for each in requests], float)
        host["settings"][rows] = np.where(wanted > 0, wanted.clip(1e-30, 1e30), 0)  # all stay finite in f32
        for row, request, slot in zip(rows, requests, slots, strict=True):
            set_place(self._controls, row, slot)
            if request.sampling.repetition_penalty != 1:
                seen = np.zeros(self._seen.shape[1], np.uint8)
                seen[request.prompt[request.prompt < len(seen)]] = 1
                ops.write(self._seen[row], seen)
        self._changed = True

    def release(self, row: int) -> None:
        self.positions[row] = -1
        self._changed = True

    def start(self, most_steps: int, meter: Meter | None) -> Callable[[], Drawn]:
        """Starts one step, or several if that many are allowed. Calling the result waits for their tokens."""
        running = self.positions >= 0
        if self._changed:
            if not running.all():
                self._controls.host["slots"][~running] = self.cache.idle_slot
            self._controls.upload()
            self._changed = False
        steps = self.decode_steps if most_steps >= self.decode_steps else 1
        program = self.decode if steps > 1 else self.step
        meter.call(self.ops, program) if meter else program()
        self.positions[running] += steps
        arrived = self.ops.fetch(self._drawn)

        def wait() -> Drawn:
            drawn = arrived()[-steps:].T
            return drawn[: self.rows].tolist(), drawn[self.rows :].view(np.float32).tolist()

        return wait

    def _decode(self, steps: int) -> None:
        controls, rows = self._controls, self.rows
        positions, places = controls["positions"], {name: controls[name] for name in ("slots", "page_table")}
        tokens = self._drawn[-1][:rows]
        for step in range(steps):
            batch = Batch(positions.reshape(rows, 1), "decode", **places, decode_steps=(step, steps))
            logits = self.model.read_out(self.model.features(tokens, ForwardContext(batch, self.cache.layers)))
            drawn = self._drawn[step - steps]
            tokens, logprobs = drawn[:rows], drawn[rows:].view(np.float32)
            self.ops.sample(tokens, logprobs, positions, self._seen, logits, controls["settings"], controls["seeds"])
