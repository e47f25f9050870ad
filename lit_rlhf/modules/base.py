"""`PolicyModule`, the base of every algorithm.

Its methods follow the order of a run: loading the networks, set-up under a Trainer, the start-up checks, training,
checkpoints and export.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any, Literal, Self, Unpack

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rlhf._patches.lightning import incoming_checkpoint, logged_metrics, trainer_of
from lit_rlhf.chat.template import fix_date, names_a_template_file
from lit_rlhf.checkpoints import files, weights
from lit_rlhf.checkpoints.export import DType, local_models, with_subfolders
from lit_rlhf.checkpoints.format import FORMAT_VERSION, KEY, lit_rlhf_part, migrate, saved_defaults
from lit_rlhf.checkpoints.rebuilding import describe_policy, loads_as_causal_lm, pack_tokenizer
from lit_rlhf.checkpoints.run_metadata import RunMetadata, new_id
from lit_rlhf.checkpoints.settings import plain, storable
from lit_rlhf.core.defaults import Defaults
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.options import options_of, read_only, with_options
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.seeds import seeded
from lit_rlhf.data.base import Example
from lit_rlhf.data.prompts import end_of_turn
from lit_rlhf.data.steps import TokenBudget, Workload, step_batches
from lit_rlhf.distributed.context_parallel import context_ranks
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.placement import FullyShardedPlacement, Placement, has_pending_weights, placement_for
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.distributed.strategy import (
    finish_prefetch,
    match_engine_dtype,
    mixed_dtype,
    optimizer_class,
    require_shardable_optimizer,
    shards_weights,
    zero_stage,
)
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.plan import Plan
from lit_rlhf.metrics import Meters, Values
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.split_check import require_splittable, verify_split_passes
from lit_rlhf.models.tree_check import verify_prefix_trees
from lit_rlhf.modules.exporting import export_policy
from lit_rlhf.modules.loading import copy_fp32_buffers, load_module, record_hyperparameters, restore_buffers
from lit_rlhf.modules.optimization import Optimization, Rates, clip_gradients
from lit_rlhf.modules.options import PolicyOptions
from lit_rlhf.modules.planning import describe_job, plan_job, require_room_to_load
from lit_rlhf.runtime import averaging, loggers
from lit_rlhf.runtime.guarded_io import describe_strategy
from lit_rlhf.runtime.refusals import (
    refuse_tensor_parallelism,
    require_divisible_devices,
    require_no_training_as_a_child,
    require_usable_parts,
)
from lit_rlhf.runtime.resume import describe_trainer
from lit_rlhf.runtime.run_folder import RunFolder

Passes = Callable[[Batch], Mapping[str, Tensor]]  # runs networks on a micro-batch, and names their (T,) results
Veto = bool | Literal["round"]  # whether to drop a step's gradients; "round" drops the round's later steps too

_NETWORKS = ("policy", "reference", "critic", "teacher")
_TOKENS_WITHOUT_A_TRAINER = 1024
# A packed pass that keeps no activations has room for this many token budgets, and so repeats fewer prompts.
_BUDGETS_WITHOUT_GRADIENTS = 2


@with_options
class PolicyModule(LightningModule):
    """A language model under training. Its networks load in `configure_model`, which the Trainer calls.

    Model options:
        policy: A hub id, a folder, a LoRA adapter's folder, or a module, which is then trained in place.
    """

    policy: Policy
    networks_class = Networks
    default_lr = 1e-6  # for weights that train without an adapter
    logs_each_step = False  # Otherwise, the metrics of `track` are means over an epoch.

    tokenizer = read_only("networks.tokenizer")
    model_kwargs = read_only("networks.model_kwargs")
    lora = read_only("networks.lora")
    quantization = read_only("networks.quantization")
    vision = read_only("networks.vision")
    gradient_checkpointing = read_only("networks.gradient_checkpointing")
    fast_path = read_only("networks.fast_path")
    head_bytes = read_only("networks.head_bytes")
    weight_decay = read_only("_optimization.weight_decay")
    lr_multipliers = read_only("_optimization.lr_multipliers")
    warmup_steps = read_only("_optimization.warmup_steps")
    lr_decay = read_only("_optimization.lr_decay")
    min_lr_ratio = read_only("_optimization.min_lr_ratio")
    optimizer_settings = read_only("_optimization.optimizer_settings")
    optimizer_name = read_only("_optimization.optimizer_name")
    rates_in_use = read_only("_optimization.rates_in_use")

    def __init__(self, policy: str | nn.Module, **given: Unpack[PolicyOptions]) -> None:
        options = PolicyOptions(**given)
        super().__init__()
        record_hyperparameters(self)
        self._given_seed = options["seed"]
        if self._given_seed is None:
            self.seed = torch.initial_seed()
        else:
            require_count("seed", self._given_seed, minimum=0)
            self.seed = self._given_seed
        self.micro_batch_tokens = options["micro_batch_tokens"]
        if self.micro_batch_tokens is not None:
            require_count("micro_batch_tokens", self.micro_batch_tokens)
        self.context_parallel_size = options["context_parallel_size"]
        require_count("context_parallel_size", self.context_parallel_size)

        self._defaults = Defaults()
        self._optimization = Optimization(**options_of(Optimization, options))
        self.networks = self.networks_class(policy, **options_of(Networks, options))
        # Lightning's own CLI writes each default of an optimizer into the config, where it looks like the user's.
        self.config_has_defaults = True
        self.memory_plan: Plan | None = None  # for the latest Trainer
        self.heartbeat = Heartbeat()
        self.meters: dict[bool, Meters] = defaultdict(Meters)  # by whether the Trainer is training
        self.prompt_format: dict[str, Any] = {}  # the data's settings, which `generate` and `export` need
        self.test_format: dict[str, Any] = {}  # those of the test prompts, while they are being sampled
        self.date: str | None = None  # when the run began, for chat templates that print a date
        self._built = False
        self._are_paths_verified = False
        self._fp32_buffers: dict[str, Tensor] = {}
        self._run_metadata = RunMetadata()  # of the weights as the `fit` in progress found them
        self.fit_id = ""  # the id of that `fit`, in the lineage of checkpoints

    def fix_seed(self, seed: int) -> None:
        """Use this seed, as if the constructor had been given it."""
        self._given_seed = seed
        self.seed = seed

    # Loading the networks

    def configure_model(self) -> None:
        self.build()
        trainer = self.attached_trainer
        if trainer and isinstance(trainer.strategy, ModelParallelStrategy):
            FullyShardedPlacement(trainer).shard(self, list(self.networks.by_name().values()))

    def build(self) -> None:
        """Load the networks, unless they are loaded already."""
        if self._built:
            return
        if self._given_seed is None:
            self.seed = torch.initial_seed()
        self.seed = self.heartbeat.ranks.gather(self.seed)[0]

        trainer = self.attached_trainer
        self._built = True
        if not self.networks.without_weights:
            self.networks.placement = placement_for(trainer)
        self.networks.frozen_dtype = mixed_dtype(trainer)
        self.networks.quantizing_device = trainer.strategy.root_device if trainer else self.device
        self.networks.loads_as_causal_lm = loads_as_causal_lm(incoming_checkpoint())
        try:
            with torch.inference_mode(False), seeded(self.seed, "new weights"):
                self.build_networks()
                self.networks.placement.place_built(self)
            if self.context_parallel_size > 1:
                require_splittable(self.networks)
        except BaseException:
            self._built = False
            raise
        finally:
            self.networks.placement = Placement()
        self._fp32_buffers = copy_fp32_buffers(self)
        match_engine_dtype(self, trainer)

    def build_networks(self) -> None:
        """Load the policy. A subclass then adds its networks as submodules, for strategies and checkpoints to find."""
        if self.networks.policy is None:
            self.networks.load_policy()
        _ = self.tokenizer  # Loading it now reports a wrong one before more models load.
        self.policy = self.networks.policy

    def __getattr__(self, name: str) -> Any:
        """Say how to load a network that is read too early. A policy that was given as a module needs no loading."""
        if name not in _NETWORKS or vars(self).get("_built", True) or name in dict(self.named_children()):
            return super().__getattr__(name)
        if name != "policy" or not isinstance(self.networks.source, nn.Module):
            raise AttributeError(f"`{name}` is not loaded yet. A Trainer loads it, and so does `configure_model()`.")
        if self.networks.policy is None:
            with torch.inference_mode(False), seeded(self.seed, "new weights"):
                self.networks.load_policy()
        return self.networks.policy

    def require_unreplaced_networks(self) -> None:
        """Refuse a network that was assigned after loading. It would train, while the loaded one went on sampling."""
        for name in _NETWORKS:
            loaded = getattr(self.networks, name)
            if loaded is None:
                continue
            in_use = getattr(self, name, None)
            if in_use is not None and in_use is not loaded:
                raise UsageError(
                    f"`{name}` was replaced after it was loaded, so the run would use two different models. "
                    f"Give your model to the constructor, as in `{type(self).__name__}({name}=...)`."
                )

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        self.build()
        return super().parameters(recurse)

    # Set-up and teardown under a Trainer

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """Set up the run's folder here, because Lightning calls no hook before it resolves `ckpt_path="last"`."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if not isinstance(trainer, Trainer):
            return
        if trainer.lightning_module in (self, None):
            RunFolder.of(trainer)
        else:
            require_no_training_as_a_child(trainer, self, is_loaded=self._built)

    @property
    def attached_trainer(self) -> Trainer | None:
        """The module's Trainer, or None where `trainer` would raise."""
        return trainer_of(self)

    @property
    def _is_running(self) -> bool:
        return self.attached_trainer is not None and self.trainer.state.status == "running"

    def configure_callbacks(self) -> list[Callback]:
        require_usable_parts(self.trainer, self)
        refuse_tensor_parallelism(self.trainer)
        loggers.prepare_wandb(self.trainer)
        loggers.adapt(self.trainer)
        averaging.adapt(self.trainer, self)
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        added = []
        for callback_class in self.default_callbacks():
            if not any(isinstance(callback, callback_class) for callback in present):
                added.append(callback_class())
        return added

    def default_callbacks(self) -> list[type[Callback]]:
        """Return the callbacks to add to a Trainer that does not have them. `Runtime` must be the first."""
        raise NotImplementedError

    def attach(self) -> None:
        """Prepare for the Trainer that is starting. The `Runtime` callback calls this in every set-up."""
        self.check_strategy()
        ranks = Ranks.of(self.trainer)
        self.heartbeat.ranks = ranks
        self.heartbeat.signal = 0
        self._are_paths_verified = False
        self.networks.are_paths_verified = False
        self.memory_plan = None
        self._preview_checkpoint()
        self._hardware = Hardware.of(ranks, self.trainer.num_nodes)
        is_fit = self.trainer.state.fn == "fit"
        if is_fit and not self._built:
            require_room_to_load(self.networks, self.trainer, self._hardware, self._optimization.optimizer)
        self.build()
        self.train()
        if not self.date:
            self.date = ranks.gather(datetime.now().isoformat())[0]
        fix_date(self.tokenizer, self.date)
        if is_fit:
            # A checkpoint that is loaded next replaces the new run's metadata.
            metadata = self._run_metadata if self.trainer.global_step else RunMetadata()
            # All ranks take the first one's ids, since any of them may have to save.
            self._run_metadata, self.fit_id = ranks.gather((metadata, new_id()))[0]

    def check_strategy(self) -> None:
        """Refuse options that the Trainer's strategy does not support."""
        require(
            not (self.quantization and shards_weights(self.trainer)),
            "ZeRO-3 and FSDP2 cannot shard the 4-bit weights of `quantization`. Use DDP, or ZeRO stage 1 or 2.",
        )
        require_shardable_optimizer(optimizer_class(self._optimization.optimizer), self.trainer)
        require_divisible_devices(self.trainer, self.context_parallel_size)

    @property
    def ranks_per_micro_batch(self) -> int:
        """The `context_parallel_size` in use. Outside `fit`, it is lowered to what the devices allow."""
        return math.gcd(self.context_parallel_size, self.heartbeat.ranks.size)

    def _preview_checkpoint(self) -> None:
        """Read what the data and the optimizer need from the incoming checkpoint, before Lightning loads it."""
        self._optimization.resumed_optimizer_name = None
        checkpoint = files.outline_if_readable(incoming_checkpoint())
        if not checkpoint:
            return
        self.restore_defaults(saved_defaults(checkpoint))
        state = lit_rlhf_part(checkpoint)["state"]
        self._optimization.resumed_optimizer_name = state["optimizer_name"] or None
        self.date = state["date"]

    def restore_defaults(self, saved: Mapping[str, Any]) -> None:
        """Take on the defaults with which a checkpoint's run began."""
        self._defaults.restore(saved)

    @property
    def raw_templates(self) -> bool:
        """Whether this run began under a release in which a `template` switched the chat template off."""
        return self._defaults.raw_templates

    def describe_job(self, hardware: Hardware, workload: Workload) -> Job:
        """Return this run as the memory plan sees it. Subclasses add what they hold beside the networks."""
        job = describe_job(self.networks, self.trainer, hardware, self._optimization.optimizer)
        size = math.gcd(self.context_parallel_size, hardware.devices)  # An evaluation may have fewer devices.
        return replace(job, workload=workload, micro_batch_tokens=self.micro_batch_tokens, context_parallel_size=size)

    def plan_memory(self, workload: Workload) -> None:
        """Work out the token budget for the Trainer that is running, and refuse a `fit` that cannot fit."""
        job = self.describe_job(self._hardware, workload)
        self.memory_plan = plan_job(job, trains=self.trainer.state.fn == "fit", previous=self.memory_plan)

    @property
    def token_budget(self) -> TokenBudget:
        """How many tokens a micro-batch may hold."""
        if self.memory_plan is None:
            return TokenBudget(self.micro_batch_tokens or _TOKENS_WITHOUT_A_TRAINER)
        return replace(self.memory_plan.budget, context_parallel_size=self.ranks_per_micro_batch)

    def detach(self) -> None:
        """Let go of the Trainer that is ending. After this, a rank may call `generate` by itself."""
        self.heartbeat.ranks = Ranks()
        if self.fit_id:
            self._run_metadata = self.run_metadata
            self.fit_id = ""

    # The start-up checks

    def verify_fast_paths(self) -> None:
        """Check the fast paths against the standard forward pass, once the weights have their device and dtype."""
        self.build()
        self.require_unreplaced_networks()
        if self._are_paths_verified:
            if not self.networks.awaits_image_check:
                return
            finish_prefetch(self.attached_trainer)
        require(
            not has_pending_weights(self),
            "Under FSDP2, an override of `configure_model` must call its parent's, which casts and shards the weights.",
        )
        restore_buffers(self, self._fp32_buffers)
        self.networks.end_of_turn = end_of_turn(self.test_format or self.prompt_format, self.tokenizer)
        self._run_start_up_checks(replace(self.heartbeat.ranks, device=self.device))
        self._are_paths_verified = True
        if self.memory_plan and self._is_running:  # The plan was made with a forecast of which paths would pass.
            self.plan_memory(self.memory_plan.job.workload)

    def _run_start_up_checks(self, ranks: Ranks) -> None:
        with self.autocast():
            self.networks.verify_fast_paths(ranks, expects_images=self.expects_images)
            if self.expects_branches:
                verify_prefix_trees(self.networks.by_name(), self.networks.probe_batch().to(ranks.device), ranks)
            if self.ranks_per_micro_batch > 1:
                probe = self.networks.probe_batch().to(ranks.device)
                group = context_ranks(self.ranks_per_micro_batch, probe.ids.device)
                verify_split_passes(self.networks.by_name(), probe, group, ranks)

    @property
    def expects_branches(self) -> bool:
        """Whether an episode may have several token sequences, which are packed as a prefix tree."""
        return False

    @property
    def expects_images(self) -> bool:
        """Whether the policy may get images that are not in the data."""
        return False

    # What a data module asks for

    def read_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        """Return the tokenised examples of a data source, for a module that learns from fixed examples."""
        raise NotImplementedError

    def prepare_step(self, step: Experience) -> Experience:
        """Add fields that depend on a whole optimizer step's examples. Every rank gets all of them, on the host."""
        return step

    def loss_weights(self, step: Experience) -> Tensor:
        """Return each token's share of one optimizer step's loss, with shape (T,)."""
        raise NotImplementedError

    # Training

    def autocast(self) -> AbstractContextManager:
        """Return the Trainer's mixed-precision context, for passes outside its steps."""
        trainer = self.attached_trainer
        if trainer and isinstance(trainer.precision_plugin, MixedPrecision):
            return trainer.precision_plugin.forward_context()
        return nullcontext()

    @contextmanager
    def saving_memory(self, batch: object) -> Iterator[None]:
        """Surround the passes over a micro-batch. If its step has a long sequence, they trade time for memory."""
        with ExitStack() as contexts:
            if isinstance(batch, Batch) and batch.needs_checkpointing:
                budget = self.token_budget
                for network in self.networks.by_name().values():
                    contexts.enter_context(network.checkpointing(budget.tile_tokens, budget.offloading_above))
            yield

    def measure(self, experience: Experience, passes: Passes) -> Experience:
        """Run `passes` over the whole experience without gradients, and return it with their (T,) results added.

        The ranks share the micro-batches, and every rank gets all the results.
        """
        ranks = self.heartbeat.ranks
        budget = self.token_budget
        if budget.layout != "padded":
            budget = replace(budget, tokens=_BUDGETS_WITHOUT_GRADIENTS * budget.tokens)
        num_tokens = len(experience.ids)
        indexed = experience.replace(places=torch.arange(num_tokens))
        all_rows = torch.arange(len(experience))
        (rank_batch,) = step_batches(indexed, torch.zeros(num_tokens), all_rows, budget, ranks)
        is_first_of_group = ranks.rank % budget.context_parallel_size == 0  # The others get the same results.

        totals: dict[str, Tensor] = {}
        for batch in rank_batch.micro_batches():
            self.heartbeat.sync()
            with torch.no_grad(), self.autocast(), self.saving_memory(batch):
                results = passes(batch.to(self.device))
            for name, values in results.items():
                if name not in totals:
                    totals[name] = torch.zeros(num_tokens)
                if is_first_of_group and not batch.filler:
                    totals[name][batch.places] = values.float().cpu()
        return experience.replace(**{name: ranks.sum(total) for name, total in totals.items()})

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """Log the mean of these values over the round and all ranks. Only those where `mask` is true count."""
        trainer = self.attached_trainer
        if trainer:
            self.meters[trainer.training].track(name, values, mask)

    def log(self, *args: Any, **kwargs: Any) -> None:
        kwargs["batch_size"] = kwargs.get("batch_size") or 1  # Lightning cannot read one from an unpadded batch.
        super().log(*args, **kwargs)

    @property
    def lr(self) -> float:
        """The `lr` that was given, or else the default for this policy."""
        if self._optimization.lr is not None:
            return self._optimization.lr
        if self.lora:
            return self.default_lr * self._defaults.adapter_lr_factor
        return self.default_lr

    def optimizer_rates(self) -> Rates:
        """Return what the optimizer needs to give each parameter its learning rate."""
        return Rates(self.default_lr)

    def configure_optimizers(self) -> Any:
        return self._optimization.configure(
            self.trainer, self, self.optimizer_rates(), self._defaults, config_has_defaults=self.config_has_defaults
        )

    def separate_clip_norms(self) -> Mapping[str, float]:
        """Return the gradient norms that replace the Trainer's limit, by the start of a parameter's name."""
        return {}

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip in place of Lightning, which clips all parameters as one and refuses fused optimizers under AMP."""
        if zero_stage(self.trainer):  # DeepSpeed clips inside its step.
            return
        algorithm = gradient_clip_algorithm or self.trainer.gradient_clip_algorithm
        limit = gradient_clip_val or self.trainer.gradient_clip_val
        norms = self.separate_clip_norms()
        if limit or norms:
            clip_gradients(self, limit, by_value=algorithm == "value", norms=norms)

    def vetoes_step(self) -> Veto:
        """Return whether to drop the gradients just accumulated. Every rank calls this, and all must agree."""
        return False

    # Checkpoints

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """Return the weights without the frozen ones, which a resumed run loads from their source."""
        self.build()
        state = super().state_dict(*args, **kwargs)
        for name in weights.frozen_names(self):
            state.pop(kwargs.get("prefix", "") + name, None)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load weights. Frozen ones may be missing, even when `strict` is set."""
        self.build()
        report = super().load_state_dict(state_dict, strict=False, assign=assign)
        frozen = weights.frozen_names(self)
        report.missing_keys[:] = [name for name in report.missing_keys if name not in frozen]
        report.unexpected_keys[:] = weights.unknown_names(self, report.unexpected_keys)
        if strict:
            require(not (report.missing_keys or report.unexpected_keys), f"The weights do not fit: {report}")
        return report

    def run_state(self) -> dict[str, Any]:
        """Return the plain values that a resumed run needs. A subclass adds its own.

        This is also called before every round, so that a round that fails can be undone.
        """
        self.build()
        return {"seed": self.seed, "prompt_format": self.prompt_format, "date": self.date}

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `run_state` returned."""
        self.seed = state["seed"] if self._given_seed is None else self._given_seed
        template = str(state["prompt_format"].get("chat_template"))
        require(  # A run stores the template's text. `generate` would read a file that is named here.
            not names_a_template_file(template),
            f"The checkpoint's `chat_template` names the file {template!r}, and may only hold a template's text.",
        )
        self.prompt_format = self.prompt_format or state["prompt_format"]
        self.date = state["date"] or self.date
        fix_date(self.tokenizer, self.date)

    @property
    def run_metadata(self) -> RunMetadata:
        """Which run these weights come from, and how far it has got."""
        metadata = self._run_metadata
        if self.fit_id:
            metadata = metadata.trained(self.fit_id, self.trainer.global_step)
            metadata = replace(metadata, metrics=metadata.metrics | logged_metrics(self.trainer))
        return replace(metadata, algorithm=type(self).__name__, sources=sorted(set(local_models(self.sources()))))

    def sources(self) -> list[object]:
        """Return settings and names that include the folder of every model that the run loads."""
        models = [network.model for network in self.networks.by_name().values()]
        names = [getattr(loaded, "name_or_path", None) for loaded in (*models, self.tokenizer)]
        return [plain(self.hparams), *with_subfolders([self.networks.source, *names], self.networks.model_kwargs)]

    @property
    def tool_schemas(self) -> list[dict]:
        """The schemas of the tools that the policy is offered."""
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        finish_prefetch(self.trainer)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = storable(self.hparams)
        data_key = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
        if checkpoint.get(data_key):
            checkpoint[data_key] = without_secrets(checkpoint[data_key])
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "strategy": describe_strategy(self.trainer),
            **weights.describe_weights(self, self.networks),
            "state": self.describe_set_up() | self.run_state(),
            "trainer": describe_trainer(self.trainer),
            "run": dict(vars(self.run_metadata)),
            "tokenizer": pack_tokenizer(self.networks),
        }

    def describe_set_up(self) -> dict[str, Any]:
        """Return the part of a checkpoint's state that no round changes."""
        return {
            "optimizer": self.optimizer_settings,
            "optimizer_name": self.optimizer_name,
            "defaults": asdict(self._defaults),
            "tools": plain(self.tool_schemas),
            "policy": describe_policy(self.networks),
        }

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raise a `UsageError` unless the checkpoint fits this module."""
        weights.require_same_weights(self, self.networks, lit_rlhf_part(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)  # A user's `CheckpointIO` may have read it, in place of ours.
        self.check_checkpoint(checkpoint)
        if self.attached_trainer and self.trainer.precision == "64-true":
            self.double()  # Lightning converts only after loading, which would have rounded the weights.
        weights.restore_frozen(self, self.networks, lit_rlhf_part(checkpoint))
        self.restore_defaults(saved_defaults(checkpoint))
        self.load_run_state(lit_rlhf_part(checkpoint)["state"])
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
        if map_location is None:
            return module
        return module.to(map_location)

    # Export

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
            dtype: The dtype of the weights. By default they stay as they were trained, which is mostly float32.
            push_to_hub: A repository on the Hugging Face Hub to upload the export to. A new one is private.
        """
        self.build()
        self.require_unreplaced_networks()
        export_policy(self, folder, adapter=adapter, best=best, dtype=dtype, push_to_hub=push_to_hub)
