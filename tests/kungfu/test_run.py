import sys
from pathlib import Path

import pytest

from kungfu.run import STRATEGIES
from support.commands import run, succeed

KUNGFU_RUN = Path(sys.executable).with_name("kungfu-run")
SUM = [
    sys.executable,
    "-c",
    "import os, shoal; print(shoal.all_reduce(1), os.environ['SHOAL_TOPOLOGY'])",
]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.wide
def test_every_strategy_runs(strategy):
    lines = succeed(KUNGFU_RUN, "-np", "3", "-strategy", strategy, *SUM).stdout.splitlines()
    assert sorted(lines) == [f"[{rank}] 3 {STRATEGIES[strategy]}" for rank in range(3)]


def test_flags_follow_gos_rules(tmp_path):
    flags = [
        "--np=2",
        "-q",
        "-H",
        "127.0.0.1:4",
        "-nic",
        "lo",
        "-port-range",
        "10000-11000",
        "-v=false",
    ]
    logs = ["-logdir", tmp_path / "logs", "-logfile", "run.log", "-timeout", "1m30s", "-delay=10ms"]
    assert succeed(KUNGFU_RUN, *flags, *logs, *SUM).stdout == ""
    assert (tmp_path / "logs/rank1.log").read_text() == "2 auto\n"
    assert (tmp_path / "logs/run.log").read_text() == "all workers finished\n"
    assert succeed(KUNGFU_RUN, *SUM).stdout == "1 auto\n"


def test_a_hostfile_saved_on_windows(tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# mine\r\n\r\n127.0.0.1 slots=2 public_addr=x\r\n"
    )
    assert (
        len(
            succeed(
                KUNGFU_RUN, "-np", "2", "-hostfile", tmp_path / "hosts", *SUM
            ).stdout.splitlines()
        )
        == 2
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-timeout 200ms sleep 100", "ran past its 0.2 s"),
        ("-strategy RIGN true", "Did you mean RING?"),
        ("-nproc 2 true", "There is no flag -nproc"),
        ("-np two true", "-np takes a whole number"),
        ("-np", "needs a value"),
        ("-np 3 -H 127.0.0.1:2 true", "more than the host's 2 slots"),
        (
            "-H 127.0.0.1:1,127.0.0.2:1 true",
            "Cannot tell which of 127.0.0.1, 127.0.0.2 is this host",
        ),
        ("-w true", "give the slots"),
        ("-elastic-mode reload true", "drop -elastic-mode"),
        ("-logfile / true", "Cannot write -logfile /"),
        ("-timeout 5 true", "not a duration"),
    ],
)
def test_what_it_cannot_do_is_one_message(arguments, message):
    result = run(KUNGFU_RUN, *arguments.split())
    assert result.returncode != 0 and message in result.stderr and result.stderr.count("\n") == 1


def test_the_logfile_of_a_job_that_never_started_says_so(tmp_path):
    log = tmp_path / "new/run.log"
    assert run(KUNGFU_RUN, "-logfile", log, "no-such-program").returncode != 0
    assert "no-such-program" in log.read_text()
