"""Launches for clipping and AdamW."""

from mamba_rt.backends.cuda.runtime import CudaRuntime
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.utils.sizes import ceil_div


class Optim(CudaRuntime):
    def clip_and_unscale(
        self, status: Tensor, loss_scale: Tensor, grads: Tensor, clip: float, growth_interval: int
    ) -> None:
        blocks = min(1024, ceil_div(grads.size, 4096))
        partials = self.empty((blocks,), self.wide)
        self.launch("optim/square_sums", blocks, partials, grads, grads.size // 4, T=self.wide)
        self.launch(
            "optim/clip_and_unscale", 1, status, loss_scale, partials, blocks, clip, growth_interval, T=self.wide
        )

    def adamw(
        self,
        master: Tensor,
        copy: Tensor | None,
        grads: Tensor,
        moments: Tensor,
        status: Tensor,
        learning_rate: Tensor,
        betas: tuple[float, float],
        eps: float,
        decay: float,
    ) -> None:
        buffers = master, copy, grads, moments[0], moments[1], status, learning_rate
        scalars = master.size // 4, 1 - betas[0], 1 - betas[1], eps, decay
        self.launch("optim/adamw", ceil_div(master.size // 4, 256), *buffers, *scalars)
