"""What a program in the sandbox can reach, and each limit on it. Every file and port here is the test's own."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from lit_rlhf import UsageError
from lit_rlhf.environments import ProgramResult, Sandbox, SandboxError
from lit_rlhf.sandbox import bubblewrap, runner


def printed(sandbox, program, stdin=""):
    result = sandbox.run(program, stdin)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout.strip()


def processes_with(argument):
    return [each for each in psutil.process_iter(["cmdline"]) if argument in (each.info["cmdline"] or ())]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_program_runs_as_python_would_run_it(sandbox):
    program = """
import atexit, sys, threading, time
atexit.register(print, "last")
threading.Thread(target=lambda: (time.sleep(0.1), print("late"))).start()
print(__name__, open("/dev/stdin").read())
print("warning", file=sys.stderr)
exit(3)
"""
    assert sandbox.run(program, "é") == ProgramResult(
        stdout="__main__ é\nlate\nlast\n", stderr="warning\n", exit_code=3
    )
    assert sandbox.run("import os; os.abort()").exit_code == -signal.SIGABRT
    assert sandbox.run("x = 1\nx / 0").stderr.splitlines()[1:3] == [
        '  File "program.py", line 2, in <module>',
        "    x / 0",
    ]


def test_any_bytes_and_any_amount_of_input_are_handled(sandbox):
    assert printed(sandbox, "import os; os.write(1, b'a\\xffb')") == "a\ufffdb"
    assert printed(sandbox, "import sys; print(sys.stdin.read())", "x" * 3_000_000) == "x" * 3_000_000
    assert printed(sandbox, "print(1)", "x" * 3_000_000) == "1"
    assert printed(sandbox, f"print(len({'x' * 1_000_000!r}), '\ud800')") == "1000000 ?"


def test_installed_packages_threads_and_processes_work(sandbox):
    program = (
        "import multiprocessing, numpy\nwith multiprocessing.Pool(2) as pool: print(numpy.sum(pool.map(abs, [-1, 2])))"
    )
    assert printed(sandbox, program) == "3"


def test_a_program_prints_the_same_in_every_run(sandbox):
    program = "import random; print(random.random(), {'a', 'b', 'c', 'd', 'e', 'f'})"
    assert printed(sandbox, program) == printed(sandbox, program)


def test_it_reaches_no_port_of_the_host(sandbox):
    abstract_name = f"\0{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(abstract_name)
        unix.listen()
        program = (
            f"from socket import *\nprint(bool(socket().connect_ex({tcp.getsockname()})), "
            f"bool(socket(AF_UNIX).connect_ex({abstract_name!r})))"
        )
        assert printed(sandbox, program) == "True True"
        assert subprocess.check_output([sys.executable, "-S", "-c", program], text=True) == "False False\n"


def test_it_has_none_of_the_trainers_variables_files_or_processes(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    secret = tmp_path / "answers.txt"
    secret.write_text("42")
    program = f"""
import glob, os
paths = {[str(secret), str(Path.home()), os.getcwd(), __file__]}
print([path for path in paths if os.path.exists(path)], os.listdir(), sorted(os.listdir("/proc/self/fd")))
print(sorted(glob.glob("/proc/[0-9]*")), "hunter2" in open("/proc/self/environ").read() + str(os.environ))
"""
    with secret.open() as file:
        os.set_inheritable(file.fileno(), True)
        assert printed(sandbox, program) == "[] [] ['0', '1', '2', '3']\n['/proc/1', '/proc/2'] False"


def test_it_writes_only_to_a_scratch_folder_that_no_later_program_sees(sandbox):
    program = """
import os, sys
for folder in ["/", "/dev", "/usr/lib", *sys.path[1:], "."]:
    try:
        open(f"{folder}/lit_rlhf_test", "x")
        print(folder)
    except OSError:
        pass
print(os.stat("/dev/null").st_uid == os.getuid())
"""
    assert printed(sandbox, program) == printed(sandbox, program) == ".\nFalse"


def test_read_only_shows_a_further_folder(sandbox, tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "table.txt").write_text("7")
    with_folder = Sandbox(read_only=[str(tmp_path)])
    assert printed(with_folder, f"print(open('{tmp_path}/table.txt').read())") == "7"
    assert "Read-only" in with_folder.run(f"open('{tmp_path}/new', 'w')").stderr


@pytest.mark.parametrize(
    "call",
    [
        "os.memfd_create('x')",
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
        "resource.prlimit(1, resource.RLIMIT_CPU)",
        "check(libc.unshare(0x10000000))",
        "check(libc.shmget(0, 4096, 0o1600))",
        "check(libc.syscall({'x86_64': 250, 'aarch64': 219}[os.uname().machine], 0, -1, 1))",  # keyctl
        "check(libc.syscall({'x86_64': 56, 'aarch64': 220}[os.uname().machine], 0x10000011, 0, 0, 0, 0))",  # clone
    ],
)
def test_the_filter_refuses_calls_that_lead_past_the_limits(sandbox, call):
    start = """
