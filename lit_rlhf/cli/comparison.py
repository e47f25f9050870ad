"""The table of metrics and the page of completions that `lit-rlhf compare` reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from string import ascii_uppercase
from typing import NamedTuple

import jinja2
import torch

from lit_rlhf.chat import conversation
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.text import printable, with_visible_controls
from lit_rlhf.functional.statistics import paired_difference
from lit_rlhf.metrics import Values
from lit_rlhf.rollout.round import Group
from lit_rlhf.types import Prompt

# These metrics are not means over prompts, or say nothing about a model's quality.
_LEFT_OUT_METRICS = ("reward/std", "completion/tied")


class _PromptSection(NamedTuple):
    """The part of the page that shows one prompt.

    Attributes:
        largest_change: The largest distance between a model's mean reward and the first model's.
        columns: For each model, its completions, their mean reward, and that reward minus the first model's.
    """

    largest_change: float
    prompt: Prompt
    columns: list[tuple[Group, float, float]]


class Comparison:
    """Compares several models' completions of the same prompts with the first model's.

    The statistics count each prompt once, because the completions of one prompt are not independent.

    Args:
        names: The models' names. Each is shown under a letter.
        results: For each model, one group of completions for each prompt.
        measure: Returns the metrics of some groups.
    """

    def __init__(
        self,
        names: Sequence[str],
        results: Sequence[list[Group]],
        measure: Callable[[list[Group]], Mapping[str, Values]],
    ) -> None:
        self.models = dict(zip(ascii_uppercase, names, strict=False))
        self._results = results
        self._metrics = []  # It is indexed by model, then by prompt, then by the metric's name.
        for groups in results:
            self._metrics.append([_means(measure([group])) for group in groups])

    def as_text(self) -> str:
        """Return the models' letters and the table, for a terminal."""
        lines = [f"{letter}: {name}" for letter, name in self.models.items()]
        lines.append(self.summary)
        rows = self.table()
        name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *cells in rows:
            aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append("  ".join([name.ljust(name_width), *aligned]))
        return "\n".join(printable(line) for line in lines)

    def as_html(self) -> str:
        """Return the page. The prompts on which the rewards differ most come first."""
        sections = [self._section(index) for index in range(len(self._results[0]))]
        sections.sort(key=lambda section: -section.largest_change)
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters.update(
            number=_format_number,
            completion=conversation.shown,
            shown=with_visible_controls,
            picture=cache(_thumbnail_url),
        )
        page = environment.from_string(files(__package__).joinpath("comparison.html").read_text("utf-8"))
        return page.render(models=self.models, summary=self.summary, table=self.table(), prompts=sections)

    @property
    def summary(self) -> str:
        groups = self._results[0]
        return f"{len(groups):,} prompts x {len(groups[0])}, with the same random numbers for each model"

    def table(self) -> list[list[str]]:
        """Return a header and a row for each metric. If the prompts name their sources, rows for each source follow."""
        first, *others = self.models
        header = ["", *self.models]
        header += [f"{letter} - {first} [95% interval]" for letter in others]
        sources = [group[0].prompt.source for group in self._results[0]]
        rows = [header, *self._rows(range(len(sources)), prefix="")]
        for source in dict.fromkeys(sources):
            if source:
                indices = [index for index, prompt_source in enumerate(sources) if prompt_source == source]
                rows += self._rows(indices, prefix=f"{source}/")
        return rows

    def _rows(self, prompt_indices: Sequence[int], prefix: str) -> list[list[str]]:
        """Return a row for each metric over these prompts: its name, each model's mean, and the paired differences."""
        names = [name for name in self._metrics[0][0] if name not in _LEFT_OUT_METRICS]
        names.sort(key=lambda name: (name != "reward/mean", name.startswith("completion")))
        rows = []
        for name in names:
            values_by_model = []
            for metrics_by_prompt in self._metrics:
                values_by_model.append([metrics_by_prompt[index][name] for index in prompt_indices])
            if name == "reward/unscored" and not any(any(values) for values in values_by_model):
                continue
            baseline, *others = values_by_model
            row = [prefix + name]
            for values in values_by_model:
                row.append(_format_number(float(torch.tensor(values, dtype=torch.float64).nanmean())))
            for values in others:
                row.append(_format_interval(*paired_difference(baseline, values)))
            rows.append(row)
        return rows

    def _section(self, prompt_index: int) -> _PromptSection:
        groups = [groups_of_model[prompt_index] for groups_of_model in self._results]
        rewards = [metrics_by_prompt[prompt_index].get("reward/mean", math.nan) for metrics_by_prompt in self._metrics]
        changes = [reward - rewards[0] for reward in rewards]
        largest_change = max((abs(change) for change in changes if not math.isnan(change)), default=0)
        return _PromptSection(largest_change, groups[0][0].prompt, list(zip(groups, rewards, changes, strict=True)))


def _means(metrics: Mapping[str, Values]) -> dict[str, float]:
    return {name: float(torch.as_tensor(values).double().nanmean()) for name, values in metrics.items()}


def _format_number(value: float | None, sign: str = "") -> str:
    """Return a number to three decimals. With `sign="+"`, a positive one shows its sign too."""
    if value is None or math.isnan(value):
        return "no score"
    return f"{value:{sign}.3f}"


def _format_interval(mean: float, margin: float) -> str:
    text = _format_number(mean, "+")
    if math.isnan(margin):
        return text
    return f"{text} [{mean - margin:+.3f}, {mean + margin:+.3f}]"


def _thumbnail_url(image: LazyImage) -> str:
    return LazyImage.of(image.thumbnail()).data_url()
