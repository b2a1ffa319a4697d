"""How a worker tells the supervisor that it is joining, or why it is ending."""

import contextlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from types import TracebackType
from typing import Literal, NamedTuple, NoReturn

from shoal import environment

# raised: an uncaught exception, whose traceback is on stderr. refused: bad input, with a complete
# message. exiting: where sys.exit was called, which matters only if the job fails because of it.
# joining: it has begun to wait, inside MPI, for all the others.
Event = Literal["raised", "refused", "exiting", "joining"]


class Report(NamedTuple):
    event: Event
    text: str
    pid: int


def report(event: Event, text: str) -> None:
    if environment.REPORTS not in os.environ:
        return
    # A process that outlives its supervisor has nobody to tell.
    with contextlib.suppress(OSError), Path(os.environ[environment.REPORTS]).open("w") as pipe:
        print(json.dumps(Report(event, text, os.getpid())), file=pipe)


def watch_exits() -> None:
    """In a worker, report an uncaught exception at once, because the process may be slow to end."""
    if environment.REPORTS not in os.environ:
        return
    show, leave = sys.excepthook, sys.exit

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        show(kind, error, trace)
        summary = "".join(traceback.format_exception_only(error)).strip()
        report("raised", f"{kind.__name__}, shown above" if "\n" in summary else summary)

    def on_exit(status: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            report("exiting", "".join(traceback.format_stack()[:-1]))
        leave(status)

    sys.excepthook, sys.exit = on_exception, on_exit