import ctypes, os, resource, socket
libc = ctypes.CDLL(None, use_errno=True)
def check(result):
    if result < 0: raise OSError(ctypes.get_errno(), "")
"""
    assert "Errno 38" in sandbox.run(start + call).stderr


def test_a_program_can_neither_stop_its_warden_nor_answer_for_it(sandbox):
    program = """
import os, signal
from contextlib import suppress
for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
    with suppress(OSError): os.kill(1, number)
for path in ("/proc/1/mem", "/proc/1/fd/1"):
    with suppress(OSError): print(open(path, "wb"), flush=True)
for descriptor in range(3, 256):
    with suppress(OSError): os.write(descriptor, b"exit 0\\n")
while True: pass
"""
    assert replace(sandbox, timeout=0.3).run(program) == ProgramResult(limit="time")


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        ("while True: pass", "time"),
        ("time.sleep(99)", "time"),
        ("os.kill(os.getpid(), 19)", "time"),
        ("os.close(1); os.close(2); time.sleep(99)", "time"),
        ("while True:\n if not os.fork(): os._exit(sum(range(10**5)) * 0)\n os.wait()", "time"),
        ("while True: print('x' * 1000)", "output"),
        ("os.write(2, b'x' * 2_000_000)", "output"),
        ("os.fork(); os.fork(); data = b'x' * 40_000_000; time.sleep(99)", "memory"),
        ("import mmap; data = mmap.mmap(-1, 2**30)\nwhile True: data.write(b'x' * 2**20); time.sleep(1e-4)", "memory"),
        ("for name in range(11_000): os.mkdir(str(name))\ntime.sleep(99)", "disk"),
    ],
)
def test_a_limit_ends_the_program(sandbox, program, limit):
    timeout = 0.3 if limit == "time" else 10
    result = replace(sandbox, timeout=timeout, memory_mb=100, output_mb=1).run(f"import os, time\n{program}")
    assert (result.limit, result.exit_code) == (limit, None)
    assert len(result.stdout) <= 2**20


def test_the_kernel_refuses_more_memory_or_disk(sandbox):
    small = replace(sandbox, memory_mb=100, disk_mb=2)
    assert printed(small, "bytearray(50 * 2**20); print(open('a', 'wb').write(bytes(2**20)))") == str(2**20)
    assert "MemoryError" in small.run("bytearray(101 * 2**20)").stderr
    for path in ("a", "/dev/shm/a"):
        assert "No space left" in small.run(f"open('{path}', 'wb').write(bytes(3 * 2**20))").stderr


FORKS = """
import os, time
count = 1
try:
    while count < 50:
        if not os.fork(): time.sleep(99)
        count += 1
    time.sleep(99)
except BlockingIOError:
    print(count)
"""


def test_processes_are_limited(sandbox):
    result = replace(sandbox, max_processes=5).run(FORKS)
    assert result.stdout == "5\n" or result.limit == "processes"


def test_on_an_older_kernel_the_warden_counts_them(sandbox, monkeypatch):
    source = runner._warden_source().replace("(5, 14)", "(99, 0)")
    monkeypatch.setattr(runner, "_warden_source", lambda: source)
    assert replace(sandbox, max_processes=5).run(FORKS).limit == "processes"


def test_waiting_for_a_core_does_not_count(sandbox):
    """At the lowest priority, beside a loop on its core, the program gets about a seventieth of the time."""
    core = min(os.sched_getaffinity(0))
    program = f"""
import os, time
os.sched_setaffinity(0, [{core}])
os.nice(19)
end = time.monotonic() + 1.5
while time.monotonic() < end: pass
print("done")
"""
    busy = subprocess.Popen([sys.executable, "-S", "-c", "import time\nwhile time.process_time() < 20: pass"])
    try:
        os.sched_setaffinity(busy.pid, [core])
        result = replace(sandbox, timeout=1.0).run(program)
    finally:
        busy.kill()
        busy.wait()
    assert result == ProgramResult(stdout="done\n", exit_code=0)


def daemon_named(marker):
    return f"import subprocess, time\nsubprocess.Popen(['sleep', '{marker}'], start_new_session=True)\n"


@pytest.mark.parametrize("rest", ["", "time.sleep(99)", "while True: print('x' * 999)"])
def test_nothing_outlives_the_call(sandbox, rest):
    marker = f"60.{uuid.uuid4().int % 10**9}"
    files = psutil.Process().num_fds()
    assert not replace(sandbox, timeout=0.3).run(daemon_named(marker) + rest).stderr
    assert not processes_with(marker)
    assert psutil.Process().num_fds() <= files


@pytest.mark.slow
@pytest.mark.parametrize("use", ["sandbox.run(code + 'time.sleep(60)')", "(kept := sandbox.interpreter()).run(code)"])
def test_nothing_outlives_a_trainer_that_is_killed(sandbox, use):
    marker = f"60.{uuid.uuid4().int % 10**9}"
    script = f"""
