"""A server with the `sparse_disk` backend gets only what has changed, and holds the learner's weights bit for bit."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from lit_rlhf import Sampling
from lit_rlhf.generation.vllm import folder
from tests.generation.vllm.common import make_client, on, roll_out
from tests.generation.vllm.stand_in import Refusal
from tests.generation.vllm.test_overlap import HoldsWrites
from tests.generation.vllm.test_runs import settings
from tests.processes.jobs import train
from tests.processes.launch import launch_shared

SPARSE = {"dtype": "bfloat16", "weight_transfer_config": {"backend": "sparse_disk"}}


@pytest.fixture(autouse=True)
def several_files(monkeypatch):
    monkeypatch.setattr(folder, "LEAST_FILE_BYTES", 20_000)


def rounded(module):
    return {name: each.detach().bfloat16() for name, each in module.policy.model.named_parameters()}


def sync_a_small_change(module, *servers):
    """Change about 2% of the weights, and check the servers' afterwards. Return how many have changed in bf16."""
    before = rounded(module)
    with torch.no_grad():
        for each in module.policy.model.parameters():
            each += (torch.rand_like(each) < 0.02) * torch.randn_like(each) / 20
    roll_out(module, group_size=1, sampling=Sampling(max_new_tokens=1))
    after = rounded(module)
    for server in servers:
        torch.testing.assert_close(dict(server.model.named_parameters()), after, rtol=0, atol=0)
    return sum(int((after[name] != before[name]).sum()) for name in after)


def patch_sizes():
    sizes = []
    for file in sorted(Path().glob("vllm-weights-*/patch-*")):
        with safe_open(file, "pt") as patch:
            sizes.append(sum(entry["count"] for entry in json.loads(patch.metadata()["patches"])))
    return sizes


def test_from_the_third_version_on_a_server_reads_only_the_elements_that_have_changed(stand_in):
    server = stand_in(**SPARSE)
    module = make_client(server)
    with closing(module.collector):
        for number in range(4):
            changed = sync_a_small_change(module, server)
            assert number == 0 or patch_sizes() == [0] * number + [changed]
        assert len(server.reloads) == 2 and changed > 0
        (version,) = Path().glob("vllm-weights-*/*/")
        modes = {file.stat().st_mode for file in Path().glob("vllm-weights-*/**/*.safetensors")}
        assert modes == {(version / "config.json").stat().st_mode}  # The server may run as another user.


@pytest.mark.lengthy
@pytest.mark.parametrize("trouble", ["restarts", "misses a version", "/update_weights", "/finish_weight_update"])
def test_after_trouble_a_server_loads_all_weights_once_and_then_takes_patches_again(stand_in, trouble):
    server = stand_in(**SPARSE)
    other = stand_in(dtype="bfloat16")
    module = make_client(server, on(server, other, retries=0))
    refusals = [Refusal(500, "broken")]

    def misbehave(path, body):
        if trouble == "misses a version":
            raise Refusal(503, "busy")
        if path == trouble and refusals:
            raise refusals.pop()

    with closing(module.collector):
        for _ in range(3):
            sync_a_small_change(module, server, other)
        if trouble == "restarts":
            server.stop()
            server.start()
        server.before = misbehave
        sync_a_small_change(module, other)
        server.before = lambda path, body: None
        for _ in range(2):
            sync_a_small_change(module, server, other)
    assert len(server.reloads) == 2 + 1 and len(other.reloads) == 6


@pytest.mark.lengthy
def test_a_server_that_has_taken_an_earlier_runs_patches_gets_whole_weights(stand_in, caplog):
    server = stand_in(**SPARSE)
    for versions, reloads in ((1, 1), (3, 2), (3, 3)):  # A single version, as of `validate`, leaves it free.
        assert "takes no patches" not in caplog.text
        server.asked.clear()
        module = make_client(server)
        with closing(module.collector):
            for _ in range(versions):
                sync_a_small_change(module, server)
        assert len(server.reloads) == reloads
    assert caplog.text.count("takes no patches") == 1


@pytest.mark.slow
def test_the_changes_that_two_ranks_find_are_joined_in_one_patch(stand_in, tmp_path):
    server = stand_in(**SPARSE)
    launch_shared(train, server.name, "fsdp2", callbacks=[HoldsWrites(tmp_path)], **settings(on(server)))
    assert len(server.reloads) == 2
    torch.testing.assert_close(server.loaded[-1], torch.load(tmp_path / "4.pt"), rtol=0, atol=0)
