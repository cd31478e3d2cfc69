"""Cuts prompts into passes: rectangles of tokens, in few shapes, with a piece of a prompt in each row."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.engine.cache import Slot
from mamba_rt.utils.sizes import power_of_two, round_up

MAX_ROWS = 64  # of a pass
ROW_COST = 16  # loading and storing a row's state takes about as long as reading so many tokens
PATIENCE = 4  # the fewest passes that may leave a sequence out


@dataclass(eq=False)
class Reading:
    """A sequence on its way into a slot. Its last id is not read: it is the last target, or decoding's first input."""

    ids: np.ndarray
    start: int  # the position of the first id
    slot: Slot
    position: int  # of the next id to read
    scored: bool = False
    top: int = 0  # how many of the likeliest ids to find at each position, if it is scored
    stops: set[int] = field(default_factory=set)  # positions ahead at which a piece must end
    left_out: int = 0  # of so many passes in a row

    @property
    def unread(self) -> int:
        return self.start + len(self.ids) - 1 - self.position

    @property
    def longest_piece(self) -> int:
        """A sequence that starts within a page first fills that page, so that all later pieces are aligned."""
        stops = self.stops if self.position % PAGE == 0 else [round_up(self.position, PAGE)]
        return min([self.unread, *(stop - self.position for stop in stops)])


class Shape(NamedTuple):
    rows: int
    length: int
    aligned: bool = True  # whether every row starts a page
    scored: bool = False


class Pass(NamedTuple):
    shape: Shape
    pieces: list[tuple[Reading, int]]  # a sequence and a count of its ids, for each row that is not padding


class Planner:
    """Chooses passes of up to `tokens` tokens and `rows` rows. Each costs as much as `overhead` more tokens."""

    def __init__(self, tokens: int, rows: int, scored_rows: int, overhead: int, shortest: int = PAGE) -> None:
        self.tokens, self.rows, self.scored_rows, self.overhead = tokens, rows, scored_rows, overhead
        self.shortest = shortest  # a pass whose pieces are all shorter than a page may shrink to this length

    def shapes(self, aligned: bool, scored: bool) -> Iterator[Shape]:
        most_rows = min(power_of_two(self.scored_rows if scored else self.rows), MAX_ROWS)
        for length in _doublings(PAGE, self.tokens if aligned else PAGE):
            for rows in _doublings(1, min(most_rows, self.tokens // length)):
                yield Shape(rows, length, aligned, scored)

    def cost(self, shape: Shape) -> int:
        return self.overhead + shape.rows * (shape.length + ROW_COST)

    def plan(self, readings: Sequence[Reading], most_tokens: int) -> Pass:
        """The pass that reads most for its cost. It has a sequence that was left out for too long, or else any."""
        readings = readings[:MAX_ROWS]
        neglected = max(readings, key=lambda each: each.left_out)
        is_due = neglected.left_out >= max(PATIENCE, len(readings))
        aligned, scored = _kind(neglected if is_due else readings[0])
        wanted = {each: each.longest_piece for each in readings if _kind(each) == (aligned, scored)}

        filled = {each: round_up(count, PAGE) for each, count in wanted.items()}
        nearest = sorted(wanted, key=lambda each: each.unread)

        @functools.cache
        def ranked(length: int) -> list[tuple[int, Reading]]:
            """How much of a row each fills. The fullest come first, and among them those nearest to their end."""
            rows = [(min(filled[each], length), each) for each in nearest]
            return sorted(rows, key=lambda row: (not (is_due and row[1] is neglected), -row[0]))

        def worth(shape: Shape) -> float:
            return sum(tokens for tokens, _ in ranked(shape.length)[: shape.rows]) / self.cost(shape)

        fitting = (shape for shape in self.shapes(aligned, scored) if shape.rows * shape.length <= most_tokens)
        useful = power_of_two(len(wanted)), power_of_two(max(filled.values()))
        best = max((shape for shape in fitting if shape.rows <= useful[0] and shape.length <= useful[1]), key=worth)
        chosen = sorted((each for _, each in ranked(best.length)[: best.rows]), key=lambda each: each.slot.index)
        for each in readings:
            each.left_out += 1
        for each in chosen:
            each.left_out = 0
        needed = max(self.shortest, power_of_two(max(wanted[each] for each in chosen)))
        if needed < PAGE:
            best = best._replace(length=needed)
        return Pass(best, [(each, min(wanted[each], best.length)) for each in chosen])


def _kind(reading: Reading) -> tuple[bool, bool]:
    return reading.position % PAGE == 0, reading.scored


def _doublings(first: int, most: int) -> Iterator[int]:
    while first <= most:
        yield first
        first *= 2
