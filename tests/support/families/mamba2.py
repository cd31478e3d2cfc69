import numpy as np

from formulas import conv, linear, rms, silu, softplus

SMALL = {
    "mamba2": {"d_model": 32, "n_layer": 2, "mamba2": {"d_state": 16, "headdim": 16}},
    "mamba2-odd": {
        "d_model": 15,
        "n_layer": 1,
        "rms_norm": False,
        "tie_embeddings": False,
        "pad_vocab_size_multiple": 1,
        "mamba2": {"d_state": 7, "headdim": 5, "ngroups": 3, "d_conv": 3, "norm_before_gate": True, "bias": True},
    },
    "mamba2-tiles": {
        "d_model": 72,
        "n_layer": 1,
        "d_intermediate": 8,
        "mamba2": {"d_state": 200, "headdim": 72, "rmsnorm": False, "conv_bias": False, "dt_limit": [0.002, 0.05]},
    },
}
WIDE = {
    "mamba2-130m": {"d_model": 768, "n_layer": 2, "vocab_size": 50277},
    "mamba2-two-heads": {"d_model": 64, "n_layer": 2},
    "mamba2-groups": {"d_model": 512, "n_layer": 1, "d_intermediate": 1000, "mamba2": {"ngroups": 4, "d_state": 64}},
}


def mix(config, weights, u):
    own, channels = config.mamba2, config.mamba2.channels(config.d_model)
    heads, keys = channels // own.headdim, own.ngroups * own.d_state
    projected = linear(weights, "in_proj", u) * np.repeat(
        own.projection_multipliers, [channels, channels, keys, keys, heads]
    )
    z, xbc, dt = np.split(projected, [channels, 2 * channels + 2 * keys], axis=1)
    x, b, c = np.split(silu(conv(weights, "conv1d", xbc)), [channels, channels + keys], axis=1)
    x = x.reshape(len(u), heads, own.headdim)
    b, c = (each.reshape(len(u), own.ngroups, -1).repeat(heads // own.ngroups, axis=1) for each in (b, c))
    dt = np.clip(softplus(dt + weights["dt_bias"]), *own.dt_limit)

    state, y = np.zeros((heads, own.headdim, own.d_state)), np.empty_like(x)
    for t in range(len(u)):
        decay = np.exp(-dt[t] * np.exp(weights["A_log"]))
        state = decay[:, None, None] * state + np.einsum("h,hp,hn->hpn", dt[t], x[t], b[t])
        y[t] = np.einsum("hpn,hn->hp", state, c[t]) + weights["D"][:, None] * x[t]

    def norm(values):
        return (
            rms(values.reshape(len(u), own.norm_groups or own.ngroups, -1), config.norm_eps).reshape(z.shape)
            * weights["norm.weight"]
        )

    y = y.reshape(z.shape)
    if not own.rmsnorm:
        return linear(weights, "out_proj", y * silu(z))
    return linear(weights, "out_proj", norm(y) * silu(z) if own.norm_before_gate else norm(y * silu(z)))
