"""Picks the backend. Nothing else imports one."""

import dataclasses
import functools
import os
import re
from types import SimpleNamespace
from typing import Annotated, Any, Literal, TypeVar, cast

import numpy as np

from mamba_rt.backends.cpu import CompiledBackend, compiler
from mamba_rt.backends.cuda import CudaBackend, cublas, dlpack
from mamba_rt.backends.cuda.array import GpuArray
from mamba_rt.backends.cuda.collectives import CudaCollectives
from mamba_rt.backends.cuda.compiler import Target
from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.collectives import Collectives
from mamba_rt.backends.interface.eager import Stream, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.backends.reference import CpuBackend
from mamba_rt.backends.reference.collectives import MpiCollectives
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

DEVICE_NAMES = re.compile("auto|cpu|numpy|cuda(:[0-9]{1,9})?")
Device = Annotated[
    str, schema.Rule("one of auto, cpu, numpy, cuda, cuda:N", lambda name: bool(DEVICE_NAMES.fullmatch(name)))
]
Dtype = Literal["auto", "f64", "f32", "tf32", "bf16", "f16", "fp8"]
GemmMode = Literal["deterministic", "cublas", "cublas-pedantic"]
Ops = TypeVar("Ops", bound=Backend)
ON_HOST = "cpu", "numpy"
# The first of each is what `auto` means.
SUPPORTED = {
    "cpu": ("f32", "bf16", "f64"),
    "numpy": ("f32", "f64", "fp8"),
    "cuda": ("bf16", "f16", "f32", "tf32", "fp8"),
}


def open_backend(
    device: str = "auto", dtype: str = "auto", graphs: bool = True, gemm: str = "deterministic"
) -> Backend:
    """`auto` is the GPU if the machine has one. A GPU that cannot be used is an error, never a reason for the CPU."""
    schema.convert(Device, device, "device")
    schema.convert(Dtype, dtype, "dtype")
    schema.convert(GemmMode, gemm, "gemm")
    if device in ON_HOST or (device == "auto" and (dtype == "f64" or why_no_gpu())):
        if gemm != "deterministic":
            raise MambaError(f"gemm mode {gemm!r} needs a GPU")
        return with_fp8(CpuBackend(_checked_dtype("numpy", dtype)), dtype) if device == "numpy" else _open_cpu(dtype)
    gpu = open_gpu(device)
    if gemm != "deterministic":
        cublas.library()
    return with_fp8(
        CudaBackend(gpu, _checked_dtype("cuda", dtype), graphs, gemm_mode=gemm, tf32=dtype == "tf32"), dtype
    )


def with_fp8(ops: Ops, dtype: str) -> Ops:
    """The dtype `fp8` is a device's usual one, with the large projections in fp8."""
    ops.traits = dataclasses.replace(ops.traits, fp8=dtype == "fp8")
    return ops


def _open_cpu(dtype: str) -> Backend:
    """The compiled backend, if its compiler is installed. Only the reference has f64."""
    chosen = _checked_dtype("cpu", dtype)
    if compiler.is_installed() and dtype != "f64":
        return CompiledBackend(chosen)
    if dtype == "bf16":
        raise MambaError("dtype 'bf16' does not run on 'cpu' without its compiled kernels: pip install 'mamba-rt[cpu]'")
    return CpuBackend(chosen)


def open_gpu(device: str = "cuda") -> Any:
    """`cuda:N` is the N-th visible GPU. Without a number it is the first, or under torchrun the local rank's."""
    if absence := why_no_gpu():
        raise MambaError(f"device 'cuda' is not available: {absence}")
    from mamba_rt.backends.cuda.driver import gpu_count, shared_gpu  # needs cuda-bindings, which some platforms lack

    if ordinal := device.partition(":")[2]:
        return shared_gpu(int(ordinal))
    return shared_gpu(int(os.environ["LOCAL_RANK"]) % gpu_count() if under_torchrun() else 0)


@functools.cache
def gpu_numbered(ordinal: int) -> Any:
    return open_gpu(f"cuda:{ordinal}")


def as_numpy(given: Any) -> np.ndarray:
    """`np.asarray`, which also reads another library's array on the host if NumPy lacks its type, such as bf16."""
    try:
        return np.asarray(given)
    except TypeError:
        if not hasattr(given, "__dlpack_device__") or given.__dlpack_device__()[0] not in dlpack.HOST:
            raise
    return dlpack.on_host(given)


