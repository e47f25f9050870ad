"""`Sandbox`, which runs a Python program under bubblewrap, and the interface by which a user's own takes its place."""

import json
import os
import selectors
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from lit_rlhf._patches.open_files import many_open_files, without_forks
from lit_rlhf.core.concurrency import PoolThread
from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.sandbox import bubblewrap

_MEGABYTE = 2**20
_LEAST_MEMORY_MB = 32
# However little a program has computed, it is out of time after so many times its `timeout`, and the spare seconds.
_SLOWEST_MACHINE = 30
_SPARE_SECONDS = 60.0
_SECONDS_TO_START = 60.0
_SECONDS_TO_END = 10.0
_SECONDS_PER_WAIT = 0.5
_HAS_ENDED = "This interpreter has ended. Start another."
_NOT_PERMITTED = (
    "It needs user namespaces. On Ubuntu 24.04 or later, root must give `bwrap` an AppArmor profile that allows them. "
    "Docker needs `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt "
    "systempaths=unconfined`. If a library is missing, add its folder to `read_only`."
)

# It prints the name of each way in which the sandbox leaks.
_ISOLATION_CHECK = """
import json, os, socket, sys
port, file, variables, read_only = json.load(sys.stdin)
with socket.socket() as connection:
    is_connected = connection.connect_ex(("127.0.0.1", port)) == 0
leaks = {
    "it reaches the host's network": is_connected,
    "it sees the host's temporary files": os.path.exists(file),
    "it has the trainer's environment variables": set(os.environ) - {*variables, "LD_LIBRARY_PATH", "LC_CTYPE", "PWD"},
    "it has the trainer's open files": len(os.listdir("/proc/self/fd")) > 4,
    "it sees the host's processes": os.getpid() > 2,
    "it can write outside its scratch folder": any(os.access(path, os.W_OK) for path in ["/", "/dev", *sys.path]),
}
print("; ".join(leak for leak, is_there in leaks.items() if is_there))
for path in [*sys.path, *read_only]:
    if os.path.exists(path) and not os.access(path, os.R_OK | os.X_OK * os.path.isdir(path)):
        sys.exit(
            f"A program cannot read {path}. Under root, programs run as `nobody`. Make Python, its packages and the "
            "`read_only` paths readable, with `chmod -R o+rX`."
        )
"""


class SandboxError(Exception):
    """The sandbox itself has failed, which says nothing about the program."""


@dataclass(frozen=True, kw_only=True)
class ProgramResult:
    """What a program did.

    Attributes:
        stdout, stderr: What it wrote. Bytes that are not UTF-8 become U+FFFD.
        exit_code: It is negative for a signal. It is None if a limit ended the program, or if an interpreter lives on.
        limit: The limit that ended it, if any: `time`, `memory`, `processes`, `disk` or `output`.
    """

    stdout: str = ""
    stderr: str = ""
    exit_code: int | None = None
    limit: str | None = None


class RunsPrograms(Protocol):
    """A sandbox. It may also have `check()`, and for `PythonTool` it needs `interpreter()`, as `Sandbox` has them."""

    def run(self, program: str, stdin: str = "") -> Any:
        """Return a Python program's `ProgramResult`. It may be async. Any exception is the sandbox's own failure."""


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """Runs Python programs under bubblewrap, each with no network, a read-only interpreter and an empty scratch folder.

    Args:
        timeout: The seconds that a program may compute or sleep. Waiting for a busy machine does not count.
        memory_mb: The memory of all its processes together.
        max_processes: Its processes and threads.
        disk_mb: The size of its scratch folder, which is kept in memory.
        output_mb: What it may print.
        read_only: Further files and folders that it may read, under their own paths. Libraries are looked for there.
    """

    timeout: float = 10.0
    memory_mb: int = 1024
    max_processes: int = 32
    disk_mb: int = 64
    output_mb: float = 16.0
    read_only: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_number("timeout", self.timeout, positive=True)
        require_count("memory_mb", self.memory_mb, minimum=_LEAST_MEMORY_MB)
        require_count("max_processes", self.max_processes)
        require_count("disk_mb", self.disk_mb)
        require_number("output_mb", self.output_mb, positive=True)
        require(not isinstance(self.read_only, str), "`read_only` takes a list of paths.")
        object.__setattr__(self, "read_only", tuple(os.path.abspath(os.path.expanduser(p)) for p in self.read_only))

    def check(self) -> None:
        """Raise a `UsageError` unless programs start, and are isolated. The first program of a process does this."""
        _check_isolation(tuple(self.read_only))

    def run(self, program: str, stdin: str = "") -> ProgramResult:
        """Run a program's source to its end. If the sandbox itself fails, raise a `SandboxError`."""
        self.check()
        return _run_once(self, program, stdin)

    def interpreter(self) -> "Interpreter":
        """Make an interpreter that keeps its variables and files. The limits on time and output hold for each cell."""
        self.check()
        return Interpreter(self)


