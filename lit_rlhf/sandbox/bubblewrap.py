"""What a sandbox can see and do: bubblewrap's command line, the filter on system calls, and the program's user."""

import errno
import json
import os
import platform
import shutil
import site
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

from lit_rlhf.core.errors import require

HOW_TO_INSTALL = (
    "Install bubblewrap 0.7 or newer, with `apt install bubblewrap`, or without root with `conda install -c "
    "conda-forge bubblewrap`."
)
PYTHON = "/python/bin/python"  # Its real path would show the names of the user's folders.

_NOBODY = 65534
_TO_WATCH_ANOTHER_USER = ("CAP_SETUID", "CAP_SETGID", "CAP_KILL", "CAP_SYS_PTRACE")  # The program loses all of these.
_SYSTEM_PATHS = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64"),
    *("/usr/share/zoneinfo", "/etc/alternatives", "/etc/ld.so.cache"),
)
ENVIRONMENT = {
    "PATH": "/python/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "PYTHONHOME": "/python",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # The order of a set must be the same in every run.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def program_user() -> int:
    """Return the user as which a program runs. As root it would own the host's devices and have no process limit."""
    if os.getuid() != 0:
        return os.getuid()
    for line in Path("/proc/self/uid_map").read_text().splitlines():
        first, _, count = map(int, line.split())
        if first <= _NOBODY < first + count:
            return _NOBODY
    return 0  # This is a container with one user, whose root is an ordinary user outside.


def package_folders() -> dict[str, str]:
    """Return the host's folders of installed packages, by their paths in the sandbox."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    folders = [path for path in dict.fromkeys(sys.path) if path in known and os.path.isdir(path)]
    return {f"/packages/{number}": folder for number, folder in enumerate(folders)}


def visible_paths(read_only: Sequence[str]) -> dict[str, str]:
    """Return all that a sandbox sees of the host, by its path in the sandbox."""
    paths = {path: path for path in _SYSTEM_PATHS}
    paths[PYTHON] = sys.executable
    for folder in ("lib", "lib64"):  # The rest of a conda folder may hold tokens.
        paths[f"/python/{folder}"] = os.path.join(sys.base_prefix, folder)
    paths = {inside: outside for inside, outside in paths.items() if os.path.exists(outside)}
    return paths | package_folders() | {path: path for path in read_only}


def start(
    arguments: Sequence[str], *, keep_open: int, scratch_bytes: Mapping[str, int], read_only: Sequence[str]
) -> subprocess.Popen:
    """Start Python as process 1 of a new sandbox. It is killed when the calling thread ends."""
    require(sys.platform == "linux", "`Sandbox` needs Linux. Elsewhere, give a `sandbox` of your own.")
    executable = shutil.which("bwrap") or shutil.which("bwrap", path=os.path.dirname(sys.executable))
    require(executable, f"`Sandbox` needs the program `bwrap`, which is not on the PATH. {HOW_TO_INSTALL}")
    command = [str(executable), "--unshare-all", "--unshare-user", "--hostname", "sandbox"]
    command += ["--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += _mounts(scratch_bytes, read_only)
    for name, value in (ENVIRONMENT | {"LD_LIBRARY_PATH": ":".join(["/python/lib", *read_only])}).items():
        command += ["--setenv", name, value]

    with ExitStack() as files:
        rules, writes_rules = _pipe(files)
        writes_rules.write(_system_call_filter())
        writes_rules.close()
        passed = [rules]
        command += ["--seccomp", str(rules.fileno())]
        changes_user = program_user() != os.getuid()
        if changes_user:
            report, writes_report = _pipe(files)
            waits_for_users, has_users = _pipe(files)
            passed += [writes_report, waits_for_users]
            command += ["--info-fd", str(writes_report.fileno()), "--userns-block-fd", str(waits_for_users.fileno())]
            for capability in _TO_WATCH_ANOTHER_USER:
                command += ["--cap-add", capability]
        process = subprocess.Popen(
            [*command, PYTHON, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            pass_fds=[keep_open, *(file.fileno() for file in passed)],
            env={},
            cwd="/",
            start_new_session=True,  # Ctrl-C is for the trainer. It must not turn a program into a failure.
        )
        if changes_user:
            writes_report.close()
            _add_users(report)
            has_users.close()
    return process


def _pipe(files: ExitStack) -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    return files.enter_context(FileIO(reading)), files.enter_context(FileIO(writing, "w"))


def _add_users(report: FileIO) -> None:
    """Give the sandbox that bubblewrap reports a user for the warden, and one for the program."""
    text = b""
    while b"}" not in text and (part := report.read(4096)):
        text += part
    if text:  # Otherwise bubblewrap has failed, and says why on its standard error.
        process = json.loads(text)["child-pid"]
        Path(f"/proc/{process}/uid_map").write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1")
        Path(f"/proc/{process}/gid_map").write_text(f"0 {os.getgid()} 1\n{_NOBODY} {_NOBODY} 1")


def _mounts(scratch_bytes: Mapping[str, int], read_only: Sequence[str]) -> list[str]:
    options = ["--proc", "/proc", "--dev", "/dev"]
    for folder, size in scratch_bytes.items():
        options += ["--perms", "1777", "--size", str(size), "--tmpfs", folder]
    for inside, outside in visible_paths(read_only).items():
        options += ["--dir", os.path.dirname(inside), "--ro-bind", outside, inside]
    return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


# Namespaces leave a program some ways out of its limits, which a seccomp filter closes.

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # A column below, and the kernel's code.
_NUMBERS = {"clone": (56, 220), "socket": (41, 198), "prlimit64": (302, 261)}
_REFUSED = {
    # The kernel's keyrings hold the user's credentials, such as Kerberos tickets.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These hold memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # In a namespace of its own, a program could mount a folder of any size. A filter cannot read clone3's flags.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # A program could lower the warden's priority until that checks no limit any more.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # No program needs these, and they open much of the kernel to it.
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "syslog": (103, 116),
}
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # These are offsets in the kernel's `seccomp_data`.
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)  # With this error, glibc goes from clone3 back to clone.
_HIGHEST_NATIVE_NUMBER = 0x3FFFFFFF  # x86's 32-bit interface has the same calls under higher numbers.
_CLONE_NEWUSER = 0x10000000
_AF_INET6 = 10


def _system_call_filter() -> bytes:
    """Return a classic BPF program. An instruction is an operation, how many to skip if true or false, and a value."""
    machine = platform.machine()
    require(machine in _ARCHITECTURES, f"`Sandbox` runs on x86-64 and 64-bit ARM, not {machine}. Give your own.")
    column, architecture = _ARCHITECTURES[machine]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_ABOVE, 0, 1, _HIGHEST_NATIVE_NUMBER), _REFUSE]
    for numbers in _REFUSED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    refused_by_argument = {
        "clone": (_IF_ANY_BIT, _CLONE_NEWUSER),
        "socket": (_IF_ABOVE, _AF_INET6),  # Some later families, such as vsock, reach past a network namespace.
        "prlimit64": (_IF_ABOVE, 0),  # Another process's limits could be used to end the warden.
    }
    for name, (test, value) in refused_by_argument.items():
        program += [(_IF_EQUAL, 0, 4, _NUMBERS[name][column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
        program += [(test, 0, 1, value), _REFUSE, _ALLOW]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])
