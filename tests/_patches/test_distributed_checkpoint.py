import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lit_rlhf._patches.distributed_checkpoint import read_state_dict, stored_ranges


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_weights_are_read_whole_and_nothing_else_is(tmp_path):
    weights = {"policy.model.weight": torch.arange(6.0).view(2, 3), "critic.head.bias": torch.ones(1)}
    dcp.save({"state_dict": weights, "optimizer_0": {"step": torch.ones(1)}}, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(read_state_dict(tmp_path), weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_stored_range_is_an_archive_of_torchs_and_they_fill_the_shards(tmp_path):
    dcp.save({"a": torch.ones(3), "b": "text"}, checkpoint_id=tmp_path, no_dist=True)
    ranges = stored_ranges(tmp_path)
    pieces = [torch.load(io.BytesIO(file.read_bytes()[start : start + length])) for file, start, length in ranges]
    assert sorted(map(str, pieces)) == ["tensor([1., 1., 1.])", "text"]
    assert sum(length for *_, length in ranges) == sum(file.stat().st_size for file in tmp_path.glob("*.distcp"))
