"""What a program in the sandbox can reach, and each limit on it. Every file and port here is the test's own."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import lit_rlhf
from lit_rlhf import UsageError
from lit_rlhf.environments import ProgramResult, Sandbox, SandboxError
from lit_rlhf.sandbox import bubblewrap, runner, warden

pytestmark = pytest.mark.lengthy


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


def test_the_input_is_a_file_as_in_contests_and_takes_none_of_the_scratch_space(sandbox):
    program = """
import os
open("/dev/shm/a", "wb").write(bytes(2**19))
print(len(os.read(0, os.fstat(0).st_size)), os.listdir("/dev/shm"))
"""
    assert printed(replace(sandbox, disk_mb=1), program, "x" * 3_000_000) == "3000000 ['a']"


def test_installed_packages_threads_and_processes_work(sandbox):
    program = (
        "import multiprocessing, numpy\nwith multiprocessing.Pool(2) as pool: print(numpy.sum(pool.map(abs, [-1, 2])))"
    )
    assert printed(sandbox, program) == "3"


def test_a_program_prints_the_same_in_every_run(sandbox):
    program = "import random; print(random.random(), {'a', 'b', 'c', 'd', 'e', 'f'})"
    assert printed(sandbox, program) == printed(sandbox, program)
    with closing(sandbox.interpreter()) as interpreter:
        interpreter.run("import statistics")  # This imports `random`.
        assert interpreter.run(program).stdout.strip() == printed(sandbox, program)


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


@pytest.mark.skipif(os.getuid() != 0, reason="Only root's programs run as another user.")
def test_a_read_only_folder_that_programs_could_not_read_is_refused(sandbox, tmp_path):
    tmp_path.chmod(0o700)
    with pytest.raises(UsageError, match=f"cannot read {tmp_path}"):
        Sandbox(read_only=[str(tmp_path)]).check()


@pytest.mark.parametrize(
    "call",
    [
        "check(libc.syscall({'x86_64': 319, 'aarch64': 279}[os.uname().machine], b'x', 0))",  # memfd_create
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
        "resource.prlimit(1, resource.RLIMIT_CPU)",
        "os.setpriority(os.PRIO_PROCESS, 1, 19)",
        "os.sched_setscheduler(1, os.SCHED_IDLE, os.sched_param(0))",
        "check(libc.syscall({'x86_64': 314, 'aarch64': 274}[os.uname().machine], 1, 0, 0))",  # sched_setattr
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


AGAINST_THE_WARDEN = """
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


def test_a_program_can_neither_stop_its_warden_nor_answer_for_it(sandbox):
    assert replace(sandbox, timeout=0.3).run(AGAINST_THE_WARDEN) == ProgramResult(limit="time")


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


def test_memory_that_forks_share_counts_once(sandbox):
    program = "import os, time\ndata = b'x' * 60_000_000\nos.wait() if os.fork() else time.sleep(0.3)"
    assert replace(sandbox, memory_mb=100).run(program) == ProgramResult(exit_code=0)


def test_the_kernel_refuses_more_memory_or_disk(sandbox):
    small = replace(sandbox, memory_mb=100, disk_mb=2)
    assert printed(small, "bytearray(50 * 2**20); print(open('a', 'wb').write(bytes(2**20)))") == str(2**20)
    assert printed(small, "print(open('/proc/self/oom_score_adj').read())") == "1000"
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
    if warden._kernel_version() >= (5, 14):
        assert result.stdout == "5\n"
    else:
        assert result.limit == "processes"


def test_on_an_older_kernel_the_warden_counts_them(sandbox, monkeypatch):
    source = runner._warden_source().replace("(5, 14)", "(99, 0)")
    monkeypatch.setattr(runner, "_warden_source", lambda: source)
    assert replace(sandbox, max_processes=5).run(FORKS).limit == "processes"


def test_waiting_for_a_core_does_not_count(sandbox):
    """Beside three loops on its core, the program gets at most a quarter of the time."""
    core = min(os.sched_getaffinity(0))
    loop = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < %s: pass"
    busy = [subprocess.Popen([sys.executable, "-S", "-c", loop % 10], start_new_session=True) for _ in range(3)]
    try:
        result = replace(sandbox, timeout=0.6).run(loop % 0.3)
    finally:
        for process in busy:
            process.kill()
            process.wait()
    assert result == ProgramResult(exit_code=0)


def test_waiting_for_the_trainer_does_not_count(sandbox, monkeypatch):
    receive = runner._receive

    def slowly(*arguments, **keywords):
        time.sleep(0.1)
        return receive(*arguments, **keywords)

    monkeypatch.setattr(runner, "_receive", slowly)
    text = "x" * 700_000
    assert printed(replace(sandbox, timeout=0.4), "print(input())", text) == text


