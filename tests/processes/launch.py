"""Runs a function in fresh processes, one a rank, under a deadline."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

DEADLINE = 120  # seconds

# Each process is forked from one that has imported the libraries and run nothing, which saves ten seconds a rank.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.processes.preload"])


class Job:
    def __init__(self, function, ranks, *arguments, **options):
        self._folder = tempfile.TemporaryDirectory()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.processes = [
            _CONTEXT.Process(target=_run, args=(self._folder.name, rank, ranks, port, function, arguments, options))
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def outcomes(self, deadline=DEADLINE):
        """Each rank's ("returned", value), or the name and text of what it raised."""
        end = time.monotonic() + deadline
        for process in self.processes:
            process.join(max(0, end - time.monotonic()))
        hung = [rank for rank, process in enumerate(self.processes) if process.is_alive()]
        self.kill()
        files = [Path(self._folder.name, str(rank)) for rank in range(len(self.processes))]
        found = [torch.load(file, weights_only=False) if file.exists() else ("died", "") for file in files]
        assert not hung, f"ranks {hung} were still running after {deadline} s; the others: {found}"
        return found

    def results(self, deadline=DEADLINE):
        outcomes = self.outcomes(deadline)
        assert all(kind == "returned" for kind, _ in outcomes), "\n".join(str(text) for _, text in outcomes)
        return [value for _, value in outcomes]


def launch(function, ranks, *arguments, **options):
    """Rank 0's result."""
    return Job(function, ranks, *arguments, **options).results()[0]


def _run(folder, rank, ranks, port, function, arguments, options):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), NODE_RANK="0")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    try:
        outcome = ("returned", function(*arguments, **options))
    except BaseException as error:
        outcome = (type(error).__name__, traceback.format_exc())
    torch.save(outcome, Path(folder, str(rank)))
