"""What the model tests do not reach: long and damaged caches, their limits, and rotary angles far into a document."""

import numpy as np
import pytest

from backends import ALL, GPU, assert_close, assert_same_bits, backend, tensor
from families.attention import rotate
from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.utils.errors import MambaError
from specimens import positions

SHAPE = AttentionShape(heads=4, key_heads=2, head_dim=16, scale=0.5)  # the sizes of the case `attention`
each_backend = pytest.mark.parametrize("name", ALL)


def values(*shape, seed=0):
    """Exact in every type."""
    return np.random.default_rng(seed).integers(-48, 49, shape) / 32


def inputs(where, capacity, shape=SHAPE):
    return values(where.size, shape.channels + shape.kv_width), values(len(where), capacity * shape.kv_width, seed=1)


def attend(name, qkv, where, cache):
    """y and the cache after a pass in place, without padding's rows of y."""
    ops = backend(name, isolate=True)
    qkv, cache = tensor(ops, qkv, ops.dtype), tensor(ops, cache, ops.wide)
    batch = Batch(tensor(ops, where, np.int32))
    y = ops.compile(lambda: ops.attention(SHAPE, qkv, batch, Carry(cache, cache))[0])()
    return ops.read(y)[where.ravel() >= 0].astype(np.float64), ops.read(cache)


def learn(name, shape, where, capacity):
    """y, the final cache, and the gradients of qkv and of the initial cache."""
    ops, (qkv, cache), counted = backend(name, isolate=True), inputs(where, capacity, shape), where.reshape(-1, 1) >= 0
    qkv, dy = (tensor(ops, each, ops.dtype) for each in (qkv, values(where.size, shape.channels, seed=2) * counted))
    state, d_state = (Carry(*(tensor(ops, values(*cache.shape, seed=s), ops.wide) for s in (n, n + 1))) for n in (3, 5))
    batch = Batch(tensor(ops, where, np.int32), backward=True)

    def both_ways():
        y, saved = ops.attention(shape, qkv, batch, state)
        return y, ops.attention_backward(dy, shape, saved, batch, d_state)

    y, d_qkv = map(ops.read, ops.compile(both_ways)())
    return y * counted, ops.read(state.final), d_qkv, ops.read(d_state.initial)


@each_backend
@pytest.mark.parametrize("length", [1, 5])
def test_entries_from_the_position_on_are_never_read(name, length):
    starts = [0, 1, 70]
    where = np.add.outer(starts, np.arange(length))
    qkv, cache = inputs(where, capacity=80)
    unused = np.arange(cache.shape[1]) // SHAPE.kv_width >= where[:, :1]
    y, final = attend(name, qkv, where, np.where(unused, np.nan, cache))
    assert_same_bits(y, attend(name, qkv, where, cache)[0])
    assert (np.isnan(final) == (np.arange(cache.shape[1]) // SHAPE.kv_width > where[:, -1:])).all()


@each_backend
@pytest.mark.parametrize("length", [1, 5])
def test_padding_and_positions_beyond_the_capacity_write_nothing(name, length):
    where = np.array([np.arange(length) + 7, np.full(length, -1), np.arange(length) + 10, np.arange(length) + 10**6])
    qkv, cache = inputs(where, capacity=10)
    y, final = attend(name, qkv, where, cache)
    written = qkv[: min(length, 3), SHAPE.channels :].ravel()
    assert_close(y, attend("cpu-f64", qkv, where, cache)[0], name)
    cache[0, 7 * SHAPE.kv_width :][: written.size] = written
    assert_same_bits(final, cache.astype(final.dtype))


@each_backend
@pytest.mark.parametrize("position", [64, 700, 8300])  # one span, several, and spans of more than 64 tokens
def test_a_step_does_not_depend_on_the_capacity_or_the_batch(name, position):
    where = np.array([[position], [3]])
    qkv, cache = inputs(where, capacity=position + 200)
    y, _ = attend(name, qkv, where, cache)
    assert_close(y[0], attend("cpu-f64", qkv, where, cache)[0][0], name)
    assert_same_bits(attend(name, qkv[:1], where[:1], cache[:1, : (position + 1) * SHAPE.kv_width])[0][0], y[0])


def check_gradients(name, shape, scale=1):
    where = positions([140 * scale], [3, 70 * scale, 60 * scale], [0], length=140 * scale)
    where[0] += 100 * scale
    where[1, :3] += 64
    results = (learn(each, shape, where, capacity=230 * scale) for each in (name, "cpu-f64"))
    for what, actual, expected in zip(("y", "final", "d_qkv", "d_initial"), *results, strict=True):
        assert_close(actual, expected, name, what)


@each_backend
def test_gradients_reach_back_over_several_tiles_of_the_cache(name):
    check_gradients(name, SHAPE)


@pytest.mark.parametrize("name", GPU)
@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_long_rows_of_wide_heads(name, head_dim):
    check_gradients(name, AttentionShape(2, 1, head_dim, head_dim**-0.5), scale=16)


@each_backend
def test_rotary_angles_are_accurate_at_large_positions(name):
    ops, rotary = backend(name), Rotary(heads=6, head_dim=16, pairs=4, base=12345.0)
    where, x = np.array([[0, 1, 99_999, 2**24 + 1, 2**31 - 1]]), values(5, 6 * 16)
    turned, batch = tensor(ops, x, ops.dtype), Batch(tensor(ops, where, np.int32))
    ops.compile(lambda: ops.rotate(turned, rotary, batch))()
    expected = [rotate(row.reshape(6, 16), t, 4, rotary.base).ravel() for row, t in zip(x, where[0], strict=True)]
    assert_close(ops.read(turned), expected, name)


def test_a_head_too_wide_for_the_gpu_is_refused():
    with pytest.raises(MambaError, match="heads up to 192 wide in float32, not 200"):
        learn("emulator-f32", AttentionShape(1, 1, 200, 1.0), positions([2], length=2), capacity=1)
