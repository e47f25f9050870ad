"""The first process of a sandbox. It runs the program in a child, and ends the sandbox when that passes a limit.

As process 1 of its namespace, it cannot be signalled from inside, and every other process there dies with it. It runs
as a script, and imports little so that it starts quickly.

The trainer sends texts over the control socket: first the program, and then its standard input. An interpreter has no
program, and gets one input for each cell. The warden answers an input with two lines: `running`, and later `exit CODE`,
`paused`, or the name of a limit. The child pauses by stopping itself, before it starts and after each cell.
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
_INPUT_FILE = "/dev/shm/input"


class Warden:
    """Starts the program's process, and watches it.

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
        # Standard input is a file, as in contests. With a pipe, a program would spend its time waiting for the trainer.
        self._input = FileIO(_INPUT_FILE, "x")
        os.dup2(os.open(_INPUT_FILE, os.O_RDONLY), 0)
        os.unlink(_INPUT_FILE)

    def receive(self) -> bytearray:
        """Return the trainer's next text, which follows its length in bytes. If it has gone, end the sandbox."""
        header = self.control.readline()
        if not header:
            os._exit(0)
        text = bytearray()
        while missing := int(header) - len(text):
            part = self.control.read(missing)
            if not part:
                os._exit(0)
            text += part
        return text

    def watch(self, program: int) -> None:
        """Let the program run on each input that the trainer sends, until it ends."""
        _, status = os.waitpid(program, os.WUNTRACED)
        if not os.WIFSTOPPED(status):  # It could not be confined, and has printed why.
            os._exit(1)
        ending = "paused"
        while ending == "paused":
            ending = self._run_on(self.receive(), program)
            self.control.write(f"{ending}\n".encode())
        os._exit(0)

    def _run_on(self, text: bytearray, program: int) -> str:
        """Continue the program with this text as its standard input, and return how it ended or paused."""
        self.control.write(b"running\n")
        if not self._store_input(text):
            return "disk"
        _signal_all(signal.SIGCONT)
        ending = self._wait_for(program)
        _signal_all(signal.SIGSTOP)  # What it has left running must not work between an interpreter's cells.
        if ending == "paused":  # A short cell ends before the first check.
            return self._passed_total(_Usage()) or ending
        return ending

    def _store_input(self, text: bytearray) -> bool:
        """Return whether the text fits. An earlier cell may have filled the folder."""
        try:
            written = os.pwrite(self._input.fileno(), text, 0)
            self._input.truncate(written)
        except OSError:
            return False
        return written == len(text)

    def _wait_for(self, program: int) -> str:
        clock = _Clock()
        while not _is_ready(self.control.fileno(), select.POLLIN):  # The trainer can only have hung up.
            next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            while (seconds_left := next_check - time.monotonic()) > 0:
                signal.sigtimedwait([signal.SIGCHLD], seconds_left)
                if ending := self._reap(program):
                    return ending
            usage = _Usage()
            clock.advance(usage)
            if clock.seconds > self.seconds:
                return "time"
            if limit := self._passed_total(usage):
                return limit
        os._exit(0)

    def _passed_total(self, usage: "_Usage") -> str:
        """Return the name of a limit that all the processes together have passed, or nothing."""
        # The resident size is quick to read, but counts a page once for each fork that shares it.
        if usage.resident_bytes > self.memory and sum(map(_proportional_bytes, usage.processes)) > self.memory:
            return "memory"
        if usage.threads > self.processes:
            return "processes"
        if usage.files > _MOST_FILES:
            return "disk"
        return ""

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
        self._input.close()
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # bubblewrap leaves a pipe of its own open.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        limits = {
            resource.RLIMIT_DATA: self.memory,
            resource.RLIMIT_NOFILE: _MOST_OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        if _kernel_version() >= (5, 14):  # Older kernels count the user's processes outside the sandbox too.
            limits[resource.RLIMIT_NPROC] = self.processes
            if self.user == os.getuid():  # The warden is one of this user's processes.
                limits[resource.RLIMIT_NPROC] += 1
        for name, limit in limits.items():
            _, ceiling = resource.getrlimit(name)
            if ceiling != resource.RLIM_INFINITY:
                limit = min(limit, ceiling)
            resource.setrlimit(name, (limit, limit))
        if self.user != os.getuid():
            for descriptor in (1, 2):  # The program may open them again, as /dev/stdout.
                os.fchmod(descriptor, 0o666)
            os.setgroups([])
            os.setgid(self.user)
            os.setuid(self.user)
        _set_dumpable(True)
        with open("/proc/self/oom_score_adj", "w") as score:  # If memory runs out, the kernel spares the trainer.
            score.write("1000")


