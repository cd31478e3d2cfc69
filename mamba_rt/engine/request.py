"""A prompt, and how to continue it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Protocol, runtime_checkable

import numpy as np

from mamba_rt.backends.interface.sampling import MAX_TOP
from mamba_rt.engine.state import SequenceState
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Natural, NotNegative, Positive, Rule, Seed, Share

Penalty = Annotated[float, Rule("from -100 to 100", lambda value: -100 <= value <= 100)]
TopCount = Annotated[int, Rule(f"from 0 to {MAX_TOP}", lambda value: 0 <= value <= MAX_TOP)]


@dataclass(frozen=True)
class SamplingParams:
    """How to continue one prompt. docs/engine.md describes each setting."""

    max_new_tokens: Natural = 16
    temperature: NotNegative = 1.0  # 0 is greedy
    top_k: Natural = 0  # 0 is off
    top_p: Share = 1.0
    min_p: Annotated[float, Rule("from 0 to 1", lambda value: 0 <= value <= 1)] = 0.0
    repetition_penalty: Positive = 1.0
    seed: Seed | None = None  # None draws one
    stop: tuple[Annotated[str, Rule("text that is not empty", bool)], ...] = ()
    stop_ids: tuple[Natural, ...] = ()
    logprobs: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Mapping[Natural, Penalty] | None = None
    top_logprobs: TopCount = 0
    prompt_logprobs: bool = False


@runtime_checkable
class Constraint(Protocol):
    """Says which tokens may come next. Its methods are called by the thread that steps the engine."""

    def allowed(self) -> Any:
        """Bytes or an array, in which bit i % 8 of byte i // 8 allows token i. None allows all."""

    def advance(self, token: int) -> bool | None:
        """Takes the token that was drawn. True says that the output is complete, which ends the request."""


@dataclass(eq=False)
class Request:
    prompt: np.ndarray  # at least one id
    sampling: SamplingParams
    seed: int
    memory: SequenceState | None = None  # of what came before the prompt
    constraint: Constraint | None = None
    output: list[int] = field(default_factory=list)  # so far
    cached_tokens: int | None = None  # of the prompt, that the prefix cache held when the request first ran
    wants_scores: bool = field(init=False)  # whether the prompt's log-probabilities have yet to be found

    def __post_init__(self) -> None:
        self.wants_scores = self.sampling.prompt_logprobs

    @property
    def start(self) -> int:
        """The position of the prompt's first token."""
        return self.memory.length if self.memory else 0

    @cached_property
    def end(self) -> int:
        """The position of the last new token, which is never read."""
        return self.start + len(self.prompt) - 1 + self.sampling.max_new_tokens

    def ids(self) -> np.ndarray:
        """The prompt and the output so far."""
        return np.concatenate([self.prompt, self.output], dtype=np.int32) if self.output else self.prompt


def token_ids(values: Any, name: str, dimensions: int, vocabulary: int, least: int = 0) -> np.ndarray:
    form = "text or a list of token ids" if dimensions == 1 else "an array of token ids, (sequences, length)"
    try:
        ids = np.asarray(values)
    except ValueError:
        raise MambaError(f"{name} must be {form}, and its rows differ in length") from None
    if ids.size == 0:
        raise MambaError(f"{name} must not be empty")
    if ids.ndim != dimensions or ids.dtype.kind not in "iu":
        raise MambaError(f"{name} must be {form}, not {ids.dtype} of shape {ids.shape}")
    if ids.min() < least or ids.max() >= vocabulary:
        outside = ids[(ids < least) | (ids >= vocabulary)][0]
        raise MambaError(f"id {outside} in {name} is outside the vocabulary of {vocabulary}")
    return ids.astype(np.int32)
