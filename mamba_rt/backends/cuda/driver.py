"""A real GPU, through the driver API: one context, its streams, loaded kernels and CUDA Graphs."""

import functools
import gc
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from mamba_rt.backends.cuda import dlpack
from mamba_rt.backends.cuda.arguments import Arguments, pack
from mamba_rt.backends.cuda.calls import check, new_event
from mamba_rt.backends.cuda.compiler import Kernel, Target, architecture_for, cubins
from mamba_rt.backends.cuda.device import Launch, LibraryCall, Work
from mamba_rt.backends.cuda.staging import Staging
from mamba_rt.backends.cuda.tma import encode_map
from mamba_rt.utils.errors import MambaError

OLDEST_CUDA, OLDEST_GPU = 12, 80  # a major version, and a compute capability
MEMORY_INFO = Path("/proc/meminfo")
BRIEF_BYTES = 96 << 20  # a launch with more data than this is faster if it starts on an idle GPU


def why_absent() -> str | None:
    """None if the machine has a GPU, usable or not."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        return "no NVIDIA driver was found"
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return "the NVIDIA driver sees no GPU"
    return None


@functools.cache
def shared_gpu(ordinal: int) -> "Gpu":
    return Gpu(ordinal)


def gpu_count() -> int:
    if status := cu.cuInit(0)[0]:
        raise MambaError(f"the NVIDIA driver does not start ({status.name}); pass device=cpu to do without it")
    return check(cu.cuDeviceGetCount())


@dataclass(frozen=True)
class _Function:
    handle: Any
    threads: int
    shared_bytes: int


class Gpu:
    """One of the visible GPUs, numbered as CUDA_VISIBLE_DEVICES has them."""

    def __init__(self, ordinal: int = 0) -> None:
        if ordinal >= (count := gpu_count()):
            raise MambaError(f"there is no device 'cuda:{ordinal}': the last visible GPU is 'cuda:{count - 1}'")
        device = check(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))

        self.name = check(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        version = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if version < OLDEST_GPU:
            raise MambaError(f"the {self.name} is sm_{version}, and we need sm_{OLDEST_GPU} or later; pass device=cpu")
        if (cuda := check(cu.cuDriverGetVersion()) // 1000) < OLDEST_CUDA:
            found = f"the NVIDIA driver supports CUDA {cuda}"
            raise MambaError(f"{found}, and we need 12 (driver 525 or later); pass device=cpu to do without it")
        self.dlpack_device = dlpack.CUDA, ordinal
        self.target = Target(architecture_for(version, cuda), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self._shares_host_memory = bool(attribute("INTEGRATED"))
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._overlaps = version >= 90
        self._context = check(cu.cuDevicePrimaryCtxRetain(device))
        self._lock = threading.RLock()
        with self:
            self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._staging = Staging(self._stream)
            self._side_stream = int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            self.stream, self._handed_over = int(self._stream), new_event()
        self._functions: dict[Kernel, _Function] = {}

    def __enter__(self) -> None:
        """Any thread may use the GPU, one at a time. It gets its context back, which is PyTorch's current device."""
        self._lock.acquire()
        cu.cuCtxPushCurrent(self._context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()
        self._lock.release()

    def free_bytes(self) -> int:
        if self._shares_host_memory and sys.platform == "linux":
            # The driver's figure leaves out the page cache, which Linux gives up on demand.
            (kibibytes,) = re.findall(r"MemAvailable: *(\d+)", MEMORY_INFO.read_text())
            return int(kibibytes) << 10
        with self:
            return check(cu.cuMemGetInfo())[0]

    def allocate(self, size: int) -> int:
        with self:
            return int(check(cu.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        with self:  # unchecked: this runs in finalizers, and the next call reports any fault
            cu.cuStreamSynchronize(self._stream)
            cu.cuMemFree(address)

    def fill(self, address: int, byte: int, size: int) -> None:
        with self:
            check(cu.cuMemsetD8Async(address, byte, size, self._stream))

    def copy(self, target: int, source: int, size: int) -> None:
        with self:
            check(cu.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def upload(self, address: int, data: np.ndarray) -> None:
        with self:
            self._staging.upload(address, data)

    def download(self, address: int, size: int) -> Callable[[], np.ndarray]:
        with self:
            return functools.partial(self._do, self._staging.download(address, size))

    def hold_back(self, stream: int, behind: int) -> None:
        with self:  # DLPack's 1 and 2 are the driver's own handles of the two default streams
            check(cu.cuEventRecord(self._handed_over, cu.CUstream(behind)))
            check(cu.cuStreamWaitEvent(cu.CUstream(stream), self._handed_over, 0))

    def drain(self) -> None:
        with self:
            check(cu.cuCtxSynchronize())

    def load(self, kernels: Iterable[Kernel]) -> None:
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
        for kernel, cubin in zip(new, cubins(new, self.target), strict=True):
            with self:
                module = check(cu.cuModuleLoadData(cubin))
                handle, shape = check(cu.cuModuleGetFunction(module, kernel.name.encode())), np.empty(2, np.int32)
                check(cu.cuMemcpyDtoH(shape.ctypes.data, *check(cu.cuModuleGetGlobal(module, b"launch_shape"))))
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(handle, limit, int(shape[1])))
                self._functions[kernel] = _Function(handle, *shape.tolist())

    def sequence(self, launches: Sequence[Work], graph: bool) -> Callable[[], None]:
        with self:
            # The first kernel waits for all earlier work, which may have written the weights. So does one after a pair.
            early = [False, *(self._overlaps and not (isinstance(each, Launch) and each.aside) for each in launches)]
            steps = list(map(self._starter, launches, early))
            return functools.partial(self._do, *([self._capture(steps)] if graph else steps))

    def sequence_on(self, stream: int, launches: Sequence[Launch]) -> Callable[[], None]:
        with self:
            return functools.partial(self._do, *(self._starter(each, False, stream) for each in launches))

    def time_each(self, launches: Sequence[Work]) -> list[float]:
        with self:
            events = [new_event(timed=True) for _ in range(len(launches) + 1)]
            in_graph = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
            record = cu.cuEventRecordWithFlags
            marks: list[Callable[[], Any]] = [
                functools.partial(record, each, self._stream, in_graph) for each in events
            ]
            steps = [self._starter(launch, overlap=False) for launch in launches]
            replay = self._capture([marks[0], *(step for pair in zip(steps, marks[1:], strict=True) for step in pair)])
            self._do(replay, replay)  # the first replay also uploads the graph
            check(cu.cuStreamSynchronize(self._stream))
            seconds = [check(cu.cuEventElapsedTime(*pair)) / 1000 for pair in itertools.pairwise(events)]
            for event in events:
                check(cu.cuEventDestroy(event))
            return seconds

    def _do(self, *steps: Callable[[], Any]) -> Any:
        with self:
            return [None, *(step() for step in steps)][-1]

    def _starter(self, launch: Work, overlap: bool, stream: int | None = None) -> Callable[[], None]:
        stream = stream or self.stream
        if isinstance(launch, LibraryCall):
            return launch.bind(stream)
        if launch.aside:
            side = self._side_stream
            fork, join = (functools.partial(self.hold_back, *streams) for streams in ((side, stream), (stream, side)))
            both = self._starter(launch.aside, False, stream), self._starter(replace(launch, aside=None), False, side)
            return functools.partial(self._do, fork, *both, join)
        function, config = self._functions[launch.kernel], cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = function.threads, 1, 1
        config.sharedMemBytes, config.hStream = function.shared_bytes, cu.CUstream(stream)
        if overlap and sum(each.size * each.dtype.itemsize for each in launch.tensors()) < BRIEF_BYTES:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        arguments = Arguments([pack(argument, encode_map) for argument in launch.arguments])
        return lambda: check(cu.cuLaunchKernelEx(config, function.handle, arguments.address, 0))

    def _capture(self, steps: Sequence[Callable[[], Any]]) -> Callable[[], None]:
        collecting = gc.isenabled()
        gc.disable()  # a finalizer that frees memory would spoil the capture
        try:
            check(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._do(*steps)
            finally:
                ended = cu.cuStreamEndCapture(self._stream)
        finally:
            if collecting:
                gc.enable()
        graph = check(ended)
        runnable = check(cu.cuGraphInstantiate(graph, 0))
        check(cu.cuGraphDestroy(graph))

        def replay() -> None:
            check(cu.cuGraphLaunch(runnable, self._stream))

        weakref.finalize(replay, cu.cuGraphExecDestroy, runnable).atexit = False
        return replay
