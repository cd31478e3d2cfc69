"""Storing a state between calls in 8 bits, 2 bits or 1 bit for each value."""

import math
from typing import Any, Literal

from mamba_rt.backends.interface.eager import Array
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.block_codes import code_type, stored_sizes
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.operators.call import F32, MAX_AXES, Call
from mamba_rt.operators.replay import replayed
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

Format = Literal["int8", "ternary", "binary"]
BITS = {"int8": 8, "ternary": 2, "binary": 1}


@replayed
def quantize_blocks(x: Array, *, format: Format = "int8", stream: Any = None) -> tuple[Array, Array]:
    """The packed codes of the flattened `x`, and a scale for each block of 32 values."""
    call, bits = Call(stream), BITS[schema.convert(Format, format, "format")]
    x = call.take("x", x, "...")
    codes, scales = stored_sizes(math.prod(x.shape), bits)
    return call.run(_quantize, x.dtype, (x, bits), [((codes,), code_type(bits)), ((scales,), F32)])


@replayed
def dequantize_blocks(
    codes: Array, scales: Array, *, shape: tuple[int, ...], format: Format = "int8", stream: Any = None
) -> Array:
    """What `quantize_blocks` stored, as float32 of that shape."""
    call, bits = Call(stream), BITS[schema.convert(Format, format, "format")]
    shape = schema.convert(tuple[schema.Count, ...], shape, "shape")
    if len(shape) > MAX_AXES:
        raise MambaError(f"'shape' must have at most {MAX_AXES} axes, not {len(shape)}")
    count = schema.convert(schema.Count, math.prod(shape), "the product of shape")
    call.sizes["bytes"], call.sizes["blocks"] = stored_sizes(count, bits)
    codes, scales = call.take("codes", codes, "bytes", code_type(bits)), call.take("scales", scales, "blocks", F32)
    return call.run(_dequantize, F32, (codes, scales, count, bits), [(shape, F32)])[0]


def _quantize(ops: ExtraOps, x: Array, bits: int) -> tuple[Tensor, Tensor]:
    return ops.quantize_blocks(ops.vector(x), bits)


def _dequantize(ops: ExtraOps, codes: Array, scales: Array, count: int, bits: int) -> list[Tensor]:
    return [ops.dequantize_blocks(ops.vector(codes), ops.vector(scales), count, bits)]
