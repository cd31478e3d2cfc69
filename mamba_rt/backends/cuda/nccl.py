"""NCCL, for runs with several ranks. Nothing loads it otherwise."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cuda import pathfinder
from cuda.bindings import driver as cu

from mamba_rt.backends.cuda.calls import check, new_event
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.utils.errors import MambaError

BYTE, FLOAT32, SUM = 1, 7, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        nccl = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nccl").abs_path)
    except (RuntimeError, OSError) as error:
        raise MambaError("NCCL cannot be loaded: pip install 'mamba-rt[nccl]'") from error
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    collective: list[Any] = [pointer, pointer, ctypes.c_size_t, integer, integer, pointer, pointer]
    nccl.ncclAllReduce.argtypes = nccl.ncclBroadcast.argtypes = collective
    nccl.ncclCommInitRank.argtypes = [pointer, integer, UniqueId, integer]
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = ctypes.c_char_p
    return nccl


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        cause = library().ncclGetLastError(None) or library().ncclGetErrorString(status)
        raise MambaError(f"{name} failed: {' '.join(cause.decode(errors='replace').split())}")


class Nccl:
    """One rank's end. `each` gathers a value from every rank, on the host."""

    def __init__(self, gpu: Any, rank: int, each: Callable[[Any], list[Any]]) -> None:
        meeting, self._communicator = UniqueId(), ctypes.c_void_p()
        with gpu:
            if rank == 0:
                _call("ncclGetUniqueId", ctypes.byref(meeting))
            offers = each(bytes(meeting))
            meeting = UniqueId.from_buffer_copy(offers[0])
            _call("ncclCommInitRank", ctypes.byref(self._communicator), len(offers), meeting, rank)
            _, urgent = check(cu.cuCtxGetStreamPriorityRange())
            self._side = int(check(cu.cuStreamCreateWithPriority(cu.CUstream_flags.CU_STREAM_NON_BLOCKING, urgent)))
            self._fork, self._join = new_event(), new_event()

    def start_sum(self, vector: Tensor, stream: int) -> None:
        assert vector.dtype.name == "float32"
        check(cu.cuEventRecord(self._fork, stream))
        check(cu.cuStreamWaitEvent(self._side, self._fork, 0))
        _call(
            "ncclAllReduce", vector.address, vector.address, vector.size, FLOAT32, SUM, self._communicator, self._side
        )

    def finish_sums(self, stream: int) -> None:
        check(cu.cuEventRecord(self._join, self._side))
        check(cu.cuStreamWaitEvent(stream, self._join, 0))

    def all_gather(self, parts: Sequence[Tensor], stream: int) -> None:
        _call("ncclGroupStart")
        for owner, part in enumerate(parts):
            if part.size:
                _call("ncclBroadcast", part.address, part.address, part.span, BYTE, owner, self._communicator, stream)
        _call("ncclGroupEnd")
