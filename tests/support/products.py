"""Random products of every type and layout, and how close a result must come."""

import ml_dtypes
import numpy as np

from mamba_rt.backends.interface.extras.matmul import FP8, I8, U8
from mamba_rt.operators import matmul, pack_values
from mamba_rt.operators.call import BF16, F16, F32, F64
from operands import run

TYPES = {"bf16": BF16, "f16": F16, "f32": F32, "tf32": F32, "f64": F64, "s8": I8, "u8": U8, "e4m3": FP8[0]}
TYPES |= {"e5m2": FP8[1], "int4": I8, "uint4": U8, "binary": U8}
RANGES = {"s8": (-128, 128), "u8": (0, 256), "int4": (-8, 8), "uint4": (0, 16), "binary": (0, 2)}
PACKINGS = "int4", "uint4", "binary"


def values(random, kind, *shape):
    drawn = random.integers(*RANGES[kind], shape) if kind in RANGES else random.standard_normal(shape)
    return drawn.astype(TYPES[kind])


def stored(array, form):
    """The same values: `N` dense, `T` transposed, `P` in padded rows, `U` unaligned, and `S` with no unit stride."""
    if form in "Tt":
        return stored(array.mT, "N" if form == "T" else "U").mT
    width, start, step = array.shape[-1], int(form == "U"), 2 if form == "S" else 1
    room = np.zeros((*array.shape[:-1], {"N": width, "P": width // 16 * 16 + 32}.get(form, 2 * width + 1)), array.dtype)
    view = room[..., start::step][..., :width]
    view[...] = array
    return view


def problem(kind, m, n, k, forms="NN", leads=((), ()), c=None, bias=None, seed=0, **options):
    """The arguments of `matmul`. `c` is its form, and `bias` its type. alpha brings the sums to the results' range."""
    random = np.random.default_rng(seed)
    a, b = values(random, kind, *leads[0], m, k), values(random, kind, *leads[1], k, n)
    result = np.dtype(options.get("dtype", np.int32 if kind == "binary" else TYPES[kind]))
    if kind in PACKINGS:
        a, b = pack_values(a, kind), pack_values(b.mT, kind).mT if forms[1] in "Tt" else pack_values(b, kind)
        options["packing"] = kind
    if c:
        shape, whole = (*np.broadcast_shapes(*leads), m, n), result.kind in "iu"
        added = values(random, kind, *shape) if whole else random.standard_normal(shape).astype(result)
        options |= {"c": stored(pack_values(added, kind) if whole and kind in PACKINGS else added, c), "beta": -0.3}
    if bias:
        options["bias"] = (3 * random.standard_normal(n)).astype(bias)
    if result != np.int32:
        options["alpha"] = {"s8": 0.01 / k**0.5, "u8": 0.008 / k, "uint4": 0.15 / k}.get(kind, 0.3 / k**0.5)
    return {"a": stored(a, forms[0]), "b": stored(b, forms[1]), "tf32": kind == "tf32", **options}


def group_of(problems):
    arrays = {key: [each[key] for each in problems] for key in ("a", "b", "c", "bias") if key in problems[0]}
    return problems[0] | arrays


def assert_right(name, arguments):
    """Against the host. Whole operands must give its bits, unless GELU or SiLU tips a rounding."""
    found, expected = run(name, matmul, **arguments), matmul(**arguments)
    grouped = isinstance(expected, list)
    operand = (arguments["a"][0] if grouped else arguments["a"]).dtype
    for actual, wanted in zip(*((found, expected) if grouped else ([found], [expected])), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if operand.kind in "iu" and arguments.get("activation") in (None, "relu"):
            np.testing.assert_array_equal(actual, wanted)
        elif wanted.dtype.kind in "iu":
            assert (actual != wanted).sum() <= 1 + wanted.size // 1000
        else:
            assert_near(actual, wanted, 2**-9 if operand in FP8 and name.startswith("cuda") else 1e-5)
    return found


def assert_near(actual, wanted, slack=1e-5):
    """Within one step of the results' type, plus a share of the largest for the order of the sums."""
    limits, slack = ml_dtypes.finfo(wanted.dtype), 1e-13 if wanted.dtype == F64 else slack
    actual, wanted = actual.astype(F64), wanted.astype(F64)
    bound = (
        float(limits.eps) * np.abs(wanted) + float(limits.smallest_subnormal) + slack * np.abs(wanted).max(initial=0)
    )
    assert (np.abs(actual - wanted) <= bound).all(), np.abs(actual - wanted).max()
