"""Ends a process in which no Python thread can run, because a call that hangs holds the interpreter's lock.

It takes a second, small process. A timer inside the first would also run out while the whole job is suspended.
This file is that process's script, so it imports only the standard library.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

LAST_RESORT = signal.SIGRTMIN + 7


class Sentinel:
    """Starts the process that watches this one, and looks every `tick` seconds."""

    def __init__(self, tick: float) -> None:
        faulthandler.register(LAST_RESORT, sys.__stderr__ or 2, chain=True)  # print the stacks, and then die of it
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(tick)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def expect(self, seconds: float) -> None:
        """End this process unless it calls again within so many seconds of running. With 0 there is no limit."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # a scheduler has signalled every process of the job, which is ending
            self._process.stdin.write(f"{seconds}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        faulthandler.unregister(LAST_RESORT)


def _watch(parent: int, tick: float) -> None:
    allowed = 0.0
    silence = 0.0
    while os.getppid() == parent:
        if select.select([0], [], [], tick)[0]:
            if not (words := os.read(0, 1 << 16).split()):
                return
            allowed = float(words[-1])
            silence = 0.0
        elif not _is_stopped(parent):
            silence += tick
        if 0 < allowed < silence:
            os.kill(parent, LAST_RESORT)
            return


def _is_stopped(process: int) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except (FileNotFoundError, ProcessLookupError):
        return True


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # a notice is the rank's to answer
        signal.signal(number, signal.SIG_IGN)
    _watch(int(sys.argv[1]), float(sys.argv[2]))
