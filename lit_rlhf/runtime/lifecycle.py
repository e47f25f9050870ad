"""Ties a module to the Trainer. It is a callback so that a subclass may override any hook without calling ours."""

import atexit
import signal
import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.data.steps import SteppedData
from lit_rlhf.errors import advise_on_memory, require
from lit_rlhf.runtime.guarded_io import GuardedIO
from lit_rlhf.runtime.patches.allocator import keep_freed_memory, release_freed_memory
from lit_rlhf.strategies.pace import Interrupted
from lit_rlhf.strategies.zero import adjust_engine, configure_strategy, zero_stage

_ON_THE_BAR = ("reward/mean", "val/reward/mean", "kl/reference", "loss/mean", "val/loss/mean")


class Lifecycle(Callback):
    def __init__(self) -> None:
        self._val_limit: int | float | None = None
        self._step_started = self._train_seconds = 0.0
        self._keeps_memory = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        require(
            not isinstance(trainer.strategy, FSDPStrategy), "For FSDP, use `ModelParallelStrategy`, which is FSDP2."
        )
        require(
            "optimizer" not in getattr(pl_module.configure_optimizers, "keywords", ()),  # LightningCLI has replaced it
            "A top-level `optimizer` would lose parameter groups and offload: move it to `model.init_args.optimizer`.",
        )
        if (engine := vars(pl_module).pop("_deepspeed_engine", None)) is not None:
            engine.destroy()  # an earlier run's, whose hooks on the module would fight the new engine's
        configure_strategy(trainer)
        GuardedIO.install(trainer)
        pl_module.attach()
        data: Any = getattr(trainer, "datamodule", None)
        if isinstance(data, SteppedData):
            data.attach(pl_module)
            if stage == "fit":
                self._check_fit(trainer, data)

    def _check_fit(self, trainer: Trainer, data: Any) -> None:
        limit, length = trainer.limit_train_batches, data.steps_per_epoch() * trainer.accumulate_grad_batches
        whole = limit >= (length if isinstance(limit, int) else 1) or trainer.fast_dev_run  # type: ignore[attr-defined]
        require(
            whole, "`limit_train_batches` would cut an epoch short; shorten the run with `max_steps` or `max_epochs`."
        )
        require(
            not any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks),  # type: ignore[attr-defined]
            "`GradientAccumulationScheduler` has no use here: `accumulate_grad_batches` does not change a step's size.",
        )
        if trainer.precision in ("bf16-true", "16-true") and not zero_stage(trainer):
            rank_zero_warn(
                f"`precision={trainer.precision}` rounds small updates away; `bf16-mixed` keeps fp32 weights."
            )
        if not data.has_validation():
            self._val_limit, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._val_limit is not None:
            trainer.limit_val_batches, self._val_limit = self._val_limit, None
        if self._keeps_memory:
            self._keeps_memory = False
            release_freed_memory()
        pl_module.detach()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
        advise_on_memory(
            exception,
            "while training: raise `accumulate_grad_batches`, which leaves the result unchanged; then try "
            "`gradient_checkpointing`, a lower `head_bytes`, `lora` or a ZeRO stage."
            if trainer.state.stage == "train" and trainer.fit_loop._combined_loader is not None
            else "while loading the models: try `lora`, `kl_coef=0` (no reference) or ZeRO-3.",
        )
        launcher: Any = trainer.strategy.launcher
        if getattr(launcher, "procs", None) and not isinstance(exception, Interrupted):
            atexit.register(launcher.kill, signal.SIGKILL)  # over NCCL, the others would wait for us until the timeout

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        adjust_engine(trainer)

    def _start(self, trainer: Trainer, pl_module: Any) -> None:
        if zero_stage(trainer):
            vars(pl_module)["_deepspeed_engine"] = trainer.model  # not as an attribute, which would be a submodule
        pl_module.choose_paths()

    on_validation_start = on_test_start = on_predict_start = _start

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, pl_module)
        if trainer.strategy.root_device.type == "cpu":
            self._keeps_memory = True
            keep_freed_memory()
        pl_module.meters.clear()
        self._train_seconds = 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        _free_gradients(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._step_started = time.perf_counter()
        if batch_idx % trainer.accumulate_grad_batches == 0:
            _free_gradients(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._train_seconds += time.perf_counter() - self._step_started
        if pl_module.logs_each_step:
            if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
                _log(pl_module, on_step=True)
        # Before the epoch's end, so that every callback finds the round's metrics there.
        elif trainer.is_last_batch or trainer.global_step == trainer.max_steps or trainer.should_stop:
            pl_module.track("time/train", self._train_seconds)
            self._train_seconds = 0.0
            _log(pl_module, on_step=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        _log(pl_module, on_step=False)

    on_test_epoch_end = on_validation_epoch_end


def _free_gradients(trainer: Trainer, module: Any) -> None:
    """Lightning would keep the last step's through sampling and the next forward pass."""
    if module.automatic_optimization and not zero_stage(trainer):
        trainer.optimizers[0].zero_grad()


def _log(module: Any, *, on_step: bool) -> None:
    for name, mean in module.meters[module.trainer.training].collect(module.pace.ranks).items():
        options = {"on_step": on_step, "on_epoch": not on_step, "prog_bar": name in _ON_THE_BAR}
        module.log(name, mean.compute() if on_step else mean, metric_attribute="meters", **options)
