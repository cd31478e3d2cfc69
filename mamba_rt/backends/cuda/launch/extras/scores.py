"""Launches for dense scores whose rows are divided by their L1 norms."""

from mamba_rt.backends.cuda.launch.eager import Eager
from mamba_rt.backends.cuda.launch.reductions import Reductions
from mamba_rt.backends.cuda.tensor import Tensor
from mamba_rt.backends.interface.extras.scores import Scored
from mamba_rt.utils.sizes import ceil_div

TILE, WARPS = 64, 4


class Scores(Eager, Reductions):
    def l1_scores(self, scored: Scored) -> Tensor:
        p = self.unpadded((scored.q.shape[0] * scored.heads, scored.length), self.dtype)
        self._walk_scores("l1_scores", scored, [p])
        return p

    def l1_scores_backward(self, d_scores: Tensor, scored: Scored) -> tuple[Tensor, Tensor | None]:
        if not d_scores.aligned():  # padding its rows lets every tile load 16 bytes at a time
            d_scores = self.copied(d_scores)
        return self._scores_backward(d_scores, scored)[:2]

    def l1_attention(self, scored: Scored, v: Tensor, width: int) -> Tensor:
        y = self.unpadded((v.shape[0], scored.heads * width), self.dtype)
        self._walk_scores("l1_attention", scored, [y, v], v, width, made=width)
        return y

    def l1_attention_backward(self, dy: Tensor, scored: Scored, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        dv, width = self.unpadded(v.shape, self.dtype), dy.shape[1] // scored.heads
        dq, d_slopes, notes = self._scores_backward(dy, scored, v, width)
        self._walk_scores(
            "l1_backward_values", scored, [dv, notes, dy], v, width, made=width, heads=v.shape[1] // width
        )
        return dq, dv, d_slopes

    def _scores_backward(
        self, d_out: Tensor, scored: Scored, v: Tensor | None = None, width: int = 0
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """`d_out` is the gradient of P v, or without values that of P."""
        tiles = scored.sequences * ceil_div(scored.length, TILE)
        notes = self.empty((tiles * scored.heads * TILE * 2,), self.wide)
        dq, parts = self.unpadded(scored.q.shape, self.dtype), self.empty((tiles * WARPS, scored.heads), self.wide)
        self._walk_scores("l1_backward_rows", scored, [notes, parts, d_out, v], v, width)
        self._walk_scores("l1_backward_queries", scored, [dq, notes, d_out, v], v, width, made=scored.latent)
        d_slopes = self.blank((scored.heads,), self.wide) if scored.slopes else None
        if d_slopes:
            self.add_rows(d_slopes, parts)
        return dq, d_slopes, notes

    def _walk_scores(
        self,
        name: str,
        scored: Scored,
        tensors: list[Tensor | None],
        v: Tensor | None = None,
        width: int = 0,
        made: int = 1,
        heads: int = 0,
    ) -> None:
        """For a kernel of l1_attention/walk.cuh, whose result has `heads` heads, if not all, each `made` wide."""
        share = 1 if made <= TILE else 2 if made <= 2 * TILE or self.dtype.itemsize == 4 else 4
        blocks = scored.sequences * (heads or scored.heads) * ceil_div(scored.length, TILE)
        tiled = [scored.q, *filter(None, tensors if v else [])]  # P and dP see to themselves
        aligned = all(each.aligned() for each in tiled) and scored.latent % 8 == width % 8 == 0
        sizes = {"HEADS": scored.heads, "VALUE_HEADS": v.shape[1] // width if v else 1}
        sizes |= {"LATENT": scored.latent, "WIDTH": width, "SHARE": share}
        arguments = *tensors, scored.q, scored.slopes, scored.length, scored.latent**-0.5
        self.launch(
            f"extras/l1_attention/{name}", blocks * ceil_div(made, share * TILE), *arguments, **sizes, ALIGNED=aligned
        )
