"""The thread that steps the engine, and the hand-over of its outputs to the event loop."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator

from mamba_rt.api.engine import Engine
from mamba_rt.engine.output import NOT_FINITE, Output
from mamba_rt.server.fields import ApiError
from mamba_rt.server.orders import Order

IDLE_SECONDS = 0.1  # between looks at whether to stop


class Job:
    """One order's outputs, which gather here until the client takes them. So a slow client holds up nobody."""

    def __init__(self) -> None:
        self.unfinished: dict[int, int] = {}  # the index of each choice, by the engine's id
        self._news: defaultdict[int, list[Output]] = defaultdict(list)
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def put(self, output: Output) -> None:
        self._news[self.unfinished[output.request_id]].append(output)
        if output.finish:
            del self.unfinished[output.request_id]
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    async def news(self) -> AsyncIterator[dict[int, list[Output]]]:
        """All that has arrived since the last time, by choice."""
        while self.unfinished or self._changed.is_set():
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            news, self._news = self._news, defaultdict(list)
            yield news


class Worker:
    """Its methods are for the event loop. The thread touches only the engine, and wakes the loop once a step."""

    def __init__(self, engine: Engine, capacity: int, on_failure: Callable[[], object]) -> None:
        self.engine, self.capacity, self._on_failure = engine, capacity, on_failure
        self.failure: Exception | None = None  # of a step, after which the engine cannot go on
        self._jobs: dict[int, Job] = {}  # by the engine's ids
        self._stopping = False

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            thread.join()

    def check_room(self, sequences: int) -> None:
        if self.failure:
            raise _broken()
        if len(self._jobs) + sequences > self.capacity:
            raise ApiError("the queue is full: try again later", status=429, code="rate_limit_exceeded")

    @contextlib.contextmanager
    def running(self, order: Order) -> Iterator[Job]:
        """Leaving the block aborts whatever has not ended."""
        self.check_room(len(order.prompts) * order.n)
        job = Job()
        try:
            for index, (prompt, params) in enumerate(order.sequences()):
                constraint = order.grammar.copy() if order.grammar else None
                request_id = self.engine.add(prompt.ids, params, constraint=constraint, text=True)
                job.unfinished[request_id], self._jobs[request_id] = index, job
            yield job
        finally:
            self._abort(job)

    def cancel(self, job: Job, error: Exception) -> None:
        self._abort(job)
        job.fail(error)

    def cancel_all(self, error: Exception) -> None:
        for job in set(self._jobs.values()):
            self.cancel(job, error)

    def _abort(self, job: Job) -> None:
        while job.unfinished:
            request_id, _ = job.unfinished.popitem()
            self.engine.abort(request_id)
            del self._jobs[request_id]

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while not self._stopping:
                if self.engine.wait(IDLE_SECONDS) and (outputs := self.engine.step()):
                    loop.call_soon_threadsafe(self._deliver, outputs)
        except Exception as error:  # such as a GPU that has gone; the server raises it again once it has stopped
            loop.call_soon_threadsafe(self._break_down, error)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if not (job := self._jobs.get(output.request_id)):
                continue
            if output.error:
                self.cancel(job, ApiError(output.error, status=500 if output.error == NOT_FINITE else 400))
                continue
            job.put(output)
            if output.finish:
                del self._jobs[output.request_id]

    def _break_down(self, error: Exception) -> None:
        self.failure = error
        self.cancel_all(_broken())
        self._on_failure()


def _broken() -> ApiError:
    return ApiError("the engine has failed, and the server is stopping", status=500)
