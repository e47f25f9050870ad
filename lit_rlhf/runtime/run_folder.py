"""Ties a Trainer's checkpoint callbacks and logger to the `CheckpointStore` of its run.

A "saver" is one of the Trainer's `ModelCheckpoint` callbacks.
"""

import glob
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf._patches.lightning import (
    is_resolving_checkpoint_names,
    named_version,
    requested_checkpoint,
    requested_weights_only,
    resolving_checkpoint_names,
    teardown_stack,
)
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.locks import FolderLocks
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.settings import changed_settings
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.checkpoints.store import (
    LAST,
    LAST_BESIDE_THE_BEST,
    CheckpointStore,
    Found,
    Place,
    end_of,
    read_checkpoint,
)
from lit_rlhf.core.errors import require
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import shards_weights, zero_stage

_ATTRIBUTE = "_lit_rlhf_folder"


class RunFolder:
    """Knows where a Trainer saves, what `ckpt_path="last"` and `"best"` stand for, and which folders the run locks.

    It is made before the Trainer's set-up, which overwrites each saver's `dirpath` and each logger's version. The
    Trainer keeps it after a run, because `save_checkpoint`, `export(best=True)` and the next run need what it knows.

    Attributes:
        started: When the `fit` in progress began. It tells that `fit`'s checkpoints from all others.
        is_restart: Whether that `fit` goes on from wherever its run had got to, and not from a file that was named.
        leaves_last_behind: Whether it goes on from an earlier state of the run than the one that `last` stands for.
        saved_steps: The step that each checkpoint of that `fit` holds, if it can be resumed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._root = as_path(trainer.default_root_dir).resolve()
        is_root_given = trainer.default_root_dir != os.getcwd()
        self._store = CheckpointStore(self._root if is_root_given else None, (), self._has_same_settings)
        self._named_version = None
        if trainer.logger:
            self._named_version = named_version(trainer.logger)
        self._given_dirpaths: dict[ModelCheckpoint, str | Path | None] = {}
        self._locks = FolderLocks()
        self._trained_run: RunMetadata | None = None
        self._requested_name: object = None  # This is `ckpt_path` as the user gave it.
        self._trusts_its_files = False
        self.started = time.time()
        self.is_restart = False
        self.leaves_last_behind = False
        self.saved_steps: dict[Path, int] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """Return the Trainer's `RunFolder`. The first call of a run has it resolve that run's `ckpt_path`."""
        if _ATTRIBUTE not in vars(trainer):
            vars(trainer)[_ATTRIBUTE] = cls(trainer)
        folder = vars(trainer)[_ATTRIBUTE]
        folder.follow_trainer()
        return folder

    def follow_trainer(self) -> None:
        """Note the `dirpath` of any new saver, and resolve checkpoint names until the current run ends."""
        trainer = self._trainer
        for saver in savers(trainer):
            self._given_dirpaths.setdefault(saver, saver.dirpath)
        if trainer.state.status == "running" and not is_resolving_checkpoint_names(trainer):
            teardown_stack(trainer).enter_context(resolving_checkpoint_names(trainer, self.resolve))

    # Where the checkpoints are

    @property
    def store(self) -> CheckpointStore:
        """The run's store. Its places are worked out on each use, because some callbacks are added late."""
        places = [self._place_of(saver) for saver in savers(self._trainer)]
        if self._trainer.checkpoint_callbacks and not places:
            places.append(Place(self._root / "checkpoints"))
        for callback in self._trainer.checkpoint_callbacks:
            ckpt_path = getattr(callback, "ckpt_path", None)  # Lightning's `OnExceptionCheckpoint` has one.
            if ckpt_path:
                path = as_path(ckpt_path)
                places.append(Place(path.parent, names=glob.escape(path.name)))
        self._store.places = list(dict.fromkeys(places))
        return self._store

    @property
    def has_root(self) -> bool:
        """Whether the user gave a `default_root_dir`. Without one, other experiments may share the working folder."""
        return self._store.root is not None

    def _place_of(self, saver: ModelCheckpoint) -> Place:
        """Return where a saver's checkpoints are, including those under the logger's earlier versions."""
        names = f"[!.]*{saver.FILE_EXTENSION}"
        depth = (saver.filename or "").count("/")
        place = Place(self._root / "checkpoints", names=names, depth=depth, is_shared=True)
        dirpath = self._given_dirpaths.get(saver, saver.dirpath)
        if dirpath:
            return place._replace(folder=as_path(dirpath), is_shared=False)
        logger = self._trainer.logger
        if logger is None:
            return place
        versions = as_path(logger.save_dir or self._root) / str(logger.name)
        if self._named_version:
            return place._replace(folder=versions / self._named_version / "checkpoints")
        return place._replace(folder=versions, subfolders="*/checkpoints/")

    def _has_same_settings(self, path: Path) -> bool:
        """Return whether a checkpoint without run metadata has the module's settings, and warn if it has not."""
        module = self._trainer.lightning_module
        if not module:
            return True
        changes = changed_settings(files.outline(path), module)
        changes = [change for change in changes if not change.startswith("val_sampling")]  # It is stored in two ways.
        if changes:
            rank_zero_warn(f"{path} names no run and has other settings ({changes[0]}). To use it, give its path.")
        return not changes

    # `last` and `best`

    def resolve(self, ckpt_path: object) -> object:
        """Return the path that `ckpt_path` stands for, or None to start anew. Other values are left to Lightning."""
        self._requested_name = ckpt_path
        if ckpt_path == "best":
            is_known_to_lightning = getattr(self._trainer.checkpoint_callback, "best_model_path", None)
            if self._has_scored_checkpoints() or not is_known_to_lightning:
                return str(self.store.best(self._trained_run, self.monitor))
        elif ckpt_path == "last":
            path = self.store.last(self._trained_run)
            if path:
                return str(path)
            if self._trainer.state.fn == "fit":
                rank_zero_info("There is no last.ckpt yet, so the run starts from the beginning.")
                return None
        return ckpt_path

    def _has_scored_checkpoints(self) -> bool:
        if not self.monitor:
            return False
        return any(metadata and metadata.scores for metadata in self.store.checkpoints().values())

    def read_best(self, run: RunMetadata) -> dict[str, Any]:
        """Return a run's best checkpoint, read lazily. One that this `fit` wrote may hold what its callbacks saved."""
        path = self.store.best(run, self.monitor)
        is_trusted = self._trusts_its_files or RunMetadata.of(files.outline(path)).started == self.started
        return read_checkpoint(path, weights_only=not is_trusted, lazily=True)

    @property
    def monitor(self) -> str | None:
        """The metric by which the best checkpoint is chosen."""
        for saver in savers(self._trainer):
            if keeps_the_best(saver):
                return saver.monitor
        return None

    @property
    def saves(self) -> bool:
        """Whether checkpointing is on."""
        if self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            return False
        return not all(_is_switched_off(callback) for callback in self._trainer.checkpoint_callbacks)

    @property
    def resumes_from_last(self) -> bool:
        """Whether the same command, started again, goes on from the last checkpoint that this run saves."""
        return self.saves and self._requested_name == "last"

    @property
    def keeper_of_last(self) -> ModelCheckpoint | None:
        """The saver that keeps a `last.ckpt` that can be resumed, if there is one."""
        resumable = [saver for saver in savers(self._trainer) if not saver.save_weights_only]
        for saver in resumable:
            if _is_named_last(saver):
                return saver
        for saver in resumable:
            if saver.save_last:
                return saver
        return None

    def last_path(self, name: str | None = None) -> str:
        """Return where this run's last checkpoint goes, or a checkpoint of another `name` beside it."""
        all_savers = savers(self._trainer)
        if not all_savers:
            return str(self._root / "checkpoints" / f"{name or LAST}.ckpt")
        keeper = self.keeper_of_last
        saver = keeper or all_savers[0]
        folder = str(saver.dirpath or self._trainer.default_root_dir)
        if name is None:
            path_in_use = _last_path_in_use(keeper)
            if path_in_use and os.path.dirname(path_in_use) == folder:
                return path_in_use
            name = saver.CHECKPOINT_NAME_LAST
            if saver.filename == LAST_BESIDE_THE_BEST or any(map(_takes_the_name_last, all_savers)):
                name = LAST_BESIDE_THE_BEST
        return os.path.join(folder, name + saver.FILE_EXTENSION)

    # Locking the folders

    def claim(self) -> None:
        """Check and lock the run's folders, before a `fit` loads its models. It runs on every rank."""
        self.started = time.time()
        self.saved_steps = {}
        self._trusts_its_files = requested_weights_only() is False
        self.is_restart = self._requested_name in (None, "last", "hpc")
        if not self.saves:
            return
        places = self.store.places
        for place in places:
            self._require_usable(place.folder)
        # Runs with versions of their own may share a logger's folder, but two may not continue the same run.
        folders = [place.folder for place in places if not place.subfolders]
        if self._requested_name == "last":
            folders += self._folders_of_continued_run(places)
        self._lock(folders)

    def _folders_of_continued_run(self, places: Sequence[Place]) -> list[Path]:
        """Return the folders to lock so that no second process continues the same run from `last`."""
        folders = []
        for place in places:
            if not (place.subfolders and self._store.root):
                continue
            if storage.is_inside(place.folder, self._root):
                folders.append(place.folder)
            else:
                folders.append(self._root)
        resumed_path = requested_checkpoint()
        if resumed_path:
            folders.append(as_path(resumed_path).parent)
        return folders

    def _require_usable(self, folder: Path) -> None:
        """Refuse a remote folder that the strategy cannot write to, or whose URL holds credentials."""
        if not storage.is_remote(folder):
            return
        require(
            not zero_stage(self._trainer) and not shards_weights(self._trainer),
            f"DeepSpeed and FSDP2 save a folder of shards, which cannot be written to {folder}. Give the "
            "`ModelCheckpoint` a `dirpath` on a disk that all nodes share.",
        )
        require(
            without_secrets(str(folder)) == str(folder),
            f"{without_secrets(str(folder))} holds credentials, and checkpoints record their folder. Put the "
            "credentials in the environment, or in fsspec's config.",
        )

    def claim_dirpaths(self) -> None:
        """Lock the savers' folders, once the Trainer has settled each `dirpath`. It runs on every rank."""
        if self.saves:
            self._lock([as_path(saver.dirpath) for saver in savers(self._trainer) if saver.dirpath])

    def _lock(self, folders: list[Path]) -> None:
        with Ranks.of(self._trainer).sharing_errors():
            if self._trainer.is_global_zero:
                self._locks.claim(folder.resolve() for folder in folders)

    def release(self) -> None:
        """Unlock the run's folders."""
        self._locks.release()

    # Training

    def begin(self, metadata: RunMetadata) -> None:
        """Take stock of the folder as training starts from the weights of `metadata`. It runs on every rank."""
        trainer = self._trainer
        self.leaves_last_behind = False
        if not self.saves:
            return
        checkpoints: Found = {}
        if trainer.is_global_zero:
            checkpoints = self.store.checkpoints()
        checkpoints, run, started = trainer.strategy.broadcast((checkpoints, metadata, self.started))
        self._trained_run = run
        trained = {path: saved for path, saved in checkpoints.items() if saved and saved.step}
        # The clocks of two nodes may differ, and this `fit` must still count as the latest.
        self.started = max([started, *(saved.started + 0.001 for saved in trained.values())])
        if not metadata.step:
            earlier = self.store.last(found=trained)
            if earlier:
                _report_earlier_run(earlier, trained[earlier].step)
        elif not self.is_restart:
            latest = self.store.last(run, found=trained)
            self.leaves_last_behind = latest is not None and not run.continues(trained[latest])
        for saver in savers(trainer):
            if keeps_the_best(saver):
                _restore_ranking(saver, checkpoints, run, trainer.strategy.root_device)
        is_continued = self.is_restart and metadata.step
        self.store.inherit(checkpoints if is_continued else {}, run, self.ranked_paths)
        if trainer.is_global_zero:
            self._remove_unfinished_writes()

    def _remove_unfinished_writes(self) -> None:
        """Remove the temporary files of saves that were killed, unless another process may still be writing them."""
        for staged in self.store.unfinished_writes():
            if storage.is_remote(staged) and not self.is_restart:
                continue  # A remote folder has no lock that would show whether it is in use.
            with suppress(OSError):  # The file may be another user's.
                if self._locks.try_to_lock(staged.parent):
                    storage.remove(staged)

    @property
    def ranked_paths(self) -> set[Path]:
        """The checkpoints that a saver keeps for their scores."""
        paths: set[Path] = set()
        for saver in savers(self._trainer):
            paths.update(storage.located(path) for path in saver.best_k_models)
        return paths

    def run_metadata(self, metadata: RunMetadata, target: str | Path, *, resumable: bool = True) -> RunMetadata:
        """Return the run metadata of the checkpoint that is about to be written to `target`."""
        name = str(target)
        scores = {}
        for saver in savers(self._trainer):
            if saver.monitor and name in saver.best_k_models:
                scores[saver.monitor] = (float(saver.best_k_models[name]), saver.mode)
        home = ""
        if self._store.is_outside(as_path(target)):
            home = str(self._root)
        return replace(
            metadata,
            started=self.started,
            home=home,
            resumable=resumable,
            is_rolling=name in self._rolling_paths() and not scores,
            saved_as=end_of(as_path(target)),
            scores=scores,
            monitor=self.monitor or "",
        )

    def _rolling_paths(self) -> list[str]:
        """Return the paths of the checkpoints that are kept only until a later step is saved."""
        paths = []
        if self.saves:
            paths.append(self.last_path())
        for saver in savers(self._trainer):
            paths.append(saver.last_model_path)
            if not saver.monitor and saver.save_top_k == 1:
                paths.append(saver.best_model_path)
        return paths


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    """Return the Trainer's `ModelCheckpoint` callbacks."""
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def keeps_the_best(saver: ModelCheckpoint) -> bool:
    """Return whether a saver keeps checkpoints by a metric."""
    return bool(saver.monitor and saver.save_top_k)


