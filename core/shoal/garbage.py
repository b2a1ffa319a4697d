"""Python's garbage collector, in the processes that are Shoal's own."""

import atexit
import gc


def collect_rarely() -> None:
    """Importing TensorFlow and tracing make millions of objects that stay.

    By default, searching them for cycles again and again takes a third of a worker's start.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
