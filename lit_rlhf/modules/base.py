"""What every algorithm shares: its networks, its optimizer, its checkpoints and export."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rlhf._patches.lightning import (
    constructor_arguments,
    incoming_checkpoint,
    logged_metrics,
    set_hyperparameters,
    trainer_of,
)
from lit_rlhf.callbacks.progress import RunProgress
from lit_rlhf.callbacks.runtime import Runtime
from lit_rlhf.chat.template import fix_date
from lit_rlhf.checkpoints import files, hub, weights
from lit_rlhf.checkpoints.export import DType, Form, as_trained, local_models, whole_copy, write_model
from lit_rlhf.checkpoints.format import FORMAT_VERSION, KEY, migrate, own_part, saved_defaults
from lit_rlhf.checkpoints.rebuilding import describe_policy, loads_as_causal_lm, pack_tokenizer
from lit_rlhf.checkpoints.run_metadata import RunMetadata, new_id
from lit_rlhf.checkpoints.settings import plain, storable
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.core.defaults import Defaults
from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.options import OptionOf, options_of, with_options
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.seeds import seeded
from lit_rlhf.data.micro_batches import TokenBudget
from lit_rlhf.data.prompts import end_of_turn
from lit_rlhf.data.steps import Workload
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.distributed.sharding import is_sharded, shard_fully, shards_weights
from lit_rlhf.distributed.strategy import (
    finish_prefetch,
    match_engine_dtype,
    mixed_dtype,
    optimizer_class,
    require_shardable_optimizer,
    sharded_loading,
    zero_stage,
)
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.plan import Plan, make_plan
from lit_rlhf.metrics import Meters, Values
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.loading import load_module
from lit_rlhf.modules.optimization import Decay, Optimization, Rates, clip_gradients
from lit_rlhf.modules.planning import describe_job, require_fit, require_room_to_load, without_training
from lit_rlhf.runtime import averaging, loggers, wandb_run
from lit_rlhf.runtime.guarded_io import describe_strategy
from lit_rlhf.runtime.protocols import Veto
from lit_rlhf.runtime.refusals import require_no_training_as_a_child, require_usable_parts
from lit_rlhf.runtime.resume import describe_trainer
from lit_rlhf.runtime.run_folder import RunFolder

_NETWORKS = ("policy", "reference", "critic", "teacher")
_TOKENS_WITHOUT_A_TRAINER = 1024


@with_options
class PolicyModule(LightningModule):
    """A language model under training. Its networks load in `configure_model`, which the Trainer calls.

    Args:
        policy: A hub id, a folder, a LoRA adapter's folder, or a module, which is then trained in place.
        tokenizer: A hub id, a folder or a tokenizer. By default, the policy's.
        model_kwargs: For `from_pretrained`: revision, trust_remote_code (off by default), and the dtype of frozen
            weights, which otherwise follows the Trainer's precision. Those that train are fp32, unless it is `-true`.
        lora: Train low-rank adapters in place of the weights.
        quantization: With `lora`, keep the frozen base in 4 bits (QLoRA). It needs bitsandbytes.
        vision: For a policy that takes images: whether its vision tower trains, and its processor's settings.
        micro_batch_tokens: The most tokens in one forward and backward pass. It changes memory and time only. By
            default it follows from the model, the precision, the strategy and the device's total memory.
        gradient_checkpointing: Always recompute each layer in backward, to save memory. Otherwise that happens only
            in a step that has a sequence which does not fit without it, or which exceeds your `micro_batch_tokens`.
        fast_path: Use the packed pass and the grouped sampler wherever they prove equal to the model's own forward.
        head_bytes: Memory that the logits of a training pass may take.
        seed: Fixes samples, shuffles and new weights. By default the checkpoint's, or else torch's.
        lr: The learning rate. By default it is 1e-6, or 2e-5 for SFT and 1e-5 for reward modelling, and ten times that
            for adapters.
        weight_decay: Decoupled weight decay. At 0, an `optimizer` keeps its own.
        optimizer: Makes another optimizer than AdamW from parameter groups. Set the rate there or in `lr`, not in both.
        lr_multipliers: Scales the rate of each parameter whose name contains a key; the first match holds.
        warmup_steps: Optimizer steps over which the rate rises from 0.
        lr_decay: How the rate falls to 0 over the rest of the run.
        lr_scheduler: Makes another schedule from the optimizer. It steps with every optimizer step.
    """

    policy: Policy
    networks_class = Networks
    default_lr = 1e-6  # of weights that train whole
    logs_each_step = False  # otherwise, `track`ed metrics are means over an epoch
    tokenizer, model_kwargs, lora = OptionOf("networks"), OptionOf("networks"), OptionOf("networks")
    gradient_checkpointing, fast_path, head_bytes = OptionOf("networks"), OptionOf("networks"), OptionOf("networks")
    quantization, vision = OptionOf("networks"), OptionOf("networks")
    weight_decay, lr_multipliers = OptionOf("_optimization"), OptionOf("_optimization")
    warmup_steps, lr_decay = OptionOf("_optimization"), OptionOf("_optimization")
    optimizer_settings = OptionOf("_optimization")
    optimizer_name = OptionOf("_optimization")
    rates_in_use = OptionOf("_optimization")
    config_has_defaults = OptionOf("_optimization")

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        tokenizer: TokenizerSource | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        vision: Vision | None = None,
        micro_batch_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__()
        set_hyperparameters(self, plain(constructor_arguments(self)))
        if seed is not None:
            require_count("seed", seed, minimum=0)
        if micro_batch_tokens is not None:
            require_count("micro_batch_tokens", micro_batch_tokens)
        self.micro_batch_tokens = micro_batch_tokens
        self.memory_plan: Plan | None = None  # of the latest Trainer
        self._defaults = Defaults()
        self._optimization = Optimization(**options_of(Optimization, locals()))
        self.networks = self.networks_class(**options_of(Networks, locals()))
        self.heartbeat = Heartbeat()
        self.meters: dict[bool, Meters] = defaultdict(Meters)  # by whether the Trainer is training
        self.prompt_format: dict[str, Any] = {}  # of the data, for `generate` and `export`
        self.date: str | None = None  # on which the run began, for chat templates that print one
        self.seed, self._given_seed = torch.initial_seed() if seed is None else seed, seed
        self._built = self._are_paths_verified = False
        self._exact_buffers: dict[str, Tensor] = {}
        self._run_metadata = RunMetadata()  # of the weights as the `fit` in progress found them
        self._launch = ""  # the id of that `fit`

    def __getattr__(self, name: str) -> Any:
        if name not in _NETWORKS or vars(self).get("_built", True) or name in dict(self.named_children()):
            return super().__getattr__(name)
        if name != "policy" or not isinstance(self.networks.source, nn.Module):
            raise AttributeError(f"`{name}` is not loaded yet. A Trainer loads it, and so does `configure_model()`.")
        if self.networks.policy is None:  # the model is in memory, and is only wrapped
            with torch.inference_mode(False), seeded(self.seed, "new weights"):
                self.networks.load_policy()
        return self.networks.policy

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _NETWORKS and vars(self).get("_built"):  # or a replaced policy would train, and the old one sample
            setattr(self.networks, name, value)
        if name != "trainer" or not isinstance(value, Trainer):
            return
        if value.lightning_module not in (self, None):
            require_no_training_as_a_child(value, self, is_loaded=self._built)
        else:
            RunFolder.of(value)  # no hook comes before `ckpt_path="last"` is resolved

    @property
    def lr(self) -> float:
        """The `lr` that was given, or else the default for this policy."""
        if self._optimization.lr is not None:
            return self._optimization.lr
        return self.default_lr * (self._defaults.adapter_lr_factor if self.lora else 1)

    @lr.setter
    def lr(self, value: float | None) -> None:
        if "_optimization" in vars(self):  # what is set before our constructor runs, that constructor replaces
            self._optimization.lr = value

    @property
    def token_budget(self) -> TokenBudget:
        if self.memory_plan is None:
            return TokenBudget(self.micro_batch_tokens or _TOKENS_WITHOUT_A_TRAINER)
        return self.memory_plan.budget

    @property
    def attached_trainer(self) -> Trainer | None:
        return trainer_of(self)

    @property
    def run_metadata(self) -> RunMetadata:
        """Which run these weights come from, and how far it has got."""
        metadata = self._run_metadata
        if self._launch:
            metadata = metadata.trained(self._launch, self.trainer.global_step)
            metadata = replace(metadata, metrics=metadata.metrics | logged_metrics(self.trainer))
        return replace(metadata, algorithm=type(self).__name__, sources=sorted(set(local_models(self.sources()))))

    def sources(self) -> list[object]:
        """Settings and names, among which are the folders of all the models that the run loads."""
        models = [network.model for network in self.networks.by_name().values()]
        return [plain(self.hparams), *(getattr(each, "name_or_path", None) for each in (*models, self.tokenizer))]

    def build(self) -> None:
        """Load the networks, once."""
        if self._built:
            return
        self.seed = self.heartbeat.ranks.gather(torch.initial_seed() if self._given_seed is None else self.seed)[0]
        self._built, self.networks.loading = True, partial(sharded_loading, self.attached_trainer)
        self.networks.frozen_dtype = mixed_dtype(trainer := self.attached_trainer)
        self.networks.quantizing_device = trainer.strategy.root_device if trainer else self.device
        self.networks.loads_as_causal_lm = loads_as_causal_lm(incoming_checkpoint())
        try:
            with torch.inference_mode(False), seeded(self.seed, "new weights"):
                self.build_networks()
        except BaseException:
            self._built = False
            raise
        finally:
            self.networks.loading = nullcontext
        stored = nn.Module.state_dict(self)
        buffers = {name: b for name, b in self.named_buffers() if name not in stored and b.dtype == torch.float32}
        self._exact_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        match_engine_dtype(self, self.attached_trainer)

    def build_networks(self) -> None:
        """Subclasses add theirs after calling this. Each is a submodule, so that strategies and checkpoints find it."""
        if self.networks.policy is None:
            self.networks.load_policy()
        self.policy, _ = self.networks.policy, self.tokenizer  # a wrong one is reported before more models load

    def configure_model(self) -> None:
        self.build()
        if (trainer := self.attached_trainer) and isinstance(trainer.strategy, ModelParallelStrategy):
            shard_fully(self, trainer, list(self.networks.by_name().values()))

    def configure_callbacks(self) -> list[Callback]:
        require_usable_parts(self.trainer, self)
        wandb_run.prepare(self.trainer)
        loggers.adapt(self.trainer)
        averaging.adapt(self.trainer, self)
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        return [kind() for kind in self.default_callbacks() if not any(isinstance(each, kind) for each in present)]

    def default_callbacks(self) -> list[type[Callback]]:
        return [Runtime, RunProgress]

    def check_strategy(self) -> None:
        """Refuse options that the Trainer's strategy does not support."""
        require(
            not (self.quantization and shards_weights(self.trainer)),
            "ZeRO-3 and FSDP2 cannot shard the 4-bit weights of `quantization`. Use DDP, or ZeRO stage 1 or 2.",
        )
        require_shardable_optimizer(optimizer_class(self._optimization.optimizer), self.trainer)

    def attach(self) -> None:
        """Runs in every Trainer's set-up."""
        self.check_strategy()
        self.heartbeat.ranks, self.heartbeat.signal = Ranks.of(self.trainer), 0
        self._are_paths_verified = self.networks.are_paths_verified = False
        self.memory_plan = None
        self._preview_checkpoint()
        self._hardware = Hardware.of(self.heartbeat.ranks, self.trainer.num_nodes)
        if self.trainer.state.fn == "fit" and not self._built and not isinstance(self.networks.source, nn.Module):
            outline = self.networks.policy_outline(mixed_dtype(self.trainer))
            require_room_to_load(describe_job(outline, self.trainer, self._hardware, self._optimization.optimizer))
        self.build()
        self.train()
        self.date = self.date or self.heartbeat.ranks.gather(datetime.now().isoformat())[0]
        fix_date(self.tokenizer, self.date)
        if self.trainer.state.fn == "fit":  # a checkpoint that is loaded next replaces the new run's metadata
            metadata = self._run_metadata if self.trainer.global_step else RunMetadata()
            # All ranks take the first one's ids, since any of them may have to save.
            self._run_metadata, self._launch = self.heartbeat.ranks.gather((metadata, new_id()))[0]

    def _preview_checkpoint(self) -> None:
        """Take what is needed of the incoming checkpoint before Lightning loads it: to read data, and to optimize."""
        self._optimization.resumed_optimizer_name = None
        if checkpoint := files.outline_if_readable(incoming_checkpoint()):
            self._defaults.restore(saved_defaults(checkpoint))
            self._optimization.resumed_optimizer_name = own_part(checkpoint)["state"]["optimizer_name"] or None
            self.date = own_part(checkpoint)["state"]["date"]

    @property
    def tool_schemas(self) -> list[dict]:
        """Those of the tools that the policy is offered."""
        return []

    @property
    def raw_templates(self) -> bool:
        """Whether this run began when a `template` switched the chat template off."""
        return self._defaults.raw_templates

    def describe_job(self, hardware: Hardware, workload: Workload) -> Job:
        """Return this run as the memory plan sees it. Subclasses add what they hold beside the networks."""
        job = describe_job(self.networks, self.trainer, hardware, self._optimization.optimizer)
        return replace(job, workload=workload, micro_batch_tokens=self.micro_batch_tokens)

    def plan_memory(self, workload: Workload) -> None:
        """Work out the token budget for the Trainer that is running, and refuse a `fit` that cannot fit."""
        job = self.describe_job(self._hardware, workload)
        is_fit = self.trainer.state.fn == "fit"
        plan = make_plan(job if is_fit else without_training(job))
        if is_fit and plan != self.memory_plan:
            require_fit(plan)
        self.memory_plan = plan

    def detach(self) -> None:
        """Runs when a Trainer ends. After it, a rank may call `generate` by itself."""
        self.heartbeat.ranks = Ranks()
        if self._launch:
            self._run_metadata, self._launch = self.run_metadata, ""

    def verify_fast_paths(self) -> None:
        """Prove the fast paths, once the weights are where and what they will be."""
        self.build()
        if self._are_paths_verified and not self.networks.awaits_image_check:
            return
        if self._are_paths_verified:
            finish_prefetch(self.attached_trainer)
        for name, exact in self._exact_buffers.items():  # rotary frequencies in bf16 would blur long positions
            owner, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(owner), leaf, exact.to(self.get_buffer(name).device))
        self.networks.end_of_turn = end_of_turn(self.prompt_format, self.tokenizer)
        self._run_start_up_checks(replace(self.heartbeat.ranks, device=self.device))
        self._are_paths_verified = True
        if self.memory_plan and self._is_running:  # the plan assumed the paths that were likely
            self.plan_memory(self.memory_plan.job.workload)

    @property
    def _is_running(self) -> bool:
        return self.attached_trainer is not None and self.trainer.state.status == "running"

    def _run_start_up_checks(self, ranks: Ranks) -> None:
        with self.autocast():
            self.networks.verify_fast_paths(ranks, expects_images=self.expects_images)

    @property
    def expects_images(self) -> bool:
        """Whether some may come that are not in the data."""
        return False

    def autocast(self) -> AbstractContextManager:
        """The Trainer's mixed precision, for passes outside its steps."""
        plugin = self.attached_trainer and self.attached_trainer.precision_plugin
        return plugin.forward_context() if isinstance(plugin, MixedPrecision) else nullcontext()

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """Log the mean of these values over the round and all ranks. `mask` hides some of them."""
        if trainer := self.attached_trainer:
            self.meters[trainer.training].track(name, values, mask)

    def log(self, *args: Any, **kwargs: Any) -> None:
        kwargs["batch_size"] = kwargs.get("batch_size") or 1  # Lightning cannot read one from an unpadded batch
        super().log(*args, **kwargs)

    def optimizer_rates(self) -> Rates:
        """Return what the optimizer needs to give each parameter its learning rate."""
        return Rates(self.default_lr)

    def own_clips(self) -> Mapping[str, float]:
        """Gradient norms that replace the Trainer's, by the start of a parameter's name."""
        return {}

    def vetoes_step(self) -> Veto:
        """Whether to drop the gradients just accumulated. Called on every rank, which must all agree."""
        return False

    def configure_optimizers(self) -> Any:
        return self._optimization.configure(self.trainer, self, self.optimizer_rates(), self._defaults)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clips all parameters as one, and refuses a fused optimizer in mixed precision."""
        if not zero_stage(self.trainer):  # DeepSpeed clips inside its step
            by_value = (gradient_clip_algorithm or self.trainer.gradient_clip_algorithm) == "value"
            limit = gradient_clip_val or self.trainer.gradient_clip_val
            clip_gradients(self, limit, by_value=by_value, norms=self.own_clips())

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        self.build()
        return super().parameters(recurse)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        self.build()
        state = super().state_dict(*args, **kwargs)
        for name in weights.frozen_names(self):
            state.pop(kwargs.get("prefix", "") + name, None)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.build()
        report = super().load_state_dict(state_dict, strict=False, assign=assign)
        frozen = weights.frozen_names(self)
        report.missing_keys[:] = [name for name in report.missing_keys if name not in frozen]
        report.unexpected_keys[:] = weights.unknown_names(self, report.unexpected_keys)
        require(not strict or not (report.missing_keys or report.unexpected_keys), f"The weights do not fit: {report}")
        return report

    def run_state(self) -> dict[str, Any]:
        """Plain values that a resumed run needs. Subclasses add theirs."""
        self.build()
        state = {"optimizer": self.optimizer_settings, "seed": self.seed, "prompt_format": self.prompt_format}
        state |= {"optimizer_name": self.optimizer_name, "defaults": asdict(self._defaults), "date": self.date}
        return state | {"tools": plain(self.tool_schemas), "policy": describe_policy(self.networks)}

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        self.seed = state["seed"] if self._given_seed is None else self._given_seed
        self.prompt_format = self.prompt_format or state["prompt_format"]
        self.date = state["date"] or self.date
        fix_date(self.tokenizer, self.date)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        finish_prefetch(self.trainer)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = storable(self.hparams)
        if data_settings := checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY):
            checkpoint[LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY] = without_secrets(data_settings)
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "strategy": describe_strategy(self.trainer),
            **weights.describe_weights(self, self.networks),
            "state": self.run_state(),
            "trainer": describe_trainer(self.trainer),
            "run": dict(vars(self.run_metadata)),
            "tokenizer": pack_tokenizer(self.networks),
        }

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raise a `UsageError` unless the checkpoint fits this module."""
        weights.require_same_weights(self, self.networks, own_part(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)  # a `CheckpointIO` of the user's may have read it
        self.check_checkpoint(checkpoint)
        if self.attached_trainer and self.trainer.precision == "64-true":
            self.double()  # Lightning converts only after loading, which would have rounded the weights
        weights.restore_frozen(self, self.networks, own_part(checkpoint))
        self.load_run_state(own_part(checkpoint)["state"])
        self._defaults.restore(saved_defaults(checkpoint))
        self._run_metadata = RunMetadata.of(checkpoint)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike,
        map_location: torch.device | str | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        allow: Collection[str] = (),
        trust_remote_code: bool = False,
        **kwargs: object,
    ) -> Self:
        """Build the module that saved a checkpoint. Further keywords replace its saved arguments.

        Args:
            checkpoint_path: A checkpoint file, a ZeRO or FSDP2 folder, or a run's folder. It may be an fsspec URL.
            map_location: The device to move the module to.
            strict: Whether every weight must be in the checkpoint.
            weights_only: False trusts the file with everything, which includes running its code.
            allow: Modules, classes and functions that the saved arguments may name beside ours, by import path.
            trust_remote_code: Run the code of a model or tokenizer that the run itself trusted.
        """
        module = load_module(cls, checkpoint_path, kwargs, strict, weights_only, allow, trust_remote_code)
        return module if map_location is None else module.to(map_location)

    def export(
        self,
        folder: str | os.PathLike,
        *,
        adapter: bool = False,
        best: bool = False,
        dtype: DType | None = None,
        push_to_hub: str | None = None,
    ) -> None:
        """Write the policy and tokenizer for `from_pretrained`. Under ZeRO-3 or FSDP2, call it on every rank.

        Args:
            folder: Where to write. A model that is there already is backed up.
            adapter: For a LoRA run, write the adapter alone instead of merging it.
            best: Write the best checkpoint by its monitored metric, in place of the weights as they are.
            dtype: Of the weights. By default they stay as they were trained, which is mostly float32.
            push_to_hub: A repository on the Hugging Face Hub to upload the export to. A new one is private.
        """
        self.build()
        form, trainer, sharded = Form(adapter, dtype), self.attached_trainer, is_sharded(self.policy)
        require(trainer or not best, "`best` needs the Trainer of the run; or use `lit-rlhf export --best true`.")
        if sharded:
            finish_prefetch(trainer)
        writes = trainer is None or trainer.is_global_zero
        replica = whole_copy(self.policy.model) if writes or sharded else None
        try:
            if writes:
                checkpoint = RunFolder.of(self.trainer).read_best(self.run_metadata) if best else None
                self.networks.end_of_turn = end_of_turn(self.prompt_format, self.tokenizer)
                trained = as_trained(
                    self.networks,
                    replica,
                    self.run_metadata,
                    self.prompt_format,
                    self.tool_schemas,
                    self.hparams,
                    checkpoint,
                )
                write_model(trained, folder, form)
        finally:
            if sharded and trainer:  # a rank that went on and failed would have rank 0 killed while it writes
                trainer.strategy.barrier("export")
        if writes and push_to_hub:
            hub.push(as_path(folder), push_to_hub)
