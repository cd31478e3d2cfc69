"""Collectives as part of a GPU's programs. Reductions go in buckets, beside the launches that follow them."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from mamba_rt.backends.cuda.device import LibraryCall
from mamba_rt.backends.cuda.launch.gradients import WeightGradients
from mamba_rt.backends.cuda.tensor import Tensor

BUCKET = 8 << 20  # elements


class Transport(Protocol):
    """`nccl.Nccl` is the real one. Each method is given the program's stream last."""

    def start_sum(self, vector: Tensor, stream: int) -> None:
        """Follows the stream's work so far, and does not hold up its later work."""

    def finish_sums(self, stream: int) -> None: ...

    def all_gather(self, parts: Sequence[Tensor], stream: int) -> None: ...


class CudaCollectives:
    def __init__(self, ops: WeightGradients, transport: Transport) -> None:
        self.ops, self.transport = ops, transport

    def all_reduce(self, vector: Tensor) -> None:
        self.ops.finish_gradients()
        launches, size = self.ops.recording, BUCKET * vector.dtype.itemsize
        buckets = [vector[start : start + BUCKET] for start in range(0, vector.size, BUCKET)]
        # After so many launches. The first stays first, since it alone waits for all earlier work.
        ready = [1] * len(buckets)
        for count, launch in enumerate(launches, 1):
            for tensor in launch.tensors():
                if tensor.buffer is vector.buffer:
                    start = tensor.offset - vector.offset
                    for index in range(max(0, start // size), min(len(buckets), -(-(start + tensor.span) // size))):
                        ready[index] = count
        for index in sorted(range(len(buckets)), key=lambda index: -ready[index]):
            launches.insert(
                ready[index], _call("start_sum", [buckets[index]], self.transport.start_sum, buckets[index])
            )
        self.ops.record(_call("finish_sums", [vector], self.transport.finish_sums))

    def all_gather(self, parts: Sequence[Tensor]) -> None:
        self.ops.record(_call("all_gather", list(parts), self.transport.all_gather, parts))

    def clear(self, vector: Tensor) -> None:
        self.ops.record(_call("clear", [vector], lambda _: self.ops.device.fill(vector.address, 0, vector.span)))


def _call(name: str, touched: list[Tensor], function: Callable[..., None], *arguments: object) -> LibraryCall:
    return LibraryCall(name, touched, lambda stream: functools.partial(function, *arguments, stream))
