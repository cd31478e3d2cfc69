"""train.py as one rank on the emulator, with small buckets, and MPI in place of NCCL."""

import ctypes

import numpy as np

import emulator
from mamba_rt import backends
from mamba_rt.backends.cuda import CudaBackend, collectives
from mamba_rt.backends.cuda.device import LibraryCall
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.cli.train import main


class Emulator(emulator.Emulator):
    def sequence(self, launches, graph):
        kernels = super().sequence
        steps = [each.bind(0) if isinstance(each, LibraryCall) else kernels([each], graph) for each in launches]
        return lambda: [step() for step in steps]


def bytes_of(tensor):
    return np.frombuffer((ctypes.c_uint8 * tensor.span).from_address(tensor.address), np.uint8)


class Transport:
    """A bucket reads as NaN while it travels, and loses whatever is written to it."""

    def __init__(self, world):
        self.world, self.travelling = world, []

    def start_sum(self, vector, stream):
        values = bytes_of(vector).view(np.float32)
        self.travelling.append((values, sum(self.world.allgather(values))))
        values[:] = np.nan

    def finish_sums(self, stream):
        while self.travelling:
            values, total = self.travelling.pop()
            values[:] = total

    def all_gather(self, parts, stream):
        for owner, part in enumerate(parts):
            self.world.Bcast(bytes_of(part), owner)


if __name__ == "__main__":
    collectives.BUCKET = 500
    backends.open_backend = lambda device, dtype, *_: CudaBackend(Emulator(), DTYPES[dtype])
    backends.open_collectives = lambda ops, group, mpi: collectives.CudaCollectives(ops, Transport(mpi.COMM_WORLD))
    main()
