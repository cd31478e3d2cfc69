"""Linear layers whose weights are 2:4 sparse, or in four bits. A weight is laid out once, where its arrays lie."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mamba_rt import backends
from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.checkpoint.quantized import Parts, Scheme, open_foreign
from mamba_rt.operators.call import BF16, F16, F32, FLOATS, I32, Call
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

Packing = Literal["gptq", "gptq_v2", "awq", "awq_gemv", "marlin"]
U16 = np.dtype(np.uint16)


@dataclass(frozen=True, eq=False)
class SparseWeight:
    """What `sparse_weight` makes."""

    shape: tuple[int, int]  # outputs, inputs
    dtype: np.dtype
    _arranged: Any = field(repr=False)


@dataclass(frozen=True, eq=False)
class Int4Weight:
    """What `int4_weight` makes."""

    shape: tuple[int, int]  # outputs, inputs
    _parts: tuple[Any, ...] = field(repr=False)
    _in_order: bool = field(repr=False)


def sparse_prune(weight: Any, *, stream: Any = None) -> tuple[Any, Any]:
    """`values` (N, K/2) and `meta` (N, K/8) for the two largest magnitudes of each four inputs of `weight` (N, K)."""
    call = Call(stream)
    weight = call.take("weight", weight, "N K")
    n, k = weight.shape
    if k % 8:
        raise MambaError(f"'weight' must have a multiple of 8 columns, not {k}")
    values, meta = call.run(_prune, weight.dtype, (weight,), [((n, k // 2), weight.dtype), ((n, k // 8), U16)])
    return values, meta


def sparse_weight(values: Any, meta: Any, *, stream: Any = None) -> SparseWeight:
    """A copy of a 2:4 sparse matrix, laid out for `sparse_linear`."""
    call = Call(stream)
    values, meta = call.take("values", values, "N K/2"), call.take("meta", meta, "N K/8", U16)
    shape = meta.shape[0], 8 * meta.shape[1]
    if 2 * values.shape[1] != shape[1]:
        raise MambaError(f"'values' must have four columns for each of 'meta': {shape[1] // 2}, not {values.shape[1]}")
    if not call.gpu:
        places = np.ascontiguousarray(meta).view(np.uint8)
        if (clash := (places ^ places >> 2) & 3 == 0).any():
            row, group = np.unravel_index(clash.argmax(), clash.shape)
            raise MambaError(f"'meta' gives two values the same place, in group {group} of row {row}")
    form = backends.eager_backend(call.gpu, values.dtype).sparse_form(shape)
    return SparseWeight(shape, values.dtype, *call.run(_arrange, values.dtype, (values, meta), [form]))


def sparse_expand(weight: SparseWeight, *, stream: Any = None) -> Any:
    """The plain matrix (N, K), with its zeros."""
    call = Call(stream)
    arranged = _take_sparse(call, weight)
    return call.run(_expand, weight.dtype, (arranged, weight.shape), [("N K", weight.dtype)])[0]


def sparse_linear(x: Any, weight: SparseWeight, bias: Any = None, *, stream: Any = None) -> Any:
    """x (..., K) times the transpose of `weight` (N, K), plus `bias` (N), on the sparse tensor cores."""
    call = Call(stream)
    arranged = _take_sparse(call, weight)
    x, bias = _take_inputs(call, x, bias, (weight.dtype,))
    return call.run(_sparse_linear, x.dtype, (x, arranged, weight.shape[0], bias), [("... N", x.dtype)])[0]


def sparse_linear_backward(
    d_out: Any, x: Any, weight: SparseWeight, bias: Any = None, *, stream: Any = None
) -> tuple[Any, None, Any]:
    """The gradients of x and of the bias. The weight is frozen, and gets None."""
    call = Call(stream)
    arranged = _take_sparse(call, weight)
    x, bias = _take_inputs(call, x, bias, (weight.dtype,))
    arguments = call.take("d_out", d_out, "... N", x.dtype), x, arranged, weight.shape, bias is not None
    results = [("... K", x.dtype), None if bias is None else ("N", accum_dtype(x.dtype))]
    dx, d_bias = call.run(_sparse_linear_backward, x.dtype, arguments, results)
    return dx, None, d_bias


def int4_weight(
    qweight: Any,
    scales: Any,
    qzeros: Any = None,
    g_idx: Any = None,
    *,
    packing: Packing,
    group_size: int = 128,
    stream: Any = None,
) -> Int4Weight:
    """A copy of a checkpoint's matrix, with no loss, laid out for `int4_linear`. GPU arrays pass through the host."""
    schema.convert(Packing, packing, "packing")
    if (group_size := schema.convert(int, group_size, "group_size")) != -1:
        schema.convert(schema.Count, group_size, "group_size")
    call = Call(stream)
    given = {
        "qweight": call.take("qweight", qweight, "A B", I32),
        "scales": call.take("scales", scales, "C D", (F32, F16, BF16)),
        "qzeros": call.take("qzeros", qzeros, "E F", I32, optional=True),
        "g_idx": call.take("g_idx", g_idx, "K", I32, optional=True),
    }
    arrays = {name: _fetched(call, array) for name, array in given.items() if array is not None}
    parts = Parts(arrays, "qweight", lambda name, fault: MambaError(f"{name!r} {fault}"))
    scheme = Scheme({"awq": "gemm", "awq_gemv": "gemv"}.get(packing, packing), group_size=group_size)
    packed = open_foreign(parts, scheme)
    if arrays:
        raise MambaError(f"the packing {packing!r} has no {min(arrays)!r}")
    arranged = backends.eager_backend(call.gpu, F32).int4_arrange(packed.read())
    placed = tuple(backends.to_gpu(part, call.gpu) if call.gpu else part for part in arranged)
    return Int4Weight(packed.shape, placed, packed.layout.in_order)


