"""A layer of the residual stack."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mamba_rt.pytorch.inference import InferenceParams
from mamba_rt.pytorch.norms import RMSNorm, layer_norm_fn
from mamba_rt.utils.errors import MambaError

Maker = Callable[[int], nn.Module]  # takes the width


class Block(nn.Module):
    """Adds the last layer's branch to the residual stream, norms that, and returns its own branch and the stream.

    With `mlp_cls=nn.Identity` it has only the mixer.
    """

    def __init__(
        self, dim: int, mixer_cls: Maker, mlp_cls: Maker, norm_cls: Maker = nn.LayerNorm, fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        if mlp_cls is nn.Identity:
            self.mlp = None
        else:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)
        if fused_add_norm and not isinstance(self.norm, nn.LayerNorm | RMSNorm):
            raise MambaError(f"'fused_add_norm' needs a LayerNorm or our RMSNorm, not {type(self.norm).__name__}")

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None = None, inference_params: InferenceParams | None = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        normed, residual = self._add_norm(self.norm, hidden_states, residual)
        branch = self.mixer(normed, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is not None:
            normed, residual = self._add_norm(self.norm2, branch, residual)
            branch = self.mlp(normed)
        return branch, residual

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    def _add_norm(self, norm: nn.Module, branch: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.fused_add_norm:
            return layer_norm_fn(
                branch, norm.weight, norm.bias, residual, eps=norm.eps, prenorm=True,
                residual_in_fp32=self.residual_in_fp32, is_rms_norm=isinstance(norm, RMSNorm),
            )  # fmt: skip
        total = branch if residual is None else branch + residual
        return norm(total.to(norm.weight.dtype)), total.float() if self.residual_in_fp32 else total
