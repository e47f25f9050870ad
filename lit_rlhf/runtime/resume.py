"""Makes a resumed run go on from its last optimizer step, under the settings that are given now."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_info
from torch.optim.lr_scheduler import LambdaLR

from lit_rlhf._patches.deepspeed import advance_cpu_adam
from lit_rlhf._patches.lightning import requested_checkpoint, set_loop_progress, start_a_new_epoch
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import data_part, lit_rlhf_part
from lit_rlhf.checkpoints.settings import changed_settings, differences, plain
from lit_rlhf.data.steps import SteppedData, stepped_data
from lit_rlhf.distributed.strategy import zero_stage

GroupSettings = dict[str, Any]  # These are the options of one of an optimizer's parameter groups.


class Resume:
    """Carries what a checkpoint says from the moment it is loaded to the start of training."""

    def __init__(self) -> None:
        self._saved_optimizer: list[GroupSettings] | None = None  # It is set from `load` until training starts.
        self._is_between_epochs = False
        self._has_stopped_early = False
        self._changes = ""

    def preview(self, data: SteppedData) -> None:
        """Tell the data where the run is. DeepSpeed and FSDP2 build the schedule before they load the checkpoint."""
        checkpoint = files.outline_if_readable(requested_checkpoint())
        if not checkpoint:
            return
        data_state = data_part(checkpoint)
        if data_state:
            data.preview_state(data_state)

    def load(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Restore the run's position, and note which settings differ from the checkpoint's."""
        self._saved_optimizer = lit_rlhf_part(checkpoint)["state"]["optimizer"]
        changes = _changed_module_and_trainer_settings(trainer, checkpoint)
        data = stepped_data(trainer)
        if data:
            data_state = data_part(checkpoint)
            if data_state:
                data.load_state_dict(data_state)  # type: ignore[attr-defined]
                changes += differences(data_state["settings"], data.settings())
            epoch, steps = data.position(checkpoint["global_step"])
            accumulation = trainer.accumulate_grad_batches
            set_loop_progress(checkpoint, epoch=epoch, steps_into_epoch=steps, accumulation=accumulation)
            self._is_between_epochs = steps == 0
        self._changes = "; ".join(changes)
        self._load_early_stopping(trainer, checkpoint)

    def _load_early_stopping(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Keep a run that stopped early stopped. Lightning would train one more round at each start, and stop again."""
        self._has_stopped_early = False
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if not isinstance(callback, EarlyStopping):
                continue
            state = checkpoint.get("callbacks", {}).get(callback.state_key)
            if not state:
                continue
            if state["wait_count"] > 0 and state["wait_count"] >= callback.patience:
                self._has_stopped_early = True
            state["patience"] = callback.patience  # The new value holds, as for any setting.
        trainer.should_stop = self._has_stopped_early

    def start(self, trainer: Trainer, optimizer_settings: list[GroupSettings]) -> None:
        """As training starts, report the changed settings and apply the optimizer's. A new run needs nothing."""
        if self._saved_optimizer is None:
            return
        if self._changes:
            rank_zero_info(f"These settings differ from the checkpoint's, and the new ones hold: {self._changes}.")
        if self._is_between_epochs:
            start_a_new_epoch(trainer)
        _apply_new_settings(trainer, self._saved_optimizer, optimizer_settings)
        if zero_stage(trainer):
            advance_cpu_adam(getattr(trainer.optimizers[0], "optimizer", None))
        self._saved_optimizer = None
        self._is_between_epochs = False

    def report_if_complete(self, trainer: Trainer) -> None:
        """Say so if the checkpoint had reached the run's end, where Lightning skips training without a word."""
        if self._saved_optimizer is None:
            return
        self._saved_optimizer = None
        unused = ""
        if self._changes:
            unused = f" The changed settings had no effect: {self._changes}."
        if not trainer.should_stop:
            limit = "`max_epochs` or `max_steps`"
        elif self._has_stopped_early:
            limit = "the `patience` of `EarlyStopping`"
        else:
            limit = "`max_time`"
        rank_zero_info(
            f"This run is complete at optimizer step {trainer.global_step}, so nothing was trained.{unused} To train "
            f"on, raise {limit}. To start another run, leave out `ckpt_path`, or give it its own "
            "`default_root_dir`."
        )


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's settings that change what a run learns."""
    names = ("precision", "gradient_clip_val", "gradient_clip_algorithm")
    return plain({name: getattr(trainer, name) for name in names})


def _changed_module_and_trainer_settings(trainer: Trainer, checkpoint: dict[str, Any]) -> list[str]:
    """Describe each setting of the module, its rewards and the Trainer that differs from the checkpoint's."""
    module: Any = trainer.lightning_module
    saved = lit_rlhf_part(checkpoint)
    changes = changed_settings(checkpoint, module)
    scorer = getattr(module, "scorer", None)
    if scorer:
        changes += differences(saved["rewards"].get("code", {}), scorer.describe())
    changes += differences(saved["trainer"], describe_trainer(trainer), "trainer.")
    return changes


def _apply_new_settings(trainer: Trainer, saved: list[GroupSettings], wanted: list[GroupSettings]) -> None:
    """Apply the changed settings. Loading the optimizer's state brought back the old rate, betas and decay."""
    groups = trainer.optimizers[0].param_groups
    schedulers: list[Any] = [config.scheduler for config in trainer.lr_scheduler_configs]
    for index, (group, old, new) in enumerate(zip(groups, saved, wanted, strict=False)):
        for key, value in new.items():
            if key != "lr" and old.get(key) != value:
                group[key] = tuple(value) if isinstance(value, list) else value
        _apply_new_rate(group, old["lr"], new["lr"], is_scheduled=bool(schedulers))
        for scheduler in schedulers:
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs[index] = group.get("initial_lr", new["lr"])
            if isinstance(scheduler, LambdaLR):  # Its curve follows the run's length and `warmup_steps`.
                group["lr"] = scheduler.base_lrs[index] * scheduler.lr_lambdas[index](scheduler.last_epoch)


def _apply_new_rate(group: dict[str, Any], old_rate: float, new_rate: float, *, is_scheduled: bool) -> None:
    """Give a parameter group its new base learning rate. A scheduled rate keeps its place on the curve."""
    if is_scheduled and old_rate == new_rate:
        return
    if is_scheduled and old_rate:
        group["lr"] = group["lr"] * new_rate / old_rate
    else:
        group["lr"] = new_rate
    if is_scheduled or "initial_lr" in group:
        group["initial_lr"] = new_rate
