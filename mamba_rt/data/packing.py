"""Lays whole sequences into rows. Each starts on a chunk's edge, where it gets the bits that it would get alone."""

import bisect
from collections.abc import Sequence

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.data.batches import DataBatch
from mamba_rt.utils.sizes import round_up


def pack(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """The indices of the sequences in each row. The longest goes first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # the amounts of room that some row has left, ascending
    rows_with: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room, row = row_length, list[int]()
            rows.append(row)
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place], rows_with[room]
        row.append(index)
        if (left := room - round_up(lengths[index], PAGE)) > 0:
            if left not in rows_with:
                bisect.insort(rooms, left)
            rows_with.setdefault(left, []).append(row)
    return rows


def lay_out(rows: Sequence[Sequence[np.ndarray]], shape: tuple[int, int]) -> tuple[DataBatch, list[slice]]:
    """The batch in which every id of a sequence but its last predicts the next, and where each lies in the flat batch.

    Padding may only end a row, so the gap behind a sequence counts as more of it, with nothing to predict.
    """
    tokens, targets, positions = (np.full(shape[0] * shape[1], value, np.int32) for value in (0, -1, -1))
    counting, spans = np.arange(shape[1], dtype=np.int32), []
    for number, row in enumerate(rows):
        start = number * shape[1]
        for place, ids in enumerate(row, 1):
            spans.append(span := slice(start, start + len(ids) - 1))
            tokens[span], targets[span] = ids[:-1], ids[1:]
            taken = len(ids) - 1 if place == len(row) else round_up(len(ids) - 1, PAGE)
            positions[start : start + taken] = counting[:taken]
            start += taken
    narrow = tokens.astype(np.min_scalar_type(tokens.max()))  # narrow ids sort several times faster
    return DataBatch(*(array.reshape(shape) for array in (narrow, targets, positions))), spans
