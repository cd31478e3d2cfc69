"""How much of a GPU's peak a run uses: its model FLOPs utilisation (MFU)."""

import math

from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.parameters import Entry, Parameters, Role
from mamba_rt.training.objectives import Network

# NVIDIA's figures for dense 16-bit products with f32 sums, in TFLOP/s. The first part of a name that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def peak_speed(network: Network, length: int, gpus: int) -> float | None:
    """The tokens/s at which the GPUs would be at their peak. None for a device that is not listed."""
    tera = next((tera for part, tera in PEAKS.items() if part in network.ops.description), None)
    return tera and gpus * tera * 1e12 / token_flops(network.config, network.parameters, length)


def token_flops(config: ModelConfig, parameters: Parameters, length: int) -> float:
    """Of the linear layers and causal attention, forward and backward. Scans and recomputation do not count."""

    def products(name: str, entry: Entry) -> float:
        if entry.role is not Role.MATRIX or (name.endswith("embedding.weight") and not config.tie_embeddings):
            return 0
        used = config.moe.top_k / entry.experts if entry.experts else 1
        return math.prod(entry.shape) * used * (2 if entry.frozen else 3)

    heads, _, head_dim = config.attention.sizes(config.d_model)
    attention = 3 * length * heads * head_dim * sum("attention" in kind for kinds in config.blocks for kind in kinds)
    return 2 * (sum(products(name, entry) for name, entry in parameters.entries.items()) + attention)
