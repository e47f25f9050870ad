"""What a policy scores on held-out prompts, and how that differs between two policies or over several seeds."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

SHOWN = 6


@dataclass
class Evidence:
    scores: dict[str, list[float]]  # one for each prompt
    samples: list[Any]  # the first of each prompt


def gather(module: Any, prompts: list[Any]) -> Evidence:
    """Every call under one seed draws the same random numbers."""
    groups = module.roll_out(prompts, key=("val",), held_out=True).groups
    scores = defaultdict(list)
    for group in groups:
        for name in group[0].score.terms:
            scores[name].append(statistics.fmean(sample.score.terms[name] or 0.0 for sample in group))
        if "random_seat" in group[0].prompt.columns:
            for name, value in _game_against_random(group).items():
                scores[name].append(value)
        for name, values in module.measured_metrics([group]).items():
            scores[name].append(float(values.mean()))
        scores["tokens"].append(statistics.fmean(sample.trajectory.num_chosen for sample in group))
    if module.scorer.names:
        greedy = replace(module.val_sampling, temperature=0.0)
        for (sample,) in module.roll_out(prompts, key=("val",), sampling=greedy, group_size=1).groups:
            for name, term in sample.score.terms.items():
                scores[f"{name}, greedy"].append(term or 0.0)
    return Evidence(scores, [group[0] for group in groups])


def _game_against_random(group: list[Any]) -> dict[str, float]:
    """The shares of games that the policy won and lost, over both seats and at its own."""
    outcomes = [sample.score.total for sample in group]
    won = statistics.fmean(outcome > 0 for outcome in outcomes)
    lost = statistics.fmean(outcome < 0 for outcome in outcomes)
    seat = 1 - group[0].prompt.columns["random_seat"]
    return {"lost": lost, f"won at seat {seat}": won, f"lost at seat {seat}": lost}


def _written(sample: Any) -> object:
    if sample.branches is not None and not sample.score.by_role:
        return sample.turns.result
    if sample.branches is not None:
        turns = [turn for branch in sample.branches for turn in branch["messages"]]
        return [turn["content"] for turn in turns if turn["role"] == "assistant"]
    if sample.turns:
        return [turn.get("tool_calls") or turn["content"] for turn in sample.turns.messages]
    return sample.text


def show_samples(before: Evidence, after: Evidence) -> None:
    for old, new in zip(before.samples[:SHOWN], after.samples[:SHOWN], strict=True):
        asked = old.prompt.text[-100:] if old.branches is None else dict(old.prompt.columns)
        print(f"{asked!r}\n    before {_written(old)!r}\n    after  {_written(new)!r}")


def compare(runs: list[tuple[Evidence, Evidence]]) -> None:
    """Means over the seeds. The error is the standard error of the change, over the prompts."""
    for name in runs[0][0].scores:
        before, after = (
            [statistics.fmean(each) for each in zip(*(run[side].scores[name] for run in runs), strict=True)]
            for side in (0, 1)
        )
        changes = [new - old for old, new in zip(before, after, strict=True)]
        error = statistics.stdev(changes) / len(changes) ** 0.5
        means = f"{statistics.fmean(before):.3f} -> {statistics.fmean(after):.3f} (+- {error:.3f})"
        by_seed = ", ".join(f"{statistics.fmean(new.scores[name]):.3f}" for _, new in runs)
        print(f"{name}: {means}, {len(changes)} prompts" + f"; by seed {by_seed}" * (len(runs) > 1), flush=True)
