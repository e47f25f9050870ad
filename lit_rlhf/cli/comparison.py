"""The figures and the page that `lit-rlhf compare` reports."""

import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from string import ascii_uppercase

import jinja2
import torch

from lit_rlhf.chat import conversation
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.text import printable
from lit_rlhf.functional.statistics import paired_difference
from lit_rlhf.metrics import Values
from lit_rlhf.rollout.round import Group

_LEFT_OUT = ("reward/std", "completion/tied")  # they are no means over prompts, or say nothing of a model's quality


class Comparison:
    """Each model's groups, for the same prompts. A prompt is the unit: its completions are not independent."""

    def __init__(
        self,
        names: Sequence[str],
        results: Sequence[list[Group]],
        measure: Callable[[list[Group]], Mapping[str, Values]],
    ) -> None:
        self.models = dict(zip(ascii_uppercase, names, strict=False))
        self._results = results
        self._figures = [[_means(measure([group])) for group in groups] for groups in results]  # by model and prompt

    def table(self) -> list[list[str]]:
        """A header, then a row for each metric; with several sources, for each of those too."""
        first, *others = self.models
        rows = [["", *self.models, *(f"{letter} - {first} [95% interval]" for letter in others)]]
        sources = [group[0].prompt.source for group in self._results[0]]
        names = sorted(self._figures[0][0], key=lambda name: (name != "reward/mean", name.startswith("completion")))
        for source in ["", *dict.fromkeys(filter(None, sources))]:
            for name in (name for name in names if name not in _LEFT_OUT):
                columns = [
                    [each[name] for each, its in zip(figures, sources, strict=True) if source in ("", its)]
                    for figures in self._figures
                ]
                differences = [_interval(*paired_difference(columns[0], other)) for other in columns[1:]]
                if name != "reward/unscored" or any(map(any, columns)):
                    means = [_number(float(torch.tensor(column, dtype=torch.float64).nanmean())) for column in columns]
                    rows.append([f"{source}/{name}" if source else name, *means, *differences])
        return rows

    @property
    def summary(self) -> str:
        groups = self._results[0]
        return f"{len(groups):,} prompts x {len(groups[0])}, with the same random numbers for each model"

    def as_text(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        legend = [f"{letter}: {name}" for letter, name in self.models.items()]
        return "\n".join(map(printable, [*legend, self.summary, *lines]))

    def as_html(self) -> str:
        prompts = []
        for index, groups in enumerate(zip(*self._results, strict=True)):
            rewards = [figures[index].get("reward/mean", math.nan) for figures in self._figures]
            changes = [reward - rewards[0] for reward in rewards]
            size = max((abs(change) for change in changes if not math.isnan(change)), default=0)
            prompts.append((size, groups[0][0].prompt, list(zip(groups, rewards, changes, strict=True))))
        prompts.sort(key=lambda entry: -entry[0])
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters.update(number=_number, completion=conversation.shown, shown=_shown, picture=cache(_picture))
        page = environment.from_string(files(__package__).joinpath("comparison.html").read_text("utf-8"))
        return page.render(models=self.models, summary=self.summary, table=self.table(), prompts=prompts)


def _means(metrics: Mapping[str, Values]) -> dict[str, float]:
    return {name: float(torch.as_tensor(values).double().nanmean()) for name, values in metrics.items()}


def _number(value: float | None, sign: str = "") -> str:
    return "no score" if value is None or math.isnan(value) else f"{value:{sign}.3f}"


def _interval(mean: float, margin: float) -> str:
    bounds = "" if math.isnan(margin) else f" [{mean - margin:+.3f}, {mean + margin:+.3f}]"
    return _number(mean, "+") + bounds


def _picture(image: LazyImage) -> str:
    return LazyImage.of(image.thumbnail()).data_url()


def _shown(text: object) -> str:
    """Control characters, which a browser would hide or obey, are written out. Line breaks and tabs stay."""
    return "".join(
        printable(each) if unicodedata.category(each) in ("Cc", "Cs") and each not in "\n\t" else each
        for each in str(text)
    )
