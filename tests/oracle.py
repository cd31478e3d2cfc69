"""The definition of the model: one document, one token at a time, in f64."""

import numpy as np

from families import MODULES
from formulas import linear, rms, silu


def within(weights, prefix):
    return {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}


def logits(config, weights, tokens):
    weights = {name: values.astype(np.float64) for name, values in weights.items()}

    def norm(name, h):
        if config.rms_norm:
            return rms(h, config.norm_eps) * weights[f"{name}.weight"]
        return (
            rms(h - h.mean(axis=1, keepdims=True), config.norm_eps) * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    h = weights["backbone.embedding.weight"][tokens]
    for index, kind in enumerate(config.layer_kinds):
        layer = f"backbone.layers.{index}"
        h = h + MODULES[kind].mix(config, within(weights, f"{layer}.mixer."), norm(f"{layer}.norm", h))
        if config.d_intermediate:
            y, gate = np.split(linear(weights, f"{layer}.mlp.fc1", norm(f"{layer}.norm2", h)), 2, axis=1)
            h = h + linear(weights, f"{layer}.mlp.fc2", y * silu(gate))
    return norm("backbone.norm_f", h) @ weights.get("lm_head.weight", weights["backbone.embedding.weight"]).T
