"""KungFu's launcher."""

import math
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from kungfu.cmd import EPOCHS_FILE
from kungfu.resizing import INITIAL
from shoal import environment
from shoal.cli import run_command
from shoal.errors import ConfigError, suggest
from shoal.launch import hosts
from shoal.launch.command import run_job
from shoal.launch.job import Job

USAGE = """\
usage: kungfu-run [-np N] [-strategy NAME] [FLAGS] PROGRAM [ARGUMENTS]

Runs a program on Shoal's launcher, with KungFu's flags. With several hosts, start the same command
on each of them.

  -np N               the number of workers on all hosts (1)
  -strategy NAME      AUTO, RING, STAR, CLIQUE, BINARY_TREE, or another of KungFu's (AUTO)
  -H HOST:SLOTS,...   the hosts, and the most workers that each may run
  -hostfile FILE      the same, as lines of: HOST slots=N
  -P HOST:PORT,...    the same, with an entry for each worker
  -nic NAME           the interface to use, whose address tells which host this is
  -self ADDRESS       which host this is
  -port N             where the first host waits for the others (38080)
  -w                  allow resizing, with a spare in each of the hosts' other slots
  -allow-nvlink       show every worker all of its host's GPUs
  -auto-recover TIME  restart the job when a worker fails, or is frozen for this long
  -logdir FOLDER      keep each worker's output there
  -logfile FILE       add the launcher's verdict to this file
  -v=false            do not show the workers' output
  -timeout TIME       stop the job after this long, such as 90s or 1h30m
  -delay TIME         wait before starting
"""

RESTARTS = 100
STRATEGIES = {
    name: name.lower()
    for name in (
        "AUTO",
        "BINARY_TREE",
        "BINARY_TREE_STAR",
        "CLIQUE",
        "MULTI_BINARY_TREE_STAR",
        "MULTI_STAR",
        "RING",
        "STAR",
        "TREE",
    )
}
_USED = set(re.findall(r"^  -([\w-]+)", USAGE, re.MULTILINE)) | {"h", "help"}
# MPI picks the workers' ports, nothing logs in to another host, and the rest debug KungFu itself.
_WITHOUT_EFFECT = {"port-range", "u", "q", "debug-port", "t0"}
# The program alone chooses the sizes, so these have no configuration server to set up.
_ELASTIC = {"k", "config-server", "builtin-config-port", "init-version", "elastic-mode"}
_SWITCHES = {"v", "q", "w", "k", "allow-nvlink", "h", "help"}
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(lambda: _run(*_parse(list(sys.argv[1:] if arguments is None else arguments))))


