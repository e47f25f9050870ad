"""Where a run's checkpoints are, which is `last` and which `best`, and what may be overwritten.

Every decision goes by what the files hold, since copying changes their dates. A write replaces only a state that it
continues. Anything else in its way is backed up first.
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
LAST_BESIDE_THE_BEST = "last-step"  # where a callback uses `last.ckpt` for a monitored metric, or for weights alone
_RECORD = "runs.jsonl"  # in a run's root: a line for each `fit` that has saved a checkpoint
_REQUEUED = "hpc_ckpt_"  # Lightning numbers one such file for each time that SLURM requeues the job

Found = Mapping[Path, RunMetadata | None]  # None for a checkpoint that cannot be read


class Place(NamedTuple):
    """Folders in which a run saves.

    Attributes:
        subfolders: A pattern below `folder`, such as `*/checkpoints/` for all versions of a logger.
        names: The pattern of a checkpoint's name.
        depth: How many slashes a checkpoint's name may hold.
        is_shared: Whether other experiments may save there too, as in a logger's folder.
    """

    folder: Path
    subfolders: str = ""
    names: str = "[!.]*.ckpt"
    depth: int = 0
    is_shared: bool = False

    def paths(self, name: str) -> set[Path]:
        levels = [self.subfolders + "[!.]*/" * level for level in range(self.depth + 1)]
        patterns = [f"{level}{backups}{name}" for level in levels for backups in ("", f"{BACKUPS}/*/")]
        return {path for pattern in patterns for path in storage.search(self.folder, pattern)}


class CheckpointStore:
    """The checkpoints of one experiment, on a local disk or under any fsspec URL.

    Args:
        root: The experiment's own folder, if it has one. Its record of runs tells them from others in a shared place.
        places: Where to look.
        has_same_settings: Decides whether a checkpoint that names no run belongs to this experiment.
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

    @classmethod
    def of_folder(cls, root: Path) -> Self:
        """Return the store of a run's folder, without its Trainer."""
        store = cls(root.resolve())
        inside = {path.parent for path in storage.search(root, "**/*.ckpt") if not _is_backup(path)}
        outside = {storage.join(root, launch["away"]) for launch in store._records() if launch.get("away")}
        store.places = [*map(Place, inside), *(Place(folder, depth=2, is_shared=True) for folder in outside)]
        return store

    @classmethod
    def around(cls, checkpoint: Path) -> Self:
        """Return the store of a checkpoint's folder and of its logger's other versions."""
        folder = next((each for each in checkpoint.absolute().parents[:3] if each.name == "checkpoints"), None)
        if folder is None:
            return cls(None, [Place(checkpoint.parent, depth=2)])
        return cls(None, [Place(folder, depth=2), Place(folder.parent.parent, "*/checkpoints/", depth=2)])

    # Finding

    def checkpoints(self) -> Found:
        starts = {launch["started"] for launch in self._records()}
        found = {}
        for place in self.places:
            for path in sorted(place.paths(place.names)):
                metadata = files.read_metadata(path)
                if not place.is_shared or self._is_own(path, metadata, starts):
                    found[path] = metadata
        return found

    def _is_own(self, path: Path, metadata: RunMetadata | None, starts: Collection[float]) -> bool:
        if metadata and metadata.started:
            return metadata.started in starts if metadata.home else not self.is_outside(path)
        if not self.is_outside(path):
            return True
        return bool(metadata and self._has_same_settings and self._has_same_settings(path))

    def is_outside(self, path: Path) -> bool:
        """Return whether a checkpoint lies outside the root, as under W&B."""
        return self.root is not None and not storage.is_inside(path.parent, self.root)

    def last(self, run: RunMetadata | None = None, found: Found | None = None) -> Path | None:
        """Return the furthest step of the latest `fit`, of this run or of any.

        If the last checkpoint is unreadable, return that one, so that loading it fails.
        """
        found = self.checkpoints() if found is None else found
        if run:
            found = {path: metadata for path, metadata in found.items() if metadata and metadata.run == run.run}
        newest = _newest({path: metadata for path, metadata in found.items() if metadata})
        unreadable = [path for path, metadata in found.items() if metadata is None and path.name.startswith(LAST)]
        for path in sorted(unreadable, key=_version, reverse=True):
            if _is_backup(path):
                continue
            if path.is_symlink() and newest:  # `save_last="link"` was killed between deleting a file and relinking
                continue
            if newest is None or (_version(path) >= _version(newest) and _counter(newest) <= _counter(path)):
                require(path.exists(), f"{path} links to a deleted checkpoint: give `ckpt_path` one beside it.")
                return path
            rank_zero_warn(f"{path} cannot be read, so it was passed over.")
        return newest

    def best(self, run: RunMetadata | None = None, monitor: str | None = None) -> Path:
        """Return the best checkpoint over all restarts of a run. By default, that is the latest run."""
        found = self.checkpoints()
        latest = max(filter(None, found.values()), key=lambda metadata: metadata.started, default=None)
        candidates = self.ranked(found, run or latest, monitor) if latest else {}
        require(
            candidates,
            "There is no best checkpoint: none was kept for a metric. Train with a `ModelCheckpoint` that has a "
            "`monitor` and a `mode`, such as `val/reward/mean` and `max`.",
        )
        return next(iter(candidates))

    @staticmethod
    def ranked(
        found: Found, run: RunMetadata, monitor: str | None = None, mode: str | None = None
    ) -> dict[Path, float]:
        """Return the checkpoints of a run that were kept for a metric, best first, with their values."""
        scored = {
            path: metadata
            for path, metadata in found.items()
            if metadata and metadata.scores and not path.is_symlink()
            if metadata.run == run.run or (run.lacks_a_start and not metadata.started)
        }
        monitor = monitor or next((metadata.monitor or next(iter(metadata.scores)) for metadata in scored.values()), "")
        scored = {path: metadata for path, metadata in scored.items() if monitor in metadata.scores}
        if scored and mode is None:
            mode = max(scored.values(), key=lambda metadata: metadata.started).scores[monitor][1]
        values = {path: each.scores[monitor][0] for path, each in scored.items() if each.scores[monitor][1] == mode}
        sign = 1 if mode == "min" else -1
        return dict(sorted(values.items(), key=lambda entry: (sign * entry[1], scored[entry[0]].step)))

    # Writing

    @staticmethod
    def may_replace(metadata: RunMetadata, checkpoint: Path) -> bool:
        """Return whether nothing is lost if the weights that `metadata` describes take this checkpoint's place."""
        if checkpoint.is_symlink() or not checkpoint.exists() or storage.is_empty(checkpoint):
            return True
        found = files.read_metadata(checkpoint)
        if found is None or found.home != metadata.home:  # a copy of a run's folder is another experiment
            return False
        return metadata.continues(found) and (metadata.resumable or not found.resumable)

    def make_room(self, metadata: RunMetadata, checkpoint: Path) -> None:
        """Back up whatever is at this path, unless the weights that `metadata` describes may replace it."""
        if not self.may_replace(metadata, checkpoint):
            backup = storage.back_up(checkpoint, files.read_metadata(checkpoint))
            rank_zero_info(f"{checkpoint} held other work, which was moved. To continue that, pass ckpt_path={backup}")

    def commit(self, staged: Path, target: Path, metadata: RunMetadata) -> None:
        """Put a checkpoint that is whole in its place."""
        self.record(metadata, target)
        self.make_room(metadata, target)
        storage.publish(staged, target)

    def record(self, metadata: RunMetadata, target: Path) -> None:
        """Note a `fit` before its first checkpoint is in place, so that none is ever without an owner."""
        is_needed = any(place.is_shared for place in self.places)
        if self.root is None or not metadata.started or self._recorded_start == metadata.started or not self.places:
            return
        away = metadata.home and storage.relative(target.parent, self.root)
        line = json.dumps({"run": metadata.run, "started": metadata.started, "away": away})
        record = self.root / _RECORD
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            separator = "\n" if record.exists() else ""
            with record.open("a", encoding="utf-8") as file:
                file.write(separator + line)
        except OSError as error:
            if is_needed:
                raise UsageError(f"Cannot write {record}: {error.strerror or error}.") from error
        self._recorded_start = metadata.started

    def _records(self) -> list[dict]:
        """A line that a kill cut short is passed over: its `fit` had saved nothing."""
        if self.root is None or not storage.search(self.root, _RECORD):
            return []
        lines = (self.root / _RECORD).read_text("utf-8").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    # Restarts

    def inherit(self, found: Found, resumed: RunMetadata, ranked: Collection[Path] = ()) -> None:
        """Take over those checkpoints of earlier starts which an unbroken run would go on to replace."""
        self._inherited = {}
        for path, metadata in found.items():
            if metadata is None or not metadata.started or _is_backup(path):
                continue
            is_own_name = path.is_symlink() or metadata.saved_as in ("", end_of(path))
            is_rolling = metadata.started == resumed.started and (metadata.is_rolling or _is_plain_last(path, metadata))
            if is_own_name and (is_rolling or path in ranked):
                self._inherited[path] = metadata

    def prune(self, metadata: RunMetadata, written: Path, keep: Collection[Path]) -> None:
        """Delete the inherited checkpoints that the one just written continues, so restarts take no more disk."""
        if written.name.startswith(_REQUEUED):
            outdated = set(storage.search(written.parent, f"{_REQUEUED}*.ckpt"))
        elif metadata.is_rolling or metadata.scores:
            outdated = {path for path in self._inherited if path not in keep}
        else:
            return
        self._inherited.pop(written.parent.resolve() / written.name, None)
        for path in outdated - {written.parent.resolve() / written.name}:
            if self.may_replace(metadata, path):
                storage.remove(path)
                self._inherited.pop(path, None)

    def unfinished_writes(self) -> set[Path]:
        """Return what kills have left of checkpoints that were being written."""
        return {path for place in self.places for path in place.paths(f".{place.names}*.partial")}


