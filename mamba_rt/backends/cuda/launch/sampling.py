"""The launches that take logits to tokens and log-probabilities."""

from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.sampling import UNSTEERED, Steering, groups_of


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
        steering: Steering = UNSTEERED,
    ) -> None:
        self._each_row(
            "sample", logits, tokens, logprobs, None, positions, seen, settings, seeds, *steering, seen.shape[1]
        )

    def score(self, likeliest: Tensor, logprobs: Tensor, logits: Tensor, targets: Tensor) -> None:
        self._each_row("sample", logits, likeliest, logprobs, targets, *[None] * 4, *UNSTEERED, logits.shape[1])

    def top_logprobs(self, ids: Tensor, logprobs: Tensor, logits: Tensor, counts: Tensor, vocabulary: int) -> None:
        self._each_row("top_logprobs", logits, ids, logprobs, counts, vocabulary)

    def _each_row(self, kernel: str, logits: Tensor, *arguments: Tensor | int | None) -> None:
        rows, width = logits.shape
        shape = {"THREADS": groups_of(width), "VEC": vector_width(4, width, logits)}
        self.launch(f"layers/{kernel}", rows, logits, *arguments, width, T=self.wide, **shape)
