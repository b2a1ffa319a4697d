"""The group's counters, and the timeline."""

import json
import sys
import time

import numpy as np
import pytest

import shoal
from support.commands import SHOAL, run, write


def test_a_late_rank_shows_as_the_others_waiting(workers):
    def seconds():
        group = shoal.world()
        shoal.barrier()
        before = np.array([group.seconds_waiting, group.seconds_transferring, time.monotonic()])
        if group.rank == 1:
            time.sleep(0.3)
        shoal.all_reduce(np.ones(1000))
        return [group.seconds_waiting, group.seconds_transferring, time.monotonic()] - before

    (waiting, transferring, elapsed), late = workers(2).run(seconds)
    assert 0 < transferring < waiting and waiting + transferring <= elapsed
    assert late[1] > 0 and late[0] + late[1] <= late[2] - 0.3


def test_a_timeline_has_every_rank_s_collectives_inside_its_spans(workers, tmp_path):
    def record():
        with shoal.span("unrecorded"), shoal.timeline(tmp_path / f"new/{shoal.rank()}.json"):
            for step in range(2):
                with shoal.span('a "step"', step=step, loss=np.nan):
                    shoal.mix(np.ones(100), step)
            with pytest.raises(shoal.ConfigError, match="already"), shoal.timeline("other"):
                pass
        shoal.barrier()

    workers(3).run(record)
    [path] = (tmp_path / "new").iterdir()
    events = json.loads(path.read_text(), parse_constant=pytest.fail)
    for rank in range(3):
        own = [event for event in events if event["pid"] == rank]
        assert {e["args"]["name"] for e in own if e["name"] == "process_name"} == {f"rank {rank}"}
        slices = [event for event in own if event["ph"] == "X"]
        assert [event["name"] for event in slices] == ["mix", 'a "step"'] * 2
        for step, (mix, span) in enumerate(zip(slices[::2], slices[1::2], strict=True)):
            assert span["args"] == {"step": step, "loss": "nan"}
            assert span["ts"] <= mix["ts"] <= mix["ts"] + mix["dur"] <= span["ts"] + span["dur"]
            assert (mix["args"]["bytes_sent"], mix["args"]["messages_sent"]) == (800, 1)
            assert 0 <= mix["args"]["waiting_us"] <= mix["dur"]


def test_a_path_that_cannot_be_written_is_refused_on_every_rank(workers, tmp_path):
    def attempt():
        with pytest.raises(shoal.ConfigError, match="Is a directory"), shoal.timeline(tmp_path):
            pass

    workers(2).run(attempt)


def test_a_killed_rank_leaves_its_events_in_the_timeline(tmp_path):
    script = """
        import os, signal, sys, shoal
        with shoal.timeline(sys.argv[1]):
            shoal.all_reduce(1)
            shoal.barrier()
            if shoal.rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            shoal.barrier()
    """
    path = tmp_path / "timeline.json"
    assert run(*SHOAL, "run", sys.executable, write(tmp_path / "dies.py", script), path).returncode
    events = json.loads(path.read_text().removesuffix(",\n") + "]")
    assert sorted(event["pid"] for event in events if event["name"] == "all_reduce") == [0, 1]
