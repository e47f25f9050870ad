"""The figures of a run say what they seem to say."""

import time

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import Sampling, Source, UsageError
from lit_rlhf.callbacks import HealthCheck
from lit_rlhf.rewards import LengthReward, Reward
from tests.runs import fit, make_data, make_module, make_trainer, never_ties


def constant(value, name, weight=1.0):
    return Reward(lambda completions: [value] * len(completions), name, weight)


def validated(module, val_prompts=("ab",), **data):
    return make_trainer().validate(module, datamodule=make_data(val_prompts=list(val_prompts), **data), verbose=False)[
        0
    ]


@pytest.mark.parametrize(
    ("rewards", "options", "passes"),
    [
        ([constant(0, "correct"), constant(1, "format")], {}, 0),
        ([constant(1, "format"), constant(0.3, "correct")], {}, 0),
        ([constant(1, "correct", 0.8), constant(0, "format", 0.2)], {}, 1),
        ([constant(1, "correct"), LengthReward(1)], {}, 1),
        ([constant(0, "correct"), constant(1, "format")], {"pass_reward": "format"}, 1),
        ([constant(0, "logged", 0), constant(1, "a"), constant(0, "b")], {"pass_reward": 0}, 1),
        ([constant(1, "correct"), constant(1, "format")], {"pass_score": 2}, 1),
        ([constant(0, "correct"), constant(1, "format", 2)], {"pass_score": 2}, 0),
        ([constant(0, "correct", 0), constant(1, "format")], {}, 0),
        ([constant(1, "correct"), constant(-0.1, "brevity")], {}, 1),
        ([constant(0.5, "only", 2), constant(0, "logged", 0)], {}, 1),
        ([lambda completions, ground_truth: [0] * len(completions), constant(1, "tags")], {}, 0),
    ],
)
def test_what_counts_as_a_pass(rewards, options, passes):
    metrics = validated(make_module(reward=rewards, **options), [{"prompt": "ab", "answer": "1"}])
    assert metrics["val/pass@1"] == passes


def test_rewards_that_cannot_be_told_apart_each_get_a_pass_rate():
    with pytest.warns(UserWarning, match="Set `pass_reward` to the one of a, b that decides"):
        metrics = validated(make_module(reward=[constant(0, "a"), constant(1, "b")]))
    assert [metrics[f"val/pass@1{end}"] for end in ("", "/a", "/b")] == [0, 0, 1]


@pytest.mark.parametrize("setting", ["pass_reward", "tie_reward"])
@pytest.mark.parametrize("value", ["c", 2, -1])
def test_an_unknown_reward_is_refused_with_the_known_ones(setting, value):
    with pytest.raises(UsageError, match=f"`{setting}` is {value!r}; choose one of a, b"):
        make_module(reward=[constant(0, "a"), constant(1, "b")], **{setting: value})


def test_what_val_sampling_leaves_out_follows_sampling():
    sampling = Sampling(max_new_tokens=9, stop=["}"], top_k=5)
    module = make_module(sampling=sampling, val_sampling={"temperature": 0, "top_k": None})
    assert module.val_sampling == Sampling(max_new_tokens=9, stop=["}"], temperature=0)
    whole = make_module(sampling=sampling, val_sampling=Sampling(temperature=0))
    assert whole.val_sampling == Sampling(max_new_tokens=9, temperature=0)
    with pytest.raises(UsageError, match="`val_sampling`.*temprature"):
        make_module(val_sampling={"temprature": 0})


def test_each_validation_source_gets_its_own_figures(tmp_path):
    (tmp_path / "easy.txt").write_text("a\nab\nac\n")
    sources = [Source(tmp_path / "easy.txt"), Source(["b"], label="hard")]
    metrics = validated(make_module(reward=lambda prompts: [p[0] == "a" for p in prompts]), sources)
    for name in ("reward/mean", "pass@1"):
        assert [metrics[f"val/{source}{name}"] for source in ("", "easy/", "hard/")] == [0.75, 1, 0]
    assert not any("easy" in name for name in validated(make_module(), sources[:1]))


def test_ties_can_be_judged_on_one_reward():
    def right(prompts):
        return [float(prompt != "ab" and at % 4 == 0) for at, prompt in enumerate(prompts)]

    def first_round(**options):
        data = make_data(["ab", "cd", "ef"], prompts_per_round=2, shuffle=False)
        run = fit(make_module(reward=[right, never_ties], refill_tries=1, **options), data)
        return run.rounds[0].prompts, run.metrics[0]["completion/tied"]

    assert first_round() == ([[3, 4], [5, 6]], 0)
    assert first_round(tie_reward="right") == ([[5, 6], [7, 8]], pytest.approx(1 / 3))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_that_changes_its_columns_changes_nobody_elses(workers):
    def greedy(tests, nested, array):
        sizes = [len(t) + len(n["a"][0]) + a.sum() for t, n, a in zip(tests, nested, array, strict=True)]
        for index in range(len(tests)):
            tests[index].pop(), nested[index]["a"][0].clear(), array[index].fill(0)
        return sizes

    rows = [{"prompt": "ab", "tests": [1, 2, 3], "nested": {"a": [{4, 5}]}, "array": np.ones(2)}]
    run = fit(make_module(reward=[Reward(greedy, workers=workers), greedy]), make_data(rows), max_epochs=2)
    assert {score for each in run.rounds for score in each.scores.tolist()} == {14} and rows[0]["tests"] == [1, 2, 3]


class Judge:
    def __init__(self, down):
        self.down = down

    def __call__(self, completions, trainer_state):
        if trainer_state.global_step in self.down:
            raise ConnectionError("the judge is down")
        return [1.0] * len(completions)


def test_a_reward_that_stays_down_stops_the_run_at_a_checkpoint(tmp_path):
    def judged(down, *callbacks, **options):
        module = make_module(reward=[never_ties, Reward(Judge(down), on_error="skip")])
        return fit(module, max_epochs=7, callbacks=callbacks, **options)

    rarely = ModelCheckpoint(tmp_path, save_last=True, every_n_epochs=100)
    with pytest.raises(
        UsageError, match="`Judge` failed on every completion of 3 .* ConnectionError: the judge is down"
    ):
        judged(range(1, 8), rarely, enable_checkpointing=True)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 3
    assert len(judged([0, 1, 3, 4]).rounds) == len(judged(range(8), HealthCheck(ignore=["reward_down"])).rounds) == 7


@pytest.mark.parametrize("act", [fit, validated])
def test_a_reward_that_always_times_out_is_named(act):
    slow = Reward(lambda completions: time.sleep(60), "slow", timeout=0.02, workers=2)
    with pytest.raises(UsageError, match="`slow` failed on every completion.*its `timeout` of 0.02 s"):
        act(make_module(reward=slow))


def test_a_reward_that_scores_nothing_is_not_taken_for_a_tie():
    with pytest.warns(UserWarning, match="100% of the completions got no score"):
        fit(make_module(reward=constant(None, "silent")), max_epochs=5)
