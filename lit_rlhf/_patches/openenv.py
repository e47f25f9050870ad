"""What OpenEnv's client keeps to itself."""

from typing import Any


def connection_of(client: Any) -> object:
    """Return the client's socket, or None. The client replaces a closed one silently, and so gets a new environment."""
    return getattr(getattr(client, "async_client", client), "_ws", None)
