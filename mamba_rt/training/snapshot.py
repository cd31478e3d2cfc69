"""One checkpoint: a model folder, plus all else that the next step depends on."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from mamba_rt.nn.cache import StateLayout
from mamba_rt.training import archive
from mamba_rt.training.config import RunConfig, dotted, plain
from mamba_rt.training.config_file import parse
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.step import TrainStep
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

VERSION = 2
PROGRESS, CONFIG, TENSORS = OWN_FILES = "progress.json", "config.yaml", archive.NAME
# With a change to a key that starts like this, it would be another run.
FIXED: tuple[str, ...] = (
    "model.",
    "seed",
    "data.val_fraction",
    "train.batch_size",
    "train.seq_len",
    "train.accumulate",
    "train.carry",
)
FIXED += ("finetune.", "head.", "optim.method", "data.weights", "data.packing")
NOTES = {"train.batch_size": ", for all ranks together"}


@dataclass
class Progress:
    data_digest: str
    step: int = 0
    elapsed: float = 0.0
    metrics_bytes: int = 0
    best_step: int = 0
    best_loss: float | None = None


def config_text(config: RunConfig) -> str:
    return yaml.safe_dump(plain(config), sort_keys=False, default_flow_style=False)


def write(folder: Path, recipe: Recipe, train_step: TrainStep, progress: Progress) -> None:
    """Refuses values that are not finite."""
    folder.mkdir()
    try:
        _archive(train_step).write(folder)
    except archive.NotFinite as error:
        raise MambaError(f"step {progress.step}: {error}") from None
    recipe.save_model(folder, train_step.network.parameters)
    (folder / CONFIG).write_text(config_text(train_step.config))
    (folder / PROGRESS).write_text(json.dumps({"format_version": VERSION, **vars(progress)}, indent=2) + "\n")


def contribute(train_step: TrainStep) -> None:
    """What the other ranks do while the leader is in `write`."""
    _archive(train_step).contribute()


def read_progress(folder: Path) -> Progress:
    try:
        values = dict(json.loads((folder / PROGRESS).read_bytes()))
        version = schema.convert(int, values.pop("format_version", None), "format_version")
        if version <= VERSION:
            return schema.build(Progress, values)
    except (ValueError, TypeError, OSError, RecursionError) as error:
        raise _damaged(folder, PROGRESS, error) from None
    raise MambaError(f"{str(folder / PROGRESS)!r} has format_version {version}, which needs a newer mamba-rt")


def changes(folder: Path, config: RunConfig) -> list[str]:
    """How `config` differs from the checkpoint's. Refuses a difference that the run cannot continue with."""
    try:
        before = dotted(plain(schema.build(RunConfig, parse((folder / CONFIG).read_bytes(), CONFIG))))
    except (MambaError, OSError) as error:
        raise _damaged(folder, CONFIG, error) from None
    found = []
    for key, value in dotted(plain(config)).items():
        if value != before[key] and key != "out":
            found.append(f"{key!r} was {before[key]} and is now {value}" + NOTES.get(key, ""))
            is_reference = key == "init" and config.dpo.beta
            if is_reference or (key.startswith(FIXED) and key != "model.dropout"):
                raise MambaError(f"cannot resume: {found[-1]}; for a new run from these weights, use init={folder}")
    return found


def restore(folder: Path, recipe: Recipe, train_step: TrainStep) -> None:
    parameters = train_step.network.parameters
    try:
        recipe.source(folder).load_into(parameters)
    except MambaError as error:
        raise MambaError(f"{error}; delete {str(folder)!r} to resume from the checkpoint before") from None
    try:
        _archive(train_step).restore(folder)
    except archive.DAMAGE as error:
        raise _damaged(folder, TENSORS, error) from None


def _archive(train_step: TrainStep) -> archive.Archive:
    extra = []
    if (carried := train_step.carried) is not None:
        shape = train_step.config.train.batch_size, carried.shape[1]
        compact = functools.partial(_compact, layout=train_step.network.stack.layout)
        extra.append(archive.Stored("carried_state", shape, carried, train_step.rows.start * shape[1], compact))
    return archive.Archive(train_step.optimizer, train_step.group, extra)


def _compact(states: np.ndarray, layout: StateLayout) -> np.ndarray:
    """In version 1, each Mamba-2 block's state is followed by unused room, equally wide in all of them."""
    widths, has_room = (
        layout.widths(compact=True),
        np.array(["conv" in spec and "pending" in spec for spec in layout.specs]),
    )
    if not has_room.any():
        return states
    room = (states.shape[-1] - sum(widths)) // has_room.sum()
    starts = np.cumsum([0, *(widths + np.where(has_room, room, 0))])[:-1]
    return np.concatenate(
        [states[..., start : start + width] for start, width in zip(starts, widths, strict=True)], axis=-1
    )


def _damaged(folder: Path, name: str, error: Exception) -> MambaError:
    return MambaError(f"{str(folder / name)!r} is damaged ({error}); delete its folder to resume from the one before")
