"""Launches for the losses."""

from typing import NamedTuple

import numpy as np

from mamba_rt.backends.cuda.launch.gemm import Gemm, choose_tiling
from mamba_rt.backends.cuda.tensor import Tensor, TensorMap, vector_width
from mamba_rt.backends.interface.runtime import DTYPES, Parameter
from mamba_rt.utils.sizes import ceil_div

GROUP = 64  # logits, as in kernels/layers/log_softmax.cuh
LOSS_BLOCK = 8192  # tokens whose logits' gradients exist at one time
LOGITS_BLOCK = 2048  # and their f32 logits, where those are written


class Scored(NamedTuple):
    """Some of a batch's tokens."""

    losses: Tensor
    d_features: Tensor | None
    features: Tensor
    targets: Tensor
    weights: Tensor  # one for each, or one for all
    loss_scale: Tensor | None

    @property
    def weight_step(self) -> int:
        return 0 if self.weights.size == 1 else 1

    def blocks(self, size: int) -> list["Scored"]:
        parts = (slice(first, first + size) for first in range(0, self.losses.size, size))
        return [self._part(rows) for rows in parts]

    def _part(self, rows: slice) -> "Scored":
        d_features, weights = self.d_features and self.d_features[rows], self.weights
        weights = weights[rows] if self.weight_step else weights
        return Scored(self.losses[rows], d_features, self.features[rows], self.targets[rows], weights, self.loss_scale)


class Losses(Gemm):
    def cross_entropy(
        self,
        features: Tensor,
        head: Parameter,
        bias: Parameter | None,
        targets: Tensor,
        weights: Tensor,
        loss_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        d_features = self.empty(features.shape, self.dtype) if loss_scale else None
        whole = Scored(self.empty(targets.shape, self.wide), d_features, features, targets, weights, loss_scale)
        can_fuse = self.gemm_mode == "deterministic" and self.device.target.hopper and self.dtype == DTYPES["bf16"]
        aligned = vector_width(8, features.shape[1], features, head.value) == 8
        for block in whole.blocks(LOSS_BLOCK):
            if can_fuse and aligned and not bias:
                self._loss_from_shares(block, head)
            else:
                self._loss_from_logits(block, head, bias)
        return whole.losses, d_features

    def squared_error(
        self,
        losses: Tensor,
        outputs: Tensor,
        targets: Tensor,
        weight: Tensor | None = None,
        loss_scale: Tensor | None = None,
    ) -> Tensor | None:
        d_outputs = self.empty(outputs.shape, self.dtype) if weight else None
        arguments = losses, d_outputs, outputs, targets, weight, loss_scale
        self.elementwise("loss/squared_error", outputs.shape, *arguments, most=1)
        return d_outputs

    def _loss_from_logits(self, block: Scored, head: Parameter, bias: Parameter | None) -> None:
        rows, vocab = block.losses.size, head.value.shape[0]
        d_logits = self.empty((rows, vocab), self.dtype) if block.d_features else None
        for first, part in zip(range(0, rows, LOGITS_BLOCK), block.blocks(LOGITS_BLOCK), strict=True):
            logits, d_part = (
                self.linear(part.features, head, bias, wide=True),
                d_logits and d_logits[first:][:LOGITS_BLOCK],
            )
            arguments = (
                part.losses,
                d_part,
                logits,
                part.targets,
                part.weights,
                part.weight_step,
                part.loss_scale,
                vocab,
            )
            shape = {"THREADS": 1024 if vocab > 4096 else 128, "VEC": vector_width(4, vocab, logits)}
            self.launch("loss/cross_entropy", part.losses.size, *arguments, **shape)
        if d_logits:
            self.linear_backward(d_logits, block.features, head, bias, dx=block.d_features)

    def _loss_from_shares(self, block: Scored, head: Parameter) -> None:
        """kernels/loss/shares.cuh has the method."""
        losses, d_features, features, targets, weights, loss_scale = block
        (rows, width), vocab = features.shape, head.value.shape[0]
        references, target_logits, factors = (self.empty((rows,), self.wide) for _ in range(3))
        masses = self.empty((rows, ceil_div(vocab, GROUP)), np.float64)  # pairs of floats
        shares = self.empty((rows, vocab), self.dtype) if d_features else None
        scaled = self.empty(features.shape, self.dtype) if d_features else None
        warps = ceil_div(rows, 8)
        self.launch("loss/loss_references", warps, references, features, head.value, targets, rows, width)
        self.declare(writes=[references])

        tiling = choose_tiling(rows, vocab, width, True, False, self.device.multiprocessors)
        maps = TensorMap(shares or features, rows=16), TensorMap(features), TensorMap(head.value)
        arguments = *maps, masses, target_logits, references, targets, rows, vocab, width
        blocks, constants = self.ring_shape(tiling, rows, vocab, width)
        constants |= {"Out": self.dtype, "A_K_IN_ROW": True, "B_K_IN_ROW": True, "LEARNING": bool(shares)}
        self.launch("loss/loss_wgmma", blocks, *arguments, **constants)
        self.declare(writes=[masses, target_logits, shares or masses])

        found = features, masses, target_logits, references, targets, weights, block.weight_step, loss_scale
        self.launch("loss/loss_finish", warps, losses, shares, factors, scaled, *found, masses.shape[1], rows, width)
        if shares and scaled:
            if head.grad:
                self.gemm(head.grad, shares, scaled, transpose_a=True, accumulate=True)
            unscaled = self.empty(features.shape, self.wide)
            self.gemm(unscaled, shares, head.value)
            self.elementwise("loss/scale_rows", features.shape, d_features, unscaled, factors)
