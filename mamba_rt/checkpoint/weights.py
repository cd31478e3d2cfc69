"""Finds a folder's weights, in one file or in shards, and maps their tensors into memory."""

import mmap
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mamba_rt.checkpoint import safetensors_file, torch_file
from mamba_rt.checkpoint.hub import Folder
from mamba_rt.utils import signatures
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, read_json

EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"
SAFETENSORS, TORCH = "model.safetensors", "pytorch_model.bin"
# A folder may hold the same weights several times over. The first of these that it has is read.
ENTRY_FILES = SAFETENSORS, f"{SAFETENSORS}.index.json", "consolidated.safetensors", TORCH, f"{TORCH}.index.json"
# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to the names below them.
WRAPPERS = "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
OWNER = re.compile(r"^(\w+\.)*?(?=backbone\.|lm_head\.)")  # the attribute in which a user's own module kept the model


@dataclass(frozen=True)
class LowRank:
    """An adapter's scale * up @ down."""

    up: np.ndarray
    down: np.ndarray
    scale: float
    origin: "Stored"  # one of the two, for messages


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str  # as the file spells it
    values: Any  # a view of its memory map, or a `Packed` matrix
    pages: mmap.mmap  # that map
    terms: tuple[LowRank, ...] = ()  # that adapters add to it

    def refusal(self, fault: str) -> MambaError:
        return MambaError(f"{self.path}: tensor {self.name!r} {fault}")

    def release(self) -> None:
        """Gives back the file's pages that were read, which count as this process's memory until then."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.pages.madvise(mmap.MADV_DONTNEED)


def files_of(folder: Folder, entry: Path) -> list[Path]:
    """`entry` itself, or the shards that it lists."""
    if entry.suffix != ".json":
        return [entry]
    homes = read_json(entry).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise MambaError(f"{entry}: 'weight_map' must map each tensor to a file")
    shards = []
    for name in sorted(set(homes.values())):
        if Path(name).name != name or not (shard := folder(name)):
            raise MambaError(f"{entry}: the shard {name!r} is not in this folder")
        shards.append(shard)
    return shards


def map_tensors(paths: list[Path]) -> dict[str, Stored]:
    """By `key_of` their names. Reads only the headers."""
    tensors: dict[str, Stored] = {}
    for path in paths:
        for name, values in _map_file(path).items():
            stored = Stored(path, name, values, _map_behind(values))
            if tensors.setdefault(key_of(name), stored) is not stored:
                raise stored.refusal("is stored twice")
    return tensors


def key_of(name: str) -> str:
    """A tensor's name without what varies between files of one family."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    name = OWNER.sub("", name).removeprefix("model.").removeprefix("backbone.")
    return "embedding.weight" if name == "embeddings.weight" else name


def _map_behind(view: Any) -> mmap.mmap:
    while not isinstance(view, mmap.mmap):
        view = view.obj if isinstance(view, memoryview) else view.base
    return view


def _map_file(path: Path) -> dict[str, np.ndarray]:
    with blame(path), path.open("rb") as file:
        if not (start := file.read(64)):
            raise MambaError("empty")
        signatures.refuse_lfs_pointer(start)
        return (safetensors_file if path.suffix == ".safetensors" else torch_file).read(path)
