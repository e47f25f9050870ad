"""Where one Trainer's checkpoints are, which of them are its own, and that no other live run writes there."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from filelock import BaseFileLock, FileLock, Timeout
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf.checkpoints import files, finding
from lit_rlhf.checkpoints.settings import changed_settings
from lit_rlhf.checkpoints.stamp import Stamp
from lit_rlhf.errors import UsageError
from lit_rlhf.runtime.patches.lightning import named_version, resolve_checkpoint_names
from lit_rlhf.strategies.ranks import Ranks

_ATTRIBUTE, _GIVEN, _LOCK = "_lit_rlhf_folder", "_lit_rlhf_given_dirpath", ".lit_rlhf.lock"


class RunFolder:
    """It is made before the Trainer's set-up, which overwrites each `dirpath` and each logger's version."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._root = Path(trainer.default_root_dir).resolve()
        self._root_is_given = trainer.default_root_dir != os.getcwd() and "://" not in trainer.default_root_dir
        self._version = trainer.logger and named_version(trainer.logger)
        self._locks: dict[Path, BaseFileLock] = {}
        self._started, self._is_recorded = time.time(), False
        self._run: Stamp | None = None  # the one that this Trainer has trained

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        if _ATTRIBUTE not in vars(trainer):
            vars(trainer)[_ATTRIBUTE] = folder = cls(trainer)
            resolve_checkpoint_names(trainer, folder.resolve)
        for saver in savers(trainer):
            vars(saver).setdefault(_GIVEN, saver.dirpath)
        return vars(trainer)[_ATTRIBUTE]

    def resolve(self, name: str) -> str | None:
        """The path that "last" or "best" stands for."""
        if self.is_left_to_lightning:
            return name
        found = self.checkpoints()
        if name == "best":
            known = getattr(self._trainer.checkpoint_callback, "best_model_path", None)
            is_scored = self._monitor and any(stamp and stamp.scores for stamp in found.values())
            return name if known and not is_scored else str(finding.best(found, self._run, self._monitor))
        found = {path: s for path, s in found.items() if not self._run or (s and s.run == self._run.run)}
        if (path := finding.last(found)) is None and self._trainer.state.fn == "fit":
            rank_zero_info("There is no last.ckpt yet, so the run starts from the beginning.")
            return None
        return name if path is None else str(path)

    def best(self, stamp: Stamp) -> Path:
        """The best checkpoint of the run that `stamp` belongs to."""
        return finding.best(self.checkpoints(), stamp, self._monitor)

    @property
    def _monitor(self) -> str | None:
        return next((saver.monitor for saver in savers(self._trainer) if saver.monitor and saver.save_top_k), None)

    def checkpoints(self) -> finding.Found:
        """Those of this experiment. Where experiments share a logger's folder, `runs.jsonl` tells them apart."""
        starts = {launch["started"] for launch in finding.recorded(self._root)} if self._root_is_given else set()

        def is_own(path: Path, stamp: Stamp | None) -> bool:
            if stamp is None or not stamp.started:  # it does not say whose it is
                return not self._is_away(path) or (stamp is not None and self._has_the_same_settings(path))
            return stamp.started in starts if stamp.home else not self._is_away(path)

        found: dict[Path, Stamp | None] = {}
        for saver in savers(self._trainer):
            scanned = finding.scan(self._folders(saver), saver.FILE_EXTENSION, (saver.filename or "").count("/"))
            found |= {path: s for path, s in scanned.items() if self._dirpath(saver) or is_own(path, s)}
        for other in self._trainer.checkpoint_callbacks:  # Lightning's `OnExceptionCheckpoint`
            if (path := getattr(other, "ckpt_path", None)) and os.path.exists(path):
                found[Path(path)] = files.read_stamp(Path(path))
        return found

    def _has_the_same_settings(self, path: Path) -> bool:
        """`val_sampling` is left out, since it is stored in two ways."""
        module = self._trainer.lightning_module
        changes = changed_settings(files.outline(path), module) if module else []
        if changes := [change for change in changes if not change.startswith("val_sampling")]:
            rank_zero_warn(f"{path} names no run and has other settings ({changes[0]}). To use it, give its path.")
        return not changes

    def _folders(self, saver: ModelCheckpoint) -> Iterator[Path]:
        if dirpath := self._dirpath(saver):
            yield Path(dirpath)
        elif self._trainer.logger is None:
            yield self._root / "checkpoints"
        elif self._version:
            yield self._versions() / self._version / "checkpoints"
        else:
            yield from self._versions().glob("*/checkpoints")

    def _dirpath(self, saver: ModelCheckpoint) -> str | os.PathLike | None:
        """As the user gave it."""
        return getattr(saver, _GIVEN, saver.dirpath)

    def _versions(self) -> Path:
        """The folder in which the logger numbers or names its runs."""
        logger = self._trainer.logger
        assert logger is not None
        return Path(logger.save_dir or self._root, str(logger.name)).resolve()

    def _is_away(self, path: Path) -> bool:
        return self._root_is_given and not path.parent.resolve().is_relative_to(self._root)

    @property
    def _is_local(self) -> bool:
        fallback = getattr(self._trainer.logger, "save_dir", None) or self._trainer.default_root_dir
        return all("://" not in str(self._dirpath(saver) or fallback) for saver in savers(self._trainer))

    @property
    def is_left_to_lightning(self) -> bool:
        """So are remote folders, and whatever a user's own `CheckpointIO` writes."""
        return not self._is_local or type(self._trainer.strategy.checkpoint_io) is not TorchCheckpointIO

    @property
    def _saves(self) -> bool:
        return bool(savers(self._trainer)) and self._is_local and not self._trainer.fast_dev_run  # type: ignore[attr-defined]

    def claim(self) -> None:
        """As a `fit` is set up, before it loads its models. Runs on every rank."""
        self._started, self._is_recorded = time.time(), False
        if not self._saves or not self._root_is_given or all(map(self._dirpath, savers(self._trainer))):
            return
        versions = self._versions() / (self._version or "") if self._trainer.logger else self._root
        self._lock([versions if versions.is_relative_to(self._root) else self._root])

    def claim_dirpaths(self) -> None:
        """Once the Trainer has settled each `dirpath`. Runs on every rank."""
        if self._saves:
            self._lock([Path(saver.dirpath).resolve() for saver in savers(self._trainer) if saver.dirpath])

    def _lock(self, folders: list[Path]) -> None:
        with Ranks.of(self._trainer).sharing_errors():
            for folder in set(folders) - self._locks.keys() if self._trainer.is_global_zero else ():
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    lock = FileLock(folder / _LOCK, timeout=0, thread_local=False)
                    lock.acquire()
                except Timeout:
                    raise UsageError(
                        f"Another run is training in {folder}. Wait for it to end, or give this one a "
                        "`default_root_dir`, and any `dirpath`, of its own."
                    ) from None
                except OSError as error:
                    raise UsageError(f"Cannot write checkpoints in {folder}: {error.strerror}.") from error
                self._locks[folder] = lock

    def release(self) -> None:
        while self._locks:
            folder, lock = self._locks.popitem()
            (folder / _LOCK).unlink(missing_ok=True)
            lock.release()

    def begin(self, stamp: Stamp) -> None:
        """As training starts, from the weights that `stamp` describes. Runs on every rank."""
        trainer = self._trainer
        if not self._saves or self.is_left_to_lightning:
            return
        found, run = trainer.strategy.broadcast((self.checkpoints() if trainer.is_global_zero else {}, stamp))
        self._run = run
        trained = {path: each for path, each in found.items() if each and each.step}
        # The clocks of two nodes may differ, and this `fit` must still count as the latest.
        self._started = max([self._started, *(each.started + 0.001 for each in trained.values())])
        if not stamp.step and (earlier := finding.last(trained)):
            rank_zero_info(
                f"This is a new run. The folder holds an earlier one at step {trained[earlier].step}, which is kept; "
                f"to continue that one, stop now and pass ckpt_path={earlier}. Should this run need that name, "
                "a line will say where the file has moved."
            )
        for saver in savers(trainer):
            if saver.monitor and saver.save_top_k:
                # A name that Lightning remembers may hold another run's checkpoint by now.
                saver.best_k_models = {p: v for p, v in saver.best_k_models.items() if not found.get(Path(p))}
                _restore_ranking(saver, finding.ranked(found, run, saver.monitor), trainer.strategy.root_device)

    def stamp(self, stamp: Stamp, target: str | Path, *, resumable: bool = True) -> Stamp:
        """For the checkpoint that is about to be written to `target`."""
        scores = {
            saver.monitor: (float(saver.best_k_models[str(target)]), saver.mode)
            for saver in savers(self._trainer)
            if saver.monitor and str(target) in saver.best_k_models
        }
        home = str(self._root) if self._is_away(Path(target)) else ""
        placed = replace(stamp, started=self._started, home=home, resumable=resumable)
        return replace(placed, scores=scores, monitor=self._monitor or "")

    def record(self, stamp: Stamp, target: Path) -> None:
        """Before the first checkpoint of a `fit` is in place, so that none is ever without an owner."""
        if self._root_is_given and self._locks and not self._is_recorded:
            away = stamp.home and os.path.relpath(target.parent.resolve(), self._root)  # the project may be moved
            line = {"run": stamp.run, "started": stamp.started, "away": away}
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                with (self._root / finding.RECORD).open("a", encoding="utf-8") as file:
                    file.write(f"\n{json.dumps(line)}" if file.tell() else json.dumps(line))
            except OSError as error:
                if not all(map(self._dirpath, savers(self._trainer))):  # a `dirpath` is found without the record
                    raise UsageError(f"Cannot write {self._root / finding.RECORD}: {error.strerror}.") from error
            self._is_recorded = True


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def _restore_ranking(saver: ModelCheckpoint, ranking: dict[Path, float], device: torch.device) -> None:
    """Lightning forgets its best checkpoints when the logger opens a new version, and misses any saved after `last`."""
    known = {path: value for path, value in saver.best_k_models.items() if os.path.exists(path)}
    known |= {str(path): torch.tensor(value, device=device) for path, value in ranking.items()}
    paths = sorted(known, key=lambda path: float(known[path]), reverse=saver.mode == "max")
    if paths := paths[: saver.save_top_k if saver.save_top_k > 0 else None]:
        saver.best_k_models = {path: known[path] for path in paths}
        saver.best_model_path, saver.best_model_score = paths[0], known[paths[0]]
        saver.kth_best_model_path, saver.kth_value = paths[-1], known[paths[-1]]
