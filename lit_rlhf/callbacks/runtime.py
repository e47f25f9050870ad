"""The one callback that ties a module to the Trainer, so that a subclass may override any hook without calling ours."""

import atexit
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast
from unittest.mock import patch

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
from lit_rlhf._patches.forks import killable_forks
from lit_rlhf._patches.lightning import (
    is_accumulating,
    letting_spike_detection_resume,
    requested_checkpoint,
    teardown_stack,
    training_in_micro_batches,
    undo_patches,
)
from lit_rlhf.callbacks.step_guard import StepGuard
from lit_rlhf.checkpoints.format import data_part
from lit_rlhf.core.errors import UsageError, advise_on_memory
from lit_rlhf.data.steps import stepped_data
from lit_rlhf.datamodules.examples import ExampleDataModule
from lit_rlhf.datamodules.experience import ExperienceDataModule
from lit_rlhf.distributed.hosts import HostWatch
from lit_rlhf.distributed.ranks import Interrupted, Ranks
from lit_rlhf.distributed.strategy import (
    configured_strategy,
    require_fp32_weights,
    require_native_precision,
    zero_stage,
)
from lit_rlhf.experience import Batch
from lit_rlhf.memory.plan import Plan
from lit_rlhf.metrics import Meters
from lit_rlhf.models.layers import held_in_fp32, weights_cast_in_each_pass
from lit_rlhf.models.packing import WITHOUT_CUDNN
from lit_rlhf.models.parts import is_recurrent_layer, readers_of_weights
from lit_rlhf.models.sources import cast_to_fp32
from lit_rlhf.models.tiles import tileable_mlps
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.runtime import agreement, averaging, loggers
from lit_rlhf.runtime.autosave import Autosave, SaveOnSignal
from lit_rlhf.runtime.guarded_io import GuardedIO
from lit_rlhf.runtime.refusals import require_whole_epochs
from lit_rlhf.runtime.resume import Resume
from lit_rlhf.runtime.run_folder import RunFolder

_PROGRESS_BAR_METRICS = ("reward/mean", "val/reward/mean", "kl/reference", "loss/mean", "val/loss/mean")
_LARGE_CACHE_BYTES = 2**29
_PASSES_BETWEEN_HEAP_CHECKS = 8
_ADVICE_WHILE_LOADING = "while loading the models: try `lora`, `kl_coef=0` (no reference) or ZeRO-3."
_ADVICE_WHILE_TRAINING = (
    "while training: set a lower `micro_batch_tokens`, which leaves the result unchanged. Then try a lower "
    "`head_bytes`, `lora` or a ZeRO stage. The default budget assumes that no other program uses the device."
)
_ADVICE_WHILE_EVALUATING = "while evaluating: set a lower `micro_batch_tokens` or `head_bytes`."
_SPARE_BELOW = 0.5  # A run that takes less than this share of the host's memory has some to spare.


