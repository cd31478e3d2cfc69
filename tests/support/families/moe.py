import numpy as np

from formulas import linear, mlp, sigmoid

SMALL = {
    "moe": {
        "d_model": 32,
        "n_layer": 1,
        "layers": ["mamba2+moe"],
        "mamba2": {"d_state": 16, "headdim": 16},
        "moe": {"experts": 4, "width": 16, "shared_width": 16},
    },
    "moe-odd": {
        "d_model": 32,
        "n_layer": 2,
        "layers": ["attention&mamba2+mlp", "moe"],
        "embedding_multiplier": 3,
        "residual_multiplier": 0.7,
        "logits_multiplier": 0.6,
        "attention": {"num_heads": 4, "num_heads_kv": 2, "head_dim": 16, "in_multiplier": 1.2, "out_multiplier": 0.8},
        "mamba2": {
            "d_state": 16,
            "headdim": 16,
            "num_heads": 4,
            "norm_groups": 2,
            "in_multiplier": 1.25,
            "projection_multipliers": [0.6, 0.8, 0.7, 1.4, 0.9],
        },
        "mlp": {"width": 16, "bias": True, "gate_multiplier": 0.7, "out_multiplier": 1.3},
        "moe": {
            "experts": 9,
            "top_k": 3,
            "width": 13,
            "activation": "relu2",
            "router": "sigmoid",
            "scale": 2.5,
            "groups": 3,
            "top_groups": 2,
        },
    },
}
WIDE = {
    "moe-wide": {
        "d_model": 512,
        "n_layer": 3,
        "layers": ["mamba2", "mlp", "moe"],
        "mamba2": {"num_heads": 8, "headdim": 80, "ngroups": 2, "d_state": 256},
        "mlp": {"width": 704, "activation": "relu2"},
        "moe": {"experts": 8, "top_k": 3, "width": 208, "normalize": False},
    },
}


def mix(config, weights, u):
    own, y = config.moe, np.zeros_like(u)
    for t, x in enumerate(u):
        logits = linear(weights, "router", x)
        scores = sigmoid(logits) if own.router == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
        merits = scores + weights.get("router.selection_bias", 0)
        groups = sorted(
            np.split(np.arange(own.experts), own.groups), key=lambda group: -sum(sorted(merits[group])[-2:])
        )
        chosen = sorted(np.concatenate(groups[: own.top_groups]), key=lambda expert: -merits[expert])[: own.top_k]
        for expert in chosen:
            its = {
                name: np.split(weights[f"experts.{name}"], own.experts)[expert] for name in ("fc1.weight", "fc2.weight")
            }
            y[t] += (
                own.scale
                * scores[expert]
                / (scores[chosen].sum() if own.normalize else 1)
                * mlp(its, "", x, own.activation)
            )
    return y + mlp(weights, "shared.", u, own.activation) if own.shared_width else y
