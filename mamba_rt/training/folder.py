"""A run's folder. Whenever the process dies, it holds whole checkpoints and nothing that blocks `--resume`."""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mamba_rt.checkpoint.backbone import BACKBONE
from mamba_rt.training import snapshot
from mamba_rt.training.config_file import bare_name
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.snapshot import Progress
from mamba_rt.training.step import TrainStep
from mamba_rt.utils import disk
from mamba_rt.utils.errors import MambaError

LOCK = ".lock"


def default_out(config_name: str, resume: bool) -> str:
    """The first of runs/name, runs/name-2, ... that is free, or to resume, the last that is taken."""
    stem = os.path.join("runs", bare_name(config_name))
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    taken = list(itertools.takewhile(os.path.lexists, names))
    if not taken:
        return stem
    return taken[-1] if resume else f"{stem}-{len(taken) + 1}"


class RunFolder:
    """The folder as the main rank sees it. Only that rank writes."""

    def __init__(self, path: str, resume: bool) -> None:
        """Checks that the folder may be used, and makes nothing."""
        self.path, self.name, self.resume = Path(path).expanduser(), repr(path), resume
        self.metrics = self.path / "metrics.jsonl"
        self._check()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.path.glob("checkpoints/*") if re.fullmatch(r"step-\d{10}", path.name))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                held = stack.enter_context(disk.locked(self.path / LOCK, wait=False))
            except BlockingIOError:
                raise MambaError(f"another run is using {self.name} now") from None
            if not held:
                print(f"note: the file system of {self.name} has no locks, so see to it that only one run uses it")
            self._check()
            yield

    def begin(self, train_step: TrainStep, progress: Progress) -> None:
        """Drops the metrics logged after the checkpoint, and finishes a save that a crash interrupted."""
        with self._writing():
            with disk.replacing(self.path / snapshot.CONFIG) as partial:
                partial.write_text(snapshot.config_text(train_step.config))
            with self.metrics.open("ab") as file:
                file.truncate(min(progress.metrics_bytes, file.tell()))
            if progress.step:
                self._settle(progress, train_step.config.train.keep_checkpoints)

    def log(self, record: dict[str, Any]) -> None:
        with self._writing(), self.metrics.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics.read_bytes().splitlines()]

    def save(self, recipe: Recipe, train_step: TrainStep, progress: Progress) -> None:
        with self._writing():
            with self.metrics.open("ab") as file:
                os.fsync(file.fileno())
                progress.metrics_bytes = file.tell()
            (self.path / "checkpoints").mkdir(exist_ok=True)
            with disk.replacing(self.path / "checkpoints" / f"step-{progress.step:010}") as partial:
                snapshot.write(partial, recipe, train_step, progress)
            self._settle(progress, train_step.config.train.keep_checkpoints)

    def _settle(self, progress: Progress, keep: int) -> None:
        """Makes the newest checkpoint the folder's model, and perhaps the best, and drops old ones."""
        checkpoints = self.checkpoints()
        for home in [self.path, self.path / "best"] if progress.best_step == progress.step else [self.path]:
            for file in checkpoints[-1].rglob("*"):
                if file.name not in snapshot.OWN_FILES and file.is_file():
                    link = home / file.relative_to(checkpoints[-1])
                    link.parent.mkdir(parents=True, exist_ok=True)
                    with disk.replacing(link) as partial:
                        try:
                            partial.hardlink_to(file)
                        except OSError:  # not every file system has links
                            shutil.copyfile(file, partial)
        for old in [*self.path.glob(f"checkpoints/step-*{disk.PARTIAL}"), *checkpoints[:-keep]]:
            disk.discard(old)

    def _check(self) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise MambaError(f"'out' cannot be {self.name}: {str(nearest)!r} is not a folder that can be written to")
        names = {path.name for path in self.path.glob("*")} - {LOCK, snapshot.CONFIG + disk.PARTIAL}
        is_run = snapshot.CONFIG in names and (self.path / LOCK).exists() and not names & {"config.json", BACKBONE}
        is_run = is_run or bool(self.checkpoints())
        if names and not is_run:
            raise MambaError(f"{self.name} is not empty and holds no run to resume: choose another 'out'")
        if names and not self.resume:
            raise MambaError(f"{self.name} already holds a run: pass --resume to continue it, or choose another 'out'")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "its checkpoints are whole, so put that right and pass --resume"
            raise MambaError(f"cannot write to {self.name} ({error.strerror or error}): {advice}") from None


class FollowedFolder(RunFolder):
    """The folder as the other ranks see it. They only read, and send the main rank their part of a checkpoint."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def begin(self, train_step: TrainStep, progress: Progress) -> None:
        pass

    def log(self, record: dict[str, Any]) -> None:
        pass

    def save(self, recipe: Recipe, train_step: TrainStep, progress: Progress) -> None:
        snapshot.contribute(train_step)