class Runtime(Callback):
    """Sets a run up, splits its batches into micro-batches, guards and logs its steps, saves it, and cleans up.

    The hooks stand in the order in which Lightning calls them. Every patch that a run needs is entered on the Trainer's
    `teardown_stack`, and `teardown` undoes them all, also after an exception.
    """

    _module: PolicyModule

    def __init__(self) -> None:
        self._resume = Resume()
        self._signals = SaveOnSignal()
        self._guard = StepGuard()
        self._heap = Heap()
        self._autosave = Autosave()
        self._round_metrics = RoundMetrics()
        self._host_watch: HostWatch | None = None
        self._wandb_id: str | None = None
        self._batch_started_at = 0.0
        self._train_seconds = 0.0

    @property
    def state_key(self) -> str:
        return loggers.WANDB_STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        if not self._wandb_id:
            return {}
        return {"id": self._wandb_id}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._round_metrics.save(trainer, cast(PolicyModule, pl_module), checkpoint)

    # Setting up

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._module = cast(PolicyModule, pl_module)
        _destroy_earlier_engine(pl_module)
        require_native_precision(trainer.precision, trainer.strategy.root_device)
        if stage == "fit":
            require_fp32_weights(trainer)
        _patch_for_this_run(trainer)
        self._watch_hosts(trainer)
        folder = RunFolder.of(trainer)
        if stage == "fit":
            folder.claim()
            agreement.require_shared_folders(trainer)
        agreement.require_same_checkpoint(trainer)
        self._module.attach()
        if stage == "fit" and not zero_stage(trainer):
            configure = partial(_configure_model_and_cast, self._module, pl_module.configure_model)
            teardown_stack(trainer).enter_context(patch.object(pl_module, "configure_model", configure))
        averaging.set_up(trainer, pl_module, stage)
        if stage in ("validate", "test") and not requested_checkpoint() and not self._module.run_metadata.step:
            _report_untrained(folder)
        self._set_up_data(trainer, pl_module, stage)
        self._wandb_id = loggers.wandb_id(trainer)

    def _watch_hosts(self, trainer: Trainer) -> None:
        environment = getattr(trainer.strategy, "cluster_environment", None)
        if trainer.num_nodes > 1 and environment:
            self._host_watch = HostWatch(Ranks.of(trainer), environment.main_address)

    def _set_up_data(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Have our data module read its data, and have the module plan its memory for it."""
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, ExperienceDataModule | ExampleDataModule):
            return
        module: Any = pl_module  # Each data module refuses a module of the other kind.
        data.attach(module)
        is_trained = module.prompt_format or requested_checkpoint()
        if stage == "test" and isinstance(data, ExperienceDataModule) and is_trained:
            # The training data is not read, and `generate` and `export` must keep its format.
            teardown_stack(trainer).enter_context(patch.object(module, "test_format", data.format_settings()))
        else:
            module.prompt_format = data.format_settings()
        if stage == "fit":
            agreement.require_same_data(trainer, data)
            self._resume.preview(data)
            require_whole_epochs(trainer, data)
            if not data.has_validation():
                teardown_stack(trainer).enter_context(patch.object(trainer, "limit_val_batches", 0))
        self._module.plan_memory(data.workload(module))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._resume.load(trainer, checkpoint)
            self._round_metrics.load(checkpoint)
            loggers.report_other_wandb_run(self._wandb_id, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        RunFolder.of(trainer).claim_dirpaths()
        if zero_stage(trainer):
            correct_engine(trainer.model)

    def _start_loop(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Do what training, validation, testing and prediction all need, once the weights are on their devices."""
        if zero_stage(trainer):
            # The next run destroys this engine. As a plain attribute, it would become a submodule.
            vars(pl_module)["_deepspeed_engine"] = trainer.model
        if zero_stage(trainer) == 3:
            # Ranks call the submodules of a recurrent layer unequally often, so those cannot be gathered one by one.
            recurrent_layers = [module for module in pl_module.modules() if is_recurrent_layer(module)]
            # The same holds for an MLP that works in tiles.
            mlps = [mlp for each in self._module.networks.by_name().values() for mlp in tileable_mlps(each.model)]
            for module in recurrent_layers + mlps + readers_of_weights(pl_module, besides=recurrent_layers):
                gather_as_one(module)
        self._signals.install(trainer, self._module.heartbeat)
        self._module.verify_fast_paths()

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume.start(trainer, self._module.optimizer_settings)
        RunFolder.of(trainer).begin(self._module.run_metadata)
        self._autosave.start(trainer)
        self._guard.start()
        # Lightning fixes the number of batches in an epoch before a round is sampled, so it cannot count micro-batches.
        # It gets `accumulate_grad_batches` batches per optimizer step, each with as many micro-batches as it needs.
        around = partial(_around_micro_batch, trainer, self._module)
        teardown_stack(trainer).enter_context(training_in_micro_batches(trainer, _micro_batches, around))
        self._start_loop(trainer, pl_module)
        if trainer.strategy.root_device.type == "cpu":
            teardown_stack(trainer).enter_context(held_in_fp32(_weights_to_cast_once(trainer, self._module)))
            teardown_stack(trainer).enter_context(self._heap.keeping_freed_memory())
        self._round_metrics.start(trainer, self._module)
        self._train_seconds = 0.0
        self._autosave.save_start_of_branch(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._round_metrics.forget_mark()
        _free_gradients(trainer)
        self._heap.around_sampling(self._module.memory_plan)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._module.heartbeat.sync()
        if batch_idx == 0:
            self._heap.around_sampling(self._module.memory_plan)
        self._batch_started_at = time.perf_counter()
        self._guard.see_batch(batch)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._round_metrics.mark(trainer, self._module)
            _free_gradients(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._guard.add_loss(trainer, loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._heap.after_backward(self._module.memory_plan)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if is_accumulating(trainer):  # Under DeepSpeed, this hook follows every batch.
            return
        data = stepped_data(trainer)
        if data is not None:
            data.before_update()
        self._guard.before_step(trainer, self._module, optimizer)
        self._autosave.before_update(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        self._guard.after_batch(trainer, self._module)
        self._train_seconds += time.perf_counter() - self._batch_started_at
        has_stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if has_stepped:  # `max_steps` may end the run inside a round, and logging empties the meters.
            self._round_metrics.mark(trainer, self._module)
        ends_epoch = trainer.is_last_batch or trainer.global_step == trainer.max_steps or trainer.should_stop
        if self._module.logs_each_step:
            if has_stepped:
                self._log_step(trainer, pl_module, ends_epoch=ends_epoch)
        elif ends_epoch:
            # A round is logged here, so that every callback finds its metrics in `on_train_epoch_end`.
            self._module.track("time/train", self._train_seconds)
            self._train_seconds = 0.0
            self._log_epoch(trainer, pl_module)
        if has_stepped:
            self._autosave.after_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._autosave.finish(trainer)
        self._module.heartbeat.sync()  # A signal that came during that save must still stop the program.
        self._signals.uninstall()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        averaging.use_average(trainer)
        self._resume.report_if_complete(trainer)

    # Logging

    def _log_step(self, trainer: Trainer, pl_module: LightningModule, *, ends_epoch: bool) -> None:
        """Log the tracked metrics as those of one optimizer step."""
        means = {name: mean.compute() for name, mean in self._collect_metrics(trainer).items()}
        for name, mean in means.items():
            pl_module.log(name, mean, on_step=True, on_epoch=False, prog_bar=name in _PROGRESS_BAR_METRICS)
        if ends_epoch:
            loggers.log_skipped_step(trainer, {name: float(mean) for name, mean in means.items()})

    def _log_epoch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the tracked metrics as those of a whole round, or of a whole evaluation."""
        for name, mean in self._collect_metrics(trainer).items():
            is_on_bar = name in _PROGRESS_BAR_METRICS
            pl_module.log(name, mean, on_step=False, on_epoch=True, prog_bar=is_on_bar, metric_attribute="meters")

    def _collect_metrics(self, trainer: Trainer) -> dict[str, MeanMetric]:
        return self._module.meters[trainer.training].collect(self._module.heartbeat.ranks)

    # Validation, testing and prediction

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_loop(trainer, pl_module)
        self._heap.around_sampling(self._module.memory_plan)

    on_test_start = on_predict_start = _start_loop

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._module.heartbeat.sync()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    on_validation_epoch_end = on_test_epoch_end = _log_epoch

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._signals.uninstall()  # This must come before Lightning restores the handlers that it had replaced.

    on_test_end = on_predict_end = on_validation_end

    # Cleaning up

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Undo all that the run changed. It may be called twice, and after an error that came before `setup`."""
        try:
            self._stop_watching_hosts()
            self._signals.uninstall()
            RunFolder.of(trainer).release()
        finally:
            undo_patches(trainer)
        cast(PolicyModule, pl_module).detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save what can be saved, and clean up. Lightning calls no `teardown` after an exception."""
        try:
            averaging.swap_back(trainer)
            if isinstance(exception, Interrupted):
                self._signals.save(trainer, exception)
            elif not isinstance(exception, KeyboardInterrupt):  # A second Ctrl-C does not wait for a save.
                self._signals.uninstall()  # Ctrl-C can then end a save that hangs.
                self._autosave.after_error(trainer, cast(PolicyModule, pl_module).heartbeat, exception)
        finally:
            if not isinstance(exception, Interrupted):
                self._stop_watching_hosts(exception)
            self.teardown(trainer, pl_module, "")
        if isinstance(exception, SIGTERMException):  # Lightning gives it the exit code 0.
            exception.code = 128 + signal.SIGTERM
        advise_on_memory(exception, _memory_advice(trainer))
        if not isinstance(exception, Interrupted):
            _kill_other_ranks_at_exit(trainer)

    def _stop_watching_hosts(self, error: BaseException | None = None) -> None:
        if self._host_watch:
            self._host_watch.stop(error)
            self._host_watch = None


class RoundMetrics:
    """Saves what a round has tracked up to its last completed optimizer step, and gives it to the resumed round.

    Rewards and the KL are tracked when a round begins, and logged when it ends. A resumed round would lack them.
    """

    def __init__(self) -> None:
        self._marked_step: int | None = None
        self._marked = Meters()
        self._loaded: list[dict[str, Any]] = []

    def mark(self, trainer: Trainer, module: PolicyModule) -> None:
        """Copy the meters between two steps. A resume repeats an unfinished step, which must not count twice."""
        self._marked_step = trainer.global_step
        self._marked = module.meters[True].copy()

    def forget_mark(self) -> None:
        self._marked_step = None

    def save(self, trainer: Trainer, module: PolicyModule, checkpoint: dict[str, Any]) -> None:
        """Put each rank's sums beside the round's experience, if the checkpoint holds one. This is a collective."""
        data_state = data_part(checkpoint)
        if not data_state or not data_state.get("experience"):
            return
        meters = module.meters[True]
        if self._marked_step == trainer.global_step:
            meters = self._marked
        data_state["metrics"] = module.heartbeat.ranks.gather(meters.state_dict())

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Keep a checkpoint's sums until training starts."""
        data_state = data_part(checkpoint) or {}
        self._loaded = data_state.get("metrics", [])

    def start(self, trainer: Trainer, module: PolicyModule) -> None:
        """Empty the meters, and fill in the sums of a round that goes on. Rank 0 takes those of all earlier ranks."""
        module.meters.clear()
        self.forget_mark()
        loaded = self._loaded
        self._loaded = []
        if not loaded or not trainer.is_global_zero:
            return
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        rounds_over, _ = data.position(trainer.global_step)
        if rounds_over == data.rounds:  # The round is over, because the run now takes fewer steps in each.
            return
        for state in loaded:
            module.meters[True].add(state)


class Heap:
    """Keeps freed memory in the process while it trains on a CPU, and decides when to hand some back.

    Freed blocks rarely suit the next request exactly, so the heap grows. A trim hands its free pages back to the
    system. Each page that is needed again must then be mapped anew, so this trims only where much is to be gained.
    """

    def __init__(self) -> None:
        self._is_keeping = False
        self._passes = 0

    @contextmanager
    def keeping_freed_memory(self) -> Iterator[None]:
        self._is_keeping = True
        keep_freed_memory()
        try:
            yield
        finally:
            self._is_keeping = False
            release_freed_memory()

    def around_sampling(self, plan: Plan | None) -> None:
        """Trim before and after a large KV cache, or the process would hold both the cache and the activations."""
        if self._is_keeping and plan and plan.cache_bytes > _LARGE_CACHE_BYTES:
            trim_freed_memory()

    def after_backward(self, plan: Plan | None) -> None:
        """Trim now and then if the process has outgrown the plan, as it does over many micro-batches of uneven size."""
        self._passes += 1
        is_due = self._passes % _PASSES_BETWEEN_HEAP_CHECKS == 0
        if not (is_due and self._is_keeping and plan):
            return
        planned_bytes = plan.peak.host / plan.job.hardware.devices_per_host
        if psutil.Process().memory_info().rss > planned_bytes:
            trim_freed_memory()


def _patch_for_this_run(trainer: Trainer) -> None:
    """Apply the patches that every run needs. `Runtime.teardown` undoes them."""
    patches = teardown_stack(trainer)
    if isinstance(trainer.strategy, ModelParallelStrategy):  # FSDP2 cannot gather into inference tensors.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            patches.enter_context(patch.object(loop, "inference_mode", False))
    patches.enter_context(configured_strategy(trainer))
    patches.enter_context(GuardedIO.of(trainer).checking_loads())
    patches.enter_context(letting_spike_detection_resume(trainer))
    patches.enter_context(killable_forks())
    # It lasts for the run, because backward must recompute a layer of the fallback with the same kernel.
    patches.enter_context(WITHOUT_CUDNN)


def _configure_model_and_cast(module: PolicyModule, configure_model: Callable[[], None]) -> None:
    """Call `configure_model`, and then cast the 16-bit weights that the user has unfrozen, before it or inside it."""
    configure_model()
    for network in module.networks.by_name().values():
        cast_to_fp32(network, frozen_too=False)


def _weights_to_cast_once(trainer: Trainer, module: PolicyModule) -> set[Tensor]:
    """Return the frozen weights that an fp32 run on a CPU holds in fp32, which is faster, if it has memory to spare."""
    plan = module.memory_plan
    if plan is None or plan.job.sharding != "none" or trainer.precision != "32-true" or module.quantization:
        return set()
    weights = weights_cast_in_each_pass(module)
    hardware = plan.job.hardware
    added_bytes = hardware.devices_per_host * sum(weight.nbytes for weight in weights)
    if plan.peak.host + added_bytes > _SPARE_BELOW * hardware.host_bytes:
        return set()
    return weights


def _destroy_earlier_engine(module: LightningModule) -> None:
    """Destroy an earlier run's DeepSpeed engine, whose hooks on the module would conflict with a new engine's."""
    engine = vars(module).pop("_deepspeed_engine", None)
    if engine is not None:
        engine.destroy()


def _report_untrained(folder: RunFolder) -> None:
    """Say that an evaluation scores the starting model, and how to score a run that the folder holds."""
    message = "No `ckpt_path` was given, so this scores `policy` as it was loaded."
    with suppress(UsageError):
        last = folder.store.last()
        if last:
            message += f" To score the run in {last}, pass ckpt_path=last or ckpt_path=best."
    rank_zero_info(message)


def _micro_batches(batch: object) -> list[Any]:
    """Split one of our batches. Any other batch is a single micro-batch."""
    if isinstance(batch, Batch):
        return batch.micro_batches()
    return [batch]


@contextmanager
def _around_micro_batch(trainer: Trainer, module: PolicyModule, micro_batch: object, is_last: bool) -> Iterator[None]:
    """Surround one forward and backward pass. Gradients are synchronised only in the last one of an optimizer step."""
    with ExitStack() as contexts:
        if zero_stage(trainer):
            engine: Any = trainer.model
            engine.set_gradient_accumulation_boundary(is_last and not is_accumulating(trainer))
        elif not is_last and isinstance(trainer.strategy, ParallelStrategy):
            contexts.enter_context(trainer.strategy.block_backward_sync())
        contexts.enter_context(module.saving_memory(micro_batch))
        yield
    if not is_last:
        module.heartbeat.sync()  # A signal then need not wait for the whole step.


def _free_gradients(trainer: Trainer) -> None:
    """Free the last step's gradients, which Lightning would keep through sampling and the next forward pass."""
    if trainer.lightning_module.automatic_optimization and not zero_stage(trainer):
        trainer.optimizers[0].zero_grad()


def _memory_advice(trainer: Trainer) -> str:
    """Return what to try if the run has just run out of memory."""
    has_loaders = trainer.train_dataloader is not None or trainer.val_dataloaders or trainer.test_dataloaders
    if not has_loaders:
        return _ADVICE_WHILE_LOADING
    if trainer.training:
        return _ADVICE_WHILE_TRAINING
    return _ADVICE_WHILE_EVALUATING


def _kill_other_ranks_at_exit(trainer: Trainer) -> None:
    """After an error, have this process kill the ranks that it started when it exits.

    Over NCCL they would otherwise wait for it until the timeout. The exit hook concerns only this run's processes.
    """
    launcher: Any = trainer.strategy.launcher
    if getattr(launcher, "procs", None):
        atexit.register(launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL.
