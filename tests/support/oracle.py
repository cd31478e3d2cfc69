"""The definition of the model: one document, one token at a time, in f64."""

import numpy as np

from families import MODULES, dragon
from formulas import linear, norm, silu

PROJECTIONS = ".in_proj.weight", ".out_proj.weight", ".fc1.weight", ".fc2.weight"


def within(weights, prefix):
    return {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}


def logits(config, weights, tokens):
    weights = {name: values.astype(np.float64) for name, values in weights.items()}
    table = weights["backbone.embedding.weight"]
    features = dragon.features if config.is_dragon else stacked
    return features(config, weights, table[tokens]) @ weights.get("lm_head.weight", table).T


def stacked(config, weights, h):
    weights = weights | {f"{name}.ternary": config.ternary for name in weights if name.endswith(PROJECTIONS)}
    for index, kind in enumerate(config.layer_kinds):
        layer = f"backbone.layers.{index}"
        h = h + MODULES[kind].mix(config, within(weights, f"{layer}.mixer."), norm(config, weights, f"{layer}.norm", h))
        if config.d_intermediate:
            u = norm(config, weights, f"{layer}.norm2", h)
            y, gate = np.split(linear(weights, f"{layer}.mlp.fc1", u), 2, axis=1)
            h = h + linear(weights, f"{layer}.mlp.fc2", y * silu(gate))
    return norm(config, weights, "backbone.norm_f", h)
