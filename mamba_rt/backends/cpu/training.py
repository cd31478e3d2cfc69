"""The loss, the scores that equal it, and AdamW."""

from mamba_rt.backends.cpu.runtime import TASK_SIZE, CompiledRuntime
from mamba_rt.backends.interface.core import Status
from mamba_rt.backends.interface.runtime import Tensor
from mamba_rt.utils.sizes import ceil_div


class Training(CompiledRuntime):
    def softmax_loss(self, losses: Tensor, logits: Tensor, targets: Tensor, scales: Tensor) -> Tensor:
        scales = None if scales is None else scales.astype(self.wide)
        self._by_rows("softmax_loss", logits.shape, losses, logits, targets, scales)
        return None if scales is None else logits

    def score(self, likeliest: Tensor, logprobs: Tensor, logits: Tensor, targets: Tensor) -> None:
        self._by_rows("score", logits.shape, likeliest, logprobs, logits, targets)

    def adamw(
        self,
        master: Tensor,
        copy: Tensor,
        grads: Tensor,
        moments: Tensor,
        status: Tensor,
        learning_rate: Tensor,
        betas: tuple[float, float],
        eps: float,
        decay: float,
    ) -> None:
        now, rate = Status(*status.tolist()), float(learning_rate[0])
        corrections = [1 - beta ** max(now.updates, 1) for beta in betas]
        averaging = now.gradient_factor, 1 - betas[0], 1 - betas[1], corrections[1]
        factors = map(float, (*averaging, eps, 1 - rate * decay, rate / corrections[0]))
        tasks = ceil_div(len(master), TASK_SIZE)
        self._launch("adamw", tasks, len(master), TASK_SIZE, master, copy, grads, moments, *factors)
