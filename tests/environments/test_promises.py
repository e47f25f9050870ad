"""With turns, the gradient is the plain one, and a seed gives one run: on any ranks, in any order, and resumed."""

import random
import threading
import time
from unittest.mock import patch

import pytest
import transformers

from lit_rlhf import GRPO, PPO, Environment, Sampling, Step
from lit_rlhf.generation import engine
from tests.algorithms.common import check_against_plain
from tests.environments.common import END, Dice, Echo, Player, look_up, make_agent, roll_out, save_caller, says
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import launch_shared
from tests.runs import make_module, sgd

CALLING = {"tools": [look_up], "max_turns": 4, "sampling": Sampling(max_new_tokens=200), "optimizer": sgd}


def assert_three_turns_were_trained(run):
    assert all(metrics["episode/turns"] > 1.5 for metrics in run.metrics)
    assert any(float(metrics["ended/done"] + metrics["ended/max_turns"]) > 0 for metrics in run.metrics)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (GRPO, {"entropy_coef": 0.1}),
        (GRPO, {"objective": "gspo", "aggregation": "sequence", "kl_in": "reward"}),
        (PPO, {"gamma": 0.9, "gae_lambda": 0.8}),
    ],
)
@pytest.mark.parametrize("kind", ["tools", "steps"])
@pytest.mark.lengthy
def test_three_turns_give_the_plain_gradient(tmp_path, algorithm, settings, kind):
    folder = save_caller(tmp_path)
    extra = {"tools": [look_up], "max_turns": 3} if kind == "tools" else {"environment_factory": Echo}
    extra |= {"sampling": Sampling(max_new_tokens=200, temperature=0.8)}
    extra |= {"tokenizer": transformers.AutoTokenizer.from_pretrained(folder)}
    policy = transformers.AutoModelForCausalLM.from_pretrained(folder)
    _, run, plain = check_against_plain(algorithm, policy, rounds=2, lr=0.01, extra=extra, **settings)
    assert [metrics["kl/reference"] for metrics in run.metrics] == pytest.approx(plain.nats, abs=1e-4)
    assert_three_turns_were_trained(run)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_order_in_which_tools_answer_changes_nothing(caller, algorithm):
    first, second = (train(caller, "single", algorithm, module=CALLING) for _ in range(2))
    assert first["fast"] == (True, True) and first["metrics"][0]["tools/calls"] > 1
    assert first["rounds"] == second["rounds"] and largest_difference(first, second) == 0


def test_the_fallback_samples_the_engines_episodes(caller):
    fast, fallback = (train(caller, module=CALLING | {"fast_path": fast}, max_epochs=1) for fast in (True, False))
    assert fast["rounds"] == fallback["rounds"] and largest_difference(fast, fallback) < 1e-5


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.lengthy
def test_a_run_resumes_exactly_from_every_step(caller, tmp_path, algorithm):
    module = {**CALLING, "environment_factory": Dice, "optimizer": None}
    settings = {"module": module, "data": {"prompts": None, "prompts_per_round": 2}}
    whole = train(caller, "single", algorithm, callbacks=[SaveEachStep(tmp_path)], **settings)
    for name in ("step-1", "end-2", "step-3"):
        resumed = train(caller, "single", algorithm, ckpt_path=tmp_path / f"{name}.ckpt", **settings)
        assert largest_difference(whole, resumed) == 0 and resumed["progress"] == whole["progress"]


# Rank 1 gets the second row, whose task has no tool.
ROWS = [{"prompt": "Look.", "environment": "calls"}, {"prompt": "Talk.", "environment": "talks"}]
ONE_CALLER = {"data": {"prompts": ROWS, "shuffle": False, "prompts_per_round": 2}, "max_epochs": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "lockstep", "algorithm"),
    [("ddp", False, "grpo"), ("zero3", False, "ppo"), ("zero3", True, "grpo"), ("fsdp2", False, "grpo")],
)
def test_two_ranks_of_which_one_makes_no_calls_give_the_run_of_one(caller, strategy, lockstep, algorithm):
    module = CALLING | {"tools": {"calls": [look_up], "talks": []}}
    found = launch_shared(train, caller, strategy, algorithm, module=module | {"lockstep": lockstep}, **ONE_CALLER)
    expected = train(caller, "single", algorithm, module=module, **ONE_CALLER)
    metrics = found["metrics"][0]
    assert metrics["train/calls/tools/calls"] > 0 == metrics["train/talks/tools/calls"]
    assert found["rounds"] == expected["rounds"] and largest_difference(found, expected) < 1e-5


class Relay(Environment):
    """Has its own word and number of turns, and pays only for hearing its own last word."""

    def reset(self, word, turns):
        self.word, self.left = word, turns
        return word

    def step(self, message):
        heard, self.word, self.left = message == self.word, self.word + "x", self.left - 1
        time.sleep(len(self.word) % 3 / 100)
        return Step(self.word, reward=float(heard), done=not self.left)


def last_word(text):
    return text.rpartition("<|im_start|>user\n")[2].partition(END)[0]


@pytest.mark.slow
def test_later_turns_of_an_outside_sampler_reach_their_own_episode_on_two_ranks(caller):
    rows = [{"word": word, "turns": turns} for word, turns in zip("abcd", (4, 1, 3, 1), strict=True)]
    module = {
        "environment_factory": Relay,
        "sampler": Player(last_word),
        "reward": None,
        "sampling": CALLING["sampling"],
    }
    settings = {"module": module, "data": {"prompts": rows, "shuffle": False, "prompts_per_round": 4}, "max_epochs": 1}
    found, expected = launch_shared(train, caller, "ddp", **settings), train(caller, **settings)
    assert found["metrics"][0]["reward/mean"] == 9 / 4 and found["rounds"] == expected["rounds"]


def test_no_token_is_read_twice(caller):
    module, read, run_trunk = make_module(GRPO, caller, **CALLING), [], engine.run_trunk
    module.verify_fast_paths()

    def counting(model, ids, *rest):
        read.append(ids.numel())
        return run_trunk(model, ids, *rest)

    with patch.object(engine, "run_trunk", counting), patch.object(engine.GraphedStep, "padded", lambda *_: 0):
        (group,) = roll_out(module, group_size=8)
    assert max(sample.turns.calls for sample in group) > 1
    assert sum(read) == len(group[0].prompt.ids) + sum(len(sample.episode.ids) - 1 for sample in group)


def test_an_episode_goes_on_while_another_waits(caller):
    finished, waited = threading.Event(), []

    class Race(Echo):
        def reset(self, slow):
            self.steps, self.slow = 0, slow

        def step(self, message):
            if self.slow:
                waited.append(finished.wait(20))
            elif self.steps == 2:
                finished.set()
            return super().step("")

    module = make_module(GRPO, caller, environment_factory=Race, sampling=CALLING["sampling"])
    roll_out(module, [{"prompt": "Go.", "slow": slow} for slow in (True, False)])
    assert waited == [True] * 3


def test_a_group_shares_its_task_though_only_later_resets_use_a_global_generator():
    class Sometimes(Environment):
        def reset(self, seed, draws):
            return str(random.random() if draws else seed)

        def step(self, message):
            return Step(done=True)

    def prompts():
        module = make_agent(says("a"), environment_factory=Sometimes)
        rollout = roll_out(module, [{"draws": False}, {"draws": True}, {"draws": True}], group_size=3)
        return [{sample.prompt.text for sample in group} for group in rollout]

    first = prompts()
    assert [len(group) for group in first] == [1, 1, 1] and first[1] != first[2] and first == prompts()
