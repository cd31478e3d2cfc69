"""Matmuls: plain loops check NumPy, finite differences check its backward pass, and NumPy checks the kernels."""

import collections
import math
import re

import numpy as np
import pytest

from backends import assert_close, assert_same_bits
from mamba_rt import MambaError
from mamba_rt.backends import eager_backend
from mamba_rt.backends.cuda.launch.extras import matmul_tables
from mamba_rt.backends.cuda.launch.gemm import Tiling
from mamba_rt.backends.interface.extras.matmul import FP8, I8, I32, U8
from mamba_rt.operators import matmul, matmul_backward, pack_values, replay, unpack_values
from mamba_rt.operators.call import BF16, F16, F32, F64
from operands import assert_gradients, fetched, gpu_of, placed, run
from products import PACKINGS, RANGES, TYPES, assert_right, group_of, problem, stored, values

# Only the device in these names matters: a product's types come from its arrays.
GPUS = ["cuda-f32", "portable-f32"]
THOROUGH = [pytest.param(name, marks=pytest.mark.thorough) for name in ("emulator-f32", "hopper-f32")]
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: max(z, 0),
    "gelu": lambda z: z * (1 + math.erf(z / math.sqrt(2))) / 2,
    "silu": lambda z: z / (1 + math.exp(-z)),
}


def loop(a, b, term=lambda x, y: x * y):
    return np.array([[sum(map(term, row, col)) for col in b.T.tolist()] for row in a.tolist()])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_floats_follow_the_formula(activation):
    given = problem("f64", 3, 5, 7, "TT", ((2, 1), (3,)), c="P", bias=F64, activation=activation)
    found = matmul(**given)
    for i, j in np.ndindex(2, 3):
        z = given["alpha"] * loop(given["a"][i, 0], given["b"][j]) + given["beta"] * given["c"][i, j] + given["bias"]
        np.testing.assert_allclose(found[i, j], np.vectorize(ACTIVATIONS[activation], [float])(z), atol=1e-14)


@pytest.mark.parametrize("along", "NT")
@pytest.mark.parametrize("kind", ["s8", "u8", "int4", "uint4"])
def test_whole_numbers_round_to_even_and_clamp(kind, along):
    random, (least, end) = np.random.default_rng(1), RANGES[kind]
    a, b, c = (values(random, kind, *shape) for shape in ((9, 4), (4, 10), (9, 10)))
    a[:5], b[:, :6], bias = a[:5] % 3, b[:, :6] % 3, np.arange(-5, 5, dtype=I32)
    z = 0.5 * loop(a, b) - 0.5 * c + bias
    expected = [[min(max(round(each), least), end - 1) for each in row] for row in z.tolist()]
    assert (z % 1 == 0.5).any() and z.min() < least and z.max() > end

    packing = kind if kind in PACKINGS else None

    def packed(x):
        return (x[:, ::2].astype(int) % 16 + 16 * (x[:, 1::2].astype(int) % 16)).astype(U8) if packing else x

    operands = packed(a), packed(b) if along == "N" else packed(b.T).T
    found = matmul(*operands, c=packed(c), bias=bias, alpha=0.5, beta=-0.5, packing=packing)
    assert_same_bits(found, packed(np.array(expected, a.dtype)))
    assert_same_bits(matmul(*operands, dtype="int32", packing=packing), loop(a, b).astype(I32))


def test_a_binary_product_is_the_hamming_distance():
    a, b = (values(np.random.default_rng(seed), "binary", *shape) for seed, shape in enumerate([(3, 24), (24, 16)]))
    left, by_n, by_k = ((x.reshape(len(x), -1, 8) @ 2 ** np.arange(8)).astype(U8) for x in (a, b, b.T))
    assert_same_bits(pack_values(2 * a.astype(I8) - 1, "binary"), left)
    for right in by_n, by_k.T:
        assert_same_bits(matmul(left, right, packing="binary"), loop(a, b, int.__xor__).astype(I32))


