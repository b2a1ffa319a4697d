"""Passes a worker's output on in whole lines, without TensorFlow's start-up notices."""

import os
import queue
import re
import select
import threading
import time
from pathlib import Path

from shoal.launch.job import Job, frame

# Notices that TensorFlow prints before it reads its log level, or at the level of errors.
_NOISE = re.compile(
    rb"WARNING: All log messages before absl::InitializeLog\(\) is called"
    rb"|To enable the following instructions: "
    rb"|Skipping registering GPU devices\.\.\."
    rb"|I\d{4} [\d:.]+ +\d+ (port|cpu_feature_guard|cudart_stub)\.cc:\d+\]"
    rb"|[EW]\d{4} [\d:.]+ +\d+ \S+\] .*cuInit: (UNKNOWN ERROR \(303\)|CUDA_ERROR_NO_DEVICE)"
)
_REST_OF_NOTICE = re.compile(rb"(=== Source Location Trace: ===|\S+\.cc:\d+)?\s*$")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_PATIENCE = 0.1  # seconds before an unfinished line, such as a prompt or a progress bar, is shown
_LONGEST_LINE = 1 << 16
MOST_BACKLOG = 1 << 20  # bytes, beyond which a worker's output is left in its pipe


class Terminal:
    """One of the launcher's own streams, which knows whose unfinished line it shows.

    A thread does the writing, so that a reader who stops, as `less` does, cannot stop supervision.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.unfinished: object = None
        self.error: OSError | None = None
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._written = 0
        self._writer = threading.Thread(target=self._write_for_ever, daemon=True)

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def write(self, writer: object, label: bytes, text: bytes) -> None:
        start = b"" if self.unfinished is writer else b"\n" * (self.unfinished is not None) + label
        self.unfinished = None if text.endswith((b"\n", b"\r")) else writer
        if self._writer.ident is None:  # only now: workers are best forked with no thread about
            self._writer.start()
        self._queued += len(start + text)
        self._queue.put(start + text)

    def _write_for_ever(self) -> None:
        while data := self._queue.get():
            rest = data
            while rest and self.error is None:
                try:
                    rest = rest[os.write(self.descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [self.descriptor], [])
                except OSError as error:
                    self.error = error
            self._written += len(data)

    def end_line(self) -> None:
        if self.unfinished is not None:
            self.write(self.unfinished, b"", b"\n")


class Relay:
    """Carries one stream of one worker."""

    def __init__(self, terminal: Terminal, label: str, log: Path | None) -> None:
        self.terminal = terminal
        self.label = label.encode()
        self.log = log
        self.muted = False
        self._in_notice = False
        self._held = b""
        self._held_since = 0.0

    @classmethod
    def of(cls, job: Job, rank: int, terminal: Terminal) -> "Relay":
        label = f"[{rank}] " if job.label_output and job.workers > 1 else ""
        log = Path(job.log_folder, f"rank{rank}.log") if job.log_folder else None
        return cls(terminal, label, log)

    def feed(self, data: bytes) -> None:
        self._keep(data)
        lines = _LINE.findall(self._held + data)
        if not self._held or len(lines) > 1:
            self._held_since = time.monotonic()
        unfinished = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE
        self._held = lines.pop() if unfinished else b""
        for line in lines:
            self._show(line)

    def flush(self, *, now: bool = False) -> None:
        if self._held and (now or time.monotonic() - self._held_since > _PATIENCE):
            held, self._held = self._held, b""
            self._show(held)

    def _keep(self, data: bytes) -> None:
        """A log that cannot be written is no reason to stop a job."""
        if self.log is None:
            return
        try:
            with self.log.open("ab") as log:
                log.write(data)
        except OSError as error:
            warning = f"shoal: Cannot write {self.log} ({error.strerror}), so it ends here.\n"
            self.terminal.write(None, b"", os.fsencode(warning))
            self.log = None

    def _show(self, text: bytes) -> None:
        continues = self._in_notice and _REST_OF_NOTICE.match(text)
        self._in_notice = bool(continues or _NOISE.match(text))
        if not self.muted and not self._in_notice:
            self.terminal.write(self, self.label, text)


class Forwarder:
    """Carries one stream of one worker to a Relay in the launcher."""

    def __init__(self, channel: Terminal, rank: int, stream: int) -> None:
        self.terminal = channel
        self.rank, self.stream = rank, stream
        self.muted = False

    def feed(self, data: bytes) -> None:
        message = frame("output", self.rank, self.stream, self.muted, data.decode("latin-1"))
        self.terminal.write(None, b"", message)

    def flush(self, *, now: bool = False) -> None:
        pass
