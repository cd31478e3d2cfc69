"""Writes a model folder."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from mamba_rt.checkpoint import (
    adapter,
    configs,
    families,
    quantized,
    safetensors_file,
    tensor_names,
    tokenizer_files,
    torch_file,
    weights,
)
from mamba_rt.checkpoint.families.family import Family
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.checkpoint.tensor_names import TensorNames
from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.checkpoint.weights import EMBEDDING, HEAD
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Parameters, Shape
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, path_text, write_json

Dialect = Literal["mamba-ssm", "mamba-ssm-bin", "transformers"]
STAGING_PREFIX = ".saving-"
GENERATION_CONFIG = "generation_config.json"
TRANSFORMERS_CONFIG = "transformers_config.json"  # in the other dialects, the config.json that the model came with
TRAINER_SETTINGS = "trainer.json"  # marks a folder from which a Trainer goes on
# Keys of an inherited config that describe its old files, and not the new ones.
OUTDATED = "auto_map", "torch_dtype", "dtype", "_name_or_path"


@dataclass(frozen=True)
class Inherited:
    """What a model's folder said beyond the maths, such as its context length and its defaults for sampling."""

    transformers_keys: Keys = field(default_factory=dict)
    generation: Keys = field(default_factory=dict)

    def without_token_ids(self) -> "Inherited":
        """For a model that has been given another tokenizer."""
        ids = "bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens"
        parts = self.transformers_keys, self.generation
        return Inherited(*({key: value for key, value in keys.items() if key not in ids} for keys in parts))


@dataclass(frozen=True)
class Base:
    """The model that an adapter was trained over."""

    name: str | None = None
    dialect: str = "mamba-ssm"


def save(
    folder: str | os.PathLike[str],
    config: ModelConfig,
    parameters: Parameters,
    tokenizer: Tokenizer | None,
    dialect: str = "mamba-ssm",
    stop_ids: Sequence[int] = (),
    inherited: Inherited | None = None,
    add: Callable[[Path], None] = lambda staging: None,
) -> None:
    """Without `stop_ids`, generation is to stop at the tokenizer's end of text. `add` may write further files."""
    dialect, path = schema.convert(Dialect, dialect, "dialect"), Path(os.path.expanduser(path_text(folder, "folder")))
    if not stop_ids and tokenizer and tokenizer.end_of_text is not None:
        stop_ids = [tokenizer.end_of_text]
    inherited = inherited or Inherited()
    old_keys = {key: value for key, value in inherited.transformers_keys.items() if key not in OUTDATED}
    keys, ends = configs.write(config, dialect, old_keys), {"eos_token_id": list(stop_ids) or None}
    generation = inherited.generation | ends
    if parameters.layouts:
        if dialect != "mamba-ssm":
            raise MambaError(f"the dialect {dialect!r} cannot express quantised weights; 'mamba-ssm' can")
        keys[quantized.KEY] = quantized.own_keys(next(iter(parameters.layouts.values())).format)
    if dialect == "transformers":
        # transformers' defaults for these ids belong to other tokenizers.
        keys = (
            {"bos_token_id": None, "pad_token_id": None} | ends | keys | {"dtype": parameters.dtype_of(EMBEDDING).name}
        )
        if spare_rows := range(config.vocab_size, config.padded_vocab_size):
            generation["suppress_tokens"] = list(spare_rows)

    weights_name = weights.TORCH if dialect == "mamba-ssm-bin" else weights.SAFETENSORS
    for other in weights.ENTRY_FILES:
        if other != weights_name and os.path.exists(path / other):
            raise MambaError(f"{path / other} would be left with the old weights: save to another folder")
    apart = [name for name in parameters.layouts if parameters.entries[name].format.factors]
    if not apart and os.path.exists(path / adapter.CONFIG):
        raise MambaError(f"{path / adapter.CONFIG} would be applied to the new weights: save to another folder")
    companions = [TRANSFORMERS_CONFIG, TRAINER_SETTINGS, *(tokenizer_files.NAMES if tokenizer else ())]
    with blame(path), _staging(path, companions) as staging:
        if parameters.layouts:
            _write_quantized(staging / weights_name, parameters)
        elif dialect == "mamba-ssm-bin":
            _write_torch(staging / weights_name, parameters)
        else:
            _write_safetensors(staging / weights_name, parameters, config, families.family_of(keys).tensors)
        if apart:
            adapter.write(staging, config, parameters, {}, apart)
        write_json(staging / "config.json", keys)
        write_json(staging / GENERATION_CONFIG, generation)
        if old_keys and dialect != "transformers":
            write_json(staging / TRANSFORMERS_CONFIG, old_keys)
        if tokenizer:
            tokenizer.save(staging)
        add(staging)


