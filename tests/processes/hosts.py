"""Two hosts on one machine, made of Linux namespaces. It takes root, and changes nothing outside the namespaces.

Each host has its own name, network, process ids, /tmp and /dev/shm. A veth pair joins the two, and leads nowhere else.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
NAMES = ("first-host", "second-host")
ADDRESSES = ("10.0.0.1", "10.0.0.2")
_NAMESPACES = ("--net", "--uts", "--mount", "--ipc")
_NOBODYS_MAC = "02:00:00:00:00:99"


def why_not_allowed():
    """Return why this machine cannot make hosts, or None if it can."""
    for program in ("unshare", "nsenter", "setpriv", "ip"):
        if not shutil.which(program):
            return f"`{program}` is not installed"
    add_a_link = ["ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
    command = ["unshare", *_NAMESPACES, "--pid", "--fork", "--mount-proc", *add_a_link]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if done.returncode:
        return f"namespaces with a veth pair are not allowed here: {done.stderr.strip()}"
    return None


class Host:
    """Its namespaces last while one idle process holds them, which ends when this process closes its input."""

    def __init__(self, index, scratch, shared):
        self.name = NAMES[index]
        self.log = scratch / f"{self.name}.log"
        self.process = None
        tmp = scratch / self.name
        tmp.mkdir()
        names = scratch / f"{self.name}.hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(map("{} {}\n".format, ADDRESSES, NAMES)))
        commands = [
            ["hostname", self.name],
            ["ip", "link", "set", "lo", "up"],
            ["mount", "--bind", names, "/etc/hosts"],
            ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"],
            ["mount", "-t", "tmpfs", "tmpfs", tmp],
        ]
        for folder in map(Path, (ROOT, sys.prefix, sys.base_prefix, *shared)):
            if folder.is_relative_to("/tmp"):
                inside = tmp / folder.relative_to("/tmp")
                commands += [["mkdir", "-p", inside], ["mount", "--bind", folder, inside]]
        commands += [["mount", "--rbind", tmp, "/tmp"], ["echo", "ready"], ["exec", "cat"]]
        script = " && ".join(shlex.join(map(str, command)) for command in commands)
        self.holder = subprocess.Popen(
            ["unshare", *_NAMESPACES, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.holder.stdout.readline() == b"ready\n"

    def ip(self, arguments):
        subprocess.run(["nsenter", f"--target={self.holder.pid}", "--net", "ip", *arguments.split()], check=True)

    def start(self, command, folder, environment):
        """Start a command, with its output in `log`. All that it starts ends with it, or with this process."""
        enter = ["setpriv", "--pdeathsig=KILL", "nsenter", f"--target={self.holder.pid}", *_NAMESPACES]
        own_processes = ["unshare", "--pid", "--kill-child", "--mount-proc", f"--wd={folder}"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": "/tmp", **environment}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*enter, *own_processes, *command], env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL
            )

    @contextlib.contextmanager
    def frozen(self):
        """Stop the command's processes for a while. No thread of theirs runs, but the host is up."""
        processes = psutil.Process(self.process.pid).children(recursive=True)
        for process in processes:
            process.suspend()
        yield
        for process in processes:
            process.resume()

    def terminate(self):
        (first_process,) = psutil.Process(self.process.pid).children()
        first_process.terminate()

    def kill(self):
        """Kill all processes of the command at once."""
        if self.process is None or self.process.poll() is not None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for first_process in psutil.Process(self.process.pid).children():
                first_process.kill()  # The kernel then kills the rest of its namespace.
        self.process.wait(30)

    def close(self):
        self.holder.communicate(timeout=30)
        self.kill()


@contextlib.contextmanager
def two_hosts(scratch, shared):
    """Yield two linked hosts. Of this machine's /tmp, they see only the folders in `shared`."""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(Host(index, scratch, shared))) for index in range(2)]
        hosts[0].ip(f"link add eth0 type veth peer name eth0 netns {hosts[1].holder.pid}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.ip(f"address add {address}/24 dev eth0")
            host.ip("link set eth0 up")
        yield hosts


def cut_link(hosts):
    """Have each host send its packets to a card that does not exist, so that they vanish with no error or reset."""
    for host, other_address in zip(hosts, reversed(ADDRESSES), strict=True):
        host.ip(f"neighbour replace {other_address} lladdr {_NOBODYS_MAC} dev eth0 nud permanent")


def restore_link(hosts):
    for host in hosts:
        host.ip("neighbour flush dev eth0 nud all")
