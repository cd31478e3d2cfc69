"""Rho attention and the rwkv8 memory: against token loops, the quadratic form, finite differences and each other."""

import itertools
import re

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits, backend, tensor
from mamba_rt import MambaError
from mamba_rt.backends.interface.extras.rho import RhoAttention, Rwkv8, initial_raw_decay
from mamba_rt.backends.interface.runtime import Batch, Carry, Parameter
from mamba_rt.operators import rho_attention, rho_attention_backward, rwkv8, rwkv8_backward
from operands import assert_gradients, assert_matches_reference, dtype_of, run

POSITIONS = [None, "alibi", "rope", "pope"]
KINDS = [*POSITIONS, "rwkv8"]
DECAYS = np.array([0.97, 0.37, 1.0, 0.0])

# Heads, latent and width. The emulator's cases share these few kernels, and the GPU's are a Dragon's.
SIZES = {
    ("emulator-f32", "pope"): (2, 4, 8),
    ("emulator-f32", "rwkv8"): (2, 72, 8),
    ("emulator-bf16", "rope"): (2, 8, 72),
    **{("cpu-f64", kind): (2, 6, 5) for kind in ("alibi", "pope", "rwkv8")},
    **{(name, kind): (4, 256, 256) for name in GPU for kind in KINDS},
}
THOROUGH = [pytest.param(name, marks=pytest.mark.thorough) for name in ("emulator-f32", "emulator-f16", "hopper-bf16")]
ON_KERNELS = [case for case in SIZES if case[0] != "cpu-f64"]


def inputs(kind, sizes, shared=True, dtype=np.float64):
    """The arrays of an operator, and the gradients of its results. `kind` is a position mode, or "rwkv8"."""
    (sequences, length, heads, latent, width), random = sizes, np.random.default_rng(sum(sizes))
    wide = np.float64 if dtype == np.float64 else np.float32
    q = random.standard_normal((sequences, length, heads, latent))
    v = random.standard_normal((sequences, length, 1 if shared else heads, width)).astype(dtype)
    dy = random.standard_normal((sequences, length, heads, width)).astype(dtype)
    rows = latent * (2 if kind == "pope" else 1)
    state, d_state = random.standard_normal((2, sequences, heads, rows, width)).astype(wide)
    if kind != "rwkv8":
        decay = None if kind == "alibi" else np.resize(DECAYS, heads).astype(wide)
        return [(q / latent**0.5).astype(dtype), v, decay, state], [dy, d_state]
    norm, d_norm = random.uniform(0.5, 2, (2, sequences, heads, latent)).astype(wide)
    raw_decay = random.uniform(-12, 12, (heads, latent)).astype(wide)
    return [(0.2 + np.abs(q)).astype(dtype), v, raw_decay, state, norm], [dy, d_state, d_norm]


def turned(q, position, start, theta=65536.0):
    latent, pos = q.shape[-1], (np.asarray(start)[:, None] + np.arange(q.shape[1]))[..., None, None]
    if position == "pope":
        phase, size = pos * theta ** (-np.arange(latent) / latent), np.log1p(np.exp(q))
        return np.concatenate([size * np.cos(phase), size * np.sin(phase)], axis=-1)
    if position == "rope":
        phase, even, odd = pos * theta ** (-np.arange(0, latent, 2) / latent), q[..., ::2], q[..., 1::2]
        pairs = even * np.cos(phase) - odd * np.sin(phase), odd * np.cos(phase) + even * np.sin(phase)
        return np.stack(pairs, axis=-1).reshape(q.shape)
    return q


def attention_loop(q, v, decay, rho):
    y = []
    for t in range(q.shape[1]):
        y.append((q[:, t, ..., None] * rho).sum(axis=2))
        rho = decay[:, None, None] * (rho + q[:, t, ..., None] * v[:, t, :, None])
    return np.stack(y, axis=1), rho


def attention_quadratic(q, v, decay, rho):
    q, v, decay, t = q.swapaxes(1, 2), v.swapaxes(1, 2), decay[:, None, None], np.arange(q.shape[1])[:, None]
    y = (q @ q.mT * np.tril(decay ** np.abs(t - t.T), -1)) @ v + decay**t * q @ rho
    return y.swapaxes(1, 2), decay ** len(t) * rho + (decay ** (len(t) - t) * q).mT @ v


