"""The one callback that ties a module to the Trainer, so that a subclass may override any hook without calling ours."""

import atexit
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from lit_rlhf._patches.allocator import keep_freed_memory, release_freed_memory, trim_freed_memory
from lit_rlhf._patches.deepspeed import correct_engine, gather_as_one
from lit_rlhf._patches.lightning import (
    is_accumulating,
    let_spike_detection_resume,
    requested_checkpoint,
    train_in_parts,
    train_on_whole_batches,
)
from lit_rlhf.core.errors import UsageError, advise_on_memory
from lit_rlhf.data.steps import stepped_data
from lit_rlhf.distributed.ranks import Interrupted
from lit_rlhf.distributed.strategy import configure_strategy, require_fp32_weights, require_native_precision, zero_stage
from lit_rlhf.experience import Batch
from lit_rlhf.memory.plan import Plan
from lit_rlhf.models.parts import is_mixer, readers_of_weights
from lit_rlhf.runtime import averaging, loggers, wandb_run
from lit_rlhf.runtime.autosave import Autosave, SaveOnSignal
from lit_rlhf.runtime.guarded_io import GuardedIO
from lit_rlhf.runtime.protocols import Algorithm
from lit_rlhf.runtime.refusals import require_whole_epochs
from lit_rlhf.runtime.resume import Resume
from lit_rlhf.runtime.run_folder import RunFolder
from lit_rlhf.runtime.step_guard import StepGuard

# Lightning fixes the number of batches in an epoch before a round is sampled, so it cannot count micro-batches. It gets
# `accumulate_grad_batches` batches per optimizer step, and each holds as many micro-batches as the budget needs.


def train_in_micro_batches(trainer: Trainer, module: Algorithm) -> None:
    train_in_parts(trainer, _split, partial(_around_micro_batch, trainer, module))


def _split(batch: object) -> list[Any]:
    return batch.micro_batches() if isinstance(batch, Batch) else [batch]


@contextmanager
def _around_micro_batch(trainer: Trainer, module: Algorithm, micro_batch: object, is_last: bool) -> Iterator[None]:
    """Surround one forward and backward pass. Gradients are synchronised only in the last one of an optimizer step."""
    with ExitStack() as contexts:
        if zero_stage(trainer):
            engine: Any = trainer.model
            engine.set_gradient_accumulation_boundary(is_last and not is_accumulating(trainer))
        elif not is_last and isinstance(trainer.strategy, ParallelStrategy):
            contexts.enter_context(trainer.strategy.block_backward_sync())
        if isinstance(micro_batch, Batch) and micro_batch.needs_checkpointing:
            for network in module.networks.by_name().values():
                contexts.enter_context(network.checkpointing())
        yield
    if not is_last:
        module.heartbeat.sync()  # so that a signal need not wait for the whole step


_LARGE_CACHE_BYTES = 2**29
_PASSES_BETWEEN_CHECKS = 8


class Heap:
    """Freed blocks rarely suit the next request exactly, so the heap spreads. A trim hands its free pages back.

    The pages that are needed again then cost a fault each, so it trims only where much is to be gained.
    """

    def __init__(self) -> None:
        self._is_keeping = False
        self._passes = 0

    def keep(self) -> None:
        self._is_keeping = True
        keep_freed_memory()

    def release(self) -> None:
        if self._is_keeping:
            self._is_keeping = False
            release_freed_memory()

    def around_sampling(self, plan: Plan | None) -> None:
        """Trim before and after a large KV cache, or the process would hold both the cache and the activations."""
        if self._is_keeping and plan and plan.cache_bytes > _LARGE_CACHE_BYTES:
            trim_freed_memory()

    def after_backward(self, plan: Plan | None) -> None:
        """Trim now and then if the process has outgrown the plan, as it does over many micro-batches of uneven size."""
        self._passes += 1
        if not (self._is_keeping and plan) or self._passes % _PASSES_BETWEEN_CHECKS:
            return
        if psutil.Process().memory_info().rss > plan.peak.host / plan.job.hardware.devices_per_host:
            trim_freed_memory()


