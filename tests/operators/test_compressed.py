"""2:4 sparse and int4 weights, against plain loops over their formats."""

import itertools

import numpy as np
import pytest

from backends import GPU, assert_same_bits, backend
from checkpoints import AWQ_ORDER, assert_refused, words
from mamba_rt import operators
from operands import assert_gradients, dtype_of, placed, run

THOROUGH = ["emulator-f16", "emulator-f32", "hopper-f16"]
SPARSE = ["cpu-f32", "emulator-bf16", "hopper-bf16", "hopper-f32", *GPU, "portable-f32"]
SPARSE += [pytest.param(name, marks=pytest.mark.thorough) for name in THOROUGH]
PACKINGS = ["gptq", "act-order", "gptq_v2", "awq", "awq_gemv", "marlin"]


def normal(name, *shape):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype_of(name))


def is_real(name):
    """Skips before a large case is made, if there is no GPU for it."""
    return name.startswith(("cuda", "portable")) and bool(backend(name))


def assert_product(actual, x, dense, bias=None):
    """Inputs are exact, so only f32 sums and the output's own rounding may differ."""
    expected = x.astype(np.float64) @ dense.astype(np.float64).T + (0 if bias is None else bias.astype(np.float64))
    bound = {"bfloat16": 2**-8, "float16": 2**-11}.get(x.dtype.name, 0) + 1e-5
    assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
    assert np.abs(actual.astype(np.float64) - expected).max() <= bound * np.abs(expected).max()