def _parse(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Go's rules: one dash or two, and a value after a space or an equals sign."""
    flags = {}
    known = _USED | _WITHOUT_EFFECT | _ELASTIC
    while arguments and arguments[0].startswith("-") and (flag := arguments.pop(0)) != "--":
        name, equals, value = flag.lstrip("-").partition("=")
        if name not in known:
            raise ConfigError(f"There is no flag -{name}. {suggest(name, known)}")
        if not equals and name not in _SWITCHES and not arguments:
            raise ConfigError(f"The flag -{name} needs a value.")
        flags[name] = value if equals else "true" if name in _SWITCHES else arguments.pop(0)
    return flags, arguments


def _run(flags: dict[str, str], command: list[str]) -> None:
    if "h" in flags or "help" in flags:
        print(USAGE)
        return
    if flags.get("elastic-mode"):
        raise ConfigError("Shoal resizes without restarting workers: drop -elastic-mode.")
    strategy = flags.get("strategy", "AUTO")
    if strategy not in STRATEGIES:
        raise ConfigError(f"There is no strategy {strategy}. {suggest(strategy, STRATEGIES)}")
    if _is_on(flags.get("allow-nvlink", "")):
        os.environ[environment.ALL_GPUS] = "1"
    listed = _hosts(flags)
    workers = _whole(flags.get("np", "1"), "-np")
    if flags.get("P"):
        workers = sum(host.slots for host in listed)
    if _is_on(flags.get("w", "")):
        workers = _with_spares(workers, listed, flags)
    own, interface = _find_self(listed, flags)
    patience = _seconds(flags.get("auto-recover", "0"))
    job = Job(
        command,
        workers,
        STRATEGIES[strategy],
        environment.timeout(),
        show_output=_is_on(flags.get("v", "true")),
        log_folder=flags.get("logdir") or None,
        time_limit=_seconds(flags.get("timeout", "0")) or math.inf,
        restarts=RESTARTS if patience else 0,
        hosts=listed,
        interface=interface,
        own_host=own,
        port=_whole(flags.get("port", "38080"), "-port"),
        host_timeout=patience or environment.host_timeout(),
    )
    if own is not None and own >= len(job.hosts):
        print(f"shoal: -np {workers} leaves no worker for this host", file=sys.stderr)
        return
    time.sleep(_seconds(flags.get("delay", "0")))
    with _open_log(flags) as log, tempfile.NamedTemporaryFile() as epochs:
        if patience:
            os.environ[EPOCHS_FILE] = epochs.name
        try:
            run_job(job, lambda job: replace(job, command=_resumed(command, epochs.name)))
        except BaseException as error:
            print(str(error) or type(error).__name__, file=log)
            raise
        print("all workers finished", file=log)


def _open_log(flags: dict[str, str]) -> TextIO:
    path = Path(flags.get("logdir", ""), flags.get("logfile") or os.devnull)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a")
    except OSError as error:
        raise ConfigError(f"Cannot write -logfile {path}: {error.strerror}.") from None


def _with_spares(workers: int, listed: list[hosts.Host], flags: dict[str, str]) -> int:
    if not listed:
        raise ConfigError("-w starts a spare in each free slot: give the slots, as -H 127.0.0.1:4.")
    if workers < 1:
        raise ConfigError(f"-np is 1 or more, not {workers}.")
    if flags.get("config-server"):
        print("shoal: -config-server is not read, so only the program resizes", file=sys.stderr)
    os.environ[INITIAL] = str(workers)
    return max(workers, sum(host.slots for host in listed))


def _hosts(flags: dict[str, str]) -> list[hosts.Host]:
    if peers := flags.get("P"):  # one entry for each worker, with a port that is not needed
        return hosts.parse_hosts(",".join(peer.partition(":")[0] for peer in peers.split(",")))
    if path := flags.get("hostfile"):
        return hosts.read_hostfile(path)
    return hosts.parse_hosts(flags["H"]) if "H" in flags else []


def _find_self(listed: list[hosts.Host], flags: dict[str, str]) -> tuple[int | None, str | None]:
    """This host's place in the list, and the interface that it has there."""
    if not listed:
        return None, None
    interface = flags.get("nic") or None
    if len(listed) > 1 and (flags.get("self") or interface):
        address = flags.get("self") or hosts.address_on(flags["nic"])
        found = [k for k, h in enumerate(listed) if address in (h.name, hosts.resolve(h.name))]
    else:
        address = socket.gethostname()
        found = [k for k, host in enumerate(listed) if hosts.is_this_host(host.name)]
    if len(found) != 1:
        raise ConfigError(
            f"Cannot tell which of {', '.join(host.name for host in listed)} is this host "
            f"({address}). Start the command on each of them, with -nic NAME or -self ADDRESS."
        )
    return found[0], interface


def _resumed(command: list[str], epochs_file: str) -> list[str]:
    """The command as KungFu restarts it."""
    done, words = Path(epochs_file).stat().st_size, list(command)
    for at, word in enumerate(command[1:], 1):
        if command[at - 1] in ("--n-epochs", "--num-epochs") and word.isdecimal():
            words[at] = str(max(int(word) - done, 0))
    return [*words, "--restart", "1"]


def _is_on(value: str) -> bool:
    return value.lower() not in ("", "0", "0s", "f", "false")


def _whole(text: str, what: str) -> int:
    if not text.isdecimal():
        raise ConfigError(f"{what} takes a whole number, not '{text}'.")
    return int(text)


def _seconds(text: str) -> float:
    part = r"(\d+(?:\.\d+)?)(ns|us|ms|s|m|h)"
    if not re.fullmatch(f"0|({part})+", text):
        raise ConfigError(f"'{text}' is not a duration, such as 90s or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))
