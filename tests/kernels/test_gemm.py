"""The three products in every kernel, against f64 and against each other's bits."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from backends import GPU, KERNELS, assert_same_bits, backend, tensor
from mamba_rt.backends.cuda.launch import gemm
from mamba_rt.backends.cuda.launch.gemm import HOPPER_SHAPES, PORTABLE_SHAPES, SmallMTiling, Tiling

LAYOUTS = {"y": (False, True), "dx": (False, False), "dw": (True, False)}


def operands(ops, m, n, k):
    random = np.random.default_rng(m)
    return [random.normal(size=shape).astype(ops.dtype) for shape in ((m, k), (k, n))]


def product(ops, a, b, layout, wide=True, bias=None, tiling=None):
    """A weight's gradient is added to ones."""
    transposes, learning = LAYOUTS[layout], layout == "dw"
    out = tensor(ops, np.ones((len(a), b.shape[1])), ops.wide if wide else ops.dtype)
    stored = [tensor(ops, each.T if flip else each) for each, flip in zip((a, b), transposes, strict=True)]
    bias = None if bias is None else tensor(ops, bias, ops.wide)
    ops.compile(lambda: ops.gemm(out, *stored, *transposes, bias, learning, tiling))()
    return ops.read(out)


def tilings(ops):
    hopper = ops.device.target.hopper and ops.dtype.itemsize == 2
    return HOPPER_SHAPES if hopper else PORTABLE_SHAPES


def assert_product(actual, a, b, extra):
    """Inputs are exact, so only f32 sums and the output's own rounding may differ."""
    expected = a.astype(np.float64) @ b.astype(np.float64) + extra
    bound = 1e-5 if actual.dtype == np.float32 else 2**-8
    assert np.abs(actual.astype(np.float64) - expected).max() <= bound * np.abs(expected).max()


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 40, 136), (67, 13, 75), (136, 72, 200)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
def test_any_shape(name, layout, shape):
    ops = backend(name, isolate=True)
    a, b = operands(ops, *shape)
    bias = np.linspace(-3, 3, shape[1]) if layout == "y" else None
    actual = product(ops, a, b, layout, wide=layout == "dw", bias=bias)
    assert_product(actual, a, b, {"y": bias, "dx": 0, "dw": 1}[layout])


@pytest.mark.parametrize("name", KERNELS)
def test_slices_of_a_weight_gradient(name):
    ops = backend(name, isolate=True)
    a, b = operands(ops, 72, 40, 300)
    for shape in tilings(ops):
        assert_product(product(ops, a, b, "dw", tiling=Tiling(*shape, slices=3)), a, b, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", GPU)
def test_every_tiling_gives_the_same_bits(name, layout):
    ops = backend(name)
    a, b = operands(ops, 4360, 1352, 776)
    results = [product(ops, a, b, layout, tiling=Tiling(*shape)) for shape in tilings(ops)]
    assert_product(results[0], a, b, layout == "dw")
    for result in results[1:]:
        assert_same_bits(result, results[0])
    if layout != "dw":
        narrow = [product(ops, a, b, layout, wide=False, tiling=Tiling(*shape)) for shape in tilings(ops)]
        assert all(np.array_equal(each, results[0].astype(ops.dtype)) for each in narrow)


@pytest.mark.parametrize("name", KERNELS)
def test_a_row_has_the_same_bits_among_any_number(name):
    ops = backend(name)
    a, b = operands(ops, *((4096, 17000, 1544) if name in GPU else (72, 80, 264)))
    whole = product(ops, a, b, "y")
    for rows in (1, 9, 17, 64, 65, 300):
        assert_same_bits(product(ops, a[:rows], b, "y"), whole[:rows], f"{rows} rows")


@pytest.mark.parametrize(
    ("layout", "shape", "tiling"),
    [("y", (264, 520, 328), Tiling(2, 4, 2)), ("dw", (72, 40, 300), Tiling(1, 1, 1, 3)), ("y", (9, 44, 1088), None)],
)
def test_hopper_kernels_on_the_emulator(layout, shape, tiling):
    """Clusters that take several jobs, transposed operands in slices, and few rows."""
    ops = backend("hopper-bf16", isolate=True)
    a, b = operands(ops, *shape)
    assert_product(product(ops, a, b, layout, wide=layout == "dw", tiling=tiling), a, b, layout == "dw")


@pytest.mark.parametrize(
    ("rows", "cut"),
    [
        (1, SmallMTiling(8, 24, 1, 1, 4)),
        (5, SmallMTiling(8, 96, 1, 1, 2)),
        (5, SmallMTiling(8, 16, 1, 6, 1)),
        (29, SmallMTiling(32, 32, 2, 2, 2)),
        (61, SmallMTiling(64, 16, 4, 1, 3)),
        (37, SmallMTiling(16, 32, 2, 2, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["hopper-bf16", "cuda-bf16", "cuda-f16"])
def test_every_cut_of_few_rows_gives_the_same_bits(name, rows, cut, monkeypatch):
    ops = backend(name, isolate=True)
    (a, b), bias = operands(ops, rows, 72, 384), np.linspace(-3, 3, 72)
    monkeypatch.setattr(gemm, "choose_small_m_tiling", lambda *_: cut)
    assert_same_bits(product(ops, a, b, "y", bias=bias), product(ops, a, b, "y", bias=bias, tiling=Tiling(1, 1)))


@pytest.mark.parametrize("shape", [(3352, 768), (768, 1536), (10576, 2560), (2560, 5120), (192, 5120), (200, 2368)])
@pytest.mark.parametrize("name", ["cuda-bf16", "cuda-f16"])
def test_few_rows_of_real_layers_have_the_same_bits_as_many(name, shape):
    ops = backend(name)
    a, b = operands(ops, 65, *shape)
    whole = product(ops, a, b, "y")
    assert_product(whole, a, b, 0)
    for rows in (1, 8, 9, 32, 64):
        assert_same_bits(product(ops, a[:rows], b, "y"), whole[:rows], f"{rows} rows")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["emulator-tf32", "cuda-tf32"])
def test_tf32_rounds_its_inputs_and_nothing_else(name, layout):
    ops = backend(name)
    a, b = operands(ops, 70, 40, 76)
    rounded = [(each.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) for each in (a, b)]
    assert_product(product(ops, a, b, layout), *rounded, layout == "dw")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_f32_kernels_give_the_same_bits(layout):
    ops = backend("emulator-f32")
    a, b = operands(ops, 132, 136, 44)
    assert_same_bits(*(product(ops, a, b, layout, tiling=Tiling(*shape)) for shape in PORTABLE_SHAPES))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_the_default_mode_never_loads_cublas():
    backend("cuda-bf16")
    script = "import specimens; specimens.model('mamba2', 'cuda-bf16').generate([[1, 2]])\n"
    script += "print(open('/proc/self/maps').read())"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    maps = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    assert "libcuda" in maps and "libcublas" not in maps
