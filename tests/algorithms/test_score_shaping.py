"""Normalising, clipping and penalising scores."""

import io
from math import copysign, nan

import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.algorithms.regularization import ScoreShaper


def shape(shaper, scores, truncated=None):
    return shaper(torch.tensor(scores), torch.tensor(truncated or [False] * len(scores))).tolist()


def near(values):
    return pytest.approx(values, nan_ok=True, abs=1e-6)


def test_by_default_scores_pass_unchanged():
    assert shape(ScoreShaper(), [1e6, nan, -3.0], [True] * 3) == near([1e6, nan, -3])


def test_the_penalty_comes_after_the_clip_and_gives_no_score_to_an_unscored_row():
    shaper = ScoreShaper(clip=5, missing_eos_penalty=1)
    assert shape(shaper, [9.0, 9.0, -9.0, nan], [False, True, True, True]) == near([5, 4, -6, nan])


def test_normalisation_uses_every_score_so_far_and_no_unscored_row():
    shaper = ScoreShaper(normalize=True)
    assert shape(shaper, [nan, nan]) == near([nan, nan])
    assert shape(shaper, [1.0, nan, 3.0]) == near([-1, nan, 1])
    assert shape(shaper, [5.0, 7.0]) == near([1 / 5**0.5, 3 / 5**0.5])  # The mean is 4, and the variance 5.


@pytest.mark.parametrize("value", [0.0, 0.1, 1000.1])
def test_equal_scores_normalise_to_exactly_zero(value):
    assert shape(ScoreShaper(normalize=True), [value] * 7) == [0] * 7


def test_running_statistics_resume_exactly():
    unbroken = ScoreShaper(normalize=True)
    resumed = ScoreShaper(normalize=True)
    file = io.BytesIO()
    shape(unbroken, [0.3, 9.1, -4.7])
    torch.save(unbroken.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    later = [2.0, 2.5]
    assert shape(resumed, later) == shape(unbroken, later) != shape(ScoreShaper(normalize=True), later)


@pytest.mark.parametrize("setting", [{"clip": 0}, {"missing_eos_penalty": -1}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        ScoreShaper(**setting)


@pytest.mark.parametrize("outlier", [-1e9, 1e4])
@pytest.mark.parametrize("first", [[0.0, 1.0, 1.0], [0.0, 0.0, 0.0], [1.0]])
@pytest.mark.parametrize("rounds_before", [0, 2])
def test_one_outlier_leaves_the_running_statistics_as_they_would_be_without_it(outlier, first, rounds_before):
    with_outlier = ScoreShaper(normalize=True, clip=5)
    clean = ScoreShaper(normalize=True, clip=5)
    for shaper in [with_outlier, clean] * rounds_before:
        shape(shaper, [0.0, 1.0])
    assert shape(with_outlier, [*first, outlier]) == near([*shape(clean, first), copysign(5, outlier)])
    assert shape(with_outlier, [0.0, 1.0]) == near(shape(clean, [0.0, 1.0]))


@pytest.mark.parametrize("sign", [-1, 1])
def test_without_a_clip_an_outlier_counts_as_ten_standard_deviations(sign):
    assert shape(ScoreShaper(normalize=True), [0.0, 1.0, sign * 1e6]) == near([-1, 1, sign * 10])


def test_scores_that_all_move_far_are_no_outliers():
    shaper = ScoreShaper(normalize=True)
    shape(shaper, [0.0, 1.0])
    low, high = shape(shaper, [5000.0, 6000.0])
    assert 0 < low < high < 2
