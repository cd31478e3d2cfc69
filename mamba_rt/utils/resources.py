"""Finds what is installed: the folders that ship with the package, the cache, and optional libraries."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from mamba_rt.utils.errors import MambaError


def shipped(name: str) -> Path:
    """A folder such as `kernels` or `configs`. A wheel has it inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    if chosen := os.environ.get("MAMBA_RT_CACHE"):
        return Path(chosen)
    home = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(home or os.path.expanduser("~/.cache")) / "mamba-rt"


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional library, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MambaError(f"{purpose} needs {module.partition('.')[0]}: pip install 'mamba-rt[{extra}]'") from None
