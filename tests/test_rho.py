"""Rho attention and the rwkv8 memory: against token loops, the quadratic form, finite differences and each other."""

import numpy as np
import pytest

from backends import assert_close
from mamba_rt.operators import rho_attention, rho_attention_backward, rwkv8, rwkv8_backward
from mamba_rt.ops.rho import initial_raw_decay
from operands import assert_gradients

POSITIONS = [None, "alibi", "rope", "pope"]
DECAYS = np.array([0.97, 0.37, 1.0, 0.0])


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
        assert_close(actual, wanted, name, f"result {index}")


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


def test_absent_arguments_have_no_gradients():
    (q, v, raw_decay, _, _), (dy, _, _) = inputs("rwkv8", (2, 7, 3, 4, 5))
    *found, d_decay, d_state = rho_attention_backward(dy, q, v, position="alibi")
    assert_gradients(lambda *moved: rho_attention(*moved, position="alibi")[0], [q, v], dy, found)
    *found, d_rho, d_norm = rwkv8_backward(dy, q, v, raw_decay)
    assert_gradients(lambda *moved: rwkv8(*moved)[0], [q, v, raw_decay], dy, found)
    assert d_decay is d_state is d_rho is d_norm is None
