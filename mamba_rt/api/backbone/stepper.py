"""One token at a time. With NumPy arrays a step is one upload, one graph and one download."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mamba_rt.api.backbone import arrays
from mamba_rt.api.backbone.state import BackboneState, StateRules, next_positions
from mamba_rt.api.turns import in_turn
from mamba_rt.backends.interface.inputs import Inputs
from mamba_rt.backends.interface.runtime import PAGE, Batch
from mamba_rt.engine.cache import Cache
from mamba_rt.nn.blocks import ForwardContext
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.utils.sizes import ceil_div


class Stepper:
    """Made by `Backbone.stepper`. Its state stays on the device, and each step changes it in place."""

    def __init__(self, network: FloatModel, rules: StateRules, sequences: int, lock: AbstractContextManager) -> None:
        """`lock` is the backbone's."""
        self._lock = lock
        rules.require_state()
        ops = self._ops = network.ops
        self._rules, self._lengths = rules, np.zeros(sequences, np.int64)
        self._inputs = inputs = Inputs(ops, positions=((sequences, 1), np.int32), **network.input_fields(sequences))

        # Each sequence keeps its own slot, and its own run of pages.
        pages = sequences * max(1, ceil_div(rules.capacity, PAGE))
        self._cache = cache = Cache(ops, network.stack.layout, sequences, pages)
        page_table = ops.zeros((sequences, pages // sequences), np.int32)
        ops.write(page_table, np.arange(pages))
        ctx = ForwardContext(Batch(inputs["positions"], "decode", page_table=page_table), cache.layers)
        self._step = ops.compile(lambda: network.read_out(network.stack.forward(network.embed(inputs["x"]), ctx)[0]))

        self._rows = rows = ops.zeros((sequences, rules.size), ops.wide)
        self._to_rows = ops.compile(lambda: cache.to_rows(rows, rules.capacity, inputs["positions"]))
        self._from_rows = ops.compile(lambda: cache.from_rows(rows, rules.capacity))

    @in_turn
    def step(self, x: Any, resets: ArrayLike | None = None) -> Any:
        """The outputs (sequences, outputs) for x (sequences, inputs). A sequence starts afresh where `resets` holds."""
        ops, lengths = self._ops, self._lengths
        x = arrays.floats(ops, x, "x", self._inputs["x"].shape)
        if resets is not None:
            lengths = np.where(arrays.flags(resets, "resets", lengths.shape), 0, lengths)
        self._rules.check_room(after := lengths + 1)
        arrays.feed(ops, self._inputs, x, positions=next_positions(lengths))
        y = self._step()
        self._lengths = after
        return arrays.result(ops, y, y.shape, like=x)

    @in_turn
    def read_state(self) -> BackboneState:
        """The state as it is now. Later steps do not change it."""
        self._fill_rows()
        return BackboneState(self._ops.give(self._rows, self._rows.shape), self._lengths)

    @in_turn
    def write_state(self, state: BackboneState) -> None:
        values, lengths = self._rules.unpack(state, len(self._lengths))
        self._ops.take(self._rows, values)
        self._fill_cache()
        self._lengths = lengths

    def _settle(self) -> None:
        """Comes before any change of the weights, or the new ones would apply to the tokens that are still pending."""
        self._fill_rows()
        self._fill_cache()

    def _fill_rows(self) -> None:
        self._inputs.upload(positions=next_positions(self._lengths))
        self._to_rows()

    def _fill_cache(self) -> None:
        self._ops.clear(self._cache.states)
        self._from_rows()
