"""The equal-bits contract of docs/determinism.md, on the f32 logits of the GPU kernels."""

import numpy as np
import pytest

from backends import GPU, assert_same_bits, tensor
from families import MAIN, WIDE, paired
from mamba_rt.api.model import Model
from mamba_rt.optim.config import OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training.passes import LossProgram
from specimens import logits_in_pieces, model, network, tokens

EMULATOR = "emulator-bf16"
ON_GPU = [(case, name) for case in MAIN for name in (*GPU, "cuda-tf32")]
ON_GPU += [(case, name) for case in WIDE for name in GPU if name.startswith("cuda")]
CASES = paired(MAIN, [EMULATOR]) + ON_GPU
DECODES_ALIKE = [(case, EMULATOR) for case in MAIN] + ON_GPU
DECODES_ALIKE = [(case, name) for case, name in DECODES_ALIKE if "dragon" not in case and "tf32" not in name]


@pytest.mark.parametrize(("case", "name"), [(case, "cpu-f32") for case in MAIN] + ON_GPU)
def test_the_same_seed_gives_the_same_checkpoint_with_or_without_graphs(case, name, tmp_path):
    def trained(graphs):
        net = network(case, name, training=True, graphs=graphs, dropout=0.1, vocab_size=61)
        optimizer = Optimizer(net.parameters, OptimConfig())
        learn = LossProgram(net, (4, 130), optimizer.loss_scale, dropout=True)
        net.ops.write(optimizer.loss_scale, np.array([256]))
        for step in range(3):
            ids = tokens(4, 131, seed=step)
            learn(ids[:, :-1], ids[:, 1:], weight=1 / 520, seed=step)
            optimizer.step(1e-3)
        assert net.ops.read(optimizer.status)[0] == 3
        Model(net).save(tmp_path / str(graphs))
        return (tmp_path / str(graphs) / "model.safetensors").read_bytes()

    assert len({trained(graphs=True), trained(graphs=False)}) == 1


@pytest.mark.parametrize(("case", "name"), CASES)
def test_logits_do_not_depend_on_the_batch(case, name):
    specimen = model(case, name, vocab_size=61 if name == EMULATOR else 1000)
    sizes_by_length = {1: (9,), 40: (2,)} if name == EMULATOR else {1: (3, 9, 17, 40, 65, 300), 70: (2, 130)}
    for length, sizes in sizes_by_length.items():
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
def test_prefill_however_cut_between_chunks_gives_the_same_logits(case, name):
    specimen, ids = model(case, name, vocab_size=61), tokens(1, 150 if name == EMULATOR else 300)
    whole = specimen.forward(ids)[0]
    assert_same_bits(logits_in_pieces(specimen, ids, [64]), whole)
    assert_same_bits(specimen.forward(ids[:, :37])[0], whole[:, :37])


@pytest.mark.parametrize(("case", "name"), CASES)
def test_the_loss_that_training_learns_from_is_minus_the_score(case, name):
    net = network(case, name, training=True, vocab_size=61 if name == EMULATOR else 60_000)
    ids = tokens(1, 151) if name == EMULATOR else tokens(3, 1500)
    learn = LossProgram(net, (len(ids), ids.shape[1] - 1), tensor(net.ops, np.ones(1), net.ops.wide))
    losses = learn(ids[:, :-1], ids[:, 1:], weight=1 / ids.size)()
    assert_same_bits(-losses, np.concatenate(Model(net).score(ids)))


@pytest.mark.parametrize(("case", "name"), DECODES_ALIKE)
def test_sampled_tokens_have_the_log_probabilities_of_scoring(case, name):
    specimen, prompt = model(case, name, vocab_size=61), tokens(60).tolist()
    pieces = list(specimen.stream([prompt], 6 if name == EMULATOR else 600, seed=0, logprobs=True))
    new, logprobs = ([each for piece in pieces for each in getattr(piece, key)] for key in ("ids", "logprobs"))
    assert_same_bits(np.float32(logprobs), specimen.score([prompt + new])[0][59:])