def random_sparse(name, n, k):
    """Values, meta with pairs in either order and litter in its unused bits, and the matrix that they stand for."""
    random, values = np.random.default_rng(0), normal(name, n, k // 2)
    first = random.integers(4, size=(n, k // 4))
    second = (first + random.integers(1, 4, size=first.shape)) % 4
    dense, rows, starts = np.zeros((n, k), values.dtype), np.arange(n)[:, None], np.arange(0, k, 4)
    dense[rows, starts + first], dense[rows, starts + second] = values[:, ::2], values[:, 1::2]
    octets = first | second << 2 | random.integers(16, size=first.shape) << 4
    return values, (octets[:, ::2] | octets[:, 1::2] << 8).astype(np.uint16), dense


def sparse(name, n, k):
    values, meta, dense = random_sparse(name, n, k)
    return operators.sparse_weight(*placed(name, (values, meta))), dense


@pytest.mark.parametrize("name", ["cpu-f64", "cpu-bf16", "emulator-bf16", *GPU])
def test_pruning_keeps_the_two_largest_and_the_earlier_of_equals(name):
    groups = [*itertools.product([0, -1, 1, 2], repeat=4), (1, np.nan, 2, 3), (np.inf, -np.inf, np.nan, 0)]
    weight = np.array(groups, dtype_of(name)).reshape(3, -1)
    values, meta = run(name, operators.sparse_prune, weight)
    assert (values.dtype, meta.dtype) == (weight.dtype, np.uint16)
    for index, group in enumerate(groups):
        row, g = divmod(index, weight.shape[1] // 4)
        first, second = sorted(sorted(range(4), key=lambda i, group=group: -np.fmin(abs(group[i]), np.inf))[:2])
        assert meta[row, g // 2] >> 8 * (g % 2) & 255 == first | second << 2
        np.testing.assert_array_equal(values[row, 2 * g : 2 * g + 2].astype(float), [group[first], group[second]])


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_weight_expands_to_what_its_format_says(name):
    weight, dense = sparse(name, 131, 72)
    assert (weight.shape, weight.dtype) == (dense.shape, dense.dtype)
    assert_same_bits(run(name, operators.sparse_expand, weight), dense)


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_products(name):
    shapes = [(3, 1, 8), (70, 131, 136), (1, 4100, 1032), (700, 4226, 776), (4360, 4990, 1352)]
    shapes = shapes if is_real(name) else [(5, 131, 72)] if name.endswith("f32") else [(260, 387, 392)]
    for m, n, k in shapes:
        (weight, dense), x, bias = sparse(name, n, k), normal(name, m, k), normal("cpu-f32", n)
        assert_product(run(name, operators.sparse_linear, x, weight, bias), x, dense, bias)


@pytest.mark.parametrize("name", ["cpu-bf16", "emulator-bf16", *GPU])
def test_sparse_inputs_with_any_axes_and_strides(name):
    (weight, dense), bias = sparse(name, 10, 24), normal(name, 20)[::2]
    for x in normal(name, 2, 3, 27)[..., 1:25], normal(name, 24, 5).T, normal(name, 24):
        assert_product(run(name, operators.sparse_linear, x, weight, bias), x, dense, bias)


@pytest.mark.parametrize("name", ["emulator-bf16", "hopper-bf16", *GPU])
def test_a_sparse_product_gives_a_row_the_same_bits_among_any_number(name):
    m, n, k = (4096, 4096, 1032) if is_real(name) else (260, 387, 8)
    weight, x = sparse(name, n, k)[0], normal(name, m, k)
    whole = run(name, operators.sparse_linear, x, weight)
    for rows in (1, 65, 400) if is_real(name) else (1,):
        assert_same_bits(run(name, operators.sparse_linear, x[:rows], weight), whole[:rows])


def test_sparse_gradients_match_finite_differences():
    name = "cpu-f64"
    weight, x, bias, d_out = sparse(name, 5, 16)[0], normal(name, 2, 3, 16), normal(name, 5), normal(name, 2, 3, 5)
    dx, frozen, d_bias = operators.sparse_linear_backward(d_out, x, weight, bias)
    assert frozen is None and operators.sparse_linear_backward(d_out, x, weight)[2] is None
    assert_gradients(lambda x, bias: operators.sparse_linear(x, weight, bias), (x, bias), d_out, (dx, d_bias))


@pytest.mark.parametrize("name", ["emulator-bf16", *GPU])
def test_sparse_gradients_on_a_gpu(name):
    m, n, k = (700, 1030, 776) if is_real(name) else (9, 24, 72)
    (weight, dense), d_out = sparse(name, n, k), normal(name, m, n)
    dx, _, d_bias = run(name, operators.sparse_linear_backward, d_out, normal(name, m, k), weight, normal(name, n))
    assert_product(dx, d_out, dense.T)
    assert_product(d_bias, np.ones(m, np.float32), d_out.T)


@pytest.mark.parametrize("name", ["emulator-bf16", "cuda-bf16"])
def test_of_two_values_in_one_place_a_gpu_keeps_the_first(name):
    values, meta = np.arange(1, 9).astype(dtype_of(name))[None], np.array([[0x0500, 0x0F0A]], np.uint16)
    weight = operators.sparse_weight(*placed(name, (values, meta)))
    assert_same_bits(run(name, operators.sparse_expand, weight).reshape(4, 4), np.diag(values[0, ::2]))


def test_bad_sparse_arguments_are_refused():
    values, meta, dense = random_sparse("cpu-f32", 3, 16)
    weight, clashing = operators.sparse_weight(values, meta), meta.copy()
    clashing[2, 1] = 0x0A04
    assert_refused(lambda: operators.sparse_weight(values, clashing), "'meta'", "group 3 of row 2")
    assert_refused(lambda: operators.sparse_weight(values[:, :4], meta), "'values'", "8, not 4")
    assert_refused(lambda: operators.sparse_weight(values, meta.view(np.int16)), "'meta'", "uint16")
    assert_refused(lambda: operators.sparse_prune(dense[:, :12]), "'weight'", "multiple of 8")
    assert_refused(lambda: operators.sparse_linear(dense, dense), "'weight'", "sparse_weight")
    assert_refused(lambda: operators.sparse_linear(dense[:, :8], weight), "'x'", "K = 16")
    assert_refused(lambda: operators.sparse_linear(dense.astype(np.float16), weight), "'x'", "float32")
    assert_refused(lambda: operators.sparse_linear(dense, weight, dense[0]), "'bias'", "N = 3")
    assert_refused(lambda: operators.sparse_linear(placed("emulator-f32", dense), weight), "'weight' is on the host")


def marlin(q, scales):
    nibbles = np.empty((len(q) // 16, 2 * q.shape[1], 8), int)
    a, c, p = np.indices(nibbles.shape)
    i, e = c % 128 // 4, np.array(AWQ_ORDER)[p]
    k, n = 16 * a + 2 * (i % 4) + e % 2 + 8 * (e // 2 % 2), 64 * (c // 128) + 16 * (c % 4) + i // 4 + 8 * (e // 4)
    order = [i + 8 * j for i in range(8) for j in range(8)]
    if len(scales) == 1:
        order = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]
    return words(q[k, n].reshape(len(k), -1)), scales.reshape(-1, len(order))[:, order].reshape(scales.shape)


def random_int4(kind, n, k, size):
    """The arguments and options of int4_weight, and the matrix that they stand for."""
    random, group = np.random.default_rng(0), np.arange(k) // (k if size == -1 else size)
    group = random.permutation(group) if kind == "act-order" else group
    q, z = random.integers(16, size=(k, n)), random.integers(16, size=(group.max() + 1, n))
    scales = random.uniform(0.5, 2, z.shape).astype(np.float16)
    if kind == "marlin":
        arrays = marlin(q, scales)
    elif kind == "awq":
        arrays = words(q, AWQ_ORDER), scales, words(z, AWQ_ORDER)
    elif kind == "awq_gemv":
        arrays = words(q.T), np.pad(scales.T, [(0, 0), (0, -len(z) % 8)]), words(z.T)
    else:
        arrays = words(q.T).T, scales, words(z), group.astype(np.int32) if kind == "act-order" else None
    packing = kind.replace("act-order", "gptq")
    zeros = 8 if kind == "marlin" else z[group] + (packing == "gptq")
    return arrays, {"packing": packing, "group_size": size}, (scales[group].astype(np.float64) * (q - zeros)).T


@pytest.mark.parametrize("size", [-1, 48, 128])
@pytest.mark.parametrize("kind", PACKINGS)
def test_every_packing_is_read_without_loss(kind, size):
    arrays, options, dense = random_int4(kind, 128, 256, size)
    weight = operators.int4_weight(*arrays, **options)
    assert weight.shape == dense.shape
    assert_same_bits(operators.int4_linear(np.eye(256), weight), dense.T)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("cpu-f16", "awq"), ("emulator-f16", "marlin"), ("emulator-f16", "act-order"), *itertools.product(GPU, PACKINGS)],
)
def test_int4_products(name, kind):
    n, k, leads = (2112, 4096, [(), (7,), (3, 100)]) if is_real(name) else (64, 256, [(), (2, 3)])
    arrays, options, dense = random_int4(kind, n, k, 128)
    weight, bias = operators.int4_weight(*placed(name, arrays), **options), normal(name, n)
    for x in (normal(name, *lead, k) for lead in leads):
        assert_product(run(name, operators.int4_linear, x, weight, bias), x, dense, bias)


def test_bad_int4_arguments_are_refused():
    (qweight, scales, qzeros, g_idx), options, dense = random_int4("act-order", 64, 256, 128)
    for arrays, changes, message in [
        ((qweight, scales), {}, "'qweight' comes without its 'qzeros'"),
        ((qweight, scales, qzeros), {"group_size": 64}, "'qzeros' has the shape (2, 8), not (4, 8)"),
        ((qweight, scales, qzeros), {"group_size": 0}, "'group_size'"),
        ((qweight, scales, qzeros), {"packing": "gguf"}, "'packing'"),
        ((qweight, scales.T, qzeros), {}, "'scales' has the shape"),
        ((qweight, scales, qzeros, g_idx + 1), {}, "group has no scale"),
        ((qweight.astype(np.int64), scales, qzeros), {}, "'qweight' must be int32"),
        ((qweight, scales), {"packing": "marlin"}, "multiple of 128"),
        ((qweight.reshape(16, 128), scales, qzeros), {"packing": "marlin"}, "'marlin' has no 'qzeros'"),
    ]:
        assert_refused(lambda a=arrays, c=changes: operators.int4_weight(*a, **options | c), message)
    weight = operators.int4_weight(qweight, scales, qzeros, **options)
    assert_refused(lambda: operators.int4_linear(dense.T, weight), "'x'", "K = 256")
    assert_refused(lambda: operators.int4_linear(dense, qweight), "'weight'", "int4_weight")
