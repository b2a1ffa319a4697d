"""A quicker start for the processes that are Shoal's own."""

import atexit
import gc
import importlib
import sys


def collect_rarely() -> None:
    """Importing TensorFlow and tracing make millions of objects that stay.

    By default, searching them for cycles again and again takes a third of a worker's start.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def import_keras() -> None:
    """Without Matplotlib, which it would load for galleries that no worker draws."""
    hidden = "matplotlib" not in sys.modules
    if hidden:
        sys.modules["matplotlib"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("keras")
    finally:
        if hidden:
            del sys.modules["matplotlib"]
