"""Dense scores whose rows are divided by their L1 norms, and attention with them."""

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits
from mamba_rt import MambaError
from mamba_rt.operators import l1_attention, l1_attention_backward, l1_scores, l1_scores_backward
from operands import assert_gradients, assert_matches_reference, dtype_of, run

THOROUGH = [pytest.param(name, marks=pytest.mark.thorough) for name in ("emulator-f32", "hopper-f16")]


def draw(length=7, heads=2, latent=5, width=3, shared=False, batch=2, dtype=np.float64):
    """q, v, the slopes, and gradients for the scores and for y."""
    random = np.random.default_rng(0)
    shapes = [(length, heads, latent), (length, 1 if shared else heads, width)]
    shapes += [(heads, length, length), (length, heads, width)]
    q, v, d_scores, dy = (random.standard_normal((batch, *shape)).astype(dtype) for shape in shapes)
    return q, v, (random.uniform(1, 3, heads) / length).astype(np.promote_types(dtype, np.float32)), d_scores, dy


@pytest.mark.parametrize("shared", [False, True])
def test_against_a_loop(shared):
    q, v, slopes, _, _ = draw(shared=shared)
    scores, y = l1_scores(q, slopes), l1_attention(q, v, slopes)
    for b, h, t in np.ndindex(2, 2, 7):
        raw = np.array([q[b, t, h] @ q[b, s, h] / np.sqrt(5) + slopes[h] * (s - t) for s in range(7)])
        row = raw / (np.abs(raw).sum() + 1e-6)
        assert_close(scores[b, h, t], row, "cpu-f64")
        assert_close(y[b, t, h], row @ v[b, :, 0 if shared else h], "cpu-f64")


@pytest.mark.parametrize("shared", [False, True])
def test_gradients(shared):
    q, v, slopes, d_scores, dy = draw(shared=shared)
    assert_gradients(l1_scores, [q, slopes], d_scores, l1_scores_backward(d_scores, q, slopes))
    assert_gradients(l1_attention, [q, v, slopes], dy, l1_attention_backward(dy, q, v, slopes))


def check(name, q, v, slopes, d_scores, dy):
    return (
        *(
            assert_matches_reference(name, l1_scores, q, slopes),
            assert_matches_reference(name, l1_attention, q, v, slopes),
        ),
        *assert_matches_reference(name, l1_attention_backward, dy, q, v, slopes),
        *assert_matches_reference(name, l1_scores_backward, d_scores, q, slopes),
    )


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f16", *GPU])
def test_kernels_and_a_row_alone_has_the_same_bits(name):
    q, v, slopes, d_scores, dy = draw(70, 2, 72, 16, shared=True, dtype=dtype_of(name))
    together, alone = check(name, q, v, slopes, d_scores, dy), check(name, q[1:], v[1:], slopes, d_scores[1:], dy[1:])
    for index in 0, 1, 2, 3, 5:
        assert_same_bits(alone[index], together[index][1:])
    absent = check(name, q[:1, :10], v[:1, :10], None, d_scores[:1, :, :10, :10], dy[:1, :10])
    assert absent[4] is absent[6] is None


@pytest.mark.parametrize("name", ["emulator-f16", "cuda-f16"])
@pytest.mark.parametrize("size", [0, 1e-3, 200])
def test_f16_scores_need_not_fit_in_f16_before_they_are_divided(name, size):
    q, v, _, _, _ = draw(70, 2, 72, 16, shared=True, batch=1, dtype=np.float16)
    assert_matches_reference(name, l1_attention, q * np.float16(size), v)


@pytest.mark.parametrize("name", [*THOROUGH, *GPU])
@pytest.mark.parametrize(
    "sizes", [(2, 1, 3, 1), (64, 2, 64, 64), (131, 3, 37, 67), (200, 2, 128, 256, True), (72, 1, 328, 264)], ids=str
)
def test_kernels_at_other_sizes(name, sizes):
    check(name, *draw(*sizes, dtype=dtype_of(name)))


@pytest.mark.parametrize("name", [*THOROUGH, *GPU])
def test_arrays_may_be_unaligned_views(name):
    q, v, slopes, d_scores, dy = draw(80, 1, 65, 65, dtype=dtype_of(name))
    check(name, q[..., 1:], v[..., 1:], slopes, d_scores.swapaxes(2, 3), dy[..., 1:])


@pytest.mark.parametrize("name", GPU)
def test_a_long_sequence(name):
    """Among millions of scores, some would round to the wrong sign. These are exact."""
    q, v, dy = np.random.default_rng(0).standard_normal((3, 1, 2051, 2, 64)).astype(dtype_of(name))
    q, slopes = np.rint(q), np.float32([1 / 256, 1 / 2])
    assert_matches_reference(name, l1_attention, q, v, slopes)
    assert_matches_reference(name, l1_attention_backward, dy, q, v, slopes)


def test_refusals():
    q, v, slopes, d_scores, dy = draw(heads=3)
    for message, arguments in {
        "'slopes' must have the shape": (l1_scores, q, slopes[:2]),
        "'v' must have the shape": (l1_attention, q, v[:, :, :2]),
        "'v' must be float64": (l1_attention, q, v.astype(np.float32)),
        "'d_out' must have the shape .B, H": (l1_scores_backward, d_scores[..., 1:], q),
        "'d_out' must have the shape": (l1_attention_backward, dy[:, :, :1], q, v[:, :, :1]),
    }.items():
        with pytest.raises(MambaError, match=message):
            run("cpu-f64", *arguments)
