import numpy as np

from formulas import linear, rms, sigmoid, silu, softplus

SMALL = {
    "mamba3": {"d_model": 32, "n_layer": 2, "layers": ["mamba3"], "mamba3": {"d_state": 16, "headdim": 16}},
    "mamba3-odd": {
        "d_model": 69,
        "n_layer": 1,
        "layers": ["mamba3"],
        "mamba3": {
            "d_state": 74,
            "headdim": 69,
            "ngroups": 2,
            "rope_fraction": 0.9,
            "is_mimo": True,
            "mimo_rank": 3,
            "is_outproj_norm": True,
            "A_floor": 0.5,
            "A_activation": "softplus",
        },
    },
}
WIDE = {
    "mamba3-130m": {"d_model": 768, "n_layer": 2, "layers": ["mamba3"]},
    "mamba3-mimo": {"d_model": 768, "n_layer": 1, "layers": ["mamba3"], "mamba3": {"is_mimo": True}},
}


def mix(config, weights, u):
    own, channels = config.mamba3, config.mamba3.expand * config.d_model
    heads, rank = channels // own.headdim, own.mimo_rank if own.is_mimo else 1
    edges = np.cumsum([channels] * 2 + [rank * own.ngroups * own.d_state] * 2 + [heads] * 3)
    z, x, b, c, dt, a, trap, angle = np.split(linear(weights, "in_proj", u), edges, axis=1)
    z, v = (each.reshape(len(u), heads, 1, -1) * weights.get(name, 1) for each, name in ((z, "mimo_z"), (x, "mimo_x")))
    dt, lam = softplus(dt + weights["dt_bias"]), sigmoid(trap)
    rate = softplus(a) if own.A_activation == "softplus" else np.where(a >= 0, 1 + a, 1 / (1 + abs(a)))
    alpha = np.exp(-dt * np.maximum(rate, own.A_floor))
    pairs = np.arange(int(own.d_state * own.rope_fraction / 2))
    left, right = (pairs, pairs + own.d_state // 2) if own.is_mimo else (2 * pairs, 2 * pairs + 1)

    def keys(raw, name, theta):
        normed = rms(raw.reshape(rank, own.ngroups, -1), config.norm_eps) * weights[f"{name}_norm.weight"]
        made = normed.swapaxes(0, 1).repeat(heads // own.ngroups, axis=0) + weights[f"{name}_bias"]
        first, second, cos, sin = made[..., left], made[..., right], np.cos(theta), np.sin(theta)
        made[..., left], made[..., right] = first * cos - second * sin, first * sin + second * cos
        return made

    theta, y = 0, np.empty_like(v)
    state = previous = np.zeros((heads, own.headdim, own.d_state))
    for t in range(len(u)):
        decay, step, share = (each[t, :, None, None] for each in (alpha, dt, lam))
        theta = (theta + np.pi * np.tanh(angle[t]) * step) % (2 * np.pi)
        current = np.einsum("hrp,hrn->hpn", v[t], keys(b[t], "B", theta))
        state, previous = decay * state + (1 - share) * step * decay * previous + share * step * current, current
        y[t] = np.einsum("hpn,hrn->hrp", state, keys(c[t], "C", theta)) + weights["D"][:, None, None] * v[t]

    if own.is_outproj_norm:
        y = rms(y, config.norm_eps) * weights["norm.weight"].reshape(heads, 1, -1)
    return linear(weights, "out_proj", (weights.get("mimo_o", 1) * y * silu(z)).sum(axis=2).reshape(len(u), -1))
