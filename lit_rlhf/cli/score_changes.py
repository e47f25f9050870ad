"""What `lit-rlhf rescore` reports: how new rewards change the scores, and the ranking within each group.

GRPO learns from differences within a group. A fix that changes the scores but not their order teaches much the same.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lit_rlhf.callbacks.round_log import length_correlation
from lit_rlhf.callbacks.sample_logger import as_record, json_line
from lit_rlhf.chat.conversation import prompt_for_display, shown
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.text import printable
from lit_rlhf.metrics import zero_variance_groups
from lit_rlhf.rollout.round import Group

_EXAMPLES = 3
_CHARACTERS_OF_AN_EXAMPLE = 300


class RescoredRound(NamedTuple):
    """The same groups of a round, with their logged and their new scores."""

    number: int
    logged: list[Group]
    new: list[Group]


def describe_changes(rounds: Sequence[RescoredRound]) -> str:
    logged = [group for each in rounds for group in each.logged]
    new = [group for each in rounds for group in each.new]
    lines = ["", "The mean scores, as logged -> new:", *_table_of_means(rounds, logged, new)]
    lines += ["", *_describe_ranking(logged, new), *_describe_failures(new), *_examples(rounds)]
    return "\n".join(map(printable, lines))


def write_changes(rounds: Sequence[RescoredRound], path: Path) -> None:
    """Write a line of JSON for each sample, as in `samples.jsonl`, with its logged scores beside the new ones."""
    with storage.writing(path), path.open("wb") as file:
        for number, logged, new in rounds:
            for place, groups in enumerate(zip(logged, new, strict=True)):
                for before, after in zip(*groups, strict=True):
                    record = {"round": number, "group": place, **as_record(after, lambda image: image.digest)}
                    record |= {"logged_reward": before.score.total, "logged_rewards": before.score.terms}
                    file.write(json_line(record).encode())


# Scores


def _table_of_means(rounds: Sequence[RescoredRound], logged: list[Group], new: list[Group]) -> list[str]:
    names = list(dict.fromkeys(name for group in logged + new for name in group[0].score.terms))
    rows = [["round", "total", *names, "pairs reversed"]]
    for label, before, after in [*rounds, ("all", logged, new)]:
        means = [f"{_mean(before, name)} -> {_mean(after, name)}" for name in (None, *names)]
        pairs = _count_pairs(before, after)
        rows.append([str(label), *means, _share(pairs["reversed"], pairs.total())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]


def _mean(groups: list[Group], name: str | None) -> str:
    """Return one reward's mean, or for None that of the total. It is a dash if there are no such scores."""
    scores = [each.score.terms.get(name) if name else each.score.total for group in groups for each in group]
    given = [score for score in scores if score is not None]
    if not given:
        return "-"
    return f"{fmean(given):.3f}"


def _share(count: float, total: int) -> str:
    if not total:
        return "-"
    return f"{count / total:.0%}"


def _describe_failures(new: list[Group]) -> Iterator[str]:
    samples = list(itertools.chain.from_iterable(new))
    causes: dict[str, list[str]] = {}
    for sample in samples:
        for name, cause in sample.score.failures.items():
            causes.setdefault(name, []).append(cause)
    for name, own in causes.items():
        last_line = own[-1].strip().rpartition("\n")[2]
        yield f"`{name}` failed on {len(own):,} of the {len(samples):,} samples. The last cause: {last_line}"


# Ranking


def _count_pairs(logged: Iterable[Group], new: Iterable[Group]) -> Counter[str]:
    """Count what becomes of the order of every two completions of one group, where both have both scores."""
    counts: Counter[str] = Counter()
    for groups in zip(logged, new, strict=True):
        totals = [(before.score.total, after.score.total) for before, after in zip(*groups, strict=True)]
        scored = [(before, after) for before, after in totals if before is not None and after is not None]
        for (one_before, one_after), (other_before, other_after) in itertools.combinations(scored, 2):
            before = _order(one_before, other_before)
            after = _order(one_after, other_after)
            if before == after:
                counts["same"] += 1
            elif before and after:
                counts["reversed"] += 1
            else:
                counts["equal now" if before else "equal before"] += 1
    return counts


def _order(one: float, other: float) -> int:
    if math.isclose(one, other, rel_tol=1e-7, abs_tol=1e-9):
        return 0
    return 1 if one > other else -1


def _describe_ranking(logged: list[Group], new: list[Group]) -> Iterator[str]:
    pairs = _count_pairs(logged, new)
    total = pairs.total()
    if total:
        yield (
            f"Of the {total:,} pairs of completions within a group, {_share(pairs['same'], total)} keep their order, "
            f"{_share(pairs['reversed'], total)} are reversed, {_share(pairs['equal now'], total)} become equal, and "
            f"{_share(pairs['equal before'], total)} were equal and no longer are."
        )
        shares = [_share(int(zero_variance_groups(groups).sum()), len(groups)) for groups in (logged, new)]
        yield f"Zero-variance groups, which teach nothing: {shares[0]} -> {shares[1]}."
    correlations = [length_correlation(groups) for groups in (logged, new)]
    texts = ["none" if math.isnan(correlation) else f"{correlation:+.2f}" for correlation in correlations]
    if not all(map(math.isnan, correlations)):
        yield f"The correlation of the score with the length: {texts[0]} -> {texts[1]}."


def _examples(rounds: Sequence[RescoredRound]) -> Iterator[str]:
    """Yield the lines that show the groups in which the logged best completion has fallen furthest behind."""
    changes = []
    for number, logged, new in rounds:
        for before, after in zip(logged, new, strict=True):
            old_best = _best(before)
            new_best = _best(after)
            gap = after[new_best].score.rank_key - after[old_best].score.rank_key
            if gap > 0:
                changes.append((gap, number, before, after, old_best, new_best))
    changes.sort(key=lambda change: -change[0])
    if changes:
        yield from ("", f"{len(changes):,} group(s) have another best completion now. The largest changes:")
    for _, number, before, after, old_best, new_best in changes[:_EXAMPLES]:
        yield from ("", f"Round {number}: {_shortened(prompt_for_display(after[0]))}")
        for label, index in (("was best", old_best), ("now best", new_best)):
            scores = f"{_mean([[before[index]]], None)} -> {_mean([[after[index]]], None)}"
            yield f"  {label} ({scores}): {_shortened(shown(after[index]))}"


def _best(group: Group) -> int:
    return max(range(len(group)), key=lambda index: group[index].score.rank_key)


def _shortened(text: str) -> str:
    half = _CHARACTERS_OF_AN_EXAMPLE // 2
    if len(text) > _CHARACTERS_OF_AN_EXAMPLE:
        return f"{text[:half]} [...] {text[-half:]}"
    return text
