"""Picks the backend. Nothing else imports one."""

from typing import Literal

from mamba_rt import schema
from mamba_rt.cpu import CpuBackend
from mamba_rt.errors import MambaError
from mamba_rt.ops import Backend
from mamba_rt.ops.runtime import DTYPES

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "f64", "f32", "bf16", "f16"]
SUPPORTED = {"cpu": ("f32", "f64"), "cuda": ("bf16", "f16", "f32")}  # the first is what `auto` means


def open_backend(device: str = "auto", dtype: str = "auto", graphs: bool = True) -> Backend:
    """`auto` is the GPU if the machine has one. A GPU that cannot be used is an error, never a reason for the CPU."""
    schema.convert(Device, device, "device")
    schema.convert(Dtype, dtype, "dtype")
    if device == "cuda" or (device == "auto" and dtype != "f64"):
        absence = why_no_gpu()
        if absence and device == "cuda":
            raise MambaError(f"device 'cuda' is not available: {absence}")
        device = "auto" if absence else "cuda"
    device = "cuda" if device == "cuda" else "cpu"
    dtype = SUPPORTED[device][0] if dtype == "auto" else dtype
    if dtype not in SUPPORTED[device]:
        raise MambaError(f"dtype {dtype!r} does not run on the {device}, which has {', '.join(SUPPORTED[device])}")
    if device == "cpu":
        return CpuBackend(DTYPES[dtype])

    from mamba_rt.cuda import CudaBackend
    from mamba_rt.cuda.driver import shared_gpu

    return CudaBackend(shared_gpu(), DTYPES[dtype], graphs)


def why_no_gpu() -> str | None:
    try:
        from mamba_rt.cuda.driver import why_absent
    except ImportError:
        return "the cuda-bindings package is not installed"
    return why_absent()
