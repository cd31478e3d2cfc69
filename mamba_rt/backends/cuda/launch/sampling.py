"""The launches that take logits to tokens and log-probabilities."""

from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.sampling import groups_of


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
        shape = {"THREADS": groups_of(width), "VEC": vector_width(4, width, logits)}
        self.launch("layers/sample", rows, logits, *arguments, width, T=self.wide, **shape)
