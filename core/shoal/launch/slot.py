"""What mpiexec starts in place of a worker. It hands its place in the job to rendezvous.py.

It runs as a plain file, and imports nothing of Shoal's.
"""

import json
import os
import socket
import sys

if __name__ == "__main__":
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    manager = int(os.environ["PMI_FD"])
    with theirs, socket.socket(fileno=int(sys.argv[1])) as owner:
        socket.send_fds(owner, [json.dumps(dict(os.environ)).encode()], [manager, theirs.fileno()])
    os.close(manager)
    while line := ours.recv(1 << 16):  # mpiexec carries it to the first host
        os.write(1, line)
