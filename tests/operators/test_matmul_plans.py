"""Plans: what they tell, and that they run with no allocation."""

import numpy as np
import pytest

from backends import assert_same_bits
from mamba_rt import MambaError, backends
from mamba_rt.operators import ArraySpec, MatmulPlan, matmul
from mamba_rt.operators.call import BF16, F32, F64
from operands import fetched, gpu_of, placed
from products import group_of, problem

GPUS = ["cuda-f32", "portable-f32"]
# One of the emulated cases of test_products.py, so that its kernels are built once.
BINARY = {key: each for key, each in problem("binary", 5, 24, 520).items() if key != "tf32"}


def on_device(name, given):
    return {key: placed(name, each) for key, each in given.items()}


def room(name, size):
    return backends.to_gpu(np.zeros(size, np.uint8), gpu_of(name.split("-")[0]))


@pytest.mark.parametrize("name", ["emulator-f32", *GPUS])
def test_a_plan_runs_in_its_workspace_and_allocates_nothing(name, monkeypatch):
    gpu = gpu_of(name.split("-")[0])
    out = placed(name, np.zeros((5, 24), np.int32))
    plan = MatmulPlan(**on_device(name, BINARY), out=out)
    assert plan.supported and plan.kernels[:2] == ("matmul_operand",) * 2 and len(plan.kernels) == 3
    assert plan.precision == ("binary", "int32", 0) and plan.workspace > 0
    other, workspace, small = placed(name, ~BINARY["a"]), room(name, plan.workspace), room(name, plan.workspace - 1)

    monkeypatch.setattr(plan._routine.ops, "isolate", False)
    monkeypatch.setattr(gpu, "allocate", None)
    assert plan.run(workspace=workspace) is out
    assert_same_bits(fetched(out), matmul(**BINARY))
    assert_same_bits(fetched(plan.run(other, workspace=workspace)), 520 - matmul(**BINARY))
    assert_same_bits(fetched(plan.run(workspace=workspace)), matmul(**BINARY))
    for wrong in None, small, np.zeros(plan.workspace, np.uint8):
        with pytest.raises(MambaError, match=f"'workspace' must be a dense array of at least {plan.workspace} bytes"):
            plan.run(workspace=wrong)


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32"])
def test_a_plan_from_descriptions(name, monkeypatch):
    gpu = gpu_of(name.split("-")[0])
    monkeypatch.setattr(backends, "open_gpu", lambda device: gpu)
    a, out = (ArraySpec(*each, device="cuda" if gpu else "cpu") for each in (((5, 65), "uint8"), ((5, 24), np.int32)))
    plan = MatmulPlan(a, placed(name, BINARY["b"]), out=out, packing="binary")
    given = {"out": placed(name, np.zeros((5, 24), np.int32)), "workspace": gpu and room(name, plan.workspace)}
    assert_same_bits(fetched(plan.run(placed(name, BINARY["a"]), **given)), matmul(**BINARY))
    with pytest.raises(MambaError, match="only has a description of 'a'"):
        plan.run(**given)
    with pytest.raises(MambaError, match="an int32 result is the plain sums"):
        plan.run(placed(name, BINARY["a"]), bias=placed(name, np.zeros(24, F32)), **given)
    if gpu:
        with pytest.raises(MambaError, match="'a' must have the device, shape, type, strides and alignment"):
            plan.run(placed(name, np.asfortranarray(BINARY["a"])), **given)


def test_a_plan_says_why_it_is_not_supported():
    a = np.ones((4, 4), F32)
    for plan, reason in [
        (MatmulPlan(a, a.astype(F64), out=a.copy()), "'b' must be float32, not float64"),
        (MatmulPlan(a, a, out=a), "'out' must not overlap 'a'"),
        (MatmulPlan(a, a, out=None), "a plan needs 'out'"),
        (MatmulPlan(a, a, out=ArraySpec((4, 4), F32, (4,), "cpu")), "'strides' must have 2 values"),
    ]:
        assert not plan.supported and plan.reason.startswith(reason) and plan.precision is None
        with pytest.raises(MambaError, match=reason):
            plan.run()


@pytest.mark.parametrize("name", [pytest.param("hopper-f32", marks=pytest.mark.thorough), *GPUS])
def test_a_group_is_one_launch_with_no_workspace(name):
    given = group_of([problem("bf16", 8 * i, 16, 24, "NT", bias=F32, seed=i) for i in range(1, 65)])
    outs = placed(name, [np.zeros((8 * i, 16), BF16) for i in range(1, 65)])
    plan = MatmulPlan(**on_device(name, given), out=outs)
    assert plan.kernels in [("matmul_wgmma",), ("matmul_tiled",)] and plan.workspace == 0
    for found, wanted in zip(fetched(plan.run()), fetched(matmul(**on_device(name, given))), strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize("kind", ["bf16", "f16", "f32", "tf32", "e4m3", "e5m2"])
@pytest.mark.parametrize("name", ["cpu-f32", *GPUS])
def test_the_precision_is_kept(name, kind):
    gpu_of(name.split("-")[0])  # skips before the arrays are drawn
    given = problem(kind, 64, 64, 4096, "NT") | {"alpha": 1}
    a, b = given["a"], given["b"] = [np.abs(given[key].astype(F32)).astype(given[key].dtype) for key in "ab"]
    plan = MatmulPlan(**on_device(name, given), out=placed(name, np.zeros((64, 64), F32)))
    found = fetched(plan.run(workspace=room(name, plan.workspace) if plan.workspace else None))
    exact = a.astype(F64) @ b.astype(F64)
    assert plan.precision.sums == "float32" and (np.abs(found - exact) <= plan.precision.error * exact).all()


def test_a_plan_runs_inside_a_callers_graph():
    gpu = gpu_of("cuda")
    given, out = problem("bf16", 300, 264, 136, "NT", bias=F32), placed("cuda-f32", np.zeros((300, 264), BF16))
    plan = MatmulPlan(**on_device("cuda-f32", given), out=out)
    plan.run(stream=gpu.stream)
    gpu.fill(out._view().address, 0, 2 * 300 * 264)
    with gpu:
        replay = gpu._capture([lambda: plan.run(stream=gpu.stream)])
    assert not fetched(out).any()
    gpu._do(replay)
    assert_same_bits(fetched(out), fetched(matmul(**on_device("cuda-f32", given))))
