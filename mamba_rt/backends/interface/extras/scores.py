"""Dense scores, each row divided by its L1 norm. They are not causal, and q is also the key. For each head:

R[t, s] = q[t] . q[s] / sqrt(L) + slope (s - t)          P[t, s] = R[t, s] / (sum over u of |R[t, u]| + 1e-6)
"""

from typing import NamedTuple, Protocol

from mamba_rt.backends.interface.runtime import Tensor


class Scored(NamedTuple):
    length: int
    heads: int
    q: Tensor
    slopes: Tensor | None  # absent ones are 0

    @property
    def sequences(self) -> int:
        return self.q.shape[0] // self.length

    @property
    def latent(self) -> int:
        return self.q.shape[1] // self.heads


class ScoresOps(Protocol):
    def l1_scores(self, scored: Scored) -> Tensor:
        """P, with a row for each sequence, head and t."""

    def l1_scores_backward(self, d_scores: Tensor, scored: Scored) -> tuple[Tensor, Tensor]:
        """The gradients of q and the slopes. The last means nothing if they are absent."""

    def l1_attention(self, scored: Scored, v: Tensor, width: int) -> Tensor:
        """P v. The values have all heads, each `width` wide, or one that they share."""

    def l1_attention_backward(self, dy: Tensor, scored: Scored, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, v and the slopes. The last means nothing if they are absent."""
