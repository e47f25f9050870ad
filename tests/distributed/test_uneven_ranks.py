"""Ranks whose work differs, or fails, neither hang nor drift apart."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

from lit_rlhf import GRPO, Sampling
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import Job, launch_shared, shared_ranks
from tests.runs import never_ties, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Return a model that stops at once after the prompt `a`, and never after any other."""
    model = make_model(vocab_size=16, num_hidden_layers=1)
    tokenizer = make_tokenizer(LETTERS)
    with torch.no_grad():
        embeddings = model.get_input_embeddings().weight
        head = model.get_output_embeddings().weight
        embeddings[:, 0] = -3.0
        embeddings[tokenizer.encode("a")[0], 0] = 3.0
        head[:, 0] = 0.0
        head[tokenizer.eos_token_id, 0] = 6.0
        head[tokenizer.encode("a")[0]] = head[tokenizer.eos_token_id] * 0.8
    folder = tmp_path_factory.mktemp("lopsided")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def counting_collectives(*arguments, **options):
    def count():
        if not dist.is_initialized():
            return 0
        return dist.group.WORLD._get_sequence_number_for_group()

    before = count()
    return train(*arguments, **options), count() - before


@pytest.mark.parametrize(
    ("strategy", "lockstep"), [("ddp", False), ("zero3", False), ("zero3", True), ("fsdp2", False)]
)
def test_one_rank_stops_after_one_token_and_the_other_after_twenty(lopsided, strategy, lockstep):
    # Rank 0 samples `a`, whose groups have zero variance and are dropped, and rank 1 keeps its own.
    module = {"sampling": Sampling(max_new_tokens=20), "optimizer": sgd, "refill_tries": 1}
    data = {"prompts": ["a", "b"], "shuffle": False, "prompts_per_round": 4}
    (found, collectives), (_, others) = shared_ranks(strategy).run(
        counting_collectives, lopsided, strategy, module={**module, "lockstep": lockstep}, data=data
    )
    expected = train(lopsided, module=module, data=data)
    assert set(found["rounds"][0][2]) == {1, 20}
    assert collectives == others > 0
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("strategy", "lockstep"), [("ddp", False), ("zero2", False), ("zero3", True), ("fsdp2", False)]
)
def test_a_rank_without_rows_takes_fillers(base, strategy, lockstep):
    module = {"group_size": 1, "optimizer": sgd, "value_init": "orthogonal"}
    data = {"prompts_per_round": 1, "updates_per_round": 1}
    found = launch_shared(train, base, strategy, "ppo", module={**module, "lockstep": lockstep}, data=data)
    expected = train(base, "single", "ppo", module=module, data=data)
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5


def fails_on_rank_one(completion_ids):
    if os.environ["RANK"] == "1":
        raise KeyError("no such answer")
    return never_ties(completion_ids)


class FailsInStep(GRPO):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and self.global_step == 1:
            raise KeyError("no such answer")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_a_reward_that_fails_on_one_rank_ends_both(base, strategy):
    first, second = Job(train, 2, base, strategy, module={"reward": fails_on_rank_one}).outcomes(deadline=120)
    assert first[0] == "OtherRankFailed"
    assert "Rank 1 failed" in first[1]
    assert "no such answer" in first[1]
    assert "fails_on_rank_one" in second[1]
    assert "no such answer" in second[1]


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_a_step_that_fails_on_one_rank_ends_both(base, strategy):
    first, second = Job(train, 2, base, strategy, FailsInStep).outcomes(deadline=120)
    assert first[0] != "returned"
    assert second[0] == "KeyError"


class Poisoned(GRPO):
    """Its second optimizer step has a finite loss, but on one rank a gradient of NaN."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.global_step == 1 and batch_idx % 2 == 0 and self.global_rank == self.trainer.world_size - 1:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss


class Vetoing(GRPO):
    def vetoes_step(self):
        return super().vetoes_step() or self.global_step == 1


@functools.cache
def on_one_process(base, algorithm):
    return train(base, "single", algorithm, module={"optimizer": sgd})


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero2+offload", "zero3", "zero3+offload", "fsdp2"])
@pytest.mark.parametrize("algorithm", [Poisoned, Vetoing])
def test_a_skipped_step_leaves_no_trace_in_the_weights_or_the_next_gradient(base, strategy, algorithm):
    found = launch_shared(train, base, strategy, algorithm, module={"optimizer": sgd})
    expected = on_one_process(base, Vetoing)
    unskipped = on_one_process(base, GRPO)
    assert [metrics["optimizer/skipped"] for metrics in found["metrics"]] == [0.5, 0]
    assert largest_difference(found, expected) < 1e-5
    assert largest_difference(found, unskipped) > 1e-3


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_in_bf16_zero_skips_a_gradient_of_nan(base, strategy):
    found = launch_shared(train, base, strategy, Poisoned, precision="bf16-mixed")
    assert found["metrics"][0]["optimizer/skipped"] == 0.5
    assert all(weight.isfinite().all() for weight in found["weights"].values())


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_ranks_agree_on_an_early_stop(base, strategy):
    settings = {"module": {"optimizer": sgd, "early_stop_kl": 1e-5}, "data": {"epochs_per_round": 2}}
    found = launch_shared(train, base, strategy, **settings)
    expected = train(base, **settings)
    assert found["metrics"][0]["optimizer/skipped"] == 0.75
    assert largest_difference(found, expected) < 1e-5


def test_clipping_the_critic_apart_is_refused_under_deepspeed(base):
    kind, text = Job(train, 1, base, "zero2", "ppo", module={"critic_grad_clip": 1.0}).outcomes()[0]
    assert kind == "UsageError"
    assert "`critic_grad_clip` cannot work under DeepSpeed" in text
