"""The stack between two optional linear layers, and the two layouts of its state."""

from typing import Any

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import Tensor, split
from mamba_rt.checkpoint.backbone import Settings
from mamba_rt.nn.layers import Linear
from mamba_rt.nn.mamba2 import Mamba2
from mamba_rt.nn.parameters import Parameters, Scope
from mamba_rt.nn.stack import ForwardContext, open_size
from mamba_rt.nn.trunk import trunk


class Network:
    """Callers see closed states. Only steps work on an open one, which has room for Mamba-2's pending tokens."""

    def __init__(self, ops: Backend, settings: Settings) -> None:
        config, scope = settings.model, Scope({})
        self.ops, self.capacity, self.attends = ops, settings.capacity or 0, "attention" in config.layers
        self.rotates = config.rotates_by_position
        self.inputs, self.outputs = settings.inputs or config.d_model, settings.outputs or config.d_model
        self.first = Linear(ops, scope.within("input"), self.inputs, config.d_model, True) if settings.inputs else None
        self.stack = trunk(ops, config, scope.within("backbone"), causal=False)
        self.last = (
            Linear(ops, scope.within("output"), config.d_model, self.outputs, True) if settings.outputs else None
        )
        self.parameters = Parameters(ops, scope.entries, training=True)
        self.input_dtype = ops.dtype if self.first else ops.wide

        self.why_stateless = None
        if config.bidirectional:
            self.why_stateless = "bidirectional layers read whole sequences, so they carry no state and take no steps"
        elif self.attends and not self.capacity:
            self.why_stateless = "attention layers carry a state only if the backbone is given a 'capacity'"
        self.state_size = 0 if self.why_stateless else sum(self.stack.state_widths(self.capacity, closed=True))

    def forward(self, x: Tensor, run: ForwardContext) -> tuple[Tensor, Any]:
        ops, first, last = self.ops, self.first, self.last
        residual = ops.linear(x, first.weight, first.bias, wide=True) if first else self._copy(x, ops.wide)
        features, kept = self.stack.forward(residual, run)
        y = ops.linear(features, last.weight, last.bias, wide=True) if last else features
        return y, (x, kept, features)

    def backward(self, saved: Any, dy: Tensor, run: ForwardContext) -> Tensor:
        x, kept, features = saved
        d_residual = self.stack.backward(kept, self.last.backward(features, dy) if self.last else dy, run)
        return self.first.backward(x, self._copy(d_residual, self.ops.dtype)) if self.first else d_residual

    def close(self, closed: Tensor, opened: Tensor, positions: Tensor) -> None:
        """Fills `closed`. `positions` are those of the next tokens."""
        for mixer, size, target, source in self._blocks(closed, opened):
            self.ops.convert(target[:, :size], source[:, :size])
            if isinstance(mixer, Mamba2):
                start = mixer.conv.state_size
                self.ops.mamba2_close(target[:, start:size], mixer.scan, source[:, start:], positions)

    def reopen(self, opened: Tensor, closed: Tensor) -> None:
        """Fills `opened`, which holds zeros."""
        for _, size, source, target in self._blocks(closed, opened):
            self.ops.convert(target[:, :size], source[:, :size])

    def _blocks(self, closed: Tensor, opened: Tensor) -> list[tuple[Any, int, Tensor, Tensor]]:
        """Each mixer that has a state, its closed size, and its columns of both layouts."""
        mixers, widths = [mixer for _, mixer in self.stack.blocks], self.stack.state_widths
        sizes = [mixer.state_size(self.capacity) - open_size(mixer) for mixer in mixers]
        columns = split(closed, *widths(self.capacity, closed=True)), split(opened, *widths(self.capacity))
        return [block for block in zip(mixers, sizes, *columns, strict=True) if block[1]]

    def _copy(self, x: Tensor, dtype: np.dtype) -> Tensor:
        made = self.ops.empty(x.shape, dtype)
        self.ops.convert(made, x)
        return made
