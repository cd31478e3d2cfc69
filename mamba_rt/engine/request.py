"""A prompt, and how to continue it."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from mamba_rt.engine.state import SequenceState
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Natural, NotNegative, Positive, Rule, Seed, Share


@dataclass(frozen=True)
class SamplingParams:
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


@dataclass(eq=False)
class Request:
    prompt: np.ndarray  # at least one id
    sampling: SamplingParams
    seed: int
    memory: SequenceState | None = None  # of what came before the prompt
    finished: bool = False  # the caller sets this to give up the slot early

    @property
    def first_position(self) -> int:
        """Of the prompt's last token, which is the first decode step's input."""
        return (self.memory.length if self.memory else 0) + len(self.prompt) - 1

    @property
    def end(self) -> int:
        return self.first_position + self.sampling.max_new_tokens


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