def rwkv8_loop(q, v, raw_decay, rho, n):
    y, w = [], 1 / (1 + np.exp(-raw_decay))
    for t in range(q.shape[1]):
        a = q[:, t] / (q[:, t].sum(axis=-1, keepdims=True) + 1e-6)
        y.append((a[..., None] * rho / (n[..., None] + 1e-6)).sum(axis=2))
        rho, n = w[..., None] * rho + q[:, t, ..., None] * v[:, t, :, None], w * n + q[:, t]
    return np.stack(y, axis=1), rho, n


def assert_all_close(found, expected, name):
    for index, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_close(actual, wanted, name, f"result {index}", slack=2)  # a scan rounds at several stages


@pytest.mark.parametrize("length", [1, 5, 150])
@pytest.mark.parametrize("position", POSITIONS)
def test_attention_is_both_the_token_loop_and_the_quadratic_form(position, length):
    (q, v, decay, state), _ = inputs(position, (2, length, 4, 6, 5), shared=length != 5)
    found = rho_attention(q, v, decay, state, position=position, start=[0, 1000])
    decay = np.exp(-(2 ** (-np.arange(4) / 4))) if position == "alibi" else decay
    for form in attention_loop, attention_quadratic:
        assert_all_close(found, form(turned(q, position, [0, 1000]), v, decay, state), "cpu-f64")


def test_attention_has_defaults_and_settings():
    (q, v, _, state), _ = inputs(None, (1, 9, 2, 6, 5))
    for options, keys, decay in [
        ({}, q, np.ones(2)),
        ({"position": "alibi", "slopes": np.array([0.1, 0])}, q, np.exp([-0.1, 0])),
        ({"position": "rope", "theta": 100}, turned(q, "rope", [0], 100.0), np.ones(2)),
        ({"decay": [-0.5, 1.5]}, q, np.array([0.0, 1.0])),
    ]:
        assert_all_close(rho_attention(q, v, **options), attention_loop(keys, v, decay, 0 * state), "cpu-f64")


@pytest.mark.parametrize("length", [1, 5, 150])
def test_rwkv8_is_the_token_loop(length):
    (q, v, raw_decay, state, norm), _ = inputs("rwkv8", (2, length, 3, 6, 5), shared=length != 5)
    raw_decay[0, :2], q = (-200, 200), np.maximum(q - 0.8, 0)
    assert_all_close(rwkv8(q, v, raw_decay, state, norm), rwkv8_loop(q, v, raw_decay, state, norm), "cpu-f64")
    assert_all_close(rwkv8(q, v, raw_decay), rwkv8_loop(q, v, raw_decay, 0 * state, 0 * norm), "cpu-f64")


def test_rwkv8_starts_with_decays_that_fall_along_rows_and_heads():
    w = 1 / (1 + np.exp(-initial_raw_decay(2, 3)))
    np.testing.assert_allclose(w, [0.995, 0.885, 0.775, 0.965, 0.855, 0.745])
    np.testing.assert_allclose(1 / (1 + np.exp(-initial_raw_decay(1, 1))), [0.995])


@pytest.mark.parametrize("length", [1, 5, 140])
@pytest.mark.parametrize("position", [None, "rope", "pope"])
def test_attention_gradients(position, length):
    arrays, (dy, d_state) = inputs(position, (2, length, 3, 4, 5), shared=length != 5)
    arrays[2], options = np.array([0.99, 0.37, 1e-4]), {"position": position, "start": [0, 77]}
    found = rho_attention_backward(dy, *arrays, d_state=d_state, **options)
    assert_gradients(lambda *moved: rho_attention(*moved, **options), arrays, [dy, d_state], found)


@pytest.mark.parametrize("length", [1, 5, 140])
def test_rwkv8_gradients(length):
    arrays, d_results = inputs("rwkv8", (2, length, 3, 4, 5), shared=length != 5)
    found = rwkv8_backward(d_results[0], *arrays, d_state=d_results[1], d_norm=d_results[2])
    assert_gradients(rwkv8, arrays, d_results, found)


