"""Recognises files by their first bytes, so that a message can say what a wrong file is."""

import re

from mamba_rt.utils.errors import MambaError

LFS_POINTER = b"version https://git-lfs"
SIGNATURES = {
    rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....WEBP": "an image",
    rb"%PDF-\d": "a PDF file",
    rb"PK\x03\x04": "a zip archive, such as an Excel, .npz or PyTorch file",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file",
    rb"\x93NUMPY": "a NumPy array",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x1f\x8b\x08[\0\x08]": "a gzip file, which is read if its name ends in .gz",
    rb"\x28\xb5\x2f\xfd": "a Zstandard file, which is read if its name ends in .zst",
    rb"PAR1\x15": "a Parquet file, which is read if its name ends in .parquet",
    rb".{257}ustar(\0| +\0)": "a tar archive",
}
START = 512  # bytes that are enough to recognise any of them


def binary_kind(start: bytes) -> str | None:
    """What a file that starts with these bytes is, if it is a well-known kind that holds no plain text."""
    return next((kind for pattern, kind in SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise MambaError("a Git LFS pointer, not the file itself: run 'git lfs pull'")
