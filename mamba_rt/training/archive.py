"""training.npz: what training keeps on the device beside the weights of a model folder."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.distributed.group import ALONE, ProcessGroup
from mamba_rt.nn.parameters import Entry, Parameters
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.utils.errors import MambaError

NAME = "training.npz"
DAMAGE = ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile  # what `restore` raises for a damaged file


class Stored(NamedTuple):
    """An array of the file, and what this rank has of it."""

    name: str
    shape: tuple[int, ...]
    tensor: Tensor
    first: int | None = None  # the element that the tensor starts at, unless every rank has them all
    migrate: Callable[[np.ndarray], np.ndarray] = np.asarray  # from the form that an earlier release stored


class Archive:
    """Arrays go by the parameters' names, so the file depends on neither the flat buffers' layout nor the ranks."""

    def __init__(self, optimizer: Optimizer, group: ProcessGroup = ALONE, extra: Iterable[Stored] = ()) -> None:
        self.optimizer, self.parameters, self.ops = optimizer, optimizer.parameters, optimizer.ops
        self.group, self.extra = group, list(extra)

    def write(self, folder: Path) -> None:
        """Refuses values that are not finite."""
        self.optimizer.gather_masters()
        for name in self.parameters.learned:
            _finite(name, self.parameters.read(name, merged=False))
        with zipfile.ZipFile(folder / NAME, "w") as archive:

            def add(name: str, values: np.ndarray) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, _finite(name, values), allow_pickle=False)

            for stored in self._stored():
                add(stored.name, np.concatenate(self._read(stored)).reshape(stored.shape))
            for name in _unmerged(self.parameters):
                add(name, self.parameters.read(name, merged=False))

    def contribute(self) -> None:
        """What the other ranks do while the main rank is in `write`."""
        self.optimizer.gather_masters()
        for stored in self._stored():
            self._read(stored)

    def restore(self, folder: Path) -> None:
        """Comes after the folder's weights are loaded."""
        self.optimizer.reset()
        with zipfile.ZipFile(folder / NAME) as archive:
            for stored in self._stored():
                if stored.name == "loss_scale" and "loss_scale.npy" not in archive.namelist():
                    continue  # the run was not in f16 before
                values = _shaped(stored.name, stored.migrate(_array(archive, stored.name)), stored.shape)
                self.ops.write(stored.tensor, values.ravel()[stored.first :][: stored.tensor.size])
            for name, entry in _unmerged(self.parameters).items():
                self.parameters.write(name, _shaped(name, _array(archive, name), entry.shape))

    def _read(self, stored: Stored) -> list[np.ndarray]:
        """In parts. The main rank gets all of them."""
        part = self.ops.read(stored.tensor).ravel()
        return [part] if stored.first is None else self.group.gather(part)

    def _stored(self) -> Iterator[Stored]:
        optimizer = self.optimizer
        yield Stored("status", optimizer.status.shape, optimizer.status)
        if optimizer.scales_loss:
            yield Stored("loss_scale", (1,), optimizer.loss_scale)
        yield from self.extra
        for name, entry in self.parameters.learned.items():
            moments, first = optimizer.moments_of(entry)
            for row, moment in enumerate(["mean", "square"]):
                yield Stored(f"{name}.{moment}", entry.parameter.grad.shape, moments[row], first)


class NotFinite(MambaError):
    pass


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotFinite(f"{name} is not finite, so it was not saved; try a lower 'optim.lr'")
    return values


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _shaped(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise ValueError(f"{name} has the shape {values.shape}")
    return values


def _unmerged(parameters: Parameters) -> dict[str, Entry]:
    """The model folder holds LoRA's matrices merged, which cannot be undone exactly."""
    adapted = {name: entry for name, entry in parameters.entries.items() if entry.format.factors}
    return {name: entry for name, entry in adapted.items() if name not in parameters.layouts} | parameters.adapters
