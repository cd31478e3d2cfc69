"""The convolution and the scans as operators. Emulated cases have the sizes of families/, to share their kernels."""

import functools

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits, backend
from formulas import rms, sigmoid, silu, softplus
from mamba_rt import MambaError, operators
from mamba_rt.backends.interface.eager import accum_dtype
from operands import assert_gradients, dtype_of, fetched, placed, run

MAMBA1 = {"x": "BTE", "dt": "BTE", "A_log": "EN", "B": "BTN", "C": "BTN", "D": "E", "z": "BTE", "dt_bias": "E"}
MAMBA3 = {"x": "BTHP", "z": "BTHP", "dt": "BTH", "A": "BTH", "B": "BTGN", "C": "BTGN", "trap": "BTH", "angles": "BTM"}
MAMBA3 |= {"B_norm": "N", "C_norm": "N", "B_bias": "HN", "C_bias": "HN", "D": "H", "dt_bias": "H", "norm": None}
MIMO = {"B": "BTRGN", "C": "BTRGN", "B_bias": "HRN", "C_bias": "HRN", "norm": "E"}
MIMOS = "mimo_x", "mimo_z", "mimo_o"
# For each kind: the operator, its arrays' axes in order, those of the state's parts, and options.
KINDS = {
    "conv": ("causal_conv", {"x": "BTE", "weight": "EK", "bias": "E"}, ["BJE"], {"activation": "silu"}),
    "mamba1": ("mamba1_scan", MAMBA1, ["BEN"], {}),
    "ungated": ("mamba1_scan", MAMBA1 | {"z": None}, ["BEN"], {}),
    "mamba2": (
        "mamba2_scan",
        {"x": "BTHP", "dt": "BTH", "A_log": "H", "B": "BTGN", "C": "BTGN", "D": "H", "z": "BTHP", "dt_bias": "H"},
        ["BHPN"],
        {"dt_limit": (0.01, 0.3)},
    ),
    "siso": ("mamba3_scan", MAMBA3 | dict.fromkeys(MIMOS), ["BHPN", "BHN", "BHP", "BHM"], {}),
    "mimo": (
        "mamba3_scan",
        MAMBA3 | MIMO | dict.fromkeys(MIMOS, "HRP"),
        ["BHPN", "BHRN", "BHP", "BHM"],
        {"A_floor": 0.5, "A_activation": "softplus"},
    ),
}
SMALL = {"B": 3, "T": 70, "H": 4, "P": 16, "G": 1, "N": 16, "M": 4, "R": 2, "K": 4}
ODD = {"T": 37, "H": 6, "P": 5, "G": 3, "N": 14, "M": 7, "R": 3, "K": 8}
REAL = {"B": 4, "T": 500, "H": 24, "P": 64, "N": 128, "M": 32, "R": 4}
each_kind = pytest.mark.parametrize("kind", KINDS)


