"""Weighted means over a round, across micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lit_rlhf.experience import Experience
from lit_rlhf.functional import pass_at_k, tied
from lit_rlhf.types import Sample

Values = Tensor | float | Sequence[float]


class _CountedMean(MeanMetric):
    """MeanMetric ignores weights unless it also looks for NaN, which makes a GPU wait at every call."""

    def update(self, total: Tensor, count: Tensor) -> None:  # type: ignore[override]
        self.mean_value += total
        self.weight += count


class Meters:
    """Not a module, so that no strategy casts, shards or saves the sums. Every rank must track the same names."""

    def __init__(self) -> None:
        self._means: dict[str, MeanMetric] = {}

    def track(self, name: str, values: Values, device: torch.device, mask: Tensor | None = None) -> None:
        """NaN stands for "no value", and is left out like what `mask` hides."""
        values = torch.as_tensor(values).detach().to(device, torch.float32).flatten()
        counted = ~values.isnan() if mask is None else mask.to(device) & ~values.isnan()
        if name not in self._means:
            self._means[name] = _CountedMean(nan_strategy="disable").to(device)
        self._means[name].update(values.where(counted, 0).sum(), counted.sum())

    def collect(self) -> dict[str, float]:
        """The means since the last call. A collective."""
        means, self._means = self._means, {}
        found = {}
        for name, mean in sorted(means.items()):
            with mean.sync_context():
                if mean.weight > 0:
                    found[name] = float(mean.mean_value / mean.weight)
        return found


def sample_metrics(groups: Sequence[Sequence[Sample]]) -> dict[str, Values]:
    """Of the raw scores, before any clipping or penalty."""
    samples = [sample for group in groups for sample in group]
    experience = Experience.from_samples(groups)
    scores = experience.scores
    terms: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, term in sample.score.terms.items():
            terms[f"reward/{name}"].append(torch.nan if term is None else term)
    metrics: dict[str, Values] = {
        **terms,
        "reward/mean": scores,
        "reward/std": (scores - scores.nanmean()).square().nanmean().sqrt(),
        "reward/unscored": scores.isnan(),
        "completion/length": experience.lengths,
        "completion/truncated": experience.truncated,
    }
    if len(samples) > len(groups):
        metrics["completion/tied"] = tied(scores, experience.groups)
    return metrics


def pass_metrics(groups: Sequence[Sequence[Sample]], threshold: float) -> dict[str, Values]:
    """pass@k for each power of 2 up to the group size, and for the group size."""
    size = len(groups[0])
    passed = [sum(s.score.total is not None and s.score.total >= threshold for s in group) for group in groups]
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    return {f"pass@{k}": [pass_at_k(size, count, k) for count in passed] for k in ks}
