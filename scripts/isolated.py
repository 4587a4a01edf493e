"""Run a command where it can reach nothing but its own loopback, and where all that it starts ends with it.

    python scripts/isolated.py COMMAND...

Ray asks outside and metadata addresses what network and cloud it is in, so tests and benchmarks start it only here.
Needs Linux with user namespaces, and `unshare` from util-linux.
"""

import fcntl
import os
import socket
import struct
import sys

UNSHARE = "unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"
SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.


def run_inside(command: list[str]) -> int:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    socket.sethostname("localhost")  # With no route out, Ray takes the address of the host's name for its own.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true", TORCH_DEDUP_ISOLATED="1")
    child = os.spawnvp(os.P_NOWAIT, command[0], command)
    while (ended := os.wait())[0] != child:  # As process 1, this one also inherits every orphan.
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if sys.argv[1] == "--inside" and os.getpid() == 1:
        sys.exit(run_inside(sys.argv[2:]))
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
