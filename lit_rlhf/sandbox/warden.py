"""The first process of a sandbox. It runs the program in a child, and ends the sandbox when that passes a limit.

As process 1 of its namespace, it cannot be signalled from inside, and every other process there dies with it. It runs
as a script, and imports little so that it starts quickly.

The trainer sends the program over the control socket, and then a line whenever the program is to run or go on. The
warden answers each with `exit CODE`, `paused`, or the name of a limit. An interpreter gets its cells on standard input,
and pauses after each by stopping itself.
"""

import ctypes
import os
import resource
import select
import signal
import site
import sys
import time
from io import FileIO
from types import ModuleType

_PR_SET_DUMPABLE = 4
_SECONDS_BETWEEN_CHECKS = 0.05
_MOST_OPEN_FILES = 256
_MOST_FILES = 10_000  # The size of a scratch folder does not count the kernel's memory for empty files.
_SCRATCH_FOLDERS = ("/tmp", "/dev/shm")


class Warden:
    """Watches the program.

    Args:
        arguments: The control socket, the limits on seconds, bytes and processes, the program's user, and its mode.
    """

    def __init__(self, arguments: list[str]) -> None:
        self.control = FileIO(int(arguments[0]), "r+")
        self.seconds = float(arguments[1])
        self.memory = int(arguments[2])
        self.processes = int(arguments[3])
        self.user = int(arguments[4])
        self.is_interpreter = arguments[5] == "interpreter"

    def watch(self, program: int) -> None:
        """Let the program run whenever the trainer asks, until it ends or the trainer has gone."""
        ending = "paused"
        while ending == "paused" and self.control.readline():
            _signal_all(signal.SIGCONT)
            ending = self._wait_for(program)
            _signal_all(signal.SIGSTOP)  # What it has left running must not work between an interpreter's cells.
            self.control.write(f"{ending}\n".encode())

    def _wait_for(self, program: int) -> str:
        """Return how the program ended. Its time is what it computes and sleeps, and not what it waits for a core."""
        earlier = _Usage()
        checked_at = time.monotonic()
        seconds = 0.0
        trainer = select.poll()
        trainer.register(self.control, select.POLLIN)
        while not trainer.poll(0):  # While it waits for an answer, the trainer can only hang up.
            signal.sigtimedwait([signal.SIGCHLD], _SECONDS_BETWEEN_CHECKS)
            ending = self._reap(program)
            if ending:
                return ending
            if time.monotonic() - checked_at < _SECONDS_BETWEEN_CHECKS:
                continue
            checked_at = time.monotonic()
            usage = _Usage()
            computed = max(0.0, usage.cpu_seconds - earlier.cpu_seconds)
            seconds += computed if usage.is_runnable else max(computed, _SECONDS_BETWEEN_CHECKS)
            earlier = usage
            if seconds > self.seconds:
                return "time"
            if usage.memory > self.memory:
                return "memory"
            if usage.threads > self.processes:
                return "processes"
            if usage.files > _MOST_FILES:
                return "disk"
        os._exit(0)

    def _reap(self, program: int) -> str:
        """Collect the processes that have ended, and return the program's ending if it is among them."""
        while True:
            process, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if process == 0:
                return ""
            if process == program and not os.WIFSTOPPED(status):
                return f"exit {os.waitstatus_to_exitcode(status)}"
            if process == program and self.is_interpreter:
                return "paused"

    def confine_this_process(self) -> None:
        """Give up what only the warden may have, and take on the limits that the kernel can enforce."""
        self.control.close()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        limits = {
            resource.RLIMIT_DATA: self.memory,
            resource.RLIMIT_NOFILE: _MOST_OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        if _kernel_version() >= (5, 14):  # Older kernels count the user's processes outside the sandbox too.
            limits[resource.RLIMIT_NPROC] = self.processes + (self.user == os.getuid())
        for name, limit in limits.items():
            _, ceiling = resource.getrlimit(name)
            if ceiling != resource.RLIM_INFINITY:
                limit = min(limit, ceiling)
            resource.setrlimit(name, (limit, limit))
        if self.user != os.getuid():
            for descriptor in (0, 1, 2):  # The program may open them again, as /dev/stdin.
                os.fchmod(descriptor, 0o666)
            os.setgroups([])
            os.setgid(self.user)
            os.setuid(self.user)
        _set_dumpable(True)
        with open("/proc/self/oom_score_adj", "w") as score:  # If memory runs out, the kernel spares the trainer.
            score.write("1000")


class _Usage:
    """What all the program's processes use at this moment."""

    def __init__(self) -> None:
        own = os.times()
        self.cpu_seconds = own.children_user + own.children_system
        self.memory = 0
        self.threads = 0
        self.is_runnable = False
        self.files = sum(folder.f_files - folder.f_ffree for folder in map(os.statvfs, _SCRATCH_FOLDERS))
        for process in os.listdir("/proc"):
            if process.isdigit() and process != "1":
                try:  # noqa: SIM105 (importing contextlib would slow every start)
                    self._add(process)
                except (OSError, IndexError):  # It has just ended.
                    pass

    def _add(self, process: str) -> None:
        threads = [_status(f"/proc/{process}/task/{thread}/stat") for thread in os.listdir(f"/proc/{process}/task")]
        ticks = _status(f"/proc/{process}/stat")[11:15]  # Its own, and those of the children that it has waited for.
        self.cpu_seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        self.memory += max((int(thread[21]) for thread in threads), default=0) * resource.getpagesize()
        self.threads += len(threads)
        self.is_runnable |= any(thread[0] in (b"R", b"D") for thread in threads)


def _status(path: str) -> list[bytes]:
    """Return the fields of a `stat` file that follow the name. The first is the state."""
    with open(path, "rb") as file:
        return file.read().rpartition(b")")[2].split()


def _kernel_version() -> tuple[int, int]:
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return int(major), int(minor)


def _signal_all(number: int) -> None:
    try:  # noqa: SIM105
        os.kill(-1, number)
    except ProcessLookupError:
        pass


def _set_dumpable(is_dumpable: bool) -> None:
    """Say whether the user's other processes may read this one's memory and open its files."""
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0) != 0:
        raise OSError("prctl(PR_SET_DUMPABLE) failed.")


