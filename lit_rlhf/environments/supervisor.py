"""Runs a command, and ends every process that it started: `python supervisor.py PARENT_PID PROGRAM ARGUMENT...`.

That happens when the command exits, when this process gets SIGTERM, and when the parent dies. A process group alone
would not do, because agents start their shell commands in new sessions. On Linux this process adopts every orphan
below it, so none escapes. It runs as a script, and imports only a little of the standard library to start quickly.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BETWEEN_CHECKS = 0.5  # How often the parent is looked for.
_SECONDS_OF_GRACE = 2.0  # The command has this long after SIGTERM, for example to stop its containers.
_NOT_STARTED = 127  # This is the exit status of a shell that cannot find a program.
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def main(parent: int, command: list[str]) -> NoReturn:
    """Run the command, and exit with its status. A signal that ends it gives 128 plus its number, as in a shell."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, _STOP_SIGNALS)  # They wait until their handler is set.
    try:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        child = os.posix_spawnp(
            command[0], command, os.environ, setpgroup=0, setsigmask=(), setsigdef=ignored_by_python
        )
    except OSError as error:
        print(f"{command[0]} cannot be started: {error.strerror}.", file=sys.stderr)
        sys.exit(_NOT_STARTED)

    def on_signal(number: int, frame: object) -> None:
        if number != signal.SIGALRM or os.getppid() != parent:
            _stop(child)

    for number in (*_STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, on_signal)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_CHECKS, _SECONDS_BETWEEN_CHECKS)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    while True:
        pid, status = os.wait()  # It also returns for each adopted process.
        if pid == child:
            break
    if os.WIFSIGNALED(status):
        _kill_all_and_exit(child, 128 + os.WTERMSIG(status))
    _kill_all_and_exit(child, os.WEXITSTATUS(status))


def _stop(child: int) -> NoReturn:
    """Ask the command to end, wait a little for it, and kill whatever is left."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_STOP_SIGNALS, signal.SIGALRM})
    deadline = time.monotonic() + _SECONDS_OF_GRACE
    with suppress(OSError):
        os.killpg(child, signal.SIGTERM)
        while os.waitpid(child, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
            time.sleep(0.01)
    _kill_all_and_exit(child, 128 + signal.SIGTERM)


def _kill_all_and_exit(group: int, status: int) -> NoReturn:
    """Kill the command's group, and then our children until none is left. Those of a killed child become ours."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_STOP_SIGNALS, signal.SIGALRM})
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] != 0:
                continue
            if not _kill_children():
                break
            os.wait()
    os._exit(status)


def _kill_children() -> bool:
    """Kill this process's children, and return whether there was one that it may kill. Only Linux lists them."""
    has_killed = False
    with suppress(FileNotFoundError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
                if parent == os.getpid():
                    os.kill(int(pid), signal.SIGKILL)
                    has_killed = True
    return has_killed


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
