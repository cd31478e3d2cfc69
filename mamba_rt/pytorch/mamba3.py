"""Mamba-3's module, SISO and MIMO."""

from typing import Any

import torch
from torch import Tensor, nn

from mamba_rt.operators.passes.scans import MAX_RANK, STATE_PARTS, WIDEST_KEY
from mamba_rt.pytorch import ops
from mamba_rt.pytorch.arguments import expect, refuse, resets_of, sizes, wide_type
from mamba_rt.pytorch.inference import CachedMixer, InferenceParams, one_token
from mamba_rt.pytorch.norms import RMSNormGated
from mamba_rt.pytorch.parameters import count_heads, first_dt_bias, undecayed
from mamba_rt.utils.errors import MambaError

EPS = 1e-5  # of its three norms


class Mamba3(CachedMixer):
    """Like mamba-ssm's, it ignores `chunk_size`, `dropout`, `n_layer` and any other keyword.

    `A_activation` is ours: mamba-ssm 2.3.2 has softplus, and its later code has "heavy_tail".
    """

    def __init__(
        self, d_model: int, d_state: int = 128, expand: float = 2, headdim: int = 64, ngroups: int = 1,
        rope_fraction: float = 0.5, dt_min: float = 0.001, dt_max: float = 0.1, dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4, is_outproj_norm: bool = False, is_mimo: bool = False, mimo_rank: int = 4,
        chunk_size: int = 64, dropout: float = 0.0, layer_idx: int | None = None, n_layer: int | None = None,
        device: Any = None, dtype: Any = None, *, A_activation: str = "softplus", **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        rank, channels = mimo_rank if is_mimo else 1, int(expand * d_model)
        heads, angles = count_heads(channels, headdim, ngroups), int(d_state * rope_fraction) // 2
        if d_state % 2 or d_state > WIDEST_KEY or not 1 <= rank <= MAX_RANK:
            raise MambaError(f"'d_state' must be even and at most {WIDEST_KEY}, and 'mimo_rank' from 1 to {MAX_RANK}")
        if not 1 <= angles <= d_state // 2:
            raise MambaError(f"'rope_fraction' must turn from one pair to all of 'd_state', and is {rope_fraction}")
        if A_activation not in ("softplus", "heavy_tail"):
            raise MambaError(f"'A_activation' must be 'softplus' or 'heavy_tail', not {A_activation!r}")
        self.d_model, self.d_state, self.expand, self.d_inner = d_model, d_state, expand, channels
        self.headdim, self.nheads, self.num_bc_heads, self.num_rope_angles = headdim, heads, ngroups, angles
        self.is_mimo, self.mimo_rank, self.is_outproj_norm = is_mimo, rank, is_outproj_norm
        self.A_floor, self.A_activation, self.chunk_size, self.layer_idx = A_floor, A_activation, chunk_size, layer_idx

        def filled(value: float, width: int) -> nn.Parameter:
            return nn.Parameter(torch.full((heads, rank, width), value, device=device, dtype=torch.float32))

        self._width = 2 * channels + 2 * rank * ngroups * d_state + 3 * heads + angles
        self.in_proj = nn.Linear(d_model, self._width, False, device, dtype)
        self.dt_bias = undecayed(first_dt_bias(heads, dt_min, dt_max, dt_init_floor, device, torch.float32))
        self.B_bias, self.C_bias = filled(1, d_state), filled(1, d_state)
        self.B_norm, self.C_norm = (RMSNormGated(d_state, EPS, device=device, dtype=dtype) for _ in range(2))
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = (filled(value, headdim) for value in (1 / rank, 1, 1 / rank))
        self.D = undecayed(torch.ones(heads, device=device))
        if is_outproj_norm:
            self.norm = RMSNormGated(channels, EPS, headdim, device=device, dtype=dtype)
        self.out_proj = nn.Linear(channels, d_model, False, device, dtype)

    def forward(
        self, u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:  # fmt: skip
        """From (batch, seqlen, d_model) to the same. `seq_idx` or `cu_seqlens` keeps documents apart."""
        batch, length, _ = sizes("u", u, "batch", "seqlen", "d_model")
        if inference_params is None:
            if seq_idx is None and cu_seqlens is not None:
                places = torch.arange(batch * length, device=u.device).view(batch, length)
                seq_idx = torch.bucketize(places, cu_seqlens, right=True)
            return self._run(u, resets=resets_of(seq_idx, batch, length))
        refuse(**{"seq_idx with inference_params": seq_idx, "cu_seqlens with inference_params": cu_seqlens})
        states = self._get_states_from_cache(inference_params, batch)
        if inference_params.seqlen_offset > 0:
            return self.step(u, *states)[0]
        return self._run(u, states=states)

    def step(
        self, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """One token, as (batch, d_model) or (batch, 1, d_model). The states are updated in place."""
        states = angle_state, ssm_state, k_state, v_state
        token = u if u.dim() == 2 else one_token(u)
        with torch.no_grad():
            return self._run(token[:, None], states=states, goes_on=True).view(u.shape), *states

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, device: Any = None, dtype: Any = None, inplace_state: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        weight, heads = self.in_proj.weight, self.nheads
        return (
            weight.new_zeros(batch_size, heads, self.num_rope_angles, device=device, dtype=wide_type(weight)),
            weight.new_zeros(batch_size, heads, self.headdim, self.d_state, device=device, dtype=wide_type(weight)),
            weight.new_zeros(batch_size, self.mimo_rank, heads, self.d_state, device=device, dtype=dtype),
            weight.new_zeros(batch_size, heads, self.headdim, device=device, dtype=dtype),
        )

    def _run(
        self, u: Tensor, resets: Tensor | None = None, states: tuple[Tensor, ...] | None = None, goes_on: bool = False
    ) -> Tensor:
        """Fills the `states`, if any, and starts from them if it `goes_on`."""
        x, (batch, length, _), heads, rank = self.in_proj(u), u.shape, self.nheads, self.mimo_rank
        expect((batch, length, self._width), in_proj=x)
        named = {"x": x, **self._weights(), "resets": resets}
        shapes, parts = [(batch, length, self.d_inner)], []
        if states is not None:
            angles, s, k, v = states
            expect((batch, heads, self.num_rope_angles), angle_state=angles)
            expect((batch, heads, self.headdim, self.d_state), ssm_state=s)
            expect((batch, rank, heads, self.d_state), k_state=k)
            expect((batch, heads, self.headdim), v_state=v)
            parts = [s, k.transpose(1, 2), v, angles]
            shapes += [part.shape for part in parts]
        if goes_on:
            named |= {name: part.to(wide_type(x)) for name, part in zip(STATE_PARTS, parts, strict=True)}

        shape = heads, self.headdim, self.num_bc_heads, self.d_state, rank, self.num_rope_angles, self.is_mimo
        settings = states is not None, *shape, EPS, float(self.A_floor), self.A_activation == "heavy_tail"
        y, *final = ops.run("mamba3_mixer", named, settings, shapes)
        for part, values in zip(parts, final, strict=True):
            part.copy_(values.detach())
        return self.out_proj(y)

    def _weights(self) -> dict[str, Tensor]:
        """By their names in the pass."""
        heads, rank = self.nheads, self.mimo_rank
        groups = [
            ((heads,), {"dt_bias": self.dt_bias, "D": self.D}),
            ((self.d_state,), {"B_norm": self.B_norm.weight, "C_norm": self.C_norm.weight}),
            ((heads, rank, self.d_state), {"B_bias": self.B_bias, "C_bias": self.C_bias}),
        ]
        if self.is_outproj_norm:
            groups.append(((self.d_inner,), {"norm": self.norm.weight}))
        if self.is_mimo:
            mimo = {"mimo_x": self.mimo_x, "mimo_z": self.mimo_z, "mimo_o": self.mimo_o}
            groups.append(((heads, rank, self.headdim), mimo))
        weights: dict[str, Tensor] = {}
        for shape, group in groups:
            expect(shape, **group)
            weights |= group
        return weights