def saver_of_every_round(monitors: list[ModelCheckpoint]) -> ModelCheckpoint:
    """Return a saver that keeps the last checkpoint, beside these savers that keep the best."""
    filename = LAST
    if any(saver.save_last or _takes_the_name_last(saver) for saver in monitors):
        filename = LAST_BESIDE_THE_BEST
    dirpath = None
    every_n_epochs = None
    if monitors:
        dirpath = monitors[0].dirpath
        every_n_epochs = monitors[0].every_n_epochs or 1
    return ModelCheckpoint(
        dirpath,
        filename,
        every_n_epochs=every_n_epochs,
        save_on_train_epoch_end=True,  # Otherwise it would wait for a validation.
        enable_version_counter=False,
    )


def _is_switched_off(callback: Checkpoint) -> bool:
    return isinstance(callback, ModelCheckpoint) and not (callback.save_top_k or callback.save_last)


def _is_named_last(saver: ModelCheckpoint) -> bool:
    """Return whether a saver's `filename` holds the last checkpoint. With a `monitor`, it would hold the best."""
    return not saver.monitor and saver.filename in (saver.CHECKPOINT_NAME_LAST, LAST_BESIDE_THE_BEST)


def _takes_the_name_last(saver: ModelCheckpoint) -> bool:
    """Return whether a saver uses `last.ckpt` for something other than the last state that can be resumed."""
    is_named_last = saver.filename == saver.CHECKPOINT_NAME_LAST
    if saver.save_weights_only:
        return is_named_last or bool(saver.save_last)
    return is_named_last and bool(saver.monitor)


