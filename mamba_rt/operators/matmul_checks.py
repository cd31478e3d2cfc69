"""Checks the arguments of a product, or of a group of them."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mamba_rt import backends
from mamba_rt.backends.interface.eager import Array, accum_dtype
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.matmul import (
    FP8,
    I8,
    I32,
    PER_BYTE,
    U8,
    Activation,
    Matmul,
    MatmulOptions,
    Packing,
)
from mamba_rt.operators.call import BF16, F16, F32, F64, FLOATS, Call
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

OPERANDS = (*FLOATS, *FP8, I8, U8)
NAMED = {each.name: each for each in (*OPERANDS, I32)} | {"f64": F64, "f32": F32, "bf16": BF16, "f16": F16}
AXES = "... M K", "... K N", "... M N", "N", "... M N"
OVERLAP_WORK: Any = 10_000  # candidates that NumPy may try before it gives up on deciding


class GivenOptions(NamedTuple):
    """As the caller gave them."""

    alpha: Any
    beta: Any
    activation: Any
    dtype: Any
    packing: Any
    tf32: Any


class Checked(NamedTuple):
    group: list[Matmul]
    options: MatmulOptions

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Of `multiply`, for `Call.run`, which looks into plain tuples only."""
        return tuple(map(tuple, self.group)), self.options


def multiply(ops: ExtraOps, group: tuple[tuple[Array, ...], ...], options: MatmulOptions) -> list[Any]:
    return ops.matmuls([Matmul(*each) for each in group], options)


def is_group(given: Any) -> bool:
    """A list of numbers, or of such lists, is one array."""
    return type(given) in (list, tuple) and all(hasattr(each, "shape") for each in given)


def members(name: str, given: Any, a: Any) -> list[Any]:
    """An argument's value in each product."""
    if not is_group(a):
        return [given]
    if given is not None and not (is_group(given) and len(given) == len(a)):
        raise MambaError(f"{name!r} must be a list of {len(a)} arrays, as 'a' is")
    return [None] * len(a) if given is None else given


def check(call: Call, given: Matmul, asked: GivenOptions, operands: Sequence[np.dtype] = OPERANDS) -> Checked:
    if (grouped := is_group(given.a)) and not given.a:
        raise MambaError("'a' must not be an empty list")
    if asked.packing is not None:
        schema.convert(Packing, asked.packing, "packing")
        operands = [U8]
    group: list[Matmul] = []
    columns = (members(name, each, given.a) for name, each in zip(Matmul._fields, given, strict=True))
    for index, row in enumerate(zip(*columns, strict=True)):
        label = f"[{index}]" if grouped else ""
        if group:
            types = [None if each is None else [each.dtype] for each in group[0]]
            product = _taken(call, Matmul(*row), label, Matmul(*types))
        else:
            product = _first(call, Matmul(*row), label, asked, operands)
            options = _options(asked, product)
        _check_shapes(product, options, label)
        if product.out is not None:
            _check_writable(call, "out" + label, row[-1], product.out)
        group.append(product)
    return Checked(group, options)


def check_apart(call: Call, group: list[Matmul]) -> None:
    """An `out` may be its product's c, and must share no memory with it otherwise, or with the other inputs."""
    ops = backends.eager_backend(call.gpu, F32)
    for *inputs, out in group:
        if out is None:
            return
        target = _Region(out, *ops.footprint(out))
        for name, array in zip(Matmul._fields, inputs, strict=False):
            source = None if array is None else _Region(array, *ops.footprint(array))
            if source and source.meets(target) and not (name == "c" and source.steps == target.steps):
                raise MambaError(f"'out' must not overlap {name!r}" + ", unless it is that array" * (name == "c"))


def as_dtype(given: Any, name: str) -> np.dtype:
    """From NumPy's or PyTorch's, or from a name."""
    if (text := getattr(given, "__name__", str(given)).removeprefix("torch.")) not in NAMED:
        raise MambaError(f"{name!r} must be one of {', '.join(map(str, (*OPERANDS, I32)))}, not {text!r:.60}")
    return NAMED[text]


class _Region(NamedTuple):
    array: Array
    address: int
    strides: tuple[int, ...]  # bytes

    @property
    def steps(self) -> tuple[int, ...]:
        """What settles where each element lies."""
        return self.address, *(stride for size, stride in zip(self.array.shape, self.strides, strict=True) if size > 1)

    def meets(self, other: "_Region") -> bool:
        (low, high), (other_low, other_high) = self._bounds(), other._bounds()
        if high <= other_low or other_high <= low or 0 in self.array.shape + other.array.shape:
            return False
        try:
            return np.shares_memory(self._unread(), other._unread(), max_work=OVERLAP_WORK)
        except np.exceptions.TooHardError:
            return False

    def _bounds(self) -> tuple[int, int]:
        low, high = self.address, self.address + self.array.dtype.itemsize
        for size, stride in zip(self.array.shape, self.strides, strict=True):
            low, high = (low + (size - 1) * stride, high) if stride < 0 else (low, high + (size - 1) * stride)
        return low, high

    def _unread(self) -> np.ndarray:
        layout = {"version": 3, "shape": self.array.shape, "typestr": f"<u{self.array.dtype.itemsize}"}
        layout |= {"strides": self.strides, "data": (self.address, True)}
        return np.asarray(SimpleNamespace(__array_interface__=layout))


