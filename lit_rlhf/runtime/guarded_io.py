"""Holds any strategy's saves to the rule of `safekeeping`, and checks a checkpoint before it is loaded.

DeepSpeed and FSDP2 bypass Lightning's `CheckpointIO`, so this wraps the strategy's own methods.
"""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from lit_rlhf.checkpoints import files, safekeeping
from lit_rlhf.checkpoints.format import KEY, own_part
from lit_rlhf.checkpoints.stamp import Stamp
from lit_rlhf.errors import memory_advice, require
from lit_rlhf.runtime.patches.lightning import before_linking
from lit_rlhf.runtime.run_folder import RunFolder, savers
from lit_rlhf.runtime.step_guard import require_finite_weights
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.sharding import assign
from lit_rlhf.strategies.zero import zero_stage

_EXPORT_INSTEAD = "To go on from its weights, run `lit-rlhf export` and start a new run from that folder."


def describe_strategy(trainer: Trainer) -> dict[str, Any]:
    fsdp = isinstance(trainer.strategy, ModelParallelStrategy)
    return {"zero_stage": zero_stage(trainer), "fsdp": fsdp, "world_size": trainer.world_size}


class GuardedIO:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._save, self._load = trainer.strategy.save_checkpoint, trainer.strategy.load_checkpoint
        self._remove = trainer.strategy.remove_checkpoint

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        if "save_checkpoint" not in vars(trainer.strategy):
            guarded = cls(trainer)
            vars(trainer.strategy).update(save_checkpoint=guarded.save, load_checkpoint=guarded.load)
            vars(trainer.strategy).update(remove_checkpoint=guarded.remove)
            for saver in savers(trainer):
                before_linking(saver, guarded.make_way_for_a_link)

    def _applies(self, path: str | os.PathLike) -> bool:
        """Remote paths and users' own `CheckpointIO` plugins are left to Lightning."""
        stock = type(self._trainer.strategy.checkpoint_io) is TorchCheckpointIO
        return stock and "://" not in str(path) and hasattr(self._trainer.lightning_module, "check_checkpoint")

    def save(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: object = None) -> None:
        if not self._applies(filepath):
            return self._save(checkpoint, filepath, storage_options)
        trainer, ranks, folder = self._trainer, Ranks.of(self._trainer), RunFolder.of(self._trainer)
        target = Path(trainer.strategy.broadcast(os.fspath(filepath)))
        if trainer.fast_dev_run and any(str(filepath) == saver.last_model_path for saver in savers(trainer)):  # type: ignore[attr-defined]
            return None  # `save_last` saves when training ends, even under `fast_dev_run`
        replaceable = not target.is_dir() or (target / files.SIDE_FILE).exists() or not any(target.iterdir())
        require(replaceable, f"Cannot save to {target}: it is a folder that holds something other than a checkpoint.")
        require_finite_weights(trainer)
        stamp = folder.stamp(Stamp.of(checkpoint), filepath, resumable=bool(checkpoint.get("optimizer_states")))
        own_part(checkpoint)["run"] = dict(vars(stamp))
        staged = safekeeping.staging_path(target)
        with ranks.sharing_errors(), safekeeping.writing(target, staged):
            if trainer.is_global_zero:
                safekeeping.remove(staged)
                target.parent.mkdir(parents=True, exist_ok=True)
                if zero_stage(trainer):
                    safekeeping.begin_shared_write(staged)
        side = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        if zero_stage(trainer):  # ZeRO-3 would write the round and the snapshots once per rank
            large = (KEY, type(getattr(trainer, "datamodule", None)).__qualname__)
            checkpoint = {key: value for key, value in checkpoint.items() if key not in large}
        advice = memory_advice("while saving, which copies tensors to the host: try `lora`, ZeRO or FSDP2.")
        shared = ranks.sharing_errors()
        if zero_stage(trainer):  # DeepSpeed's save has barriers, so an error cannot be shared
            shared = safekeeping.shared_write(staged, is_first_rank=trainer.is_global_zero)
        writing = safekeeping.writing(target, staged, cleans=trainer.is_global_zero and not zero_stage(trainer))
        with warnings.catch_warnings(), shared, advice, writing:
            warnings.filterwarnings("ignore", "When saving the DeepSpeed Stage 3 checkpoint")
            self._write(checkpoint, staged, storage_options)
        trainer.strategy.barrier()
        with ranks.sharing_errors(), safekeeping.writing(target, staged):
            if trainer.is_global_zero:
                if staged.is_dir():
                    files.write_side_file(staged, side)
                folder.record(stamp, target)
                safekeeping.make_way(stamp, target)
                safekeeping.publish(staged, target)

    def _write(self, checkpoint: dict[str, Any], staged: Path, storage_options: object) -> None:
        """Write a single file tensor by tensor. Lightning would first build a copy of all of it in memory."""
        writes_one_file = type(self._trainer.strategy).save_checkpoint is Strategy.save_checkpoint
        if not writes_one_file or storage_options is not None:
            self._save(checkpoint, staged, storage_options)
        elif self._trainer.is_global_zero:
            with staged.open("wb") as file:
                torch.save(checkpoint, file)

    def remove(self, filepath: str | Path) -> None:
        """`ModelCheckpoint` goes by the name, under which another run's work, or a later step, may lie by now."""
        guards = self._applies(filepath) and self._trainer.is_global_zero
        if not guards or safekeeping.supersedes(self._stamp_for(filepath), Path(filepath)):
            self._remove(filepath)

    def make_way_for_a_link(self, linkpath: str) -> None:
        if self._applies(linkpath) and self._trainer.is_global_zero:
            safekeeping.make_way(self._stamp_for(linkpath), Path(linkpath))

    def _stamp_for(self, path: str | Path) -> Stamp:
        module: Any = self._trainer.lightning_module
        return RunFolder.of(self._trainer).stamp(module.stamp, path)

    def load(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        if not self._applies(checkpoint_path):
            return self._load(checkpoint_path, weights_only)
        trainer, checkpoint = self._trainer, files.read(checkpoint_path, weights_only, Ranks.of(self._trainer))
        module: Any = trainer.lightning_module
        module.check_checkpoint(checkpoint)
        saved, current = own_part(checkpoint)["strategy"], describe_strategy(trainer)
        # Without an optimizer DeepSpeed cannot read its own ZeRO-3 shards, and whole weights suit any strategy.
        if trainer.state.fn != "fit" and not (saved["fsdp"] and current["fsdp"]):
            weights = files.read_weights(checkpoint_path, checkpoint)
            if current["zero_stage"] or current["fsdp"]:  # these expect `load_checkpoint` to have set them
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    if name in weights:
                        assign(tensor, weights[name])
            return checkpoint | {"state_dict": weights}
        require(
            _name(saved) == _name(current),
            f"The checkpoint was saved under {_name(saved)}, and its shards or optimizer state do not load under "
            f"{_name(current)}. {_EXPORT_INSTEAD}",
        )
        loaded = self._load(checkpoint_path, weights_only)
        return {**loaded, **checkpoint} if "state_dict" not in checkpoint else {**loaded, KEY: checkpoint[KEY]}


def _name(strategy: dict[str, Any]) -> str:
    if strategy["zero_stage"]:
        return f"DeepSpeed ZeRO-{strategy['zero_stage']} on {strategy['world_size']} device(s)"
    return "FSDP2" if strategy["fsdp"] else "DDP or a single device"
