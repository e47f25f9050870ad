"""An event loop on which a client that was never closed cannot break another client's connection."""

import asyncio
from asyncio.selector_events import _SelectorSocketTransport  # type: ignore[attr-defined]
from typing import Any


class _Transport(_SelectorSocketTransport):
    def __del__(self) -> None:
        """Count as closed once the garbage collector has closed the socket.

        The `openai` client closes its transports in a task that its own finaliser starts. By then a new connection may
        have the socket's number, and asyncio would stop reading from that one.
        """
        self._closing = True
        self._conn_lost = 1
        super().__del__()


class LoopForClients(asyncio.SelectorEventLoop):
    """asyncio's own loop, with transports that do nothing after they have been finalised."""

    def _make_socket_transport(self, *arguments: Any, **keywords: Any) -> asyncio.Transport:
        transport = super()._make_socket_transport(*arguments, **keywords)  # type: ignore[misc]
        transport.__class__ = _Transport
        return transport
