"""Sends a strategy's saves through the `CheckpointStore`, and checks a checkpoint before it is loaded.

DeepSpeed and FSDP2 bypass Lightning's `CheckpointIO`, so this replaces the strategy's own methods.
"""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning_utilities import apply_to_collection

from lit_rlhf._patches.lightning import before_linking, requested_weights_only
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.format import KEY, lit_rlhf_part
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.core.errors import memory_advice, require
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import assign, has_finite_weights, zero_stage
from lit_rlhf.runtime.run_folder import RunFolder, savers

_ATTRIBUTE = "_lit_rlhf_io"
_EXPORT_INSTEAD = "To go on from its weights, run `lit-rlhf export` and start a new run from that folder."
_MEMORY_ADVICE = "while saving, which copies tensors to the host: try `lora`, ZeRO or FSDP2."
NON_FINITE_ADVICE = "Lower `lr`, check the scale of the rewards, or use bf16 in place of fp16."


class GuardedIO:
    """Stands in for a strategy's `save_checkpoint`, `remove_checkpoint` and `load_checkpoint`.

    Loading is replaced only during a run. Saving and removing stay replaced on that one strategy, because
    `trainer.save_checkpoint` may follow `fit`, and a callback may save on an exception after our teardown. For a module
    that is not ours, they call the strategy's own methods.

    Attributes:
        saved_at: When the run last saved one of its own checkpoints that can be resumed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._strategy_save = trainer.strategy.save_checkpoint
        self._strategy_load = trainer.strategy.load_checkpoint
        self._strategy_remove = trainer.strategy.remove_checkpoint
        self._background: ThreadPoolExecutor | None = None
        self._pending: list[Future] = []
        self.saved_at = time.monotonic()

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """Return the Trainer's `GuardedIO`, which is installed on first use."""
        attributes = vars(trainer.strategy)
        if _ATTRIBUTE not in attributes:
            guarded = cls(trainer)
            attributes[_ATTRIBUTE] = guarded
            attributes["save_checkpoint"] = guarded.save
            attributes["remove_checkpoint"] = guarded.remove
            for saver in savers(trainer):
                before_linking(saver, guarded.make_room_for_a_link)
        return attributes[_ATTRIBUTE]

    @property
    def writes_one_file(self) -> bool:
        """Whether any one rank holds all that a checkpoint needs."""
        return type(self._trainer.strategy).save_checkpoint is Strategy.save_checkpoint

    @property
    def _is_our_module(self) -> bool:
        return hasattr(self._trainer.lightning_module, "check_checkpoint")

    @property
    def _has_user_plugin(self) -> bool:
        """Whether a `CheckpointIO` of the user's writes the files, in a way that we cannot know."""
        plugin = self._trainer.strategy.checkpoint_io
        if type(plugin) is AsyncCheckpointIO:
            plugin = plugin.checkpoint_io or TorchCheckpointIO()
        return self.writes_one_file and type(plugin) is not TorchCheckpointIO

    # Writing

    def save(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: object = None) -> None:
        """Stand in for the strategy's `save_checkpoint`. It runs on every rank."""
        trainer = self._trainer
        if not self._is_our_module:
            self._strategy_save(checkpoint, filepath, storage_options)
            return
        is_last = any(str(filepath) == saver.last_model_path for saver in savers(trainer))
        if is_last and trainer.fast_dev_run:  # type: ignore[attr-defined]
            return  # `save_last` asks for a save when training ends, even under `fast_dev_run`.
        self.write(checkpoint, trainer.strategy.broadcast(str(filepath)), Ranks.of(trainer), storage_options)

    def write(
        self,
        checkpoint: dict[str, Any],
        filepath: str,
        ranks: Ranks,
        storage_options: object = None,
        *,
        is_exact: bool = True,
    ) -> None:
        """Write a checkpoint together with these `ranks`. `ckpt_path="last"` passes over one that is not exact."""
        trainer = self._trainer
        folder = RunFolder.of(trainer)
        target = as_path(filepath)
        require_finite_weights(trainer, ranks)
        resumable = is_exact and bool(checkpoint.get("optimizer_states"))
        metadata = folder.run_metadata(RunMetadata.of(checkpoint), filepath, resumable=resumable)
        lit_rlhf_part(checkpoint)["run"] = dict(vars(metadata))
        with ranks.sharing_errors():
            self.wait()
            if ranks.rank == 0:
                with storage.writing(target):
                    _require_replaceable(target)
        prune = partial(folder.store.prune, metadata, target, keep=folder.ranked_paths)
        if not self.writes_one_file:
            self._write_shards(checkpoint, target, metadata, storage_options)
        with ranks.sharing_errors():
            if ranks.rank == 0:
                if self.writes_one_file:
                    self._write_file(checkpoint, target, metadata, storage_options)
                self._run_in_order(target, prune)
        if resumable and (metadata.is_rolling or metadata.scores or filepath in _latest_paths_of_savers(trainer)):
            folder.saved_steps[storage.located(target)] = trainer.global_step
            self.saved_at = time.monotonic()

    def _write_file(
        self, checkpoint: dict[str, Any], target: Path, metadata: RunMetadata, storage_options: object
    ) -> None:
        """Write a single file under a temporary name, and have the store move it into place. One rank calls this."""
        trainer = self._trainer
        store = RunFolder.of(trainer).store
        if self._has_user_plugin:
            store.record(metadata, target)
            if files.read_metadata(target):
                store.make_room(metadata, target)
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, str(target), storage_options=storage_options)
            return
        require(storage_options is None, "`storage_options` need a `CheckpointIO` of your own.")
        # The name holds the rank, because after a failure several ranks may each write alone.
        staged = storage.staging_path(target, trainer.global_rank)
        if self._background:  # Training goes on meanwhile, and changes the tensors.
            checkpoint = apply_to_collection(checkpoint, torch.Tensor, _copy_to_host)

        def write_and_commit() -> None:
            with storage.writing(target, staged), memory_advice(_MEMORY_ADVICE):
                storage.remove(staged)
                target.parent.mkdir(parents=True, exist_ok=True)
                with staged.open("wb") as file:
                    torch.save(checkpoint, file)  # This streams the tensors, where Lightning builds a copy in memory.
                store.commit(staged, target, metadata)

        self._run_in_order(target, write_and_commit)

    def _write_shards(
        self, checkpoint: dict[str, Any], target: Path, metadata: RunMetadata, storage_options: object
    ) -> None:
        """Write a folder of shards under a temporary name, and have the store move it into place, on all ranks."""
        trainer = self._trainer
        ranks = Ranks.of(trainer)
        require(not storage.is_remote(target), f"DeepSpeed and FSDP2 cannot save their folder of shards to {target}.")
        staged = storage.staging_path(target)
        with ranks.sharing_errors(), storage.writing(target, staged):
            if trainer.is_global_zero:
                storage.remove(staged)
                target.parent.mkdir(parents=True, exist_ok=True)
                if zero_stage(trainer):
                    storage.begin_shared_write(staged)
        side_file = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        self._save_with_strategy(checkpoint, target, staged, ranks, storage_options)
        trainer.strategy.barrier()
        with ranks.sharing_errors(), storage.writing(target, staged):
            if trainer.is_global_zero:
                if staged.is_dir():
                    files.write_side_file(staged, side_file)
                RunFolder.of(trainer).store.commit(staged, target, metadata)

    def _save_with_strategy(
        self, checkpoint: dict[str, Any], target: Path, staged: Path, ranks: Ranks, storage_options: object
    ) -> None:
        """Have DeepSpeed or FSDP2 write each rank's shards into the folder `staged`."""
        trainer = self._trainer
        error_handling: AbstractContextManager
        if zero_stage(trainer):
            # ZeRO-3 would write these large entries once per rank. The side file holds them.
            large_keys = (KEY, type(getattr(trainer, "datamodule", None)).__qualname__)
            checkpoint = {key: value for key, value in checkpoint.items() if key not in large_keys}
            # DeepSpeed's save has barriers, so an error cannot be shared by a collective.
            error_handling = storage.shared_write(staged, is_first_rank=trainer.is_global_zero)
        else:
            error_handling = ranks.sharing_errors()
        writing = storage.writing(target, staged, cleans=trainer.is_global_zero and not zero_stage(trainer))
        with warnings.catch_warnings(), error_handling, memory_advice(_MEMORY_ADVICE), writing:
            warnings.filterwarnings("ignore", "When saving the DeepSpeed Stage 3 checkpoint")
            self._strategy_save(checkpoint, staged, storage_options)

    # Removing

    def remove(self, filepath: str | Path) -> None:
        """Stand in for the strategy's `remove_checkpoint`, and remove only an earlier step of this run.

        `ModelCheckpoint` goes by the name, under which another run's work, or a later step, may lie by now.
        """
        trainer = self._trainer
        if not self._is_our_module or self._has_user_plugin:
            self._strategy_remove(filepath)
            return
        folder = RunFolder.of(trainer)
        path = as_path(filepath)
        metadata = self._metadata_for(filepath)
        folder.saved_steps.pop(storage.located(path), None)
        was_named_by_user = str(filepath) == str(trainer.ckpt_path) and not folder.is_restart

        def remove_if_superseded() -> None:
            if not _was_saved_under_another_name(path) and folder.store.may_replace(metadata, path):
                storage.remove(path)

        if trainer.is_global_zero and not was_named_by_user:
            self._run_in_order(path, remove_if_superseded)

    def make_room_for_a_link(self, linkpath: str) -> None:
        """Back up the file that `save_last="link"` is about to delete, unless this run may overwrite it."""
        if self._is_our_module and not self._has_user_plugin and self._trainer.is_global_zero:
            self.wait()
            RunFolder.of(self._trainer).store.make_room(self._metadata_for(linkpath), Path(linkpath))

    def _metadata_for(self, path: str | Path) -> RunMetadata:
        """Return the run metadata that a checkpoint would get if it were saved to `path` now."""
        module: Any = self._trainer.lightning_module
        return RunFolder.of(self._trainer).run_metadata(module.run_metadata, path)

    # Writing in the background

    def start(self) -> None:
        """Note that training starts. With `AsyncCheckpointIO`, files are written on a thread until `stop`."""
        self.saved_at = time.monotonic()
        is_async = type(self._trainer.strategy.checkpoint_io) is AsyncCheckpointIO
        if is_async and self.writes_one_file and not self._has_user_plugin:
            self._background = ThreadPoolExecutor(1, "lit_rlhf checkpoints")

    def _run_in_order(self, path: Path, operation: Callable[[], None]) -> None:
        """Run a file operation after the pending ones. If one of those fails it is dropped, so nothing is deleted."""
        earlier = list(self._pending)

        def run() -> None:
            if not any(future.exception() for future in earlier):
                with storage.writing(path):
                    operation()

        if self._background:
            self._pending.append(self._background.submit(run))
        else:
            run()

    def wait(self) -> None:
        """Wait for all writes in the background, and raise the error of the first that failed."""
        pending = self._pending
        self._pending = []
        errors = [future.exception() for future in pending]
        for error in errors:
            if error:
                RunFolder.of(self._trainer).saved_steps.clear()
                raise error

    def stop(self) -> None:
        """Finish the writes in the background. Later ones are made at once."""
        background = self._background
        self._background = None
        if background:
            background.shutdown()
        self.wait()

    # Loading

    def checking_loads(self) -> AbstractContextManager:
        """Return a context in which the strategy loads checkpoints through `load`."""
        return patch.object(self._trainer.strategy, "load_checkpoint", self.load)

    def load(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Stand in for the strategy's `load_checkpoint`, and refuse a checkpoint that does not fit the run."""
        if weights_only is None:
            weights_only = requested_weights_only()  # Lightning does not pass it on under DeepSpeed and FSDP2.
        path = as_path(checkpoint_path)
        if not self._is_our_module or (self._has_user_plugin and not files.read_metadata(path)):
            return self._strategy_load(checkpoint_path, weights_only)
        require(
            not (storage.is_remote(path) and not self.writes_one_file and self._trainer.state.fn == "fit"),
            f"DeepSpeed and FSDP2 cannot resume from {path}. Copy it to a disk that all nodes share.",
        )
        with storage.downloaded(path) as local_path:
            return self._load_checked(local_path, weights_only)

    def _load_checked(self, path: Path, weights_only: bool | None) -> dict[str, Any]:
        trainer = self._trainer
        checkpoint = files.read(path, weights_only, Ranks.of(trainer))
        module: Any = trainer.lightning_module
        module.check_checkpoint(checkpoint)
        saved = lit_rlhf_part(checkpoint)["strategy"]
        current = describe_strategy(trainer)
        # Without an optimizer DeepSpeed cannot read its own ZeRO-3 shards, and whole weights suit any strategy.
        if trainer.state.fn != "fit" and not (saved["fsdp"] and current["fsdp"]):
            weights = files.read_weights(path, checkpoint, weights_only)
            if current["zero_stage"] or current["fsdp"]:  # These strategies expect `load_checkpoint` to set them.
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    if name in weights:
                        assign(tensor, weights[name])
            return checkpoint | {"state_dict": weights}
        require(
            _strategy_name(saved) == _strategy_name(current),
            f"The checkpoint was saved under {_strategy_name(saved)}, and its shards or optimizer state do not load "
            f"under {_strategy_name(current)}. {_EXPORT_INSTEAD}",
        )
        with files.reading_shards(path, weights_only):
            loaded = self._strategy_load(path, weights_only)
        if "state_dict" in checkpoint:
            return {**loaded, KEY: checkpoint[KEY]}
        return {**loaded, **checkpoint}  # For a folder of shards, `checkpoint` is its side file.


def describe_strategy(trainer: Trainer) -> dict[str, Any]:
    """Return what a checkpoint records of the strategy that saved it."""
    is_fsdp = isinstance(trainer.strategy, ModelParallelStrategy)
    return {"zero_stage": zero_stage(trainer), "fsdp": is_fsdp, "world_size": trainer.world_size}


def _strategy_name(strategy: dict[str, Any]) -> str:
    """Name a result of `describe_strategy`. A run can resume under any strategy that gets the same name."""
    if strategy["zero_stage"]:
        return f"DeepSpeed ZeRO-{strategy['zero_stage']} on {strategy['world_size']} device(s)"
    if strategy["fsdp"]:
        return "FSDP2"
    return "DDP or a single device"


def _require_replaceable(target: Path) -> None:
    is_other_folder = target.is_dir() and not (target / files.SIDE_FILE).exists() and not storage.is_empty(target)
    require(
        not is_other_folder, f"Cannot save to {target}: it is a folder that holds something other than a checkpoint."
    )


def _was_saved_under_another_name(path: Path) -> bool:
    """Return whether someone copied or moved the checkpoint to this name."""
    if path.is_symlink():
        return False
    metadata = files.read_metadata(path)
    if not metadata or not metadata.saved_as:
        return False
    return not metadata.saved_as.endswith(f"/{path.name}")


def _latest_paths_of_savers(trainer: Trainer) -> list[str]:
    """Return the latest path of each callback that monitors no metric. Lightning calls that its best path."""
    return [saver.best_model_path for saver in savers(trainer) if not saver.monitor]


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def require_finite_weights(trainer: Trainer, ranks: Ranks) -> None:
    """Raise on all these `ranks` if a trained weight on any of them is not finite. This is a collective."""
    trained = (parameter for parameter in trainer.lightning_module.parameters() if parameter.requires_grad)
    if ranks.max(not has_finite_weights(trained))[0]:
        raise FloatingPointError(
            f"Some weights are NaN or infinite at optimizer step {trainer.global_step}. They were not saved, and "
            f"replaced no checkpoint. {NON_FINITE_ADVICE}"
        )
