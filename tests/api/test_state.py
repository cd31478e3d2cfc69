"""A state as a value and as a file, and long texts."""

import copy
import dataclasses
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import mamba_rt
from backends import assert_close, assert_same_bits, backend, limit_prefill
from families import MAIN, paired
from mamba_rt import MambaError, Model, State
from mamba_rt.nn.lm import LanguageModel
from specimens import model, network, tokens, weights_of

each_family = pytest.mark.parametrize("case", MAIN)


@pytest.fixture(scope="module")
def small():
    return model("mamba2", "cpu-f32")


@each_family
def test_reading_ragged_sequences_equals_forward_passes(case):
    specimen, question = model(case, "cpu-f32"), tokens(3, 4, seed=1)
    documents = [tokens(length, seed=length) for length in (5, 200, 1)]
    state = specimen.read([each[:70] for each in documents])
    assert state.lengths == [5, 70, 1]
    logits, _ = specimen.forward(question, state)
    for row, document in enumerate(documents):
        own = state[row] if len(document) <= 70 else specimen.read([document[70:]], state[row])
        whole = specimen.forward([[*document, *question[row]]])[0][:, -4:]
        assert_close(specimen.forward(question[row : row + 1], own)[0], whole, "cpu-f32")
        assert_close(specimen.forward(question[row : row + 1], state[row])[0][0], logits[row], "cpu-f32")


@pytest.mark.parametrize(("case", "name"), paired(MAIN, ["cpu-f32", "emulator-bf16", "cuda-bf16", "cuda-f32"]))
def test_a_document_is_read_once_and_questioned_many_times(case, name):
    specimen, document, questions = model(case, name), tokens(64).tolist(), [[1, 2, 3], [4, 5], [1, 2, 3]]
    options = {"max_new_tokens": 3, "seed": [1, 2, 3], "batch_size": 2, "logprobs": True}
    forked = list(specimen.stream(questions, state=specimen.read([document]).fork(3), **options))
    whole = list(specimen.stream([document + each for each in questions], **options))
    assert [(piece.index, piece.ids) for piece in forked] == [(piece.index, piece.ids) for piece in whole]
    logprobs = [[piece.logprobs for piece in pieces] for pieces in (forked, whole)]
    assert_close(*logprobs, name) if name == "cpu-f32" else assert_same_bits(*logprobs)


@pytest.mark.parametrize(("case", "name"), paired(MAIN, ["emulator-bf16", "cuda-bf16", "cuda-f32"]))
def test_ragged_states_in_one_batch_keep_their_solo_bits(case, name):
    specimen = model(case, name)
    limit_prefill(specimen._ops, 128)  # so that one row is all padding in some passes
    state, prompts = specimen.read([tokens(5), tokens(70)]), [tokens(67, seed=1), tokens(1, seed=2)]

    def logprobs(rows):
        pieces = list(specimen.stream([prompts[row] for row in rows], 2, 0, logprobs=True, state=state[rows]))
        return [[piece.logprobs for piece in pieces if piece.index == index] for index in range(len(rows))]

    assert_same_bits(logprobs([0, 1]), logprobs([0]) + logprobs([1]))


def test_one_token_continues_a_state(small):
    document = tokens(2, 30)
    state = small.read(document[:, :-1])
    assert small.generate(document[:, -1:], 9, seed=1, state=state) == small.generate(document, 9, seed=1)
    assert_close(
        small.score(document[:, -3:], small.read(document[:, :-3])), np.array(small.score(document))[:, -2:], "cpu-f32"
    )


def test_a_state_is_a_value(small):
    state, ids = small.read([[1, 2], [3], [4, 5, 6]]), tokens(3, 2)
    before = small.forward(ids, state)[0]
    small.generate(ids, state=state)
    small.read(ids, state)
    for same in (state, copy.deepcopy(state)):
        assert_same_bits(small.forward(ids, same)[0], before)
    assert [each.lengths for each in (state[-1], state[1:], state[[2, 0]], *state[:2])] == [
        [3],
        [1, 3],
        [3, 2],
        [2],
        [1],
    ]
    assert state[:2].fork(2).lengths == [2, 2, 1, 1]


@pytest.mark.parametrize("name", ["cpu-f64", "emulator-bf16", "cuda-bf16", "cuda-f16", "cuda-f32"])
def test_a_saved_state_moves_between_backends(name, tmp_path):
    net = LanguageModel(backend("cpu-f32"), network("mamba2", "cpu-f32").config)
    net.parameters.initialize(seed=1)  # weights that 16 bits do not hold exactly
    Model(net).save(tmp_path / "model")
    here = mamba_rt.load(tmp_path / "model", device="cpu")
    there = Model(LanguageModel(backend(name), net.config), source=mamba_rt.checkpoint.Checkpoint(tmp_path / "model"))
    ids = tokens(2, 12)
    for writer, reader in ((here, there), (there, here)):
        writer.read(ids[:, :9]).save(tmp_path / "state")
        logits, _ = reader.forward(ids[:, 9:], State.load(tmp_path / "state"))
        assert_close(logits, here.forward(ids)[0][:, 9:], name.replace("f64", "f32"), slack=2)  # two layers


