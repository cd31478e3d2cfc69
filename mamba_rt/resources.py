"""Finds the folders that ship with the package."""

from pathlib import Path


def shipped(name: str) -> Path:
    """`kernels` or `configs`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name
