import pytest
import torch

from lit_rlhf._patches.lazy_weights import fsdp_readers, zero_readers
from tests.processes.jobs import SaveEachStep, train
from tests.processes.launch import launch_shared


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp2"])
def test_each_reader_returns_a_whole_weight_from_the_files_of_two_ranks(base, tmp_path, strategy):
    run = launch_shared(train, base, strategy, max_steps=1, callbacks=[SaveEachStep(tmp_path)])
    readers = (fsdp_readers if strategy == "fsdp2" else zero_readers)(tmp_path / "step-1.ckpt")
    for name in run["trained"]:
        assert torch.equal(readers[name](), run["weights"][name]), name
