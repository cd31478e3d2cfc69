"""LoRA adapters in PEFT's format. Their tensors go by the names that the base's files use."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from mamba_rt.checkpoint import safetensors_file, tensor_names, weights
from mamba_rt.checkpoint.hub import Folder
from mamba_rt.checkpoint.keys import Keys, insist, require, section_of
from mamba_rt.checkpoint.tensor_names import TensorNames
from mamba_rt.checkpoint.weights import LowRank, Stored
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.formats import Lora
from mamba_rt.nn.parameters import Parameters
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, read_json, write_json

CONFIG, SAFETENSORS, TORCH = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")
VARIANTS = [
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("trainable_token_indices", "target_parameters", "arrow_config", "kasa_config", "monteclora_config"),
]
SUPPORTED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the other methods also change the base
    **dict.fromkeys(VARIANTS, (None, False, [])),
}


class Adapter:
    """`terms` are added to the base's matrices, and `whole` tensors replace theirs. Both go by `weights.key_of`."""

    def __init__(self, folder: Folder, name: str) -> None:
        config_path, path = folder(CONFIG), folder(SAFETENSORS) or folder(TORCH)
        if not config_path or not path:
            raise MambaError(f"{name!r} has no {SAFETENSORS if config_path else CONFIG}, which an adapter needs")
        self.folder, keys = folder, read_json(config_path)
        with blame(config_path):
            require(keys, "peft_type")
            insist(keys, SUPPORTED)
            self._scales = _Scales(keys)
            self._copied = schema.convert(tuple[str, ...] | None, keys.get("modules_to_save"), "modules_to_save") or ()

        self.whole: dict[str, Stored] = {}
        pairs: dict[str, dict[str, Stored]] = {}
        for stored in weights.map_tensors([path]).values():
            own = stored.name.removeprefix(PREFIX).replace(".base_layer.", ".")
            if factor := FACTOR.fullmatch(own):
                pairs.setdefault(factor["module"], {})[factor["linear"] or factor["embedding"]] = stored
            else:
                self.whole[weights.key_of(own)] = stored
        self.terms = {weights.key_of(f"{module}.weight"): self._term(module, pair) for module, pair in pairs.items()}
        if not self.terms:
            raise MambaError(f"{path}: it holds no LoRA matrices")

    def unties(self, key: str) -> bool:
        """Whether it changes this tensor but not one that is tied to it. PEFT copies a module that is to be saved."""
        module = self.whole[key].name.removesuffix(".weight") if key in self.whole else ""
        return key in self.terms or module.endswith(self._copied)

    def apply(self, base: dict[str, Stored]) -> None:
        for key, stored in self.whole.items():
            if key not in base:
                raise stored.refusal("has no place in the base model")
            base[key] = stored
        for key, term in self.terms.items():
            if key not in base:
                raise term.origin.refusal("has no place in the base model")
            if (shape := (len(term.up), term.down.shape[1])) != base[key].values.shape:
                raise term.origin.refusal(f"adapts a matrix of {shape}, but the base's is {base[key].values.shape}")
            base[key] = dataclasses.replace(base[key], terms=(*base[key].terms, term))

    def _term(self, module: str, pair: Mapping[str, Stored]) -> LowRank:
        some = next(iter(pair.values()))
        if len(pair) < 2:
            raise some.refusal("lacks its other factor")
        down, up = pair["A"].values, pair["B"].values
        if down.ndim != 2 or up.ndim != 2 or up.shape[1] != len(down) or not len(down):
            raise some.refusal(f"is no factor of a matrix: the pair has the shapes {down.shape} and {up.shape}")
        if ".lora_embedding_" in some.name:
            down, up = up.T, down.T
        return LowRank(up, down, self._scales.of(module, len(down)), some)


class _Scales:
    def __init__(self, keys: Keys) -> None:
        self.alpha = schema.convert(schema.NotNegative, keys.get("lora_alpha", 8), "lora_alpha")
        self.by_root = schema.convert(bool, keys.get("use_rslora", False), "use_rslora")
        try:
            self.patterns = {
                re.compile(rf"(.*\.)?({pattern})"): schema.convert(schema.NotNegative, alpha, "alpha_pattern")
                for pattern, alpha in section_of(keys, "alpha_pattern").items()
            }
        except re.error as error:
            raise MambaError(f"'alpha_pattern' has a broken regular expression: {error.msg}") from None

    def of(self, module: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in self.patterns.items() if pattern.fullmatch(module)), self.alpha)
        return alpha / (math.sqrt(rank) if self.by_root else rank)


def base_of(config_path: Path) -> str:
    base = read_json(config_path).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise MambaError(f"{config_path} names no base model: open that, and pass this folder as its adapter")
    return base


def write(
    folder: Path,
    config: ModelConfig,
    parameters: Parameters,
    names: TensorNames,
    chosen: Collection[str],
    base: str | None = None,
) -> None:
    """Of the `chosen` parameters, the factors of those that have LoRA, and all of the others.

    Matrices that we keep as one, such as q, k and v, each get a copy of the `down` that they share.
    """
    tensors: dict[str, np.ndarray] = {}
    sizes: dict[str, tuple[int, float]] = {}  # each module's rank and alpha

    def split(name: str, values: np.ndarray) -> Iterable[tuple[str, np.ndarray]]:
        return tensor_names.split(values, tensor_names.spans_of(name, values.shape, config, names))

    whole: list[tuple[str, np.ndarray]] = []
    for name in chosen:
        if not isinstance(lora := parameters.entries[name].format, Lora):
            whole += split(name, parameters.read(name))
            continue
        down = parameters.read(f"{name}.lora_down")
        for theirs, up in split(name, parameters.read(f"{name}.lora_up")):
            module = theirs.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            sizes[weights.key_of(module)] = len(down), lora.scale * len(down)
    for theirs, values in whole:
        module, _, last = theirs.rpartition(".")
        tensors[f"{module}.base_layer.{last}" if weights.key_of(module) in sizes else theirs] = values

    rank, alpha = next(iter(sizes.values()))
    keys: Keys = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": rank}
    keys |= {"lora_alpha": alpha, "target_modules": list(sizes)}
    keys["rank_pattern"] = {module: own for module, (own, _) in sizes.items() if own != rank}
    keys["alpha_pattern"] = {module: own for module, (_, own) in sizes.items() if own != alpha}
    write_json(folder / CONFIG, keys)
    named = {PREFIX + name: values for name, values in tensors.items()}
    safetensors_file.save(folder / SAFETENSORS, named, safetensors_file.TORCH)
