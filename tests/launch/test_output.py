from pathlib import Path

from shoal.launch.output import Relay, Terminal
from support.commands import wait_until

STARTUP = b"""WARNING: All log messages before absl::InitializeLog() is called are written to STDERR
I0000 00:00:17.39    2972 port.cc:153] oneDNN custom operations are on.
E0000 00:00:17.76    5730 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)
=== Source Location Trace: ===
external/xla/xla/stream_executor/cuda/cuda_status.cc:50

"""
ERROR = b"E0000 00:00:18.11    5730 op_kernel.cc:1857] OP_REQUIRES failed: out of memory\n"


def test_start_up_notices_are_logged_but_only_errors_are_shown(tmp_path):
    with (tmp_path / "shown").open("wb") as file:
        relay = Relay(Terminal(file.fileno()), "[1] ", tmp_path / "log")
        for start in range(0, len(STARTUP + ERROR), 7):
            relay.feed((STARTUP + ERROR)[start : start + 7])
        assert wait_until(lambda: not relay.terminal.backlog, 5)
    assert (tmp_path / "shown").read_bytes() == b"[1] " + ERROR
    assert (tmp_path / "log").read_bytes() == STARTUP + ERROR


def test_one_workers_unfinished_line_never_runs_into_anothers(tmp_path):
    with (tmp_path / "shown").open("wb") as file:
        terminal = Terminal(file.fileno())
        first, second = Relay(terminal, "[0] ", None), Relay(terminal, "[1] ", None)
        first.feed(b"10%\r20%")
        first.flush(now=True)
        second.feed(b"caf\xe9\n")
        first.feed(b" done\n")
        assert wait_until(lambda: not terminal.backlog, 5)
    assert (tmp_path / "shown").read_bytes() == b"[0] 10%\r[0] 20%\n[1] caf\xe9\n[0]  done\n"


def test_a_log_on_a_full_disk_is_given_up_aloud_and_the_output_goes_on(tmp_path):
    with (tmp_path / "shown").open("wb") as file:
        relay = Relay(Terminal(file.fileno()), "", Path("/dev/full"))
        relay.feed(b"one\n")
        relay.feed(b"two\n")
        assert wait_until(lambda: not relay.terminal.backlog, 5)
    warning, *lines = (tmp_path / "shown").read_text().splitlines()
    assert "Cannot write /dev/full (No space left on device)" in warning and lines == ["one", "two"]
