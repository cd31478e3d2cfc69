"""Answers to the names of mamba-ssm and causal-conv1d, in this process alone."""

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from mamba_rt.pytorch import block, conv, inference, mamba1, mamba2, mamba3, norms
from mamba_rt.utils.errors import MambaError


def _named(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


_CONV = _named(conv.causal_conv1d_fn, conv.causal_conv1d_update)
_SCANS = _named(mamba1.selective_scan_fn, mamba1.mamba_inner_fn)
_NORMS = _named(norms.RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn)
MODULES: dict[str, dict[str, Any]] = {
    "causal_conv1d": {"__version__": "1.7.0", **_CONV},
    "causal_conv1d.causal_conv1d_interface": _CONV,
    "mamba_ssm": {"__version__": "2.3.2", **_SCANS, **_named(mamba1.Mamba, mamba2.Mamba2, mamba3.Mamba3)},
    "mamba_ssm.modules.block": _named(block.Block),
    "mamba_ssm.modules.mamba_simple": _named(mamba1.Mamba),
    "mamba_ssm.modules.mamba2": _named(mamba2.Mamba2),
    "mamba_ssm.modules.mamba3": _named(mamba3.Mamba3),
    # Vision models import the reference beside the kernel, as their fallback for the CPU.
    "mamba_ssm.ops.selective_scan_interface": {**_SCANS, "selective_scan_ref": mamba1.selective_scan_fn},
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
    "mamba_ssm.ops.triton.layernorm": _NORMS,  # its name in mamba-ssm 1
    "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": norms.RMSNormGated, "rmsnorm_fn": norms.rmsnorm_fn},
    "mamba_ssm.ops.triton.selective_state_update": _named(inference.selective_state_update),
    "mamba_ssm.ops.triton.ssd_combined": _named(
        mamba2.mamba_chunk_scan_combined, mamba2.mamba_split_conv1d_scan_combined
    ),
    "mamba_ssm.utils.generation": _named(inference.InferenceParams),
}


def install() -> None:
    """From now on `import mamba_ssm` and `import causal_conv1d` find ours, even if the real ones are installed."""
    for name in ("mamba_ssm", "causal_conv1d"):
        if sys.modules.get(name) and getattr(sys.modules[name].__spec__, "origin", None) != __name__:
            raise MambaError(f"{name} has already been imported: call mamba_rt.pytorch.install() before that")
    for name, contents in MODULES.items():
        vars(_module(name)).update(contents)


def _module(name: str) -> ModuleType:
    """Makes it if need be, and the packages above it."""
    if not sys.modules.get(name):
        spec = importlib.machinery.ModuleSpec(name, loader=None, origin=__name__, is_package=True)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        package, _, last = name.rpartition(".")
        if package:
            setattr(_module(package), last, sys.modules[name])
    return sys.modules[name]
