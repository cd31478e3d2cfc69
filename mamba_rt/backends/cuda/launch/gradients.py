"""Puts off the weights' gradients, which nothing in a backward pass waits for. That saves memory and time.

Memory: the backward kernel of the layer before a projection has the projection's input at hand. It writes that again,
so the forward pass need not keep it.

Time: a gradient seldom has the tiles to fill every SM evenly, and a norm's backward kernel can keep memory busy from a
few of them. So the gradient runs beside the next such launch. When it runs changes none of its bits.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from mamba_rt.backends.cuda.device import Launch, Work
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.program import Program
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.runtime import Result

MOST_WAITING = 2  # since each holds on to its operands
# The launches that are bound by memory, and how many gradients must wait for one to run beside it.
# The convolution's needs more SMs than the others, so it is the last resort.
PARTNERS = dict.fromkeys(["add_norm_backward", "gated_norm_backward", "gate_backward", "mamba3_gate_backward"], 1)
PARTNERS["conv_backward"] = MOST_WAITING

Input = TypeVar("Input")


@dataclass(frozen=True, eq=False)
class Gradient:
    x: Any  # the projection's input, in the form that the product takes
    add: Callable[[Any], None]  # records it, given that
    launches: list[Work]

    @property
    def gemm(self) -> Launch | None:
        """The launch that leaves some SMs to another, if it has one."""
        return next((each for each in self.launches if isinstance(each, Launch) and each.leaves_room), None)

    def must_precede(self, later: Sequence[Work]) -> bool:
        return any(_writes_into(own, work) or _writes_into(work, own) for own in self.launches for work in later)


class WeightGradients(Reductions):
    _waiting: list[Gradient] | None = None  # none of them depends on another. None in an operator, which has one stream
    is_put_off = False  # of what is being recorded

    def put_off(self, add: Callable[[Input], None], x: Input) -> None:
        """Records add(x), now or later."""
        if self._waiting is None:
            return add(x)
        self.is_put_off = True
        try:
            gradient = Gradient(x, add, self._draft(lambda: add(x))[0])
        finally:
            self.is_put_off = False
        self._release(lambda each: each.must_precede(gradient.launches))
        self._waiting.append(gradient)

    def can_remake(self, out: Tensor, source: Tensor) -> None:
        """For a forward op whose backward op is also given `source`, and can write `out` again."""
        self._results[source] = out

    @contextlib.contextmanager
    def remaking(self, source: Tensor) -> Iterator[Tensor | None]:
        """For that backward op: where to write the result again, or None if no gradient waits for it."""
        waiting = self._waiting or []
        readers = [each for each in waiting if each.x is self._results.get(source)]
        for gradient in readers:
            waiting.remove(gradient)
        if not readers:
            yield None
            return
        yield (out := self.empty(readers[0].x.shape, self.dtype))
        for gradient in readers:
            self.put_off(gradient.add, out)

    def finish_gradients(self) -> None:
        self._release(lambda _: True)

    def record(self, work: Work) -> None:
        if waiting := self._waiting:
            self._release(lambda each: not each.gemm or each.must_precede([work]))
            self._release(lambda each: each in waiting[:-MOST_WAITING])
        if not (waiting and isinstance(work, Launch) and len(waiting) >= PARTNERS.get(work.name, math.inf)):
            return super().record(work)
        gradient = waiting.pop(0)
        for each in gradient.launches:
            super().record(replace(work, aside=gradient.gemm) if each is gradient.gemm else each)

    def compile(self, function: Callable[[], Result]) -> Program[Result]:
        def whole() -> Result:
            result = function()
            self.finish_gradients()
            return result

        with self._waiting_in([]):
            return super().compile(whole)

    @functools.cached_property
    def _results(self) -> WeakKeyDictionary[Tensor, Tensor]:
        return WeakKeyDictionary()

    def _draft(self, function: Callable[[], Result]) -> tuple[list[Work], Result]:
        with self._waiting_in(None):
            return super()._draft(function)

    @contextlib.contextmanager
    def _waiting_in(self, waiting: list[Gradient] | None) -> Iterator[None]:
        outer, self._waiting = self._waiting, waiting
        try:
            yield
        finally:
            self._waiting = outer

    def _release(self, is_due: Callable[[Gradient], bool]) -> None:
        waiting = self._waiting or []
        for gradient in list(filter(is_due, waiting)):
            waiting.remove(gradient)
            self.recording.extend(gradient.launches)


def _writes_into(writer: Work, other: Work) -> bool:
    return any(written.overlaps(used) for written in writer.written() for used in other.tensors())
