"""Compiles `kernels/*.cu` to cubins with NVRTC, in parallel and through a disk cache. It needs no GPU."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import cache_folder, shipped

Constant = bool | int | np.dtype
TYPE_NAMES = {
    **{f"{name}{bits}": f"{name[0]}{bits}" for name in ("float", "int", "uint") for bits in (8, 16, 32, 64)},
    **{"bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"},
}
# Without contraction, a product and a sum fuse only where the source says so, and so alike in every kernel.
OPTIONS = ("-std=c++17", "-default-device", "--fmad=false", "--ptxas-options=-v")
DIGEST_SIZE = 32


@dataclass(frozen=True)
class Target:
    architecture: str  # such as sm_90a, or compute_121 for PTX
    shared_limit: int  # bytes of shared memory that a block may have

    @property
    def hopper(self) -> bool:
        return self.architecture == "sm_90a"


@dataclass(frozen=True)
class Kernel:
    """The file `kernels/{path}.cu`, whose one kernel has the file's name, and the constants to compile it with."""

    path: str
    constants: tuple[tuple[str, Constant], ...]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def source(self, target: Target) -> str:
        lines = ['#include "lib/types.cuh"']
        for name, value in (*self.constants, ("SHARED_LIMIT", target.shared_limit)):
            if isinstance(value, np.dtype):
                lines.append(f"using {name} = {TYPE_NAMES[value.name]};")
            else:
                lines.append(f"constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {int(value)};")
        return "\n".join([*lines, f'#include "{self.path}.cu"', ""])

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.constants)})"


def architecture_for(capability: int, cuda: int) -> str:
    """What to compile for, given a GPU's compute capability and the major version of CUDA that its driver supports."""
    if cuda == 12:
        _prefer_nvrtc_12()
    nvrtc = _nvrtc()
    if (major := nvrtc.nvrtcVersion()[1]) > cuda:
        found = f"the NVIDIA driver supports CUDA {cuda}, which cannot load what NVRTC {major} compiles"
        raise MambaError(f"{found}: pip install 'mamba-rt[cu12]', or update to driver 580 or later")
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if capability not in known:  # the driver compiles an earlier GPU's PTX
        return f"compute_{max(each for each in known if each < capability)}"
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def cubins(kernels: Sequence[Kernel], target: Target) -> list[bytes]:
    _nvrtc()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda kernel: _cached(kernel, target), kernels))


def compile_kernel(kernel: Kernel, target: Target) -> tuple[bytes, str]:
    """The cubin or the PTX, and the compiler's log, which reports registers and spills."""
    nvrtc, source = _nvrtc(), kernel.source(target)
    files = included(source)
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"constants.cu", len(files), texts, names)
    try:
        options = [option.encode() for option in (*OPTIONS, f"-arch={target.architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {kernel} for {target.architecture}:\n{log}")
        if target.architecture.startswith("compute_"):
            return _output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), log
        return _output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def included(source: str) -> dict[str, str]:
    """Every kernel file that `source` includes, directly or not, by name."""
    files: dict[str, str] = {}
    waiting = [source]
    while waiting:
        for name in re.findall(r'#include "(.+?)"', waiting.pop()):
            if name not in files:
                files[name] = _read(name)
                waiting.append(files[name])
    return files


def _cached(kernel: Kernel, target: Target) -> bytes:
    """An entry is its cubin's SHA-256 and then the cubin. A damaged one is compiled again and replaced."""
    source = kernel.source(target)
    key = repr((source, included(source), OPTIONS, target.architecture, _nvrtc().nvrtcVersion()[1:]))
    path = cache_folder() / "kernels" / f"{kernel.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[DIGEST_SIZE:]).digest() == entry[:DIGEST_SIZE]:
            return entry[DIGEST_SIZE:]
    cubin, _ = compile_kernel(kernel, target)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private) / path.name
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
    return cubin


@functools.cache
def _read(name: str) -> str:
    return (shipped("kernels") / name).read_text(encoding="utf-8")


def _prefer_nvrtc_12() -> None:
    """The bindings take an NVRTC that is already loaded, and otherwise the newest one installed."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu12") or ():
            if file.name in ("libnvrtc.so.12", "nvrtc64_120_0.dll"):
                ctypes.CDLL(str(file.locate()))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise MambaError("NVRTC cannot be loaded: pip install cuda-bindings nvidia-cuda-nvrtc") from error
    return nvrtc


def _output(get_size: Any, get: Any, program: Any) -> bytes:
    output = bytearray(get_size(program)[1])
    get(program, output)
    return bytes(output)
