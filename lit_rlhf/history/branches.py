"""Finds a run's round logs, and joins them into its branches.

Each call of `fit` has a log of its own, which names the `fit` whose checkpoint it went on from. The calls of one run
thus form a tree. A branch is a path through that tree, from the run's start to a `fit` that nothing has continued.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.log_file import FOLDER, SUFFIX, FitRecord, LogReader, Position
from lit_rlhf.checkpoints.settings import UNSTORED, differences
from lit_rlhf.core.errors import UsageError, require


class Leg(NamedTuple):
    """The part of one `fit` that a branch follows. It ends where the branch's next `fit` began."""

    log: LogReader
    stop: Position


@dataclass(frozen=True)
class Branch:
    """One course that a run has taken.

    Attributes:
        number: It counts from 1, which is the run's original course.
        legs: Its calls of `fit`, from the first on.
    """

    number: int
    legs: Sequence[Leg]

    @cached_property
    def logs_by_round(self) -> dict[int, LogReader]:
        """The log that holds each round's samples."""
        logs: dict[int, LogReader] = {}
        for log, stop in self.legs:
            logs |= {number: log for number in log.first_steps if number <= stop.rounds}
        return logs

    @cached_property
    def metrics_by_round(self) -> dict[int, dict[str, float]]:
        """The metrics of each round. If a round was resumed in its middle, those that it logged last count."""
        metrics: dict[int, dict[str, float]] = {}
        for log, stop in self.legs:
            for number, step, values in log.metrics:
                if Position(step, number) <= stop:
                    metrics[number] = metrics.get(number, {}) | values
        return metrics

    def restarts(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first new round of each `fit` but the first, with the settings that it changed."""
        for earlier, later in pairwise(leg.log.fit for leg in self.legs):
            yield Position(*later.start).rounds + 1, changed_settings(earlier, later)

    def shares_rounds_until(self, other: "Branch") -> int:
        """Return the last round that two branches have in common, or 0."""
        shared = (number for number, log in self.logs_by_round.items() if other.logs_by_round.get(number) is log)
        return max(shared, default=0)


class Run:
    """The round logs of one run.

    Args:
        name: A run's `default_root_dir`, a logger's folder in it, or one log. Of several runs, it means the latest.

    Attributes:
        other_runs: The number of further runs that have logs there.
    """

    def __init__(self, name: str | os.PathLike) -> None:
        self.name = os.fspath(name)
        self.path = storage.as_path(name)
        named_paths = _logs_at(self.path)
        named = _read_logs(named_paths)
        with_rounds = [log for log in named if log.first_steps]
        require(with_rounds, f"{self.name} has not logged a round yet.")
        self._latest = max(with_rounds, key=lambda log: log.fit.started)
        run_id = self._latest.fit.metadata.run
        self.other_runs = len({log.fit.metadata.run for log in with_rounds}) - 1

        beside = _read_logs(sorted(_logs_beside(self._latest) - set(named_paths)))
        self.logs = {log.fit.id: log for log in beside + named if log.fit.metadata.run == run_id}
        self.branches = _branches_of(self.logs)

    def branch(self, number: int | None = None) -> Branch:
        """Return a branch by its number, or else the one that was trained last."""
        if number is None:
            through_latest = [each for each in self.branches if any(leg.log is self._latest for leg in each.legs)]
            return min(through_latest, key=lambda each: each.number, default=self.branches[-1])
        require(1 <= number <= len(self.branches), f"There is no branch {number}.\n{self.describe_branches()}")
        return self.branches[number - 1]

    def describe_branches(self) -> str:
        return "\n".join(map(self.describe, self.branches))

    def describe(self, branch: Branch) -> str:
        """Return a sentence on a branch's rounds, and on where it leaves an earlier branch."""
        rounds = branch.logs_by_round
        if not rounds:
            return f"Branch {branch.number} has no round yet."
        text = f"Branch {branch.number} has rounds {min(rounds)} to {max(rounds)}."
        origin = max(self.branches[: branch.number - 1], key=branch.shares_rounds_until, default=None)
        if origin is not None and branch.shares_rounds_until(origin):
            text += f" It leaves branch {origin.number} after round {branch.shares_rounds_until(origin)}."
        if min(rounds) > 1:
            text += " Its earlier rounds were logged elsewhere, or not at all."
        return text

    def notice(self) -> str:
        """Return a sentence on which run was chosen, if the folder holds several. Otherwise it is empty."""
        if not self.other_runs:
            return ""
        return (
            f"{self.name} holds {self.other_runs + 1} runs, and this is the latest. For another, give one of its "
            f"{SUFFIX} files, or the logger's folder that holds it."
        )


def _logs_at(path: Path) -> list[Path]:
    """Return the logs at or below a path. If there are none, raise an error that says why."""
    require(path.exists(), f"There is no run at {path}.")
    if path.suffix == SUFFIX:
        return [path.resolve()]
    require(
        path.is_dir() and path.suffix != ".ckpt",
        f"{path} is not a run's folder. Give the `default_root_dir` of the run, which holds its round log.",
    )
    paths = sorted(storage.search(path, f"**/*{SUFFIX}"))
    if paths:
        return paths
    has_run = any(storage.search(path, pattern) for pattern in ("**/*.ckpt", "**/metrics.csv"))
    require(has_run, f"{path} holds no run that has begun to train. Give the `default_root_dir` of one.")
    raise UsageError(
        f"{path} has no round log, so only its saved checkpoints can be gone back to. Its run is from a release that "
        "kept no such log, or sampled nothing, as in SFT. Or the log was off, as it is with `RoundLog(enabled=False)` "
        "and in a Trainer with no logger and no `default_root_dir`. `lit-rlhf plot` draws the run's curves, and "
        "samples.jsonl has its samples."
    )


def _logs_beside(log: LogReader) -> set[Path]:
    """Return the logs in this one's folder, and in the other versions of the same logger."""
    folder = log.path.parent
    paths = set(storage.search(folder, f"*{SUFFIX}"))
    if log.fit.is_in_a_version and folder.name == FOLDER:
        paths.update(storage.search(folder.parent.parent, f"*/{FOLDER}/*{SUFFIX}"))
    return paths


def _read_logs(paths: Sequence[Path]) -> list[LogReader]:
    logs = [LogReader(path) for path in paths]
    return [log for log in logs if not log.is_empty]


def _branches_of(logs: dict[str, LogReader]) -> list[Branch]:
    paths = []
    for log in logs.values():
        legs = [Leg(log, log.end)]
        while legs[0].log.fit.parent in logs and len(legs) < len(logs):
            first = legs[0].log.fit
            legs.insert(0, Leg(logs[first.parent], Position(*first.start)))
        has_trained = log.end > Position(*log.fit.start)
        if has_trained:
            paths.append(legs)
    ends = [path for path in paths if not any(_continues(other, path) for other in paths)]
    ends.sort(key=_order)
    return [Branch(number, legs) for number, legs in enumerate(ends, 1)]


def _continues(longer: list[Leg], path: list[Leg]) -> bool:
    """Return whether one path goes on from the end of another, or has made up for the rounds that a kill had lost."""
    last = path[-1]
    if len(longer) <= len(path) or longer[len(path) - 1].log is not last.log:
        return False
    if longer[len(path) - 1].stop >= last.stop:
        return True
    restart = longer[len(path)].log.fit
    is_plain_restart = restart.metadata.branch == last.log.fit.metadata.branch
    return is_plain_restart and not changed_settings(last.log.fit, restart) and longer[-1].stop >= last.stop


def _order(path: list[Leg]) -> list[tuple[bool, float]]:
    """Return a key by which a course that was never rewound comes first, and the others follow by their age."""
    key = [(False, path[0].log.fit.started)]
    for earlier, later in pairwise(leg.log.fit for leg in path):
        key.append((earlier.metadata.branch != later.metadata.branch, later.started))
    return key


def changed_settings(earlier: FitRecord, later: FitRecord) -> list[str]:
    """Describe each setting in which two calls of `fit` differ, as a resumed run does in its console."""
    changes = differences(_settings_of(earlier), _settings_of(later))
    if earlier.reward_weights.keys() == later.reward_weights.keys():  # Otherwise the names have said enough.
        before, after = ({"reward": fit.module["settings"].get("reward")} for fit in (earlier, later))
        changes += [change for change in differences(before, after) if UNSTORED not in change]
    before, after = (fit.module["settings"] for fit in (earlier, later))
    if "_instantiator" not in before.keys() | after.keys():  # A config has every setting, and a Python call only some.
        for name in sorted(before.keys() ^ after.keys()):
            changes.append(f"{name} {before.get(name, 'default')} -> {after.get(name, 'default')}")
    return changes


def _settings_of(fit: FitRecord) -> dict[str, Any]:
    """Return a `fit`'s settings by name. The run's length is left out, and the rewards are described by themselves."""
    settings = fit.module["settings"] | fit.data["state"]["settings"] | fit.module["rewards"]
    trainer = {name: value for name, value in fit.trainer["arguments"].items() if not name.startswith("max_")}
    return settings | {"trainer": trainer}


def parse_rounds(text: str, available: Sequence[int]) -> list[int]:
    """Return those of the available rounds that a text such as "5-12", "3,7", "20-" or "all" names."""
    if text.strip() == "all":
        return list(available)
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(-\s*(\d{0,9}))?\s*", part)
        if match is None:
            raise UsageError(f"`rounds` is {text!r}. Give a round, a range such as 5-12, a list of those, or all.")
        first = int(match[1])
        last = first
        if match[2]:
            last = int(match[3] or max(available))
        chosen.update(number for number in available if first <= number <= last)
    require(chosen, f"`rounds` is {text!r}, but the run has rounds {min(available)} to {max(available)}.")
    return sorted(chosen)