class _Clock:
    """Adds up the time that the program computes or sleeps, but not what it waits for a core or the trainer."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._cpu_seconds = _Usage().cpu_seconds

    def advance(self, usage: "_Usage") -> None:
        """Add the time since the last check."""
        computed = max(0.0, usage.cpu_seconds - self._cpu_seconds)
        # The time of a process that was missed turns up in its parent's at the next check, and must not count again.
        if computed or not usage.has_missed_a_process:
            self._cpu_seconds = usage.cpu_seconds
        is_output_full = not (_is_ready(1, select.POLLOUT) and _is_ready(2, select.POLLOUT))
        if usage.is_runnable or is_output_full:
            self.seconds += computed
        else:
            self.seconds += max(computed, _SECONDS_BETWEEN_CHECKS)


class _Usage:
    """What all the program's processes use at this moment."""

    def __init__(self) -> None:
        own = os.times()
        self.cpu_seconds = own.children_user + own.children_system
        self.resident_bytes = 0
        self.threads = 0
        self.is_runnable = False
        self.has_missed_a_process = False
        self.files = sum(folder.f_files - folder.f_ffree for folder in map(os.statvfs, _SCRATCH_FOLDERS))
        self.processes = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        for process in self.processes:
            self._add(process)

    def _add(self, process: str) -> None:
        status = _status(f"/proc/{process}/stat")
        if not status:
            self.has_missed_a_process = True
            return
        self.cpu_seconds += sum(map(int, status[_CPU_TICKS])) / os.sysconf("SC_CLK_TCK")
        threads = _threads_of(process)
        self.resident_bytes += _resident_bytes(threads)
        self.threads += int(status[_THREADS])
        self.is_runnable |= any(thread[_STATE] in (b"R", b"D") for thread in threads)


# These are positions in what `_status` returns. The ticks are a process's own, and its reaped children's.
_STATE = 0
_CPU_TICKS = slice(11, 15)
_THREADS = 17
_RESIDENT_PAGES = 21


def _status(path: str) -> list[bytes]:
    """Return the fields of a `stat` file that follow the name, or none if its process or thread has just ended."""
    return _read(path).rpartition(b")")[2].split()


def _threads_of(process: str) -> list[list[bytes]]:
    try:
        names = os.listdir(f"/proc/{process}/task")
    except OSError:
        return []
    return [status for name in names if (status := _status(f"/proc/{process}/task/{name}/stat"))]


def _resident_bytes(threads: list[list[bytes]]) -> int:
    """Return the size of the threads' process. A main thread that has ended before the others reports 0."""
    return max((int(thread[_RESIDENT_PAGES]) for thread in threads), default=0) * resource.getpagesize()


def _proportional_bytes(process: str) -> int:
    """Return a process's size with only its part of each shared page, or its whole size if it hides its memory."""
    for line in _read(f"/proc/{process}/smaps_rollup").splitlines():
        if line.startswith(b"Pss:"):
            return int(line.split()[1]) * 1024
    return _resident_bytes(_threads_of(process))


def _read(path: str) -> bytes:
    try:
        with FileIO(path) as file:
            return file.readall()
    except OSError:
        return b""


def _is_ready(descriptor: int, event: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(0))


def _kernel_version() -> tuple[int, int]:
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return int(major), int(minor)


def _signal_all(number: int) -> None:
    try:  # noqa: SIM105 (importing contextlib would slow every start)
        os.kill(-1, number)
    except ProcessLookupError:
        pass


def _set_dumpable(is_dumpable: bool) -> None:
    """Say whether the user's other processes may read this one's memory and open its files."""
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0) != 0:
        raise OSError("prctl(PR_SET_DUMPABLE) failed.")


# The rest runs in the program's own process.


def _execute(source: str, name: str, variables: dict, *, shows_last_value: bool = False) -> bool:
    """Run source as Python would, and return whether it raised no error."""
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
    """Run the cell that is in the input file, pause until the warden has put the next there, and so on."""
    cells = FileIO(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.path.append("")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # A limit must not lose what was printed.
    interpreter = os.getpid()
    for number in range(1, sys.maxsize):
        cells.seek(0)
        try:  # noqa: SIM105
            _execute(cells.readall().decode(), f"cell {number}", variables, shows_last_value=True)
        except SystemExit:  # A script may end with this, and the variables are still needed.
            pass
        sys.stdout.flush()
        sys.stderr.flush()
        if os.getpid() != interpreter:  # The cell has forked.
            os._exit(0)
        signal.raise_signal(signal.SIGSTOP)


def _run(source: str, *, is_interpreter: bool) -> None:
    """Run the program, or the interpreter, as this process's main module."""
    if is_interpreter or "random" in source:  # A seed must give one run.
        import random

        random.seed(0)
    site.setquit()
    sys.argv = ["program.py"]
    module = ModuleType("__main__")
    sys.modules["warden"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    if is_interpreter:
        _interpret(vars(module))
    elif not _execute(source, "program.py", vars(module)):
        sys.exit(1)


def main() -> None:
    if os.getpid() != 1:  # Anywhere else, its signals would reach all of the user's processes.
        sys.exit("The warden runs only as the first process of a sandbox.")
    os.umask(0o022)
    warden = Warden(sys.argv[1:7])
    sys.path += sys.argv[7:]
    source = warden.receive().decode()
    _set_dumpable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals for which it has a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    program = os.fork()  # The input may hold tests. It is received later, so that the child's memory has no copy.
    if program:
        warden.watch(program)
    else:
        warden.confine_this_process()
        signal.raise_signal(signal.SIGSTOP)
        _run(source, is_interpreter=warden.is_interpreter)


if __name__ == "__main__":
    main()