def save_adapter(
    folder: str | os.PathLike[str],
    config: ModelConfig,
    parameters: Parameters,
    base: Base,
    inherited: Inherited | None = None,
    tokenizer: Tokenizer | None = None,
    stop_ids: Sequence[int] = (),
) -> None:
    """LoRA's matrices, and whatever else learns. Give a `tokenizer` if it is not that of the base."""
    path, names = Path(os.path.expanduser(path_text(folder, "folder"))), Family.tensors
    if any(os.path.exists(path / name) for name in weights.ENTRY_FILES):
        raise MambaError(f"{str(path)!r} holds a model, to which the adapter would be applied: save to another folder")
    if base.dialect == "transformers" and inherited:
        names = families.family_of(inherited.transformers_keys).tensors
    chosen = [name for name, entry in parameters.entries.items() if entry.format.factors or name in parameters.learned]
    with blame(path), _staging(path, [GENERATION_CONFIG, *tokenizer_files.NAMES]) as staging:
        adapter.write(staging, config, parameters, names, chosen, base.name)
        if tokenizer:
            tokenizer.save(staging)
            write_json(staging / GENERATION_CONFIG, {"eos_token_id": list(stop_ids) or None})


def _in_buffer_order(parameters: Parameters) -> list[str]:
    """Wide types come first, which keeps every tensor of a file aligned."""
    return sorted(parameters.entries, key=lambda name: parameters.entries[name].offset)


def _write_torch(path: Path, parameters: Parameters) -> None:
    sources = {name: name for name in _in_buffer_order(parameters)}
    torch_file.write(path, {HEAD: EMBEDDING} | sources, parameters.read)  # mamba-ssm wants a tied head too


def _write_safetensors(path: Path, parameters: Parameters, config: ModelConfig, names: TensorNames) -> None:
    entries = parameters.entries
    spans = {
        name: tensor_names.spans_of(name, entries[name].shape, config, names) for name in _in_buffer_order(parameters)
    }
    shapes = {span.name: span.shape for own in spans.values() for span in own}
    owners = {span.name: name for name, own in spans.items() for span in own}
    unwritten: dict[str, np.ndarray] = {}  # parts of the parameter that was read last

    def values_of(theirs: str) -> np.ndarray:
        if theirs not in unwritten:
            unwritten.update(tensor_names.split(parameters.read(owners[theirs]), spans[owners[theirs]]))
        return unwritten.pop(theirs)

    safetensors_file.write(path, shapes, values_of)


def _write_quantized(path: Path, parameters: Parameters) -> None:
    shapes: dict[str, Shape] = {}
    read = functools.lru_cache(1)(parameters.read)
    for name, shape in parameters.shapes.items():
        if layout := parameters.layouts.get(name):
            shapes |= {name.removesuffix("weight") + part: each for part, each in quantized.own_shapes(layout).items()}
        else:
            shapes[name] = shape

    def values_of(name: str) -> np.ndarray:
        layer, _, part = name.rpartition(".")
        return read(name) if name in parameters.entries else quantized.own_part(read(f"{layer}.weight"), part)

    safetensors_file.write(path, shapes, values_of)


@contextlib.contextmanager
def _staging(folder: Path, companions: Sequence[str]) -> Iterator[Path]:
    """A place for new files. Once all are on the disk, each replaces its namesake in `folder`, the config last.

    Any of `companions` that gets no new file belonged to the model that was there before, and is deleted.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{STAGING_PREFIX}*"):  # of a save that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
        yield Path(staging)
        paths = sorted(Path(staging).iterdir(), key=lambda path: path.name == "config.json")
        for path in paths:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for name in set(companions) - {path.name for path in paths}:
            (folder / name).unlink(missing_ok=True)
        for path in paths:
            path.replace(folder / path.name)
