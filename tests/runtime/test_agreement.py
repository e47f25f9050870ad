"""Ranks that see different files stop with a message. They would otherwise train on, or save, a mixture."""

import contextlib
import os

import pytest

from lit_rlhf.core.errors import UsageError
from lit_rlhf.runtime.agreement import _is_on_this_disk
from tests.processes.jobs import train
from tests.processes.launch import shared_ranks
from tests.runs import PROMPTS


def refusal(*arguments, **options):
    with pytest.raises(UsageError) as caught:
        train(*arguments, **options)
    return str(caught.value)


def with_other_prompts_on_rank_1(policy):
    prompts = PROMPTS if os.environ["RANK"] == "0" else PROMPTS[::-1]
    return refusal(policy, "ddp", data={"prompts": prompts})


@pytest.mark.slow
def test_prompts_that_differ_between_ranks_are_refused(base):
    for message in shared_ranks("ddp").run(with_other_prompts_on_rank_1, base):
        assert message.startswith("`prompts` differ between the ranks: rank 0 has 7 with the digest")


def resume_from_each_nodes_own_disk(policy, folder):
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0")
    options = {"devices": 1, "num_nodes": 2, "enable_checkpointing": True, "ckpt_path": "last"}
    options["default_root_dir"] = folder / os.environ["RANK"]
    train(policy, "ddp", max_epochs=1, **options)
    return refusal(policy, "ddp", max_epochs=2, **options)


@pytest.mark.slow
def test_a_resume_is_refused_if_only_the_first_node_finds_the_checkpoint(base, tmp_path):
    for message in shared_ranks("ddp").run(resume_from_each_nodes_own_disk, base, tmp_path):
        assert "rank 0 finds step 2 of run" in message
        assert "rank 1 finds no checkpoint" in message


def save_shards_under_a_relative_path(policy, folder):
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0")
    with contextlib.chdir(folder / os.environ["RANK"]):
        return refusal(policy, "fsdp2", devices=1, num_nodes=2, enable_checkpointing=True, default_root_dir="run")


@pytest.mark.slow
def test_each_node_looks_for_the_shared_folder_under_the_path_that_a_save_uses(base, tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    for message in shared_ranks("fsdp2").run(save_shards_under_a_relative_path, base, tmp_path):
        assert message.startswith("Rank 1 does not see the files that rank 0 writes in run/checkpoints.")


def test_looking_for_the_first_ranks_file_leaves_the_folder_as_it_was(tmp_path):
    probe = tmp_path / "probe"
    assert not _is_on_this_disk(probe)
    assert not probe.exists()
    probe.touch()
    assert _is_on_this_disk(probe)
    assert probe.exists()
