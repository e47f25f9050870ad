"""Finds a run's checkpoints, decides which is `last` and which is `best`, and protects them from being overwritten.

Every checkpoint holds `RunMetadata`: the id of its run, the time at which its `fit` started, and its optimizer step.
The store goes by that metadata. It never reads a file's date, because copying a file changes it.

`ckpt_path="last"` is found in three steps, which this file gives in the same order:

1. `CheckpointStore.checkpoints` lists the checkpoints in each `Place` where the run saves, backups included. Where
   other experiments save in the same place, it keeps only those of this experiment.
2. `_latest_checkpoint` picks the latest `fit` of the latest run, and the furthest step of that `fit`. The file need not
   be named `last.ckpt`. One that can be resumed exactly comes first, and one of step 0 comes last.
3. `_damaged_last` looks for an unreadable `last.ckpt` that may be newer still. If there is one, it is the answer, so
   that loading fails and the run does not silently go back to an older step.

`CheckpointStore.last` puts the three together. The rest of the file finds `best`, and then covers writing: a checkpoint
overwrites only earlier steps of the same run, and any other file at its path is backed up first.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.storage import BACKUPS, as_path
from lit_rlhf.checkpoints.trust import drop_remote_code
from lit_rlhf.core.errors import UsageError, require

LAST = "last"
# The name of the last checkpoint when a callback uses `last.ckpt` for a monitored metric, or for weights alone.
LAST_BESIDE_THE_BEST = "last-step"
# This file in an experiment's root has a line for each `fit` that has saved a checkpoint.
_FIT_LOG = "runs.jsonl"
# Lightning writes a numbered file with this prefix each time that SLURM requeues the job.
_REQUEUE_PREFIX = "hpc_ckpt_"

# Checkpoints with their run metadata, which is None if the file cannot be read.
Found = Mapping[Path, RunMetadata | None]


class Place(NamedTuple):
    """A set of folders in which a run saves. A Trainer has one for each `ModelCheckpoint`.

    Attributes:
        folder: The `dirpath`, or else the folder that Lightning chooses from the logger or the `default_root_dir`.
        subfolders: A glob pattern below `folder`, such as `*/checkpoints/` for all versions of a logger.
        names: The glob pattern of a checkpoint's name.
        depth: How many slashes a checkpoint's name may hold.
        is_shared: Whether other experiments may save there too, as in a logger's folder.
    """

    folder: Path
    subfolders: str = ""
    names: str = "[!.]*.ckpt"
    depth: int = 0
    is_shared: bool = False

    def paths(self, name_pattern: str) -> set[Path]:
        """Return the paths in this place, and among its backups, whose names match a glob pattern."""
        paths: set[Path] = set()
        for depth in range(self.depth + 1):
            prefix = self.subfolders + "[!.]*/" * depth
            paths.update(storage.search(self.folder, f"{prefix}{name_pattern}"))
            paths.update(storage.search(self.folder, f"{prefix}{BACKUPS}/*/{name_pattern}"))
        return paths


class CheckpointStore:
    """The checkpoints of one experiment, on a local disk or under any fsspec URL.

    Args:
        root: The experiment's own folder, if it has one. It holds the log of the experiment's `fit` calls, which tells
            its checkpoints from others in a shared place.
        places: Where the experiment saves.
        has_same_settings: Decides whether a checkpoint without run metadata belongs to this experiment.
    """

    def __init__(
        self,
        root: Path | None,
        places: Sequence[Place] = (),
        has_same_settings: Callable[[Path], bool] | None = None,
    ) -> None:
        self.root = root
        self.places = places
        self._has_same_settings = has_same_settings
        self._recorded_start: float | None = None
        self._inherited: dict[Path, RunMetadata] = {}

    # Finding `last`

    def last(self, run: RunMetadata | None = None, found: Found | None = None) -> Path | None:
        """Return the checkpoint that `ckpt_path="last"` stands for, or None if there is none.

        Args:
            run: Consider only the checkpoints of this run. By default, any run of the experiment counts.
            found: The checkpoints to choose from, if the caller has listed them already.
        """
        if found is None:
            found = self.checkpoints()
        if run:
            found = {path: metadata for path, metadata in found.items() if metadata and metadata.run == run.run}
        latest = self._latest_checkpoint(found)
        return self._damaged_last(found, latest) or latest

    def checkpoints(self) -> Found:
        """Return every checkpoint of this experiment with its run metadata. This is step 1 of finding `last`."""
        logged_starts = {fit["started"] for fit in self._logged_fits()}
        found = {}
        for place in self.places:
            for path in sorted(place.paths(place.names)):
                metadata = files.read_metadata(path)
                if not place.is_shared or self._belongs_to_experiment(path, metadata, logged_starts):
                    found[path] = metadata
        return found

    def _belongs_to_experiment(
        self, path: Path, metadata: RunMetadata | None, logged_starts: Collection[float]
    ) -> bool:
        """Return whether a checkpoint in a shared place is one of this experiment's."""
        if metadata and metadata.started and metadata.home:
            # It was saved outside its experiment's root folder. It is ours if our root's log lists the `fit`.
            return metadata.started in logged_starts
        if not self.is_outside(path):
            return True
        if metadata is None or metadata.started or self._has_same_settings is None:
            return False
        return self._has_same_settings(path)  # An early release saved it without run metadata.

    def is_outside(self, path: Path) -> bool:
        """Return whether a checkpoint lies outside the root, as it does under W&B."""
        return self.root is not None and not storage.is_inside(path.parent, self.root)

    def _logged_fits(self) -> list[dict]:
        """Return the lines that `record` wrote. A line that a kill cut short is skipped: its `fit` saved nothing."""
        if self.root is None or not storage.search(self.root, _FIT_LOG):
            return []
        lines = (self.root / _FIT_LOG).read_text("utf-8").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    @staticmethod
    def _latest_checkpoint(found: Found) -> Path | None:
        """Return the readable checkpoint that is furthest along. This is step 2 of finding `last`."""
        readable = {path: metadata for path, metadata in found.items() if metadata}
        trained = {path: metadata for path, metadata in readable.items() if metadata.step}
        candidates = trained or readable  # A checkpoint of step 0 never hides one that has been trained.
        if not candidates:
            return None
        latest_fit = max(candidates.values(), key=lambda metadata: metadata.started)

        def priority(path: Path) -> tuple:
            """Return the criteria in order of importance. Each decides only when those before it are equal."""
            metadata = candidates[path]
            is_of_latest_run = bool(latest_fit.started) and metadata.run == latest_fit.run
            return (
                is_of_latest_run and metadata.resumable,
                metadata.started,
                _logger_version(path),  # This orders the checkpoints that have no run metadata.
                metadata.resumable,
                metadata.step,
                not _is_backup(path),
                path.name.startswith(LAST),
            )

        return max(candidates, key=priority)

    @staticmethod
    def _damaged_last(found: Found, latest: Path | None) -> Path | None:
        """Return an unreadable `last.ckpt` that may be newer than `latest`. This is step 3 of finding `last`.

        Only its path can tell its age: the logger's version, and the counter in a name such as `last-v1.ckpt`.
        """
        unreadable = [path for path, metadata in found.items() if metadata is None and path.name.startswith(LAST)]
        for path in sorted(unreadable, key=_logger_version, reverse=True):
            if _is_backup(path):
                continue
            if latest is not None:
                if path.is_symlink():  # `save_last="link"` was killed between deleting a file and linking again.
                    continue
                if _logger_version(path) < _logger_version(latest) or _name_counter(path) < _name_counter(latest):
                    rank_zero_warn(f"{path} cannot be read, so it was passed over.")
                    continue
            require(path.exists(), f"{path} links to a deleted checkpoint: give `ckpt_path` one beside it.")
            return path
        return None

    # Finding `best`

    def best(self, run: RunMetadata | None = None, monitor: str | None = None) -> Path:
        """Return the best checkpoint over all restarts of a run. By default, that is the latest run."""
        found = self.checkpoints()
        readable = [metadata for metadata in found.values() if metadata]
        ranking = {}
        if readable:
            latest_fit = max(readable, key=lambda metadata: metadata.started)
            ranking = self.ranked(found, run or latest_fit, monitor)
        require(
            ranking,
            "There is no best checkpoint: none was kept for a metric. Train with a `ModelCheckpoint` that has a "
            "`monitor` and a `mode`, such as `val/reward/mean` and `max`.",
        )
        return next(iter(ranking))

    @staticmethod
    def ranked(
        found: Found, run: RunMetadata, monitor: str | None = None, mode: str | None = None
    ) -> dict[Path, float]:
        """Return the checkpoints of a run that were kept for a metric, best first, with their values.

        `monitor` and `mode` default to those that the checkpoints record. Of equal values, the earlier step wins.
        """
        scored = _scored_checkpoints(found, run)
        if not scored:
            return {}
        if not monitor:
            first = next(iter(scored.values()))
            monitor = first.monitor or next(iter(first.scores))
        scored = {path: metadata for path, metadata in scored.items() if monitor in metadata.scores}
        if scored and mode is None:
            latest_fit = max(scored.values(), key=lambda metadata: metadata.started)
            _, mode = latest_fit.scores[monitor]

        values = {}
        for path, metadata in scored.items():
            value, saved_mode = metadata.scores[monitor]
            if saved_mode == mode:
                values[path] = value
        sign = 1 if mode == "min" else -1
        best_first = sorted(values, key=lambda path: (sign * values[path], scored[path].step))
        return {path: values[path] for path in best_first}

    # Overwrite protection

    def commit(self, staged: Path, target: Path, metadata: RunMetadata) -> None:
        """Move a checkpoint that has been written completely to its final path."""
        self.record(metadata, target)
        self.make_room(metadata, target)
        storage.publish(staged, target)

    def record(self, metadata: RunMetadata, target: Path) -> None:
        """Log a `fit` before its first checkpoint is in place, so that every checkpoint has a known owner."""
        if self.root is None or not self.places:
            return
        if not metadata.started or self._recorded_start == metadata.started:
            return
        folder_outside_root = ""
        if metadata.home:
            folder_outside_root = storage.relative(target.parent, self.root)
        line = json.dumps({"run": metadata.run, "started": metadata.started, "away": folder_outside_root})
        fit_log = self.root / _FIT_LOG
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if fit_log.exists():
                line = "\n" + line
            with fit_log.open("a", encoding="utf-8") as file:
                file.write(line)
        except OSError as error:
            if any(place.is_shared for place in self.places):  # Other places do not need the log.
                raise UsageError(f"Cannot write {fit_log}: {error.strerror or error}.") from error
        self._recorded_start = metadata.started

    def make_room(self, metadata: RunMetadata, checkpoint: Path) -> None:
        """Back up whatever is at this path, unless the weights that `metadata` describes may replace it."""
        if not self.may_replace(metadata, checkpoint):
            backup = storage.back_up(checkpoint, files.read_metadata(checkpoint))
            rank_zero_info(f"{checkpoint} held other work, which was moved. To continue that, pass ckpt_path={backup}")

    @staticmethod
    def may_replace(metadata: RunMetadata, checkpoint: Path) -> bool:
        """Return whether nothing is lost if the weights that `metadata` describes overwrite this checkpoint."""
        if checkpoint.is_symlink() or not checkpoint.exists() or storage.is_empty(checkpoint):
            return True
        existing = files.read_metadata(checkpoint)
        if existing is None or existing.home != metadata.home:  # A copy of a run's folder is another experiment.
            return False
        if existing.resumable and not metadata.resumable:
            return False
        return metadata.continues(existing)

    # Cleaning up after a restart

    def inherit(self, found: Found, resumed: RunMetadata, ranked: Collection[Path] = ()) -> None:
        """Note which checkpoints of earlier `fit` calls an uninterrupted run would go on to replace, for `prune`."""
        self._inherited = {}
        for path, metadata in found.items():
            if metadata is None or not metadata.started or _is_backup(path):
                continue
            is_users_copy = not path.is_symlink() and metadata.saved_as not in ("", end_of(path))
            if is_users_copy:
                continue
            is_rolling = metadata.is_rolling or _is_unscored_last(path, metadata)
            if path in ranked or (is_rolling and metadata.started == resumed.started):
                self._inherited[path] = metadata

    def prune(self, metadata: RunMetadata, written: Path, keep: Collection[Path]) -> None:
        """Delete the inherited checkpoints that the one just written continues, so restarts take no more disk."""
        if written.name.startswith(_REQUEUE_PREFIX):
            outdated = set(storage.search(written.parent, f"{_REQUEUE_PREFIX}*.ckpt"))
        elif metadata.is_rolling or metadata.scores:
            outdated = {path for path in self._inherited if path not in keep}
        else:
            return
        written = written.parent.resolve() / written.name
        self._inherited.pop(written, None)
        for path in outdated - {written}:
            if self.may_replace(metadata, path):
                storage.remove(path)
                self._inherited.pop(path, None)

    def unfinished_writes(self) -> set[Path]:
        """Return the partial checkpoints that killed processes have left."""
        paths = set()
        for place in self.places:
            paths |= place.paths(f".{place.names}*.partial")
        return paths

    # Opening a store without a Trainer

    @classmethod
    def of_folder(cls, root: Path) -> Self:
        """Return the store of a run's folder, with the places outside it that its log names."""
        store = cls(root.resolve())
        inside = {path.parent for path in storage.search(root, "**/*.ckpt") if not _is_backup(path)}
        outside = {storage.join(root, fit["away"]) for fit in store._logged_fits() if fit.get("away")}
        places = [Place(folder) for folder in inside]
        places += [Place(folder, depth=2, is_shared=True) for folder in outside]
        store.places = places
        return store

    @classmethod
    def around(cls, checkpoint: Path) -> Self:
        """Return the store of a checkpoint's folder and of its logger's other versions."""
        for folder in checkpoint.absolute().parents[:3]:
            if folder.name == "checkpoints":
                all_versions = Place(folder.parent.parent, "*/checkpoints/", depth=2)
                return cls(None, [Place(folder, depth=2), all_versions])
        return cls(None, [Place(checkpoint.parent, depth=2)])


