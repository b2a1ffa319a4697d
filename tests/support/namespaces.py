"""Hosts made of Linux namespaces, joined by a switch that has no route out.

Each has its own network, name, boot id and /dev/shm, and all share the file system. Nothing is
added to this machine's own network, and the namespaces go when their maker does.

    with Hosts(2) as hosts:
        hosts.run(0, *SHOAL, "run", "--hosts", "host0:2,host1:2", "python", "script.py")
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil

DEVICE = "eth0"
_KINDS = ["--net", "--uts", "--mount", "--ipc"]

# Like ssh, it skips options, passes on no environment, starts in the home folder and gives the
# command to a shell. Over a cut link it carries nothing, not even the news that one end has gone.
_SSH = """#!/bin/bash
while [[ $1 == -* ]]; do [[ $1 == -[olpiF] ]] && shift; shift; done
host=${{1#*@}}; shift
echo "$host $*" >> {folder}/ssh.log
if [[ ! -e {folder}/$host.pid || -e {folder}/$host.cut ]]; then
  echo "ssh: connect to host $host port 22: No route to host" >&2; exit 255
fi
pid=$(cat {folder}/$host.pid)
exec /usr/bin/env python3 -IS {folder}/wire.py {folder}/$host.cut \\
  nsenter -t $pid {kinds} env -i -C / PATH={folder}/bin:/usr/bin:/bin HOME={folder} sh -c "$*"
"""
_WIRE = """
import os, signal, subprocess, sys, threading, time
cut, pipe = sys.argv[1], subprocess.PIPE
remote = subprocess.Popen(sys.argv[2:], stdin=pipe, stdout=pipe, stderr=pipe, process_group=0)
def carry(source, target):
    try:
        while data := os.read(source, 65536):
            while data and not os.path.exists(cut):
                data = data[os.write(target, data):]
    except OSError:
        pass
    while os.path.exists(cut):
        time.sleep(0.1)
    if source == 0:
        remote.stdin.close()
ends = (0, remote.stdin.fileno()), (remote.stdout.fileno(), 1), (remote.stderr.fileno(), 2)
threads = [threading.Thread(target=carry, args=pair, daemon=True) for pair in ends]
def on_signal(number, frame):
    if os.path.exists(cut) and os.fork() == 0:  # the far end's pipes stay open
        for descriptor in (0, 1, 2):
            os.close(descriptor)
        while os.path.exists(cut):
            time.sleep(0.1)
    os._exit(255)
signal.signal(signal.SIGTERM, on_signal)
for thread in threads:
    thread.start()
for thread in threads[1:]:
    thread.join()
code = remote.wait()
os._exit(code if code >= 0 else 255)
"""


@functools.cache
def unavailable():
    """Why hosts cannot be made here, or None."""
    for tool in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(tool):
            return f"{tool} is not installed"
    probe = "ip link add v0 type veth peer name v1 && ip link add s0 type bridge"
    result = subprocess.run(["unshare", *_KINDS, "sh", "-c", probe], capture_output=True, text=True)
    return f"namespaces are not permitted: {result.stderr.strip()}" if result.returncode else None


class Hosts:
    """Host k is named hostk, at 10.77.0.(k + 1) on eth0. `ssh` on their PATH reaches them."""

    def __init__(self, count):
        self.names = [f"host{k}" for k in range(count)]
        self.addresses = [f"10.77.0.{k + 1}" for k in range(count)]
        self.folder = Path(tempfile.mkdtemp(prefix=f"shoal-hosts-{os.getpid()}-"))
        self.ssh = self.folder / "bin" / "ssh"
        self.environment = {
            "PATH": f"{self.ssh.parent}:{os.environ['PATH']}",
            # MPI's default would see through the namespaces, and use shared memory.
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "FI_PROVIDER": "tcp",
        }
        self._holders = []
        self._spaces = []
        try:
            self._build()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def on(self, host):
        """The start of a command line that runs on this host, in the current folder."""
        return ["nsenter", "-t", str(self._holders[host].pid), *_KINDS]

    def start(self, host, *command, cwd=None, **environment):
        variables = {**os.environ, **self.environment, **environment}
        return subprocess.Popen(
            [*self.on(host), "env", "-C", str(cwd or Path.cwd()), *map(str, command)],
            env={key: str(value) for key, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, host, *command, timeout=200, **options):
        return finish(self.start(host, *command, **options), timeout)

    def traffic(self, host):
        """The bytes that this host's interface has sent and received."""
        (link,) = json.loads(self._shell(host, f"ip -json -stats link show {DEVICE}"))
        return link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"]

    def limit(self, bits_per_second):
        """Slow every link, in both directions."""
        burst = max(int(bits_per_second) // 8 // 250, 1 << 17)
        bucket = f"root tbf rate {int(bits_per_second)}bit burst {burst} latency 50ms"
        for host in range(len(self.names)):
            self._shell(host, f"tc qdisc replace dev {DEVICE} {bucket}")
            self._shell(-1, f"tc qdisc replace dev port{host} {bucket}")

    def cut(self, host):
        """Lose all that this host sends and is sent, with no error at either end."""
        self._shell(-1, f"ip link set port{host} nomaster")
        for name in (self.names[host], self.addresses[host]):
            (self.folder / f"{name}.cut").touch()

    def crash(self, host):
        self.cut(host)
        self._kill(self.processes(host))

    def processes(self, host=None):
        """What runs on this host, or on any."""
        spaces = self._spaces[:-1] if host is None else [self._spaces[host]]
        holders = {holder.pid for holder in self._holders}
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = _network_of(process.pid) in spaces and process.pid not in holders
                if inside and "wire.py" not in " ".join(process.cmdline()[:4]):
                    found.append(process)
        return found

    def listeners(self, host):
        """The addresses and ports on which this host listens."""
        return [line.split()[4] for line in self._shell(host, "ss -Hlntu").splitlines()]

    def close(self):
        self._kill(self.processes())
        for holder in self._holders:
            holder.stdin.close()
            holder.stdout.close()
            holder.wait()
        shutil.rmtree(self.folder)

    def _build(self):
        for _ in range(len(self.names) + 1):  # the last is the switch
            pipe = subprocess.PIPE
            holder = subprocess.Popen(["unshare", *_KINDS, "cat"], stdin=pipe, stdout=pipe)
            self._holders.append(holder)
            os.write(holder.stdin.fileno(), b"\n")
            if not holder.stdout.readline():
                raise RuntimeError(unavailable() or "unshare failed")
            self._spaces.append(_network_of(holder.pid))
        self._shell(-1, "ip link add switch type bridge; ip link set switch up")
        places = list(zip(self.addresses, self.names, strict=True))
        table = "".join(f"{a} {name}\n" for a, name in [("127.0.0.1", "localhost"), *places])
        (self.folder / "hosts").write_text(table)
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        for host, (address, name) in enumerate(places):
            pid = self._holders[host].pid
            for spelling in (name, address):
                (self.folder / f"{spelling}.pid").write_text(str(pid))
            (self.folder / f"{name}.boot").write_text(f"{uuid.uuid4()}\n")
            self._shell(
                -1,
                f"ip link add port{host} type veth peer name {DEVICE} netns {pid};"
                f"ip link set port{host} master switch up",
            )
            self._shell(
                host,
                f"hostname {name}; ip link set lo up; ip link set {DEVICE} addrgenmode none;"
                f"ip address add {address}/24 dev {DEVICE}; ip link set {DEVICE} up;"
                f"mount --bind {self.folder}/hosts /etc/hosts;"
                f"mount --bind {self.folder}/resolv.conf /etc/resolv.conf;"
                f"mount --bind {self.folder}/{name}.boot /proc/sys/kernel/random/boot_id;"
                "mount -t tmpfs tmpfs /dev/shm; mount -t sysfs sysfs /sys",
            )
        for host in range(len(self.names)):  # MPI passes over an interface that is not up yet
            self._shell(
                host, f"until ip link show {DEVICE} | grep -q 'state UP'; do sleep .1; done"
            )
        self.ssh.parent.mkdir()
        self.ssh.write_text(_SSH.format(folder=self.folder, kinds=" ".join(_KINDS)))
        self.ssh.chmod(0o755)
        (self.folder / "wire.py").write_text(_WIRE)

    def _shell(self, host, script):
        command = [*self.on(host), "sh", "-ec", script]
        return subprocess.check_output(command, text=True, timeout=30)

    @staticmethod
    def _kill(processes):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def finish(process, timeout=200):
    """Wait for what `Hosts.start` started."""
    stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()
