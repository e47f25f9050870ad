"""Our dialogues and TRL's classes: instances, seeds, rewards and environment errors."""

import functools
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch

from lit_rlhf import GRPO, PPO, Environment, Experience, Sampling, Source, Step, UsageError
from tests.environments.common import END, Echo, Player, add, call, make_agent, play, replies, roll_out, says
from tests.runs import fit, make_data, sgd

pytestmark = pytest.mark.filterwarnings("ignore:An episode gets no score")


def test_each_steps_reward_falls_on_the_last_token_of_its_turn():
    module = make_agent(says("a", "<think>hm</think> bb", "cccc"), None, environment_factory=Echo)
    ((sample,),) = roll_out(module)
    assert replies(sample) == ["You said a", "You said bb"] and sample.turns.last_reply == "You said cccc"
    assert (sample.turns.ended, sample.score.total) == ("done", pytest.approx(0.7))
    paid = [(at, reward) for at, reward in enumerate(sample.score.per_token) if reward]
    assert [reward for _, reward in paid] == [0.1, 0.2, 0.4]
    assert all(module.tokenizer.decode(sample.episode.ids[at]) == END and sample.episode.chosen[at] for at, _ in paid)


def test_async_methods_and_tools_beside_a_dialogue():
    class Later(Environment):
        async def reset(self, word):
            return f"Say {word}."

        async def step(self, message):
            return Step("No.", reward=float(message == "2"), done=message == "2")

    row = {"prompt": [{"role": "user", "content": "Listen."}], "word": "two"}
    sample = play(says("1", call("add", a=1), "2"), [row], reward=None, tools=[add], environment_factory=Later)
    assert sample.prompt.content == [{"role": "user", "content": "Listen.\n\nSay two."}]
    assert (replies(sample), sample.score.total) == (["No.", "2"], 1.0)


class Shop:
    """As TRL has them. Its database works only in the thread that opened it."""

    def reset(self, **row):
        self.row, self.db, self.bought = row, sqlite3.connect(":memory:"), []
        return f" Spend {random.randrange(10**9)}."

    def buy(self, item: str) -> str:
        """Buys.

        Args:
            item: What.
        """
        self.bought += self.db.execute("select ?", [item]).fetchone()
        return f"You have {self.bought}."

    async def count(self) -> int:
        """Counts."""
        return len(self.bought)

    def _restock(self): ...

    def get_reward(self):
        return float(len(self.bought))


def test_a_class_written_for_trl_works_unchanged():
    def likes_tea(environments, completions, **_):
        assert [each["role"] for each in completions[0]] == [
            "assistant",
            "tool",
            "tool",
            "assistant",
            "tool",
            "assistant",
        ]
        assert environments[0].row == {"prompt": row["prompt"], "shelf": 3}
        return [10.0 * ("tea" in each.bought) for each in environments]

    row = {"prompt": [{"role": "user", "content": "Shop."}], "shelf": 3}
    player = says(call("buy", item="tea") + call("buy", item="jam"), call("count"), "Done.")
    sample = play(player, [row], reward=likes_tea, environment_factory=Shop)
    assert [tool["function"]["name"] for tool in sample.turns.tools] == ["buy", "count"]
    assert replies(sample) == ["You have ['tea'].", "You have ['tea', 'jam'].", "2"]
    assert sample.prompt.content[0]["content"].startswith("Shop. Spend ") and sample.score.total == 12


class Seeded(Echo):
    def reset(self, seed):
        super().reset()
        return f"Task {seed}."


class SeedsGlobally(Echo):
    def reset(self, seed):
        super().reset()
        random.seed(seed)
        time.sleep(0.01)
        return f"Task {random.random()}."


class IgnoresItsSeed(Echo):
    def reset(self, seed):
        super().reset()
        return f"Task {torch.rand(1).item()}, {np.random.rand()}."


class TakesAll(Seeded):
    def reset(self, **row):
        return super().reset(row["seed"])


def test_resets_that_need_only_their_seed_run_together():
    others = threading.Barrier(3, timeout=20)

    class Slow(Seeded):
        def reset(self, seed, wait):
            if wait:
                others.wait()
            return super().reset(seed)

    groups = roll_out(make_agent(says("a"), environment_factory=Slow), [{"wait": n} for n in range(4)])
    assert [group[0].turns.ended for group in groups] == ["done"] * 4


