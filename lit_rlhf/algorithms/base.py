"""What every algorithm shares: a policy, its place in the Trainer, and export."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn

from lit_rlhf.algorithms.optimized import OptimizedModule
from lit_rlhf.checkpoints.export import describe_policy, whole_copy, write_model
from lit_rlhf.checkpoints.format import fingerprint
from lit_rlhf.errors import as_settings, require, require_count
from lit_rlhf.experience import Experience
from lit_rlhf.metrics import Meters, Values
from lit_rlhf.models import lora as adapters
from lit_rlhf.models.loading import ModelSource, load_tokenizer
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.network import Network
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.proof import choose_attention, choose_path, probe_batch
from lit_rlhf.models.sources import base_parameters, open_model, vocabulary_size, widen_trainable
from lit_rlhf.runtime.keep_last import KeepLast
from lit_rlhf.runtime.lifecycle import Lifecycle
from lit_rlhf.runtime.resume import Resume
from lit_rlhf.runtime.step_guard import StepGuard
from lit_rlhf.runtime.wandb_run import WandbRun, rejoin_wandb_run
from lit_rlhf.seeds import seeded
from lit_rlhf.strategies.pace import Pace
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.sharding import is_sharded, shard_fully
from lit_rlhf.strategies.zero import match_engine_dtype, settle, sharded_loading
from lit_rlhf.types import Tokenizer

_PROBE_VOCABULARY = 997


class PolicyModule(OptimizedModule):
    """A language model under training. Networks load when a Trainer starts, or when they are first used.

    Args:
        policy: A hub id, a folder, a LoRA adapter's folder, or a module, which is then trained in place.
        tokenizer: A hub id, a folder or a tokenizer. By default, the policy's.
        model_kwargs: For `from_pretrained`: revision, trust_remote_code (off by default), and the dtype of frozen
            weights. Weights that train are fp32, unless the Trainer's precision says otherwise.
        lora: Train low-rank adapters in place of the weights.
        gradient_checkpointing: Recompute each layer in backward, to save memory.
        fast_path: Use the packed pass and the grouped sampler wherever they prove equal to the model's own forward.
        head_bytes: Memory that the logits of a training pass may take.
        seed: Fixes samples, shuffles and new weights. By default the checkpoint's, or else torch's.
    """

    policy: Policy
    tokenizer: Any
    seed: int
    logs_each_step = False  # otherwise, `track`ed metrics are means over an epoch

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        tokenizer: str | transformers.PreTrainedTokenizerBase | Tokenizer | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count("head_bytes", head_bytes)
        if seed is not None:
            require_count("seed", seed, minimum=0)
        self._sources: dict[str, Any] = {"policy": policy, "tokenizer": tokenizer}  # in a dict, they are no submodules
        self.model_kwargs, self.lora = dict(model_kwargs or {}), lora and as_settings("lora", lora, LoRA)
        self.gradient_checkpointing, self.fast_path, self.head_bytes = gradient_checkpointing, fast_path, head_bytes
        self.pace = Pace()
        self.meters: dict[bool, Meters] = defaultdict(Meters)  # by whether the Trainer is training
        self.prompt_format: dict[str, Any] = {}  # of the data, for `generate` and `export`
        self._given_seed = seed
        self._built = self._paths_chosen = False
        self._exact_buffers: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        if name in ("policy", "tokenizer", "seed", "reference", "critic") and not vars(self).get("_built", True):
            self.build()
            return getattr(self, name)
        return super().__getattr__(name)

    def build(self) -> None:
        if self._built:
            return
        self._built = True
        try:
            self.seed = self.pace.ranks.gather(torch.initial_seed() if self._given_seed is None else self._given_seed)[
                0
            ]
            with torch.inference_mode(False), seeded(self.seed, "new weights"):
                self.build_networks()
        except BaseException:
            self._built = False
            raise
        stored = nn.Module.state_dict(self)
        buffers = {name: b for name, b in self.named_buffers() if name not in stored and b.dtype == torch.float32}
        self._exact_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        match_engine_dtype(self, self._trainer)

    def build_networks(self) -> None:
        """Subclasses add their networks after calling this."""
        self.policy = self.build_policy()
        model = self.policy.model
        given, policy = self._sources["tokenizer"], self._sources["policy"]
        if given is None:
            given = getattr(model, "name_or_path", None) if isinstance(policy, nn.Module) else policy
            require(given, "`policy` is a module that was not loaded from anywhere, so pass its `tokenizer` too.")
        self.tokenizer = load_tokenizer(given, self.model_kwargs, fallback=getattr(model, "name_or_path", None))

    def build_policy(self) -> Any:
        model = self.open_network("policy")
        return Policy(model, head_bytes=self.head_bytes, gradient_checkpointing=self.gradient_checkpointing)

    def open_network(
        self,
        setting: str,
        source: ModelSource | None = None,
        *,
        trains: bool = True,
        trunk_only: bool = False,
        config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """The model that `setting` names, with its fingerprint noted and, if it trains, its adapter added."""
        source = self._sources[setting] if source is None else source
        model_kwargs = {**self.model_kwargs, **(config or {})}
        with sharded_loading(self._trainer):
            model = open_model(source, setting, model_kwargs, frozen=not trains or bool(self.lora), **options)
        add_adapter = trains and self.lora and not adapters.has_adapter(model)
        # A module that trains whole is overwritten by the checkpoint, whatever its weights are now.
        replaced = isinstance(source, nn.Module) and trains and not add_adapter
        self._fingerprints[setting] = fingerprint(
            p for p in base_parameters(model) if not (replaced and p.requires_grad)
        )
        if self.lora and add_adapter:
            adapters.add_adapter(model.base_model if trunk_only else model, self.lora)
        if trains:
            widen_trainable(model.base_model if trunk_only else model)
        return model

    def networks(self) -> dict[str, Network]:
        return {name.split(".")[0]: module for name, module in self.named_modules() if isinstance(module, Network)}

    def attach(self) -> None:
        """Runs in every Trainer's set-up."""
        self.pace.ranks, self.pace.signal = Ranks.of(self.trainer), 0
        self._paths_chosen = False
        self.build()
        self.train()

    def detach(self) -> None:
        """Runs when a Trainer ends. After it, a rank may call `generate` by itself."""
        self.pace.ranks = Ranks()

    def configure_model(self) -> None:
        self.build()
        if self._trainer is not None and isinstance(self._trainer.strategy, ModelParallelStrategy):
            shard_fully(self, self._trainer, list(self.networks().values()))

    def configure_callbacks(self) -> list[Callback]:
        rejoin_wandb_run(self.trainer)
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        return [kind() for kind in self.default_callbacks() if not any(isinstance(each, kind) for each in present)]

    def default_callbacks(self) -> list[type[Callback]]:
        return [Resume, KeepLast, StepGuard, Lifecycle, WandbRun]

    def choose_paths(self) -> None:
        """Prove the fast paths, once the weights are where and what they will be."""
        self.build()
        if self._paths_chosen:
            return
        for name, exact in self._exact_buffers.items():  # rotary frequencies in bf16 would blur long positions
            owner, _, leaf = name.rpartition(".")
            self.get_submodule(owner)._buffers[leaf] = exact.to(self.get_buffer(name).device)
        batch = self.probe_batch().to(self.device)
        if self.fast_path and self.device.type == "cuda":
            choose_attention(self.device, self.pace.ranks)
        for name, network in self.networks().items():
            choose_path(network, name, batch, self.pace.ranks, try_fast=self.fast_path)
        self._paths_chosen = True

    def probe_batch(self) -> Experience:
        known = len(self.tokenizer) if isinstance(self.tokenizer, Sized) else getattr(self.tokenizer, "vocab_size", 2)
        return probe_batch(list(range(min(vocabulary_size(self.policy.model) or known, _PROBE_VOCABULARY))))

    def autocast(self) -> AbstractContextManager:
        """The Trainer's mixed precision, for passes outside its steps."""
        plugin = self._trainer and self._trainer.precision_plugin
        return plugin.forward_context() if isinstance(plugin, MixedPrecision) else nullcontext()

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """Log the mean of these values over the round and all ranks. `mask` hides some of them."""
        if self._trainer is not None:
            self.meters[self._trainer.training].track(name, values, mask)

    def log(self, *args: Any, **kwargs: Any) -> None:
        kwargs["batch_size"] = kwargs.get("batch_size") or 1  # Lightning cannot read one from an unpadded batch
        super().log(*args, **kwargs)

    def export(self, folder: str | os.PathLike, *, adapter: bool = False) -> None:
        """Write the policy and tokenizer for `from_pretrained`. Under ZeRO-3 or FSDP2, call it on every rank.

        Args:
            folder: Where to write.
            adapter: For a LoRA run, write the adapter alone instead of merging it.
        """
        if is_sharded(self.policy):
            settle(self._trainer)
        first = self._trainer is None or self._trainer.is_global_zero
        replica = whole_copy(self.policy.model) if first or is_sharded(self.policy) else None
        if first:
            template = self.prompt_format.get("chat_template")
            config = self.policy.original_config
            write_model(
                replica, folder, config=config, tokenizer=self.tokenizer, chat_template=template, adapter=adapter
            )

    def run_state(self) -> dict[str, Any]:
        recipe = describe_policy(self.policy, self._sources, self.tokenizer, self.model_kwargs)
        return super().run_state() | {"seed": self.seed, "prompt_format": self.prompt_format, "policy": recipe}

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        super().load_run_state(state)
        self.seed = state["seed"] if self._given_seed is None else self._given_seed
        self.prompt_format = self.prompt_format or state["prompt_format"]
