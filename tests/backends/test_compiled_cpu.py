"""What is particular to the compiled CPU backend. The model tests run on it as `cpu-f32`."""

import ctypes
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mamba_rt
from backends import assert_close, assert_same_bits, backend
from checkpoints import GOLDEN
from families import MAIN, SMALL, STACKED
from mamba_rt import MambaError
from mamba_rt.api.model import Model
from mamba_rt.backends import open_backend
from mamba_rt.backends.cpu import compiler, pool
from mamba_rt.backends.interface.runtime import DTYPES, Parameter
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from specimens import logits_in_pieces, model, network, positions, tokens, train_pass

NOT_DRAGON = [case for case in SMALL if not case.startswith("dragon")]


def test_the_device_and_the_dtype_choose_the_backend(monkeypatch):
    assert "compiled" in open_backend("cpu").description
    assert "NumPy" in open_backend("numpy").description and "NumPy" in open_backend("cpu", "f64").description
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "NumPy" in open_backend("cpu").description
    with pytest.raises(MambaError, match=r"mamba-rt\[cpu\]"):
        open_backend("cpu", "bf16")


@pytest.mark.parametrize(("wanted", "expected"), [("2", 2), ("64", 4), ("0", 4), ("many", 4)])
def test_omp_num_threads_only_lowers_the_threads(wanted, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", wanted)
    assert pool.allowed_threads() == expected


def test_the_library_is_built_once_and_again_if_damaged(tmp_path, monkeypatch, capsys):
    def build(folder, target):
        (folder / "built").write_bytes(b"library")
        return folder / "built"

    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(ctypes, "CDLL", str)
    monkeypatch.setenv("MAMBA_RT_CACHE", str(tmp_path))

    def compiles():
        compiler.library.__wrapped__()
        return "compiling" in capsys.readouterr().err

    assert compiles() and not compiles()
    (entry,) = tmp_path.glob("kernels/*")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiles() and not compiles()
    monkeypatch.setenv("MAMBA_RT_CACHE", str(entry))  # not a folder
    assert compiles()


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "aarch64-macos", "x86_64-linux-gnu", "x86_64-windows-gnu"])
def test_the_kernels_build_for_other_machines(target, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "LINKING", ("-shared", "-nostdlib") if "linux" in target else ("-shared",))
    cpu = "x86_64_v4" if target.startswith("x86") else "baseline"
    assert compiler.build(tmp_path, ("-target", target, f"-mcpu={cpu}")).stat().st_size


@pytest.mark.thorough
@pytest.mark.skipif(not compiler.instruction_set()[0].startswith("AVX"), reason="needs an x86-64 with AVX2")
@pytest.mark.parametrize("cpu", ["x86_64_v2", "x86_64_v3"])
def test_narrower_vectors_are_right_and_keep_their_bits(cpu, tmp_path, monkeypatch):
    library, ids = ctypes.CDLL(str(compiler.build(tmp_path, (f"-mcpu={cpu}",)))), tokens(2, 71)
    monkeypatch.setattr(pool, "_address", lambda kernel: ctypes.cast(library[kernel], ctypes.c_void_p).value)
    for case in NOT_DRAGON:
        found, expected = (
            train_pass(network(case, name, training=True), ids, np.tile(np.arange(70), (2, 1))).tensors
            for name in ("cpu-f32", "cpu-f64")
        )
        for key, values in expected.items():
            assert_close(found[key], values, "cpu-f32", f"{case}: {key}")
        test_logits_depend_on_neither_the_batch_nor_the_cuts(case)
    for format in "int8", "fp8", "int4":
        wide, narrow = (mamba_rt.load(GOLDEN / "mamba2-hf", device, quantize=format) for device in ("numpy", "cpu"))
        assert_close(narrow.forward(ids)[0], wide.forward(ids)[0], "cpu-f32", format)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (7, 13, 5), (100, 70, 1601), (300, 131, 40)])
def test_products_of_any_shape_are_right_and_alike_in_any_batch(rows, outputs, inputs, dtype):
    ops, random = backend("cpu-f32"), np.random.default_rng(0)
    shapes = (rows, inputs), (rows, outputs), (outputs, inputs), (outputs,)
    x, dy, values, shifts = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    weight, bias = Parameter(values.astype(DTYPES[dtype]), np.ones_like(values)), Parameter(shifts, 0 * shifts)
    exact, y = weight.value.astype(np.float64), ops.linear(x, weight, bias)
    assert_close(y, x @ exact.T + shifts, "cpu-f32")
    for count in 1, 2, 3, 4:
        assert_same_bits(ops.linear(x[-count:], weight, bias), y[-count:])
    assert_close(ops.linear_backward(dy, x, weight, bias), dy @ exact, "cpu-f32")
    assert_close(weight.grad, 1 + dy.T.astype(np.float64) @ x, "cpu-f32")
    assert_close(bias.grad, dy.sum(axis=0, dtype=np.float64), "cpu-f32")


