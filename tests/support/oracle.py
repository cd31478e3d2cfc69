"""The definition of the model: one document, one token at a time, in f64."""

import numpy as np

from families import MODULES, dragon
from formulas import mlp, norm

PROJECTIONS = ".in_proj.weight", ".out_proj.weight", ".fc1.weight", ".fc2.weight"


def within(weights, prefix):
    return {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}


def logits(config, weights, tokens):
    weights = {name: values.astype(np.float64) for name, values in weights.items()}
    table = weights["backbone.embedding.weight"]
    features = dragon.features if config.is_dragon else stacked
    features = features(config, weights, table[tokens] * config.embedding_multiplier)
    return features @ weights.get("lm_head.weight", table).T * config.logits_multiplier


def stacked(config, weights, h):
    weights = weights | {f"{name}.ternary": config.ternary for name in weights if name.endswith(PROJECTIONS)}
    for index, kinds in enumerate(config.blocks):
        layer = within(weights, f"backbone.layers.{index}.")
        for kind, before, name in zip(kinds, ("norm", "norm2"), ("mixer.", "mlp."), strict=False):
            h = h + config.residual_multiplier * block(
                kind, config, within(layer, name), norm(config, layer, before, h)
            )
    return norm(config, weights, "backbone.norm_f", h)


def block(kind, config, weights, u):
    if "&" in kind:
        return sum(block(each, config, within(weights, f"{each}."), u) for each in kind.split("&"))
    own = getattr(config, kind)
    u = u * getattr(own, "in_multiplier", 1)
    y = (
        mlp(weights, "", u, own.activation, own.gate_multiplier)
        if kind == "mlp"
        else MODULES[kind].mix(config, weights, u)
    )
    return y * getattr(own, "out_multiplier", 1)
