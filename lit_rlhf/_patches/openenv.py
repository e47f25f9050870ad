"""The private part of OpenEnv's client that we rely on."""

from typing import Any


def connection_of(client: Any) -> object:
    """Return the client's socket, or None. The client replaces a closed one silently, and so gets a new environment."""
    async_client = getattr(client, "async_client", client)
    return getattr(async_client, "_ws", None)