def _receive(file: FileIO) -> str:
    """Return a text that follows its length in bytes."""
    length = int(file.readline())
    text = bytearray()
    while len(text) < length and (part := file.read(length - len(text))):
        text += part
    return text.decode()


# The rest runs in the program's own process.


def _execute(source: str, name: str, variables: dict, *, shows_last_value: bool = False) -> bool:
    """Run source as Python would, and return whether it raised no error."""
    if "random" in source and "random" not in sys.modules:  # A seed must give one run.
        __import__("random").seed(0)
    try:
        if not shows_last_value:
            exec(compile(source, name, "exec"), variables)
            return True
        import ast

        tree = compile(source, name, "exec", ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        last = []
        if tree.body and isinstance(tree.body[-1], ast.Expr):
            last.append(tree.body.pop())
        exec(compile(tree, name, "exec"), variables)
        exec(compile(ast.Interactive(last), name, "single"), variables)
    except SystemExit:
        raise
    except BaseException as error:
        import linecache
        import traceback

        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return False
    return True


def _interpret(variables: dict) -> None:
    cells = FileIO(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path.append("")
    interpreter = os.getpid()
    for number in range(1, sys.maxsize):
        try:  # noqa: SIM105
            _execute(_receive(cells), f"cell {number}", variables, shows_last_value=True)
        except SystemExit:  # A script may end with this, and the variables are still needed.
            pass
        sys.stdout.flush()
        sys.stderr.flush()
        if os.getpid() != interpreter:  # The cell has forked.
            os._exit(0)
        signal.raise_signal(signal.SIGSTOP)


def main() -> None:
    if os.getpid() != 1:  # Anywhere else, its signals would reach all of the user's processes.
        sys.exit("The warden runs only as the first process of a sandbox.")
    warden = Warden(sys.argv[1:7])
    sys.path += sys.argv[7:]
    source = _receive(warden.control)
    _set_dumpable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals for which it has a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    is_confined, says_confined = os.pipe()
    program = os.fork()
    if program:
        os.close(says_confined)
        if os.read(is_confined, 1):
            warden.watch(program)
        os._exit(0)

    warden.confine_this_process()
    os.write(says_confined, b"1")
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # bubblewrap leaves a pipe of its own open.
    site.setquit()
    sys.argv = ["program.py"]
    module = ModuleType("__main__")
    sys.modules["warden"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    if warden.is_interpreter:
        _interpret(vars(module))
    elif not _execute(source, "program.py", vars(module)):
        sys.exit(1)


if __name__ == "__main__":
    main()
