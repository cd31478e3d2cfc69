"""Joins the ranks that `mpirun`, `srun` or PALS's `mpiexec` started, and sees to it that they end together."""

import contextlib
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

from mamba_rt import backends
from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.collectives import Collectives
from mamba_rt.distributed.group import ALONE, ProcessGroup, Value
from mamba_rt.utils.errors import MambaError

# The variables that hold the number of ranks and this one's place on its machine, and the fewest ranks that count.
LAUNCHERS = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", 1),
    ("PMI_SIZE", "MPI_LOCALRANKID", 1),
    ("PMI_SIZE", "PALS_LOCAL_RANKID", 0),  # PALS does not always give the number
    ("SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", 2),  # srun also starts ordinary jobs
]
MAX_GPUS = 32  # in a machine
GRACE_SECONDS = 2.0  # that a failed rank waits to see whether all have failed
GATHER_BYTES = 1 << 28  # from all ranks together in one call: MPI counts bytes in 32-bit integers
PULSE_SECONDS, MAX_MISSED = 1.0, 120


@contextlib.contextmanager
def joined() -> Iterator[ProcessGroup]:
    if backends.under_torchrun() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise MambaError("the ranks of a training run talk through MPI: start them with mpirun or srun, not torchrun")
    for size, place, fewest in LAUNCHERS:
        if place in os.environ and (launched := int(os.environ.get(size, 0))) >= fewest:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu_order(int(os.environ[place]))  # before MPI, which may start CUDA
            group = MpiGroup(launched)
            with group.together():
                yield group
            return
    yield ALONE


def gpu_order(place: int) -> str:
    """Puts this rank's GPU first. The rest stay visible for NCCL; CUDA reads as far as the first that is missing."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(MAX_GPUS)))).split(",")
    return ",".join([gpus.pop(place % len(gpus)), *gpus])


class MpiGroup(ProcessGroup):
    def __init__(self, launched: int) -> None:
        """`launched` is the number of ranks according to the launcher, or 0 if it does not say."""
        try:
            self.mpi: Any = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError):
            raise MambaError("mpirun and srun need mpi4py and an MPI library: pip install 'mamba-rt[mpi]'") from None
        self.world = self.mpi.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size
        if launched and self.size != launched:
            advice = "use the mpirun of the MPI that mpi4py loads, or srun's --mpi option"
            raise MambaError(f"{launched} ranks were started, but MPI sees {self.size}: {advice}")
        self._failures, self._pulses = self.world.Dup(), self.world.Dup()

    def all_gather(self, value: Value) -> list[Value]:
        return self.world.allgather(value)

    def gather(self, values: np.ndarray) -> list[np.ndarray]:
        sizes = self.all_gather(values.size)
        parts = [np.empty(size, values.dtype) for size in sizes] if self.is_main else []
        step = max(1, GATHER_BYTES // (self.size * values.itemsize))
        for first in range(0, max(sizes), step):
            pieces = self.world.gather(values[first : first + step]) or []
            for part, piece in zip(parts, pieces, strict=True):
                part[first : first + step] = piece
        return parts or [values]

    def connect(self, ops: Backend) -> Collectives:
        on_gpu = self.all_gather(ops.traits.is_gpu)
        if any(on_gpu) and not all(on_gpu):
            raise MambaError(f"rank {on_gpu.index(False)} has no GPU: start one rank for each GPU, or pass device=cpu")
        return backends.open_collectives(ops, self, self.mpi)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Only the leader prints. An error that all ranks meet is raised by the leader, and any other ends the job."""
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(sys.stdout if self.is_main else nowhere):
            try:
                with self._watching():
                    yield
                    self.world.Barrier()
            except BaseException as error:
                if not self._all_failed():
                    plain = isinstance(error, MambaError | OSError | MemoryError | KeyboardInterrupt)
                    self._abort(str(error) or type(error).__name__ if plain else traceback.format_exc())
                if self.is_main:
                    raise
                sys.exit(1)  # MPI holds this process until the leader has spoken and exits too

    def _all_failed(self) -> bool:
        everyone, deadline = self._failures.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not everyone.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """A launcher may not notice a rank that froze or lost its machine, so each one listens for its neighbour."""
        done, neighbour = threading.Event(), (self.rank - 1) % self.size
        heard = self._pulses.Recv_init(bytearray(), neighbour)

        def watch() -> None:
            missed = 0
            heard.Start()
            while not done.wait(PULSE_SECONDS):
                self._pulses.Isend(b"", (self.rank + 1) % self.size).Free()
                missed += 1
                while heard.Test():
                    missed = 0
                    heard.Start()
                if missed > MAX_MISSED:
                    self._abort(f"rank {neighbour} has been silent for {MAX_MISSED * PULSE_SECONDS:g} s")
            heard.Cancel()
            heard.Wait()

        watcher = threading.Thread(target=watch)
        if threads := self.mpi.Query_thread() == self.mpi.THREAD_MULTIPLE:
            watcher.start()
        try:
            yield
        finally:
            done.set()
            if threads:
                watcher.join()
            heard.Free()

    def _abort(self, cause: str) -> None:
        print(f"\nerror on rank {self.rank}: {cause}", file=sys.stderr, flush=True)
        time.sleep(0.1)  # for the launcher to pass that on
        self.world.Abort(1)
