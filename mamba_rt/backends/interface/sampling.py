"""From logits to tokens and log-probabilities."""

from typing import NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Tensor


class Settings(NamedTuple):
    """How one sequence draws, as a row of f32."""

    temperature: float = 1  # 0 is greedy
    top_k: float = 0  # 0 is off
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    logprobs: float = 0  # whether they are wanted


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
    ) -> None:
        """For each row whose position is not -1: draws its token, marks it in `seen`, and advances the position.

        Only ids within the width of `seen` are drawn. The penalty comes first, then temperature, top-k, top-p and
        min-p; ties at a cut stay in. The draw depends on the row's seed and position alone.
        `logprobs` (f32) gets the token's log-probability under the logits as given, or just its logit if not wanted.
        """

    def score(self, likeliest: Tensor, logprobs: Tensor, logits: Tensor, targets: Tensor) -> None:
        """Fills each row's likeliest id, and its target's log-probability in the wide type."""
