import math

import numpy as np

from formulas import coded, norm, sigmoid, softplus


def _case(d_model, n_layer, **own):
    sizes = {"d_model": d_model, "n_layer": n_layer}
    return sizes | {"layers": "dragon", "rms_norm": False, "tie_embeddings": False, "dragon": own}


SMALL = {
    "dragon": _case(32, 2, heads=2, expand=2),
    "dragon-rwkv8": _case(32, 2, heads=2, expand=2, memory="rwkv8"),
    "dragon-rope": _case(15, 3, heads=3, expand=2, position="rope"),
    "dragon-pope": _case(21, 1, heads=3, expand=1, position="pope") | {"rms_norm": True, "tie_embeddings": True},
    "dragon-slopes": _case(72, 1, heads=1, expand=1, slopes=[0.01], threshold=0.05),
    "dragon-tanh": _case(15, 2, heads=3, expand=1, norm="tanh"),
    "dragon-erf": _case(32, 2, heads=2, expand=2, norm="erf"),
}
WIDE = {"dragon-256": _case(256, 2), "dragon-256-rwkv8": _case(256, 2, memory="rwkv8")}


def features(config, weights, embedded):
    own, width = config.dragon, config.d_model
    wx, wy, wd = (weights[f"backbone.mixer.{name}.weight"] for name in ("encoder_x", "encoder_y", "decoder"))
    if config.ternary:
        wx, wy, wd = (coded(each, "ternary") for each in (wx, wy, wd))
    wx, wy = (each.reshape(own.heads, -1, width) for each in (wx, wy))
    latent = wx.shape[1]
    rho = np.zeros((config.n_layer, own.heads, latent * (1 + (own.position == "pope")), width))
    totals = np.zeros((config.n_layer, own.heads, latent))

    def n(x):
        if own.norm == "standard":
            return norm(config, weights, "backbone.norm", x)
        weight, bias, alpha, shift = (
            weights.get(f"backbone.norm.{name}", 0) for name in ("weight", "bias", "alpha", "shift")
        )
        return weight * np.vectorize(getattr(math, own.norm))(alpha * x + shift) + bias

    def times(weight, x):
        return weight @ (coded(x, "int8", "token") if config.ternary else x)

    def remember(layer, head, position, q, v):
        state, total = rho[layer, head], totals[layer, head]
        if own.memory == "rwkv8":
            w = sigmoid(weights["backbone.mixer.raw_decay"]).reshape(own.heads, latent)[head]
            y = q / (q.sum() + 1e-6) @ (state / (total[:, None] + 1e-6))
            state[:], total[:] = w[:, None] * state + np.outer(q, v), w * total + q
            return y
        slope = own.slopes[head] if own.slopes else 2 ** (-head / own.heads)
        q = turned(own.position, q, position)
        y = q @ state
        state[:] = (np.exp(-slope) if own.position == "alibi" else 1) * (state + np.outer(q, v))
        return y

    out = np.empty_like(embedded)
    for position, x in enumerate(n(embedded)):
        for layer in range(config.n_layer):
            u = []
            for head in range(own.heads):
                a = np.maximum(times(wx[head], x) - own.threshold, 0)
                c = n(remember(layer, head, position, a, x))
                u.append(a * np.maximum(times(wy[head], c) - own.threshold, 0))
            x = n(x + n(times(wd, np.concatenate(u))))
        out[position] = x
    return out


def turned(mode, q, position):
    phases = position * 65536.0 ** (-np.arange(len(q)) / len(q))
    cos, sin = np.cos(phases), np.sin(phases)
    if mode == "pope":
        return np.concatenate([softplus(q) * cos, softplus(q) * sin])
    if mode == "rope":
        even, odd, cos, sin = q[::2], q[1::2], cos[::2], sin[::2]
        return np.stack([even * cos - odd * sin, odd * cos + even * sin], axis=1).ravel()
    return q
