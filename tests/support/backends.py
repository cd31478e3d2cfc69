"""The backends that the tests run on, named `device-dtype`."""

import dataclasses
import functools

import numpy as np
import pytest

import emulator
from mamba_rt import MambaError
from mamba_rt.backends import open_backend, why_no_gpu, with_fp8
from mamba_rt.backends.cuda import CudaBackend
from mamba_rt.backends.cuda.compiler import Target
from mamba_rt.backends.interface.runtime import DTYPES
from rounding import BITS, RoundingBackend
from tolerances import assert_close as assert_close

# `cpu` is the compiled backend, but in f64, which only the reference has. `numpy` is the reference.
# `portable` is a real GPU running the kernels that sm_80 gets. `emulator` is an emulated sm_80, `hopper` an sm_90a.
EMULATORS = {"emulator": emulator.Emulator, "hopper": emulator.Hopper}
GPU = ["cuda-f32", "cuda-bf16", "cuda-f16", "portable-bf16"]
EMULATED = ["emulator-f32", "emulator-bf16"]
KERNELS = EMULATED + GPU
ALL = ["cpu-f32", "numpy-f32", *KERNELS]


@functools.cache
def portable_gpu():
    from mamba_rt.backends.cuda.driver import Gpu

    gpu = Gpu()
    gpu.target = Target(gpu.target.architecture.rstrip("a"), 99 << 10)
    return gpu


def backend(name, graphs=True, isolate=False):
    """Skips the test if this machine cannot run it. `cublas` and `pedantic` are a GPU in those modes."""
    device, dtype = name.split("-")
    if device in ("cpu", "numpy"):
        return open_backend(device, dtype)
    if device.startswith("rounding"):
        return RoundingBackend(BITS[dtype], grid=int(device.removeprefix("rounding")))
    if reason := emulator.why_unavailable() if device in EMULATORS else why_no_gpu():
        pytest.skip(reason)
    if dtype == "fp8":
        return with_fp8(backend(f"{device}-bf16", graphs, isolate), dtype)
    if device in EMULATORS:
        return CudaBackend(EMULATORS[device](), DTYPES[dtype], isolate=isolate, tf32=dtype == "tf32")
    mode = {"cublas": "cublas", "pedantic": "cublas-pedantic"}.get(device, "deterministic")
    try:
        gpu = portable_gpu() if device == "portable" else open_backend("cuda", dtype, gemm=mode).device
    except MambaError as error:
        pytest.skip(str(error))
    return CudaBackend(gpu, DTYPES[dtype], graphs, isolate, mode, tf32=dtype == "tf32")


def assert_same_bits(actual, expected, what=""):
    assert np.isfinite(np.asarray(expected, np.float64)).all(), what
    np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)


def limit_prefill(ops, tokens):
    ops.traits = dataclasses.replace(ops.traits, prefill_tokens=tokens)


def tensor(ops, values, dtype=None):
    made = ops.zeros(values.shape, dtype or values.dtype)
    ops.write(made, values)
    return made
