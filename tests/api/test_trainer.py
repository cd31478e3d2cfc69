"""The public trainer: its gradients, its bits, and its folder."""

import numpy as np
import pytest

import families
import mamba_rt
from backends import assert_close, assert_same_bits
from mamba_rt import MambaError, Trainer
from mamba_rt.data import packing
from specimens import model, tokens
from trainers import gradients, new_trainer, open_trainer

LORA = {"lora_rank": 4, "lora_alpha": 8}
QLORA = LORA | {"quantize": "int4"}


def ragged(*lengths):
    return [tokens(length, seed=seed) for seed, length in enumerate(lengths)]


def random_weights(sequences):
    return [np.random.default_rng(len(ids)).normal(0, 0.02, len(ids) - 1) for ids in sequences]


def learn(trainer, steps=1):
    for _ in range(steps):
        sequences = ragged(9 + trainer.steps, 20)
        trainer.backward(sequences, random_weights(sequences))
        trainer.update(0.01)


def test_packing_keeps_sequences_whole_and_on_chunk_edges():
    lengths = np.random.default_rng(0).integers(1, 301, 200).tolist()
    rows = packing.pack(lengths, 300)
    assert sorted(index for row in rows for index in row) == list(range(200))
    sequences = [[np.arange(lengths[index] + 1) for index in row] for row in rows]
    batch, spans = packing.lay_out(sequences, (len(rows), 300))
    assert batch.scored == sum(lengths) > 0.75 * batch.tokens.size
    for span in spans:
        assert span.start % 300 % 64 == 0 and span.start // 300 == (span.stop - 1) // 300
        assert_same_bits(batch.positions.ravel()[span] + 1, batch.targets.ravel()[span])


def test_ragged_lengths_take_few_shapes_and_little_padding():
    passes, random = new_trainer("mamba2", "cpu-f32", batch_tokens=32768)._passes, np.random.default_rng(0)
    steps = [ragged(*random.integers(64, 2049, 16)) for _ in range(50)]
    batches = [each.batch for sequences in steps for each in passes.batches(sequences)]
    assert len(batches) == 50 and len({batch.tokens.shape for batch in batches}) <= 16
    assert sum(batch.scored for batch in batches) > 0.85 * sum(batch.tokens.size for batch in batches)


@pytest.mark.parametrize("case", families.MAIN)
def test_logprobs_and_gradients_are_those_of_each_sequence_alone(case):
    trainer, alone = new_trainer(case, "cpu-f64", batch_tokens=256), model(case, "cpu-f64")
    sequences, factors = ragged(140, 1, 7, 30, 66), [0.5, 1, -2, 3, 1]
    for found, expected in zip(trainer.logprobs(sequences), alone.score(sequences), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)

    kept = [np.arange(len(ids) - 1) % 3 != 1 for ids in sequences]
    trainer.backward(sequences, [factor * own for factor, own in zip(factors, kept, strict=True)])
    parts = [
        (factor * own.sum(), alone.gradients([ids[:-1]], [np.where(own, ids[1:], -1)])[1])
        for ids, factor, own in zip(sequences, factors, kept, strict=True)
        if own.any()
    ]
    for name, found in gradients(trainer).items():
        np.testing.assert_allclose(found, sum(factor * grads[name] for factor, grads in parts), atol=1e-7, err_msg=name)


BIT_RUNS = [
    ("moe", "emulator-bf16", QLORA),
    *(pytest.param(case, "emulator-bf16", None, marks=pytest.mark.thorough) for case in families.STACKED),
    *((case, "cuda-bf16", None) for case in families.SMALL + families.WIDE if "dragon" not in case),
    *((case, "cuda-bf16", finetune) for case in ("attention", "moe", "moe-wide") for finetune in (LORA, QLORA)),
]


@pytest.mark.parametrize(("case", "name", "finetune"), BIT_RUNS)
def test_a_sampled_token_has_the_trainers_logprob_bit_for_bit(case, name, finetune):
    trainer, prompts = new_trainer(case, name, finetune=finetune), ragged(130, 3, 60, 20)
    if name.startswith("cuda"):
        learn(trainer)
    sequences, sampled = [ids.tolist() for ids in prompts], [[] for _ in prompts]
    for piece in trainer.model.stream(prompts, 8, seed=1, logprobs=True):
        sequences[piece.index] += piece.ids
        sampled[piece.index] += piece.logprobs
    assert any(
        len(each.spans) > len(each.batch.tokens) for each in trainer._passes.batches(list(map(np.array, sequences)))
    )
    for found, expected in zip(trainer.logprobs(sequences), sampled, strict=True):
        assert_same_bits(found[-8:], np.float32(expected))


