"""Makes a worker late by events, so that no test depends on the speed of the machine."""

import time


def hold(path):
    """Wait until another worker has made this file."""
    deadline = time.monotonic() + 60
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"nobody made {path.name}: the others are waiting for this worker")
        time.sleep(0.002)
