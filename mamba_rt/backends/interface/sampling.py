"""From logits to tokens and log-probabilities."""

from typing import NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Tensor

SEEN, DRAWN = 1, 2  # the marks of an id that is in the prompt, and of one that is in the output
MAX_TOP = 20  # the most ids that `top_logprobs` finds


class Settings(NamedTuple):
    """How one sequence draws, as a row of f32."""

    temperature: float = 1  # 0 is greedy
    top_k: float = 0  # 0 is off
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    logprobs: float = 0  # whether they are wanted
    presence_penalty: float = 0
    frequency_penalty: float = 0
    has_offsets: float = 0  # whether its row of `Steering.offsets` counts
    has_mask: float = 0


class Steering(NamedTuple):
    """What shapes a draw beside its settings."""

    slots: Tensor = None  # each sequence's row of `seen` and of `offsets`. None: the sequence's own number
    # In f32, added to the logits. A draw lowers its token's by the presence penalty if that is new, then by the other.
    offsets: Tensor = None
    masks: Tensor = None  # in int32, a row for each sequence: bit i % 32 of word i // 32 allows id i


UNSTEERED = Steering()


def groups_of(width: int) -> int:
    """A draw picks one of so many groups, then a token in it. Token i is in group i modulo their number."""
    return 1024 if width > 2048 else 64


class SamplingOps(Protocol):
    def sample(
        self,
        tokens: Tensor,
        logprobs: Tensor,
        positions: Tensor,
        seen: Tensor,
        logits: Tensor,
        settings: Tensor,
        seeds: Tensor,
        steering: Steering = UNSTEERED,
    ) -> None:
        """For each row whose position is not -1: draws its token, marks it in `seen`, and advances the position.

        Only ids within the width of `seen` are drawn. The repetition penalty comes first, then the offsets, the mask,
        temperature, top-k, top-p and min-p; ties at a cut stay in. The draw depends on the seed and position alone.
        `logprobs` (f32) gets the token's log-probability under the logits as given, or just its logit if not wanted.
        """

    def score(self, likeliest: Tensor, logprobs: Tensor, logits: Tensor, targets: Tensor) -> None:
        """Fills each row's likeliest id, and its target's log-probability in the wide type."""

    def top_logprobs(self, ids: Tensor, logprobs: Tensor, logits: Tensor, counts: Tensor, vocabulary: int) -> None:
        """Fills the first `counts[row]` columns with the row's likeliest ids below `vocabulary`, best first.

        The lower id wins a tie, and -1 says that there are no more. `logprobs` is f32.
        """
