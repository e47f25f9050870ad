"""While one rank runs users' code, the other's collectives keep completing, so NCCL's timeout never ends the run."""

import asyncio
import os
import signal
import time
from unittest.mock import patch

import pytest
import torch.distributed as dist
from transformers import AutoModelForSequenceClassification

from lit_rlhf import Sampling
from lit_rlhf._patches.torch import collectives_begun
from lit_rlhf.distributed import ranks
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.rewards import RewardModel
from tests.environments.common import turn_count
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import Job, shared_ranks
from tests.rollout.common import Plain
from tests.runs import PROMPTS, never_ties, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer

pytestmark = pytest.mark.slow
DELAYS = []


def delay():
    """On rank 1, and once in a run, return only after three more collectives have been begun.

    A rank begins one only when its last has completed, which releases the other rank too.
    """
    if os.environ.get("RANK") != "1" or DELAYS:
        return
    DELAYS.append("silent")
    wanted = sum(collectives_begun()) + 3
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        if sum(collectives_begun()) >= wanted:
            DELAYS[0] = "answered"
            return
        time.sleep(0.01)


def plain_reward(completion_ids):
    delay()
    return never_ties(completion_ids)


async def async_reward(completion_ids):
    await asyncio.to_thread(delay)
    return never_ties(completion_ids)


def reward_in_validation(prompts, completion_ids):
    if "aaa" in prompts:
        delay()
    return never_ties(completion_ids)


def reward_model():
    config = make_model(vocab_size=16, num_labels=1).config
    model = AutoModelForSequenceClassification.from_config(config)
    for weight in model.parameters():
        weight.data.copy_(weight.new_tensor(range(weight.numel())).sin().view_as(weight))
    model.get_input_embeddings().register_forward_hook(lambda *_: delay())
    return RewardModel(model, tokenizer=make_tokenizer(LETTERS))


def look_up() -> str:
    """Answers slowly on one rank."""
    delay()
    return "Nothing."


class SlowSampler(Plain):
    def sample(self, policy, requests, sampling):
        delay()
        return super().sample(policy, requests, sampling)


# Rank 1 gets a single episode, so it has nothing to sample while its tool runs.
WITH_A_TOOL = {"reward": turn_count, "tools": [look_up], "sampling": Sampling(max_new_tokens=100), "group_size": 1}
CASES = {
    "plain reward": lambda: ({"reward": plain_reward}, {}),
    "async reward": lambda: ({"reward": async_reward}, {}),
    "reward model": lambda: ({"reward": reward_model()}, {}),
    "validation": lambda: ({"reward": reward_in_validation}, {"val_prompts": [PROMPTS[0], "aaa"]}),
    "rounds ahead": lambda: ({"reward": plain_reward}, {"rounds_ahead": 1}),
    "sampler": lambda: ({"sampler": SlowSampler()}, {}),
    "tool": lambda: (WITH_A_TOOL, {}),
    "tool in lockstep": lambda: (WITH_A_TOOL | {"lockstep": True}, {}),
    "plain reward in lockstep": lambda: ({"reward": plain_reward, "lockstep": True}, {}),
}


def with_short_intervals():
    return patch.multiple(ranks, _SECONDS_BETWEEN_SYNCS=0.01, _SECONDS_BETWEEN_KEEP_ALIVES=0.01)


def run(policy, strategy, case):
    DELAYS.clear()
    module, data = CASES[case]()
    with with_short_intervals(), patch("lit_rlhf.core.concurrency._SECONDS_BETWEEN_CHECKS", 0.01):
        module = module | {"optimizer": sgd, "value_init": "orthogonal"}
        found = train(policy, strategy, "ppo", module=module, data=data | {"updates_per_round": 1}, max_epochs=1)
    return found, DELAYS


@pytest.mark.parametrize("case", CASES)
def test_a_rank_answers_during_its_users_code_and_the_run_is_that_of_one_process(request, case):
    policy = request.getfixturevalue("caller" if "tool" in case else "base")
    strategy = "zero3" if "lockstep" in case else "ddp"
    (found, _), (_, delays) = shared_ranks(strategy).run(run, policy, strategy, case)
    assert delays == ["answered"]
    expected, _ = run(policy, "single", case.removesuffix(" in lockstep"))
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5


def stop_beside_a_slow_rank(ending):
    dist.init_process_group("gloo")
    beat = Heartbeat(Ranks(dist.get_rank(), 2))
    with with_short_intervals():
        try:
            with beat.join():
                if dist.get_rank() == 1:
                    with beat.user_code():
                        delay()
                elif ending == "failure":
                    raise ValueError("no more")
                else:
                    beat.signal = signal.SIGTERM.value
        except BaseException as error:
            return beat.ranks.gather((type(error).__name__, DELAYS))


@pytest.mark.parametrize(
    ("ending", "errors"), [("failure", ["ValueError", "OtherRankFailed"]), ("signal", ["Interrupted"] * 2)]
)
def test_a_stop_waits_for_users_code_in_short_collectives_and_leaves_the_ranks_in_step(ending, errors):
    for result in Job(stop_beside_a_slow_rank, 2, ending).results(30):
        assert result == [(errors[0], []), (errors[1], ["answered"])]
