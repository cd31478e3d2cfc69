"""The launch that draws the next token."""

from mamba_rt.cuda.runtime import CudaRuntime
from mamba_rt.cuda.tensor import Tensor


class Sampling(CudaRuntime):
    def sample(
        self, tokens: Tensor, positions: Tensor, seen: Tensor, logits: Tensor, settings: Tensor, seeds: Tensor
    ) -> None:
        rows, vocab = logits.shape
        arguments = tokens, positions, seen, logits, settings, seeds, vocab
        self.launch("layers/sample", rows, *arguments, T=self.wide, THREADS=1024 if vocab > 2048 else 64)
