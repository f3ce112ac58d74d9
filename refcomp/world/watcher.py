"""A small process beside each rank, which names that rank if it dies without a word.

Its input is a pipe from the rank. It also holds the rank's socket, so the launcher learns of the
death only once the message is out. The launcher ends the other ranks together with their watchers.
"""

import os
import select
import signal
import sys
import time


def watch(rank: str, seconds: str, socket: str, abort: str, pause: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    process = f"process {os.getppid()} on {os.uname().nodename}"
    if select.select([0], [], [], int(seconds))[0]:
        while os.read(0, 64):
            pass
        what = f"({process}) has died: it was killed, has crashed, or has called os._exit"
    else:
        what = (
            f"has waited {seconds} s for the others to import refcomp.distributed. One may have "
            "ended before that. REFCOMP_JOIN_SECONDS sets the limit"
        )
    os.write(2, f"refcomp: rank {rank} {what}. That ends the job.\n".encode())
    time.sleep(float(pause))
    os.write(int(socket), abort.encode())


if __name__ == "__main__":
    watch(*sys.argv[1:])