class Problem:
    """The first row has no reset, the second starts with one, and the others end just after one."""

    def __init__(self, kind, dtype=np.float64, **sizes):
        name, axes, state_axes, options = KINDS[kind]
        self.forward, self.backward = getattr(operators, name), getattr(operators, f"{name}_backward")
        sizes, random, dtype = SMALL | sizes, np.random.default_rng(0), np.dtype(dtype)
        sizes |= {"E": sizes["H"] * sizes["P"], "J": sizes["K"] - 1}

        def draw(axes, mean=0):
            values = random.normal(mean, 0.5, [sizes[axis] for axis in axes]).astype(dtype)
            return values.astype(dtype if "T" in axes else accum_dtype(dtype))

        self.arrays = {key: each and draw(each, -2 * (key == "dt_bias")) for key, each in axes.items()}
        self.state, self.d_state = (whole([draw(each) for each in state_axes]) for _ in range(2))
        self.d_out, resets = draw(axes["x"]), random.random((sizes["B"], sizes["T"])) < 0.03
        resets[0], resets[1:2, 0], resets[2:, -2:][:, :1] = False, True, True
        self.options = options | {"resets": resets}

    def both_ways(self, name, change=lambda array: array, **options):
        """All results, forward and backward, in one list."""
        arrays, d_out = mapped(change, [*self.arrays.values(), self.state]), change(self.d_out)
        options, d_state = self.options | options, mapped(change, self.d_state)
        gradients = run(name, flattened(self.backward), d_out, *arrays, d_state=d_state, **options)
        return [*run(name, flattened(self.forward), *arrays, **options), *gradients]

    def check(self, name, change=lambda array: array, **options):
        expected = self.both_ways("cpu-f64", lambda array: array.astype(np.float64), **options)
        found = self.both_ways(name, change, **options)
        if self.forward is operators.mamba3_scan:
            found[4], expected[4] = on_circle(found[4]), on_circle(expected[4])
        # A scan rounds at several stages, and Mamba-3's gradients for each head are sums that nearly cancel.
        slack = 6 if self.forward is operators.mamba3_scan else 3
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, name, f"result {index}", slack=slack)
        assert found[0].dtype == self.d_out.dtype and found[1].dtype == np.float32


def whole(parts):
    return parts[0] if len(parts) == 1 else tuple(parts)


def mapped(change, value):
    if isinstance(value, list | tuple):
        return tuple(mapped(change, each) for each in value)
    return None if value is None else change(value)


def flat(value):
    if isinstance(value, list | tuple):
        return [array for each in value for array in flat(each)]
    return [] if value is None else [value]


def flattened(operator):
    return lambda *arguments, **options: flat(operator(*arguments, **options))


def on_circle(theta):
    return np.stack([np.cos(theta), np.sin(theta)])


def askew(array):
    """The same values, starting off 16 bytes and with gaps between the rows."""
    rows = array.reshape(*array.shape[: 2 if array.ndim > 2 else -1], -1)
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(1, 2)], constant_values=np.nan)[..., 1:-2].reshape(array.shape)


def conv_step(state, x, weight, bias, activation):
    window = np.concatenate([state, x[None]])
    return silu((window * weight.T).sum(axis=0) + bias), window[1:]


def mamba1_step(state, x, dt, A_log, B, C, D, z, dt_bias):
    dt = softplus(dt + dt_bias)
    state = np.exp(-dt[:, None] * np.exp(A_log)) * state + np.outer(dt * x, B)
    return (state @ C + D * x) * (1 if z is None else silu(z)), state