@pytest.mark.parametrize(("case", "format"), [("moe", "int4"), ("attention", "int8")])
@pytest.mark.parametrize("name", ["cpu-f64", "cpu-f32", "emulator-bf16", "cuda-bf16", "cuda-f32"])
def test_lora_over_quantised_weights_learns_as_over_the_weights_that_they_stand_for(case, format, name):
    changes = {"moe": {"experts": 4, "top_k": 4}} if case == "moe" else {}  # so that rounding changes no choice
    trainer = new_trainer(case, name, changes, finetune=LORA | {"quantize": format})
    plain = new_trainer(case, "cpu-f64", changes, finetune=LORA)
    for key in trainer._parameters.layouts:
        plain._parameters.write(key, trainer._parameters.read(key, merged=False).expanded())
    sequences = ragged(40, 9)
    for each in (trainer, plain):
        each.backward(sequences, [0.02, 0.03])
    found = gradients(trainer)
    for key, expected in gradients(plain).items():
        assert np.abs(expected).max() > 0
        assert_close(found[key], expected, name, key, slack=4)


def test_without_adapters_it_is_the_model_that_it_started_from():
    trainer, sequences = new_trainer("attention", "cpu-f64", finetune=LORA), ragged(30)
    learn(trainer)
    [start] = model("attention", "cpu-f64").score(sequences)
    np.testing.assert_allclose(trainer.logprobs(sequences, adapters=False)[0], start, atol=1e-9)
    assert np.abs(trainer.logprobs(sequences)[0] - start).max() > 0.01


def test_an_update_reaches_the_model_and_drops_old_states():
    trainer, sequences = new_trainer("mamba2", "cpu-f64"), ragged(30)
    state, before, first = trainer.model.read(sequences), trainer.model.score(sequences)[0], trainer.weights()
    trainer.backward(sequences, [1])
    trainer.update(1e-3)
    assert trainer.model.score(sequences)[0].sum() > before.sum()
    assert trainer.steps == 1 and trainer.stats.gradient_norm > 0 and not trainer.stats.skipped
    with pytest.raises(MambaError, match="another model"):
        trainer.model.generate([[1]], state=state)
    trainer.set_weights(first)
    assert_same_bits(trainer.model.score(sequences)[0], before)


@pytest.mark.parametrize("finetune", [None, LORA | {"unfreeze": ["*norm_f*"]}])
@pytest.mark.parametrize("name", ["cpu-f32", "cuda-bf16", "cuda-f16"])
def test_a_saved_trainer_goes_on_with_the_same_bits(name, finetune, tmp_path):
    model("attention", "cpu-f32").save(tmp_path / "base")
    trainer = open_trainer(tmp_path / "base", name, finetune=finetune, optim={"betas": [0.8, 0.9]})
    learn(trainer, 2)
    trainer.save(tmp_path / "saved")
    resumed, loaded = open_trainer(tmp_path / "saved", name), mamba_rt.load(tmp_path / "saved", "cpu")
    assert_close(loaded.score(ragged(20))[0], trainer.logprobs(ragged(20))[0], name, slack=4)
    for each in (trainer, resumed):
        learn(each, 2)
    assert resumed.steps == 4
    for key, values in resumed.weights().items():
        assert_same_bits(values, trainer.weights()[key], key)


def test_a_model_saved_over_a_trainers_folder_starts_a_new_optimizer(tmp_path):
    learn(trainer := new_trainer("mamba2", "cpu-f32"))
    trainer.save(tmp_path)
    (tmp_path / "training.npz").write_bytes(b"PK")
    with pytest.raises(MambaError, match="is damaged"):
        Trainer(tmp_path, "cpu")
    trainer.model.save(tmp_path)
    assert Trainer(tmp_path, "cpu").steps == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda trainer: trainer.backward([[1, 2, 3]], [[1, 1, 1]]), r"shape \(2,\), not \(3,\)"),
        (lambda trainer: trainer.backward([[1, 2], [3, 4]], [1]), "each of the 2 sequences"),
        (lambda trainer: trainer.backward([[1, 2], [3, 4]], [1, np.nan]), "sequence 1 must be finite"),
        (lambda trainer: trainer.backward([[1, 99]], [1]), "outside the vocabulary"),
        (lambda trainer: trainer.update(), "call backward"),
        (lambda trainer: trainer.update(-1), "'lr' must be"),
        (lambda trainer: trainer.logprobs([[1, 2]], adapters=False), "no adapters"),
        (lambda trainer: trainer.set_weights({"head": 0}), "no parameter that learns"),
        (lambda trainer: Trainer({"d_model": 32, "n_layer": 1}, optim={"warmup_steps": 2}), "pass each step's rate"),
        (lambda trainer: Trainer({"d_model": 32, "n_layer": 1}, finetune={"quantize": "int4"}), "lora_rank"),
    ],
)
def test_misuse_is_refused_and_adds_no_gradient(misuse, message):
    with pytest.raises(MambaError, match=message):
        misuse(trainer := new_trainer("mamba2", "cpu-f32"))
    assert not any(each.any() for each in gradients(trainer).values())
