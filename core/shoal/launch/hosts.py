"""The hosts of a job: how users list them, and how many workers each one runs."""

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import webencodings

from shoal import environment
from shoal.errors import ConfigError, suggest

DEFAULT_WORKERS = 2
_LARGEST_HOSTFILE = 1 << 20
# KungFu's lists give a public address as a third field.
_ENTRY = re.compile(r"((?:\w[\w.-]*@)?\w[\w.-]*)(?::(\d{1,9})(?::[\w.-]+)?)?", re.ASCII)


class Host(NamedTuple):
    login: str  # NAME or USER@NAME
    slots: int

    @property
    def name(self) -> str:
        return self.login.rpartition("@")[2]


def parse_hosts(text: str) -> list[Host]:
    """Read a list such as a:4,b:4."""
    return _merged((_entry(part, "") for part in text.replace(",", " ").split()), f"'{text}'")


def read_hostfile(path: str) -> list[Host]:
    """Read the lines of MPICH (a:4), Open MPI (a slots=4) or a batch system (a, four times)."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LARGEST_HOSTFILE + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_HOSTFILE:
        raise ConfigError(f"{path} is larger than 1 MB, so it is not a list of hosts.")
    found = []
    text, _ = webencodings.decode(data, "utf-8")  # a byte order mark overrules it
    for number, line in enumerate(text.splitlines(), 1):
        line = " ".join(line.partition("#")[0].split())
        line = re.sub(r" ?([=:]) ?", r"\1", line)
        line = re.sub(r" (max[-_]slots|public_addr)=\S+", "", line)
        line = re.sub(r" (slots=|(?=\d+$))", ":", line)
        found += [_entry(p.strip(), f"{path}, line {number}: ") for p in line.split(",") if p]
    return _merged(found, path)


def _entry(text: str, where: str) -> Host:
    if not (match := _ENTRY.fullmatch(text)) or int(match[2] or 1) == 0:
        raise ConfigError(
            f"{where}{text[:80]!r} is not a host. Write a name or an IPv4 address, and the number "
            "of workers that it may run: node1:4"
        )
    return Host(match[1], int(match[2] or 1))


def _merged(hosts: Iterable[Host], source: str) -> list[Host]:
    slots: dict[str, int] = {}
    for host in hosts:
        slots[host.login] = slots.get(host.login, 0) + host.slots
    if not slots:
        raise ConfigError(f"{source} lists no host.")
    return [Host(*pair) for pair in slots.items()]


def listed(hosts: str | Sequence[str] | None, hostfile: str | None) -> list[Host]:
    if hosts is not None and hostfile is not None:
        raise ConfigError("Give hosts or a hostfile, not both.")
    if hostfile is not None:
        return read_hostfile(str(hostfile))
    if hosts is None:
        return []
    return parse_hosts(hosts if isinstance(hosts, str) else ",".join(map(str, hosts)))


def default_workers(hosts: Sequence[Host]) -> int:
    if environment.is_foreign_rank():
        return environment.size()
    return sum(host.slots for host in hosts) or DEFAULT_WORKERS


def fill(hosts: Sequence[Host], workers: int) -> list[Host]:
    """The hosts that `workers` need, in order, each with the number that it runs."""
    if hosts and workers > (slots := sum(host.slots for host in hosts)):
        whose = "host's" if len(hosts) == 1 else "hosts'"
        raise ConfigError(f"{workers} workers are more than the {whose} {slots} slots.")
    used = []
    for host in hosts:
        if workers > 0:
            used.append(Host(host.login, min(host.slots, workers)))
        workers -= host.slots
    return used


def ranks(hosts: Sequence[Host], index: int) -> range:
    first = sum(host.slots for host in hosts[:index])
    return range(first, first + hosts[index].slots)


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def is_this_host(name: str) -> bool:
    if is_loopback(name) or name == socket.gethostname():
        return True
    own = {address.address for found in psutil.net_if_addrs().values() for address in found}
    return resolve(name) in own


def resolve(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):  # ssh may still know it
        return None


def address_on(interface: str) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        raise ConfigError(
            f"{socket.gethostname()} has no interface '{interface}' with an IPv4 address. "
            + suggest(interface, addresses)
        )
    return addresses[interface]
