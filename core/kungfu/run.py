"""usage: kungfu-run [-np N] [-strategy NAME] [FLAGS] PROGRAM [ARGUMENTS]

Runs a program on Shoal's launcher, with KungFu's flags.

  -np N           the number of workers (1)
  -strategy NAME  AUTO, RING, STAR, CLIQUE, BINARY_TREE, or another of KungFu's (AUTO)
  -H HOST:SLOTS   this host, and the most workers that it may run
  -hostfile FILE  the same, as a line of: HOST slots=N
  -logdir FOLDER  keep each worker's output there
  -logfile FILE   add the launcher's verdict to this file
  -v=false        do not show the workers' output
  -timeout TIME   stop the job after this long, such as 90s or 1h30m
  -delay TIME     wait before starting
"""

import ipaddress
import math
import re
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from shoal.cli import run_command, run_job
from shoal.errors import ConfigError, WorkerError, suggest
from shoal.launch.job import Job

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
_USED = {
    "np",
    "strategy",
    "H",
    "hostfile",
    "logdir",
    "logfile",
    "v",
    "timeout",
    "delay",
    "h",
    "help",
}
# These configure a network, or KungFu's own debugging, and a job on one host has neither.
_WITHOUT_EFFECT = {
    "u",
    "self",
    "nic",
    "port",
    "port-range",
    "allow-nvlink",
    "q",
    "debug-port",
    "t0",
}
_ELASTIC = {
    "w",
    "k",
    "config-server",
    "builtin-config-port",
    "init-version",
    "elastic-mode",
    "auto-recover",
}
_SWITCHES = {"v", "q", "w", "k", "allow-nvlink", "h", "help"}
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(lambda: _run(*_parse(list(sys.argv[1:] if arguments is None else arguments))))


def _parse(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Go's rules: one dash or two, and a value after a space or an equals sign."""
    flags = {}
    known = _USED | _WITHOUT_EFFECT | _ELASTIC | {"P"}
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
        print(__doc__)
        return
    for name in flags.keys() & (_ELASTIC | {"P"}):
        if _is_on(flags[name]):
            raise ConfigError(f"Shoal runs a fixed number of workers on one host: drop -{name}.")
    strategy = flags.get("strategy", "AUTO")
    if strategy not in STRATEGIES:
        raise ConfigError(f"There is no strategy {strategy}. {suggest(strategy, STRATEGIES)}")
    workers = _whole(flags.get("np", "1"), "-np")
    if workers > (slots := _slots(flags)):
        raise ConfigError(f"-np {workers} is more than the host's {slots} slots.")
    job = Job(
        command,
        workers,
        STRATEGIES[strategy],
        show_output=_is_on(flags.get("v", "true")),
        log_folder=flags.get("logdir") or None,
        time_limit=_seconds(flags.get("timeout", "0")) or math.inf,
    )
    time.sleep(_seconds(flags.get("delay", "0")))
    verdict = "all workers finished"
    try:
        run_job(job)
    except WorkerError as error:
        verdict = str(error)
        raise
    finally:
        if flags.get("logfile"):
            with Path(flags.get("logdir", ""), flags["logfile"]).open("a") as file:
                print(verdict, file=file)


def _slots(flags: dict[str, str]) -> float:
    if "hostfile" in flags:
        try:
            lines = Path(flags["hostfile"]).read_text("utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise ConfigError(f"Cannot read {flags['hostfile']}: {error.strerror}.") from None
        rows = [row for line in lines if (row := line.partition("#")[0].split())]
        hosts = [(row[0], *(w[6:] for w in row if w.startswith("slots="))) for row in rows]
    elif "H" in flags:
        hosts = [tuple(host.split(":")) for host in flags["H"].split(",")]
    else:
        return math.inf
    if len(hosts) != 1 or not _is_this_host(hosts[0][0]):
        names = ", ".join(host[0] for host in hosts) or "none"
        raise ConfigError(f"Shoal runs on this host only, but the hosts given are: {names}.")
    return _whole(hosts[0][1], "slots") if hosts[0][1:] else 1


def _is_this_host(name: str) -> bool:
    own = {address.address for found in psutil.net_if_addrs().values() for address in found}
    try:
        return name in own or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name in ("localhost", socket.gethostname())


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
