"""The forms that a projection's matrix takes, and the one place that chooses among them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.extras import extra_ops
from mamba_rt.backends.interface.extras.projections import Coded, Coding, Projection
from mamba_rt.backends.interface.fp8 import BLOCK
from mamba_rt.backends.interface.moe import Routing
from mamba_rt.backends.interface.quantized import Layout
from mamba_rt.backends.interface.runtime import Parameter, Tensor
from mamba_rt.nn import init
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Entry, Parameters, Role, Shape, WeightFormat
from mamba_rt.utils.errors import MambaError

# From the shapes of a model's projections to the layouts of those that are to be quantised.
ChooseLayouts = Callable[[Mapping[str, Shape]], Mapping[str, Layout]]
# From the shapes of the quantised projections to the ranks of the adapters that come with them.
AdapterRanks = Callable[[Mapping[str, Shape]], Mapping[str, int]]


def choose_formats(
    ops: Backend,
    config: ModelConfig,
    entries: Mapping[str, Entry],
    choose_layouts: ChooseLayouts | None,
    adapter_ranks: AdapterRanks | None = None,
) -> None:
    """Comes before the parameters get their memory. Fine-tuning may then wrap a format in `Lora`."""
    if ops.traits.fp8 and (config.ternary or config.is_dragon):
        raise MambaError("dtype 'fp8' does not go with 'model.ternary' or 'dragon' layers")
    projections = {name: entry for name, entry in entries.items() if entry.projection}
    layouts = choose_layouts({name: entry.shape for name, entry in projections.items()}) if choose_layouts else {}
    for name, entry in projections.items():
        if name in layouts:
            entry.format = Quantized(ops, entry.parameter, layouts[name])
        elif config.ternary:
            entry.format = Ternary(ops, entry.parameter, entry.shape)
        elif ops.traits.fp8 and Fp8.suits(entry):
            entry.format = Fp8(ops, entry.parameter, entry.shape)
    if adapter_ranks:
        quantized = {name: entries[name].shape for name in layouts if not entries[name].experts}
        for name, rank in adapter_ranks(quantized).items():
            entries[name].format = Lora(ops, entries[name].format, entries[name].shape, rank, 1)


class Dense(WeightFormat):
    def __init__(self, ops: Backend, weight: Parameter) -> None:
        self.ops, self.weight = ops, weight

    def forward(self, x: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.linear(x, self.weight, bias)

    def backward(self, x: Tensor, dy: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.linear_backward(dy, x, self.weight, bias)

    def routed(self, rows: Tensor, routing: Routing) -> Tensor:
        return self.ops.expert_linear(rows, self.weight, routing)

    def routed_backward(self, rows: Tensor, dy: Tensor, routing: Routing) -> Tensor:
        return self.ops.expert_linear_backward(dy, rows, self.weight, routing)


class Fp8(WeightFormat):
    """The weights learn as floats, and all three products take their operands in fp8."""

    derived = True

    def __init__(self, ops: Backend, weight: Parameter, shape: Shape) -> None:
        self.ops, self.weight, self.matrix = ops, weight, ops.fp8_matrix((shape[0], shape[1]))

    @staticmethod
    def suits(entry: Entry) -> bool:
        return not entry.experts and all(side >= BLOCK and side % 8 == 0 for side in entry.shape)

    def forward(self, x: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.fp8_linear(x, self.matrix, bias)

    def backward(self, x: Tensor, dy: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.fp8_linear_backward(dy, x, self.matrix, self.weight, bias)

    def refresh(self) -> None:
        self.ops.cast_fp8(self.matrix, self.weight.value)


class Quantized(WeightFormat):
    """int8, fp8 or int4 codes with scales. They do not learn, but gradients pass through them."""

    def __init__(self, ops: Backend, weight: Parameter, layout: Layout) -> None:
        self.ops, self.weight, self.layout = ops, weight, layout

    def forward(self, x: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.quantized_linear(x, self.weight.value, bias)

    def backward(self, x: Tensor, dy: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.linear_backward(dy, x, Parameter(self.ops.dequantize(self.weight.value)), bias)

    def routed(self, rows: Tensor, routing: Routing) -> Tensor:
        return self.ops.quantized_expert_linear(rows, self.weight.value, routing)

    def routed_backward(self, rows: Tensor, dy: Tensor, routing: Routing) -> Tensor:
        return self.ops.expert_linear_backward(dy, rows, Parameter(self.ops.dequantize(self.weight.value)), routing)


class Ternary(WeightFormat):
    """BitNet's projection. The weights learn as floats, and codes of -1, 0 and 1 act in their place."""

    derived = True

    def __init__(self, ops: Backend, weight: Parameter, shape: Shape) -> None:
        self.ops, self.weight = extra_ops(ops, "'model.ternary' weights"), weight
        self.coded = Coded(ops.zeros(shape, ops.dtype), ops.zeros((1,), ops.wide))

    def forward(self, x: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.project(x, Projection(self.weight, bias, self.coded))

    def backward(self, x: Tensor, dy: Tensor, bias: Parameter | None) -> Tensor:
        return self.ops.project_backward(dy, x, Projection(self.weight, bias, self.coded))

    def refresh(self) -> None:
        self.ops.bit_codes(self.coded, self.weight.value, Coding("ternary"))


class Lora(WeightFormat):
    """A frozen matrix in any format, which acts as itself + scale * up @ down."""

    def __init__(self, ops: Backend, base: WeightFormat, shape: Shape, rank: int, scale: float) -> None:
        (outputs, inputs), self.down, self.up = shape, Parameter(), Parameter()
        self.ops, self.base, self.scale, self.layout = ops, base, scale, base.layout
        self.is_on = True
        self.factors = {
            "lora_down": Entry(self.down, (rank, inputs), Role.MATRIX, init.uniform(inputs**-0.5)),
            "lora_up": Entry(self.up, (outputs, rank), Role.MATRIX, init.constant(0)),
        }

    def forward(self, x: Tensor, bias: Parameter | None) -> Tensor:
        y = self.base.forward(x, bias)
        return self.ops.scaled_sum(1, self.ops.linear(self._low_rank(x), self.up), y) if self.is_on else y

    def backward(self, x: Tensor, dy: Tensor, bias: Parameter | None) -> Tensor:
        ops, dx = self.ops, self.base.backward(x, dy, bias)
        d_low = ops.scaled_sum(self.scale, ops.linear_backward(dy, self._low_rank(x), self.up))
        return ops.scaled_sum(1, ops.linear_backward(d_low, x, self.down), dx)

    def merged(self, values: np.ndarray, read: Callable[[Entry], np.ndarray]) -> np.ndarray:
        return values + self.scale * read(self.factors["lora_up"]) @ read(self.factors["lora_down"])

    def _low_rank(self, x: Tensor) -> Tensor:
        return self.ops.scaled_sum(self.scale, self.ops.linear(x, self.down))


@contextlib.contextmanager
def adapters_off(parameters: Parameters) -> Iterator[None]:
    """For forward passes that are compiled and run within it."""
    adapters = [entry.format for entry in parameters.entries.values() if isinstance(entry.format, Lora)]
    try:
        for adapter in adapters:
            adapter.is_on = False
        yield
    finally:
        for adapter in adapters:
            adapter.is_on = True
