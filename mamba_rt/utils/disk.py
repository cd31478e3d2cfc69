"""Locks, and writes that survive a crash."""

import contextlib
import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"  # ends the name of whatever is still being written
UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL  # how network file systems decline a call


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Gives True with the lock held, or False on a file system that has no locks.

    Without `wait`, raises BlockingIOError if another process holds the lock. A lock ends when its holder dies.
    """
    with path.open("ab") as file:
        held = True
        try:
            _lock(file.fileno(), wait)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            held = False
        yield held


def _lock(descriptor: int, wait: bool) -> None:
    if sys.platform == "win32":
        import msvcrt
        import time

        while True:
            with contextlib.suppress(PermissionError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                break
            if not wait:
                raise BlockingIOError
            time.sleep(0.1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def replacing(path: Path, alone: bool = True) -> Iterator[Path]:
    """Gives the place to write a file or a folder. It becomes `path` whole and on disk, or not at all.

    Pass `alone=False` if other processes may be writing the same path, so that each gets a place of its own.
    """
    partial = path.with_name(path.name + ("" if alone else f".{secrets.token_hex(4)}") + PARTIAL)
    _delete(partial)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        partial.replace(path)
        _flush(path.parent)
    finally:
        _delete(partial)


def discard(path: Path) -> None:
    """Deletes a file or a folder, which is never seen half gone under its own name."""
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
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