def mamba2_step(state, x, dt, A_log, B, C, D, z, dt_bias, dt_limit):
    dt, (b, c) = np.clip(softplus(dt + dt_bias), *dt_limit), (each.repeat(len(x) // len(B), 0) for each in (B, C))
    state = np.exp(-dt * np.exp(A_log))[:, None, None] * state + np.einsum("h,hp,hn->hpn", dt, x, b)
    return (np.einsum("hpn,hn->hp", state, c) + D[:, None] * x) * silu(z), state


def mamba3_step(state, x, z, dt, A, trap, angles, A_floor=1e-4, A_activation="heavy_tail", **rest):
    (s, old_k, old_x, theta), (heads, _, size), mimo = state, state[0].shape, rest["mimo_x"] is not None
    mimo_x, mimo_z, mimo_o = (rest[name] if mimo else 1 for name in MIMOS)
    dt, lam = softplus(dt + rest["dt_bias"])[:, None, None], sigmoid(trap)[:, None, None]
    rate = softplus(A) if A_activation == "softplus" else np.where(A >= 0, 1 + A, 1 / (1 + abs(A)))
    alpha = np.exp(-dt * np.maximum(rate, A_floor)[:, None, None])
    theta = (theta + np.pi * np.tanh(angles) * dt[:, 0] + np.pi) % (2 * np.pi) - np.pi
    pairs = np.arange(len(angles))
    left, right = (pairs, pairs + size // 2) if mimo else (2 * pairs, 2 * pairs + 1)

    def keys(name):
        normed = rms(rest[name].reshape(-1, *rest[name].shape[-2:]), 1e-5).swapaxes(0, 1) * rest[f"{name}_norm"]
        made = normed.repeat(heads // len(normed), 0) + rest[f"{name}_bias"].reshape(heads, -1, size)
        turned = (made[..., left] + 1j * made[..., right]) * np.exp(1j * theta[:, None])
        made[..., left], made[..., right] = turned.real, turned.imag
        return made

    k, v, previous = keys("B"), x[:, None] * mimo_x, (old_x[:, None] * mimo_x).mT @ old_k.reshape(heads, -1, size)
    s = alpha * s + alpha * (1 - lam) * dt * previous + lam * dt * v.mT @ k
    y = keys("C") @ s.mT + rest["D"][:, None, None] * v
    y = y if rest["norm"] is None else rms(y, 1e-5) * rest["norm"].reshape(heads, 1, -1)
    return (mimo_o * y * silu(z[:, None] * mimo_z)).sum(axis=1), (s, k.reshape(old_k.shape), x, theta)


STEPS = {"causal_conv": conv_step, "mamba1_scan": mamba1_step, "mamba2_scan": mamba2_step, "mamba3_scan": mamba3_step}


@each_kind
def test_numpy_matches_a_token_loop(kind):
    problem, (name, axes, _, options) = Problem(kind, **ODD), KINDS[kind]
    out, final = problem.forward(**problem.arrays, state=problem.state, **problem.options)
    for row, resets in enumerate(problem.options["resets"]):
        state = mapped(functools.partial(np.take, indices=row, axis=0), problem.state)
        for t, reset in enumerate(resets):
            now = {key: each[row, t] if "T" in (axes[key] or "") else each for key, each in problem.arrays.items()}
            y, state = STEPS[name](mapped(np.zeros_like, state) if reset else state, **now, **options)
            assert_close(out[row, t], y, "cpu-f64")
        for found, expected in zip(flat(final), flat(state), strict=True):
            assert_close(found[row], expected, "cpu-f64")


@each_kind
@pytest.mark.parametrize("length", [2, 37])
def test_gradients_match_finite_differences(kind, length):
    problem = Problem(kind, **ODD | {"T": length})
    names = [key for key, array in problem.arrays.items() if array is not None]

    def forward(*inputs):
        arrays = dict(zip(names, inputs, strict=False))
        return flat(problem.forward(**arrays, state=whole(inputs[len(names) :]), **problem.options))

    inputs, results = flat([*problem.arrays.values(), problem.state]), problem.both_ways("cpu-f64")
    assert_gradients(forward, inputs, flat([problem.d_out, problem.d_state]), results[-len(inputs) :])


@each_kind
def test_what_is_absent_reads_as_zeros_and_has_no_gradient(kind):
    problem, absent = Problem(kind, **ODD), {"bias", "D", "dt_bias", "state"}
    arrays = problem.arrays | {"state": problem.state}
    zeros = {key: mapped(np.zeros_like, each) if key in absent else each for key, each in arrays.items()}
    given = {key: each for key, each in arrays.items() if key not in absent}
    expected = problem.backward(problem.d_out, **zeros, d_state=mapped(np.zeros_like, problem.state))
    for key, found, wanted in zip(arrays, problem.backward(problem.d_out, **given), expected, strict=True):
        assert (found is None) == (given.get(key) is None)
        if found is not None:
            assert_close(found, wanted, "cpu-f64", key)
    assert_close(problem.forward(**given)[0], problem.forward(**zeros)[0], "cpu-f64")


SHARED = [(kind, "emulator-bf16") for kind in ("conv", "mamba1", "ungated", "mamba2", "siso")]
EVERY = [(kind, name) for kind in KINDS for name in ("hopper-bf16", "emulator-f32")]
ON_THE_HOST = [(kind, "cpu-f32") for kind in KINDS]
ON_A_GPU = [(kind, name) for kind in KINDS for name in GPU]
THOROUGH = [pytest.param(*case, marks=pytest.mark.thorough) for case in EVERY]


@pytest.mark.parametrize(("kind", "name"), ON_THE_HOST + SHARED + ON_A_GPU)
def test_kernels_match_numpy_on_arrays_that_they_cannot_read_in_place(kind, name):
    Problem(kind, dtype_of(name)).check(name, askew)


@pytest.mark.parametrize(("kind", "name"), ON_THE_HOST + THOROUGH + ON_A_GPU)
def test_odd_sizes_one_token_and_no_state(kind, name):
    Problem(kind, dtype_of(name), T=1).check(name)
    for sizes in ODD, {"T": 20}, {"B": 1, "T": 300, "K": 1}:
        problem = Problem(kind, dtype_of(name), **sizes)
        problem.check(name)
        problem.d_state = None
        problem.check(name, np.asfortranarray, resets=None)
        problem.state, problem.d_state = None, problem.state
        problem.check(name)


@pytest.mark.parametrize(("kind", "name"), ON_A_GPU)
def test_published_sizes(kind, name):
    backend(name)  # skips before the slow part
    Problem(kind, dtype_of(name), **REAL | ({"N": 16} if kind in ("mamba1", "ungated") else {})).check(name)


@pytest.mark.parametrize(("kind", "name"), ON_THE_HOST + THOROUGH + ON_A_GPU)
def test_a_callers_arrays_stay_as_they_were_and_a_reset_hides_any_state(kind, name):
    problem = Problem(kind, dtype_of(name), T=2)
    clean = problem.both_ways(name)
    for part in flat(problem.state):
        part[1] = np.nan
    for found, expected in zip(problem.both_ways(name), clean, strict=True):
        assert_same_bits(found, expected)

    given = problem.d_out, *problem.arrays.values(), problem.state, problem.d_state
    d_out, *arrays, d_state = copies = placed(name, mapped(np.copy, given))
    problem.forward(*arrays), problem.backward(d_out, *arrays, d_state=d_state)
    for after, before in zip(flat(fetched(copies)), flat(given), strict=True):
        assert after.tobytes() == before.tobytes()


@pytest.mark.parametrize(
    ("kind", "sizes", "changes", "message"),
    [
        ("conv", {"K": 9}, {}, "'weight' must have at most 8 taps"),
        ("conv", {}, {"activation": "relu"}, "'activation' must be one of silu"),
        ("conv", {}, {"state": np.zeros((3, 4, 64))}, r"'state' must have the shape \(B, 3, D\)"),
        ("conv", {}, {"resets": np.zeros((3, 70), int)}, "'resets' must be bool"),
        ("mamba1", {}, {"A_log": np.zeros((64, 8))}, "'B' must have the shape"),
        ("mamba1", {"N": 257}, {}, "'A_log' must have an N up to 256"),
        ("mamba2", {"G": 3}, {}, "groups of 'B' must divide"),
        ("mamba2", {}, {"dt": np.zeros((3, 70, 4), np.float32)}, "'dt' must be float64"),
        ("mamba2", {}, {"dt_limit": (1, 0)}, "'dt_limit' must be"),
        ("siso", {}, {"eps": 0}, "'eps' must be above 0"),
        ("siso", {"N": 15}, {}, "'B' must have an even N"),
        ("siso", {"M": 9}, {}, "'angles' must turn at most"),
        ("siso", {}, {"state": np.zeros((3, 4, 16, 16))}, "'state' must be a tuple of 4"),
        ("mimo", {"R": 9}, {}, "R up to 8"),
        ("mimo", {}, {"mimo_z": None}, "'mimo_z' must be an array"),
    ],
)
def test_bad_arguments_are_refused(kind, sizes, changes, message):
    problem = Problem(kind, **sizes)
    with pytest.raises(MambaError, match=message):
        problem.forward(**problem.arrays | changes)
