"""Normalises, clips and penalises a round's scores, before they become advantages."""

import math
from collections.abc import Mapping

from torch import Tensor

from lit_rlhf.core.errors import require_number

_OUTLIER_GAP = 100  # An outlier is over this many times as far from the centre as any nearer score.
_OUTLIER_SCORE = 10.0  # An outlier is normalised to this many standard deviations.


class ScoreShaper:
    """Normalises, then clips, then penalises truncation. Unscored completions stay NaN and count for nothing.

    Args:
        clip: Scores are kept within plus and minus this.
        normalize: Subtract the mean and divide by the standard deviation of all scores so far, this round's included.
        missing_eos_penalty: This is subtracted from the score of a completion that ran out of tokens.
    """

    def __init__(self, *, clip: float | None = None, normalize: bool = False, missing_eos_penalty: float = 0.0) -> None:
        if clip is not None:
            require_number("clip", clip, positive=True)
        require_number("missing_eos_penalty", missing_eos_penalty)
        self.clip = clip
        self.normalize = normalize
        self.missing_eos_penalty = missing_eos_penalty
        self._count = 0
        self._mean = 0.0
        self._squares = 0.0  # This is the sum of the squared distances from the mean.

    def __call__(self, totals: Tensor, truncated: Tensor) -> Tensor:
        """Return the shaped scores. With `normalize`, this also updates the running statistics."""
        scores = totals
        if self.normalize:
            scores = self._normalized(scores)
        if self.clip is not None:
            scores = scores.clamp(-self.clip, self.clip)
        return scores - self.missing_eos_penalty * truncated.to(scores)

    def state_dict(self) -> dict[str, float]:
        return {"count": self._count, "mean": self._mean, "squares": self._squares}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._count = int(state["count"])
        self._mean = state["mean"]
        self._squares = state["squares"]

    @property
    def _std(self) -> float:
        return math.sqrt(self._squares / max(self._count, 1))

    def _normalized(self, totals: Tensor) -> Tensor:
        """Add the scores to the running statistics, and return them normalised.

        Outliers stay out of the statistics, where one of them would flatten every later score.
        """
        scored = totals[~totals.isnan()].tolist()
        outliers = self._outliers(scored)
        self._update_statistics([score for score in scored if score not in outliers])
        # While all scores are equal, centring leaves only rounding errors, which must not be magnified.
        is_varied = self._std > 1e-6 * abs(self._mean)
        scores = (totals - self._mean) / self._std if is_varied else totals * 0
        for outlier in outliers:
            scores[totals == outlier] = math.copysign(_OUTLIER_SCORE, outlier - self._mean)
        return scores

    def _outliers(self, scores: list[float]) -> set[float]:
        """Return the scores that a wide gap separates from all the others, unless they are most of the round."""
        if not scores:
            return set()
        centre = self._mean
        if self._count == 0:  # There is no mean yet, so take the score of median size.
            centre = sorted(scores, key=abs)[(len(scores) - 1) // 2]
        by_distance = sorted(scores, key=lambda score: abs(score - centre))
        max_outliers = max(1, len(scores) // 2)
        spread = max(1.0, abs(centre), self._std)
        for index, score in enumerate(by_distance):
            distance = abs(score - centre)
            if len(scores) - index <= max_outliers and distance > _OUTLIER_GAP * spread:
                return set(by_distance[index:])
            spread = max(spread, distance)
        return set()

    def _update_statistics(self, scores: list[float]) -> None:
        """Update the running mean and variance by Welford's algorithm."""
        for score in scores:
            self._count += 1
            distance = score - self._mean
            self._mean += distance / self._count
            self._squares += distance * (score - self._mean)
