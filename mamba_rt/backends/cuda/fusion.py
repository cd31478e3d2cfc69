"""Joins neighbouring launches, with the bits of the separate ones.

A single token's norm, GEMV and convolution become one launch, since each costs it a microsecond. A norm takes on the
cast to fp8 that follows it, which saves a pass over memory.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mamba_rt.backends.cuda.compiler import Kernel
from mamba_rt.backends.cuda.device import Launch, Work
from mamba_rt.backends.cuda.sums import gather_sums
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.fp8 import BLOCK

NORMS = "add_norm", "gated_norm"
WIDEST = 8192  # of a token that a block can hold in registers
JOINED = {
    "gemm_small_m_hopper": "gemm/gemv_fused",
    "quantized_gemv": "gemm/quantized/quantized_gemv_fused",
}  # the fused kernel for each GEMV


def fuse(launches: list[Work], results: Sequence[Tensor] = ()) -> list[Work]:
    """`results` are the temporaries that are read afterwards."""
    launches = _with_casts_in_norms(list(gather_sums(launches)), results)
    fused: list[Work] = []
    index = 0
    while index < len(launches):
        first, gemv, conv = [*launches[index : index + 3], None, None][:3]
        if isinstance(first, Launch) and isinstance(gemv, Launch) and _feeds(first, gemv):
            follower = conv if isinstance(conv, Launch) and _follows(gemv, conv) else None
            fused.append(_joined(first, gemv, follower))
            index += 3 if follower else 2
        elif isinstance(first, Launch) and _is_gemv(first):  # a token is quicker to fetch than a tile with one row
            fused.append(_joined(None, first, None))
            index += 1
        else:
            fused.append(launches[index])
            index += 1
    return fused


def _with_casts_in_norms(launches: list[Work], results: Sequence[Tensor]) -> list[Work]:
    uses = Counter(tensor.buffer for work in launches for tensor in work.tensors())
    uses.update(tensor.buffer for tensor in results)
    joined = launches[:1]
    for norm, cast in itertools.pairwise(launches):
        if not (isinstance(norm, Launch) and isinstance(cast, Launch) and _can_cast(norm, cast)):
            joined.append(cast)
            continue
        codes, scales, x = cast.tensors()
        out = None if x.buffer.temporary and uses[x.buffer] == 2 else x
        joined[-1] = replace(
            norm,
            kernel=Kernel(norm.kernel.path, tuple((dict(norm.kernel.constants) | {"FP8": True}).items())),
            arguments=(out, *_without_fp8(norm)[1:], codes, scales),
            writes=(*norm.written(), codes, scales),
        )
    return joined


def _without_fp8(norm: Launch) -> tuple[Any, ...]:
    *arguments, _codes, _scales = norm.arguments
    return tuple(arguments)


def _can_cast(norm: Launch, cast: Launch) -> bool:
    """Whether the cast only takes the norm's result row by row, and no block of it lies across two groups."""
    if norm.name not in NORMS or cast.name != "cast_fp8" or len(cast.tensors()) != 3 or cast.arguments[0] is None:
        return False
    shape: dict[str, Any] = dict(norm.kernel.constants)
    x, width = cast.tensors()[-1], shape["WIDTH"]
    return x is norm.arguments[0] and shape["VEC"] == 8 and (width == x.shape[1] or width % BLOCK == 0)


def _is_gemv(gemv: Launch) -> bool:
    return gemv.name == "gemm_small_m_hopper" and (shape := gemv.tensors()[1].shape)[0] == 1 and shape[1] <= WIDEST


def _feeds(norm: Launch, gemv: Launch) -> bool:
    if norm.name not in NORMS or norm.blocks != 1 or gemv.name not in JOINED:
        return False
    shape, x = dict(norm.kernel.constants), gemv.tensors()[1]
    return x is norm.arguments[0] and shape["VEC"] == 8 and x.shape[1] <= WIDEST


def _follows(gemv: Launch, conv: Launch) -> bool:
    if conv.name != "conv_step":
        return False
    _, final, initial, x = conv.arguments[:4]
    return final is initial and isinstance(x, Tensor) and x.buffer is gemv.tensors()[0].buffer


def _joined(norm: Launch | None, gemv: Launch, conv: Launch | None) -> Launch:
    x = gemv.tensors()[1]
    first: tuple[Any, ...] = _without_fp8(norm) if norm else (None, None, x, None, None, None, 0.0)
    if gated := bool(norm and norm.name == "gated_norm"):
        normed, y, z, weight, eps, _ = first
        first = normed, None, y, z, weight, None, eps
    (out, _, w, bias), n = gemv.arguments[:4], gemv.tensors()[0].shape[1]
    last: tuple[Any, ...] = None, None, None, None, None, None, 0, 0
    if conv:
        convolved, state, _, _, conv_weight, conv_bias, positions, slots, _, width = conv.arguments
        column = (conv.tensors()[3].offset - gemv.tensors()[0].offset) // x.dtype.itemsize
        last = convolved, state, conv_weight, conv_bias, positions, slots, column, width

    constants: dict[str, Any] = {"CENTER": False, "GATE_FIRST": False, "TAPS": 0, "SILU": False}
    for launch in filter(None, (conv, gemv, norm)):
        constants |= launch.kernel.constants
    constants |= {"THREADS": 256, "WIDTH": x.shape[1], "VEC": 8}
    constants |= {"NORMED": bool(norm), "GATED": gated, "Main": np.dtype(first[2].dtype)}
    return Launch(Kernel(JOINED[gemv.name], tuple(constants.items())), gemv.blocks, (*first, out, w, bias, n, *last))
