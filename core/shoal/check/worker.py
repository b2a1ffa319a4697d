"""One worker of `shoal check`: python -m shoal.check.worker SECONDS SUBJECT_AS_JSON"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import shoal
from shoal.check import Subject, verdicts
from shoal.launch.reports import report
from shoal.startup import collect_rarely


def main(subject: Subject, patience: float) -> None:
    failed = []
    pending = verdicts(subject)
    while True:
        with _watched(subject, patience):
            verdict = next(pending, None)
        if verdict is None:
            break
        if shoal.rank() == 0:
            print(f"  {verdict}", flush=True)
        if verdict.status == "FAILED":
            failed.append(verdict.property)
    if failed and shoal.rank() == 0:
        report("refused", f"{subject.plugin} failed: {', '.join(failed)}.")
        sys.exit(1)


@contextlib.contextmanager
def _watched(subject: Subject, patience: float) -> Iterator[None]:
    """End the job if a plugin is stuck, and say where this rank is."""
    watched = threading.get_ident()

    def give_up() -> None:
        if place := subject.place(traceback.walk_stack(sys._current_frames()[watched])):
            print(f"  rank {shoal.rank()} is at {place}\n", end="", flush=True)
        time.sleep(1)  # for the other ranks to say the same
        report(
            "refused",
            f"{subject.plugin} failed: a check has not ended after {patience:g} s. If it is only "
            "slow, raise --timeout.",
        )
        os._exit(1)

    timer = threading.Timer(patience, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


if __name__ == "__main__":
    collect_rarely()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"  # its warnings would repeat each failure
    main(Subject(**json.loads(sys.argv[2])), float(sys.argv[1]))
