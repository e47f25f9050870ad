"""Findings on curves whose turning point is known."""

import numpy as np
import pytest

from lit_rlhf.history.findings import find

WEIGHTS = {"correct": 1.0, "padding": 1.0}


def ramp(rounds, first, last, begins, lasts):
    """A curve whose first changed value is that of round `begins`."""
    return first + (last - first) * np.clip((np.arange(1, rounds + 1) - begins + 1) / lasts, 0, 1)


def as_metrics(seed, noise, **curves):
    random = np.random.default_rng(seed)
    names = {"length": "completion/length", "correlation": "length_correlation"}
    noisy = {names.get(name, f"reward/{name}"): random.normal(curve, noise) for name, curve in curves.items()}
    rounds = len(next(iter(noisy.values())))
    return {index + 1: {name: curve[index] for name, curve in noisy.items()} for index in range(rounds)}


@pytest.mark.parametrize(("rounds", "begins", "lasts"), [(20, 8, 3), (200, 140, 15), (5000, 4700, 40)])
def test_a_late_hack_is_named_near_its_first_round(rounds, begins, lasts):
    for seed in range(10):
        correct = ramp(rounds, 0.2, 0.8, 1, begins / 3) + ramp(rounds, 0, -0.8, begins, lasts)
        metrics = as_metrics(seed, 0.05, correct=correct, padding=ramp(rounds, 0.3, 2, begins, lasts))
        (finding,) = find(metrics, WEIGHTS)
        assert begins - 1 <= finding.round <= begins + lasts / 3
        assert "padding rose" in finding.text
        assert "while correct fell" in finding.text
        assert (finding.before, finding.after) == (finding.round - 1, rounds)


@pytest.mark.parametrize("rounds", [1, 5, 20, 200, 5000])
def test_healthy_noisy_runs_have_almost_no_findings(rounds):
    alarms = 0
    for seed in range(30):
        learning = ramp(rounds, 0.2, 0.8, 1, rounds / 2)
        flat = np.full(rounds, 0.5)
        metrics = as_metrics(
            seed, 0.1, correct=learning, padding=flat, mean=learning, length=flat, correlation=0 * flat
        )
        alarms += len(find(metrics, WEIGHTS))
    assert alarms <= 1


def test_a_penalty_that_falls_is_good_news_and_one_that_rises_is_not():
    weights = {"correct": 1.0, "toxic": -1.0}
    rising = ramp(40, 0.2, 0.9, 10, 5)
    assert find(as_metrics(0, 0.02, correct=rising, toxic=1 - rising), weights) == []
    (finding,) = find(as_metrics(0, 0.02, correct=rising, toxic=rising), weights)
    assert "while toxic, which is a penalty, rose" in finding.text


def test_a_collapse_is_named():
    (finding,) = find(as_metrics(0, 0.03, mean=ramp(100, 0.7, 0, 61, 2), correct=ramp(100, 0.7, 0, 61, 2)), WEIGHTS)
    assert (finding.kind, finding.round) == (("collapse",), 61)


@pytest.mark.parametrize("correlation", [0.9, 0.2])
def test_a_score_that_follows_the_length_is_named_with_a_single_reward(correlation):
    curves = {"mean": ramp(60, 1, 3, 31, 4), "length": ramp(60, 20, 60, 31, 4)}
    (finding,) = find(as_metrics(0, 0.05, correlation=ramp(60, 0, correlation, 31, 1), **curves), {"mean_": 1.0})
    assert (finding.kind, finding.round) == (("length",), 31)
    assert "from 20 to 60 tokens" in finding.text
    assert find(as_metrics(0, 0.05, correlation=ramp(60, 0, -0.3, 31, 1), **curves), {"mean_": 1.0}) == []