def test_a_key_that_is_not_finite_spares_earlier_tokens():
    (q, v, *_), _ = inputs(None, (1, 9, 2, 4, 5))
    q[:, 5] = np.nan
    assert_close(rho_attention(q, v)[0][:, :5], rho_attention(q[:, :5], v[:, :5])[0], "cpu-f64")


def test_absent_arguments_have_no_gradients():
    (q, v, raw_decay, _, _), (dy, _, _) = inputs("rwkv8", (2, 7, 3, 4, 5))
    *found, d_decay, d_state = rho_attention_backward(dy, q, v, position="alibi")
    assert_gradients(lambda *moved: rho_attention(*moved, position="alibi")[0], [q, v], dy, found)
    *found, d_rho, d_norm = rwkv8_backward(dy, q, v, raw_decay)
    assert_gradients(lambda *moved: rwkv8(*moved)[0], [q, v, raw_decay], dy, found)
    assert d_decay is d_state is d_rho is d_norm is None


def forward(name, kind, arrays, start=None, check=run, resets=None):
    if kind == "rwkv8":
        return check(name, rwkv8, *arrays, resets=resets)
    return check(name, rho_attention, *arrays, position=kind, start=start, resets=resets)


def backward(name, kind, arrays, d_results, start=None, check=run, resets=None):
    dy, carried = d_results[0], dict(zip(("d_state", "d_norm"), d_results[1:], strict=False))
    if kind == "rwkv8":
        return check(name, rwkv8_backward, dy, *arrays, **carried, resets=resets)
    return check(name, rho_attention_backward, dy, *arrays, **carried, position=kind, start=start, resets=resets)


def assert_both_ways_match(name, kind, arrays, d_results):
    start = np.resize(np.int32([3_000_001, 2**31 - 2, -5]), len(arrays[0]))
    forward(name, kind, arrays, start, assert_matches_reference)
    backward(name, kind, arrays, d_results, start, assert_matches_reference)


@pytest.mark.parametrize(("name", "kind"), ON_KERNELS)
def test_kernels_match_numpy(name, kind):
    for sequences, length, shared in [(1, 70, True), (2, 1, False)] + [(2, 600, True), (3, 64, False)] * (name in GPU):
        assert_both_ways_match(
            name, kind, *inputs(kind, (sequences, length, *SIZES[name, kind]), shared, dtype_of(name))
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*GPU, *THOROUGH])
def test_kernels_take_odd_sizes_and_strides_and_no_state(name, kind):
    for sizes in (2, 131, 5, 70, 67), (3, 1, 5, 70, 67), (1, 6, 1, 2, 1):
        arrays, (dy, *_) = inputs(kind, sizes, dtype=dtype_of(name))
        q, v, decay = (None if each is None else np.repeat(each[..., None], 2, -1)[..., 1] for each in arrays[:3])
        shifted = np.concatenate([dy.reshape(-1)[:1], dy.reshape(-1)])[1:].reshape(dy.shape)
        assert_both_ways_match(name, kind, [q, v, decay], [shifted])


@pytest.mark.parametrize("name", ["emulator-f32", *GPU])
def test_rwkv8_kernels_take_empty_rows_and_any_decay(name):
    """A row of rho that nothing has written is read with a weight of up to 1 / eps."""
    (q, v, raw_decay, _, _), _ = inputs("rwkv8", (1, 70, *SIZES[name, "rwkv8"]), dtype=dtype_of(name))
    q[q < 1.5], raw_decay[0, :2] = 0, (-200, 200)
    q[:, :3, :, 1:] = 0
    assert_matches_reference(name, rwkv8, q, v, raw_decay)


@pytest.mark.parametrize(("name", "kind"), SIZES)
def test_decoding_continues_a_prefill(name, kind):
    (q, v, decay, *state), _ = inputs(kind, (1, 12, *SIZES[name, kind]), dtype=dtype_of(name))
    expected, y = forward(name, kind, [q, v, decay, *state]), []
    for first, end in (0, 9), (9, 10), (10, 11), (11, 12):
        piece, *state = forward(name, kind, [q[:, first:end], v[:, first:end], decay, *state], np.int32([first]))
        y.append(piece)
    assert_all_close([np.concatenate(y, axis=1), *state], expected, name)


