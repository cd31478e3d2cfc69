"""Pending tokens in Mamba-2 and 3: the same bits however a sequence is cut, and a state that changes backend."""

import numpy as np
import pytest

from backends import EMULATED, GPU, assert_close, assert_same_bits, tensor
from families import mamba2, mamba3
from mamba_rt.backends.interface.runtime import Batch, Carry
from mamba_rt.engine.cache import Cache
from mamba_rt.nn.blocks import ForwardContext
from specimens import network, tokens

CASES = [("mamba2", name) for name in EMULATED] + [("mamba2-odd", EMULATED[0]), ("mamba2-tiles", EMULATED[1])]
CASES += [("mamba2-odd", "emulator-f16"), ("mamba2-tiles", "hopper-bf16")]
CASES += [("mamba3", EMULATED[1]), ("mamba3-odd", EMULATED[0])]
CASES += [(case, name) for family in (mamba2, mamba3) for case in family.SMALL | family.WIDE for name in GPU]


def serve(net, ids, where, state=None):
    """The logits and the state after one pass. A fresh state is all NaN."""
    ops, rows = net.ops, range(len(ids))
    cache = Cache(ops, net.stack.layout, len(ids), 0)
    for row in rows:
        cache.write_row(row, np.full(net.stack.layout.width(), np.nan) if state is None else state[row])
    batch = Batch(tensor(ops, where, np.int32), "decode" if ids.shape[1] == 1 else "prefill")
    flat, ctx = tensor(ops, ids.ravel(), np.int32), ForwardContext(batch, cache.layers)
    logits = ops.read(ops.compile(lambda: net.read_out(net.features(flat, ctx)))())
    return logits.reshape(*ids.shape, -1), np.stack([cache.read_row(row) for row in rows])


@pytest.mark.parametrize(("case", "name"), CASES)
def test_decode_and_prefill_however_cut_give_the_same_bits(case, name):
    """The second row is idle at first, so the rows' chunks end in different passes."""
    net, ids = network(case, name, vocab_size=61), tokens(2, 131)
    whole, _ = serve(net, ids, np.tile(np.arange(131), (2, 1)))
    done, state = np.zeros((2, 1), int), None
    for index, length in enumerate([1, 1, 60, 1, 1, 1, 1, 62, 1, 2]):
        active = np.array([True, index > 1])
        where = np.where(active[:, None], done + np.arange(length), -1)
        logits, state = serve(net, np.take_along_axis(ids, where, axis=1), where, state)
        assert_same_bits(logits[active], whole[np.arange(2)[:, None], where][active], f"pass {index}")
        done[active] += length


@pytest.mark.parametrize("name", ["hopper-bf16", "cuda-bf16"])
@pytest.mark.parametrize("case", ["mamba2", "mamba1"])
def test_a_lone_tokens_joined_kernels_give_the_same_bits(case, name):
    net, ids, where = network(case, name, d_model=128, n_layer=2), tokens(1, 4), np.arange(4)[None]
    state = serve(net, ids[:, :3], where[:, :3])[1]
    assert_same_bits(serve(net, ids[:, 3:], where[:, 3:], state)[0], serve(net, ids, where)[0][:, 3:])


@pytest.mark.parametrize("name", ["emulator-bf16", "cuda-bf16"])
def test_blocks_that_share_a_walk_change_no_bit(name, monkeypatch):
    net, ids, where = network("mamba2", name), tokens(1, 300), np.arange(300)[None]
    results = []
    for multiprocessors in (2, 16):
        monkeypatch.setattr(net.ops.device, "multiprocessors", multiprocessors)
        results.append(serve(net, ids, where + 300, serve(net, ids, where)[1]))
    assert_same_bits(results[1][0], results[0][0])
    np.testing.assert_array_equal(results[1][1], results[0][1])


@pytest.mark.parametrize("name", ["emulator-f32", "cuda-f32"])
@pytest.mark.parametrize("case", ["mamba2", "mamba3-odd"])
def test_a_state_moves_between_the_backends(case, name):
    nets, ids, where = [network(case, each) for each in (name, "cpu-f32")], tokens(1, 80), np.arange(80)[None]
    whole, state = serve(nets[1], ids, where)[0], np.zeros((1, nets[0].stack.layout.width(0)))
    for turn, (start, end) in enumerate([(0, 9), (9, 20), (20, 21), (21, 22), (22, 70), (70, 80)]):
        logits, state = serve(nets[turn % 2], ids[:, start:end], where[:, start:end], state)
        assert_close(logits, whole[:, start:end], name, f"pass {turn}")


@pytest.mark.parametrize("name", ["emulator-bf16", "emulator-f16", "cuda-bf16", "cuda-f16"])
def test_a_slot_keeps_every_bit_of_the_state(name):
    """Half of the values lie midway between two of bf16, where the low bits do not tell which way they were rounded."""
    net, random = network("mamba2-odd", name, n_layer=1), np.random.default_rng(0)
    cache, row = Cache(net.ops, net.stack.layout, 2, 0), np.zeros((1, net.stack.layout.width()), np.float32)
    bits = net.stack.layout.split(Carry(row))[0]["ssm"].initial.view(np.uint32)
    bits[...] = (random.normal(size=bits.shape) * 10.0 ** random.integers(-30, 30, bits.shape)).astype("f4").view("u4")
    bits[:, ::2] = bits[:, ::2] & 0xFFFF0000 | 0x8000
    cache.write_row(1, row)
    assert_same_bits(cache.read_row(1), row[0])
