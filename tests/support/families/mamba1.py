import numpy as np

from formulas import conv, linear, rms, silu, softplus

SMALL = {
    "mamba1": {"d_model": 32, "n_layer": 2, "layers": ["mamba1"], "mamba1": {"dt_rank": 24}},
    "mamba1-odd": {
        "d_model": 23,
        "n_layer": 1,
        "layers": ["mamba1"],
        "mamba1": {
            "d_state": 19,
            "expand": 3,
            "dt_rank": 5,
            "bias": True,
            "conv_bias": False,
            "mixer_rms_eps": 1e-6,
            "mixer_rms_weights": True,
        },
    },
}
WIDE = {
    "mamba1-130m": {"d_model": 768, "n_layer": 2, "layers": ["mamba1"]},
    "mamba1-falcon": {"d_model": 256, "n_layer": 1, "layers": ["mamba1"], "mamba1": {"mixer_rms_eps": 1e-6}},
}


def mix(config, weights, u):
    own = config.mamba1
    x, z = np.split(linear(weights, "in_proj", u), 2, axis=1)
    x = silu(conv(weights, "conv1d", x))
    r, b, c = np.split(linear(weights, "x_proj", x), [-2 * own.d_state, -own.d_state], axis=1)
    if own.mixer_rms_eps:
        r, b, c = (
            rms(each, own.mixer_rms_eps) * weights.get(f"{name}_norm.weight", 1)
            for name, each in (("dt", r), ("B", b), ("C", c))
        )
    dt = softplus(linear(weights, "dt_proj", r))

    state, y = np.zeros((x.shape[1], own.d_state)), np.empty_like(x)
    for t in range(len(u)):
        state = np.exp(-dt[t, :, None] * np.exp(weights["A_log"])) * state + np.outer(dt[t] * x[t], b[t])
        y[t] = state @ c[t] + weights["D"] * x[t]
    return linear(weights, "out_proj", y * silu(z))
