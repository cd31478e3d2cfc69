"""Every kernel builds with NVRTC, which needs no GPU, and the disk cache withstands damage and company."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import launches
from emulator import Emulator
from mamba_rt.backends.cuda import CudaBackend, compiler
from mamba_rt.backends.cuda.compiler import Kernel, Target
from mamba_rt.backends.cuda.device import Launch
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils.resources import shipped

pytest.importorskip("cuda.bindings.nvrtc")
HOPPER, AMPERE = Target("sm_90a", 227 << 10), Target("sm_80", 99 << 10)
SMALL_KERNEL = Kernel("layers/gate", (("T", np.dtype(np.float32)), ("VEC", 1)))
# These have none of Hopper's instructions, but only run beside loss_wgmma or gemm_fp8.
BESIDE_HOPPERS = {"loss/loss_finish", "loss/loss_references", "loss/scale_rows", "gemm/cast_fp8"}


def kernels_used(target):
    """Each file with the first set of constants that it is launched with, and the first that is unaligned."""
    found = {}

    def note(kernels):
        for kernel in kernels:
            found.setdefault((kernel.path, ("ALIGNED", False) in kernel.constants), kernel)

    class Recorder(CudaBackend):
        def reserve(self, advice):
            pass

        def record(self, work):
            """Also the launches that a program then drops, since nothing here reads their results."""
            super().record(work)
            note([work.kernel] if isinstance(work, Launch) else [])

        def compile(self, function):
            program = super().compile(function)
            note(program.kernels())
            return program

    device = Emulator()
    device.target, device.multiprocessors = target, 132
    for each in sorted(pkgutil.iter_modules(launches.__path__), key=lambda each: each.name != "models"):
        module = importlib.import_module(f"launches.{each.name}")
        module.record(lambda dtype, **options: Recorder(device, DTYPES[dtype], **options))
    return found


def _always_included(root, name):
    """lib/tile.cuh includes Hopper's instructions only where they exist."""
    direct = set(re.findall(r'#include "(.+?)"', (root / name).read_text())) - {"lib/tile.cuh"}
    return direct.union(*(_always_included(root, each) for each in direct))


@pytest.mark.parametrize("target", [HOPPER, AMPERE], ids=lambda target: target.architecture)
def test_every_kernel_compiles(target):
    root, kernels = shipped("kernels"), kernels_used(target)
    files = {path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.cu")}
    portable = {path for path in files if "lib/hopper.cuh" not in _always_included(root, f"{path}.cu")}
    assert {path for path, _ in kernels} == (files if target.hopper else portable - BESIDE_HOPPERS)
    chosen = {key: kernel for key, kernel in kernels.items() if target.hopper or not key[1]}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        logs = pool.map(lambda kernel: compiler.compile_kernel(kernel, target)[1], chosen.values())
    spilling = [
        key[0] for key, log in zip(chosen, logs, strict=True) if " 0 bytes spill stores" not in log and not key[1]
    ]
    tuned = target.hopper and compiler._nvrtc().nvrtcVersion()[1:] == (13, 0)  # the `dev` extra pins that release
    assert not (tuned and spilling), spilling


def test_no_kernel_has_a_float_atomic():
    for path in shipped("kernels").rglob("*.cu*"):
        assert path.name == "cuts.cuh" or not re.search(
            r"atomic[A-Z]|\batom\.|\bred\.|reduce\.async", path.read_text()
        ), path


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry[:99] + b"x" + entry[100:]]
)
def test_a_damaged_entry_is_replaced(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("MAMBA_RT_CACHE", str(tmp_path))
    expected = compiler.cubins([SMALL_KERNEL], AMPERE)
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cubins([SMALL_KERNEL], AMPERE) == expected
    monkeypatch.delattr(compiler, "compile_kernel")
    assert compiler.cubins([SMALL_KERNEL], AMPERE) == expected


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MAMBA_RT_CACHE", str(tmp_path / "file"))
    assert compiler.cubins([SMALL_KERNEL], AMPERE)[0].startswith(b"\x7fELF")


def test_processes_share_the_cache(tmp_path):
    script = "import test_compiler as t; print(t.compiler.cubins([t.SMALL_KERNEL], t.AMPERE)[0].hex())"
    environment = {**os.environ, "MAMBA_RT_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    runs = [subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({run.communicate()[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert len(list((tmp_path / "kernels").iterdir())) == 1
