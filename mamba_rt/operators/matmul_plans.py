"""Matmuls that are checked and compiled once, and then run with no allocation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mamba_rt import backends
from mamba_rt.backends.interface.eager import Array, accum_dtype, dense_strides
from mamba_rt.backends.interface.extras import ExtraOps
from mamba_rt.backends.interface.extras.matmul import FP8, U8, Activation, Matmul, Packing
from mamba_rt.operators.call import F32, F64, MAX_AXES, Call
from mamba_rt.operators.matmul_checks import Checked, GivenOptions, as_dtype, check, check_apart, is_group, multiply
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError


@dataclass(frozen=True)
class ArraySpec:
    """Describes to a plan an array that starts on 16 bytes. Strides count elements, and None means dense."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...] | None = None
    device: str = "cuda"  # or cuda:N, or cpu


class Precision(NamedTuple):
    """A sum is off by at most `error` times the sum of its terms' sizes, unless it leaves the range of its type."""

    operands: str  # as they are multiplied
    sums: str
    error: float


class MatmulPlan:
    """A `matmul` into `out`, checked and compiled. Any array may be an `ArraySpec`, for `run` to replace.

    What `matmul` would refuse makes a plan that is not `supported`, and has the `reason`.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        out: Any,
        c: Any = None,
        bias: Any = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        activation: Activation | None = None,
        packing: Packing | None = None,
        tf32: bool = False,
    ) -> None:
        self.reason: str | None = None
        self.kernels: tuple[str, ...] = ()  # in the order of their launches
        self.workspace = 0  # bytes
        self.precision: Precision | None = None
        self._given = Matmul(*(list(each) if is_group(each) else each for each in (a, b, c, bias, out)))
        self._options = GivenOptions(alpha, beta, activation, None, packing, tf32)
        try:
            self._prepare(Call())
        except MambaError as error:
            self.reason = str(error)

    @property
    def supported(self) -> bool:
        return self.reason is None

    def run(
        self,
        a: Any = None,
        b: Any = None,
        *,
        out: Any = None,
        c: Any = None,
        bias: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """Fills and returns `out`. It neither allocates nor waits. Arrays given here stand in for the plan's own."""
        if self.reason:
            raise MambaError(self.reason)
        call, given, arguments, new = Call(stream), self._given, self._arguments, (a, b, c, bias, out)
        if self._described or any(each is not None for each in new):
            given = Matmul(*(old if each is None else each for old, each in zip(given, new, strict=True)))
            arguments = self._replaced(call, given)
        else:
            for each in self._ours:  # they keep track of their streams
                backends.locate(each, "", call.stream)
        self._routine(arguments, call.stream, self._room(call, workspace) if self.workspace else None)
        return given.out

    def _prepare(self, call: Call) -> None:
        if self._given.out is None:
            raise MambaError("a plan needs 'out'")
        self._described, self._ours = _holding(self._given, ArraySpec), _leaves(self._given, backends.GpuArray)
        checked = check(call, Matmul(*(_mapped(_placeholder, each) for each in self._given)), self._options)
        if not self._described:
            check_apart(call, checked.group)
        self._gpu, self._arguments, self._layouts = call.gpu, checked.arguments, _layouts(call, checked)
        self._routine = call.prepare(
            multiply, accum_dtype(checked.group[0].a.dtype), checked.arguments, [], gpu_f64=True
        )
        self.kernels, self.workspace = self._routine.kernels, self._routine.workspace
        self.precision = _precision(checked, self.kernels)

    def _replaced(self, call: Call, given: Matmul) -> tuple[Any, ...]:
        if name := _holding(given, ArraySpec):
            raise MambaError(f"the plan only has a description of {name!r}, so `run` needs the array")
        checked = check(call, given, self._options)
        for name, found, wanted in zip(Matmul._fields, _layouts(call, checked), self._layouts, strict=True):
            if found != wanted or call.gpu is not self._gpu:
                raise MambaError(f"{name!r} must have the device, shape, type, strides and alignment that were planned")
        check_apart(call, checked.group)
        return checked.arguments

    def _room(self, call: Call, workspace: Any) -> Array:
        if workspace is not None:
            call.sizes = {}
            room = call.take("workspace", workspace, "bytes", U8)
            if call.gpu is self._gpu and room.shape[0] >= self.workspace and _ops(call).footprint(room)[1] == (1,):
                return room
        raise MambaError(f"'workspace' must be a dense array of at least {self.workspace} bytes on the GPU")


def _ops(call: Call) -> ExtraOps:
    return backends.eager_backend(call.gpu, F32)


def _mapped(function: Callable[[Any], Any], given: Any) -> Any:
    return list(map(function, given)) if is_group(given) else function(given)


def _leaves(given: Any, kind: type) -> list[Any]:
    found = (each for argument in given for each in (argument if is_group(argument) else [argument]))
    return [each for each in found if isinstance(each, kind)]


def _holding(given: Matmul, kind: type) -> str | None:
    """The name of the first argument that is one of this kind, or has one."""
    return next((name for name, each in given._asdict().items() if _leaves([each], kind)), None)


def _placeholder(given: Any) -> Any:
    if not isinstance(given, ArraySpec):
        return given
    shape = schema.convert(tuple[schema.Natural, ...], given.shape, "shape")
    if math.prod(shape) >= 2**48 or len(shape) > MAX_AXES:
        raise MambaError(f"'shape' must have at most {MAX_AXES} axes and under 2**48 elements, not {shape}")
    strides = schema.convert(
        tuple[int, ...], dense_strides(shape) if given.strides is None else given.strides, "strides"
    )
    if len(strides) != len(shape) or not all(abs(each) < 2**56 for each in strides):
        raise MambaError(f"'strides' must have {len(shape)} values below 2**56, not {strides}")
    on_host = schema.convert(backends.Device, given.device, "device") in backends.ON_HOST
    gpu = None if on_host else backends.open_gpu(given.device)
    return backends.eager_backend(gpu, F32).placeholder(shape, strides, as_dtype(given.dtype, "dtype"))


def _layouts(call: Call, checked: Checked) -> list[list[Any]]:
    """For each argument, all that its launches depend on. The host has none."""

    def layout(array: Array) -> Any:
        address, strides = _ops(call).footprint(array)
        steps = [stride for size, stride in zip(array.shape, strides, strict=True) if size > 1]
        return array.shape, array.dtype, call.gpu and (address % 16, steps)

    return [[layout(each) for each in arrays if each is not None] for arrays in zip(*checked.group, strict=True)]


def _precision(checked: Checked, kernels: tuple[str, ...]) -> Precision:
    """Tensor cores cut each term off below the largest one's 23rd bit, or for fp8 its 13th, and do not round."""
    dtype, options = checked.group[0].a.dtype, checked.options
    terms = max(each.sizes(options)[2] for each in checked.group)
    if dtype.kind in "iu":
        return Precision(options.packing or dtype.name, "int32", 0.0)
    unit = 2**-52 if dtype == F64 else 2**-23 if dtype == F32 and not options.tf32 else 2**-22
    extra = 2**-10 + 2**-20 if options.tf32 else 2**-5 if dtype in FP8 and "matmul_wgmma" in kernels else 0
    return Precision("tf32" if options.tf32 else dtype.name, accum_dtype(dtype).name, terms * unit + extra)
