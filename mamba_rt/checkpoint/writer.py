"""Writes a model folder."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mamba_rt.checkpoint import configs, quantized, safetensors_file, torch_file, weights
from mamba_rt.checkpoint.families import mamba_hf, mamba_ssm
from mamba_rt.checkpoint.keys import Keys
from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.checkpoint.weights import EMBEDDING, HEAD
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Parameters, Shape
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, path_text, write_json

Dialect = Literal["mamba-ssm", "mamba-ssm-bin", "transformers"]
STAGING_PREFIX = ".saving-"


def save(
    folder: str | os.PathLike[str],
    config: ModelConfig,
    parameters: Parameters,
    tokenizer: Tokenizer | None,
    dialect: str = "mamba-ssm",
    stop_ids: Sequence[int] = (),
) -> None:
    """Without `stop_ids`, generation is to stop at the tokenizer's end of text."""
    dialect, path = schema.convert(Dialect, dialect, "dialect"), Path(os.path.expanduser(path_text(folder, "folder")))
    if not stop_ids and tokenizer and tokenizer.end_of_text is not None:
        stop_ids = [tokenizer.end_of_text]
    keys, generation = _config_keys(config, dialect), {"eos_token_id": list(stop_ids) or None}
    if parameters.layouts:
        if dialect != "mamba-ssm":
            raise MambaError(f"the dialect {dialect!r} cannot express quantised weights; 'mamba-ssm' can")
        keys[quantized.KEY] = quantized.own_keys(next(iter(parameters.layouts.values())).format)
    if dialect == "transformers":
        keys |= generation | {"bos_token_id": None, "pad_token_id": None}  # its defaults belong to other tokenizers
        generation["suppress_tokens"] = list(range(config.vocab_size, config.padded_vocab_size)) or None

    weights_name = weights.TORCH if dialect == "mamba-ssm-bin" else weights.SAFETENSORS
    for other in weights.ENTRY_FILES:
        if other != weights_name and os.path.exists(path / other):
            raise MambaError(f"{path / other} would be left with the old weights: save to another folder")
    with blame(path), _staging(path) as staging:
        if parameters.layouts:
            _write_quantized(staging / weights_name, parameters)
        else:
            _write_weights(staging / weights_name, parameters, dialect)
        write_json(staging / "config.json", keys)
        write_json(staging / "generation_config.json", generation)
        if tokenizer:
            tokenizer.save(staging)


def _config_keys(config: ModelConfig, dialect: str) -> Keys:
    """The dialects that exist for another program's sake refuse a model which that program would get wrong."""
    if config.is_dragon:
        if dialect != "mamba-ssm":
            raise MambaError(f"the dialect {dialect!r} cannot express 'dragon' layers; the default one can")
        return configs.write_dragon(config)
    keys = (mamba_hf if dialect == "transformers" else mamba_ssm).write(config)
    left_out = configs.left_out(config, keys)
    if dialect == "transformers" and config.vocab_size == config.padded_vocab_size:
        left_out.pop("pad_vocab_size_multiple", None)
    for name, value in left_out.items():
        if dialect != "mamba-ssm" and name not in ("vocab_size", "pad_vocab_size_multiple"):
            option = f"{name}.{next(iter(value))}" if isinstance(value, dict) else name
            raise MambaError(f"the dialect {dialect!r} cannot express this model's {option!r}; 'mamba-ssm' can")
    return configs.with_own(keys, left_out)


def _write_weights(path: Path, parameters: Parameters, dialect: str) -> None:
    # In the order of the flat buffers, wide types first, which keeps every tensor aligned.
    sources = {name: name for name in sorted(parameters.entries, key=lambda name: parameters.entries[name].offset)}
    if dialect == "mamba-ssm-bin":
        torch_file.write(path, {HEAD: EMBEDDING} | sources, parameters.read)  # mamba-ssm wants a tied head too
        return
    if dialect == "transformers":
        sources = {weights.TRANSFORMERS_EMBEDDING if name == EMBEDDING else name: name for name in sources}
    shapes = {name: parameters.entries[source].shape for name, source in sources.items()}
    safetensors_file.write(path, shapes, lambda name: parameters.read(sources[name]))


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
def _staging(folder: Path) -> Iterator[Path]:
    """A place for new files. Once all are on the disk, each replaces its namesake in `folder`, the config last."""
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{STAGING_PREFIX}*"):  # of a save that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
        yield Path(staging)
        paths = sorted(Path(staging).iterdir(), key=lambda path: path.name == "config.json")
        for path in paths:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in paths:
            path.replace(folder / path.name)
