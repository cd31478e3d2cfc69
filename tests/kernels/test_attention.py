"""What the model tests do not reach: long and damaged caches, their limits, and rotary angles far into a document."""

import functools

import numpy as np
import pytest

from backends import ALL, GPU, KERNELS, assert_close, assert_same_bits, backend, tensor
from families.attention import rotate
from mamba_rt.backends.interface.attention import AttentionShape, Rotary
from mamba_rt.backends.interface.runtime import PAGE, Batch, Carry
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
    batch = Batch(tensor(ops, where, np.int32), "train")
    y = ops.compile(lambda: ops.attention(SHAPE, qkv, batch, Carry(cache, cache))[0])()
    return ops.read(y)[where.ravel() >= 0].astype(np.float64), ops.read(cache)


def learn(name, shape, where, capacity):
    """y, the final cache, and the gradients of qkv and of the initial cache."""
    ops, (qkv, cache), counted = backend(name, isolate=True), inputs(where, capacity, shape), where.reshape(-1, 1) >= 0
    qkv, dy = (tensor(ops, each, ops.dtype) for each in (qkv, values(where.size, shape.channels, seed=2) * counted))
    state, d_state = (Carry(*(tensor(ops, values(*cache.shape, seed=s), ops.wide) for s in (n, n + 1))) for n in (3, 5))
    batch = Batch(tensor(ops, where, np.int32), "train", backward=True)

    def both_ways():
        y, saved = ops.attention(shape, qkv, batch, state)
        return y, ops.attention_backward(dy, shape, saved, batch, d_state)

    y, d_qkv = map(ops.read, ops.compile(both_ways)())
    return y * counted, ops.read(state.final), d_qkv, ops.read(d_state.initial)


@each_backend
def test_entries_from_the_position_on_are_never_read(name, length=5):
    starts = [0, 1, 70]
    where = np.add.outer(starts, np.arange(length))
    qkv, cache = inputs(where, capacity=80)
    unused = np.arange(cache.shape[1]) // SHAPE.kv_width >= where[:, :1]
    y, final = attend(name, qkv, where, np.where(unused, np.nan, cache))
    assert_same_bits(y, attend(name, qkv, where, cache)[0])
    assert (np.isnan(final) == (np.arange(cache.shape[1]) // SHAPE.kv_width > where[:, -1:])).all()


@each_backend
def test_padding_and_positions_beyond_the_capacity_write_nothing(name, length=5):
    where = np.array([np.arange(length) + 7, np.full(length, -1), np.arange(length) + 10, np.arange(length) + 10**6])
    qkv, cache = inputs(where, capacity=10)
    y, final = attend(name, qkv, where, cache)
    written = qkv[: min(length, 3), SHAPE.channels :].ravel()
    assert_close(y, attend("cpu-f64", qkv, where, cache)[0], name)
    cache[0, 7 * SHAPE.kv_width :][: written.size] = written
    assert_same_bits(final, cache.astype(final.dtype))


def in_pieces(name, shape, qkv, lengths):
    """y from passes of these lengths, beside a row of padding. The pages are shuffled, and start as NaN."""
    ops, count = backend(name, isolate=True), len(qkv) // PAGE + 9
    pages = tensor(ops, np.full((count * PAGE, shape.kv_width), np.nan), ops.dtype)
    table = tensor(ops, np.tile(np.random.default_rng(0).permutation(count), (2, 1)), np.int32)
    pieces = []
    for where in np.split(np.arange(len(qkv)), np.cumsum(lengths)[:-1]):
        both = tensor(ops, np.stack([np.full_like(where, -1), where]), np.int32)
        batch = Batch(both, "decode" if len(where) == 1 else "prefill", page_table=table)
        own = tensor(ops, np.tile(qkv[where], (2, 1)), ops.dtype)
        padding, y = np.split(
            ops.read(ops.compile(functools.partial(ops.paged_attention, shape, own, batch, pages))()), 2
        )
        assert not padding.any()
        pieces.append(y)
    return np.concatenate(pieces)


def check_pieces(name, shape, lengths):
    qkv = values(sum(lengths), shape.channels + shape.kv_width)

    def trained(name):
        ops = backend(name)
        batch, own = Batch(tensor(ops, np.arange(len(qkv))[None], np.int32), "train"), tensor(ops, qkv, ops.dtype)
        return ops.read(ops.compile(lambda: ops.attention(shape, own, batch, Carry())[0])())

    y = in_pieces(name, shape, qkv, lengths)
    assert_close(y, trained("cpu-f64"), name)
    if name in KERNELS:
        assert_same_bits(y, trained(name))


@each_backend
def test_training_prefill_and_decoding_give_the_same_bits_across_spans(name):
    check_pieces(name, AttentionShape(2, 1, 16, 0.5), [1, 1, 61, 1, 1, 446, 1, 1, 520, 1])


@pytest.mark.parametrize("name", GPU)
@pytest.mark.parametrize("sizes", [(12, 12, 64), (32, 2, 128), (6, 3, 80), (70, 1, 32), (3, 1, 67), (2, 2, 192)])
def test_long_sequences_of_real_heads_have_the_same_bits(name, sizes):
    long = 8500 if sizes == (2, 2, 192) else 700
    check_pieces(name, AttentionShape(*sizes, sizes[2] ** -0.5), [3, 1, 507, 1, 1, long, 1, 1, 40])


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
    ops, rotary = backend(name), Rotary(heads=6, head_dim=16, frequencies=tuple(12345.0 ** -(np.arange(4) / 4)))
    where, x = np.array([[0, 1, 99_999, 2**24 + 1, 2**31 - 1]]), values(5, 6 * 16)
    turned, batch = tensor(ops, x, ops.dtype), Batch(tensor(ops, where, np.int32), "train")
    ops.compile(lambda: ops.rotate(turned, rotary, batch))()
    expected = [rotate(row.reshape(6, 16), t, rotary.frequencies).ravel() for row, t in zip(x, where[0], strict=True)]
    assert_close(ops.read(turned), expected, name)


def test_a_head_too_wide_for_the_gpu_is_refused():
    with pytest.raises(MambaError, match="heads up to 192 wide in float32, not 200"):
        learn("emulator-f32", AttentionShape(1, 1, 200, 1.0), positions([2], length=2), capacity=1)
