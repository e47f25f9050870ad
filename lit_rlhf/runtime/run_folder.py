"""Ties a Trainer's checkpoint callbacks and logger to the `CheckpointStore` of its run."""

import glob
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf._patches.lightning import (
    named_version,
    requested_checkpoint,
    requested_weights_only,
    resolve_checkpoint_names,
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
from lit_rlhf.distributed.sharding import shards_weights
from lit_rlhf.distributed.strategy import zero_stage

_ATTRIBUTE = "_lit_rlhf_folder"
_GIVEN_DIRPATH = "_lit_rlhf_given_dirpath"


class RunFolder:
    """It is made before the Trainer's set-up, which overwrites each `dirpath` and each logger's version.

    Attributes:
        started: When the `fit` in progress began. It tells that `fit`'s checkpoints from all others.
        is_restart: Whether that `fit` goes on from wherever its run had got to, and not from a file that was named.
        saved_steps: The step that each checkpoint of that `fit` holds, if it can be resumed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._root = as_path(trainer.default_root_dir).resolve()
        is_root_given = trainer.default_root_dir != os.getcwd()
        self._store = CheckpointStore(self._root if is_root_given else None, (), self._has_same_settings)
        self._version = trainer.logger and named_version(trainer.logger)
        self._locks = FolderLocks()
        self._run: RunMetadata | None = None  # the one that this Trainer has trained
        self._requested_name: object = None
        self._trusts_its_files = False
        self.started = time.time()
        self.is_restart = False
        self.saved_steps: dict[Path, int] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        if _ATTRIBUTE not in vars(trainer):
            vars(trainer)[_ATTRIBUTE] = folder = cls(trainer)
            resolve_checkpoint_names(trainer, folder.resolve)
        for saver in savers(trainer):
            vars(saver).setdefault(_GIVEN_DIRPATH, saver.dirpath)
        return vars(trainer)[_ATTRIBUTE]

    @property
    def store(self) -> CheckpointStore:
        """Its places follow the Trainer's callbacks, to which some are added late."""
        places = [self._place_of(saver) for saver in savers(self._trainer)]
        if self._trainer.checkpoint_callbacks and not places:
            places.append(Place(self._root / "checkpoints"))
        for other in self._trainer.checkpoint_callbacks:
            if path := getattr(other, "ckpt_path", None):  # Lightning's `OnExceptionCheckpoint`
                places.append(Place(as_path(path).parent, names=glob.escape(as_path(path).name)))
        self._store.places = list(dict.fromkeys(places))
        return self._store

    def _place_of(self, saver: ModelCheckpoint) -> Place:
        names = f"[!.]*{saver.FILE_EXTENSION}"
        place = Place(self._root / "checkpoints", names=names, depth=(saver.filename or "").count("/"), is_shared=True)
        logger = self._trainer.logger
        if dirpath := getattr(saver, _GIVEN_DIRPATH, saver.dirpath):
            return place._replace(folder=as_path(dirpath), is_shared=False)
        if logger is None:
            return place
        versions = as_path(logger.save_dir or self._root) / str(logger.name)
        if self._version:
            return place._replace(folder=versions / self._version / "checkpoints")
        return place._replace(folder=versions, subfolders="*/checkpoints/")

    def _has_same_settings(self, path: Path) -> bool:
        """`val_sampling` is left out, since it is stored in two ways."""
        module = self._trainer.lightning_module
        changes = changed_settings(files.outline(path), module) if module else []
        if changes := [change for change in changes if not change.startswith("val_sampling")]:
            rank_zero_warn(f"{path} names no run and has other settings ({changes[0]}). To use it, give its path.")
        return not changes

    def resolve(self, ckpt_path: object) -> object:
        """Return the path that `ckpt_path` stands for, or None to start anew. Other values are left to Lightning."""
        self._requested_name = ckpt_path
        if ckpt_path == "best":
            is_scored = self.monitor and any(
                metadata and metadata.scores for metadata in self.store.checkpoints().values()
            )
            is_known_to_lightning = getattr(self._trainer.checkpoint_callback, "best_model_path", None)
            if is_scored or not is_known_to_lightning:
                return str(self.store.best(self._run, self.monitor))
        elif ckpt_path == "last":
            if path := self.store.last(self._run):
                return str(path)
            if self._trainer.state.fn == "fit":
                rank_zero_info("There is no last.ckpt yet, so the run starts from the beginning.")
                return None
        return ckpt_path

    def read_best(self, run: RunMetadata) -> dict[str, Any]:
        """Return a run's best checkpoint. One that this `fit` wrote may hold whatever its callbacks saved."""
        path = self.store.best(run, self.monitor)
        is_trusted = self._trusts_its_files or RunMetadata.of(files.outline(path)).started == self.started
        return read_checkpoint(path, weights_only=not is_trusted)

    @property
    def monitor(self) -> str | None:
        """The metric by which the best checkpoint is chosen."""
        return next((saver.monitor for saver in savers(self._trainer) if saver.monitor and saver.save_top_k), None)

    @property
    def saves(self) -> bool:
        """Whether checkpointing is on."""
        callbacks = self._trainer.checkpoint_callbacks
        is_off = all(
            isinstance(each, ModelCheckpoint) and not (each.save_top_k or each.save_last) for each in callbacks
        )
        return not is_off and not self._trainer.fast_dev_run  # type: ignore[attr-defined]

    @property
    def keeper_of_last(self) -> ModelCheckpoint | None:
        """The callback that keeps a `last.ckpt`. One with a `monitor` and that `filename` keeps the best."""
        whole = [saver for saver in savers(self._trainer) if not saver.save_weights_only]
        keepers = [*filter(_is_named_last, whole), *(saver for saver in whole if saver.save_last)]
        return keepers[0] if keepers else None

    def last_path(self, name: str | None = None) -> str:
        """Return where this run's last checkpoint goes, or a checkpoint of another `name` beside it."""
        keeper = self.keeper_of_last
        saver = keeper or next(iter(savers(self._trainer)), None)
        if saver is None:
            return str(self._root / "checkpoints" / f"{name or LAST}.ckpt")
        folder = str(saver.dirpath or self._trainer.default_root_dir)
        if name is None:
            in_use = keeper and (keeper.last_model_path or (_is_named_last(keeper) and keeper.best_model_path))
            if in_use and os.path.dirname(in_use) == folder:
                return in_use
            is_taken = saver.filename == LAST_BESIDE_THE_BEST or any(map(_takes_the_name, savers(self._trainer)))
            name = LAST_BESIDE_THE_BEST if is_taken else saver.CHECKPOINT_NAME_LAST
        return os.path.join(folder, name + saver.FILE_EXTENSION)

    def claim(self) -> None:
        """Refuse folders that cannot be used, before a `fit` loads its models. Runs on every rank."""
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
            for place in places:
                if place.subfolders and self._store.root:
                    folders.append(place.folder if storage.is_inside(place.folder, self._root) else self._root)
            if resumed := requested_checkpoint():
                folders.append(as_path(resumed).parent)
        self._lock(folders)

    def _require_usable(self, folder: Path) -> None:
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
        """Lock the folders, once the Trainer has settled each `dirpath`. Runs on every rank."""
        if self.saves:
            self._lock([as_path(saver.dirpath) for saver in savers(self._trainer) if saver.dirpath])

    def _lock(self, folders: list[Path]) -> None:
        with Ranks.of(self._trainer).sharing_errors():
            if self._trainer.is_global_zero:
                self._locks.claim(folder.resolve() for folder in folders)

    def release(self) -> None:
        self._locks.release()

    def begin(self, metadata: RunMetadata) -> None:
        """Start training from the weights that `metadata` describes. Runs on every rank."""
        trainer = self._trainer
        if not self.saves:
            return
        own_view = (self.store.checkpoints() if trainer.is_global_zero else {}, metadata, self.started)
        found, run, started = trainer.strategy.broadcast(own_view)
        self._run = run
        trained = {path: each for path, each in found.items() if each and each.step}
        # The clocks of two nodes may differ, and this `fit` must still count as the latest.
        self.started = max([started, *(each.started + 0.001 for each in trained.values())])
        if not metadata.step and (earlier := self.store.last(found=trained)):
            rank_zero_info(
                f"This is a new run. The folder holds an earlier one at step {trained[earlier].step}, which is kept; "
                f"to continue that one, stop now and pass ckpt_path={earlier}. If this run saves under that name, "
                "the old file moves to earlier/."
            )
        for saver in savers(trainer):
            if saver.monitor and saver.save_top_k:
                _restore_ranking(saver, found, run, trainer.strategy.root_device)
        self.store.inherit(found if self.is_restart and metadata.step else {}, run, self.ranked_paths)
        if trainer.is_global_zero:
            self._remove_unfinished_writes()

    def _remove_unfinished_writes(self) -> None:
        for staged in self.store.unfinished_writes():
            is_known_to_be_idle = self.is_restart if storage.is_remote(staged) else True
            with suppress(OSError):  # it may be another user's
                if is_known_to_be_idle and self._locks.try_to_lock(staged.parent):
                    storage.remove(staged)

    @property
    def ranked_paths(self) -> set[Path]:
        """The checkpoints that a callback keeps for their scores."""
        return {storage.located(path) for saver in savers(self._trainer) for path in saver.best_k_models}

    def run_metadata(self, metadata: RunMetadata, target: str | Path, *, resumable: bool = True) -> RunMetadata:
        """Return the run metadata of the checkpoint that is about to be written to `target`."""
        name = str(target)
        scores = {
            saver.monitor: (float(saver.best_k_models[name]), saver.mode)
            for saver in savers(self._trainer)
            if saver.monitor and name in saver.best_k_models
        }
        rolling = [self.last_path()] if self.saves else []
        for saver in savers(self._trainer):
            rolling.append(saver.last_model_path)
            if not saver.monitor and saver.save_top_k == 1:
                rolling.append(saver.best_model_path)
        return replace(
            metadata,
            started=self.started,
            home=str(self._root) if self._store.is_outside(as_path(target)) else "",
            resumable=resumable,
            is_rolling=name in rolling and not scores,
            saved_as=end_of(as_path(target)),
            scores=scores,
            monitor=self.monitor or "",
        )


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def saver_of_every_round(monitors: list[ModelCheckpoint]) -> ModelCheckpoint:
    """Return a callback that keeps the last checkpoint beside those that keep the best."""
    is_taken = any(each.save_last or _takes_the_name(each) for each in monitors)
    return ModelCheckpoint(
        monitors[0].dirpath if monitors else None,
        LAST_BESIDE_THE_BEST if is_taken else LAST,
        every_n_epochs=(monitors[0].every_n_epochs or 1) if monitors else None,
        save_on_train_epoch_end=True,  # or it would wait for a validation
        enable_version_counter=False,
    )


def _is_named_last(saver: ModelCheckpoint) -> bool:
    return not saver.monitor and saver.filename in (saver.CHECKPOINT_NAME_LAST, LAST_BESIDE_THE_BEST)


def _takes_the_name(saver: ModelCheckpoint) -> bool:
    """Return whether a callback uses `last.ckpt` for something other than the last state that can be resumed."""
    is_named_last = saver.filename == saver.CHECKPOINT_NAME_LAST
    if saver.save_weights_only:
        return is_named_last or bool(saver.save_last)
    return is_named_last and bool(saver.monitor)


def _restore_ranking(saver: ModelCheckpoint, found: Found, run: RunMetadata, device: torch.device) -> None:
    """Lightning forgets its best checkpoints when the logger opens a new version, and misses any saved after `last`."""
    # A name that Lightning remembers may hold another run's checkpoint by now.
    known = {
        path: value
        for path, value in saver.best_k_models.items()
        if not found.get(storage.located(path)) and as_path(path).exists()
    }
    ranking = CheckpointStore.ranked(found, run, saver.monitor, saver.mode)
    known |= {str(path): torch.tensor(value, device=device) for path, value in ranking.items()}
    paths = sorted(known, key=lambda path: float(known[path]), reverse=saver.mode == "max")
    paths = paths[: saver.save_top_k if saver.save_top_k > 0 else None]
    saver.best_k_models = {path: known[path] for path in paths}
    if paths:
        saver.best_model_path, saver.best_model_score = paths[0], known[paths[0]]
        saver.kth_best_model_path, saver.kth_value = paths[-1], known[paths[-1]]
