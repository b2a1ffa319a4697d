"""Makes a running program a worker of the job that TF_CONFIG describes.

A second process holds the rendezvous, so that MPI's processes end however the program does.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time

from shoal import environment
from shoal.errors import CollectiveError, ShoalError
from shoal.launch.hosts import Host
from shoal.launch.job import STOP_SIGNALS, Failure
from shoal.launch.process import adopt_orphans, kill_descendants
from shoal.launch.rendezvous import Rendezvous, network_variables
from shoal.launch.reports import report

_TICK = 0.05
_PATIENCE = 10.0  # seconds for a program to notice by itself that its job has failed
_held: list[object] = []


def take_seat() -> None:
    """Call before MPI starts. Under TF_CONFIG, wait for the other tasks and tell MPI of them."""
    report("joining", "")
    if environment.placement().starter != environment.TF_CONFIG or _held:
        return
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", "-m", "shoal.launch.usher", str(theirs.fileno())]
        usher = subprocess.Popen(
            command,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    with ours:
        text, descriptors, *_ = socket.recv_fds(ours, 1 << 16, 1, socket.MSG_CMSG_CLOEXEC)
    if not descriptors:
        raise CollectiveError(text.decode() or "The process that joins TF_CONFIG's tasks failed.")
    _held.append(usher)
    os.environ.update(json.loads(text), PMI_FD=str(descriptors[0]))


def _serve(channel: socket.socket) -> None:
    program = os.pidfd_open(os.getppid())
    tasks = environment.tasks()
    assert tasks is not None
    hosts = [Host(name, 1) for name, _ in tasks.addresses]
    failure = None
    try:
        limits = environment.start_timeout(), environment.host_timeout()
        rendezvous = Rendezvous(hosts, tasks.rank, tasks.addresses[0], *limits)
        while not rendezvous.ready and not (failure := rendezvous.poll()):
            if _ends(program, _TICK):
                return
    except ShoalError as error:
        failure = Failure(str(error))
    if failure:
        channel.send(failure.message.encode())
        return
    slot = rendezvous.slots[tasks.rank]
    # MPICH takes each task for a host, so its local ranks must not replace TF_CONFIG's.
    variables = {name: value for name, value in slot.variables.items() if name.startswith("PMI_")}
    variables |= {k: v for k, v in network_variables(hosts, None).items() if k not in os.environ}
    variables[environment.HOST] = hosts[tasks.rank].name
    socket.send_fds(channel, [json.dumps(variables).encode()], [slot.manager])
    os.close(slot.manager)
    while not _ends(program, _TICK):
        if failure := rendezvous.poll():
            print(f"shoal: {failure.message}", file=sys.stderr)
            if not _ends(program, _PATIENCE):
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(program, signal.SIGKILL)
            return
    os.close(2)
    rendezvous.release()
    while not rendezvous.over and not rendezvous.poll():
        time.sleep(_TICK)


def _ends(process: int, seconds: float) -> bool:
    return bool(select.select([process], [], [], seconds)[0])


if __name__ == "__main__":
    adopt_orphans()
    for number in STOP_SIGNALS:  # the program decides what to do about them
        signal.signal(number, lambda *_: None)
    try:
        _serve(socket.socket(fileno=int(sys.argv[1])))
    finally:
        kill_descendants()