def test_a_factory_that_shares_its_instance_is_refused():
    shared = Seeded()
    with pytest.raises(UsageError, match="a new instance each time"):
        roll_out(make_agent(says("a"), environment_factory=lambda: shared), [{}], group_size=2)


@pytest.mark.parametrize("opening", [Step("Guess."), {"board": [1, 2]}])
def test_a_reset_that_returns_no_text_is_an_environment_error(opening):
    sample = play(says("a"), environment_factory=type("Odd", (Echo,), {"reset": lambda self: opening}))
    assert "which is no text" in sample.fault


def test_a_task_without_rows_is_named_and_a_blank_row_has_it_played():
    def played(*sources):
        module = make_agent(says("a"), tools={"sums": [add]}, environment_factory={"echo": Seeded})
        metrics = fit(module, make_data(list(sources), prompts_per_round=2)).metrics[0]
        return "train/echo/reward/mean" in metrics

    sums = Source(["Add.", "Sum."], label="sums", weight=1)
    with pytest.warns(UserWarning, match="No row of `prompts` has the task echo"):
        assert not played(sums)
    assert played(sums, Source([{}], label="echo", weight=1))
    with pytest.raises(UsageError, match="give each of the tasks echo, ecko an environment"):
        fit(make_agent(tools={"ecko": [add]}, environment_factory={"echo": Seeded}), make_data(None))


@pytest.mark.parametrize("kind", [Seeded, Shop, SeedsGlobally, IgnoresItsSeed, TakesAll])
def test_an_environment_supplies_tasks_that_a_group_shares_and_the_seed_fixes(kind):
    def tasks(seed):
        instances = []
        reward = lambda environments: instances.extend(environments) or [0.0] * len(environments)  # noqa: E731
        module = make_agent(says("a"), reward, environment_factory=kind, seed=seed)
        groups = roll_out(module, [{}, {}, {}], group_size=2)
        assert len(set(map(id, instances))) == 6
        return [[sample.prompt.text for sample in group] for group in groups]

    state, found = random.getstate(), tasks(0)
    assert all(first == second for first, second in found) and len({first for first, _ in found}) == 3
    assert found == tasks(0) != tasks(1) and random.getstate() == state


def test_episodes_of_a_group_that_open_differently_each_train_in_their_own_context():
    openings = iter(["Task one.", "Task number two."])

    class Varies(Echo):
        def reset(self):
            super().reset()
            return next(openings)

    (group,) = roll_out(make_agent(says("a", "bb"), None, environment_factory=Varies), [{}], group_size=2)
    found = Experience.from_samples([group])
    (shared,) = found.prompts
    assert group[0].prompt.ids != group[1].prompt.ids
    for name, at_prompt, of_episode in (
        ("ids", lambda ids: ids, lambda sample: sample.episode.ids),
        ("mask", lambda ids: [False] * len(ids), lambda sample: sample.episode.chosen),
        ("sampler_logprobs", lambda ids: [0.0] * len(ids), lambda sample: sample.episode.logprobs),
        ("token_rewards", lambda ids: [0.0] * len(ids), lambda sample: sample.score.per_token),
    ):
        for sample, values in zip(group, getattr(found, name).split(found.lengths.tolist()), strict=True):
            expected = at_prompt(sample.prompt.ids) + of_episode(sample)
            assert at_prompt(shared) + values.tolist() == pytest.approx(expected), name


def flaky(behaviours, closed, over):
    """Each instance takes the next behaviour. A number is its reward."""
    behaviours = iter(behaviours)

    class Flaky(Environment):
        def reset(self):  # without a seed, they start in order
            self.behaviour = next(behaviours)
            if self.behaviour == "raises":
                raise OSError("the disk is full")

        def step(self, message):
            if self.behaviour == "hangs":
                over.wait()
            return self.behaviour if self.behaviour == "no step" else Step(reward=self.behaviour, done=True)

        def close(self):
            closed.append(self.behaviour)

    return Flaky


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_failed_episodes_are_counted_and_closed_and_the_others_train_as_if_alone(algorithm, over):
    def run(*behaviours):
        closed, turns = [], iter(["a", *["xyz"] * behaviours.count("hangs"), "bb"])
        options = {"environment_factory": flaky(behaviours, closed, over), "tool_timeout": 0.5, "optimizer": sgd}
        player = Player(lambda text: next(turns))
        module = make_agent(player, None, algorithm=algorithm, group_size=len(behaviours), **options)
        found = fit(module, make_data(["Go."], prompts_per_round=1))
        assert sorted(map(str, closed)) == sorted(map(str, behaviours))
        return found

    four, two = run(-1.0, "raises", "hangs", -3.0), run(-1.0, -3.0)
    assert (four.metrics[0]["ended/fault"], four.metrics[0]["reward/unscored"]) == (0.5, 0.5)
    for name in ("reward/mean", "completion/length"):
        assert four.metrics[0][name] == two.metrics[0][name]
    assert any(gradient.any() for gradient in two.gradients[0].values())
    torch.testing.assert_close(four.gradients[0], two.gradients[0])