@pytest.mark.parametrize("name", ["cpu-f32", *THOROUGH, *GPUS])
def test_whole_sums_saturate(name):
    a = np.full((1, 33040), 255, U8)
    assert run(name, matmul, a, a.T, dtype=I32).item() == 2**31 - 1


@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", THOROUGH[1], *GPUS])
def test_fp8_keeps_every_value_rounds_ties_to_even_and_clamps(name, dtype):
    codes = np.arange(256, dtype=U8).view(dtype)
    finite = codes.astype(F32)[: 127 if dtype == FP8[0] else 124]
    ties = (finite[:-1] + finite[1:]) / 2
    bias = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e9, np.inf]], dtype=F32)
    below = np.arange(len(ties))
    wanted = np.concatenate([below + below % 2, below, below + 1, [len(ties)] * 2])
    zeros = np.zeros((1, 2 * len(bias) + 1), dtype)
    found = run(name, matmul, zeros[:, :1], zeros, bias=np.concatenate([bias, -bias, [np.nan]], dtype=F32))
    assert found[0, :-1].view(U8).tolist() == [*wanted, *wanted + 128] and np.isnan(found[0, -1].astype(F32))

    kept = run(name, matmul, np.ones((1, 1), dtype), stored(codes[None], "U")[:, :255]).astype(F32)
    np.testing.assert_array_equal(kept[0], codes[:255].astype(F32).clip(-finite[-1], finite[-1]))


def test_tf32_rounds_its_operands():
    a = np.array([[1 + 2**-11, 1 + 2**-12, -1 - 2**-11]], F32).T
    assert matmul(a, np.ones((1, 1), F32), tf32=True).ravel().tolist() == [1 + 2**-10, 1, -1 - 2**-10]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients(activation):
    given = problem("f64", 3, 5, 4, leads=((2, 1), (3,)), c="N", bias=F64, activation=activation)
    inputs = [given.pop(key) for key in ("a", "b", "c", "bias")]
    d_out = values(np.random.default_rng(2), "f64", 2, 3, 3, 5)
    gradients = matmul_backward(d_out, *inputs[:2], c=inputs[2], bias=inputs[3], **given)
    assert_gradients(lambda a, b, c, bias: matmul(a, b, c=c, bias=bias, **given), inputs, d_out, gradients)
    assert matmul_backward(d_out, *inputs[:2])[2:] == (None, None)


CASES = {
    "hopper-f32": [
        problem("bf16", 70, 72, 136, "TN", ((2, 1), (3,)), c="P", bias=BF16, activation="gelu"),
        group_of([problem("s8", *size, "NT", c="N", bias=I32) for size in ((9, 16, 300), (0, 16, 4), (130, 144, 32))]),
        problem("e4m3", 67, 131, 272, "NT", bias=F32, dtype=BF16, activation="silu"),
    ],
    "emulator-f32": [
        group_of([problem("f16", *size, c="U", activation="relu") for size in ((5, 7, 3, "US"), (70, 9, 72, "NT"))]),
        problem("int4", 20, 70, 134, "UN", ((2,), ()), c="N", bias=F32),
        problem("binary", 5, 24, 520),
        problem("f64", 9, 130, 21, "NT", ((2,), (2,)), c="N", bias=F64, activation="gelu"),
    ],
}


@pytest.mark.parametrize("name, case", [(name, i) for name, cases in CASES.items() for i in range(len(cases))])
def test_emulated_kernels(name, case):
    assert_right(name, CASES[name][case])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", THOROUGH + GPUS)