def _first(call: Call, given: Matmul, label: str, asked: GivenOptions, operands: Sequence[np.dtype]) -> Matmul:
    """The first product of a group settles the types."""
    a = _take(call, "a" + label, given.a, "... M K", operands)
    results = _result_types(a.dtype, asked.packing, asked.dtype)
    return _taken(call, given, label, Matmul(None, [a.dtype], results, _bias_types(a.dtype), results))._replace(a=a)


def _taken(call: Call, given: Matmul, label: str, types: Matmul) -> Matmul:
    """Only the arrays that have `types`. The last three may be absent."""
    arrays = []
    for name, each, axes, allowed in zip(Matmul._fields, given, AXES, types, strict=True):
        wanted = allowed and (each is not None or name in ("a", "b"))
        arrays.append(_take(call, name + label, each, axes, allowed) if wanted else None)
    return Matmul(*arrays)


def _take(call: Call, name: str, given: Any, axes: str, types: Sequence[np.dtype]) -> Array:
    call.sizes = {}  # they need not be equal, with broadcasting and packing
    return call.take(name, given, axes, types, empty=True)


def _result_types(operand: np.dtype, packing: Packing | None, wanted: Any) -> list[np.dtype]:
    """The first is the default."""
    if packing == "binary":
        types = [I32, F32, BF16, F16]
    elif operand.itemsize == 1:
        types = [operand, *[I32] * (operand not in FP8), F32, BF16, F16]
    else:
        types = [operand, F32] if operand.itemsize == 2 else [operand]
    if wanted is None:
        return types
    if (dtype := as_dtype(wanted, "dtype")) not in types:
        raise MambaError(f"'dtype' must be {' or '.join(map(str, types))} for {packing or operand}, not {dtype}")
    return [dtype]


def _bias_types(operand: np.dtype) -> list[np.dtype]:
    if operand.itemsize == 1:
        return [F32, *[I32] * (operand not in FP8), BF16, F16]
    return [accum_dtype(operand), operand]


def _options(asked: GivenOptions, first: Matmul) -> MatmulOptions:
    operand, packing = first.a.dtype, asked.packing
    given = [each.dtype for each in (first.out, first.c) if each is not None]
    dtype = (given or _result_types(operand, packing, asked.dtype))[0]
    alpha, beta = (schema.convert(float, each, name) for name, each in zip(("alpha", "beta"), asked, strict=False))
    for name, value in ("alpha", alpha), ("beta", beta):
        if not abs(value) <= float(np.finfo(accum_dtype(operand)).max):
            raise MambaError(f"{name!r} must be a finite {accum_dtype(operand)}, not {value}")
    activation = schema.convert(Activation | None, asked.activation, "activation")
    if (tf32 := schema.convert(bool, asked.tf32, "tf32")) and operand != F32:
        raise MambaError(f"'tf32' is for operands of float32, not {operand}")
    if dtype == I32 and (alpha != 1 or activation or first.c is not None or first.bias is not None):
        raise MambaError(
            "an int32 result is the plain sums: 'alpha', 'c', 'bias' and 'activation' need another 'dtype'"
        )
    return MatmulOptions(dtype, alpha, beta, activation, packing, tf32)


def _check_shapes(product: Matmul, options: MatmulOptions, label: str) -> None:
    (_, n, k), rows, a, b = product.sizes(options), product.b.shape[-2], "a" + label, "b" + label
    if k == 0:
        raise MambaError(f"{a!r} must have at least one column")
    if rows not in (k, k // PER_BYTE[options.packing]):
        wanted = f"{product.a.shape[-1]} rows, or {k} if it is packed along N," if options.packing else f"{k} rows"
        raise MambaError(f"{b!r} must have {wanted} to follow {a!r}, not {rows}")
    if options.nibbles and n % 2:
        raise MambaError(f"a packed result needs an even N, and {b!r} has {n} columns: choose another 'dtype'")
    try:
        shape = product.result_shape(options)
    except ValueError:
        leads = f"{product.a.shape[:-2]} and {product.b.shape[:-2]}"
        raise MambaError(f"the leading axes of {a!r} and {b!r} must broadcast, and are {leads}") from None
    for name, array in ("c", product.c), ("out", product.out):
        if array is not None and (array.shape, array.dtype) != (shape, options.dtype):
            raise MambaError(f"{name + label!r} must be {options.dtype} {shape}, not {array.dtype} {array.shape}")
    if product.bias is not None and product.bias.shape != (n,):
        raise MambaError(f"{'bias' + label!r} must have the shape ({n},), not {product.bias.shape}")


def _check_writable(call: Call, name: str, given: Any, out: Array) -> None:
    if not call.gpu and (not out.flags.writeable or (out is not given and out.flags.owndata)):  # or a mere copy
        raise MambaError(f"{name!r} must be an array that can be written")
    if not math.prod(out.shape):
        return
    strides, reach = backends.eager_backend(call.gpu, F32).footprint(out)[1], out.dtype.itemsize
    if out.shape[-1] > 1 and strides[-1] != reach:
        raise MambaError(f"{name!r} must be row-major: its last axis must have the stride 1")
    for stride, size in sorted(zip(map(abs, strides), out.shape, strict=True)):
        if size > 1 and stride < reach:
            raise MambaError(f"{name!r} must not overlap itself, as a broadcast array does")
        reach += (size - 1) * stride
