"""One checkpoint: a model folder, plus all else that the next step depends on."""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from mamba_rt import checkpoint, schema
from mamba_rt.errors import MambaError
from mamba_rt.ops.runtime import Tensor
from mamba_rt.training.config import RunConfig, dotted, plain
from mamba_rt.training.learner import Learner
from mamba_rt.training.reading import parse
from mamba_rt.training.recipe import Recipe

VERSION = 1
PROGRESS, CONFIG, TENSORS = OWN_FILES = "progress.json", "config.yaml", "training.npz"
# With a change to a key that starts like this, it would be another run.
FIXED = ("model.", "seed", "data.val_fraction", "train.batch_size", "train.seq_len", "train.accumulate", "train.carry")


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


def write(folder: Path, recipe: Recipe, learner: Learner, progress: Progress) -> None:
    """Refuses values that are not finite."""
    ops, parameters = learner.ops, learner.network.parameters

    def checked(name: str, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise MambaError(f"step {progress.step}: {name} is not finite, so it was not saved; try a lower 'optim.lr'")
        return values

    for name in parameters.entries:
        checked(name, parameters.read(name))
    checkpoint.save(folder, learner.config.model, parameters, recipe.tokenizer, stop_ids=recipe.stop_ids)
    with zipfile.ZipFile(folder / TENSORS, "w") as archive:
        for name, tensor in _tensors(learner):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, checked(name, ops.read(tensor)), allow_pickle=False)
    (folder / CONFIG).write_text(config_text(learner.config))
    (folder / PROGRESS).write_text(json.dumps({"format_version": VERSION, **vars(progress)}, indent=2) + "\n")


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
            found.append(f"{key!r} was {before[key]} and is now {value}")
            if key.startswith(FIXED) and key != "model.dropout":
                raise MambaError(f"cannot resume: {found[-1]}; for a new run from these weights, use init={folder}")
    return found


def restore(folder: Path, learner: Learner) -> None:
    ops, optimizer = learner.ops, learner.optimizer
    try:
        checkpoint.Checkpoint(folder).load_into(learner.network.parameters)
    except MambaError as error:
        raise MambaError(f"{error}; delete {str(folder)!r} to resume from the checkpoint before") from None
    optimizer.reset()
    try:
        with zipfile.ZipFile(folder / TENSORS) as archive:
            for name, tensor in _tensors(learner):
                if name == "loss_scale" and "loss_scale.npy" not in archive.namelist():
                    continue  # the run was not in f16 before
                with archive.open(f"{name}.npy") as file:
                    values = np.lib.format.read_array(file, allow_pickle=False)
                if values.shape != tuple(tensor.shape):
                    raise ValueError(f"{name} has the shape {values.shape}")
                ops.write(tensor, values)
    except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise _damaged(folder, TENSORS, error) from None


def _tensors(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """By the parameters' names, so that the file does not depend on how the flat buffers are laid out."""
    optimizer = learner.optimizer
    yield "status", optimizer.status
    if optimizer.scales_loss:
        yield "loss_scale", optimizer.loss_scale
    if learner.carried is not None:
        yield "carried_state", learner.carried
    for name, entry in learner.network.parameters.entries.items():
        yield f"{name}.mean", entry.view(optimizer.moments[0])
        yield f"{name}.square", entry.view(optimizer.moments[1])


def _damaged(folder: Path, name: str, error: Exception) -> MambaError:
    return MambaError(f"{str(folder / name)!r} is damaged ({error}); delete its folder to resume from the one before")
