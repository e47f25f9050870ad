"""`rewind` rebuilds the checkpoint that a run had after any round. It plans the replays that `replay.py` runs."""

import glob
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import Callback

from lit_rlhf._patches.console import without_trainer_messages
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.format import data_part, lit_rlhf_part
from lit_rlhf.checkpoints.log_file import STATE_KEY, LogReader, Position
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.store import CheckpointStore, end_of
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.text import printable_lines
from lit_rlhf.history.branches import Branch, Leg, Run
from lit_rlhf.history.replay import Comparison, Replay, count_devices
from lit_rlhf.history.stand_ins import Supplies, require_buildable
from lit_rlhf.runtime.averaging import describe_averaging

_METRIC_LABELS = {
    "loss/total": "loss",
    "optimizer/grad_norm": "gradient norm",
    "policy/entropy": "entropy",
    "kl/reference": "KL",
}


class _Saved(NamedTuple):
    """A checkpoint that can be resumed. `fit_id` is empty if the `fit` that saved it kept no log."""

    path: Path
    fit_id: str
    position: Position
    metadata: RunMetadata


def rewind(
    run: str | os.PathLike,
    *,
    round: int,
    output: str | os.PathLike,
    branch: int | None = None,
    module_class: type[OnPolicyModule] | None = None,
    callbacks: Sequence[Callback] = (),
    allow: Collection[str] = (),
    trust_remote_code: bool = False,
    weights_only: bool | None = None,
    **arguments: object,
) -> dict[str, float]:
    """Rebuild the checkpoint that a run had after some round, by repeating its updates on the logged samples.

    It samples nothing, reads no data, and calls no reward, tool or agent. Further keywords are the module's arguments
    that a log cannot store, such as a `policy` that was given as an object, with the weights that it had at first.

    Args:
        run: The run's `default_root_dir`.
        round: The number of rounds that the checkpoint has been trained for.
        output: The checkpoint to write.
        branch: The branch to follow, as `inspect` numbers them. By default it is the one that was trained last.
        module_class: The run's module, if it cannot be imported by its name.
        callbacks: Those of the run's callbacks that changed its weights or settings, or whose state is needed.
        allow: Modules, classes and functions that the log may name beside ours, by import path.
        trust_remote_code: Run the code of a model or tokenizer that the run itself trusted.
        weights_only: False trusts the log and the checkpoints with everything, which includes running their code.

    Returns:
        For each metric that was checked, the largest difference between the log and the replay. It is 0 if it is exact.
    """
    require_count("round", round, minimum=0)
    require(round, "Round 0 is the untrained `policy`. To start from there, run `fit` without `ckpt_path`.")
    target = storage.as_path(output)
    require(target.suffix == ".ckpt", f"`output` is {output}. Give a name that ends in .ckpt.")
    supplies = Supplies(
        module_class=module_class,
        arguments=arguments,
        callbacks=callbacks,
        allow=[allow] if isinstance(allow, str) else allow,
        trust_remote_code=trust_remote_code,
        weights_only=weights_only,
    )
    logs = Run(run)
    course = logs.branch(branch)
    legs = _legs_to_round(logs, course, round)
    start, legs_to_repeat = _nearest_start(legs, _saved_checkpoints(logs))
    for leg in legs_to_repeat:
        _require_repeatable(leg, start, supplies)
    with storage.writing(target):
        storage.require_writable(target.parent)

    if logs.notice():
        print(logs.notice())
    if branch is None and len(logs.branches) > 1:
        print(f"Following branch {course.number}, which was trained last. `--branch` chooses another.")
        print(printable_lines(logs.describe_branches()))
    last = legs[-1]
    branch_name = f"{last.log.fit.id} at step {last.stop.step}"
    comparisons = []
    backups = _backups_of(target)
    if legs_to_repeat:
        first_round = start.position.rounds if start else 0
        origin = start.path if start else "the start"
        print(f"Repeating the updates of rounds {min(first_round + 1, round)} to {round}, from {origin}.", flush=True)
        queue = _rounds_sampled_in_advance(course, last)
        comparisons = _repeat(legs_to_repeat, start, target, supplies, queue, branch_name)
        print(*_report(comparisons), *_omissions(last, queue, supplies), sep="\n")
    else:
        assert start is not None
        print(f"The run saved this round itself, as {start.path}.")
        with without_trainer_messages():
            _copy(start.path, target, branch_name, weights_only)
    for backup in _backups_of(target) - backups:
        print(f"{output} held other work, which is now {backup}.")
    print(f"Wrote the state after round {round} to {output}. To go on from there, give it to `fit` as `ckpt_path`.")
    return {name: worst.difference for name, worst in _largest_differences(comparisons).items()}


