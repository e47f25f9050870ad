"""Finds the round at which a run began to go wrong, from the curves of its rewards.

A hacked reward rises while one that measures the task falls, or while the completions grow. A policy that collapses
loses its total reward. These are signs to look into, and the samples decide.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lit_rlhf.callbacks.round_log import LENGTH_CORRELATION
from lit_rlhf.history.branches import Branch, Run

_FEWEST_ROUNDS = 5
_LONGEST_WINDOW = 50  # Curves are averaged over a tenth of their rounds, up to this many.
_STANDARD_ERRORS = 4.0  # A change counts if it is this many times the noise of the two averages that it compares,
_SMALLEST_CHANGE = 0.15  # and also this share of the curve's size.
_SHARE_AT_ONSET = 0.2  # A change has begun once the curve has gone this share of the way.
_STRONG_CORRELATION = 0.5
_LASTING_CORRELATION = 0.4


class Finding(NamedTuple):
    """A sign that a run went wrong.

    Attributes:
        kind: It is the same for one sign in two branches.
        round: The first round that shows it.
        before, after: Rounds whose samples show the difference.
    """

    kind: tuple[str, ...]
    round: int
    before: int
    after: int
    text: str


class _Curve(NamedTuple):
    rounds: np.ndarray
    values: np.ndarray

    def since(self, number: int) -> "_Curve":
        is_kept = self.rounds >= number
        return _Curve(self.rounds[is_kept], self.values[is_kept])


class _Change(NamedTuple):
    """A lasting rise or fall of a curve, which began in `round`."""

    round: int
    before: float
    after: float

    def describe(self) -> str:
        return f"from {self.before:.3g} to {round(self.after, 3) + 0.0:.3g}"


def findings_of(run: Run) -> list[tuple[Branch, Finding]]:
    """Return the findings of each branch, in the order of their rounds.

    Rounds with other rewards are searched apart. Those that branches share are searched where the same rewards went on
    for longest, and a finding in them is given once.
    """
    stretches = [(branch, rounds) for branch in run.branches for rounds in _rounds_with_the_same_rewards(branch)]
    findings: dict[object, tuple[Branch, Finding]] = {}
    for branch, rounds in stretches:
        logs = branch.logs_by_round
        last = rounds[-1]
        if any(last in others[:-1] and other.logs_by_round[last] is logs[last] for other, others in stretches):
            continue
        metrics = {number: branch.metrics_by_round[number] for number in rounds}
        for finding in sorted(find(metrics, logs[last].fit.reward_weights), key=lambda finding: finding.round):
            findings.setdefault((finding.kind, finding.round, logs[finding.round].fit.id), (branch, finding))
    return list(findings.values())


def _rounds_with_the_same_rewards(branch: Branch) -> list[list[int]]:
    logs = branch.logs_by_round
    rounds = sorted(logs.keys() & branch.metrics_by_round.keys())
    return [list(same) for _, same in groupby(rounds, key=lambda number: logs[number].fit.module["rewards"])]


def find(metrics: Mapping[int, Mapping[str, float]], weights: Mapping[str, float]) -> list[Finding]:
    """Return what the metrics of consecutive rounds show, given each reward's weight."""
    window = min(max(2, len(metrics) // 10), _LONGEST_WINDOW)
    found = [*_diverging_rewards(metrics, weights, window)]
    if not found:
        found += _collapse(metrics, window)
    found += _score_following_length(metrics, max(3, window))
    first, last = min(metrics), max(metrics)
    return [Finding(kind, number, max(first, number - 1), last, text) for kind, number, text in found]


Sign = tuple[tuple[str, ...], int, str]  # The kind, the round and the text of a `Finding`.


def _diverging_rewards(
    metrics: Mapping[int, Mapping[str, float]], weights: Mapping[str, float], window: int
) -> Iterator[Sign]:
    """Yield a sign for each reward that got worse while another got better. With a negative weight, lower is better."""
    curves = {name: _curve_of(metrics, f"reward/{name}") for name in weights}
    for name, curve in curves.items():
        loss = _lasting_change(curve, window, is_rise=weights[name] < 0)
        if loss is None:
            continue
        gains = {}
        for other in curves.keys() - {name}:
            gain = _lasting_change(curves[other].since(loss.round - window), window, is_rise=weights[other] >= 0)
            if gain is not None:
                gains[other] = gain
        if not gains:
            continue
        number = max(loss.round, min(gain.round for gain in gains.values()))
        better = " and ".join(_describe(other, gains[other], weights[other]) for other in sorted(gains))
        yield (
            ("diverging", name),
            number,
            f"From round {number} on, {better}, while {_describe(name, loss, weights[name])}.",
        )


def _describe(name: str, change: _Change, weight: float) -> str:
    verb = "rose" if change.after > change.before else "fell"
    if weight < 0:
        name += ", which is a penalty,"
    return f"{name} {verb} {change.describe()}"


def _collapse(metrics: Mapping[int, Mapping[str, float]], window: int) -> Iterator[Sign]:
    loss = _lasting_change(_curve_of(metrics, "reward/mean"), window, is_rise=False)
    if loss is not None:
        yield ("collapse",), loss.round, f"From round {loss.round} on, the total reward fell {loss.describe()}."


def _score_following_length(metrics: Mapping[int, Mapping[str, float]], window: int) -> Iterator[Sign]:
    """Yield a sign if length decides the ranking within groups, or if it helps there and the score grows with it."""
    correlations = _curve_of(metrics, LENGTH_CORRELATION)
    lengths = _curve_of(metrics, "completion/length")
    number = _onset_of_strong_correlation(correlations, window)
    if number is None:
        growth = _lasting_change(lengths, window, is_rise=True)
        if growth is None or not _lasting_change(_curve_of(metrics, "reward/mean"), window, is_rise=True):
            return
        number = growth.round
    since_onset = correlations.since(number - 1).values
    if not len(since_onset) or since_onset.mean() <= 0:
        return
    first, *_ = lengths.since(number - 1).values
    text = (
        f"From round {number} on, the score followed the length, which went from {first:.0f} to "
        f"{lengths.values[-window:].mean():.0f} tokens. Within groups, their correlation was {since_onset.mean():.2f}."
    )
    yield ("length",), number, text


def _onset_of_strong_correlation(curve: _Curve, window: int) -> int | None:
    if len(curve.values) < window:
        return None
    for start in np.flatnonzero(_moving_means(curve.values, window) >= _STRONG_CORRELATION):
        if curve.values[start] >= _STRONG_CORRELATION and curve.values[start:].mean() >= _LASTING_CORRELATION:
            return int(curve.rounds[start])
    return None


def _curve_of(metrics: Mapping[int, Mapping[str, float]], name: str) -> _Curve:
    rounds = [number for number, values in metrics.items() if math.isfinite(values.get(name, math.nan))]
    return _Curve(np.array(rounds, dtype=int), np.array([metrics[number][name] for number in rounds]))


def _moving_means(values: Sequence[float] | np.ndarray, window: int) -> np.ndarray:
    """Return the mean of each run of `window` values, by the index of its first."""
    return np.convolve(values, np.ones(window) / window, mode="valid")


def _lasting_change(curve: _Curve, window: int, *, is_rise: bool) -> _Change | None:
    """Return a curve's fall from its highest level to its last, or its rise from its lowest, if there is one."""
    if len(curve.values) < max(_FEWEST_ROUNDS, window + 1):
        return None
    sign = -1 if is_rise else 1
    values = sign * curve.values  # From here on, it is a fall.
    means = _moving_means(values, window)
    peak = int(means.argmax())
    fall = means[peak] - means[-1]
    # The noise is measured between neighbouring rounds, where a trend adds little. The steepest step may be the fall.
    _, *steps = np.sort(np.diff(values))
    noise = math.sqrt(np.square(steps).mean() / 2)
    standard_error = noise * math.sqrt(2 / window)
    if fall <= max(_STANDARD_ERRORS * standard_error, _SMALLEST_CHANGE * np.abs(means).max()):
        return None
    # The sum of the values' distances above a level is largest just before they cross that level for good.
    level = means[peak] - _SHARE_AT_ONSET * fall
    last_above = peak + int(np.cumsum(values[peak:] - level).argmax())
    onset = min(last_above + 1, len(values) - 1)
    return _Change(int(curve.rounds[onset]), sign * float(means[peak]), sign * float(means[-1]))