@pytest.mark.parametrize(("name", "kind"), [case for case in ON_KERNELS if case[0] in GPU])
def test_a_row_does_not_depend_on_its_batch(name, kind):
    (q, v, decay, *state), d_results = inputs(kind, (8, 200, *SIZES[name, kind]), dtype=dtype_of(name))
    found = []
    for rows in slice(None), slice(-1, None):
        arrays = [q[rows], v[rows], decay, *(each[rows] for each in state)]
        found.append(forward(name, kind, arrays) + backward(name, kind, arrays, [d[rows] for d in d_results])[:2])
    for together, alone in zip(*found, strict=True):
        assert_same_bits(together[-1:], alone)


@pytest.mark.parametrize(("name", "kind"), [case for case in SIZES if not case[0].startswith("emulator")])
def test_a_reset_forgets_all_before_it(name, kind):
    (q, v, decay, *state), (dy, *_) = inputs(kind, (1, 12, *SIZES[name, kind]), dtype=dtype_of(name))
    resets, after = np.arange(12)[None] == 5, [q[:, 5:], v[:, 5:], decay]
    y, *final = forward(name, kind, [q, v, decay, *state], resets=resets)
    assert_all_close([y[:, 5:], *final], forward(name, kind, after, np.int32([5])), name)
    dy[:, :5] = 0
    dq, dv, _, *d_state = backward(name, kind, [q, v, decay, *state], [dy], resets=resets)
    assert_all_close([dq[:, 5:], dv[:, 5:]], backward(name, kind, after, [dy[:, 5:]])[:2], name)
    assert not any(each.any() for each in (dq[:, :5], dv[:, :5], *d_state))


def as_a_model_would(ops, kind, arrays, d_results, positions):
    """The results of both passes through the ops, with the states updated in place."""
    (q, v, decay, *states), (dy, *d_finals) = arrays, d_results
    sizes, slopes = (*q.shape[2:], v.shape[3]), 2 ** (-np.arange(q.shape[2]) / q.shape[2])
    q, v, dy = (tensor(ops, each.reshape(positions.size, -1)) for each in (q, v, dy))
    states, d_finals = ([tensor(ops, x.reshape(len(x), -1).copy()) for x in each] for each in (states, d_finals))
    d_states = [Carry(ops.zeros(each.shape, ops.wide), each) for each in d_finals]
    batch, learned = Batch(tensor(ops, positions), "train", backward=True), []
    if kind == "alibi":
        memory = RhoAttention(*sizes, tuple(np.exp(-slopes)))
    else:
        decay = Parameter(tensor(ops, decay.reshape(-1)), ops.zeros((decay.size,), ops.wide))
        memory, learned = Rwkv8(*sizes, decay) if kind == "rwkv8" else RhoAttention(*sizes, decay, kind), [decay.grad]
    op = "rwkv8" if kind == "rwkv8" else "rho_attention"

    def passes():
        y, saved = getattr(ops, op)(memory, q, v, batch, *(Carry(each, each) for each in states))
        return y, *getattr(ops, f"{op}_backward")(dy, memory, saved, batch, *d_states)

    program = ops.compile(passes)
    ops.reserve("")
    return [ops.read(each) for each in (*program(), *states, *(each.initial for each in d_states), *learned)]