def test_the_time_of_children_that_nobody_waits_for_counts(sandbox):
    program = """
import os, time
waits, holds = os.pipe()
if os.fork():
    os.close(holds)
    os.read(waits, 1)
else:
    for _ in range(100):
        while time.process_time() < 0.03: pass
        if os.fork(): os._exit(0)
"""
    assert replace(sandbox, timeout=0.5).run(program).limit == "time"


def test_the_time_of_threads_that_come_and_go_counts_once(sandbox):
    program = """
import threading, time
while time.process_time() < 0.6: pass
while time.process_time() < 1:
    threads = [threading.Thread(target=time.sleep, args=[1e-4]) for _ in range(8)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
"""
    assert replace(sandbox, timeout=2).run(program) == ProgramResult(exit_code=0)


def test_the_time_of_a_process_that_one_check_missed_counts_once(monkeypatch):
    def usage(cpu_seconds, has_missed_a_process=False):
        return SimpleNamespace(cpu_seconds=cpu_seconds, has_missed_a_process=has_missed_a_process, is_runnable=True)

    monkeypatch.setattr(warden, "_Usage", lambda: usage(0))
    clock = warden._Clock()
    for each in (usage(5), usage(1, has_missed_a_process=True), usage(6)):
        clock.advance(each)
    assert clock.seconds == 6


def test_a_program_that_only_seems_to_wait_for_the_machine_runs_out_of_time(sandbox, monkeypatch):
    """While its child opens the pipe, the program waits in the same state as for a slow disk."""
    program = """
import os
os.mkfifo("pipe")
os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", os.O_RDONLY, 0)])
"""
    monkeypatch.setattr(runner, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(runner, "_SLOWEST_MACHINE", 1)
    assert replace(sandbox, timeout=0.3).run(program) == ProgramResult(limit="time")


def test_a_sandbox_that_does_not_start_has_failed(sandbox, monkeypatch):
    monkeypatch.setattr(runner, "_warden_source", lambda: "import time; time.sleep(9)")
    monkeypatch.setattr(runner, "_SECONDS_TO_START", 0.1)
    monkeypatch.setattr(runner, "_SECONDS_TO_END", 0.1)
    with pytest.raises(SandboxError, match="did not start"):
        sandbox.run("")


def new_marker():
    """Return a number of seconds by which a test knows its own `sleep`."""
    return f"60.{uuid.uuid4().int % 10**9}"


def daemon_named(marker):
    return f"import subprocess, time\nsubprocess.Popen(['sleep', '{marker}'], start_new_session=True)\n"


@pytest.mark.parametrize("rest", ["", "time.sleep(99)", "while True: print('x' * 999)"])
def test_nothing_outlives_the_call(sandbox, rest):
    marker = new_marker()
    files = psutil.Process().num_fds()
    result = replace(sandbox, timeout=0.5).run(f"{daemon_named(marker)}print('started', flush=True)\n{rest}")
    assert result.stdout.startswith("started")
    assert not processes_with(marker)
    assert psutil.Process().num_fds() <= files


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "sandbox.run(code + 'time.sleep(60)')",
        # The fork keeps the trainer's end of the control socket open.
        "(kept := sandbox.interpreter()).run('')\nif not os.fork(): os._exit(len(os.read(0, 1)))\nkept.run(code)",
    ],
)
def test_nothing_outlives_a_trainer_that_is_killed(sandbox, use):
    marker = new_marker()
    script = f"""
import os, time
from lit_rlhf.sandbox.runner import Sandbox
sandbox = Sandbox(timeout=60)
code = {daemon_named(marker)!r}
{use}
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as trainer:
        try:
            wait_until(lambda: processes_with(marker))
        finally:
            trainer.kill()
        wait_until(lambda: not processes_with(marker))


@pytest.mark.slow
def test_ctrl_c_reaches_only_the_trainer(sandbox):
    script = """
import os, signal
from lit_rlhf.sandbox.runner import Sandbox
signal.signal(signal.SIGINT, lambda *_: None)
interpreter = Sandbox().interpreter()
interpreter.run("x = 1")
os.killpg(0, signal.SIGINT)
print(interpreter.run("import time; time.sleep(0.2); x").stdout)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60, start_new_session=True)
    assert output == "1\n\n"