def _newest(readable: Mapping[Path, RunMetadata]) -> Path | None:
    """Of the latest run, a checkpoint that can be resumed comes before one that cannot."""
    trained = {path: metadata for path, metadata in readable.items() if metadata.step}
    readable = trained or readable
    latest = max(readable.values(), key=lambda metadata: metadata.started, default=None)

    def progress(path: Path) -> tuple:
        metadata = readable[path]
        resumes_latest_run = bool(latest and latest.started) and metadata.run == latest.run and metadata.resumable  # type: ignore[union-attr]
        age = (metadata.started, _version(path), metadata.resumable, metadata.step)
        return resumes_latest_run, *age, not _is_backup(path), path.name.startswith(LAST)

    return max(readable, key=progress, default=None)


def end_of(path: Path) -> str:
    """Return the part of a checkpoint's path by which a copy is told from the file that the run wrote."""
    return "/".join(storage.located(path).parts[-3:])


def _is_backup(path: Path) -> bool:
    return path.parts[-3:-2] == (BACKUPS,)


def _is_plain_last(path: Path, metadata: RunMetadata) -> bool:
    return path.is_symlink() or (path.stem in (LAST, LAST_BESIDE_THE_BEST) and not metadata.scores)


def _counter(path: Path) -> int:
    """Lightning writes `last-v1.ckpt` when a run finds a `last.ckpt` that is not its own."""
    number = re.search(r"-v(\d+)$", path.stem)
    return int(number[1]) if number else 0


def _version(path: Path) -> int:
    numbers = re.findall(r"/version_(\d+)/", path.as_posix())
    return int(numbers[-1]) if numbers else -1


def locate(name: str | os.PathLike, *, best: bool = False) -> Path:
    """Return the checkpoint that a checkpoint's path or a run's folder stands for."""
    path = as_path(name)
    if path.suffix == ".ckpt" or not path.is_dir() or (path / files.SIDE_FILE).exists():
        return CheckpointStore.around(path).best(RunMetadata.of(files.outline(path))) if best else path
    store = CheckpointStore.of_folder(path)
    last = store.last()
    if last is None:
        raise UsageError(f"{path} is no checkpoint, and holds none.")
    return store.best() if best else last


def read_checkpoint(path: Path, *, weights_only: bool | None = None, trust_remote_code: bool = False) -> dict[str, Any]:
    """Return a checkpoint with its whole weights, for use outside its run. Only the caller can grant it trust."""
    with storage.downloaded(path) as local:
        checkpoint = files.read(local, weights_only)
        checkpoint["state_dict"] = files.read_weights(local, checkpoint, weights_only)
    if not trust_remote_code and weights_only is not False:
        drop_remote_code(checkpoint)
    return checkpoint
