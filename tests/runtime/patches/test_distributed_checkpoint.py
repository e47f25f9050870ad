import pytest
import torch
import torch.distributed.checkpoint as dcp

from lit_rlhf.runtime.patches.distributed_checkpoint import read_state_dict


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_weights_are_read_whole_and_nothing_else_is(tmp_path):
    weights = {"policy.model.weight": torch.arange(6.0).view(2, 3), "critic.head.bias": torch.ones(1)}
    dcp.save({"state_dict": weights, "optimizer_0": {"step": torch.ones(1)}}, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(read_state_dict(tmp_path), weights, rtol=0, atol=0)
