import os
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint

from lit_rlhf import UsageError
from lit_rlhf._patches import pickles


def test_a_library_cannot_ask_for_an_unrestricted_load(tmp_path):
    torch.save(Fraction(1, 3), tmp_path / "shard.pt")
    before = dict(os.environ)
    with pytest.raises(UsageError, match="weights_only=False"), pickles.loading_only_data(tmp_path):
        torch.load(tmp_path / "shard.pt", weights_only=False)
    assert dict(os.environ) == before
    assert torch.load(tmp_path / "shard.pt", weights_only=False) == Fraction(1, 3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_metadata_that_torch_writes_is_plain_and_another_pickle_is_not(tmp_path):
    distributed_checkpoint.save({"weight": torch.ones(2).bfloat16(), "step": 1}, checkpoint_id=tmp_path, no_dist=True)
    pickles.require_plain_metadata(tmp_path)
    (tmp_path / ".metadata").write_bytes(b"cfractions\nFraction\n.")
    with pytest.raises(UsageError, match="names fractions.Fraction"):
        pickles.require_plain_metadata(tmp_path)
