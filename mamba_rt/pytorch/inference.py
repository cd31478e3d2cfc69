"""Decoding: the cache that the modules share, and one token of a scan."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mamba_rt.pytorch import ops
from mamba_rt.pytorch.arguments import cast, expect, expect_shape, sizes
from mamba_rt.utils.errors import MambaError


@dataclass
class InferenceParams:
    """While `seqlen_offset` is 0, a module reads a prompt and leaves its state here. After that it takes one token."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)  # by `layer_idx`
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class CachedMixer(torch.nn.Module):
    layer_idx: int | None

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, ...]:
        """Subclasses in other people's code call this by mamba-ssm's name."""
        if self.layer_idx is None:
            raise MambaError("'inference_params' needs a module that was given a 'layer_idx'")
        cache = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(batch_size, inference_params.max_seqlen)
        elif initialize_states:
            for state in cache[self.layer_idx]:
                state.zero_()
        return cache[self.layer_idx]


def one_token(hidden_states: Tensor) -> Tensor:
    if sizes("hidden_states", hidden_states, "batch", "1", "d_model")[1] != 1:
        raise MambaError(f"a step takes one token, not {hidden_states.shape[1]}: a prompt needs 'seqlen_offset' 0")
    return hidden_states[:, 0]


def keep_last_inputs(conv_state: Tensor, x: Tensor) -> None:
    """Fills (batch, dim, width) from the end of `x` (batch, seqlen, dim), behind zeros if that is shorter."""
    last = x.detach()[:, -conv_state.shape[2] :].transpose(1, 2)
    conv_state.copy_(functional.pad(last, (conv_state.shape[2] - last.shape[2], 0)))


@torch.no_grad()
def selective_state_update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Takes `state` (batch, dim, dstate) or (batch, nheads, dim, dstate) on by one token, in place.

    `state_batch_indices` gives each sequence's row of a larger state; a negative one is padding, and gets zeros.
    """

    def with_axis(tensor: Tensor | None, axis: int, axes: int) -> Any:
        """Adds that of the heads, or of the groups, if it is absent."""
        return tensor.unsqueeze(axis) if tensor is not None and tensor.dim() == axes - 1 else tensor

    state, A, shape = with_axis(state, 1, 4), with_axis(A, 0, 3), x.shape
    x, dt, B, C, z = (with_axis(each, 1, 3) for each in (x, dt, B, C, z))
    D, dt_bias = with_axis(D, 0, 2), with_axis(dt_bias, 0, 2)
    slots, heads, head_dim, size = sizes("state", state, "batch", "nheads", "dim", "dstate")
    batch, groups, _ = sizes("B", B, "batch", "ngroups", "dstate")
    if heads % groups:
        raise MambaError(f"the groups of 'B' must divide the {heads} heads, and {groups} does not")
    if state_batch_indices is None:
        batch = slots
    else:
        expect_shape("state_batch_indices", state_batch_indices, (batch,))
    expect((batch, heads, head_dim), x=x, dt=dt, z=z)
    expect((heads, head_dim, size), A=A)
    expect((batch, groups, size), B=B, C=C)
    expect((heads, head_dim), D=D, dt_bias=dt_bias)

    B, C, z, indices = cast(B, x.dtype), cast(C, x.dtype), cast(z, x.dtype), cast(state_batch_indices, torch.int32)
    return ops.state_update(state, x, dt, A, B, C, D, z, dt_bias, indices, dt_softplus).view(shape)