def locate(name: str | os.PathLike, *, best: bool = False) -> Path:
    """Return the checkpoint that a path stands for. A run's folder stands for its last checkpoint.

    With `best`, return the best checkpoint of that run.
    """
    path = as_path(name)
    is_checkpoint = path.suffix == ".ckpt" or not path.is_dir() or (path / files.SIDE_FILE).exists()
    if is_checkpoint:
        if best:
            return CheckpointStore.around(path).best(RunMetadata.of(files.outline(path)))
        return path
    store = CheckpointStore.of_folder(path)
    last = store.last()
    if last is None:
        raise UsageError(f"{path} is no checkpoint, and holds none.")
    if best:
        return store.best()
    return last


def read_checkpoint(
    path: Path, *, weights_only: bool | None = None, trust_remote_code: bool = False, lazily: bool = False
) -> dict[str, Any]:
    """Return a checkpoint with unsharded weights, for use outside its run. Only the caller can trust its code.

    With `lazily`, its state dict holds a function in place of each weight, which reads it.
    """
    read_weights = files.weight_readers if lazily else files.read_weights
    with storage.downloaded(path) as local:
        checkpoint = files.read(local, weights_only)
        checkpoint["state_dict"] = read_weights(local, checkpoint, weights_only)
    if not trust_remote_code and weights_only is not False:
        drop_remote_code(checkpoint)
    return checkpoint


