"""Folders of model files, on this machine or on the Hugging Face Hub."""

import contextlib
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mamba_rt.utils.errors import MambaError

HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")

# Gives the path of a file by its name, fetching it if need be, or None if the folder has no such file.
Folder = Callable[[str], Path | None]


def open_folder(source: str | os.PathLike[str]) -> Folder:
    """What is on this machine comes first: `runs/typo` is no hub name where there is a `runs`."""
    name = os.fspath(source)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return local_folder(Path(path))
    if os.path.exists(path):
        raise MambaError(f"{name!r} is a file: pass the folder that holds it")
    match = HUB_NAME.fullmatch(name)
    if not match or os.path.isdir(match[1]):
        raise MambaError(f"{name!r} does not exist")
    return _hub_folder(name)


def local_folder(path: Path) -> Folder:
    return lambda name: path / name if os.path.isfile(path / name) else None


def _hub_folder(name: str) -> Folder:
    hub = import_extra("huggingface_hub", f"{name!r} is no folder here, and asking the Hugging Face Hub")
    try:
        listing = hub.HfApi().model_info(name, timeout=30)
    except Exception as error:  # the types vary with the release and its HTTP client
        with contextlib.suppress(OSError, ValueError):
            return local_folder(Path(hub.snapshot_download(name, local_files_only=True)))
        raise MambaError(f"{name!r} is no folder here, and the Hugging Face Hub gave {_outcome(error)}") from None

    def fetch(file: str) -> Path | None:
        if not any(sibling.rfilename == file for sibling in listing.siblings):
            return None
        try:
            return Path(hub.hf_hub_download(name, file))
        except Exception as error:
            raise MambaError(f"cannot fetch {file} of {name!r}: the Hugging Face Hub gave {_outcome(error)}") from None

    return fetch


def _outcome(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"status {status}" if status else f"no answer ({type(error).__name__})"


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MambaError(f"{purpose} needs {module}: pip install 'mamba-rt[hub]'") from None
