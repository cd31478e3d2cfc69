"""The two functions of causal-conv1d."""

from typing import Any

import torch
from torch import Tensor

from mamba_rt.pytorch import ops
from mamba_rt.pytorch.arguments import cast, expect, expect_shape, filter_taps, is_silu, resets_of, sizes, wide_type
from mamba_rt.utils.errors import MambaError


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None, return_final_states: bool = False, final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:  # fmt: skip
    """Convolves `x` (batch, dim, seqlen) with `weight` (dim, width). A state is (batch, dim, width - 1)."""
    batch, channels, length = sizes("x", x, "batch", "dim", "seqlen")
    past = filter_taps("weight", weight, channels) - 1
    expect((channels,), bias=bias)
    expect((batch, channels, past), initial_states=initial_states, final_states_out=final_states_out)

    state = None if initial_states is None else cast(initial_states.transpose(1, 2), wide_type(x))
    named = {"x": ops.channels_last(x), "weight": weight, "bias": bias, "state": state}
    named["resets"] = resets_of(seq_idx, batch, length)
    shapes = [(batch, length, channels)]
    if return_final_states:
        shapes.append((batch, past, channels))
    out, *final = ops.run("conv", named, (return_final_states, is_silu(activation)), shapes)
    if seq_idx is not None:
        out = out.masked_fill(seq_idx[..., None] < 0, 0)  # padding
    out = ops.channels_first(out, like=x)
    if not return_final_states:
        return out
    state = final[0].transpose(1, 2)
    return out, state.to(x.dtype) if final_states_out is None else final_states_out.copy_(state)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    cache_seqlens: Tensor | None = None, conv_state_indices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Takes `conv_state` (batch, dim, at least width - 1) on by `x` (batch, dim) or (batch, dim, seqlen), in place.

    With `cache_seqlens`, the state is a ring, and they count the tokens that it has taken. `conv_state_indices` gives
    each sequence's row of a larger state; a negative one is padding, and gets zeros.
    """
    tokens = x[..., None] if x.dim() == 2 else x
    batch, channels, length = sizes("x", tokens, "batch", "dim", "seqlen")
    slots, _, kept = sizes("conv_state", conv_state, "batch", "dim", "state_len")
    expect((batch if conv_state_indices is None else slots, channels, kept), conv_state=conv_state)
    if kept < filter_taps("weight", weight, channels) - 1:
        raise MambaError(f"'conv_state' must hold at least width - 1 = {weight.shape[1] - 1} tokens, not {kept}")
    for name, numbers in ("cache_seqlens", cache_seqlens), ("conv_state_indices", conv_state_indices):
        if numbers is not None:
            expect_shape(name, numbers, (batch,))

    state = conv_state if conv_state_indices is None else conv_state[conv_state_indices.clamp(min=0)]
    if cache_seqlens is not None:
        state = _rotated(state, cache_seqlens)
    window = torch.cat([state.to(x.dtype).transpose(1, 2), tokens.transpose(1, 2)], dim=1).transpose(1, 2)
    out = causal_conv1d_fn(window, weight, bias, activation=activation)[..., kept:]
    state = window[..., length:]
    if cache_seqlens is not None:
        state = _rotated(state, -(cache_seqlens + length))
    if conv_state_indices is not None:
        # Every row is rewritten, because leaving out the padding would make the host wait for the indices.
        chosen, sequence = (torch.arange(slots, device=x.device)[:, None] == conv_state_indices).max(dim=1)
        state = torch.where(chosen[:, None, None], state[sequence], conv_state)
        out = out.masked_fill(conv_state_indices[:, None, None] < 0, 0)
    conv_state.copy_(state)
    return out[..., 0] if x.dim() == 2 else out


def _rotated(state: Tensor, shifts: Tensor) -> Tensor:
    """Each sequence's tokens, from the place that its shift names and round to the one before."""
    places = (shifts[:, None] + torch.arange(state.shape[2], device=state.device)) % state.shape[2]
    return state.gather(2, places[:, None].expand_as(state))
