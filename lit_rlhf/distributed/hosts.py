"""Ends a run on several hosts soon after one of them is lost. A collective would wait until its timeout of 30 minutes.

Each rank keeps one idle TCP connection to rank 0, with the kernel's keep-alive on both ends. The kernel answers those
probes whatever its process is doing, so a slow reward, load or save never looks like a lost host.
"""

import logging
import os
import secrets
import selectors
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.distributed.ranks import OtherRankFailed, Ranks

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_PROBES = 5
_UNANSWERED_PROBES = 11  # With the interval before the first of them, a host is lost after a minute of silence.
_SECONDS_TO_STOP = 20.0  # This leaves the ranks time to agree on one that saves.
_SECONDS_TO_CONNECT = 20.0
_SECONDS_TO_LEARN_OF_A_LOSS = 1.0
_GOODBYE = b"goodbye"
_exit_lock = threading.Lock()


class _Loss(NamedTuple):
    """A rank that has left the run. Either its host is silent, or its process has closed the connection."""

    rank: int
    is_silent: bool


@contextmanager
def postponing_exit() -> Iterator[None]:
    """Surround a save that needs no other rank, so that it can finish although another rank's process has ended."""
    with _exit_lock:
        yield


class HostWatch:
    """Watches the other ranks from a thread, for the length of a run.

    A collective cannot be interrupted safely. So if the run does not end by itself, that thread ends the process.
    """

    def __init__(self, ranks: Ranks, first_host: str) -> None:
        """Connect to rank 0, which runs at the address `first_host`. This is a collective."""
        self._ranks = ranks
        self._host_names = ranks.gather(socket.gethostname())
        self._connections = _connect_all(ranks, first_host)
        self._loss: _Loss | None = None
        self._has_seen_loss = threading.Event()
        self._has_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lit_rlhf hosts", daemon=True)
        self._thread.start()

    def stop(self, error: BaseException | None = None) -> None:
        """Stop watching. After an `error` the other ranks stop too, and otherwise they are left to finish."""
        if error is None:
            self._send(_GOODBYE)
        elif _is_from_a_collective(error) and self._has_seen_loss.wait(_SECONDS_TO_LEARN_OF_A_LOSS):
            error.__cause__ = OtherRankFailed(self._describe_loss())
        self._has_stopped.set()
        for connection in self._connections.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # This wakes the thread, and holds for the copies in forks too.
        self._thread.join()
        for connection in self._connections.values():
            connection.close()

    def _watch(self) -> None:
        loss = self._wait_for_loss()
        if loss is None or self._has_stopped.is_set():
            return
        self._loss = loss
        if self._ranks.rank == 0:
            self._send(b"%d %d" % loss)
        self._has_seen_loss.set()
        if loss.is_silent:  # Nothing is saved, because the hosts on both sides of a cut would write the same file.
            self._exit()
        if self._has_stopped.wait(_SECONDS_TO_STOP):
            return
        with _exit_lock:
            self._exit()

    def _wait_for_loss(self) -> _Loss | None:
        """Return the first rank that is lost, or None once all have said goodbye."""
        with selectors.DefaultSelector() as selector:
            for rank, connection in self._connections.items():
                selector.register(connection, selectors.EVENT_READ, rank)
            while selector.get_map():
                for key, _ in selector.select():
                    loss = _receive(self._connections[key.data], key.data)
                    if loss:
                        return loss
                    selector.unregister(key.fileobj)
        return None

    def _send(self, message: bytes) -> None:
        for connection in self._connections.values():
            with suppress(OSError):  # That rank has left already.
                connection.sendall(message + b"\n")

    def _describe_loss(self) -> str:
        assert self._loss is not None
        event = "has failed or was killed, and its own log may say why"
        if self._loss.is_silent:
            seconds = _SECONDS_BETWEEN_PROBES * (1 + _UNANSWERED_PROBES)
            event = f"has not answered for {seconds} seconds, so that host or the network is down"
        return (
            f"Rank {self._loss.rank} on {self._host_names[self._loss.rank]} {event}. To go on from the last "
            "checkpoint, start the run again on all hosts with ckpt_path=last."
        )

    def _exit(self) -> None:
        try:
            log.error("\nlit-rlhf: error: %s", self._describe_loss())
        finally:
            os._exit(1)


def _receive(connection: socket.socket, rank: int) -> _Loss | None:
    """Read a rank's only message. That is a goodbye, which gives None, or rank 0's report of a loss."""
    try:
        message = _read_line(connection)
    except ConnectionError:
        return _Loss(rank, is_silent=False)
    except OSError:  # The keep-alive has run out.
        return _Loss(rank, is_silent=True)
    if message == _GOODBYE:
        return None
    if not message:
        return _Loss(rank, is_silent=False)
    lost_rank, is_silent = map(int, message.split())
    return _Loss(lost_rank, bool(is_silent))


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb", buffering=0) as stream:
        return stream.readline(100).strip()


def _is_from_a_collective(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()  # gloo raises a plain `RuntimeError`.


# Connecting


def _connect_all(ranks: Ranks, first_host: str) -> dict[int, socket.socket]:
    """Return this rank's connections, by the rank at their other end. There are none if any rank cannot connect."""
    if sys.platform != "linux":  # Other systems name the options of the keep-alive differently.
        return {}
    if ranks.rank == 0:
        return _accept_others(ranks)
    port, token = ranks.gather((0, b""))[0]
    connections = {}
    failure = ""
    try:
        connections[0] = socket.create_connection((first_host, port), _SECONDS_TO_CONNECT)
        connections[0].sendall(b"%s %d\n" % (token, ranks.rank))
        _keep_alive(connections[0])
    except OSError as error:
        failure = f"Rank {ranks.rank} cannot connect to port {port} of {first_host} ({error})"
    if any(ranks.gather(failure)):
        for connection in connections.values():
            connection.close()
        return {}
    return connections


def _accept_others(ranks: Ranks) -> dict[int, socket.socket]:
    """Listen on a free port, as gloo and NCCL do, until every other rank has connected."""
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    token = secrets.token_hex(16).encode()
    connections: dict[int, socket.socket] = {}
    with socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6) as server:
        ranks.gather((server.getsockname()[1], token))
        failures = [failure for failure in ranks.gather("") if failure]
        if failures:
            rank_zero_warn(f"{failures[0]}. If a host is lost, the others will wait for the strategy's `timeout`.")
            return {}
        server.settimeout(_SECONDS_TO_CONNECT)
        while len(connections) < ranks.size - 1:
            connection, _ = server.accept()
            rank = _rank_of(connection, token)
            if rank is None:
                connection.close()
            else:
                _keep_alive(connection)
                connections[rank] = connection
    return connections


def _rank_of(connection: socket.socket, token: bytes) -> int | None:
    """Return the rank that has connected, or None for any other program."""
    connection.settimeout(_SECONDS_TO_CONNECT)
    with suppress(OSError):
        given_token, _, rank = _read_line(connection).partition(b" ")
        if secrets.compare_digest(given_token, token):
            return int(rank)
    return None


def _keep_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SECONDS_BETWEEN_PROBES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SECONDS_BETWEEN_PROBES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _UNANSWERED_PROBES)