def end_of(path: Path) -> str:
    """Return the last three parts of a checkpoint's path, which tell the file that the run wrote from a copy of it."""
    return "/".join(storage.located(path).parts[-3:])


def _scored_checkpoints(found: Found, run: RunMetadata) -> dict[Path, RunMetadata]:
    """Return the checkpoints of a run that a `ModelCheckpoint` kept for a metric.

    Those of a branch that the run has left by `rewind` do not count, since a hacked reward may have scored them.
    """
    scored = {}
    for path, metadata in found.items():
        if metadata is None or not metadata.scores or path.is_symlink():
            continue
        predates_run_metadata = run.began_without_metadata and not metadata.started
        is_on_branch = metadata.branch == run.branch or run.continues(metadata)
        if (metadata.run == run.run and is_on_branch) or predates_run_metadata:
            scored[path] = metadata
    return scored


def _is_backup(path: Path) -> bool:
    """Return whether a path has the form `earlier/<label>/<name>`."""
    return path.parts[-3:-2] == (BACKUPS,)


def _is_unscored_last(path: Path, metadata: RunMetadata) -> bool:
    """Return whether a checkpoint is a link, or is named like the last one and was not kept for a metric."""
    if path.is_symlink():
        return True
    return path.stem in (LAST, LAST_BESIDE_THE_BEST) and not metadata.scores


def _logger_version(path: Path) -> int:
    """Return the N of the `version_N` folder that holds a checkpoint, or -1 if there is none."""
    numbers = re.findall(r"/version_(\d+)/", path.as_posix())
    if not numbers:
        return -1
    return int(numbers[-1])


def _name_counter(path: Path) -> int:
    """Return the N of `last-vN.ckpt`, or 0. Lightning adds it when a run finds a `last.ckpt` that is not its own."""
    match = re.search(r"-v(\d+)$", path.stem)
    if match is None:
        return 0
    return int(match[1])
