"""One checkpoint: a model folder, plus all else that the next step depends on."""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.nn.cache import StateLayout
from mamba_rt.nn.parameters import Entry, Parameters
from mamba_rt.training.config import RunConfig, dotted, plain
from mamba_rt.training.config_file import parse
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.step import TrainStep
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

VERSION = 2
PROGRESS, CONFIG, TENSORS = OWN_FILES = "progress.json", "config.yaml", "training.npz"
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
FIXED += ("finetune.", "head.", "optim.method")
NOTES = {"train.batch_size": ", for all ranks together"}


@dataclass
class Progress:
    data_digest: str
    step: int = 0
    elapsed: float = 0.0
    metrics_bytes: int = 0
    best_step: int = 0
    best_loss: float | None = None


class Stored(NamedTuple):
    """An array of training.npz, and what this rank has of it."""

    name: str
    shape: tuple[int, ...]
    tensor: Tensor
    first: int | None = None  # the element that the tensor starts at, unless every rank has them all

    def read(self, train_step: TrainStep) -> list[np.ndarray]:
        """In parts. The leader gets all of them."""
        part = train_step.ops.read(self.tensor).ravel()
        return [part] if self.first is None else train_step.group.gather(part)

    def write(self, train_step: TrainStep, values: np.ndarray) -> None:
        train_step.ops.write(self.tensor, values.ravel()[self.first :][: self.tensor.size])


def config_text(config: RunConfig) -> str:
    return yaml.safe_dump(plain(config), sort_keys=False, default_flow_style=False)


def write(folder: Path, recipe: Recipe, train_step: TrainStep, progress: Progress) -> None:
    """Refuses values that are not finite."""
    parameters = train_step.network.parameters
    train_step.optimizer.gather_masters()

    def checked(name: str, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise MambaError(f"step {progress.step}: {name} is not finite, so it was not saved; try a lower 'optim.lr'")
        return values

    for name in parameters.entries:
        checked(name, parameters.read(name))
    recipe.save_model(folder, parameters)
    with zipfile.ZipFile(folder / TENSORS, "w") as archive:

        def add(name: str, values: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, checked(name, values), allow_pickle=False)

        for stored in _stored(train_step):
            add(stored.name, np.concatenate(stored.read(train_step)).reshape(stored.shape))
        for name in _unmerged(parameters):
            add(name, parameters.read(name, merged=False))
    (folder / CONFIG).write_text(config_text(train_step.config))
    (folder / PROGRESS).write_text(json.dumps({"format_version": VERSION, **vars(progress)}, indent=2) + "\n")


def contribute(train_step: TrainStep) -> None:
    """What the other ranks do while the leader is in `write`."""
    train_step.optimizer.gather_masters()
    for stored in _stored(train_step):
        stored.read(train_step)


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
            if key.startswith(FIXED) and key != "model.dropout":
                raise MambaError(f"cannot resume: {found[-1]}; for a new run from these weights, use init={folder}")
    return found


def restore(folder: Path, recipe: Recipe, train_step: TrainStep) -> None:
    parameters = train_step.network.parameters
    try:
        recipe.source(folder).load_into(parameters)
    except MambaError as error:
        raise MambaError(f"{error}; delete {str(folder)!r} to resume from the checkpoint before") from None
    train_step.optimizer.reset()
    try:
        with zipfile.ZipFile(folder / TENSORS) as archive:
            for stored in _stored(train_step):
                if stored.name == "loss_scale" and "loss_scale.npy" not in archive.namelist():
                    continue  # the run was not in f16 before
                values = _array(archive, stored.name)
                if stored.name == "carried_state":
                    values = _compact(values, train_step.network.stack.layout)
                stored.write(train_step, _shaped(stored.name, values, stored.shape))
            for name, entry in _unmerged(parameters).items():
                parameters.write(name, _shaped(name, _array(archive, name), entry.shape))
    except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise _damaged(folder, TENSORS, error) from None


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _shaped(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise ValueError(f"{name} has the shape {values.shape}")
    return values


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


def _unmerged(parameters: Parameters) -> dict[str, Entry]:
    """The model folder holds LoRA's matrices merged, which cannot be undone exactly."""
    return {name: entry for name, entry in parameters.entries.items() if entry.format.factors} | parameters.adapters


def _stored(train_step: TrainStep) -> Iterator[Stored]:
    """By the parameters' names, so that the file depends on neither the flat buffers' layout nor the ranks."""
    optimizer = train_step.optimizer
    yield Stored("status", optimizer.status.shape, optimizer.status)
    if optimizer.scales_loss:
        yield Stored("loss_scale", (1,), optimizer.loss_scale)
    if train_step.carried is not None:
        shape = train_step.config.train.batch_size, train_step.carried.shape[1]
        yield Stored("carried_state", shape, train_step.carried, train_step.rows.start * shape[1])
    for name, entry in train_step.network.parameters.learned.items():
        moments, first = optimizer.moments_of(entry)
        for row, moment in enumerate(["mean", "square"]):
            yield Stored(f"{name}.{moment}", entry.parameter.grad.shape, moments[row], first)


def _damaged(folder: Path, name: str, error: Exception) -> MambaError:
    return MambaError(f"{str(folder / name)!r} is damaged ({error}); delete its folder to resume from the one before")
