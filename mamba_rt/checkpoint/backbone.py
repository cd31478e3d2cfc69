"""A saved backbone: one safetensors file, with the settings in its header."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from mamba_rt.checkpoint import safetensors_file
from mamba_rt.checkpoint.table_spec import TableSpec
from mamba_rt.nn.config import ModelConfig
from mamba_rt.optim.config import OptimConfig
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import parse_json, path_text
from mamba_rt.utils.schema import Count, Seed

FORMAT, VERSION = "mamba-rt backbone", 1
BACKBONE = "backbone.safetensors"  # its name in a run's folder


@dataclass(frozen=True)
class Settings:
    model: ModelConfig
    inputs: Count | None
    outputs: Count | None
    capacity: Count | None
    optim: OptimConfig
    seed: Seed
    table: TableSpec | None = None  # if it was trained on one

    def __post_init__(self) -> None:
        if self.table:
            self.table.check(self.inputs, self.outputs)


def file_of(source: str | os.PathLike[str]) -> Path:
    """A saved backbone, or the one in a run's folder."""
    path = Path(path_text(source, "path")).expanduser()
    return path / BACKBONE if path.is_dir() else path


def write(path: Path, settings: Settings, tensors: Mapping[str, np.ndarray]) -> None:
    if path.is_dir():
        raise MambaError("is a folder, and a backbone is saved as one file")
    keys = dataclasses.asdict(settings)
    if not settings.table:
        del keys["table"]  # which version 0.1 does not know
    header = {"format": FORMAT, "format_version": str(VERSION), "settings": json.dumps(keys)}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors_file.save(path, tensors, header)


def read(path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    if not path.is_file():
        is_language_model = path.name == BACKBONE and path.with_name("config.json").is_file()
        raise MambaError("there is no such file" + (": the folder holds a language model" if is_language_model else ""))
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
    except SafetensorError:
        raise MambaError("damaged, or not a saved backbone") from None
    if header.get("format") != FORMAT:
        raise MambaError("not a saved backbone")
    if (version := schema.convert(schema.Count, header.get("format_version"), "format_version")) > VERSION:
        raise MambaError(f"format version {version} is newer than this release reads ({VERSION}): upgrade it")
    return schema.build(Settings, parse_json(header.get("settings", "").encode())), safetensors_file.read(path)