class Interpreter:
    """A Python process in a sandbox. It lives until it is closed, or a result has an `exit_code` or a `limit`.

    It starts at its first cell, so an episode that is cancelled before it gets this object leaves no process behind.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._connection: _Connection | None = None
        self._resources = ExitStack()
        self._is_closed = False
        self._is_running_a_cell = threading.Lock()

    def run(self, code: str) -> ProgramResult:
        """Run one cell. As in a notebook, the value of a last expression is printed."""
        with self._is_running_a_cell:
            if self._connection is None and not self._is_closed:
                self._start()
            if self._connection is None or self._is_closed:  # Another thread may have closed it during the start.
                raise UsageError(_HAS_ENDED)
            return self._connection.exchange(_encoded(code))

    def _start(self) -> None:
        self._resources.enter_context(many_open_files())  # Hundreds of episodes may each keep an interpreter.
        # A sandbox dies with the thread that has started it, so that must be one that lasts.
        connection = _lasting_thread(os.getpid()).submit(partial(_Connection, self._sandbox, None)).result()
        self._resources.callback(connection.close)
        self._connection = connection

    def close(self) -> None:
        """End the interpreter, and any cell that another thread is running in it."""
        self._is_closed = True
        if self._connection is not None:
            self._connection.hang_up()
        with self._is_running_a_cell:
            self._resources.close()


@cache
def _lasting_thread(process: int) -> PoolThread:
    """Return a thread that is never given back. A fork has another process id, and so gets its own."""
    return PoolThread.take()


def _run_once(sandbox: Sandbox, program: str, stdin: str) -> ProgramResult:
    encoded = _encoded(stdin)
    with closing(_Connection(sandbox, program, input_bytes=len(encoded))) as connection:
        return connection.exchange(encoded)


class _Connection:
    """One running sandbox, whose warden runs a program, or without one an interpreter. `warden.py` has the protocol."""

    def __init__(self, sandbox: Sandbox, program: str | None, input_bytes: int = 0) -> None:
        self._sandbox = sandbox
        self._most_output = int(sandbox.output_mb * _MEGABYTE)
        self._unsent = _with_length(_encoded(program or ""))
        mode = "interpreter" if program is None else "program"
        try:
            with without_forks():
                self._control, wardens_end = socket.socketpair()
                with wardens_end:
                    self._process = self._start(wardens_end.fileno(), mode, input_bytes)
        except OSError as error:
            raise SandboxError(f"The sandbox could not be started: {error}") from error
        assert self._process.stdout and self._process.stderr
        self._outputs = (self._process.stdout, self._process.stderr)
        self._control.settimeout(_SECONDS_TO_START)
        for file in self._outputs:
            os.set_blocking(file.fileno(), False)

    def _start(self, control: int, mode: str, input_bytes: int) -> subprocess.Popen:
        sandbox = self._sandbox
        limits = [sandbox.timeout, sandbox.memory_mb * _MEGABYTE, sandbox.max_processes]
        arguments = [control, *limits, bubblewrap.program_user(), mode, *bubblewrap.package_folders()]
        disk_bytes = sandbox.disk_mb * _MEGABYTE
        return bubblewrap.start(
            ["-S", "-P", "-c", _warden_source(), *map(str, arguments)],
            keep_open=control,
            scratch_bytes={"/tmp": disk_bytes, "/dev/shm": disk_bytes + input_bytes},  # The warden puts the input here.
            read_only=sandbox.read_only,
        )

    def exchange(self, text: bytes) -> ProgramResult:
        """Let the program run on this input until it pauses. Any other ending closes the sandbox."""
        require(self._process.returncode is None, _HAS_ENDED)
        outputs = {file.fileno(): bytearray() for file in self._outputs}
        ending = ""
        try:
            with suppress(OSError):  # The wait finds out what is wrong with the warden.
                self._control.sendall(self._unsent + _with_length(text))
            self._unsent = b""
            ending = self._wait_for_ending(outputs)
        finally:
            if ending != "paused":
                self.close()
        stdout, stderr = (output[: self._most_output].decode(errors="replace") for output in outputs.values())
        if not ending:
            raise SandboxError(f"The sandbox ended with code {self._process.returncode}. {stderr.strip()[-1000:]}")
        if ending == "paused":
            return ProgramResult(stdout=stdout, stderr=stderr)
        if ending.startswith("exit "):
            return ProgramResult(stdout=stdout, stderr=stderr, exit_code=int(ending.removeprefix("exit ")))
        return ProgramResult(stdout=stdout, stderr=stderr, limit=ending)

    def _wait_for_ending(self, outputs: dict[int, bytearray]) -> str:
        """Collect the program's output. Return how it ended, or nothing if the warden has died."""
        report = bytearray()
        received = outputs | {self._control.fileno(): report}
        waited = 0.0
        with selectors.PollSelector() as selector:
            for descriptor in received:
                selector.register(descriptor, selectors.EVENT_READ)
            while True:
                has_ended = report.count(b"\n") == 2 or self._control.fileno() not in selector.get_map()
                before = time.monotonic()
                has_received = _receive(selector, received, timeout=0 if has_ended else _SECONDS_PER_WAIT)
                waited += min(time.monotonic() - before, 2 * _SECONDS_PER_WAIT)  # The trainer may have been suspended.
                if sum(map(len, outputs.values())) > self._most_output:
                    return "output"
                if has_ended and not has_received:  # The pipes are empty too.
                    return report.decode().removeprefix("running\n").strip()
                if not report and waited > _SECONDS_TO_START:
                    raise SandboxError(f"The sandbox did not start within {_SECONDS_TO_START:g} s.")
                # A program can look as if it waited for the machine. It must not escape a score of 0 that way.
                if report and not has_ended and waited > _SPARE_SECONDS + _SLOWEST_MACHINE * self._sandbox.timeout:
                    return "time"

    def hang_up(self) -> None:
        """Make the warden end. Closing the socket would not, while a fork of this process holds a copy."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the sandbox, and return when all its processes are gone."""
        self.hang_up()
        for file in (self._control, *self._outputs):
            file.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_END)
        self._process.kill()
        self._process.wait()


