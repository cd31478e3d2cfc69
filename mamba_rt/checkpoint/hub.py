"""Folders of model files, on this machine or on the Hugging Face Hub."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mamba_rt.utils import disk
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import import_extra

HUB_NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?")
FIRST_FILES = "config.json", "params.json", "tokenizer.json"  # every download that we can use has one of these

# Gives the path of a file by its name, fetching it if need be, or None if the folder has no such file.
Folder = Callable[[str], Path | None]


def open_folder(source: str | os.PathLike[str]) -> Folder:
    """Local paths come first: if a folder `runs` exists, `runs/typo` is a missing path and not a Hub name."""
    name = os.fspath(source)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return local_folder(Path(path))
    if os.path.exists(path):
        raise MambaError(f"{name!r} is a file: pass the folder that holds it")
    match = HUB_NAME.fullmatch(name)
    if not match or os.path.isdir(match["owner"]):
        raise MambaError(f"{name!r} does not exist")
    return _hub_folder(name, match["repository"], match["revision"] or "main")


def local_folder(path: Path) -> Folder:
    return lambda name: path / name if os.path.isfile(path / name) else None


def _hub_folder(name: str, repository: str, revision: str) -> Folder:
    """Every file comes from the commit that the revision names now, even if its branch moves meanwhile."""
    hub = import_extra("huggingface_hub", "hub", f"{name!r} is no folder here, and asking the Hugging Face Hub")
    try:
        listing = hub.HfApi().model_info(repository, revision=revision, timeout=30)
    except Exception as error:  # the types vary with the release and its HTTP client
        if snapshot := _cached_snapshot(hub, repository, revision):
            return local_folder(snapshot)
        raise MambaError(f"{name!r} is no folder here, and the Hugging Face Hub gave {_outcome(error)}") from None

    def fetch(file: str) -> Path | None:
        if not any(sibling.rfilename == file for sibling in listing.siblings):
            return None
        try:
            path = Path(hub.hf_hub_download(repository, file, revision=listing.sha))
        except Exception as error:
            raise MambaError(f"cannot fetch {file} of {name!r}: the Hugging Face Hub gave {_outcome(error)}") from None
        _record_commit(path.parents[2 + file.count("/")] / "refs" / revision, listing.sha)
        return path

    return fetch


def _record_commit(ref: Path, commit: str) -> None:
    """Offline, the cache finds a revision's commit in `refs/`. A download by commit does not write that entry."""
    with contextlib.suppress(OSError):  # a shared cache may be read-only
        if ref.name != commit and not (ref.is_file() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            with disk.replacing(ref, alone=False) as partial:
                partial.write_text(commit)


def _cached_snapshot(hub: Any, repository: str, revision: str) -> Path | None:
    """The folder of an earlier download, which may hold only some of the repository's files."""
    for file in FIRST_FILES:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(path := hub.try_to_load_from_cache(repository, file, revision=revision), str):
                return Path(path).parent
    return None


def _outcome(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        advice = "accept its terms on its page, and log in with 'hf auth login' or HF_TOKEN"
        return f"status {status}; if the name is right, the repository is gated or private: {advice}"
    if status == 404:
        return "status 404: it has no such repository or revision"
    return f"status {status}" if status else f"no answer ({type(error).__name__})"