@pytest.mark.slow
def test_a_worker_that_is_forked_during_a_start_does_not_hold_it_up(sandbox):
    script = """
import os, subprocess, threading, time
from lit_rlhf.sandbox.runner import Sandbox
Sandbox().check()
is_starting = threading.Event()
fork_exec = subprocess._fork_exec
subprocess._fork_exec = lambda *given: (is_starting.set(), time.sleep(0.2), fork_exec(*given))[-1]
thread = threading.Thread(target=lambda: print(Sandbox().run("print(1)").stdout), daemon=True)
thread.start()
is_starting.wait()
waits, holds = os.pipe()
if not os.fork():
    os.close(holds)
    os._exit(len(os.read(waits, 1)))
thread.join(20)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "1\n\n"


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="All the other tests already run as an ordinary user.")
def test_it_works_for_an_ordinary_user_whose_files_are_private(sandbox):
    """Such a user's program has the warden's own user id. The test's Python may be private to root."""
    python = "/usr/bin/python3"
    if not all(map(os.path.exists, [python, "/usr/bin/bwrap"])) or subprocess.call([python, "-c", "import tomllib"]):
        pytest.skip("/usr/bin has no bubblewrap, or no Python 3.11 or newer.")
    script = f"""
import os
from lit_rlhf.sandbox.runner import Sandbox
print(Sandbox().run("import os; print(input(), os.path.exists(%r))" % os.getcwd(), "a").stdout.strip())
print(Sandbox(timeout=0.3).run({AGAINST_THE_WARDEN!r}))
result = Sandbox(max_processes=5).run({FORKS!r})
print(result.stdout == "5\\n" or result.limit == "processes")
"""
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(lit_rlhf.__path__[0], f"{home}/lit_rlhf", ignore=shutil.ignore_patterns("__pycache__"))
        for path in (home, *Path(home).rglob("*")):
            os.chown(path, 4321, 4321)
        as_user = {"user": 4321, "group": 4321, "extra_groups": [], "umask": 0o077, "cwd": home}
        environment = {"HOME": home, "PATH": "/usr/bin"}
        output = subprocess.check_output([python, "-c", script], text=True, timeout=60, env=environment, **as_user)
    assert output.splitlines() == ["a False", str(ProgramResult(limit="time")), "True"]


def test_a_sandbox_that_is_killed_from_outside_is_not_the_programs_failure(sandbox):
    marker = new_marker()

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


def test_an_interpreter_outlives_the_thread_that_ran_its_first_cell(sandbox):
    with closing(sandbox.interpreter()) as interpreter:
        thread = threading.Thread(target=interpreter.run, args=["x = 1"])
        thread.start()
        thread.join()
        assert interpreter.run("import time; time.sleep(0.2); x").stdout == "1\n"


def test_a_cell_that_ends_before_the_first_check_is_limited_too(sandbox, monkeypatch):
    source = runner._warden_source().replace("CHECKS = 0.05", "CHECKS = 9")
    monkeypatch.setattr(runner, "_warden_source", lambda: source)
    with closing(sandbox.interpreter()) as interpreter:
        assert interpreter.run("import os\nfor name in range(11_000): os.mkdir(str(name))").limit == "disk"


def test_a_cell_that_leaves_no_room_for_the_next_is_not_the_sandboxs_failure(sandbox):
    with closing(replace(sandbox, disk_mb=1).interpreter()) as interpreter:
        assert "No space left" in interpreter.run("open('/dev/shm/a', 'wb').write(bytes(2**21))").stderr
        assert interpreter.run("#" * 100_000).limit == "disk"


def test_what_a_cell_leaves_running_stands_still_until_the_next(sandbox):
    marker = new_marker()
    with closing(sandbox.interpreter()) as interpreter:
        interpreter.run(daemon_named(marker))
        wait_until(lambda: [each.status() for each in processes_with(marker)] == [psutil.STATUS_STOPPED])
    assert not processes_with(marker)


def test_closing_an_interpreter_ends_a_cell_that_is_running(sandbox):
    marker = new_marker()
    interpreter = sandbox.interpreter()
    closer = threading.Thread(target=lambda: (wait_until(lambda: processes_with(marker)), interpreter.close()))
    closer.start()
    with pytest.raises(SandboxError):
        interpreter.run(daemon_named(marker) + "time.sleep(99)")
    closer.join()
    assert not processes_with(marker)


def test_an_interpreter_has_no_process_before_its_first_cell_or_after_it_is_closed(sandbox):
    children = set(psutil.Process().children())
    interpreter = sandbox.interpreter()
    assert set(psutil.Process().children()) <= children
    interpreter.close()
    with pytest.raises(UsageError, match="has ended"):
        interpreter.run("1")
    assert set(psutil.Process().children()) <= children


def test_interpreters_work_past_the_usual_limit_on_open_files(sandbox):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with closing(sandbox.interpreter()) as first:
            first.run("")
            files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
            try:
                with closing(sandbox.interpreter()) as interpreter:
                    code = "import os, time; time.sleep(0.1); len(os.listdir('/proc/self/fd'))"
                    assert interpreter.run(code).stdout == "5\n"
            finally:
                list(map(os.close, files))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
