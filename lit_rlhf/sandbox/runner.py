"""`Sandbox`, which runs a Python program under bubblewrap, and the interface by which a user's own takes its place."""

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
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from lit_rlhf._patches.open_files import many_open_files
from lit_rlhf.core.concurrency import PoolThread
from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.sandbox import bubblewrap

_MEGABYTE = 2**20
_LEAST_MEMORY_MB = 32
_SLOWEST_MACHINE = 30  # If a program has not had its time in so many times as long, the sandbox counts as failed.
_SECONDS_TO_START = 60.0
_SECONDS_TO_END = 10.0
_NOT_PERMITTED = (
    "It needs user namespaces. On Ubuntu 24.04 or later, root must give `bwrap` an AppArmor profile that allows them. "
    "Docker needs `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt "
    "systempaths=unconfined`. If a library is missing, add its folder to `read_only`."
)

# It prints the name of each way in which the sandbox leaks. Its input is a port, a file, and the allowed variables.
_ISOLATION_CHECK = """
import os, socket, sys
port, file, *variables = sys.stdin.read().split("\\0")
with socket.socket() as connection:
    is_connected = connection.connect_ex(("127.0.0.1", int(port))) == 0
leaks = {
    "it reaches the host's network": is_connected,
    "it sees the host's temporary files": os.path.exists(file),
    "it has the trainer's environment variables": set(os.environ) - {*variables, "LD_LIBRARY_PATH", "LC_CTYPE", "PWD"},
    "it has the trainer's open files": len(os.listdir("/proc/self/fd")) > 4,
    "it sees the host's processes": os.getpid() > 2,
    "it can write outside its scratch folder": any(os.access(path, os.W_OK) for path in ["/", "/dev", *sys.path]),
}
print("; ".join(leak for leak, is_there in leaks.items() if is_there))
for path in sys.path:
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):
        sys.exit("Under root, programs run as `nobody`. Make Python and its packages readable: `chmod -R o+rX`.")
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
        with closing(_Connection(self, program)) as connection:
            return connection.exchange(_encoded(stdin))

    def interpreter(self) -> "Interpreter":
        """Start an interpreter that keeps its variables and files. The limits on time and output hold for each cell."""
        self.check()
        return Interpreter(self)


class Interpreter:
    """A Python process in a sandbox. It lives until it is closed, or a result has an `exit_code` or a `limit`."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._is_running_a_cell = threading.Lock()
        with ExitStack() as resources:
            resources.enter_context(many_open_files())  # Hundreds of episodes may each keep an interpreter.
            # A sandbox dies with the thread that has started it, so that must be one that lasts.
            self._connection = _lasting_thread(os.getpid()).submit(lambda: _Connection(sandbox, None)).result()
            resources.callback(self._connection.close)
            self._resources = resources.pop_all()

    def run(self, code: str) -> ProgramResult:
        """Run one cell. As in a notebook, the value of a last expression is printed."""
        with self._is_running_a_cell:
            return self._connection.exchange(_with_length(code))

    def close(self) -> None:
        """End the interpreter, and any cell that another thread is running in it."""
        self._connection.hang_up()
        with self._is_running_a_cell:
            self._resources.close()


@cache
def _lasting_thread(process: int) -> PoolThread:
    return PoolThread.take()