# Planning


def _legs_to_round(run: Run, branch: Branch, number: int) -> list[Leg]:
    """Return the branch's legs up to the last optimizer step of a round."""
    for index, (log, stop) in enumerate(branch.legs):
        end = _end_of_round(log, number)
        if end is not None and end <= stop:
            return [*branch.legs[:index], Leg(log, end)]
    if number in branch.logs_by_round:
        raise UsageError(f"Round {number} has been sampled, but its updates did not finish. Give an earlier round.")
    choice = " `--branch` chooses another." if len(run.branches) > 1 else ""
    raise UsageError(f"Branch {branch.number} has no round {number}.{choice}\n{run.describe_branches()}")


def _end_of_round(log: LogReader, number: int) -> Position | None:
    """Return the position at which a round ends in a `fit`, if that has a part in it and goes on for long enough."""
    fit = log.fit
    start = Position(*fit.start)
    began = log.first_steps.get(number)
    if number == start.rounds:
        began = fit.round_began
        if began is None:
            return start
    if began is None:
        return None
    settings = fit.data["state"]["settings"]
    return Position(began + settings["updates_per_round"] * settings["epochs_per_round"], number)


def _saved_checkpoints(run: Run) -> list[_Saved]:
    """Return the checkpoints in the run's folders, and those that its calls of `fit` were given."""
    folders = {log.path.parent.parent for log in run.logs.values()}
    if run.path.is_dir():
        folders.add(run.path)
    paths = {storage.as_path(log.fit.checkpoint) for log in run.logs.values() if log.fit.checkpoint}
    for folder in folders:
        paths.update(CheckpointStore.of_folder(folder).checkpoints())
    saved = []
    for path in sorted(paths, key=str):
        outline = files.outline_if_readable(path)
        data_state = outline and data_part(outline)
        if not outline or not data_state or "rounds" not in data_state:
            continue
        metadata = RunMetadata.of(outline)
        if metadata.resumable:
            fit_id = outline.get("callbacks", {}).get(STATE_KEY, {}).get("fit", "")
            saved.append(_Saved(path, fit_id, Position(outline["global_step"], data_state["rounds"]), metadata))
    return saved


def _nearest_start(legs: list[Leg], saved: list[_Saved]) -> tuple[_Saved | None, list[Leg]]:
    """Return the latest checkpoint on these legs, or None for the run's start, and the legs that lead on from it."""
    for index, (log, stop) in reversed(list(enumerate(legs))):
        own = [each for each in saved if each.fit_id == log.fit.id and each.position <= stop]
        if own:
            nearest = max(own, key=lambda each: each.position)
            return nearest, legs[index + (nearest.position == stop) :]
    first = legs[0].log.fit
    start = Position(*first.start)
    if start == (0, 0):
        return None, legs
    for each in saved:
        if each.position == start and each.metadata.lineage == first.metadata.lineage:
            return each, legs
    raise UsageError(
        f"The round log begins after round {start.rounds}, and the checkpoint that the run had then is gone"
        f"{f' from {first.checkpoint}' if first.checkpoint else ''}. Put it into the run's folder. Or, if the earlier "
        "rounds were logged in another folder, give a folder that holds both."
    )


def _require_repeatable(leg: Leg, start: _Saved | None, supplies: Supplies) -> None:
    """Refuse what would make a leg's replay fail, before any other leg takes time."""
    log = leg.log
    require_buildable(log.fit, supplies)
    count_devices(log.fit)
    averaging = log.fit.trainer["averaging"]
    given = describe_averaging(supplies.callbacks)
    require(
        given == averaging,
        f"The run averaged its weights with {' and '.join(averaging) or 'no callback'}, and `callbacks` has "
        f"{' and '.join(given) or 'none'}. A checkpoint holds that average, so give the same callback.",
    )
    first = Position(*log.fit.start).rounds
    if start:
        first = max(first, start.position.rounds)
    for number in range(first + 1, leg.stop.rounds + 1):
        require(number in log.first_steps, f"{log.path} is cut short, and lacks round {number}.")


def _rounds_sampled_in_advance(branch: Branch, last: Leg) -> list[tuple[LogReader, int]]:
    """Return the rounds that the queue held at a leg's end. They are the next ones that earlier weights sampled."""
    logs = [leg.log for leg in branch.legs]
    logs = logs[logs.index(last.log) :]  # A round that a stop left in the queue may have been logged after the resume.
    queue: list[tuple[LogReader, int]] = []
    while True:
        number = last.stop.rounds + 1 + len(queue)
        log = next((each for each in logs if each.has_samples_of(number)), None)
        if log is None or log.round(number, with_tokens=False).samples.version >= last.stop.step:
            return queue
        queue.append((log, number))


