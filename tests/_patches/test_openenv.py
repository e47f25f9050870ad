import pytest

from lit_rlhf._patches.openenv import connection_of


@pytest.mark.lengthy
def test_the_socket_of_an_async_client_and_of_its_sync_wrapper():
    from openenv.core import GenericEnvClient

    client = GenericEnvClient(base_url="http://127.0.0.1:9")  # it connects on first use
    assert client._ws is None
    assert connection_of(client) is None
    client._ws = socket = object()
    assert connection_of(client) is socket
    assert connection_of(client.sync()) is socket
    client._ws = None
