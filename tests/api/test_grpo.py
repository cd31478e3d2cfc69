import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from backends import assert_same_bits, backend
from mamba_rt import MambaError, Trainer, grpo
from specimens import model, tokens
from trainers import gradients, new_trainer, open_trainer

PROMPTS = [tokens(length, seed=length).tolist() for length in (3, 9, 5)]
SIZES = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 6, "stop_ids": list(range(8))}


def evens(prompt, completion):
    return sum(token % 2 == 0 for token in completion)


def sampled(logprobs, rollouts):
    return [own[-len(each.ids) :] for own, each in zip(logprobs, rollouts, strict=True)]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("attention", "cpu-f32"),
        pytest.param("attention", "emulator-bf16", marks=pytest.mark.thorough),
        *((case, "cuda-bf16") for case in ("mamba1", "mamba3", "attention", "moe")),
    ],
)
def test_a_run_repeats_and_resumes_byte_for_byte(case, name, tmp_path):
    whole, broken = new_trainer(case, name), new_trainer(case, name)
    expected = list(grpo(whole, PROMPTS, evens, 4, **SIZES))
    found = list(grpo(broken, PROMPTS, evens, 2, **SIZES))
    broken.save(tmp_path / "half")
    resumed = open_trainer(tmp_path / "half", name)
    sequences = [each.prompt_ids + each.ids for each in expected[2].rollouts]
    on_policy = sampled(resumed.logprobs(sequences), expected[2].rollouts)
    found += grpo(resumed, PROMPTS, evens, 4, **SIZES)
    assert found == expected and [report.step for report in found] == [1, 2, 3, 4]

    whole.save(tmp_path / "whole"), resumed.save(tmp_path / "resumed")
    for file in (tmp_path / "whole").iterdir():
        assert file.read_bytes() == (tmp_path / "resumed" / file.name).read_bytes(), file.name
    for logprobs, rollout in zip(on_policy, expected[2].rollouts, strict=True):
        if name.startswith("cpu"):
            np.testing.assert_allclose(logprobs, rollout.logprobs, atol=1e-4)
        else:
            assert_same_bits(logprobs, np.float32(rollout.logprobs))


def test_each_iteration_follows_the_slope_of_the_clipped_objective():
    trainer = new_trainer("mamba2", "cpu-f64", finetune={"lora_rank": 2})
    seen = []

    def noting(lr):
        grads = gradients(trainer)
        seen.append((trainer.weights(), grads))
        trainer.set_weights({key: values - 0.05 * np.sign(grads[key]) for key, values in seen[-1][0].items()})

    with mock.patch.object(trainer, "update", noting):
        [report] = grpo(trainer, PROMPTS, evens, 1, iterations=2, kl=0.3, clip=0.1, **SIZES)
    rollouts = report.rollouts
    assert any(each.ids == [*each.completion, each.ids[-1]] for each in rollouts), "a stop id is trained on"
    sequences = [each.prompt_ids + each.ids for each in rollouts]
    rewards = np.reshape([each.reward for each in rollouts], (2, 3))
    scores = (rewards.T - rewards.mean(1)) / (rewards.std(1) + 1e-4)
    advantages = np.repeat(scores.T.ravel(), [len(each.ids) for each in rollouts])
    old = np.concatenate([each.logprobs for each in rollouts])
    reference = np.concatenate(sampled(model("mamba2", "cpu-f64").score(sequences), rollouts))

    def loss(weights, direction, distance):
        trainer.set_weights({key: values + distance * direction[key] for key, values in weights.items()})
        new = np.concatenate(sampled(trainer.logprobs(sequences), rollouts))
        ratios, gaps = np.exp(new - old), reference - new
        gains = np.minimum(ratios * advantages, ratios.clip(0.9, 1.1) * advantages)
        return np.mean(0.3 * (np.exp(gaps) - gaps - 1) - gains), ratios

    for weights, grads in seen:
        (above, ratios), (below, _) = loss(weights, grads, 1e-6), loss(weights, grads, -1e-6)
        assert (above - below) / 2e-6 == pytest.approx(sum((each**2).sum() for each in grads.values()), rel=1e-4)
    assert len(seen) == 2 and 0 < np.mean(np.abs(ratios - 1) > 0.1) < 1


def test_a_text_prompt_gets_a_text_and_misuse_is_refused():
    trainer = Trainer({"d_model": 16, "n_layer": 1, "layers": "mamba1"}, "cpu", tokenizer="bytes")
    [report] = grpo(trainer, ["1+1="], lambda prompt, text: prompt == "1+1=" and isinstance(text, str), 1, **SIZES)
    assert report.reward == 1
    with pytest.raises(MambaError, match="must return a finite number, not None"):
        next(grpo(trainer, ["a"], lambda *_: None, 2, **SIZES))
    for options, message in ({"group_size": 1}, "at least 2"), ({"kl": 0.1}, "needs a 'reference'"):
        with pytest.raises(MambaError, match=message):
            grpo(trainer, ["a"], evens, 2, **options)
    assert trainer.steps == 1


@pytest.mark.parametrize("name", [pytest.param("cpu-f32", marks=pytest.mark.thorough), "cuda-bf16"])
def test_the_example_learns(name, monkeypatch, capsys):
    backend(name)
    monkeypatch.setattr(sys, "argv", ["grpo.py", name.split("-")[0]])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))
    before, *_, after = capsys.readouterr().out.splitlines()
    assert float(before.split()[1][:-1]) < 30 and float(after.split()[1][:-1]) > 90