_ON_THE_BAR = ("reward/mean", "val/reward/mean", "kl/reference", "loss/mean", "val/loss/mean")
_MEMORY_ADVICE = {
    "load": "while loading the models: try `lora`, `kl_coef=0` (no reference) or ZeRO-3.",
    "train": "while training: set a lower `micro_batch_tokens`, which leaves the result unchanged. Then try a lower "
    "`head_bytes`, `lora` or a ZeRO stage. The default budget assumes that no other program uses the device.",
    "evaluate": "while evaluating: set a lower `micro_batch_tokens` or `head_bytes`.",
}


class Runtime(Callback):
    _module: Algorithm

    def __init__(self) -> None:
        self._resume, self._signals, self._guard = Resume(), SaveOnSignal(), StepGuard()
        self._wandb_id: str | None = None
        self._val_limit: int | float | None = None
        self._step_started = self._train_seconds = 0.0
        self._heap = Heap()
        self._autosave = Autosave()

    @property
    def state_key(self) -> str:
        return wandb_run.STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._wandb_id} if self._wandb_id else {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._module = module = cast(Algorithm, pl_module)
        if (engine := vars(pl_module).pop("_deepspeed_engine", None)) is not None:
            engine.destroy()  # an earlier run's, whose hooks on the module would fight the new engine's
        if isinstance(trainer.strategy, ModelParallelStrategy):  # FSDP2 cannot gather into inference tensors
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                loop.inference_mode = False
        require_native_precision(trainer.precision, trainer.strategy.root_device)
        if stage == "fit":
            require_fp32_weights(trainer)
        configure_strategy(trainer)
        GuardedIO.of(trainer)
        let_spike_detection_resume(trainer)
        folder = RunFolder.of(trainer)
        if stage == "fit":
            folder.claim()
        module.attach()
        averaging.set_up(trainer, pl_module, stage)
        if stage in ("validate", "test") and not requested_checkpoint() and not module.run_metadata.step:
            _report_untrained(folder)
        if data := stepped_data(trainer):
            data.attach(pl_module)
            module.prompt_format = data.format_settings()
            if stage == "fit":
                self._resume.preview(data)
                require_whole_epochs(trainer, data)
                if not data.has_validation():
                    self._val_limit, trainer.limit_val_batches = trainer.limit_val_batches, 0
            module.plan_memory(data.workload(pl_module))
        self._wandb_id = wandb_run.current_id(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._resume.load(trainer, checkpoint)
            wandb_run.report_other_run(self._wandb_id, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        RunFolder.of(trainer).claim_dirpaths()
        if zero_stage(trainer):
            correct_engine(trainer.model)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        averaging.use_average(trainer)
        self._resume.report_if_complete(trainer)

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if zero_stage(trainer):
            vars(pl_module)["_deepspeed_engine"] = trainer.model  # not as an attribute, which would be a submodule
        if zero_stage(trainer) == 3:
            mixers = list(filter(is_mixer, pl_module.modules()))  # ranks call their parts unequally often
            for whole in mixers + readers_of_weights(pl_module, besides=mixers):
                gather_as_one(whole)
        self._signals.install(trainer, self._module.heartbeat)
        self._module.verify_fast_paths()

    on_test_start = on_predict_start = _start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)
        self._heap.around_sampling(self._module.memory_plan)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._module.heartbeat.sync()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._signals.uninstall()  # before Lightning puts back the handlers that it had replaced

    on_test_end = on_predict_end = on_validation_end

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume.start(trainer, self._module.optimizer_settings)
        RunFolder.of(trainer).begin(self._module.run_metadata)
        self._autosave.start(trainer)
        self._guard.start()
        train_in_micro_batches(trainer, self._module)
        self._start(trainer, pl_module)
        if trainer.strategy.root_device.type == "cpu":
            self._heap.keep()
        self._module.meters.clear()
        self._train_seconds = 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _free_gradients(trainer)
        self._heap.around_sampling(self._module.memory_plan)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._module.heartbeat.sync()
        if batch_idx == 0:
            self._heap.around_sampling(self._module.memory_plan)
        self._step_started = time.perf_counter()
        self._guard.see_batch(batch)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            _free_gradients(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._guard.add_loss(trainer, loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._heap.after_backward(self._module.memory_plan)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._guard.before_step(trainer, self._module, optimizer)
        if not is_accumulating(trainer):
            self._autosave.before_update(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        self._guard.after_batch(trainer, self._module)
        self._train_seconds += time.perf_counter() - self._step_started
        has_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        ends_epoch = trainer.is_last_batch or trainer.global_step == trainer.max_steps or trainer.should_stop
        if self._module.logs_each_step:
            if has_stepped:
                self._log_step(trainer, pl_module, ends_epoch=ends_epoch)
        elif ends_epoch:  # and not at the epoch's end, so that every callback finds the round's metrics there
            self._module.track("time/train", self._train_seconds)
            self._train_seconds = 0.0
            self._log(trainer, pl_module)
        if has_stepped:
            self._autosave.after_step(trainer)

    def _log_step(self, trainer: Trainer, pl_module: LightningModule, *, ends_epoch: bool) -> None:
        means = {name: mean.compute() for name, mean in self._collect(trainer).items()}
        for name, mean in means.items():
            pl_module.log(name, mean, on_step=True, on_epoch=False, prog_bar=name in _ON_THE_BAR)
        if ends_epoch:
            loggers.log_skipped_step(trainer, {name: float(mean) for name, mean in means.items()})

    def _log(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, mean in self._collect(trainer).items():
            pl_module.log(
                name, mean, on_step=False, on_epoch=True, prog_bar=name in _ON_THE_BAR, metric_attribute="meters"
            )

    def _collect(self, trainer: Trainer) -> dict[str, MeanMetric]:
        return self._module.meters[trainer.training].collect(self._module.heartbeat.ranks)

    on_validation_epoch_end = on_test_epoch_end = _log

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._autosave.finish(trainer)
        self._signals.uninstall()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._val_limit is not None:
            trainer.limit_val_batches, self._val_limit = self._val_limit, None
        self._signals.uninstall()
        self._heap.release()
        train_on_whole_batches(trainer)
        RunFolder.of(trainer).release()
        cast(Algorithm, pl_module).detach()  # also after an error before `setup`

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            averaging.swap_back(trainer)
            if isinstance(exception, Interrupted):
                self._signals.save(trainer, exception)
            elif not isinstance(exception, KeyboardInterrupt):  # a second Ctrl-C does not wait for a save
                self._signals.uninstall()  # so that Ctrl-C ends a save that hangs
                self._autosave.after_error(trainer, exception)
        finally:
            self.teardown(trainer, pl_module, "")
        if isinstance(exception, SIGTERMException):  # Lightning's own has the exit code 0
            exception.code = 128 + signal.SIGTERM
        is_loading = trainer.train_dataloader is None and not (trainer.val_dataloaders or trainer.test_dataloaders)
        phase = "load" if is_loading else "train" if trainer.training else "evaluate"
        advise_on_memory(exception, _MEMORY_ADVICE[phase])
        launcher: Any = trainer.strategy.launcher
        if getattr(launcher, "procs", None) and not isinstance(exception, Interrupted):
            # Over NCCL, the others would wait for us until the timeout. Windows has no SIGKILL.
            atexit.register(launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))


def _report_untrained(folder: RunFolder) -> None:
    message = "No `ckpt_path` was given, so this scores `policy` as it was loaded."
    with suppress(UsageError):
        if last := folder.store.last():
            message += f" To score the run in {last}, pass ckpt_path=last or ckpt_path=best."
    rank_zero_info(message)


def _free_gradients(trainer: Trainer) -> None:
    """Lightning would keep the last step's through sampling and the next forward pass."""
    if trainer.lightning_module.automatic_optimization and not zero_stage(trainer):
        trainer.optimizers[0].zero_grad()
