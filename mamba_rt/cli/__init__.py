"""The commands, and how they end."""

import contextlib
import os
import sys
from collections.abc import Iterator

from mamba_rt.utils.errors import MambaError


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns what the user can put right into one line on standard error and a non-zero exit."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except MambaError as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of host memory: {error}".removesuffix(": "))
    except OSError as error:
        sys.exit(f"error: {error.strerror}: {error.filename!r}" if error.filename else f"error: {error}")
