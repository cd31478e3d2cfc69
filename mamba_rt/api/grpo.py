"""Group relative policy optimisation, as a loop over a `Trainer`. docs/post-training.md has the objective."""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mamba_rt.api import arguments
from mamba_rt.api.model import Model
from mamba_rt.api.trainer import Trainer
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

SPREAD_FLOOR = 1e-4  # added to a group's standard deviation, which is 0 if its rewards are all alike

Reward = Callable[[Any, Any], float]


@dataclass(frozen=True)
class Settings:
    steps: schema.Count
    prompts_per_step: schema.Count
    group_size: schema.Count
    max_new_tokens: schema.Count
    temperature: schema.Positive
    iterations: schema.Count
    clip: schema.Positive
    kl: schema.NotNegative
    batch_size: schema.Count
    seed: schema.Seed

    def __post_init__(self) -> None:
        if self.group_size < 2:
            raise MambaError("'group_size' must be at least 2, since a sample is compared with the others of its group")


@dataclass
class Rollout:
    prompt: Any  # as the caller gave it
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)  # sampled, with the stop id if one came
    logprobs: list[float] = field(default_factory=list)  # of those, as they were sampled
    completion: Any = None  # without the stop id: ids for ids, and else text
    reward: float = 0.0


@dataclass(frozen=True)
class GrpoStep:
    step: int  # counted from 1
    reward: float  # the mean
    rollouts: list[Rollout]  # group after group


def grpo(
    trainer: Trainer,
    prompts: Sequence[Any],
    reward: Reward,
    steps: int,
    *,
    prompts_per_step: int = 16,
    group_size: int = 8,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    stop_ids: Sequence[int] | None = None,
    lr: float | Callable[[int], float] | None = None,
    iterations: int = 1,
    clip: float = 0.2,
    kl: float = 0.0,
    reference: Model | None = None,
    batch_size: int = 256,
    seed: int = 0,
) -> Iterator[GrpoStep]:
    """Trains while the caller iterates, up to step `steps`. A step depends only on the trainer and on its number."""
    sizes = {"prompts_per_step": prompts_per_step, "group_size": group_size, "max_new_tokens": max_new_tokens}
    objective = {"temperature": temperature, "iterations": iterations, "clip": clip, "kl": kl}
    settings = schema.build(Settings, {"steps": steps, "batch_size": batch_size, "seed": seed} | sizes | objective)
    if not isinstance(trainer, Trainer) or not isinstance(reference, Model | None):
        raise MambaError("'trainer' must be a Trainer, and any 'reference' a Model")
    if not callable(reward):
        raise MambaError("'reward' must be a function of a prompt and its completion")
    if not (prompts := arguments.listed(prompts, "prompts")):
        raise MambaError("prompts must not be empty")
    if settings.kl and not reference and not trainer._parameters.adapters:
        raise MambaError("'kl' needs a 'reference' model, unless the trainer uses LoRA")
    model = trainer.model
    encoded = [_prompt_ids(model, prompt, f"prompt {index}") for index, prompt in enumerate(prompts)]
    ends = model.stop_ids if stop_ids is None else stop_ids

    def reference_logprobs(sequences: list[list[int]]) -> list[np.ndarray]:
        return reference.score(sequences) if reference else trainer.logprobs(sequences, adapters=False)

    def run() -> Iterator[GrpoStep]:
        for step in range(trainer.steps // settings.iterations + 1, settings.steps + 1):
            chosen = np.repeat(_chosen(step, len(prompts), settings), settings.group_size)
            rollouts = [Rollout(prompts[index], encoded[index]) for index in chosen]
            _sample(model, rollouts, ends, step, settings)
            for each in rollouts:
                each.reward = _checked(reward(each.prompt, each.completion))
            _learn(trainer, rollouts, lr(step) if callable(lr) else lr, reference_logprobs, settings)
            yield GrpoStep(step, float(np.mean([each.reward for each in rollouts])), rollouts)

    return run()


def _learn(
    trainer: Trainer,
    rollouts: list[Rollout],
    lr: float | None,
    reference_logprobs: Callable[[list[list[int]]], list[np.ndarray]],
    settings: Settings,
) -> None:
    """The arrays have a value for each sampled token of all the rollouts."""
    sequences = [each.prompt_ids + each.ids for each in rollouts]
    sampled = np.concatenate(
        [np.arange(1, len(ids)) >= len(each.prompt_ids) for ids, each in zip(sequences, rollouts, strict=True)]
    )
    edges = np.cumsum([len(ids) - 1 for ids in sequences])[:-1]

    rewards = np.reshape([each.reward for each in rollouts], (-1, settings.group_size))
    scores = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + SPREAD_FLOOR)
    advantages = np.repeat(scores.ravel(), [len(each.ids) for each in rollouts])
    old = np.concatenate([each.logprobs for each in rollouts])
    reference = np.concatenate(reference_logprobs(sequences))[sampled] if settings.kl else old

    for iteration in range(settings.iterations):
        new = np.concatenate(trainer.logprobs(sequences))[sampled] if iteration else old
        ratios = np.exp(new - old)
        clipped = np.where(advantages > 0, ratios > 1 + settings.clip, ratios < 1 - settings.clip)
        slopes = np.where(clipped, 0, advantages * ratios) + settings.kl * np.expm1(reference - new)
        weights = np.zeros(len(sampled))
        weights[sampled] = slopes / len(slopes)
        trainer.backward(sequences, np.split(weights, edges))
        trainer.update(lr)


def _sample(model: Model, rollouts: list[Rollout], stop_ids: Sequence[int], step: int, settings: Settings) -> None:
    pieces = model.stream(
        [each.prompt_ids for each in rollouts],
        settings.max_new_tokens,
        settings.temperature,
        seed=np.random.default_rng([settings.seed, 1, step]).integers(1 << 63, size=len(rollouts)).tolist(),
        stop_ids=stop_ids,
        logprobs=True,
        batch_size=settings.batch_size,
    )
    for piece in pieces:
        rollout = rollouts[piece.index]
        rollout.ids += piece.ids
        rollout.logprobs += piece.logprobs or []
        if piece.finish:
            rollout.completion = _completion(model, rollout)
        if piece.stop_id is not None and piece.stop_logprob is not None:
            rollout.ids.append(piece.stop_id)
            rollout.logprobs.append(piece.stop_logprob)


def _chosen(step: int, count: int, settings: Settings) -> np.ndarray:
    """The indices of a step's prompts. Each epoch visits them all, in a new order."""
    epochs, places = np.divmod(np.arange(settings.prompts_per_step) + (step - 1) * settings.prompts_per_step, count)
    orders = {epoch: np.random.default_rng([settings.seed, 0, epoch]).permutation(count) for epoch in set(epochs)}
    return np.array([orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)])


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, dict) for each in prompt)


def _prompt_ids(model: Model, prompt: Any, name: str) -> list[int]:
    if _is_conversation(prompt):
        return model.encode(model._inference.tokenizer.files.chat_template().render(prompt))
    return model._inference.ids(prompt, name, opens=True).tolist()


def _completion(model: Model, rollout: Rollout) -> str | list[int]:
    if isinstance(rollout.prompt, str) or _is_conversation(rollout.prompt):
        return "".join(map(model._inference.tokenizer.decoder(rollout.prompt_ids), [*rollout.ids, None]))
    return list(rollout.ids)


def _checked(reward: Any) -> float:
    if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
        raise MambaError(f"'reward' must return a finite number, not {reprlib.repr(reward)}")
    return float(reward)