def int4_linear(x: Any, weight: Int4Weight, bias: Any = None, *, stream: Any = None) -> Any:
    """x (..., K) times the transpose of `weight` (N, K), plus `bias` (N)."""
    if not isinstance(weight, Int4Weight):
        raise MambaError(f"'weight' must come from int4_weight, not be a {type(weight).__name__}")
    call = Call(stream)
    parts = _take_weight(call, weight.shape, *weight._parts)
    x, bias = _take_inputs(call, x, bias, FLOATS)
    return call.run(_int4_linear, x.dtype, (x, parts, weight.shape[0], weight._in_order, bias), [("... N", x.dtype)])[0]


def _take_weight(call: Call, shape: tuple[int, int], *parts: Any) -> tuple[Array, ...]:
    call.sizes.update(N=shape[0], K=shape[1])
    return tuple(call.take("weight", part, " ".join(map(str, part.shape)), part.dtype) for part in parts)


def _take_sparse(call: Call, weight: SparseWeight) -> Array:
    if not isinstance(weight, SparseWeight):
        raise MambaError(f"'weight' must come from sparse_weight, not be a {type(weight).__name__}")
    return _take_weight(call, weight.shape, weight._arranged)[0]


def _take_inputs(call: Call, x: Any, bias: Any, types: tuple[np.dtype, ...]) -> tuple[Array, Array]:
    x = call.take("x", x, "... K", types)
    return x, call.take("bias", bias, "N", [accum_dtype(x.dtype), x.dtype], optional=True)


def _fetched(call: Call, array: Array) -> np.ndarray:
    return np.asarray(call.run(_copy, F32, (array,), [(array.shape, array.dtype)])[0]) if call.gpu else array


def _copy(ops: ExtraOps, array: Array) -> tuple[Tensor]:
    return (ops.matrix(array),)


def _prune(ops: ExtraOps, weight: Array) -> tuple[Tensor, Tensor]:
    return ops.sparse_prune(ops.matrix(weight))


def _arrange(ops: ExtraOps, values: Array, meta: Array) -> tuple[Tensor]:
    return (ops.sparse_arrange(ops.matrix(values), ops.matrix(meta)),)


def _expand(ops: ExtraOps, arranged: Array, shape: tuple[int, int]) -> tuple[Tensor]:
    return (ops.sparse_expand(ops.matrix(arranged), shape),)


def _sparse_linear(ops: ExtraOps, x: Array, arranged: Array, outputs: int, bias: Array) -> tuple[Tensor]:
    return (ops.sparse_linear(ops.matrix(x), ops.matrix(arranged), outputs, ops.vector(bias)),)


def _sparse_linear_backward(
    ops: ExtraOps, d_out: Array, x: Array, arranged: Array, shape: tuple[int, int], biased: bool
) -> tuple[Tensor, ...]:
    """The transpose is not 2:4 sparse, so this is a dense product."""
    weight = Parameter(ops.sparse_expand(ops.matrix(arranged), shape))
    bias = Parameter(grad=ops.blank(shape[:1], ops.wide)) if biased else None
    dx = ops.linear_backward(ops.matrix(d_out), ops.matrix(x), weight, bias)
    return (dx, bias.grad) if bias else (dx,)


def _int4_linear(
    ops: ExtraOps, x: Array, parts: tuple[Array, ...], outputs: int, in_order: bool, bias: Array
) -> tuple[Tensor]:
    return (ops.int4_linear(ops.matrix(x), parts, outputs, in_order, ops.vector(bias)),)
