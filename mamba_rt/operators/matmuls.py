"""Matrix products of every type: single, batched and grouped. docs/operators/products.md describes them."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.matmul import (
    I8,
    PER_BYTE,
    U8,
    UNPACKED,
    Activation,
    Matmul,
    MatmulOptions,
    Packing,
    Storage,
)
from mamba_rt.operators.call import F32, FLOATS, Call, Result, like
from mamba_rt.operators.matmul_checks import GivenOptions, check, check_apart, is_group, members, multiply
from mamba_rt.operators.replay import replayed
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError


@replayed
def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    out: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: Activation | None = None,
    dtype: Any = None,
    packing: Packing | None = None,
    tf32: bool = False,
    stream: Any = None,
) -> Any:
    """activation(alpha a b + beta c + bias), for a (..., M, K) and b (..., K, N). Lists of arrays make a group."""
    call = Call(stream)
    checked = check(call, Matmul(a, b, c, bias, out), GivenOptions(alpha, beta, activation, dtype, packing, tf32))
    check_apart(call, checked.group)
    forms = [(each.result_shape(checked.options), checked.options.dtype) for each in checked.group if out is None]
    results = call.run(multiply, accum_dtype(checked.group[0].a.dtype), checked.arguments, forms, gpu_f64=True)
    return out if out is not None else list(results) if is_group(a) else results[0]


@replayed
def matmul_backward(
    d_out: Any,
    a: Any,
    b: Any,
    *,
    c: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: Activation | None = None,
    tf32: bool = False,
    stream: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """The gradients of a, b, c and bias, for floats of 16 bits or more. A group's are lists."""
    call = Call(stream)
    checked = check(call, Matmul(a, b, c, bias), GivenOptions(alpha, beta, activation, None, None, tf32), FLOATS)
    dtype, d_outs = checked.group[0].a.dtype, []
    results: list[Result] = []
    for index, (given, product) in enumerate(zip(members("d_out", d_out, a), checked.group, strict=True)):
        name, shape = f"d_out[{index}]" if is_group(a) else "d_out", product.result_shape(checked.options)
        types = [checked.options.dtype] if c is not None else [dtype, accum_dtype(dtype)]
        d_outs.append(call.take(name, given, " ".join(map(str, shape)), types, empty=True))
        results += like(*product[:3])
        results.append(None if bias is None else (product.bias.shape, accum_dtype(dtype)))
    found = call.run(_backward, accum_dtype(dtype), (tuple(d_outs), *checked.arguments), results, gpu_f64=True)
    d_a, d_b, d_c, d_bias = (list(found[i::4]) if is_group(a) and results[i] else found[i] for i in range(4))
    return d_a, d_b, d_c, d_bias


@replayed
def pack_values(values: Any, packing: Storage, *, stream: Any = None) -> Any:
    """Bytes that each hold 2, 4 or 8 neighbours along the last axis of int8, uint8 or bool values."""
    call, packing = Call(stream), schema.convert(Storage, packing, "packing")
    values = call.take("values", values, "... N", (I8, U8, np.dtype(bool)))
    width, rest = divmod(values.shape[-1], PER_BYTE[packing])
    if rest:
        raise MambaError(f"the last axis of 'values' must be a multiple of {PER_BYTE[packing]}, not {values.shape[-1]}")
    return call.run(_pack, F32, (values, packing), [((*values.shape[:-1], width), U8)])[0]


@replayed
def unpack_values(packed: Any, packing: Storage, *, stream: Any = None) -> Any:
    """The reverse of `pack_values`: int8 for int4 and ternary, and else uint8."""
    call, packing = Call(stream), schema.convert(Storage, packing, "packing")
    packed = call.take("packed", packed, "... N", U8)
    shape = *packed.shape[:-1], packed.shape[-1] * PER_BYTE[packing]
    return call.run(_unpack, F32, (packed, packing), [(shape, UNPACKED[packing])])[0]


def _backward(
    ops: ExtraOps, d_outs: tuple[Array, ...], group: tuple[tuple[Array, ...], ...], options: MatmulOptions
) -> Any:
    return ops.matmuls_backward(d_outs, [Matmul(*each) for each in group], options)


def _pack(ops: ExtraOps, values: Array, packing: Storage) -> list[Any]:
    return [ops.pack_values(ops.matrix(values), packing)]


def _unpack(ops: ExtraOps, packed: Array, packing: Storage) -> list[Any]:
    return [ops.unpack_values(ops.matrix(packed), packing)]
