"""The equal-bits contract of docs/determinism.md, on the f32 logits of the GPU kernels."""

import numpy as np
import pytest

from backends import EMULATED, GPU, assert_same_bits
from families import MAIN, WIDE
from specimens import model, tokens

CASES = [(case, name) for case in MAIN for name in EMULATED[1:] + GPU] + [
    (case, name) for case in WIDE for name in GPU[:3]
]


@pytest.mark.parametrize(("case", "name"), CASES)
def test_logits_do_not_depend_on_the_batch(case, name):
    specimen = model(case, name, vocab_size=1000 if name in GPU else 61)
    for length, sizes in (
        {1: (3, 9, 17, 40, 65, 300), 70: (2, 130)}.items() if name in GPU else {1: (9,), 40: (2,)}.items()
    ):
        own = tokens(1, length, seed=1)
        alone, _ = specimen.forward(own)
        for size in sizes:
            batch = tokens(size, length)
            batch[size // 2] = own
            assert_same_bits(specimen.forward(batch)[0][size // 2], alone[0], f"{size} x {length}")


@pytest.mark.parametrize("name", GPU)
@pytest.mark.parametrize("case", MAIN)
def test_a_batch_of_4096(case, name):
    specimen, batch = model(case, name), tokens(4096, 3)
    assert_same_bits(specimen.forward(batch)[0][-1], specimen.forward(batch[-1:])[0][0])


@pytest.mark.parametrize(("case", "name"), CASES)
def test_later_tokens_and_cuts_between_chunks_change_nothing(case, name):
    specimen, ids = model(case, name, vocab_size=61), tokens(1, 150)
    whole, _ = specimen.forward(ids)
    first, state = specimen.forward(ids[:, :64])
    assert_same_bits(np.concatenate([first, specimen.forward(ids[:, 64:], state)[0]], axis=1), whole)
    assert_same_bits(specimen.forward(ids[:, :37])[0], whole[:, :37])
