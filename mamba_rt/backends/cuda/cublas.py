"""cuBLAS, for the modes that ask for it by name. Nothing loads it otherwise."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from mamba_rt.backends.cuda.device import Device, LibraryCall
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.utils.errors import MambaError

DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
COMPUTE_TYPES = {"f32": 68, "pedantic": 69, "tf32": 77}
DEFAULT_ALGORITHM = -1
WORKSPACE = 32 << 20  # ours, so that cuBLAS allocates nothing inside a graph


@functools.cache
def library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError) as error:
        raise MambaError("cuBLAS cannot be loaded: pip install 'mamba-rt[cublas]'") from error


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


@functools.cache
def _handle(allocate: Callable[[int], int], stream: int) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetStream_v2", handle, ctypes.c_void_p(stream))
    _call("cublasSetWorkspace_v2", handle, ctypes.c_void_p(allocate(WORKSPACE)), ctypes.c_size_t(WORKSPACE))
    return handle


def gemm(
    device: Device, out: Tensor, a: Tensor, b: Tensor, transposes: tuple[bool, bool], add: bool, compute: str
) -> LibraryCall:
    """out = a b, or out += a b. cuBLAS is column-major, so it is asked for the transpose, b^T a^T."""
    (m, n), k = out.shape, a.shape[0 if transposes[0] else 1]

    def matrix(tensor: Tensor) -> tuple[ctypes.c_void_p, int, int]:
        return ctypes.c_void_p(tensor.address), DATA_TYPES[tensor.dtype.name], tensor.stride

    def bind(stream: int) -> Callable[[], None]:
        alpha, beta = ctypes.pointer(ctypes.c_float(1)), ctypes.pointer(ctypes.c_float(add))
        operands = *transposes[::-1], n, m, k, alpha, *matrix(b), *matrix(a), beta, *matrix(out)
        method = COMPUTE_TYPES[compute], DEFAULT_ALGORITHM
        return functools.partial(_call, "cublasGemmEx", _handle(device.allocate, stream), *operands, *method)

    return LibraryCall("cublas", [out, a, b], bind)
