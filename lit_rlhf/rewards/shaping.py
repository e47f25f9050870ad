"""What happens to a round's scores before they become advantages."""

import math
from collections.abc import Mapping

from torch import Tensor

from lit_rlhf.core.errors import require_number

_OUTLIER_GAP = 100  # times as far from the centre as any nearer score
_OUTLIER_SCORE = 10.0  # in standard deviations


class ScoreShaper:
    """Normalises, then clips, then penalises truncation. Unscored completions stay NaN and count for nothing.

    Args:
        clip: Scores are kept within plus and minus this.
        normalize: Subtract the mean and divide by the standard deviation of all scores so far, this round's included.
        missing_eos_penalty: Subtracted from the score of a completion that ran out of tokens.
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
        self._squares = 0.0  # the sum of squared distances from the mean

    def __call__(self, totals: Tensor, truncated: Tensor) -> Tensor:
        scores = self._normalized(totals) if self.normalize else totals
        if self.clip is not None:
            scores = scores.clamp(-self.clip, self.clip)
        return scores - self.missing_eos_penalty * truncated.to(scores)

    def _normalized(self, totals: Tensor) -> Tensor:
        """Outliers stay out of the running statistics, where one of them would flatten every later score."""
        known = totals[~totals.isnan()].tolist()
        outliers = self._outliers(known)
        self._observe([score for score in known if score not in outliers])
        # While all scores are equal, what is left after centring is rounding, and must not be magnified.
        is_varied = self._deviation > 1e-6 * abs(self._mean)
        scores = (totals - self._mean) / self._deviation if is_varied else totals * 0
        for outlier in outliers:
            scores[totals == outlier] = math.copysign(_OUTLIER_SCORE, outlier - self._mean)
        return scores

    @property
    def _deviation(self) -> float:
        return math.sqrt(self._squares / max(self._count, 1))

    def _outliers(self, scores: list[float]) -> set[float]:
        """Return those beyond a wide gap from all the other scores, unless they are most of the round."""
        if not scores:
            return set()
        centre = self._mean if self._count else sorted(scores, key=abs)[(len(scores) - 1) // 2]
        by_distance = sorted(scores, key=lambda score: abs(score - centre))
        reach = max(1.0, abs(centre), self._deviation)
        for index, score in enumerate(by_distance):
            is_minority = len(scores) - index <= max(1, len(scores) // 2)
            if is_minority and abs(score - centre) > _OUTLIER_GAP * reach:
                return set(by_distance[index:])
            reach = max(reach, abs(score - centre))
        return set()

    def _observe(self, scores: list[float]) -> None:
        for score in scores:  # Welford's update
            self._count += 1
            distance = score - self._mean
            self._mean += distance / self._count
            self._squares += distance * (score - self._mean)

    def state_dict(self) -> dict[str, float]:
        return {"count": self._count, "mean": self._mean, "squares": self._squares}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._count, self._mean, self._squares = int(state["count"]), state["mean"], state["squares"]
