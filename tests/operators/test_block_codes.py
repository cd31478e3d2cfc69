"""States stored as int8, ternary or binary codes with a scale for each block."""

import math

import numpy as np
import pytest

from backends import GPU, assert_same_bits
from mamba_rt import MambaError
from mamba_rt.operators import dequantize_blocks, quantize_blocks
from operands import dtype_of, run

BITS = {"int8": 8, "ternary": 2, "binary": 1}


def awkward(count):
    """Blocks of zeros, of equal sizes, of ties, of tiny and of huge values, and then of all sizes."""
    random = np.random.default_rng(0)
    x = random.standard_normal(max(count, 192)) * np.exp(random.uniform(-4, 4, max(count, 192)))
    x[:32], x[32:64], x[64:96] = [0.0, -0.0] * 16, [0.1, -0.1] * 16, [127, 0.49999997, *np.arange(-14.5, 15)]
    x[96:128] *= 1e-40
    x[128:160] = random.uniform(-3e38, 3e38, 32)
    return x[:count].astype(np.float32)


@pytest.mark.parametrize("format", BITS)
def test_against_a_loop(format):
    x, bits = awkward(7 * 29).reshape(7, 29), BITS[format]
    codes, scales = quantize_blocks(x, format=format)
    restored, packed = dequantize_blocks(codes, scales, shape=x.shape, format=format), 0
    for i, value in enumerate(x.flat):
        sizes = np.abs(x.ravel()[i // 32 * 32 :][:32])
        mean = np.float32(math.fsum(sizes) / len(sizes))
        scale = max(sizes.max() / 127 if format == "int8" else mean, np.float32(1e-8))
        if format == "int8":
            stored = code = int(np.sign(value)) * math.floor(float(abs(value) / scale) + 0.5)
        elif format == "ternary":
            stored = (code := int(np.sign(value)) if abs(value) >= scale else 0) + 1
        else:
            code, stored = (1, 1) if value >= 0 else (-1, 0)
        packed |= stored % 256 << i * bits
        assert scales[i // 32] == scale and restored.flat[i] == code * scale
    assert codes.tobytes() == packed.to_bytes(math.ceil(x.size * bits / 8), "little")
    assert restored.shape == x.shape and scales.shape == (7,)


def test_int8_errs_by_half_a_step_at_most():
    x = awkward(4096)
    codes, scales = quantize_blocks(x)
    assert (np.abs(dequantize_blocks(codes, scales, shape=x.shape) - x) <= scales.repeat(32) * 0.50001).all()


def test_a_short_block_of_equal_sizes_survives():
    for count in range(1, 32):
        x = np.full(count, -0.1, np.float32)
        assert_same_bits(dequantize_blocks(*quantize_blocks(x, format="ternary"), shape=count, format="ternary"), x)


def check(name, x, format):
    found, expected = run(name, quantize_blocks, x, format=format), quantize_blocks(x, format=format)
    assert [(each.dtype, each.tobytes()) for each in found] == [(each.dtype, each.tobytes()) for each in expected]
    options = {"shape": x.shape, "format": format}
    restored = run(name, dequantize_blocks, *found, **options)
    np.testing.assert_array_equal(restored, dequantize_blocks(*expected, **options), strict=True)
    return restored


@pytest.mark.parametrize("name", ["emulator-f32", "cuda-f32"])
@pytest.mark.parametrize("format", BITS)
def test_kernels_give_the_same_bits(name, format):
    for count in 1, 37, 64, 2048, 5003:
        check(name, awkward(count), format)
    x = awkward(300)
    x[[170, 200, 299]] = np.nan, -np.inf, np.inf
    assert (np.isnan(check(name, x, format)) == np.isin(np.arange(300) // 32, [5, 6, 9])).all()


@pytest.mark.parametrize("name", [pytest.param("emulator-bf16", marks=pytest.mark.thorough), *GPU])
@pytest.mark.parametrize("format", BITS)
def test_any_type_and_layout(name, format):
    x = np.random.default_rng(1).standard_normal((301, 333)).astype(dtype_of(name))
    for view in x, x.ravel()[1:], x.T:
        check(name, view, format)


def test_refusals():
    codes, scales = quantize_blocks(np.ones(40), format="binary")
    for message, attempt in {
        "'format' must be one of": lambda: quantize_blocks(scales, format="int4"),
        "'x' must be float64": lambda: quantize_blocks(codes),
        "'codes' must be int8": lambda: dequantize_blocks(codes, scales, shape=(40,)),
        "'codes' .* bytes = 10": lambda: dequantize_blocks(codes, scales, shape=(40,), format="ternary"),
        "'scales' .* blocks = 2": lambda: dequantize_blocks(codes, scales[:1], shape=(40,), format="binary"),
        "'shape' must be from 1": lambda: dequantize_blocks(codes, scales, shape=(-1, 8), format="binary"),
        "at most 32 axes": lambda: dequantize_blocks(codes, scales, shape=(1,) * 70 + (40,), format="binary"),
    }.items():
        with pytest.raises(MambaError, match=message):
            attempt()