def _last_path_in_use(keeper: ModelCheckpoint | None) -> str:
    """Return the path under which a saver has saved its last checkpoint, or an empty string."""
    if keeper is None:
        return ""
    if not keeper.last_model_path and _is_named_last(keeper):
        return keeper.best_model_path
    return keeper.last_model_path


def _report_earlier_run(path: Path, step: int) -> None:
    rank_zero_info(
        f"This is a new run. The folder holds an earlier one at step {step}, which is kept; to continue that one, stop "
        f"now and pass ckpt_path={path}. If this run saves under that name, the old file moves to earlier/."
    )


def _restore_ranking(saver: ModelCheckpoint, checkpoints: Found, run: RunMetadata, device: torch.device) -> None:
    """Rebuild a saver's list of best checkpoints from the files.

    Lightning forgets that list when the logger opens a new version, and it misses any file saved after `last`.
    """
    scores = {}
    for path, score in saver.best_k_models.items():
        # A file that has run metadata speaks for itself, since its name may hold another run's checkpoint by now.
        if not checkpoints.get(storage.located(path)) and as_path(path).exists():
            scores[path] = score
    for ranked_path, value in CheckpointStore.ranked(checkpoints, run, saver.monitor, saver.mode).items():
        scores[str(ranked_path)] = torch.tensor(value, device=device)
    paths = sorted(scores, key=lambda path: float(scores[path]), reverse=saver.mode == "max")
    if saver.save_top_k > 0:
        paths = paths[: saver.save_top_k]
    saver.best_k_models = {path: scores[path] for path in paths}
    if paths:
        saver.best_model_path = paths[0]
        saver.best_model_score = scores[paths[0]]
        saver.kth_best_model_path = paths[-1]
        saver.kth_value = scores[paths[-1]]
