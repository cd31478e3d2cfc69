"""What only Mamba-1 promises, and the paths of its scan that the tests of all families do not reach."""

import numpy as np
import pytest

from backends import ALL, GPU, KERNELS, assert_same_bits
from families.mamba1 import SMALL, WIDE
from mamba_rt.backends.cuda.launch import mamba1 as launches
from specimens import logits_in_pieces, model, network, positions, tokens, train_pass
from tolerances import assert_within_rounding

CASES = [(case, name) for case in SMALL for name in KERNELS] + [(case, name) for case in WIDE for name in GPU]


@pytest.mark.parametrize(("case", "name"), CASES)
def test_decode_and_prefill_give_the_same_bits_however_they_are_cut(case, name):
    specimen, ids = model(case, name), tokens(1, 40)
    whole, _ = specimen.forward(ids)
    assert_same_bits(logits_in_pieces(specimen, ids, range(1, 40)), whole, "token by token")
    assert_same_bits(logits_in_pieces(specimen, ids, [2, 3, 5, 38]), whole, "in pieces")


@pytest.mark.parametrize(("case", "name"), CASES)
def test_a_batch_decodes_to_the_bits_of_its_prefill_however_blocks_share_it(case, name, monkeypatch):
    ids = tokens(19, 3)
    whole, _ = model(case, name).forward(ids)
    for share in (4, 8, 16):
        monkeypatch.setattr(launches, "step_share", lambda *_, share=share: share)
        assert_same_bits(logits_in_pieces(model(case, name), ids, [1, 2]), whole, f"{share} sequences a block")


@pytest.mark.parametrize("name", ALL)
def test_gradients_cross_the_segments_of_one_long_row(name):
    ids, where = tokens(1, 201), positions([150, 45], length=200)
    expected = train_pass(network("mamba1", "cpu-f64"), ids, where).grads
    assert_within_rounding(lambda each: (train_pass(network("mamba1", each), ids, where).grads, expected), name)


@pytest.mark.parametrize("name", ALL)
def test_a_new_document_ignores_the_state_and_padding_keeps_it(name):
    net, ids, where = network("mamba1", name), tokens(2, 6), positions([5], [5], length=5)
    clean = train_pass(net, ids, where)
    where[1] = -1
    initial = np.stack([np.full_like(clean.final[0], np.nan), clean.final[1]])
    outcome = train_pass(net, ids, where, initial)
    assert_same_bits(outcome.losses[0], clean.losses[0])
    assert_same_bits(outcome.final, clean.final)
    assert np.isfinite(outcome.grads["backbone.layers.0.mixer.A_log"]).all()