def document_by_document(kind, arrays, d_results, positions):
    """The same from the operators, in f64."""
    (q, v, decay, *states), (dy, *d_finals) = (
        [None if x is None else x.astype(np.float64) for x in each] for each in (arrays, d_results)
    )
    y, dq, dv, d_decay = np.zeros_like(dy), np.zeros_like(q), np.zeros_like(v), 0
    finals, d_initials = [each.copy() for each in states], [each.copy() for each in d_finals]
    for row, places in enumerate(positions):
        edges = sorted({0, *np.flatnonzero(places == 0), (places >= 0).sum()})
        for first, end in itertools.pairwise(edges):
            part, one, start = np.s_[row : row + 1, first:end], slice(row, row + 1), places[first : first + 1]
            own = [
                q[part],
                v[part],
                decay,
                *(each[one] if start else 0 * d[one] for each, d in zip(states, d_finals, strict=True)),
            ]
            d_own = [dy[part], *(each[one] * (end == edges[-1]) for each in d_finals)]
            y[part], *left = forward("cpu-f64", kind, own, start)
            dq[part], dv[part], d_part, *d_left = backward("cpu-f64", kind, own, d_own, start)
            d_decay += 0 if decay is None else d_part.reshape(-1)
            for final, d_initial, state, d_state in zip(finals, d_initials, left, d_left, strict=True):
                final[one] = state
                if first == 0:
                    d_initial[one] = d_state * bool(start)
    rows = [each.reshape(positions.size, -1) for each in (y, dq, dv)]
    return rows + [each.reshape(len(each), -1) for each in finals + d_initials] + [d_decay] * (decay is not None)


@pytest.mark.parametrize(("name", "kind"), SIZES)
def test_documents_never_meet_and_padding_changes_nothing(name, kind):
    def row(*documents, first=0, length=130):
        places = np.concatenate([first + np.arange(documents[0]), *map(np.arange, documents[1:])])
        return np.pad(places, (0, length - len(places)), constant_values=-1)

    long = [row(30, 1, 33, 63, 3, first=7), row(50, 9)]
    long += [row(0), row(130, first=5), row(64, first=1), row(63, 2, 60)] * (not name.startswith("emulator"))
    for positions in np.int32(long), np.int32([[0], [9], [-1]]):
        arrays, d_results = inputs(kind, (*positions.shape, *SIZES[name, kind]), dtype=dtype_of(name))
        for each in arrays[:2]:
            each[positions < 0] = np.nan
        for each in arrays[3:]:
            each[positions[:, 0] == 0] = np.nan
        found = as_a_model_would(backend(name, isolate=True), kind, arrays, d_results, positions)
        assert_all_close(found, document_by_document(kind, arrays, d_results, positions), name)


def test_bad_arguments_are_refused():
    (q, v, raw_decay, state, norm), (dy, _, _) = inputs("rwkv8", (2, 3, 4, 5, 6))
    for call, message in [
        (lambda: rho_attention(q, dy[:, :, :2]), "'v' must have the shape (B, T, H or 1, E)"),
        (lambda: rho_attention(q, v.astype(np.float32)), "'v' must be float64"),
        (lambda: rho_attention(q[:, :0], v[:, :0]), "'q' must not be empty"),
        (lambda: rho_attention(q, v, position="rope"), "'q' must have an even width"),
        (lambda: rho_attention(q, v, position="rotary"), "'position' must be one of alibi, rope, pope"),
        (lambda: rho_attention(q, v, None, state, position="pope"), "'state' must have the shape (B, H, R, E)"),
        (lambda: rho_attention(q, v, DECAYS, position="alibi"), "'decay' cannot be given"),
        (lambda: rho_attention(q, v, slopes=[1] * 4), "'slopes' needs position='alibi'"),
        (lambda: rho_attention(q, v, position="alibi", slopes=[1]), "'slopes' must have a value for each of the 4"),
        (lambda: rho_attention(q, v, position="alibi", slopes=[-1] * 4), "'slopes' must be at least 0"),
        (lambda: rho_attention(q, v, position="pope", theta=0.5), "'theta' must be at least 1"),
        (lambda: rho_attention(q, v, position="pope", start=3), "'start' must have the shape (B)"),
        (lambda: rho_attention_backward(v, q, v), "'d_out' must have the shape"),
        (lambda: rwkv8(q, v, raw_decay[0]), "'raw_decay' must have the shape (H, L)"),
        (lambda: rwkv8_backward(dy, q, v, raw_decay, d_norm=norm[0]), "'d_norm' must have the shape"),
    ]:
        with pytest.raises(MambaError, match=re.escape(message)):
            call()