def test_no_token_of_an_episode_that_failed_late_counts_as_the_policys(over):
    module = make_agent(says("a"), None, environment_factory=flaky(["no step", 1.0], [], over))
    found = Experience.from_samples(roll_out(module, group_size=2))
    assert [each.tolist() for each in found.chosen.split(found.lengths.tolist())] == [[False] * 2, [True] * 2]


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("raises", "reset: OSError: the disk is full"),
        ("hangs", "step: no answer within 0.2 s"),
        ("no step", "no `Step`"),
        (float("nan"), "no finite number"),
    ],
)
def test_a_round_of_only_environment_errors_stops_the_run_with_the_cause(behaviour, cause, over):
    closed = []
    module = make_agent(says("a"), None, environment_factory=flaky([behaviour] * 6, closed, over), tool_timeout=0.2)
    with pytest.raises(Exception, match=cause):
        fit(module)
    assert len(closed) == 6


def test_environments_are_closed_when_the_sampler_or_a_reward_fails(over):
    for sampler, reward in ((Player(lambda text: 1 / 0), None), (says("a"), lambda completions: 1 / 0)):
        closed = []
        module = make_agent(sampler, reward, environment_factory=flaky([1.0] * 4, closed, over))
        with pytest.raises(Exception, match="division by zero"):
            module.generate(["Go."], best_of=4)
        assert len(closed) == 4


def test_a_turn_that_the_budget_cuts_is_still_judged():
    sample = play(says("abcdef"), reward=None, environment_factory=Echo, sampling=Sampling(max_new_tokens=3))
    assert (sample.turns.ended, sample.score.total) == ("max_tokens", pytest.approx(0.3))


def test_mixed_tasks_get_their_own_tools_and_metrics():
    def sums(completions, environment):
        return [5.0 if task == "sums" else None for task in environment]

    player = Player(lambda text: call("add", a=1) if "<tools>" in text and "<tool_response>" not in text else "ab")
    module = make_agent(player, sums, tools={"sums": [add]}, environment_factory={"echo": Echo})
    rows = [{"prompt": "Add.", "environment": "sums"}, {"prompt": "Talk.", "environment": "echo"}]
    trainer_run = fit(module, make_data(rows, val_prompts=rows, prompts_per_round=2))
    metrics = trainer_run.metrics[0]
    for stage in ("train", "val"):
        found = [
            metrics[f"{stage}/{task}/{name}"]
            for task in ("sums", "echo")
            for name in ("reward/mean", "tools/calls", "episode/turns")
        ]
        assert found == pytest.approx([5, 1, 2, 0.6, 0, 3])
    with pytest.raises(UsageError, match="its task is 'other'. Name one of echo, sums"):
        roll_out(module, [{"prompt": "Go.", "environment": "other"}])


def test_a_system_prompt_opens_a_task_that_the_environment_supplies():
    row = {"prompt": [{"role": "system", "content": "Be brief."}]}
    sample = play(says("a"), [row], environment_factory=functools.partial(Seeded))
    assert [turn["role"] for turn in sample.prompt.content] == ["system", "user"]


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Echo(), "Give the class"),
        (Environment, "needs a method `step"),
        (type("Game", (), {"reset": Echo.reset, "step": Echo.step}), "subclass `Environment`"),
        (dict, "needs a method `reset"),
        (lambda: 1 / 0, "`environment_factory` failed: ZeroDivisionError"),
    ],
)
def test_a_bad_factory_is_refused(factory, message):
    with pytest.raises(UsageError, match=message):
        make_agent(environment_factory=factory)
