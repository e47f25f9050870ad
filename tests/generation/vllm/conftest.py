import json
import os
import urllib.request

import pytest

from tests.generation.vllm.common import make_client
from tests.generation.vllm.served import save_served
from tests.generation.vllm.stand_in import StandIn

REAL_URL = os.environ.get("LIT_RLHF_TEST_VLLM_URL")


class Real:
    """A `vllm serve` of the folder that `served.py` writes, set back to the weights that it began with."""

    def __init__(self, url):
        self.url = url
        self.name = self.call("/v1/models")["data"][0]["root"]
        self.start()

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)

    def start(self):
        self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self.name}})
        self.call("/reset_prefix_cache?reset_running_requests=true", {})
        self.call("/update_weight_version", {"new_version": "default"})

    def stop(self):
        """`start` alone forgets the weights, as a restart does."""


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    return save_served(tmp_path_factory.mktemp("served"))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_in(served):
    """Starts one, with these flags."""
    started = []

    def start(folder=served, **flags):
        started.append(StandIn(folder, **flags))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def server(stand_in):
    """The real one, if LIT_RLHF_TEST_VLLM_URL gives its address. `server.name` is the folder of its model."""
    return Real(REAL_URL) if REAL_URL else stand_in()


@pytest.fixture
def client(server):
    """Makes modules, and closes them."""
    made = []

    def make(**options):
        while made:
            made.pop().collector.close()
        made.append(make_client(server, **options))
        return made[-1]

    yield make
    for module in made:
        module.collector.close()
