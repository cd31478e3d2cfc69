"""Sizes a live engine: how many sequences, snapshots and pages a budget of memory holds, and how long a pass is."""

import math
from typing import Annotated

from mamba_rt.backends.interface.runtime import PAGE
from mamba_rt.engine.runner import Room
from mamba_rt.engine.sampler import BYTES_PER_ID
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Rule
from mamba_rt.utils.sizes import ceil_div, power_of_two

GIB = 1 << 30
USUAL_SHARE, LEAST_SPARE = 0.9, 2 * GIB  # of a GPU's free memory; activations and graphs need the rest
USUAL_CPU_BYTES = 4 * GIB
MOST_GIB = 1 << 33  # a budget beyond this is as good as none
USUAL_LENGTH = 32768  # of a sequence, if the model has attention
PASS_WORK = 6e12  # parameters times tokens in a pass, for which an H100 needs some 25 ms
SHORTEST_PASS = 512

PassTokens = Annotated[
    int, Rule("a power of two from 64 to 65536", lambda value: value in (64 << n for n in range(11)))
]


def room_for(model: LanguageModel, gib: float | None, sequences: int, length: int | None, prefixes: int) -> Room:
    """Pages for one sequence of `length` come first, then slots, and the rest goes to more pages."""
    ops, layout = model.ops, model.stack.layout
    budget = _usual_budget(ops.free_bytes()) if gib is None else int(min(gib, MOST_GIB) * GIB)
    per_slot, page_bytes = slot_bytes(model), PAGE * layout.token_width() * ops.dtype.itemsize

    if any(layout.packings):
        budget -= layout.width() * ops.wide.itemsize  # for the cache's `saved_row`

    longest = 0  # in pages
    if page_bytes:
        longest = ceil_div(length, PAGE) if length else max(1, min(USUAL_LENGTH // PAGE, budget // 2 // page_bytes))
    slots = (budget - longest * page_bytes) // per_slot
    if slots < 1:
        needed = (per_slot + longest * page_bytes) / GIB
        advice = "give it more 'memory'" + (", or lower 'max_length'" if length and page_bytes else "")
        raise MambaError(
            f"one sequence needs {needed:.3g} GiB, and the engine has {max(budget, 0) / GIB:.3g} for it: {advice}"
        )

    if Room(sequences, 0, 0, prefixes).slots > slots:
        prefixes = min(prefixes, max(slots - 1 - sequences, slots // 8))
        sequences = max(1, min(sequences, slots - 1 - prefixes))
    room = Room(sequences, longest * PAGE, 0, prefixes)
    if not page_bytes:
        return room
    return room._replace(pages=min((budget - room.slots * per_slot) // page_bytes, (sequences + prefixes) * longest))


def slot_bytes(model: LanguageModel) -> int:
    """What a sequence takes, but for its pages."""
    return model.stack.layout.slot_width() * model.ops.wide.itemsize + BYTES_PER_ID * model.config.vocab_size


def pass_tokens(model: LanguageModel) -> int:
    """Few enough that decoding does not wait long for a pass."""
    traits = model.ops.traits
    parameters = sum(math.prod(entry.shape) for entry in model.parameters.entries.values())
    fitting = power_of_two(int(PASS_WORK / parameters) + 1) // 2 if traits.is_gpu else 0
    return min(max(fitting, SHORTEST_PASS), traits.prefill_tokens)


def _usual_budget(free: int | None) -> int:
    if free is None:
        return USUAL_CPU_BYTES
    return max(min(int(USUAL_SHARE * free), free - LEAST_SPARE), free // 2)
