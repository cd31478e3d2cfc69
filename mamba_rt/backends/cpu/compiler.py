"""Builds `kernels/cpu/` into one library with the Clang that the ziglang package ships, through a disk cache."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__ as FEATURES  # type: ignore[import-not-found]

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import cache_folder, shipped

# A product and a sum fuse only within one expression, and so alike wherever that expression is inlined.
OPTIONS = "-std=c++20", "-O2", "-g0", "-ffp-contract=on", "-fno-math-errno", "-fno-exceptions", "-fvisibility=hidden"
# The few functions of libc that the kernels call are already in the process, and Zig takes seconds to prepare its own.
LINKING = ("-shared", "-nostdlib") if sys.platform == "linux" else ("-shared",)
DIGEST_SIZE = hashlib.sha256().digest_size


def is_installed() -> bool:
    return importlib.util.find_spec("ziglang") is not None


def instruction_set() -> tuple[str, tuple[str, ...]]:
    """The name of this machine's widest vectors, and the compiler's options for them."""
    if FEATURES.get("AVX512_SKX"):
        return "AVX-512", ("-mcpu=x86_64_v4", "-mprefer-vector-width=512")
    if FEATURES.get("AVX2") and FEATURES.get("FMA3"):
        return "AVX2", ("-mcpu=x86_64_v3",)
    return ("NEON", ("-mcpu=baseline",)) if FEATURES.get("ASIMD") else ("SSE", ("-mcpu=x86_64_v2",))


@functools.cache
def library() -> ctypes.CDLL:
    """A cached file ends in the SHA-256 of the rest. A damaged one is compiled again and replaced."""
    sources = [path.read_bytes() for path in sorted(shipped("kernels").glob("cpu/*"))]
    target = instruction_set()[1]
    key = repr((sources, OPTIONS, target, platform.machine(), sys.platform, importlib.metadata.version("ziglang")))
    path = cache_folder() / "kernels" / f"cpu-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[:-DIGEST_SIZE]).digest() == entry[-DIGEST_SIZE:]:
            return ctypes.CDLL(str(path))

    print("compiling the CPU kernels, which takes a few seconds and happens once", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = build(Path(folder), target)
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            _store(path, built.read_bytes())
            return ctypes.CDLL(str(path))
        return ctypes.CDLL(str(built))


def build(folder: Path, target: tuple[str, ...]) -> Path:
    """Leaves the library in `folder`."""
    kernels, whole, built = shipped("kernels") / "cpu", folder / "kernels.cpp", folder / "kernels.so"
    whole.write_text("".join(f'#include "{path.name}"\n' for path in sorted(kernels.glob("*.cpp"))))
    command = [
        sys.executable,
        "-P",
        "-m",
        "ziglang",
        "cc",
        *OPTIONS,
        *LINKING,
        *target,
        "-I",
        kernels,
        whole,
        "-o",
        built,
    ]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder))
    result = subprocess.run(list(map(str, command)), env=os.environ | caches, capture_output=True, text=True)
    if result.returncode:
        raise MambaError(f"the CPU kernels did not compile, and device=numpy needs none:\n{result.stderr[:2000]}")
    return built


def _store(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private) / path.name
        draft.write_bytes(contents + hashlib.sha256(contents).digest())
        draft.replace(path)