def _receive(selector: selectors.BaseSelector, received: dict[int, bytearray], timeout: float) -> bool:
    """Add what arrives to `received`, by descriptor, and unregister those that end. Return whether any was ready."""
    events = selector.select(timeout)
    for ready, _ in events:
        try:
            part = os.read(ready.fd, _MEGABYTE)
        except BlockingIOError:  # The program has opened its own pipe, and was quicker.
            continue
        except ConnectionError:
            part = b""
        received[ready.fd] += part
        if not part:
            selector.unregister(ready.fd)
    return bool(events)


def _encoded(text: str) -> bytes:
    require(isinstance(text, str), f"A program and its input are text, unlike a {type(text).__name__}.")
    return text.encode(errors="replace")


def _with_length(text: bytes) -> bytes:
    return b"%d\n%s" % (len(text), text)


@cache
def _warden_source() -> str:
    return Path(__file__).with_name("warden.py").read_text("utf-8")


@cache
def _check_isolation(read_only: tuple[str, ...]) -> None:
    for path in read_only:
        require(os.path.exists(path), f"`read_only` names {path}, which does not exist.")
    for visible in bubblewrap.visible_paths(()).values():
        for name, private in (("home", Path(os.path.expanduser("~"))), ("working", Path.cwd())):
            require(
                not private.resolve().is_relative_to(Path(visible).resolve()),
                f"The {name} folder is inside {visible}, which programs in the sandbox can read. Use another one.",
            )
    with socket.create_server(("127.0.0.1", 0)) as server, tempfile.NamedTemporaryFile() as file:
        given = json.dumps([server.getsockname()[1], file.name, list(bubblewrap.ENVIRONMENT), read_only])
        try:
            result = _run_once(Sandbox(read_only=read_only), _ISOLATION_CHECK, given)
        except SandboxError as error:
            advice = f"{bubblewrap.HOW_TO_INSTALL} {_NOT_PERMITTED}"
            raise UsageError(f"bubblewrap does not work here. {error}\n{advice}") from None
    require(result.exit_code == 0, f"The sandbox's check at the start failed. {result.limit or result.stderr[-1000:]}")
    require(not result.stdout.strip(), f"The sandbox does not isolate a program here: {result.stdout.strip()}.")
