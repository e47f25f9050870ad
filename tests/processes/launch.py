"""Runs a function on several ranks, one process each, under a deadline. Mark a test that uses it as `slow`.

`launch` and `Job` start new processes: for a resume, a signal, a failure, or a change to process-wide state.
`launch_shared` reuses two ranks, which takes about half the time of a tiny run.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import time
import traceback
from pathlib import Path

import torch

DEADLINE = 120  # seconds

# Each process is forked from one that has imported the libraries and run nothing, which saves ten seconds per rank.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.processes.preload"])


class World:
    """Ranks that run one function after another.

    A rank that returns stays alive until all have reported, so its exit can never cut a peer's collective short.
    A rank that raises exits at once, as in a real run: nothing else would free a peer that waits for it.
    """

    def __init__(self, size):
        self.size, self.processes, self._pipes = size, [], []

    def start(self, function, *arguments, **options):
        call = pickle.dumps((function, arguments, options))  # multiprocessing's pickler would share tensors' memory
        if not self.processes:
            self._fork()
        for pipe in self._pipes:
            pipe.send_bytes(call)

    def _fork(self):
        with contextlib.chdir(Path(__file__).parents[2]):  # elsewhere the server would silently preload nothing
            multiprocessing.forkserver.ensure_running()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        atexit.register(self.kill)
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            with theirs:
                process = _CONTEXT.Process(target=_serve, args=(theirs, rank, self.size, port))
                process.start()
            self.processes.append(process)
            self._pipes.append(ours)

    def running(self):
        """Whether no rank has returned, raised or died yet."""
        return not multiprocessing.connection.wait(self._pipes, timeout=0)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self.processes, self._pipes = [], []
        atexit.unregister(self.kill)

    def close(self, deadline=DEADLINE):
        """Let the ranks exit, which they must."""
        end = time.monotonic() + deadline
        for pipe in self._pipes:
            pipe.close()
        try:
            for rank, process in enumerate(self.processes):
                process.join(max(0, end - time.monotonic()))
                assert not process.is_alive(), f"rank {rank} had not exited after {deadline} s"
        finally:
            self.kill()

    def outcomes(self, deadline=DEADLINE):
        """Each rank's ("returned", value), ("died", its exit code), or the name and text of what it raised."""
        end, found = time.monotonic() + deadline, {}
        try:
            while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in found]:
                ready = multiprocessing.connection.wait(waiting, max(0, end - time.monotonic()))
                hung = [self._pipes.index(pipe) for pipe in waiting]
                assert ready, f"ranks {hung} were still running after {deadline} s; the others: {found}"
                found |= {rank: self._receive(rank) for rank in map(self._pipes.index, ready)}
        except BaseException:
            self.kill()
            raise
        if any(kind != "returned" for kind, _ in found.values()):
            self.close(deadline)  # the next function gets new ranks
        return [found[rank] for rank in range(self.size)]

    def _receive(self, rank):
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            self.processes[rank].join(DEADLINE)
            return "died", f"exit code {self.processes[rank].exitcode}"

    def results(self, deadline=DEADLINE):
        outcomes = self.outcomes(deadline)
        assert all(kind == "returned" for kind, _ in outcomes), "\n".join(
            f"rank {rank}: {kind}" + ("" if kind == "returned" else f", {text}")
            for rank, (kind, text) in enumerate(outcomes)
        )
        return [value for _, value in outcomes]

    def run(self, function, *arguments, **options):
        """Each rank's result."""
        self.start(function, *arguments, **options)
        return self.results()


class Job(World):
    """One function, in processes of its own."""

    def __init__(self, function, ranks, *arguments, **options):
        super().__init__(ranks)
        self.start(function, *arguments, **options)

    def outcomes(self, deadline=DEADLINE):
        found = super().outcomes(deadline)
        self.close(deadline)
        return found


def launch(function, ranks, *arguments, **options):
    """Rank 0's result, from new processes."""
    return Job(function, ranks, *arguments, **options).results()[0]


def launch_shared(function, policy, strategy, *arguments, **options):
    """Rank 0's result, from the two ranks that are kept for this strategy."""
    return shared_ranks(strategy).run(function, policy, strategy, *arguments, **options)[0]


def shared_ranks(strategy):
    """Strategies never share a process, because DeepSpeed leaves its groups and patches behind."""
    return _two_ranks(strategy.removesuffix("+offload"))


@functools.cache
def _two_ranks(name):
    return World(2)


def _serve(pipe, rank, size, port):
    sys.stdout.reconfigure(line_buffering=True)  # what a rank prints belongs to the test that is running
    faulthandler.enable()  # otherwise a crash shows only as the other rank's "Connection reset by peer"
    if sys.platform == "linux":  # a collective's threads wake each other in turn, and need not preempt to do so
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": "0"}
    environment |= {"LOCAL_RANK": str(rank), "RANK": str(rank), "WORLD_SIZE": str(size)}
    while True:
        try:
            call = pipe.recv_bytes()
        except EOFError:
            return
        gc.collect()  # the last run's DeepSpeed engine must not run its destructor in the middle of this one
        gc.freeze()  # DeepSpeed collects several times in a run, and need not visit what earlier runs left
        os.environ.clear()
        os.environ.update(environment)  # Lightning takes WORLD_SIZE away when a run ends
        try:
            pipe.send_bytes(_call(call))
        except BaseException as error:
            pipe.send_bytes(pickle.dumps((type(error).__name__, traceback.format_exc())))
            return


def _call(call):
    function, arguments, options = pickle.loads(call)
    return pickle.dumps(("returned", function(*arguments, **options)))