def locate(array: Any, name: str, stream: Stream) -> tuple[Any, Any]:
    """The GPU that an array lies on and a view of it for work on `stream`, or None twice for one on the host."""
    if isinstance(array, GpuArray):
        return array._device, array._view(stream)
    try:
        place = tuple(array.__dlpack_device__()) if hasattr(array, "__dlpack_device__") else (dlpack.HOST[0], 0)
    except (BufferError, TypeError, ValueError) as error:
        raise MambaError(f"{name!r} must be an array on one device ({error!s:.100})") from None
    if place[0] in dlpack.HOST:
        return None, None
    if place[0] != dlpack.CUDA:
        raise MambaError(f"{name!r} must lie on the host or on an NVIDIA GPU, not on DLPack's device {place}")
    return gpu_numbered(place[1]), dlpack.view_of(array, stream.handle, repr(name))


def glance(arrays: list[Any], stream: Stream) -> tuple[Any, tuple[Any, ...], list[int], list[Any]]:
    """A quicker `locate`: the GPU of all these arrays or else None, and their layouts, addresses and owners."""
    gpus, layouts, addresses, owners = set(), [], [], []
    exchanges: set[tuple[dlpack.Exchange, tuple[int, int]]] = set()
    for array in arrays:
        if exchange := dlpack.exchange_of(array.__class__):
            place, layout, address = exchange.glance(array)
            exchanges.add((exchange, place))
        else:
            gpu, view = locate(array, "", stream)
            if gpu is None:
                return None, (), [], []
            gpus.add(gpu)
            owners.append(view)
            layout, address = (view.shape, view.strides, view.dtype), view.address
        layouts.append((layout, address % 16))
        addresses.append(address)
    for exchange, place in exchanges:
        if place[0] != dlpack.CUDA:
            return None, (), [], []
        gpus.add(gpu := gpu_numbered(place[1]))
        if (theirs := exchange.stream(place)) != stream.handle:
            gpu.hold_back(stream.handle, behind=theirs)
    return gpus.pop() if len(gpus) == 1 else None, tuple(layouts), addresses, owners


@functools.cache
def eager_backend(gpu: Any, dtype: np.dtype) -> ExtraOps:
    """For the operator library. The CPU computes in f32 unless given f64."""
    return CudaBackend(gpu, dtype) if gpu else CpuBackend(accum_dtype(dtype))


def eager_gpu(gpu: Any, dtype: np.dtype) -> CudaBackend:
    return cast(CudaBackend, eager_backend(gpu, dtype))


def stand_in(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, misalignment: int) -> Any:
    """Describes to a routine an array on a GPU, which starts so many bytes past a multiple of 16."""
    return dlpack.View(misalignment, shape, strides, dtype, None)


def to_gpu(values: np.ndarray, gpu: Any) -> GpuArray:
    if values.dtype not in dlpack.CODES:
        raise MambaError(f"arrays of {values.dtype} cannot go to the GPU")
    return eager_gpu(gpu, DTYPES["f32"]).to_device(values)


def planning_backend(dtype: str = "auto") -> CudaBackend:
    """Records and plans as for an H100, so that `memory.planned_bytes` is known without a GPU. It runs nothing."""
    h100 = SimpleNamespace(name="planned for an H100", target=Target("sm_90a", 227 << 10), multiprocessors=132)
    h100.allocate = h100.free = h100.fill = h100.upload = lambda *_: 0  # some ops fill a table as they record
    h100.free_bytes = lambda: 78 << 30
    return with_fp8(CudaBackend(cast(Any, h100), _checked_dtype("cuda", dtype)), dtype)


def open_collectives(ops: Backend, group: Any, mpi: Any) -> Collectives:
    """NCCL between the GPUs of a process `group`. On the CPU it is `mpi`, which is mpi4py's module."""
    if not isinstance(ops, CudaBackend):
        return MpiCollectives(mpi)
    from mamba_rt.backends.cuda.nccl import Nccl  # needs cuda-bindings

    return CudaCollectives(ops, Nccl(ops.device, group.rank, group.all_gather))


def _checked_dtype(device: str, dtype: str) -> np.dtype:
    dtype = SUPPORTED[device][0] if dtype == "auto" else dtype
    if dtype not in SUPPORTED[device]:
        raise MambaError(f"dtype {dtype!r} does not run on {device!r}, which has {', '.join(SUPPORTED[device])}")
    return DTYPES[SUPPORTED[device][0] if dtype == "fp8" else dtype]


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "LOCAL_RANK" in os.environ


def why_no_gpu() -> str | None:
    try:
        from mamba_rt.backends.cuda.driver import why_absent
    except ImportError:
        return "the cuda-bindings package is not installed"
    return why_absent()
