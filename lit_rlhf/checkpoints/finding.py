"""The last and the best of some checkpoints. Both go by what the files hold, since copying changes their dates."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.safekeeping import ASIDE
from lit_rlhf.checkpoints.stamp import Stamp
from lit_rlhf.errors import UsageError, require

RECORD = "runs.jsonl"  # in a run's `default_root_dir`: a line for each `fit` that has saved a checkpoint
Found = Mapping[Path, Stamp | None]  # None for one that cannot be read


def scan(folders: Iterable[Path], suffix: str = ".ckpt", depth: int = 0) -> dict[Path, Stamp | None]:
    """The checkpoints in these folders, with those that were put aside. Each slash in a `filename` adds `depth`."""
    levels = ["[!.]*/" * level for level in range(depth + 1)]
    patterns = [f"{level}{place}[!.]*{suffix}" for level in levels for place in ("", f"{ASIDE}/*/")]
    paths = {path for folder in folders for pattern in patterns for path in folder.resolve().glob(pattern)}
    return {path: files.read_stamp(path) for path in sorted(paths)}


def last(found: Found) -> Path | None:
    """The furthest step of the latest `fit`. If its last checkpoint is unreadable, that one, so that loading fails."""
    readable = {path: stamp for path, stamp in found.items() if stamp}

    def progress(path: Path) -> tuple:
        stamp, is_last = readable[path], path.name.startswith("last")
        return stamp.started, _version(path), stamp.resumable, stamp.step, ASIDE not in path.parts[-3:], is_last

    newest = max(readable, key=progress, default=None)
    for path in sorted(found.keys() - readable.keys(), key=_version, reverse=True):
        if not path.name.startswith("last") or ASIDE in path.parts[-3:-2]:
            continue
        if path.is_symlink() and newest:  # `save_last="link"` was killed between deleting a file and moving the link
            continue
        if newest is None or (_version(path) >= _version(newest) and not _is_successor(newest, path)):
            require(path.exists(), f"{path} links to a deleted checkpoint: give `ckpt_path` one beside it.")
            return path
        rank_zero_warn(f"{path} cannot be read, so it was passed over.")
    return newest


def _is_successor(readable: Path, unreadable: Path) -> bool:
    """Lightning writes `last-v1.ckpt` when a run finds a `last.ckpt` that is not its own."""
    numbers = [re.search(r"-v(\d+)$", path.stem) for path in (readable, unreadable)]
    return int(numbers[0][1] if numbers[0] else 0) > int(numbers[1][1] if numbers[1] else 0)


def _version(path: Path) -> int:
    numbers = re.findall(r"/version_(\d+)/", path.as_posix())
    return int(numbers[-1]) if numbers else -1


def ranked(found: Found, run: Stamp, monitor: str | None = None) -> dict[Path, float]:
    """The checkpoints of a run that were kept for a metric, best first, with their values."""
    scored = {
        path: stamp
        for path, stamp in found.items()
        if stamp and stamp.scores and not path.is_symlink()
        if stamp.run == run.run or (run.lacks_a_start and not stamp.started)
    }
    monitor = monitor or next((stamp.monitor or next(iter(stamp.scores)) for stamp in scored.values()), "")
    entries = [(path, stamp.step, *stamp.scores[monitor]) for path, stamp in scored.items() if monitor in stamp.scores]
    entries.sort(key=lambda entry: (entry[2] if entry[3] == "min" else -entry[2], entry[1]))
    return {path: value for path, _, value, _ in entries}


def best(found: Found, run: Stamp | None = None, monitor: str | None = None) -> Path:
    """Over all restarts of a run; by default, of the latest one."""
    latest = max(filter(None, found.values()), key=lambda stamp: stamp.started, default=None)
    candidates = ranked(found, run or latest, monitor) if latest else {}
    require(
        candidates,
        "There is no best checkpoint: none was kept for a metric. Train with a `ModelCheckpoint` that has a `monitor` "
        "and a `mode`, such as `val/reward/mean` and `max`.",
    )
    return next(iter(candidates))


def recorded(root: Path) -> list[dict]:
    """A line that a kill cut short is passed over: its `fit` had saved nothing."""
    text = (root / RECORD).read_text("utf-8") if (root / RECORD).is_file() else ""
    return [json.loads(line) for line in text.splitlines() if line.startswith("{") and line.endswith("}")]


def locate(path: Path, *, want_best: bool = False) -> Path:
    """From a checkpoint or a run's folder to the checkpoint that is meant."""
    if not path.is_dir() or (path / files.SIDE_FILE).exists() or path.suffix == ".ckpt":
        if not want_best:
            return path
        home = next((each for each in path.absolute().parents[:3] if each.name == "checkpoints"), path.parent)
        versions = home.parent.parent.glob("*/checkpoints") if home.name == "checkpoints" else ()
        return best(scan([home, *versions], depth=2), Stamp.of(files.outline(path)))
    launches = recorded(path)
    starts = {launch["started"] for launch in launches}
    inside = scan({each.parent for each in path.rglob("*.ckpt") if ASIDE not in each.parts[-3:-2]})
    away = scan((path / launch["away"] for launch in launches if launch.get("away")), depth=2)
    found = inside | {each: stamp for each, stamp in away.items() if stamp and stamp.started in starts}
    if (chosen := best(found) if want_best and found else last(found)) is None:
        raise UsageError(f"{path} is no checkpoint, and holds none.")
    return chosen
