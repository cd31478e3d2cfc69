"""Launches for Muon. Matrices of one shape go through the Newton-Schulz iteration together, as batched GEMMs."""

import itertools
from collections.abc import Sequence

from mamba_rt.backends.cuda.device import Argument
from mamba_rt.backends.cuda.launch.eager import Strided
from mamba_rt.backends.cuda.launch.extras.matmul import Matmuls
from mamba_rt.backends.cuda.launch.extras.slots import strided, swapped
from mamba_rt.backends.cuda.tensor import Tensor, vector_width
from mamba_rt.backends.interface.core import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, Matrices
from mamba_rt.backends.interface.extras.matmul import Matmul, MatmulOptions
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.utils.sizes import ceil_div, power_of_two, round_up


class Muon(Matmuls):
    def muon(
        self,
        group: Sequence[Matrices],
        status: Tensor,
        learning_rate: Tensor,
        momentum: float,
        scale: float,
        decay: float,
    ) -> None:
        rows, cols = group[0].shape
        tall, wide, count = round_up(rows, 8), round_up(cols, 8), sum(each.count for each in group)
        dtype = DTYPES["bf16"] if self.dtype.itemsize == 2 else self.wide
        edges = itertools.accumulate((each.count * tall for each in group), initial=0)
        places = list(itertools.starmap(slice, itertools.pairwise(edges)))

        x = self.unpadded((count * tall, wide), dtype)
        for each, place in zip(group, places, strict=True):
            parts = min(256, power_of_two(ceil_div(rows * cols, 4096)))
            shape = {"VEC": vector_width(4, cols, each.grad, each.momentum), "PARTS": parts}
            sums = self.empty((each.count * parts,), self.wide)
            arguments: tuple[Argument, ...] = sums, each.grad, each.momentum, status, momentum, rows * cols
            self.launch("optim/muon_momentum", sums.size, *arguments, T=self.wide, **shape)
            arguments = x[place], each.grad, sums, rows, cols, tall, wide
            self.launch("optim/muon_normalize", sums.size, *arguments, T=dtype, **shape)

        for _ in range(NEWTON_SCHULZ_STEPS):
            x = self._newton_schulz(strided(x, (count, tall, wide))).reshape(*x.shape)

        for each, place in zip(group, places, strict=True):
            arguments = each.master, each.copy, each.grad, x[place], status, learning_rate, scale, decay, rows, tall
            self.elementwise("optim/muon_apply", each.master.shape, *arguments, most=4, Update=dtype)

    def _newton_schulz(self, x: Strided) -> Tensor:
        """a x + (b G + c G G) x, where G is the smaller of x's two Gram matrices."""
        (a, b, c), (count, rows, cols) = NEWTON_SCHULZ, x.shape

        def product(
            left: Strided, right: Strided, alpha: float = 1, beta: float = 0, plus: Strided | None = None
        ) -> Tensor:
            return self.matmuls([Matmul(left, right, plus)], MatmulOptions(x.dtype, alpha, beta))[0]

        square = count, min(rows, cols), min(rows, cols)
        gram = strided(product(swapped(x), x) if rows > cols else product(x, swapped(x)), square)
        mix = strided(product(gram, gram, c, b, gram), square)
        return product(x, mix, 1, a, x) if rows > cols else product(mix, x, 1, a, x)
