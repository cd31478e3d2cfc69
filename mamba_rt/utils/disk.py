"""Locks, and writes that survive a crash."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"  # ends the name of whatever is still being written


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Raises BlockingIOError if another process holds the lock. It ends with its holder, however that dies."""
    with path.open("ab") as file:
        if sys.platform == "win32":
            import msvcrt
            import time

            while True:
                with contextlib.suppress(PermissionError):
                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                    break
                if not wait:
                    raise BlockingIOError
                time.sleep(0.1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the place to write a file or a flat folder. It becomes `path` whole and on disk, or not at all."""
    partial = path.with_name(path.name + PARTIAL)
    _delete(partial)
    try:
        yield partial
        for written in [*partial.glob("*"), partial]:
            _flush(written)
        partial.replace(path)
        _flush(path.parent)
    finally:
        _delete(partial)


def discard(path: Path) -> None:
    """Deletes a file or a flat folder, which is never seen half gone under its own name."""
    _delete(path.replace(path.with_name(path.name.removesuffix(PARTIAL) + PARTIAL)))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
