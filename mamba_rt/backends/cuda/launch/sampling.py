"""The launches that take logits to tokens and log-probabilities."""

from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.sampling import groups_of


def log_softmax_shape(logits: Tensor) -> dict[str, int]:
    """The constants of kernels/layers/log_softmax.cuh, which order its sums."""
    return {"THREADS": groups_of(logits.shape[1]), "VEC": vector_width(4, logits.shape[1], logits)}


class Sampling(CudaRuntime):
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
        self._each_row(logits, tokens, logprobs, None, positions, seen, settings, seeds, seen.shape[1])

    def score(self, likeliest: Tensor, logprobs: Tensor, logits: Tensor, targets: Tensor) -> None:
        self._each_row(logits, likeliest, logprobs, targets, None, None, None, None, logits.shape[1])

    def _each_row(self, logits: Tensor, *arguments: Tensor | int | None) -> None:
        rows, width = logits.shape
        self.launch("layers/sample", rows, logits, *arguments, width, T=self.wide, **log_softmax_shape(logits))
