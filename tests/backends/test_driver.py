"""The code that calls the NVIDIA driver, against hollow_driver.c."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import emulator
from mamba_rt import operators
from mamba_rt.backends.cuda import dlpack

SCRIPT = """
import ml_dtypes

ops = backends.open_backend("cuda", "f32")
small, large = (ops.zeros((rows, 1024), np.float32) for rows in (4, 16384))
program = ops.compile(lambda: [ops.convert(each, each) for each in (small, small, large)])
program(), program()

x = operators.to_gpu(np.ones((64, 64), ml_dtypes.bfloat16))
assert (np.asarray(x) == 1).all()
print("operators", flush=True)
operators.matmul(operators.matmul(x, x), x, stream=500)
"""
IMPORTS = """
import gc, numpy as np
from cuda.bindings import driver as cu
from mamba_rt import MambaError, backends, operators
"""


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """Runs a script on the hollow driver with these variables set, and returns what it printed."""
    pytest.importorskip("cuda.bindings.driver")
    if reason := emulator.why_unavailable():
        pytest.skip(reason)
    source, library = Path(__file__).with_name("hollow_driver.c"), tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)

    def run(script, **variables):
        environment = {**os.environ, **variables, "LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, "-uc", IMPORTS + script], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_launches_reach_their_streams_and_the_brief_ones_after_the_first_start_early(hollow):
    program, calls = (part.splitlines() for part in hollow(SCRIPT).split("operators\n"))
    assert program[:5] == ["convert on 77", "convert on 77, early", "convert on 77", *["graph on 77"] * 2]
    assert calls == [
        *("mark 77", "hold 1", "matmul_wgmma on 1"),
        *("mark 1", "hold 500", "mark 1", "hold 500", "matmul_wgmma on 500"),
    ]


def test_a_pair_of_launches_forks_and_joins_and_the_next_one_waits_for_both(hollow):
    lines = hollow("""
from dataclasses import replace

ops = backends.open_backend("cuda", "f32", graphs=False)
x = ops.zeros((4, 1024), np.float32)
(first,) = ops.compile(lambda: ops.convert(x, x)).launches
(second,) = ops.compile(lambda: ops.gate(x, x)).launches
ops.compile(lambda: [ops.record(each) for each in (first, replace(second, aside=first), first, first)])()
""").splitlines()
    assert lines == [
        "convert on 77",
        *("mark 77", "hold 78", "convert on 77", "gate on 78", "mark 78", "hold 77"),
        *("convert on 77", "convert on 77, early"),
    ]


def test_an_operator_runs_on_its_arrays_gpu_and_the_thread_keeps_its_context(hollow):
    lines = hollow("""
class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

cu.cuCtxSetCurrent(cu.CUcontext(555))
first, second = (operators.to_gpu(np.ones((8, 8), np.float32), device) for device in ("cuda", "cuda:1"))
print(operators.quantize_blocks(Foreign(second))[0].__dlpack_device__())
for refused in (lambda: operators.matmul(first, second), lambda: backends.open_backend("cuda:2")):
    try:
        refused()
    except MambaError as error:
        print(error)
ops = backends.open_backend("cuda:1", "f32")
ops.clear(ops.zeros((4,), np.float32))
gc.collect()  # which frees that tensor
print(int(cu.cuCtxGetCurrent()[1]))
""").splitlines()
    assert [line for line in lines if not line.startswith(("mark", "hold"))] == [
        "quantize_blocks on 1 of the second GPU",
        "(2, 1)",
        "'b' is on cuda:1, but 'a' is on cuda:0",
        "there is no device 'cuda:2': the last visible GPU is 'cuda:1'",
        "555",
    ]


def test_under_torchrun_the_gpu_is_the_local_ranks_and_training_is_refused(hollow):
    script = """
from mamba_rt.distributed import mpi
print([backends.open_backend(device).device.dlpack_device[1] for device in ("auto", "cuda", "cuda:0")])
try:
    mpi.joined().__enter__()
except MambaError as error:
    print(error)
"""
    gpus, refusal = hollow(script, TORCHELASTIC_RUN_ID="none", LOCAL_RANK="1", WORLD_SIZE="2").splitlines()
    assert gpus == "[1, 1, 0]" and "not torchrun" in refusal


def test_under_pals_a_rank_puts_its_own_gpu_first(hollow):
    pytest.importorskip("mpi4py")
    script = """
import os
from mamba_rt.distributed import mpi
with mpi.joined():
    print(os.environ["CUDA_VISIBLE_DEVICES"])
"""
    assert hollow(script, PALS_LOCAL_RANKID="1", CUDA_VISIBLE_DEVICES="0,1") == "1,0\n"


def test_an_old_gpu_or_driver_is_named_as_the_cause(hollow):
    script = """
import os
from mamba_rt.backends.cuda import compiler
compiler._prefer_nvrtc_12 = lambda: None
for os.environ["HOLLOW_SM"], os.environ["HOLLOW_CUDA"] in [("75", "11080"), ("80", "11080"), ("80", "12040")]:
    try:
        backends.open_gpu()
    except MambaError as error:
        print(error)
print(compiler._nvrtc().nvrtcVersion()[1])
"""
    gpu, driver, *compiler, nvrtc = hollow(script).splitlines()
    assert "is sm_75, and we need sm_80" in gpu and "driver 525 or later" in driver
    assert "pip install 'mamba-rt[cu12]'" in compiler[0] if nvrtc == "13" else not compiler


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(hollow):
    script = "operators.quantize_blocks(operators.to_gpu(np.ones(64, np.float32)))"
    assert {"PTX", "quantize_blocks on 1"} <= set(hollow(script, HOLLOW_SM="990").splitlines())


def test_a_gpu_in_the_hosts_memory_may_take_the_page_cache(hollow, tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 9000 kB\nMemFree: 1000 kB\nMemAvailable:    7000 kB\n")
    script = f"""
from mamba_rt.backends.cuda import driver
driver.MEMORY_INFO = driver.Path({str(tmp_path / "meminfo")!r})
print(backends.open_gpu().free_bytes())
"""
    assert int(hollow(script, HOLLOW_INTEGRATED="1")) == 7000 << 10


def test_bf16_on_the_host_is_read_through_dlpack():
    values = np.arange(12).astype(ml_dtypes.bfloat16).reshape(3, 4).T

    class Foreign:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("Got unsupported ScalarType BFloat16")

        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, stream=None):
            return dlpack.capsule_of(dlpack.View(values.ctypes.data, (4, 3), (1, 4), values.dtype, values), (1, 0))

    np.testing.assert_array_equal(
        operators.matmul(Foreign(), values.T), operators.matmul(values, values.T), strict=True
    )
