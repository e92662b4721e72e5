"""Turns a failure into a message and an exit status."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("W2T_DEBUG"):
            raise
        if isinstance(error, ValueError | OSError | ImportError):
            sys.exit(f"Error: {error}")
        sys.exit(f"Error: {type(error).__name__}: {error}\nSet W2T_DEBUG=1 to see where it happened.")
