"""Writes text that came from a model or a file, which must not be able to control the user's terminal."""

import sys

CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
SPELLED_OUT = {code: repr(chr(code))[1:-1] for code in CONTROLS if chr(code) not in "\n\t"}


def write(text: str) -> None:
    """A terminal sees control characters spelled out, such as `\\x1b`. A pipe or a file gets the exact text."""
    print(text.translate(SPELLED_OUT) if sys.stdout.isatty() else text, end="", flush=True)


def say(text: str) -> None:
    """Writes a line to standard error."""
    print(text.translate(SPELLED_OUT), file=sys.stderr)
