"""The Mamba-3 mixer, SISO and MIMO: scan and gate."""

import functools
from typing import Any

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.mamba3 import Mamba3Scan, Mamba3Shape
from mamba_rt.backends.interface.runtime import Batch, Parameter, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.blocks import Projections
from mamba_rt.nn.cache import CacheSpec, LayerCache, Packing, Pending, PerSequence, scan_with_pending
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Role, Scope


class Mamba3:
    overwrites = False

    def __init__(self, ops: Backend, config: ModelConfig, scope: Scope) -> None:
        own, channels = config.mamba3, config.mamba3.expand * config.d_model
        heads, rank = channels // own.headdim, own.mimo_rank if own.is_mimo else 1
        angles = int(own.d_state * own.rope_fraction) // 2
        shape = Mamba3Shape(heads, own.headdim, own.ngroups, own.d_state, rank, angles, own.is_mimo)

        def ones(name: str, *size: int) -> Parameter:
            return scope.declare(name, size, Role.VECTOR, init.constant(1))

        def mimo(name: str, value: float) -> Parameter | None:
            size = heads, rank, own.headdim
            return scope.declare(name, size, Role.FILTER, init.constant(value)) if own.is_mimo else None

        self.ops = ops
        self.scan = Mamba3Scan(
            shape,
            eps=config.norm_eps,
            a_floor=own.A_floor,
            heavy_tail=own.A_activation == "heavy_tail",
            dt_bias=scope.declare("dt_bias", (heads,), Role.VECTOR, init.dt_bias),
            skip=ones("D", heads),
            b_gain=ones("B_norm.weight", own.d_state),
            c_gain=ones("C_norm.weight", own.d_state),
            b_bias=ones("B_bias", heads, rank, own.d_state),
            c_bias=ones("C_bias", heads, rank, own.d_state),
            gain=ones("norm.weight", channels) if own.is_outproj_norm else None,
            mimo_x=mimo("mimo_x", 1 / rank),
            mimo_z=mimo("mimo_z", 1),
            mimo_o=mimo("mimo_o", 1 / rank),
        )
        self.projections = Projections(shape.input_widths, channels)

    def cache_spec(self) -> CacheSpec:
        shape, spare = self.scan.shape, self.ops.mamba3_spare_width(self.scan)
        width = sum(shape.pending_widths)
        packing = Packing({"pending": width + spare}, self._pack, self._unpack) if spare else None
        return {
            "ssm": PerSequence(sum(shape.state_widths)),
            "pending": Pending(width, self._flush, shape.span, packing),
        }

    def forward(self, projected: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Any]:
        scan = functools.partial(self.ops.mamba3_scan, self.scan, projected)
        return scan_with_pending(self.ops.traits, batch, cache, scan)

    def backward(self, saved: Any, d_out: Tensor, batch: Batch, d_cache: LayerCache) -> Tensor:
        return self.ops.mamba3_scan_backward(d_out, self.scan, saved, batch, d_cache["ssm"])

    def _flush(self, target: LayerCache, cache: LayerCache, positions: Tensor) -> None:
        self.ops.mamba3_flush(target["ssm"].final, self.scan, cache["ssm"].final, cache["pending"].final, positions)

    def _pack(self, cache: LayerCache, saved: LayerCache) -> None:
        slots, tokens = cache["pending"].final, saved["pending"].final
        if tokens.shape[1]:
            self.ops.convert(slots[:, : tokens.shape[1]], tokens)

    def _unpack(self, saved: LayerCache, cache: LayerCache) -> None:
        tokens = saved["pending"].final
        self.ops.convert(tokens, cache["pending"].final[:, : tokens.shape[1]])
