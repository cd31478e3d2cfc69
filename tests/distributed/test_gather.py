"""Gathering arrays that are too large for one MPI call."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mamba_rt.distributed import mpi

SIZES = [100, 100, 0, 37, 101]


class World:
    """One rank's end of a communicator whose ranks are threads."""

    def __init__(self, rank, mailboxes):
        self.rank, self.mailboxes, self.call_bytes = rank, mailboxes, []

    def allgather(self, size):
        return SIZES

    def gather(self, piece):
        self.mailboxes[self.rank].put(piece)
        if self.rank:
            return None
        pieces = [mailbox.get(timeout=10) for mailbox in self.mailboxes]
        self.call_bytes.append(sum(each.nbytes for each in pieces))
        return pieces


def test_no_call_carries_more_than_the_limit(monkeypatch):
    monkeypatch.setattr(mpi, "GATHER_BYTES", 256)
    mailboxes = [queue.Queue() for _ in SIZES]
    groups = [mpi.MpiGroup.__new__(mpi.MpiGroup) for _ in SIZES]
    for rank, group in enumerate(groups):
        group.rank, group.size, group.world = rank, len(SIZES), World(rank, mailboxes)
    arrays = [np.arange(size, dtype=np.float32) + rank for rank, size in enumerate(SIZES)]
    with ThreadPoolExecutor(len(SIZES)) as threads:
        gathered, *_ = threads.map(mpi.MpiGroup.gather, groups, arrays)
    assert [part.tolist() for part in gathered] == [array.tolist() for array in arrays]
    assert max(groups[0].world.call_bytes) <= 256