class _Connection:
    """One running sandbox, whose warden runs a program, or without one an interpreter."""

    def __init__(self, sandbox: Sandbox, program: str | None) -> None:
        self._sandbox = sandbox
        self._is_interpreter = program is None
        self._unsent = _with_length(program or "")
        try:
            self._control, wardens_end = socket.socketpair()
            with wardens_end:
                self._process = self._start(wardens_end.fileno())
        except OSError as error:
            raise SandboxError(f"The sandbox could not be started: {error}") from error
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin = self._process.stdin
        self._outputs = (self._process.stdout, self._process.stderr)
        for file in (self._stdin, *self._outputs, self._control):
            os.set_blocking(file.fileno(), False)

    def _start(self, control: int) -> subprocess.Popen:
        sandbox = self._sandbox
        mode = "interpreter" if self._is_interpreter else "program"
        limits = [sandbox.timeout, sandbox.memory_mb * _MEGABYTE, sandbox.max_processes]
        arguments = [control, *limits, bubblewrap.program_user(), mode, *bubblewrap.package_folders()]
        return bubblewrap.start(
            ["-S", "-P", "-c", _warden_source(), *map(str, arguments)],
            keep_open=control,
            disk_bytes=sandbox.disk_mb * _MEGABYTE,
            read_only=sandbox.read_only,
        )

    def exchange(self, stdin: bytes) -> ProgramResult:
        """Let the program run on this input until it ends or pauses."""
        require(self._process.returncode is None, "This interpreter has ended. Start another.")
        outputs = {file.fileno(): bytearray() for file in self._outputs}
        ending = self._wait_for_ending(stdin, outputs)
        for descriptor, output in outputs.items():  # The program stands still, so its pipes hold all that is left.
            with suppress(BlockingIOError):
                while ending != "output" and (part := os.read(descriptor, _MEGABYTE)):
                    output += part
        if self._is_too_much(outputs):
            ending = "output"
        most_bytes = int(self._sandbox.output_mb * _MEGABYTE)
        stdout, stderr = (output[:most_bytes].decode(errors="replace") for output in outputs.values())
        if ending == "paused":
            return ProgramResult(stdout=stdout, stderr=stderr)
        self.close()
        if not ending:
            raise SandboxError(f"The sandbox ended with code {self._process.returncode}. {stderr.strip()[-1000:]}")
        if ending.startswith("exit "):
            return ProgramResult(stdout=stdout, stderr=stderr, exit_code=int(ending.removeprefix("exit ")))
        return ProgramResult(stdout=stdout, stderr=stderr, limit=ending)

    def _wait_for_ending(self, stdin: bytes, outputs: dict[int, bytearray]) -> str:
        """Feed the program and collect its output. Return the warden's report, or nothing if the warden has died."""
        control = self._control.fileno()
        unsent = {control: memoryview(self._unsent + b"run\n"), self._stdin.fileno(): memoryview(stdin)}
        self._unsent = b""
        received = outputs | {control: bytearray()}
        patience = _SECONDS_TO_START + _SLOWEST_MACHINE * self._sandbox.timeout
        deadline = time.monotonic() + patience
        with selectors.PollSelector() as selector:
            for descriptor in outputs:
                selector.register(descriptor, selectors.EVENT_READ)
            for descriptor in unsent:
                selector.register(descriptor, selectors.EVENT_WRITE)
            while not received[control].endswith(b"\n"):
                if self._is_too_much(outputs):
                    return "output"
                if time.monotonic() > deadline:
                    self.close()
                    raise SandboxError(f"The machine is too busy: the program did not get its time in {patience:g} s.")
                for ready, _ in selector.select(timeout=1):
                    if ready.events == selectors.EVENT_WRITE:
                        self._send(ready.fd, unsent, selector)
                    elif not _receive(ready.fd, received[ready.fd]):
                        selector.unregister(ready.fd)
                        if ready.fd == control:
                            return ""
        return received[control].decode().strip()

    def _send(self, descriptor: int, unsent: dict[int, memoryview], selector: selectors.BaseSelector) -> None:
        try:
            sent = os.write(descriptor, unsent[descriptor])
        except ConnectionError:  # Nothing reads it any more.
            sent = len(unsent[descriptor])
        unsent[descriptor] = unsent[descriptor][sent:]
        if unsent[descriptor]:
            return
        selector.unregister(descriptor)
        if descriptor == self._control.fileno():
            selector.register(descriptor, selectors.EVENT_READ)
        elif not self._is_interpreter:
            self._stdin.close()

    def _is_too_much(self, outputs: dict[int, bytearray]) -> bool:
        return sum(map(len, outputs.values())) > self._sandbox.output_mb * _MEGABYTE

    def hang_up(self) -> None:
        """Make the warden end. Closing the socket would not, while a fork of this process holds a copy."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the sandbox, and return when all its processes are gone."""
        self.hang_up()
        for file in (self._control, self._stdin, *self._outputs):
            file.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_END)
        self._process.kill()
        self._process.wait()


def _receive(descriptor: int, received: bytearray) -> bool:
    """Add what has arrived, and return whether more may come."""
    with suppress(ConnectionError):
        part = os.read(descriptor, _MEGABYTE)
        received += part
        return bool(part)
    return False


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _with_length(text: str) -> bytes:
    encoded = _encoded(text)
    return b"%d\n%s" % (len(encoded), encoded)


@cache
def _warden_source() -> str:
    return Path(__file__).with_name("warden.py").read_text("utf-8")


@cache
def _check_isolation(read_only: tuple[str, ...]) -> None:
    for path in read_only:
        require(os.path.exists(path), f"`read_only` names {path}, which does not exist.")
    for visible in bubblewrap.visible_paths(()).values():
        for name, private in (("home", Path.home()), ("working", Path.cwd())):
            require(
                not private.resolve().is_relative_to(Path(visible).resolve()),
                f"The {name} folder is inside {visible}, which programs in the sandbox can read. Use another one.",
            )
    with socket.create_server(("127.0.0.1", 0)) as server, tempfile.NamedTemporaryFile() as file:
        given = "\0".join([str(server.getsockname()[1]), file.name, *bubblewrap.ENVIRONMENT])
        try:
            with closing(_Connection(Sandbox(read_only=read_only), _ISOLATION_CHECK)) as connection:
                result = connection.exchange(_encoded(given))
        except SandboxError as error:
            advice = f"{bubblewrap.HOW_TO_INSTALL} {_NOT_PERMITTED}"
            raise UsageError(f"bubblewrap does not work here. {error}\n{advice}") from None
    require(result.exit_code == 0, f"The sandbox's check at the start failed. {result.limit or result.stderr[-1000:]}")
    require(not result.stdout.strip(), f"The sandbox does not isolate a program here: {result.stdout.strip()}.")
