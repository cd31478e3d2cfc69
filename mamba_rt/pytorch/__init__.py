"""A drop-in for mamba-ssm 2.3.2 and causal-conv1d, and the only package that imports PyTorch. See docs/pytorch.md."""

from mamba_rt.pytorch.aliases import install
from mamba_rt.pytorch.block import Block
from mamba_rt.pytorch.conv import causal_conv1d_fn, causal_conv1d_update
from mamba_rt.pytorch.inference import InferenceParams, selective_state_update
from mamba_rt.pytorch.mamba1 import Mamba, mamba_inner_fn, selective_scan_fn
from mamba_rt.pytorch.mamba2 import Mamba2, mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from mamba_rt.pytorch.mamba3 import Mamba3
from mamba_rt.pytorch.norms import RMSNorm, RMSNormGated, layer_norm_fn, rms_norm_fn, rmsnorm_fn

__all__ = [
    "Block",
    "InferenceParams",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "RMSNorm",
    "RMSNormGated",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "install",
    "layer_norm_fn",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]