import time
from lit_rlhf.sandbox.runner import Sandbox
sandbox = Sandbox(timeout=60)
code = {daemon_named(marker)!r}
{use}
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        try:
            wait_until(lambda: processes_with(marker))
        finally:
            trainer.kill()
    wait_until(lambda: not processes_with(marker))


def test_a_sandbox_that_is_killed_from_outside_is_not_the_programs_failure(sandbox):
    marker = f"60.{uuid.uuid4().int % 10**9}"

    def kill_its_warden():
        wait_until(lambda: processes_with(marker))
        processes_with(marker)[0].parent().parent().kill()

    killer = threading.Thread(target=kill_its_warden)
    killer.start()
    with pytest.raises(SandboxError, match="The sandbox ended with code 137"):
        sandbox.run(daemon_named(marker) + "time.sleep(9)")
    killer.join()


@pytest.fixture
def unchecked():
    runner._check_isolation.cache_clear()
    yield
    runner._check_isolation.cache_clear()


def test_without_bubblewrap_nothing_runs(unchecked, monkeypatch, tmp_path):
    monkeypatch.setattr(bubblewrap.shutil, "which", lambda *_, **__: None)
    with pytest.raises(UsageError, match="apt install bubblewrap.*conda install|needs Linux"):
        Sandbox().run(f"open('{tmp_path}/ran', 'w')")
    assert not list(tmp_path.iterdir())


def test_a_bubblewrap_that_is_not_permitted_is_refused_with_its_reason(sandbox, unchecked, monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="(?s)No permissions to create new namespace.*needs user namespaces"):
        Sandbox().check()


@pytest.mark.parametrize(
    ("options", "leak"),
    [
        (["--share-net"], "reaches the host's network"),
        (["--setenv", "MY_TOKEN", "x"], "has the trainer's environment variables"),
        (["--perms", "0777", "--tmpfs", "/packages/0"], "can write outside"),
    ],
)
def test_the_check_at_the_start_notices_a_leak(sandbox, unchecked, monkeypatch, options, leak):
    mounts = bubblewrap._mounts
    monkeypatch.setattr(bubblewrap, "_mounts", lambda *given: mounts(*given) + options)
    with pytest.raises(UsageError, match=f"does not isolate a program here: it {leak}"):
        Sandbox().check()


def test_a_working_folder_that_programs_could_read_is_refused(sandbox, unchecked, monkeypatch):
    monkeypatch.chdir(Path(pytest.__file__).parent)
    with pytest.raises(UsageError, match="The working folder is inside"):
        Sandbox().check()


@pytest.mark.parametrize("limits", [{"timeout": 0}, {"memory_mb": 1}, {"max_processes": 0}, {"read_only": "/data"}])
def test_a_bad_limit_is_refused(limits):
    with pytest.raises(UsageError, match=f"`{next(iter(limits))}`"):
        Sandbox(**limits)


def test_an_interpreter_keeps_its_state_and_limits_each_cell(sandbox):
    with closing(replace(sandbox, timeout=0.6).interpreter()) as interpreter:
        assert interpreter.run("import time\nx = 6\nopen('f', 'w').write('7');").exit_code is None
        for _ in range(3):
            assert interpreter.run("time.sleep(0.25)") == ProgramResult()
        assert "ZeroDivisionError" in interpreter.run("x / 0").stderr
        assert "EOFError" in interpreter.run("input()").stderr
        assert interpreter.run("exit()") == ProgramResult()
        assert interpreter.run("print('a')\nx * int(open('f').read())") == ProgramResult(stdout="a\n42\n")
        assert interpreter.run("time.sleep(9)").limit == "time"
        with pytest.raises(UsageError, match="has ended"):
            interpreter.run("x")


def test_what_a_cell_leaves_running_stands_still_until_the_next(sandbox):
    marker = f"60.{uuid.uuid4().int % 10**9}"
    with closing(sandbox.interpreter()) as interpreter:
        interpreter.run(daemon_named(marker))
        wait_until(lambda: [each.status() for each in processes_with(marker)] == [psutil.STATUS_STOPPED])
    assert not processes_with(marker)


def test_closing_an_interpreter_ends_a_cell_that_is_running(sandbox):
    interpreter = sandbox.interpreter()
    closer = threading.Timer(0.3, interpreter.close)
    closer.start()
    with pytest.raises(SandboxError):
        interpreter.run("import time; time.sleep(9)")
    closer.join()


def test_interpreters_work_past_the_usual_limit_on_open_files(sandbox):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with closing(sandbox.interpreter()):
            files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
            try:
                with closing(sandbox.interpreter()) as interpreter:
                    code = "import os, time; time.sleep(0.1); len(os.listdir('/proc/self/fd'))"
                    assert interpreter.run(code).stdout == "6\n"
            finally:
                list(map(os.close, files))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
