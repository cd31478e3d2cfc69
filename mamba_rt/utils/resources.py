"""Finds the folders that ship with the package, and the one for caches."""

import os
import sys
from pathlib import Path


def shipped(name: str) -> Path:
    """`kernels` or `configs`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    if chosen := os.environ.get("MAMBA_RT_CACHE"):
        return Path(chosen)
    home = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(home or os.path.expanduser("~/.cache")) / "mamba-rt"