def test_random_products(name, kind, seed):
    gpu_of(name.split("-")[0])  # skips before the arrays are drawn
    random = np.random.default_rng([seed, list(TYPES).index(kind), len(name)])

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    own, narrow = TYPES[kind], TYPES[kind].itemsize == 1
    options = {"dtype": one_of(own, F32, BF16, F16) if narrow else one_of(own, F32) if own.itemsize == 2 else own}
    options |= {"c": one_of(None, "N", "P", "U", "S", "T"), "bias": one_of(None, F32 if narrow else own)}
    options["activation"] = one_of(*ACTIVATIONS)
    if options["dtype"] == own and kind in PACKINGS:
        options["dtype"] = F32 if kind == "binary" else U8
    if kind in RANGES and seed == 0:
        options = {"dtype": I32}
    grain, most = 16 if seed < 3 else {"binary": 8, "int4": 2, "uint4": 2}.get(kind, 1), 1400 if name in GPUS else 200
    problems = []
    for i in range(one_of(1, 1, 3)):
        sizes = (grain * int(each) for each in random.integers(1, most // grain, 3))
        forms = "".join(one_of(*("NTP" if seed < 3 else "NTPUSt")) for _ in "ab")
        leads = one_of(((), ()), ((), ()), ((2,), ()), ((1,), (3,)), ((2,), (2,)), ((2, 1), (2,)))
        problems.append(problem(kind, *sizes, forms, leads, seed=i, **options))
    assert_right(name, problems[0] if len(problems) == 1 else group_of(problems))


@pytest.mark.parametrize("kind, forms", [("bf16", "NT"), ("f16", "TN"), ("s8", "NT"), ("e5m2", "NT"), ("binary", "NT")])
@pytest.mark.parametrize("name", THOROUGH + GPUS)
@pytest.mark.parametrize("short", [False, True])
def test_every_tiling_gives_the_same_bits(short, name, kind, forms, monkeypatch):
    ops, results = eager_backend(gpu_of(name.split("-")[0]), F32), []
    sizes = [(2328, 1360, 784), (8, 16, 4112)] if name in GPUS else [(264, 272, 272), (8, 16, 784)]
    sizes = [(m, n, 144 if short else k) for m, n, k in sizes]
    epilogue = {} if kind == "binary" else {"c": "N", "bias": F32, "activation": "relu"}
    given = group_of([problem(kind, *size, forms, ((2,), ()), **epilogue) for size in sizes])
    for index in range(6):
        monkeypatch.setattr(matmul_tables, "_fastest", lambda _, shapes, *__, i=index: Tiling(*shapes[i % len(shapes)]))
        ops._routines.cache_clear()
        replay._replays.clear()
        results.append([each.tobytes() for each in assert_right(name, given)])
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize("kind", ["bf16", "f32", "e4m3"])
@pytest.mark.parametrize("name", THOROUGH + GPUS)
def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_a_large_group(name, kind):
    given = problem(kind, 70, 48, 272, "NT", bias=F32, activation="gelu", dtype=F32)
    whole, rows = run(name, matmul, **given), given["a"][:, None]
    assert_same_bits(run(name, matmul, **given | {"a": rows})[:, 0], whole)
    assert_same_bits(np.concatenate(run(name, matmul, **group_of([given | {"a": row} for row in rows]))), whole)


@pytest.mark.parametrize("name", ["cpu-f32", "hopper-f32", *GPUS])
def test_out_may_be_c_and_nothing_around_it_changes(name):
    given = CASES["hopper-f32"][0]
    frame = np.full((2, 3, 72, 96), 7, BF16)
    frame[..., 1:71, 8:80] = given["c"]
    expected, there = frame.copy(), placed(name, frame)
    inside = there[..., 1:71, 8:80] if name == "cpu-f32" else there.transpose(0, 1, 2, 3)
    if name != "cpu-f32":
        inside.shape, inside._offset = given["c"].shape, there._offset + 2 * (96 + 8)
    arguments = {key: placed(name, each) for key, each in given.items()}
    assert matmul(**arguments | {"c": inside, "out": inside}) is inside
    expected[..., 1:71, 8:80] = run(name, matmul, **given)
    assert_same_bits(fetched(there), expected)


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32"])
def test_an_empty_batch_does_nothing(name):
    assert run(name, matmul, np.ones((0, 3, 4), F32), np.ones((4, 5), F32)).shape == (0, 3, 5)


@pytest.mark.parametrize("name", ["cpu-f32", *THOROUGH, *GPUS])
def test_a_beta_of_zero_does_not_read_c(name):
    a = np.ones((4, 4), F32)
    assert_same_bits(run(name, matmul, a, a, c=a * np.nan, beta=0), 4 * a)


@pytest.mark.parametrize("kind", ["bf16", "f32", "s8"])
@pytest.mark.parametrize("name", THOROUGH + GPUS)
def test_reversed_stretched_and_single_axes(name, kind):
    given = problem(kind, 8, 16, 32, "NT", ((3, 2), (3, 2)), c="N", bias=F32)
    a, b, c, bias = (given[key] for key in ("a", "b", "c", "bias"))
    for changes in [
        {"a": a[::-1, :, ::-1], "b": b[:, ::-1], "c": c[::-1, :, ::-1], "bias": bias[::-1]},
        {"a": np.broadcast_to(a[:, :, :1], a.shape), "c": np.broadcast_to(c[0, 0, 0], c.shape)},
        {"a": a.swapaxes(0, 1), "b": b.swapaxes(0, 1), "c": c.swapaxes(0, 1)},
        {"a": a[:, :, :1], "c": c[:, :, :1]},
        {"b": b[..., 1:2], "c": c[..., 1:2], "bias": bias[1:2]},
        {"a": a[..., :1], "b": b[..., :1, :]},
    ]:
        assert_right(name, given | changes)


def assert_backward(name, kind, given):
    grouped, random = isinstance(given["a"], list), np.random.default_rng(3)
    outs = matmul(**given)
    d_outs = [values(random, kind, *each.shape) for each in (outs if grouped else [outs])]
    arguments = d_outs if grouped else d_outs[0], given.pop("a"), given.pop("b")
    on_device = {key: placed(name, each) for key, each in given.items()}
    found = fetched(matmul_backward(*placed(name, arguments), **on_device))
    for actuals, wanteds in zip(found, matmul_backward(*arguments, **given), strict=True):
        assert (actuals is None) == (wanteds is None)
        for actual, wanted in zip(actuals or (), wanteds or (), strict=True) if grouped else [(actuals, wanteds)]:
            assert wanted is None or actual.dtype == wanted.dtype
            if wanted is not None:
                assert_close(actual, wanted, f"any-{kind}")


def test_emulated_backward():
    given = problem("f32", 24, 8, 4, leads=((3,), ()), c="N", bias=F32, activation="gelu")
    assert_backward("emulator-f32", "f32", given)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["bf16", "f32", "f64"])
@pytest.mark.parametrize("name", [THOROUGH[1], *GPUS])
def test_backward(name, kind, activation):
    epilogue = {"bias": TYPES[kind], "activation": activation} | ({"c": "P"} if activation == "gelu" else {})
    shapes = (4200 if name in GPUS else 40, 24, 16, "NT"), (0, 8, 8), (9, 5, 3, "SU", ((2, 1), (3,)))
    assert_backward(name, kind, group_of([problem(kind, *each, **epilogue) for each in shapes]))
    assert_backward(name, kind, problem(kind, 16, 8, 24, "TN", ((), (5,)), activation=activation))


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32"])
def test_ternary_values_pack_as_their_sign_plus_one(name):
    assert run(name, pack_values, np.int8([[-9, 0, 1, 9, 0, -1, -1, 1]]), "ternary").tolist() == [[164, 129]]
    assert run(name, unpack_values, np.uint8([164, 131]), "ternary").tolist() == [-1, 0, 1, 1, 0, -1, -1, 1]


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32"])
def test_packing_clamps_and_comes_back(name, packing):
    given = np.arange(-128, 128).astype(I8).reshape(2, 4, 32)[:, :, 8:]
    packed, (least, end) = run(name, pack_values, given, packing), RANGES[packing]
    assert_same_bits(packed, pack_values(given, packing))
    assert_same_bits(run(name, unpack_values, packed, packing), given.clip(least, end - 1).astype(TYPES[packing]))


A, BYTES = np.ones((4, 4), F32), np.ones((4, 4), U8)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"a": A[0]}, "'a' must have the shape (..., M, K)"),
        ({"a": A.astype(int)}, "'a' must be float64 or"),
        ({"a": A[:, :0], "b": A[:0]}, "'a' must have at least one column"),
        ({"b": A.astype(F16)}, "'b' must be float32, not float16"),
        ({"b": A[:3]}, "'b' must have 4 rows to follow 'a', not 3"),
        ({"b": None}, "'b' must be an array"),
        ({"a": np.ones((2, 4, 4), F32), "b": np.ones((3, 4, 4), F32)}, "must broadcast, and are (2,) and (3,)"),
        ({"c": A[:3]}, "'c' must be float32 (4, 4), not float32 (3, 4)"),
        ({"bias": A[0, :3]}, "'bias' must have the shape (4,)"),
        ({"alpha": 1e39}, "'alpha' must be a finite float32"),
        ({"beta": "much"}, "'beta' must be a number"),
        ({"activation": "tanh"}, "'activation' must be one of relu, gelu, silu"),
        ({"dtype": "bf16"}, "'dtype' must be float32 for float32, not bfloat16"),
        ({"dtype": "complex"}, "'dtype' must be one of"),
        ({"packing": "int4"}, "'a' must be uint8"),
        ({"packing": "int3"}, "'packing' must be one of"),
        ({"a": BYTES, "b": BYTES, "tf32": True}, "'tf32' is for operands of float32"),
        ({"a": BYTES, "b": BYTES, "dtype": I32, "alpha": 2}, "an int32 result is the plain sums"),
        ({"a": BYTES, "b": BYTES[:3], "packing": "int4"}, "4 rows, or 8 if it is packed along N,"),
        ({"a": BYTES, "b": BYTES[:, :3], "packing": "int4"}, "a packed result needs an even N"),
        ({"out": A}, "'out' must not overlap 'a'"),
        ({"out": A.copy().T}, "'out' must be row-major"),
        ({"out": A.tolist()}, "'out' must be an array that can be written"),
        ({"out": collections.deque(A.copy())}, "'out' must be an array that can be written"),
        ({"out": np.lib.stride_tricks.as_strided(A.copy(), (4, 4), (8, 4))}, "'out' must not overlap itself"),
        ({"a": []}, "'a' must not be an empty list"),
        ({"a": [A, A]}, "'b' must be a list of 2 arrays"),
        ({"a": [A, A.astype(F16)], "b": [A, A]}, "'a[1]' must be float32"),
        ({"a": [A, A], "b": [A, A], "c": [A, None]}, "'c' must be a list of 2 arrays"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(MambaError, match=re.escape(message)):
        matmul(**{"a": A, "b": A} | changes)


def test_only_true_overlaps_are_refused():
    both = np.ones((5, 8), F32)
    assert (matmul(both[:4, :4], A, out=both[:4, 4:]) == 4).all()
    with pytest.raises(MambaError, match="'out' must not overlap 'c', unless it is that array"):
        matmul(A, A, c=both[1:, 4:], out=both[:4, 4:])


def test_other_refusals():
    with pytest.raises(MambaError, match="'a' must be float64 or float32 or bfloat16 or float16, not uint8"):
        matmul_backward(A, BYTES, BYTES)
    with pytest.raises(MambaError, match=re.escape("'d_out' must have the shape (4, 4)")):
        matmul_backward(A[:3], A, A)
    with pytest.raises(MambaError, match="must be a multiple of 8, not 4"):
        pack_values(BYTES, "binary")
