"""Slots and pages: who owns them, and that a sequence's place changes none of its bits."""

import numpy as np
import pytest

from backends import assert_close, assert_same_bits, backend
from families import MAIN, paired
from mamba_rt.engine.cache import Cache
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.request import Request, SamplingParams
from mamba_rt.engine.runner import Room
from mamba_rt.engine.state import SequenceState
from mamba_rt.nn.cache import PerSequence, PerToken, StateLayout
from specimens import logprobs_from, model, network, tokens

LAYOUT = StateLayout([{"ssm": PerSequence(32)}, {"conv": PerSequence(32), "kv": PerToken(32)}])


def test_forks_share_full_pages_until_the_last_one_is_freed():
    cache, row = Cache(backend("cpu-f32"), LAYOUT, slots=3, pages=5), np.arange(LAYOUT.width(150), dtype=np.float32)
    prefix = cache.load(SequenceState.from_row(150, row, LAYOUT.widths(150)))
    forks = [cache.allocate(prefix, 150) for _ in range(2)]
    assert [slot.pages for slot in (prefix, *forks)] == [[0, 1, 2], [0, 1, 3], [0, 1, 4]]
    cache.free(prefix)
    cache.free(forks[0])
    cache.grow(other := cache.allocate(), 128)
    assert other.pages == [2, 3]
    assert_same_bits(np.concatenate(cache.export(forks[1], 150).blocks), row)


def test_one_long_request_does_not_set_the_memory_of_the_others():
    specimen = model("attention", "cpu-f32")
    specimen.generate([tokens(1000)] + [tokens(3)] * 7, 2)
    assert specimen._inference.idle_loops[0].runner.cache.pages == 24  # 16 and 7, rounded up


@pytest.mark.parametrize(("case", "name"), paired(MAIN, ["cpu-f32", "emulator-bf16", "cuda-bf16"]))
def test_a_sequence_has_the_same_bits_in_any_slot(case, name):
    def logprobs(shuffled):
        loop = Loop(network(case, name), Room.full(2, 128))
        if shuffled:
            cache = loop.runner.cache
            cache._free_slots[:2] = 1, 0
            cache._free_pages.reverse()
        requests = [Request(tokens(length), SamplingParams(3, logprobs=True), seed=1) for length in (63, 40)]
        return logprobs_from(loop, requests)

    if name == "cpu-f32":  # rows follow their slots, and BLAS may round by the row
        assert_close(logprobs(shuffled=True), logprobs(shuffled=False), name)
    else:
        assert_same_bits(logprobs(shuffled=True), logprobs(shuffled=False))
