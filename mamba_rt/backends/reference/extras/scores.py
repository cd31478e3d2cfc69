"""Dense scores whose rows are divided by their L1 norms."""

import numpy as np

from mamba_rt.backends.interface.extras.scores import Scored
from mamba_rt.backends.reference.eager import Eager


class Scores(Eager):
    def l1_scores(self, scored: Scored) -> np.ndarray:
        return _Table(scored).p.reshape(-1, scored.length)

    def l1_scores_backward(self, d_scores: np.ndarray, scored: Scored) -> tuple[np.ndarray, np.ndarray]:
        table = _Table(scored)
        return table.backward(d_scores.reshape(table.p.shape))

    def l1_attention(self, scored: Scored, v: np.ndarray, width: int) -> np.ndarray:
        return _by_token(_Table(scored).p @ _by_head(v, scored, width))

    def l1_attention_backward(
        self, dy: np.ndarray, scored: Scored, v: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table, width = _Table(scored), dy.shape[1] // scored.heads
        dy = _by_head(dy, scored, width)
        dq, d_slopes = table.backward(dy @ _by_head(v, scored, width).mT)
        return dq, _by_token(table.p.mT @ dy).reshape(len(v), -1, v.shape[1]).sum(axis=1), d_slopes


class _Table:
    """The scores, as (sequence, head, t, s)."""

    def __init__(self, scored: Scored) -> None:
        self.q, self.scale = _by_head(scored.q, scored, scored.latent), scored.latent**-0.5
        times = np.arange(scored.length, dtype=self.q.dtype)
        self.offsets = times - times[:, None]
        raw = self.q @ self.q.mT * self.scale
        if scored.slopes is not None:
            raw += scored.slopes[:, None, None] * self.offsets
        self.norms = np.abs(raw).sum(axis=-1, keepdims=True) + 1e-6
        self.p = raw / self.norms

    def backward(self, dp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        d_raw = (dp - np.sign(self.p) * np.vecdot(dp, self.p)[..., None]) / self.norms
        return _by_token((d_raw + d_raw.mT) @ self.q * self.scale), (d_raw * self.offsets).sum(axis=(0, 2, 3))


def _by_head(x: np.ndarray, scored: Scored, width: int) -> np.ndarray:
    return x.reshape(scored.sequences, scored.length, -1, width).swapaxes(1, 2)


def _by_token(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(1, 2).reshape(x.shape[0] * x.shape[2], -1)