@pytest.mark.parametrize(
    ("case", "keys"),
    [("mamba2", {"ngroups": 2}), ("mamba3", {}), ("mamba3", {"is_mimo": True, "mimo_rank": 3})],
)
def test_scans_wider_than_a_tile_have_the_references_gradients(case, keys):
    sizes = {"d_model": 88, "n_layer": 1, case: {"d_state": 148, "headdim": 88, **keys}}
    compiled, exact = (network(case, name, training=True, **sizes) for name in ("cpu-f32", "cpu-f64"))
    initial = train_pass(exact, tokens(2, 6), positions([5], [5], length=5)).final
    where = positions([140], [64, 30, 41], length=140)
    where[0] += 5
    inputs = tokens(2, 141), where, initial, np.random.default_rng(0).normal(0, 0.01, initial.shape)
    found = train_pass(compiled, *inputs).tensors
    for key, values in train_pass(exact, *inputs).tensors.items():
        assert_close(found[key], values, "cpu-f32", key)


@pytest.mark.parametrize("case", MAIN)
def test_results_do_not_depend_on_the_threads(case):
    def results(threads):
        net = network(case, "cpu-f32", training=True)
        net.ops.threads = threads
        grads = train_pass(net, tokens(5, 71), np.tile(np.arange(70), (5, 1))).grads
        return [*grads.values(), Model(net).forward(tokens(3, 70))[0]]

    for found, expected in zip(results(3), results(1), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("case", NOT_DRAGON)
def test_logits_depend_on_neither_the_batch_nor_the_cuts(case):
    specimen, ids = model(case, "cpu-f32"), tokens(5, 75)
    whole = specimen.forward(ids)[0][3:4]
    assert_same_bits(logits_in_pieces(specimen, ids[3:4], [1, 2, 3, 4, 30, 31, 32, 33, 70]), whole)


@pytest.mark.parametrize("case", [case for case in STACKED if case != "moe"])
def test_later_decode_steps_are_replayed_without_python(case, monkeypatch):
    specimen = model(case, "cpu-f32")
    first = specimen.generate([[1]], 9, temperature=0)
    monkeypatch.setattr(specimen._network, "features", None)
    assert specimen.generate([[1]], 9, temperature=0) == first


@pytest.mark.parametrize("case", MAIN)
def test_bf16_weights_act_as_their_values_in_f32(case):
    narrow, wide = (network(case, name, training=True) for name in ("cpu-bf16", "cpu-f32"))
    optimizer, ids = Optimizer(narrow.parameters, OptimConfig()), tokens(2, 20)
    optimizer.reset()
    LossProgram(narrow, (2, 19), optimizer.loss_scale)(ids[:, :-1], ids[:, 1:])
    optimizer.step(1e-2)
    for name, entry in narrow.parameters.entries.items():
        assert_same_bits(
            entry.parameter.value.ravel(), narrow.parameters.read(name).astype(entry.parameter.value.dtype).ravel()
        )
        wide.parameters.write(name, entry.parameter.value)
    assert narrow.head.value.dtype == DTYPES["bf16"]
    assert_close(Model(narrow).forward(ids)[0], Model(wide).forward(ids)[0], "cpu-f32")


def logits_on_three_threads(_=None):
    specimen = mamba_rt.load(GOLDEN / "mamba2-hf", "cpu")
    specimen._ops.threads = 3
    return specimen.forward(tokens(4, 40))[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_share_the_pool():
    expected = logits_on_three_threads()
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(logits_on_three_threads, range(6)))
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as children:
            found.append(children.apply_async(logits_on_three_threads).get(60))
    for each in found:
        assert_same_bits(each, expected)


def test_short_prompts_are_not_padded_to_a_page(monkeypatch):
    specimen, rows = model("mamba2", "cpu-f32"), []
    embed = specimen._ops.embed
    monkeypatch.setattr(specimen._ops, "embed", lambda ids, table: rows.append(len(ids)) or embed(ids, table))
    specimen.generate(tokens(8, 4), 1, temperature=0)
    assert max(rows) == 8 * 4
