"""Runs passes on PyTorch's tensors: on a GPU, in PyTorch's memory and on its current stream, or else in NumPy."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mamba_rt import backends
from mamba_rt.backends.interface.eager import Form, GpuRoutine, Halves
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.operators.passes.base import Pass
from mamba_rt.utils.errors import MambaError

TYPES: dict[Any, np.dtype] = {
    torch.float64: DTYPES["f64"],
    torch.float32: DTYPES["f32"],
    torch.bfloat16: DTYPES["bf16"],
    torch.float16: DTYPES["f16"],
    torch.int32: np.dtype(np.int32),
    torch.bool: np.dtype(bool),
}
DEFAULT_STREAM = 1  # the driver's handle for PyTorch's stream 0
KEPT_PLANS = 256  # layouts for each device, whose recordings and bound launches take up host memory
TICKET_BYTES = 8

Result = tuple[tuple[int, ...], Any]  # a dense tensor's shape and type
Layout = tuple[tuple[int, ...], tuple[int, ...], Any, int]  # shape, strides, type, and the address modulo 16


class Call(NamedTuple):
    """All of a call but its tensors. The first of those sets the device and the activations' type."""

    function: Any  # a `Pass`, or else a function of (ops, named arrays, settings)
    names: tuple[str, ...]
    settings: tuple[Any, ...]
    results: tuple[Result, ...]


def runner(device: torch.device) -> "OnGpu | OnHost":
    if device.type == "cuda":
        return _on_gpu(device)
    if device.type != "cpu":
        raise MambaError(f"tensors must lie on the CPU or on an NVIDIA GPU, not on {device}")
    return _ON_HOST


@functools.cache
def _on_gpu(device: torch.device) -> "OnGpu":
    return OnGpu(backends.gpu_numbered(device.index), device, lambda: torch.cuda.current_stream(device).cuda_stream)


class OnGpu:
    """A call is recorded once for each layout of its tensors. After that it only allocates and launches."""

    def __init__(self, gpu: Any, device: torch.device, current_stream: Callable[[], int]) -> None:
        self.gpu, self.device, self.current_stream = gpu, device, current_stream
        self._routine = functools.lru_cache(KEPT_PLANS)(self._record_routine)
        self._halves = functools.lru_cache(KEPT_PLANS)(self._record_halves)

    def run(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._start(self._routine(call, _layouts(tensors)), tensors, call.results)

    def forward(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results, and last the bytes that `backward` needs."""
        halves = self._halves(call, _layouts(tensors))
        saved = self._bytes(halves.saved)
        return [*self._start(halves.forward, tensors, call.results, saved.data_ptr()), saved]

    def backward(self, call: Call, tensors: Sequence[Tensor], saved: Tensor, d_results: list[Tensor]) -> list[Tensor]:
        halves = self._halves(call, _layouts(tensors))
        assert saved.numel() == halves.saved
        saved, *d_results = map(_dense, (saved, *d_results))
        return self._start(halves.backward, [*tensors, *d_results], gradients_of(tensors), saved.data_ptr())

    def saved_bytes(self, call: Call, tensors: Sequence[Tensor]) -> int:
        """Reads only the tensors' shapes and strides, and compiles nothing."""
        layouts = tuple((each.shape, each.stride(), each.dtype, 0) for each in tensors)
        return self._halves(call, layouts).saved

    def _start(
        self, routine: GpuRoutine, tensors: Sequence[Tensor], wanted: Sequence[Result], saved: int = 0
    ) -> list[Tensor]:
        results = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in wanted]
        workspace = self._bytes(routine.workspace)  # PyTorch hands it on only to later work on this stream
        addresses = [each.data_ptr() for each in (*tensors, *results)]
        routine.start_at(self.current_stream() or DEFAULT_STREAM, workspace.data_ptr(), saved, addresses)
        return results

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.device)

    def _record_routine(self, call: Call, layouts: tuple[Layout, ...]) -> GpuRoutine:
        ops, arguments = self._prepare(call, layouts)
        return ops.routine(call.function, arguments, _forms(call.results))

    def _record_halves(self, call: Call, layouts: tuple[Layout, ...]) -> Halves:
        ops, arguments = self._prepare(call, layouts)
        gradients = [(shape, dtype) for shape, _, dtype, _ in layouts if dtype.is_floating_point]
        return ops.halves(call.function, arguments, _forms(call.results), _forms(gradients))

    def _prepare(self, call: Call, layouts: tuple[Layout, ...]) -> tuple[Any, tuple[Any, ...]]:
        named = []
        for name, (shape, strides, dtype, misalignment) in zip(call.names, layouts, strict=True):
            if dtype == torch.float64:
                raise MambaError(f"{name!r} is float64, which runs only on the CPU")
            named.append((name, backends.stand_in(tuple(shape), strides, TYPES[dtype], misalignment)))
        return backends.eager_gpu(self.gpu, named[0][1].dtype), (tuple(named), call.settings)


class _Ticket(np.ndarray):
    """The memory of a tensor that holds a serial number. It keeps a pass alive for as long as that tensor lives."""

    made: Pass


class OnHost:
    """What a NumPy pass saves is no tensor, so PyTorch gets a ticket for it."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()

    @np.errstate(all="ignore")
    def run(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _to_torch(self._apply(call, tensors), call.results)

    @np.errstate(all="ignore")
    def forward(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        # The pass keeps views of its inputs, whose memory a compiled graph may reuse.
        made, serial = self._apply(call, [each.clone() for each in tensors]), next(self._serials)
        self._tickets[serial] = ticket = np.array([serial], np.int64).view(np.uint8).view(_Ticket)
        ticket.made = made
        return [*_to_torch(made.forward(), call.results), torch.from_numpy(ticket)]

    @np.errstate(all="ignore")
    def backward(self, call: Call, tensors: Sequence[Tensor], saved: Tensor, d_results: list[Tensor]) -> list[Tensor]:
        if (ticket := self._tickets.get(int(saved.numpy().view(np.int64)[0]))) is not None:
            made = ticket.made
        else:  # a hook on saved tensors has kept only a copy of the ticket
            made = self._apply(call, tensors)
            made.forward()
        return _to_torch(made.differentiate(*map(_to_numpy, d_results)), gradients_of(tensors))

    def saved_bytes(self, call: Call, tensors: Sequence[Tensor]) -> int:
        return TICKET_BYTES

    def _apply(self, call: Call, tensors: Sequence[Tensor]) -> Any:
        named = tuple(zip(call.names, map(_to_numpy, tensors), strict=True))
        return call.function(backends.eager_backend(None, TYPES[tensors[0].dtype]), named, call.settings)


_ON_HOST = OnHost()


def gradients_of(tensors: Sequence[Tensor]) -> list[Result]:
    return [(each.shape, each.dtype) for each in tensors if each.dtype.is_floating_point]


def _layouts(tensors: Sequence[Tensor]) -> tuple[Layout, ...]:
    return tuple((each.shape, each.stride(), each.dtype, each.data_ptr() % 16) for each in tensors)


def _forms(results: Sequence[Result]) -> list[Form]:
    return [Form(tuple(shape), TYPES[dtype]) for shape, dtype in results]


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """A view, through which the tensor can also be written."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(DTYPES["bf16"])
    return tensor.detach().numpy()


def _to_torch(arrays: Sequence[np.ndarray], wanted: Sequence[Result]) -> list[Tensor]:
    tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in wanted]
    for tensor, array in zip(tensors, arrays, strict=True):
        _to_numpy(tensor)[...] = array.reshape(tensor.shape)
    return tensors
