"""Drawing the next token in NumPy, with the same random numbers as the GPU."""

import numpy as np

from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.backends.interface.sampling import DRAWN, UNSTEERED, Settings, Steering, groups_of
from mamba_rt.backends.reference.random import random_bits
from mamba_rt.backends.reference.runtime import CpuRuntime


class Sampling(CpuRuntime):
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
        for row in np.flatnonzero(positions >= 0):
            how, scores = Settings(*settings[row].tolist()), logits[row, : seen.shape[1]].astype(np.float64)
            slot = row if steering.slots is None else steering.slots[row]
            if (penalty := how.repetition_penalty) != 1:
                scores = np.where(seen[slot], np.where(scores > 0, scores / penalty, scores * penalty), scores)
            if how.has_offsets:
                scores += steering.offsets[slot]
            if how.has_mask:
                allowed = np.unpackbits(steering.masks[row].view(np.uint8), count=len(scores), bitorder="little")
                scores[allowed == 0] = -np.inf
            if how.temperature:
                key = random_bits(seeds[row], positions[row])
                token = tokens[row] = _draw(scores, how, key, groups_of(logits.shape[1]))
            else:
                token = tokens[row] = scores.argmax()
            logprobs[row] = logits[row, token] - (_log_sum_exp(logits[row]) if how.logprobs else 0)
            if how.has_offsets:
                steering.offsets[slot, token] -= 0 if seen[slot, token] == DRAWN else how.presence_penalty
                steering.offsets[slot, token] -= how.frequency_penalty
            seen[slot, token] = DRAWN
            positions[row] += 1

    def score(self, likeliest: Tensor, logprobs: Tensor, logits: Tensor, targets: Tensor) -> None:
        likeliest[...] = logits.argmax(axis=1)
        logprobs[...] = logits[np.arange(len(targets)), targets] - _log_sum_exp(logits)

    def top_logprobs(self, ids: Tensor, logprobs: Tensor, logits: Tensor, counts: Tensor, vocabulary: int) -> None:
        for row in np.flatnonzero(counts):
            scores, count = logits[row, :vocabulary], min(counts[row], vocabulary)
            contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
            best = contenders[np.argsort(-scores[contenders], kind="stable")][:count]
            ids[row] = -1
            ids[row, : len(best)], logprobs[row, : len(best)] = best, scores[best] - _log_sum_exp(logits[row])


def _draw(scores: np.ndarray, how: Settings, key: np.ndarray, groups: int) -> np.intp:
    gaps = (scores.max() - scores) / how.temperature
    masses = np.where(gaps <= _widest_gap(gaps, int(how.top_k), how.top_p, how.min_p), np.exp(-gaps), 0)
    ids = np.arange(len(masses))
    group = _race(np.bincount(ids % groups, masses, groups), key, np.arange(groups))
    members = ids[group::groups]
    return members[_race(masses[members], key, groups + members)]


def _race(masses: np.ndarray, key: np.ndarray, runners: np.ndarray) -> np.intp:
    """Each runner's time is exponential, so each wins in proportion to its mass."""
    uniform = ((random_bits(key, runners) >> 32) + 0.5) / 2**32
    return (masses / -np.log1p(-uniform)).argmax()


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    top = logits.max(axis=-1)
    return top + np.log(np.exp(logits - top[..., None]).sum(axis=-1))


def _widest_gap(gaps: np.ndarray, top_k: int, top_p: float, min_p: float) -> float:
    """How far a token's log-probability may lie below the best one's."""
    limit = np.partition(gaps, top_k - 1)[top_k - 1] if 0 < top_k < len(gaps) else np.inf
    if top_p < 1 and len(kept := np.sort(gaps[gaps <= limit])):
        mass = np.exp(-kept).cumsum()
        limit = kept[np.searchsorted(mass, top_p * mass[-1])]
    return min(limit, -np.log(min_p)) if min_p else limit
