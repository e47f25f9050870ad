"""The intervals that `test` prints, against their definitions and against how often they hold the true mean."""

import math
import re

import numpy as np
import pytest

from lit_rlhf import Source
from lit_rlhf.functional.statistics import mean_with_interval
from tests.runs import letter_share, make_data, make_module, make_trainer, never_ties


def test_unbounded_scores_get_the_t_interval_of_the_prompts_means():
    scores = np.random.default_rng(0).normal(3, 2, (12, 4))
    margin = 2.200985 * scores.mean(1).std(ddof=1) / math.sqrt(12)  # This is the tables' t for 11 degrees of freedom.
    expected = (scores.mean() - margin, scores.mean() + margin)
    assert mean_with_interval(scores.tolist()) == (pytest.approx(scores.mean()), pytest.approx(expected))


@pytest.mark.parametrize("right", [0, 7, 1000, 2000])
def test_single_right_or_wrong_answers_get_wilsons_interval(right):
    share = right / 2000
    factor = 1.96**2 / 2000
    expected = sorted(np.roots([1 + factor, -2 * share - factor, share**2]))  # (share - p)^2 = z^2 p (1 - p) / n
    _, interval = mean_with_interval([[1.0]] * right + [[0.0]] * (2000 - right))
    assert interval == pytest.approx(tuple(expected), rel=0.003, abs=1e-12)  # Ours has a t in place of the z.


@pytest.mark.parametrize("true_mean", [0.1, 0.5])
def test_the_interval_holds_the_mean_although_a_prompts_answers_mostly_agree(true_mean):
    generator = np.random.default_rng(0)
    hits = 0
    for _ in range(1000):
        pass_rates = generator.beta(true_mean, 1 - true_mean, (50, 1))
        _, (low, high) = mean_with_interval((generator.random((50, 8)) < pass_rates).astype(float).tolist())
        hits += low <= true_mean <= high
    assert 925 <= hits <= 975


def test_unscored_completions_are_left_out():
    assert mean_with_interval([[math.nan]]) == (None, None)
    assert mean_with_interval([[2.0, 4.0], [math.nan]]) == (3, None)
    assert mean_with_interval([[2.0, 4.0], [9.0, math.nan]])[0] == 5


def test_the_printed_means_are_the_logged_ones(capsys):
    sources = [Source(["ab", "ba", "c"], label="short"), Source(["abcab"], label="long")]
    module = make_module(reward=[never_ties, letter_share], val_group_size=2, pass_reward="never_ties")
    (logged,) = make_trainer().test(module, datamodule=make_data(test_prompts=sources))
    output = capsys.readouterr().out
    assert "Means over 4 test prompts" in output
    rows = re.findall(r"(?m)^  (test/\S+) +(\S+) \[(\S+), (\S+)\]$", output)
    names = ["reward/mean", "reward/never_ties", "reward/letter_share", "pass@1", "pass@2"]
    assert [row[0] for row in rows] == [f"{prefix}/{name}" for prefix in ("test", "test/short") for name in names]
    for name, mean, low, high in rows:
        assert float(low) <= float(mean) == pytest.approx(logged[name], abs=0.0006) and float(mean) <= float(high)
    assert re.search(r"test/long/reward/mean +\S+, from one prompt", output)

    make_trainer().test(module, datamodule=make_data(test_prompts=sources), verbose=False)
    assert "interval" not in capsys.readouterr().out
