import pytest

from tests.agents.apis.scripted import running_server


@pytest.fixture(scope="module")
def server():
    with running_server(model="tiny", context_length=512) as server:
        yield server
