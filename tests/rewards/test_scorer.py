import asyncio
import functools
import logging
import math

import numpy as np
import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.rewards import Reward, VerlReward
from lit_rlhf.rewards.reward import RewardError
from lit_rlhf.rewards.scorer import Scorer
from tests.rewards.samples import sample, score, totals
from tests.tiny import make_model

HERE_AND_IN_WORKERS = pytest.mark.parametrize("workers", [0, 2])


def length(completions):
    return [len(text) for text in completions]


def number(completions):
    return [None if text == "none" else float(text) for text in completions]


def test_a_function_with_kwargs_gets_every_keyword_and_the_columns_unchanged():
    seen, tests, state = {}, object(), object()
    chat = [{"role": "user", "content": "Hi"}]
    samples = [sample("a", chat, prefill="<think>", tests=tests), sample("bc", truncated=True, ground_truth="7")]
    score(lambda **keywords: seen.update(keywords) or [0, 0], samples, trainer_state=state)
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": [chat, "Q:"],
        "completions": [[{"role": "assistant", "content": "<think>a"}], "bc"],
        "completion_texts": ["<think>a", "bc"],
        "completion_ids": [each.episode.ids for each in samples],
        "truncated": [False, True],
        "tests": [tests, None],
        "ground_truth": [None, "7"],
        "trainer_state": state,
    }


def test_a_keyword_that_is_not_available_is_refused_with_those_that_are():
    with pytest.raises(UsageError, match="`lambda` needs `solution`.*answer"):
        totals(lambda solution: [1], [sample(answer="1")])


def test_a_reward_that_edits_its_arguments_harms_neither_the_samples_nor_the_next_reward():
    def careless(prompts, completions, completion_ids):
        prompts[0] += completions[0]
        completion_ids[0].clear()
        return [0]

    one = sample("ab", [{"role": "user", "content": "Hi"}])
    assert totals([careless, lambda prompts: [len(prompts[0])]], [one]) == [1]
    assert (len(one.prompt.content), len(one.episode.ids)) == (1, 3)


def test_terms_are_weighted_in_the_total_and_kept_unweighted_by_name():
    (result,), _ = score([Reward(length, weight=-0.5), Reward(number, "value", 3)], ["10"])
    assert (result.total, result.terms, result.per_token) == (29, {"length": 2, "value": 10}, None)


def test_names_are_unique_and_leave_the_mean_of_the_total_alone():
    names = Scorer([length, functools.partial(length), Reward(length, "mean"), lambda completions: []]).names
    assert names == ["length", "length_2", "mean_2", "lambda"]


def test_none_and_nan_are_no_score_and_are_counted():
    scores, metrics = score(number, ["1", "none", "nan", "3"])
    assert [each.total for each in scores] == [1, None, None, 3]
    assert metrics == {"reward/number/unscored": [0, 1, 1, 0]}
    assert totals(number, ["none", "none"]) == [None, None]


def test_one_none_leaves_out_only_its_term():
    assert totals([number, length], ["none", "1"]) == [4, 2]


def test_a_reward_of_weight_zero_does_not_make_a_completion_scored():
    (result,), _ = score([number, Reward(length, weight=0)], ["none"])
    assert (result.total, result.terms) == (None, {"number": None, "length": 4})


@HERE_AND_IN_WORKERS
def test_no_samples_make_no_call(workers):
    assert totals(Reward(lambda missing: 1 / 0, workers=workers), []) == []


@pytest.mark.parametrize("make", [torch.tensor, np.array, tuple, lambda values: [torch.tensor(v) for v in values]])
def test_tensors_and_arrays_are_accepted(make):
    assert totals(lambda completions: make([1.5, math.nan]), ["a", "b"]) == [1.5, None]


def test_a_module_is_called_with_the_keywords_of_its_forward():
    class Half(torch.nn.Module):
        def forward(self, completions):
            return torch.tensor(length(completions)) / 2

    assert totals(Half(), ["abc"]) == [1.5]


def test_per_token_rewards_are_weighted_and_summed_into_the_total():
    def rising(completion_ids):
        return [range_ if len(range_ := list(range(len(ids)))) > 1 else [math.nan] for ids in completion_ids]

    (long, empty), _ = score([Reward(rising, weight=2), rising, length], ["ab", ""])
    assert (long.per_token, long.total, long.terms["rising"]) == ([0, 3, 6], 11, 3)
    assert (empty.per_token, empty.total) == (None, 0)


@HERE_AND_IN_WORKERS
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda n: [1] * (n + 1), "returned . values for . completions"),
        (lambda n: 1.0, "returned 1.0 for"),
        (lambda n: [[1.0]] * n, "returned 1 floats for a completion of 3 tokens"),
    ],
)
def test_a_list_of_the_wrong_length_is_refused_by_name(workers, on_error, result, message):
    reward = Reward(lambda completions: result(len(completions)), "mine", workers=workers, on_error=on_error)
    with pytest.raises(UsageError, match=f"`mine` {message}"):
        totals(reward, ["ab", "cd"])


