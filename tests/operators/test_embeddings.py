"""Lookups and bags. The kernels add in NumPy's order, so they must give its very bits."""

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits
from mamba_rt import MambaError
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.operators import embedding, embedding_backward, embedding_bag, embedding_bag_backward
from operands import assert_gradients, dtype_of, fetched, placed, run

MODES = ["sum", "mean", "max"]
TYPES = ["f32", "f64", "bf16", "f16"]
REAL = [*GPU, "cuda-f64"]
thorough = pytest.mark.thorough


def problem(dtype, rows=700, width=8, count=3000, index=np.int32):
    """Zipf's indices with padding and wrong ones among them, bags of all sizes, and values that often tie."""
    random = np.random.default_rng(count)
    table = (random.integers(-20, 20, (rows, width)) / 7).astype(dtype)
    indices = random.permutation(rows)[np.minimum(random.zipf(1.3, count) - 1, rows - 1)]
    strays = random.choice([-1, 1, rows, np.iinfo(index).max, np.iinfo(index).min + 2], count)
    indices = np.where(random.random(count) < 0.1, strays, indices).astype(index)
    offsets = np.sort(random.integers(0, count + 1, count // 9 + 1)).astype(index)
    return table, indices, offsets


def noise(shape, dtype, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def loop(table, indices, offsets, mode, d_out):
    """The outputs, the winners and the gradient, with row 1 as the padding."""
    out, winners, d_table = np.zeros(d_out.shape), np.full(d_out.shape, -1), np.zeros(table.shape)
    for bag, (start, end) in enumerate(zip(offsets, [*offsets[1:], len(indices)], strict=True)):
        live = [index for index in indices[start:end] if 0 <= index < len(table) and index != 1]
        for column in range(table.shape[1] if live else 0):
            best = winners[bag, column] = max(live, key=lambda row: table[row, column])
            for row in [best] if mode == "max" else live:
                share = 1 / len(live) if mode == "mean" else 1
                out[bag, column] += share * table[row, column]
                d_table[row, column] += share * d_out[bag, column]
    return out, winners, d_table


def assert_bits_of_numpy(name, operator, *arguments, **options):
    found, expected = run(name, operator, *arguments, **options), operator(*arguments, **options)
    for pair in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
        assert_same_bits(*pair)
    return found


def check_kernels(name, mode, table, indices, offsets):
    if mode == "lookup":
        out = assert_bits_of_numpy(name, embedding, table, indices, padding_idx=0)
        assert_bits_of_numpy(name, embedding_backward, noise(out.shape, out.dtype), table, indices, padding_idx=0)
        return
    arguments, options = (table, indices, offsets), {"mode": mode, "padding_idx": 0}
    assert_bits_of_numpy(name, embedding_bag, *arguments, **options, return_winners=mode == "max")
    d_out = noise((len(offsets), table.shape[1]), table.dtype)
    assert_bits_of_numpy(name, embedding_bag_backward, d_out, *arguments, **options)


@pytest.mark.parametrize("mode", MODES)
def test_numpy_matches_a_plain_loop(mode):
    table, indices, offsets = problem(np.float64, width=3)
    d_out, options = noise((len(offsets), 3), np.float64), {"mode": mode, "padding_idx": 1}
    out, winners, d_table = loop(table, indices, offsets, mode, d_out)
    assert_close(embedding_bag(table, indices, offsets, **options), out, "cpu-f64")
    assert_close(embedding_bag_backward(d_out, table, indices, offsets, **options), d_table, "cpu-f64")
    if mode == "max":
        found = embedding_bag(table, indices, offsets, **options, return_winners=True)[1]
        assert_same_bits(found, winners.astype(np.int32))
        given = embedding_bag_backward(d_out, 0 * table, indices, offsets, **options, winners=found)
        assert_close(given, d_table, "cpu-f64")


def test_a_lookup_is_a_bag_of_one():
    (table, indices, _), d_out = problem(np.float64, width=3), noise((3000, 3), np.float64)
    out, _, d_table = loop(table, indices, range(3000), "sum", d_out)
    indices, d_out = indices.reshape(50, 60), d_out.reshape(50, 60, 3)
    assert_same_bits(embedding(table, indices, padding_idx=1), out.reshape(d_out.shape))
    assert_close(embedding_backward(d_out, table, indices, padding_idx=1), d_table, "cpu-f64")
    assert_same_bits(embedding(table, 5), table[5])


@pytest.mark.parametrize("mode", MODES)
def test_gradients_match_finite_differences(mode):
    (_, *lists), table = problem(np.float64, 30, count=400), noise((30, 4), np.float64, seed=2)
    d_out = noise((len(lists[1]), 4), np.float64)
    d_table = embedding_bag_backward(d_out, table, *lists, mode=mode, padding_idx=1)
    assert_gradients(lambda table: embedding_bag(table, *lists, mode=mode, padding_idx=1), [table], d_out, [d_table])


def test_a_rows_terms_are_added_in_runs_of_64():
    indices, d_out = np.arange(600) % 3, noise((600, 5), np.float32)
    runs = [sum(d_out[1::3][start : start + 64]) for start in range(0, 200, 64)]
    assert_same_bits(embedding_backward(d_out, d_out[:3], indices)[1], sum(runs))


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-bf16", *REAL])
def test_ties_nans_and_negative_bags(name):
    table = np.tile(np.array([[1, 5], [3, 5], [9, 9], [np.nan, -2], [-4, -3]], dtype_of(name)), 4)
    lists = np.array([0, 1, 2, 2, 3, 4, 4, 3], np.int32), np.array([0, 3, 3, 4, 6], np.int32)
    out, winners = run(name, embedding_bag, table, *lists, mode="max", padding_idx=2, return_winners=True)
    np.testing.assert_array_equal(out[:, :2].astype(float), [[3, 5], [0, 0], [0, 0], [np.nan, -2], [-4, -2]])
    assert winners[:, :2].tolist() == [[1, 0], [-1, -1], [-1, -1], [3, 3], [4, 3]]


CASES = [("emulator-bf16", "lookup"), ("emulator-bf16", "max"), ("emulator-f64", "mean")]
EVERY = [(f"emulator-{dtype}", mode) for dtype in TYPES for mode in ["lookup", *MODES]]
FURTHER = [pytest.param(*case, marks=thorough) for case in EVERY if case not in CASES]
ON_A_GPU = [(name, mode) for name in REAL for mode in ["lookup", *MODES]]


@pytest.mark.parametrize(("name", "mode"), CASES + FURTHER + ON_A_GPU)
def test_kernels_give_the_bits_of_numpy(name, mode):
    table, indices, offsets = problem(dtype_of(name), count=2200)
    wild = np.random.default_rng(0).integers(-50, 250, 12).astype(np.int32)
    wild[[3, 7]] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    for lists in (indices, offsets), (indices[:200], wild), (indices[:0], offsets[:2]), (indices[:9], offsets[:0]):
        check_kernels(name, mode, table, *lists)


@pytest.mark.parametrize(("name", "mode"), [pytest.param(*case, marks=thorough) for case in CASES] + ON_A_GPU)
def test_any_size_strides_and_index_type(name, mode):
    dtype, most = dtype_of(name), 9000 if name.startswith("emulator") else 300_000
    for rows, width, count in (1, 1, 129), (512, 7, 64), (2**18, 2, most), (50, 264, most // 20):
        check_kernels(name, mode, *problem(dtype, rows, width, count, np.int64))
    table, indices, offsets = problem(dtype, width=17, count=900)
    check_kernels(name, mode, table[:, 1:], indices[::-1], offsets.astype(np.int64))
    check_kernels(name, mode, table.T.copy().T, np.full(4100, 3, np.int32), offsets)


@pytest.mark.parametrize(
    ("name", "wide"),
    [("cpu-f32", False), ("emulator-bf16", True), pytest.param("emulator-f16", False, marks=thorough)]
    + [(name, wide) for name in GPU for wide in (False, True)],
)
def test_a_gradient_is_added_in_place(name, wide):
    table, indices, _ = problem(dtype_of(name), count=600)
    d_out, before = noise((600, 8), table.dtype), noise((700, 16), np.float32 if wide else table.dtype, seed=2)
    gradient = embedding_backward(d_out.astype(np.float32), table.astype(np.float32), indices)
    expected, into = (before[:, 8:].astype(np.float32) + gradient).astype(before.dtype), placed(name, before[:, 8:])
    assert embedding_backward(*placed(name, (d_out, table, indices)), into=into) is into
    assert_same_bits(fetched(into), expected)


def test_bad_arguments_are_refused():
    table, lists, d_out = np.ones((5, 4), DTYPES["f16"]), ([0, 1, 2], [0, 2]), np.ones((2, 4), np.float16)
    on_gpu = placed("emulator-f32", (d_out, table, np.arange(2), table.T.copy().T))
    for attempt, message in [
        (lambda: embedding(table, [0.5]), "'indices' must be int32 or int64"),
        (lambda: embedding(table[0], [0]), "'table' must have the shape"),
        (lambda: embedding(table, [0], padding_idx=-1), "'padding_idx' must be from 0"),
        (lambda: embedding(table, [0], padding_idx=5), "'padding_idx' must be a row, from 0 to 4"),
        (lambda: embedding(table, np.broadcast_to(0, 2**30)), "'indices' must have fewer"),
        (lambda: embedding_bag(table, [[0]], [0]), "'indices' must have the shape"),
        (lambda: embedding_bag(table, [0], None), "'offsets' must be an array"),
        (lambda: embedding_bag(table, *lists, mode="min"), "'mode' must be one of"),
        (lambda: embedding_bag(table, *lists, return_winners=True), "'return_winners' needs"),
        (lambda: embedding_bag_backward(d_out, table, *lists, winners=d_out), "'winners' needs"),
        (lambda: embedding_bag_backward(d_out[:1], table, *lists), "'d_out' must have the shape"),
        (lambda: embedding_bag_backward(d_out, table, *lists, into=table.tolist()), "'into' must be an array that"),
        (lambda: embedding_backward(d_out, table, [0, 1], into=np.broadcast_to(table, (5, 4))), "can be written"),
        (lambda: embedding_backward(*on_gpu[:3], into=on_gpu[3]), "rows of 'into'"),
    ]:
        with pytest.raises(MambaError, match=message):
            attempt()
