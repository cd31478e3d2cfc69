"""The code that calls the NVIDIA driver, against hollow_driver.c."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import emulator

SCRIPT = """
import ml_dtypes, numpy as np
from mamba_rt import backends, operators

ops = backends.open_backend("cuda", "f32")
small, large = (ops.zeros((rows, 1024), np.float32) for rows in (4, 16384))
program = ops.compile(lambda: [ops.convert(each, each) for each in (small, small, large)])
program(), program()

x = operators.to_gpu(np.ones((64, 64), ml_dtypes.bfloat16))
assert (np.asarray(x) == 1).all()
print("operators", flush=True)
operators.matmul(operators.matmul(x, x), x, stream=500)
"""


def test_launches_reach_their_streams_and_the_brief_ones_after_the_first_start_early(tmp_path):
    pytest.importorskip("cuda.bindings.driver")
    if reason := emulator.why_unavailable():
        pytest.skip(reason)
    source, library = Path(__file__).with_name("hollow_driver.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    environment = {**os.environ, "LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    program, calls = (part.splitlines() for part in done.stdout.split("operators\n"))
    assert program[:5] == ["convert on 77", "convert on 77, early", "convert on 77", *["graph on 77"] * 2]
    assert calls == [
        *("mark 77", "hold 1", "matmul_wgmma on 1"),
        *("mark 1", "hold 500", "mark 1", "hold 500", "matmul_wgmma on 500"),
    ]