def test_saving_keeps_every_bit_and_stores_a_fork_once(small, tmp_path):
    state, ids = small.read([[1, 2], [3]]), tokens(100, 2)
    state.save(tmp_path / "two")
    state.fork(50).save(tmp_path / "forks")
    assert (tmp_path / "forks").stat().st_size < 1.1 * (tmp_path / "two").stat().st_size
    assert_same_bits(small.forward(ids, State.load(tmp_path / "forks"))[0], small.forward(ids, state.fork(50))[0])


@each_family
def test_a_state_outlives_saving_the_model(case, tmp_path):
    original = model(case, "cpu-f32")
    original.save(tmp_path)
    assert mamba_rt.load(tmp_path, device="cpu").read([[3]], original.read([[1, 2]])).lengths == [3]


def test_a_state_from_another_model_is_refused(small):
    state, tuned, name = small.read([[1, 2]]), network("mamba2", "cpu-f32"), "backbone.layers.1.mixer.in_proj.weight"
    tuned.parameters.write(name, weights_of(tuned.config)[name] * 1.0001)
    limited = dataclasses.asdict(tuned.config.mamba2) | {"dt_limit": [0, 0.01]}
    for other in (Model(tuned), model("mamba2", "cpu-f32", n_layer=1), model("mamba2", "cpu-f32", mamba2=limited)):
        for call in (other.forward, other.generate, other.read, other.score):
            with pytest.raises(MambaError, match="another model"):
                call([[1]], state=state)


def test_a_bad_file_is_named(small, tmp_path):
    path = tmp_path / "state"
    small.read([[1]]).save(path)
    good, tensors = path.read_bytes(), safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    for data, cause in [
        (b"", "damaged"),
        (good[:-10], "damaged"),
        (safetensors.numpy.save(tensors), "not a saved state"),
        (safetensors.numpy.save(tensors, metadata | {"format_version": "3"}), "format version 3"),
        (safetensors.numpy.save(tensors | {"rows": np.array([5])}, metadata), "damaged"),
        (safetensors.numpy.save(tensors | {"lengths": np.array([1.5])}, metadata), "damaged"),
        (safetensors.numpy.save(tensors | {"0.1": np.zeros(3)}, metadata), "damaged"),
    ]:
        path.write_bytes(data)
        with pytest.raises(MambaError, match=cause):
            small.generate([[1]], state=State.load(path))
    with pytest.raises(MambaError, match=r"cannot save .*absent"):
        small.read([[1]]).save(tmp_path / "absent" / "state")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["emulator-bf16", "cuda-bf16", "cuda-f32"])
def test_the_size_of_the_pieces_changes_no_bit(name):
    specimen, ids = model("mamba2", name, n_layer=1), tokens(1, 300)
    whole = specimen.forward([[1, 2]], specimen.forward(ids)[1])[0]
    limit_prefill(specimen._ops, 128)
    assert_same_bits(specimen.forward([[1, 2]], specimen.read(ids))[0], whole)


def test_memory_does_not_grow_with_the_prompt():
    specimen, peaks = model("mamba2", "cpu-f32", n_layer=1), []
    for length in (2_000, 100_000):
        ids = tokens(1, length)
        tracemalloc.start()
        specimen.generate(ids, 1)
        peaks.append(tracemalloc.get_traced_memory()[1] - 4 * length)  # without its own copy of the ids
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_million_tokens_on_a_gpu():
    net, ids = network("mamba2", "cuda-bf16"), tokens(1, 1_000_000)
    specimen = Model(net)
    specimen.read(ids[:, : net.ops.traits.prefill_tokens])
    before = net.ops.memory.planned_bytes
    assert specimen.read(ids).lengths == [1_000_000]
    assert net.ops.memory.planned_bytes < before + 2**20


@pytest.mark.parametrize("change", [{"rotary_emb_dim": 4}, {"num_heads": 2, "num_heads_kv": 1, "head_dim": 32}])
def test_a_model_that_differs_only_in_a_size_that_its_weights_hide_refuses_the_state(change):
    ours = network("attention", "cpu-f32")
    attention = dataclasses.replace(ours.config.attention, **change)
    other = LanguageModel(ours.ops, dataclasses.replace(ours.config, attention=attention))
    for name in ours.parameters.entries:
        other.parameters.write(name, ours.parameters.read(name))
    with pytest.raises(MambaError, match="another model"):
        Model(other).forward([[1]], Model(ours).read([[1, 2]]))


def test_a_state_is_saved_under_the_home_folder_and_flushed(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("os.fsync", flushed.append)
    model("mamba2", "cpu-f32").read([[1, 2, 3]]).save("~/state")
    assert State.load("~/state").lengths == [3] and [path.name for path in tmp_path.iterdir()] == ["state"]
    assert len(flushed) == 2  # the file, and its folder