# Rebuilding


def _repeat(
    legs: list[Leg],
    start: _Saved | None,
    target: Path,
    supplies: Supplies,
    queue: list[tuple[LogReader, int]],
    branch_name: str,
) -> list[Comparison]:
    """Replay each leg from the checkpoint that the one before it has saved, just as the run resumed."""
    comparisons: list[Comparison] = []
    checkpoint = start.path if start else None
    beside_target = None if storage.is_remote(target) else target.parent  # A checkpoint may be too large for /tmp.
    with tempfile.TemporaryDirectory(prefix=".rewind-", dir=beside_target) as scratch:
        for index, (log, stop) in enumerate(legs):
            replay = Replay(
                log=log,
                checkpoint=checkpoint,
                is_from_start=index > 0 or start is None or start.fit_id != log.fit.id,
                stop=stop,
                output=Path(scratch, f"leg-{index}"),
                has_drifted=any(comparison.difference for comparison in comparisons),
                supplies=supplies,
            )
            if index == len(legs) - 1:
                replay = replace(replay, output=target, queue=queue, branch=branch_name)
            comparisons += replay.run()
            storage.remove(Path(scratch, f"leg-{index - 1}"))
            checkpoint = replay.output
    return comparisons


def _copy(source: Path, target: Path, branch_name: str, weights_only: bool | None) -> None:
    """Copy a checkpoint, and mark it as the start of a branch."""
    staged = storage.staging_path(target)
    with storage.downloaded(source) as local, storage.writing(target, staged):
        checkpoint = files.read(local, weights_only)
        metadata = replace(
            RunMetadata.of(checkpoint), branch=branch_name, is_rolling=False, scores={}, saved_as=end_of(target)
        )
        lit_rlhf_part(checkpoint)["run"] = dict(vars(metadata))
        storage.remove(staged)
        main_file = staged
        if local.is_dir():
            require(not storage.is_remote(target), f"A folder of shards cannot be written to {target}.")
            shutil.copytree(local, staged)
            main_file = staged / files.SIDE_FILE
        with main_file.open("wb") as file:
            torch.save(checkpoint, file)
        CheckpointStore(None).commit(staged, target, metadata)


# Reporting


def _backups_of(target: Path) -> set[Path]:
    return set(storage.search(target.parent, f"{storage.BACKUPS}/*/{glob.escape(target.name)}"))


def _largest_differences(comparisons: list[Comparison]) -> dict[str, Comparison]:
    largest = {}
    for comparison in sorted(comparisons, key=lambda comparison: comparison.difference):
        largest[comparison.name] = comparison
    return largest


def _report(comparisons: list[Comparison]) -> Iterator[str]:
    """Yield the lines that say how closely the replay repeated the logged metrics."""
    rounds = {comparison.round for comparison in comparisons}
    largest = _largest_differences(comparisons)
    labels = {name: label for name, label in _METRIC_LABELS.items() if name in largest}
    drifted = [comparison.round for comparison in comparisons if comparison.difference]
    if not labels:
        yield "The log has no metrics of these updates, so the replay could not be checked."
    elif not drifted:
        yield f"In all {len(rounds)} round(s), these equal the logged values exactly: {', '.join(labels.values())}."
    else:
        yield (
            f"From round {min(drifted)} on, the replay differs from the log, as rounding on a GPU or on another "
            "machine makes it. The largest differences:"
        )
        for name, label in labels.items():
            worst = largest[name]
            yield f"  {label}: {worst.difference:.2g}, in round {worst.round}, where it was {worst.logged:.4g}"


def _omissions(last: Leg, queue: list[tuple[LogReader, int]], supplies: Supplies) -> Iterator[str]:
    """Yield a line for each thing that the run's own checkpoint would have had, and the rebuilt one lacks."""
    fit = last.log.fit
    given = {type(callback).__name__ for callback in supplies.callbacks}
    absent = [name for name in fit.trainer["callbacks_with_state"] if name not in given]
    if absent:
        yield f"{', '.join(absent)} took no part in the replay, and will start afresh from this checkpoint."
    missing = fit.data["state"]["settings"]["rounds_ahead"] - len(queue)
    if missing > 0:
        yield f"{missing} round(s) that were sampled in advance are not in the log. `fit` will sample them anew."
    log, number = queue[-1] if queue else (last.log, last.stop.rounds)
    conditions = fit.conditions
    if log.has_samples_of(number):
        conditions = log.round(number, with_tokens=False).record.conditions
    if conditions["reward_states"] is None:
        yield "The state of the rewards was too large to log, so they will start afresh from this checkpoint."
