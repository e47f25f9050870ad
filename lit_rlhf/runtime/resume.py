"""Makes a resumed run go on from its last optimizer step, under the settings given now."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.optim.lr_scheduler import LambdaLR

from lit_rlhf.checkpoints.format import own_part
from lit_rlhf.checkpoints.settings import differences, plain
from lit_rlhf.data.steps import SteppedData
from lit_rlhf.strategies.optimizers import replay_cpu_adam


class Resume(Callback):
    def __init__(self) -> None:
        self._saved_optimizer: list[dict[str, Any]] | None = None
        self._between_epochs = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._saved_optimizer = own_part(checkpoint)["state"]["optimizer"]
        changes = differences(checkpoint.get("hyper_parameters", {}), plain(pl_module.hparams))
        data: Any = getattr(trainer, "datamodule", None)
        if isinstance(data, SteppedData):
            # Lightning files the state under the class's name, and would lose it silently when that changes.
            saved = next((v for v in checkpoint.values() if isinstance(v, dict) and "stepped_data" in v), None)
            if saved is not None:
                data.load_state_dict(saved)  # type: ignore[attr-defined]
                changes += differences(saved["settings"], {name: getattr(data, name) for name in saved["settings"]})
            self._rewind(trainer, checkpoint, *data.position(checkpoint["global_step"]))
        if changes:
            rank_zero_info(f"These settings differ from the checkpoint's, and the new ones hold: {'; '.join(changes)}.")

    def _rewind(self, trainer: Trainer, checkpoint: dict[str, Any], epoch: int, steps: int) -> None:
        """Lightning's counters depend on the hook that saved, and on the accumulation then. Ours do not."""
        loop, step, accumulation = (
            checkpoint["loops"]["fit_loop"],
            checkpoint["global_step"],
            trainer.accumulate_grad_batches,
        )
        begun = epoch + (steps > 0)
        epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
        for name, total, current in (("batch_progress", step, steps), ("val_loop.batch_progress", 0, 0)):
            loop[f"epoch_loop.{name}"] = {
                "total": dict.fromkeys(epochs, total * accumulation),
                "current": dict.fromkeys(epochs, current * accumulation),
                "is_last_batch": False,
            }
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
        self._between_epochs = steps == 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._saved_optimizer is None:
            return
        if self._between_epochs:  # under `max_steps`, Lightning takes every resume for one inside an epoch
            trainer.fit_loop.restarting = trainer.fit_loop.epoch_loop.restarting = False
        _apply_new_settings(trainer, self._saved_optimizer, pl_module.optimizer_settings)
        replay_cpu_adam(trainer.optimizers[0])
        self._saved_optimizer, self._between_epochs = None, False


def _apply_new_settings(trainer: Trainer, saved: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> None:
    """Loading the optimizer's state has brought back the old learning rate, betas and decay."""
    groups = trainer.optimizers[0].param_groups
    schedulers: list[Any] = [config.scheduler for config in trainer.lr_scheduler_configs]
    for index, (group, before, now) in enumerate(zip(groups, saved, wanted, strict=False)):
        group.update(
            {
                key: tuple(value) if isinstance(value, list) else value
                for key, value in now.items()
                if key != "lr" and before.get(key) != value
            }
        )
        if before["lr"] != now["lr"] or not schedulers:
            group["lr"] = group["lr"] * now["lr"] / before["lr"] if schedulers and before["lr"] else now["lr"]
            group["initial_lr"] = now["lr"]
        for scheduler in schedulers:
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs[index] = group.get("initial_lr", now["lr"])
            if isinstance(scheduler, LambdaLR):  # its curve follows the run's length and `warmup_steps`
                group["lr"] = scheduler.base_lrs[index] * scheduler.lr_lambdas[index](scheduler.last_epoch)
