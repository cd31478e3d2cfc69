"""Where the commands start. This module imports next to nothing, so Ctrl-C is handled from the first moment."""

import importlib
import os
import signal
from types import ModuleType


def train() -> None:
    _import_command("train").main()


def infer() -> None:
    _import_command("infer").main()


def serve() -> None:
    _import_command("serve").main()


def _import_command(name: str) -> ModuleType:
    """Ctrl-C exits without raising, since an extension module turns KeyboardInterrupt into errors of its own."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        return importlib.import_module(f"mamba_rt.cli.{name}")
    finally:
        signal.signal(signal.SIGINT, previous)
