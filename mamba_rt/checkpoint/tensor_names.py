"""Where each of our parameters lies among a family's tensors.

A family lists its names for our modules. Those within a layer go by the kind of their block, as `attention.in_proj`
does, and are relative to the layer. The longest entry that starts a parameter's name applies. Its value is one of:

    "self_attn.o_proj"                      another name
    ("mlp.up_proj", "mlp.gate_proj")        several tensors, which we keep one above the other
    GateFirst("shared_mlp.input_linear")    one tensor, whose halves we keep the other way round

A `*` stands for an expert's number. Without one, the experts are stacked along a first axis.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mamba_rt.nn.config import PARALLEL, ModelConfig
from mamba_rt.nn.parameters import Shape
from mamba_rt.nn.stack import NAMES


@dataclass(frozen=True)
class GateFirst:
    name: str


Spelling: TypeAlias = str | tuple[str, ...] | GateFirst
TensorNames: TypeAlias = Mapping[str, Spelling]


@dataclass(frozen=True)
class Span:
    """Rows of a stored tensor. A parameter is a list of these, one above the other."""

    name: str
    shape: Shape  # of the whole tensor
    first: int  # counted through all experts, if they are stacked
    count: int
    stacked: bool = False


def spans_of(name: str, shape: Shape, config: ModelConfig, names: TensorNames) -> list[Span]:
    if not names or not name.startswith("backbone."):
        return [Span(name, shape, 0, shape[0])]
    layer, module = _locate(name.removeprefix("backbone."), config, names)
    entry = max((key for key in names if f"{module}.".startswith(f"{key}.")), key=len)
    spelling, suffix = names[entry], module.removeprefix(entry)
    experts = config.moe.experts if module.startswith("moe.experts.") else 1
    height, rest = shape[0] // experts, shape[1:]

    modules = spelling.name if isinstance(spelling, GateFirst) else spelling
    theirs = [layer + each + suffix for each in ([modules] if isinstance(modules, str) else modules)]
    if isinstance(spelling, tuple) or "*" in theirs[0]:
        heights = _attention_heights(config) if entry == "attention.in_proj" else [height // len(theirs)] * len(theirs)
        return [
            Span(each.replace("*", str(expert)), (rows, *rest), 0, rows)
            for expert in range(experts)
            for each, rows in zip(theirs, heights, strict=True)
        ]
    stacked = experts > 1
    whole = (experts, height, *rest) if stacked else shape
    if isinstance(spelling, GateFirst):
        half, starts = height // 2, range(0, shape[0], height)
        return [Span(theirs[0], whole, start + up, half, stacked) for start in starts for up in (half, 0)]
    return [Span(theirs[0], whole, 0, shape[0], stacked)]


def split(values: np.ndarray, spans: Sequence[Span]) -> Iterator[tuple[str, np.ndarray]]:
    """A parameter, or its gradient, as the stored tensors. It copies only those whose rows change order."""
    blocks = np.split(values, np.cumsum([span.count for span in spans[:-1]], dtype=int))
    tensors: dict[tuple[str, Shape], dict[int, np.ndarray]] = {}
    for span, block in zip(spans, blocks, strict=True):
        tensors.setdefault((span.name, span.shape), {})[span.first] = block
    for (name, shape), own in tensors.items():
        whole = own[0] if own[0].size == math.prod(shape) else np.concatenate([own[first] for first in sorted(own)])
        yield name, whole.reshape(shape)


def _locate(name: str, config: ModelConfig, names: TensorNames) -> tuple[str, str]:
    """The family's prefix for the layer, and our name within it with the block called by its kind."""
    if not name.startswith("layers."):
        return "", name
    _, index, module, rest = name.split(".", 3)
    blocks = config.blocks_of(config.layers[int(index) % len(config.layers)])
    kind = {block: kind for (_, block), kind in zip(NAMES, blocks, strict=False)}.get(module, module)
    return f"{names['layers']}.{index}.", rest if kind == PARALLEL else f"{kind}.{rest}"


def _attention_heights(config: ModelConfig) -> list[int]:
    heads, key_heads, head_dim = config.attention.sizes(config.d_model)
    return [heads * head_dim, key_heads * head_dim, key_heads * head_dim]