@HERE_AND_IN_WORKERS
@pytest.mark.parametrize(("text", "reason"), [("oops", "could not convert"), ("inf", "inf"), ("-1e39", "finite")])
def test_an_exception_or_infinity_stops_the_run_naming_function_and_sample(workers, text, reason):
    with pytest.raises(RewardError, match=f"(?s)`number` failed on sample 1 .*'Q:'.*'{text}'.*{reason}"):
        totals(Reward(number, workers=workers), ["1", text, "3"])


@HERE_AND_IN_WORKERS
def test_a_usage_error_in_a_reward_stays_one_and_names_the_sample(workers):
    def picky(completions):
        if "x" in completions:
            raise UsageError("Not x.")
        return length(completions)

    with pytest.raises(UsageError, match=r"`picky` refused sample 1 .*'x'\): Not x.$"):
        totals(Reward(picky, workers=workers), ["a", "x"])
    assert totals(Reward(picky, workers=workers, on_error="skip"), ["a", "x"]) == [1, None]


def test_the_users_traceback_is_kept():
    with pytest.raises(RewardError) as caught:
        totals(number, ["1", "oops"])
    assert isinstance(caught.value.__cause__, ValueError)


def test_an_error_that_no_single_sample_causes_still_stops_the_run():
    with pytest.raises(RewardError, match="a call with 2 completions: ZeroDivisionError"):
        totals(lambda completions: [1 / (len(completions) - 2)] * len(completions), ["a", "b"])


def test_text_is_not_a_score():
    with pytest.raises(RewardError, match="returned '1', which is not a float"):
        totals(lambda completions: completions, ["1"])


@HERE_AND_IN_WORKERS
def test_a_skipped_error_is_no_score_for_that_sample_only_and_is_reported_once(workers, caplog):
    with caplog.at_level(logging.WARNING):
        scores, metrics = score(Reward(number, workers=workers, on_error="skip"), ["1", "oops", "3", "inf", "none"])
    assert [each.total for each in scores] == [1, None, 3, None, None]
    assert metrics["reward/number/failed"] == [0, 1, 0, 1, 0]
    assert len(caplog.records) == 1 and "oops" in caplog.text


@HERE_AND_IN_WORKERS
def test_logged_metrics_and_columns_come_back(workers):
    def chatty(completions, log_metric, log_extra, trainer_state):
        log_extra("upper", [text.upper() for text in completions])
        log_metric("my/step", trainer_state["step"])
        return length(completions)

    scores, metrics = score(Reward(chatty, workers=workers), ["a", "b"], trainer_state={"step": 7})
    assert [each.extras for each in scores] == [{"upper": "A"}, {"upper": "B"}]
    assert set(metrics["my/step"]) == {7}


def test_an_async_reward_keeps_one_loop_and_runs_inside_a_notebooks_loop_and_in_workers():
    loops = set()

    async def slow(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return length(completions)

    async def notebook():
        return totals(slow, ["ab"])

    assert totals(slow, ["ab"]) == asyncio.run(notebook()) == totals(Reward(slow, timeout=10), ["ab"]) == [2]
    assert len(loops) == 1


def test_wrapping_a_reward_keeps_the_settings_that_are_not_given():
    reward = Reward(Reward(length, "size", 2, timeout=3, on_error="skip"), weight=4, on_timeout=-1)
    assert (reward.name, reward.weight, reward.timeout, reward.on_error) == ("size", 8, 3, "skip")


@pytest.mark.parametrize(
    "setting",
    [{"weight": math.nan}, {"timeout": 0}, {"workers": -1}, {"on_error": "zero"}, {"on_timeout": 0}, {"name": ""}],
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(UsageError, match=f"`{next(iter(setting))}`"):
        Reward(length, **setting)


def test_a_bare_model_is_pointed_to_reward_model():
    with pytest.raises(UsageError, match="RewardModel"):
        Scorer(make_model())


def test_a_verl_function_gets_verls_arguments_and_its_dict_is_logged():
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": 1 + bonus, "acc": True, "pred": "4"}

    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": {"n": 4}}, "extra_info": {"index": 3}}
    samples = [
        sample("4", [{"role": "user", "content": "2+2"}], ground_truth="4", **row),
        sample("5", ground_truth="6"),
    ]
    scores, metrics = score(VerlReward(compute_score, reward_kwargs={"bonus": 2}), samples)
    assert calls == [("gsm8k", "4", {"n": 4}, {"index": 3}), (None, "5", "6", {})]
    assert (scores[0].terms, scores[0].extras) == ({"compute_score": 3}, {"acc": True, "pred": "4"})
    assert metrics["reward/compute_score/acc"] == [1, 1]


def test_a_verl_function_may_be_async_and_take_fewer_arguments():
    async def compute_score(solution_str, ground_truth):
        return solution_str == ground_truth

    assert totals(VerlReward(compute_score), [sample(text, ground_truth="4") for text in "45"]) == [1, 0]
