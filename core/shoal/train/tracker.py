"""Copies a run folder to W&B as it grows: python -m shoal.train.tracker ASSIGNMENT_AS_JSON

The job has ended when standard input closes. If an online run cannot start or cannot finish, this
process starts again offline, and writes the whole run for `wandb sync`.
"""

import contextlib
import json
import math
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from shoal.launch.job import STOP_SIGNALS
from shoal.startup import collect_rarely
from shoal.train.folder import RunFolder
from shoal.train.status import read_status
from shoal.train.tracking import Assignment, Identity, tracker_command

_POLL = 0.25  # seconds between looks at the metrics
_EXIT_CODES = {"finished": 0, "stopped": 255}  # 255 is W&B's own code for an interrupted run


class Tail:
    """Reads the rows that a file has gained. A restarted job may cut the file back."""

    def __init__(self, path: Path, after: int) -> None:
        self.path = path
        self.step = after  # W&B's steps cannot go back, so rows up to this one are left out
        self._offset, self._line = 0, b""  # of the last line read

    def rows(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            if file.read(len(self._line)) != self._line:
                self._offset, self._line = file.seek(0), b""
            while (line := file.readline()).endswith(b"\n"):
                self._offset, self._line = file.tell() - len(line), line
                try:
                    row = json.loads(line)
                except ValueError:  # the file was cut back during this reading
                    continue
                if row["step"] > self.step:
                    self.step = row["step"]
                    yield row


class Tracker:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.folder = RunFolder(assignment.folder)
        self.online = assignment.mode == "online"
        self.ended = threading.Event()
        self._leaving = threading.RLock()

    def run(self) -> None:
        threading.Thread(target=self._watch_launcher, daemon=True).start()
        self._prepare_environment()
        import wandb

        # A job that is refused before its first row leaves W&B as it was.
        while not self._has_news() and not self.ended.wait(_POLL):
            pass
        if self.assignment.earlier and not self._has_news():
            return
        try:
            self._copy(self._start(wandb))
            wandb.teardown()
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            if self.online:
                self._go_offline(reason)
            _say(f"W&B could not record {self.folder.path}: {reason}. Training is not affected.")

    def _has_news(self) -> bool:
        return self.folder.metrics_version() != self.assignment.metrics_version

    def _prepare_environment(self) -> None:
        # wandb's own telemetry follows these variables, and not the arguments of init.
        os.environ["WANDB_MODE"] = self.assignment.mode
        if not self.online:
            os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_STATS="true")
        os.environ.pop("WANDB_SERVICE", None)  # a parent's service, which may end before this job
        earlier = self.assignment.earlier
        # In the environment, the id holds under a sweep agent too, and after going offline.
        os.environ["WANDB_RUN_ID"] = (
            earlier.id if earlier else os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex()
        )
        sys.argv = self.assignment.command  # W&B shows it as the run's command

    def _start(self, wandb: Any) -> Any:
        options, earlier = self.assignment.options, self.assignment.earlier
        project = options.project or os.environ.get("WANDB_PROJECT", "shoal")
        return wandb.init(
            project=earlier.project if earlier else project,
            entity=earlier.entity if earlier else options.entity,
            name=options.name,
            group=options.group,
            tags=options.tags or None,
            dir=self.folder.path,
            config=self.assignment.logged,
            resume="allow" if earlier and (self.online or earlier.step) else None,
            settings=wandb.Settings(
                silent=True,
                console="off",
                program=self.assignment.command[0],
                init_timeout=options.timeout,
                stop_fn=self._stop_job,
                x_stats_pid=self.assignment.launcher,
                x_stats_track_process_tree=True,
            ),
        )

    def _copy(self, run: Any) -> None:
        earlier = self.assignment.earlier
        identity = Identity(
            id=run.id,
            project=run.project,
            entity=run.entity or None,
            mode=self.assignment.mode,
            step=earlier.step if earlier else 0,
        )
        identity.save(self.folder)
        if self.online:
            with contextlib.suppress(OSError):
                print(f"{'W&B':<15}{run.url}", flush=True)
        # The server knows how far it got, so what an outage kept from it is sent now.
        tail = Tail(self.folder.metrics, run.step - 1 if self.online else identity.step)
        ended = False
        while not ended:
            ended = self.ended.wait(_POLL)
            for row in tail.rows():
                run.log(_with_nan(row), step=row["step"], commit=True)
        state, message = read_status(self.folder)
        if state == "finished":
            run.summary.update(_with_nan(json.loads(self.folder.summary.read_text())))
        elif message:
            run.summary["error"] = message
        run.finish(_EXIT_CODES.get(state, 1))
        self._leaving.acquire()  # it is too late to go offline
        identity.step = max(tail.step, identity.step)
        identity.save(self.folder)

    def _watch_launcher(self) -> None:
        while os.read(0, 1):
            pass
        self.ended.set()
        if self.online:
            time.sleep(timeout := self.assignment.options.timeout)
            self._go_offline(f"the upload did not end within wandb.timeout={timeout:g} seconds")

    def _stop_job(self) -> None:
        """The run was stopped on W&B's page."""
        if not self.ended.is_set():
            os.kill(self.assignment.launcher, signal.SIGTERM)

    def _go_offline(self, reason: str) -> NoReturn:
        self._leaving.acquire()
        for service in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                service.kill()
        _say(
            f"W&B is not getting this run: {reason}. It is kept offline. Upload it later with: "
            f"wandb sync {shlex.quote(str(self.folder.path / 'wandb'))}/offline-run-*"
        )
        # The whole run, because `wandb sync` would append again what has already arrived.
        earlier = self.assignment.earlier
        changes = {"mode": "offline", "earlier": earlier and earlier.model_copy(update={"step": 0})}
        command = tracker_command(self.assignment.model_copy(update=changes))
        os.execv(command[0], command)


def _with_nan(row: dict[str, Any]) -> dict[str, Any]:
    """The run folder has null for a number that is not finite."""
    return {key: math.nan if value is None else value for key, value in row.items()}


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"shoal: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    collect_rarely()
    # Batch systems signal every process of a job. This one still has the run to close.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    Tracker(Assignment.model_validate(json.loads(sys.argv[1]))).run()
