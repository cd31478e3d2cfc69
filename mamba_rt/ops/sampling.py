"""Drawing the next token."""

from typing import Protocol

from mamba_rt.ops.runtime import Tensor


class SamplingOps(Protocol):
    def sample(
        self, tokens: Tensor, positions: Tensor, seen: Tensor, logits: Tensor, settings: Tensor, seeds: Tensor
    ) -> None:
        """For each row whose position is not -1: draws its token, marks it in `seen`, and advances the position.

        A row of `settings` is temperature, top_k, top_p, min_p and repetition_penalty. The penalty comes first, and
        may overwrite the logits. Then come temperature (0 is greedy), top-k, top-p and min-p; ties at a cut stay in.
        The draw depends on the row's seed and position alone.
        """
