"""Chooses what a run leaves as it is, and where LoRA learns in its place."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.quantized import Format
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.formats import Lora
from mamba_rt.nn.parameters import Entry
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Natural, Positive


@dataclass(frozen=True)
class FinetuneConfig:
    """The patterns are globs over the parameters' names."""

    freeze: tuple[str, ...] = ()  # with LoRA, none means all
    unfreeze: tuple[str, ...] = ()  # exceptions to that
    lora_rank: Natural = 0  # 0 is off
    lora_alpha: Positive | None = None  # None: the rank
    lora_targets: tuple[str, ...] = ()  # none means both projections of every mixer and MLP
    quantize: Format | None = None  # of the projections under LoRA

    def __post_init__(self) -> None:
        for key in ("lora_alpha", "lora_targets", "quantize"):
            if getattr(self, key) and not self.lora_rank:
                raise MambaError(f"'finetune.{key}' does nothing without 'finetune.lora_rank'")
        if self.unfreeze and not (self.freeze or self.lora_rank):
            raise MambaError("'finetune.unfreeze' does nothing without 'finetune.freeze' or 'finetune.lora_rank'")


EVERYTHING = FinetuneConfig()  # learns


def prepare(
    ops: Backend, model: ModelConfig, config: FinetuneConfig, entries: dict[str, Entry], ends: Sequence[Parameter]
) -> None:
    """Comes before the parameters get their memory. `ends` are the matrices before and after the trunk."""
    frozen = _matching(config.freeze, entries, "freeze") or set(entries if config.lora_rank else ())
    unfrozen = _matching(config.unfreeze, entries, "unfreeze")
    frozen -= unfrozen
    if rank := config.lora_rank:
        quantized = {name for name, entry in entries.items() if entry.format.layout}
        if both := quantized & unfrozen:
            raise MambaError(f"'finetune.unfreeze' names {min(both)!r}, which is quantised and cannot learn")
        frozen |= quantized
        if model.is_dragon or model.ternary:
            cause = "'dragon' layers" if model.is_dragon else "'model.ternary' weights"
            raise MambaError(f"'finetune.lora_rank' cannot adapt {cause}: use 'finetune.freeze'")
        projections = [name for name, entry in entries.items() if entry.projection and not entry.experts]
        for name in _matching(config.lora_targets, projections, "lora_targets", "projection") or projections:
            entry = entries[name]
            entry.format = Lora(ops, entry.format, entry.shape, rank, (config.lora_alpha or rank) / rank)
            frozen.add(name)
    elif all(name in frozen or entry.frozen for name, entry in entries.items()):
        raise MambaError("'finetune.freeze' leaves nothing to train")
    for name in frozen:
        entries[name].frozen = True

    # Frozen projections, embeddings and heads get no gradient. Backward kernels always write the gradients of the other
    # frozen parameters, so those share one scratch buffer that nothing reads.
    small = [
        entry for entry in entries.values() if entry.frozen and not entry.projection and entry.parameter not in ends
    ]
    if small:
        scratch = ops.zeros((max(math.prod(entry.shape) for entry in small),), ops.wide)
        for entry in small:
            entry.parameter.grad = entry.view(scratch)


def _matching(patterns: Sequence[str], names: Collection[str], key: str, what: str = "parameter") -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        if not (own := [name for name in names if fnmatchcase(name, pattern)]):
            example = next(name for name in names if ".mixer." in name)
            raise MambaError(f"{pattern!r} in 'finetune.{key}' matches no {what}; names are like {example!r}")
        found.update(own)
    return found
