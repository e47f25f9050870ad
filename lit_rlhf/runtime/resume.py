"""Makes a resumed run go on from its last optimizer step, under the settings given now."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_info
from torch.optim.lr_scheduler import LambdaLR

from lit_rlhf._patches.deepspeed import replay_cpu_adam
from lit_rlhf._patches.lightning import requested_checkpoint, set_loop_progress, start_a_new_epoch
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import data_part, own_part
from lit_rlhf.checkpoints.settings import changed_settings, differences, plain
from lit_rlhf.data.steps import SteppedData, stepped_data
from lit_rlhf.distributed.strategy import zero_stage


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's settings that change what a run learns."""
    names = ("precision", "gradient_clip_val", "gradient_clip_algorithm")
    return plain({name: getattr(trainer, name) for name in names})


class Resume:
    def __init__(self) -> None:
        self._saved_optimizer: list[dict[str, Any]] | None = None
        self._between_epochs, self._changes = False, ""
        self._has_stopped_early = False

    def preview(self, data: SteppedData) -> None:
        """Tell the data where the run is. DeepSpeed and FSDP2 build the schedule before they load the checkpoint."""
        checkpoint = files.outline_if_readable(requested_checkpoint())
        if checkpoint and (saved := data_part(checkpoint)):
            data.preview_state(saved)

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self._saved_optimizer = own_part(checkpoint)["state"]["optimizer"]
        module: Any = trainer.lightning_module
        changes = changed_settings(checkpoint, module)
        if scorer := getattr(module, "scorer", None):
            changes += differences(own_part(checkpoint)["rewards"].get("code", {}), scorer.describe())
        changes += differences(own_part(checkpoint)["trainer"], describe_trainer(trainer), "trainer.")
        if data := stepped_data(trainer):
            if saved := data_part(checkpoint):
                data.load_state_dict(saved)  # type: ignore[attr-defined]
                changes += differences(saved["settings"], data.settings())
            (epoch, steps), accumulation = data.position(checkpoint["global_step"]), trainer.accumulate_grad_batches
            set_loop_progress(checkpoint, epoch=epoch, steps_into_epoch=steps, accumulation=accumulation)
            self._between_epochs = steps == 0
        self._changes = "; ".join(changes)
        stoppers = [each for each in trainer.callbacks if isinstance(each, EarlyStopping)]  # type: ignore[attr-defined]
        states = [(each, checkpoint.get("callbacks", {}).get(each.state_key)) for each in stoppers]
        # Lightning would train one more round at each start, and stop again.
        trainer.should_stop = any(state and 0 < state["wait_count"] >= each.patience for each, state in states)
        self._has_stopped_early = trainer.should_stop
        for stopper, state in states:
            if state:
                state["patience"] = stopper.patience  # the new value holds, as for any setting

    def report_if_complete(self, trainer: Trainer) -> None:
        """Lightning skips training without a word when a checkpoint has reached the end."""
        if self._saved_optimizer is None:
            return
        self._saved_optimizer = None
        unused = f" The changed settings had no effect: {self._changes}." if self._changes else ""
        limit = "`max_epochs` or `max_steps`"
        if trainer.should_stop:
            limit = "the `patience` of `EarlyStopping`" if self._has_stopped_early else "`max_time`"
        rank_zero_info(
            f"This run is complete at optimizer step {trainer.global_step}, so nothing was trained.{unused} To train "
            f"on, raise {limit}. To start another run, leave out `ckpt_path`, or give it its own "
            "`default_root_dir`."
        )

    def start(self, trainer: Trainer, optimizer_settings: list[dict[str, Any]]) -> None:
        if self._saved_optimizer is None:
            return
        if self._changes:
            rank_zero_info(f"These settings differ from the checkpoint's, and the new ones hold: {self._changes}.")
        if self._between_epochs:
            start_a_new_epoch(trainer)
        _apply_new_settings(trainer, self._saved_optimizer, optimizer_settings)
        if zero_stage(trainer):
            replay_cpu_adam(getattr(trainer.optimizers[0], "optimizer", None))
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
