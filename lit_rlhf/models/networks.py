"""The models of a run: where each comes from, and how it is loaded."""

import copy
import os
from collections.abc import Callable, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf.core.errors import as_settings, require, require_count
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.sharding import full_shape, full_tensor
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora as adapters
from lit_rlhf.models import nf4
from lit_rlhf.models.checks import (
    choose_attention,
    choose_encoders,
    choose_path,
    fast_path_obstacle,
    probe_batch,
    probe_prompt,
)
from lit_rlhf.models.critic import Critic, Trunk
from lit_rlhf.models.layers import narrow_ends, narrow_frozen
from lit_rlhf.models.loading import (
    AS_STORED,
    DTYPE_OPTIONS,
    ModelSource,
    TokenizerSource,
    hub_options,
    load_tokenizer,
    loading,
    quietly,
    stop_ids,
)
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.network import LONGROPE_LIMIT, Network
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.parts import tower_parameters, trunk_of, vision_towers
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.processor import Processor, Vision, can_see
from lit_rlhf.models.reference import AdapterReference, FrozenPolicy, Reference
from lit_rlhf.models.sources import (
    base_parameters,
    fingerprint,
    freeze_unreached,
    open_model,
    open_outline,
    vocabulary_size,
    widen,
)
from lit_rlhf.models.teacher import Teacher, teachers_tokenizer

PROBE_VOCABULARY = 997


class Networks:
    """A policy, and the reference, critic and teacher that an algorithm asks for. Only `load_` methods load one.

    Attributes:
        are_paths_verified: Whether the start-up checks have run under the present Trainer.
        end_of_turn: The chat template's stop tokens, which a base model does not declare.
        fingerprints: By setting, a few values of the weights as they were loaded.
        frozen_dtype: Under mixed precision, the dtype in which frozen models that we load keep their linear layers.
        loading: Each model is read inside this context, where a strategy may shard it.
        loads_as_causal_lm: Whether the run began when `AutoModelForCausalLM` loaded every model, towers trained, and
            peft chose the layers for "all-linear". Its checkpoints have those parameters, so it goes on that way.
        proven_on_images: Whether the last proof included one.
        quantizing_device: Where weights are quantised, one at a time.
        snapshots: The names of frozen parameters that have no source to be loaded from again.
        without_weights: Whether models that are given by name are only built from their configs, on the meta device.
    """

    policy: Any = None  # a `Policy`; under `ScoringNetworks`, a `ScoringNetwork`
    proven_on_images = False
    are_paths_verified = False
    without_weights = False

    def __init__(
        self,
        policy: ModelSource,
        tokenizer: TokenizerSource | None = None,
        *,
        model_kwargs: Mapping[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        vision: Vision | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
    ) -> None:
        require_count("head_bytes", head_bytes)
        if quantization is not None:
            nf4.require_usable(quantization)
        self.quantization, self.quantizing_device, self.loads_as_causal_lm = quantization, torch.device("cpu"), False
        self.source, self._tokenizer_source = policy, tokenizer
        self.model_kwargs, self.lora = dict(model_kwargs or {}), lora and as_settings("lora", lora, LoRA)
        self.gradient_checkpointing, self.fast_path, self.head_bytes = gradient_checkpointing, fast_path, head_bytes
        self.vision = as_settings("vision", vision or Vision(), Vision)
        self.reference: Reference | None = None
        self.critic: Critic | None = None
        self.teacher: Teacher | None = None
        self.fingerprints: dict[str, Tensor] = {}
        self.snapshots: set[str] = set()
        self.end_of_turn: frozenset[int] = frozenset()
        self.frozen_dtype: torch.dtype | None = None
        self.loading: Callable[[], AbstractContextManager] = nullcontext

    @cached_property
    def tokenizer(self) -> Any:
        given, source = self._tokenizer_source, self.source
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", None)
        require(
            given is not None or name,
            "`policy` is a module that was not loaded from anywhere, so pass its `tokenizer` too.",
        )
        if given is None or isinstance(given, str | os.PathLike):
            return adapters.tokenizer_of(os.fspath(given or name or ""), self.model_kwargs)
        return load_tokenizer(given, self.model_kwargs)

    @cached_property
    def base(self) -> adapters.Base | None:
        """Where the policy's weights were loaded from, if that is known."""
        if isinstance(self.source, str | os.PathLike):
            return adapters.base_of(os.fspath(self.source), self.model_kwargs)
        name = getattr(self.source, "name_or_path", None)
        return adapters.Base(name, self.model_kwargs) if name else None

    @cached_property
    def processor(self) -> Processor | None:
        """Of the loaded policy, if it takes images."""
        if not (isinstance(self.policy, Policy) and can_see(self.policy.model)):
            return None
        return Processor(self.policy.model, self.source, self.tokenizer, self.vision, self.model_kwargs)

    def by_name(self) -> dict[str, Network]:
        """Those that hold a model of their own."""
        found = {"policy": self.policy, "reference": self.reference, "critic": getattr(self.critic, "trunk", None)}
        found["teacher"] = self.teacher
        return {name: network for name, network in found.items() if isinstance(network, Network)}

    @property
    def context_length(self) -> int | None:
        """The shortest of the models'."""
        return min(filter(None, (network.context_length for network in self.by_name().values())), default=None)

    @property
    def expects_fast_paths(self) -> bool:
        """Whether every model takes the fast path. Before the start-up checks, this is a forecast."""
        networks = self.by_name().values()
        if self.are_paths_verified:
            return all(network.fast for network in networks)
        return self.fast_path and not any(map(fast_path_obstacle, networks))

    def policy_outline(self, frozen_dtype: torch.dtype | None) -> Self:
        """Return a copy of these settings that holds the policy alone, without weights."""
        outline = copy.copy(self)
        outline.without_weights = True
        outline.frozen_dtype = frozen_dtype
        outline.fingerprints = {}
        with torch.random.fork_rng(devices=[]):  # a new adapter draws its weights
            outline.load_policy()
        return outline

    @property
    def is_resized(self) -> bool:
        """Whether the policy has another number of tokens than the model that it was loaded from."""
        return self._source_vocabulary not in (None, vocabulary_size(self.policy.model))

    @cached_property
    def _source_vocabulary(self) -> int | None:
        if self.base is None:
            return None
        options = hub_options(self.base.model_kwargs) | {"local_files_only": True}
        try:
            with quietly():
                return transformers.AutoConfig.from_pretrained(self.base.source, **options).get_text_config().vocab_size
        except (OSError, ValueError):  # it has moved, or needs code that only its user trusted
            return None

    def without_source(self) -> set[str]:
        """`snapshots`, and the frozen embeddings of a resized policy."""
        model = self.policy.model
        ends = (model.get_input_embeddings(), model.get_output_embeddings()) if self.is_resized else ()
        frozen = {id(p) for end in ends if end is not None for p in end.parameters() if not p.requires_grad}
        return self.snapshots | {name for name, p in self.policy.named_parameters("policy") if id(p) in frozen}

    @property
    def stop_ids(self) -> frozenset[int]:
        return stop_ids(self.policy.model, self.tokenizer) | self._learned_stop_ids

    @property
    def _learned_stop_ids(self) -> frozenset[int]:
        """The stop tokens that the policy is trained to write, whether or not it declares them."""
        return self.end_of_turn | (self.teacher.stop_ids if self.teacher else frozenset())

    @property
    def generation_config(self) -> Any:
        """The policy's, for an export that stops where the run's samples did."""
        own = getattr(self.policy.model, "generation_config", None)
        declared = [] if own is None or own.eos_token_id is None else own.eos_token_id
        declared = [declared] if isinstance(declared, int) else list(declared)
        if own is None or self._learned_stop_ids <= set(declared):
            return own
        config = copy.deepcopy(own)
        config.eos_token_id = [*declared, *sorted(self.stop_ids - set(declared))]
        return config

    def prompt_room(self, new_tokens: int) -> int | None:
        """The longest prompt that every network can still complete."""
        context = self.context_length
        is_longrope = context and any(network.longrope_limit == context for network in self.by_name().values())
        reason = f" {LONGROPE_LIMIT.format(context)}" if is_longrope else ""
        require(
            context is None or new_tokens < context,
            f"`max_new_tokens` is {new_tokens}, which leaves no room for a prompt in the model's context of {context}."
            + reason,
        )
        return None if context is None else context - new_tokens

    def require_known(self, token: int) -> None:
        size = vocabulary_size(self.policy.model)
        require(not size or token < size, f"`tokenizer` gave the id {token}, but `policy` has {size} tokens.")

    def probe_batch(self) -> Experience:
        known = vocabulary_size(self.policy.model) or (
            len(self.tokenizer) if isinstance(self.tokenizer, Sized) else getattr(self.tokenizer, "vocab_size", 2)
        )
        with_image = probe_prompt(self.processor) if self.proven_on_images and self.processor else None
        return probe_batch(list(range(min(known, PROBE_VOCABULARY))), with_image)

    @property
    def has_read_images(self) -> bool:
        return bool(vars(self).get("processor") and self.processor and self.processor.has_read)

    @property
    def awaits_image_check(self) -> bool:
        return self.has_read_images and not self.proven_on_images

    def verify_fast_paths(self, ranks: Ranks, *, expects_images: bool = False) -> None:
        """Prove the fast paths on `ranks.device`, once the weights are where and what they will be.

        The proof includes an image if the data has had one, or if tools may bring some.
        """
        if (self.has_read_images or self.vision.train or expects_images) and (processor := self.processor):
            processor.refusal = processor.refusal or choose_encoders(self.by_name(), processor, ranks)
            require(not (processor.refusal and (processor.has_read or self.vision.train)), processor.refusal)
            self.proven_on_images = not processor.refusal
        batch = self.probe_batch().to(ranks.device)
        if self.fast_path and batch.ids.is_cuda:
            choose_attention(batch.ids.device, ranks)
        for name, network in self.by_name().items():
            choose_path(network, name, batch, ranks, try_fast=self.fast_path)
        self.are_paths_verified = True

    def load_policy(self) -> None:
        model = self._open("policy", self.source)
        self.policy = Policy(model, head_bytes=self.head_bytes, gradient_checkpointing=self.gradient_checkpointing)
        require(
            can_see(model) or self.vision == Vision(), f"`vision` has no use: {type(model).__name__} takes no images."
        )
        require(
            not self.vision.train or any(each.requires_grad for each in tower_parameters(model)),
            "`vision.train` is set, but no weight of the tower can train. With `lora`, `target_modules` must name some "
            "of its layers. An adapter that was made without it has none there: start from a merged export.",
        )
        self.policy.trains_tower_with = self.processor if self.vision.train else None

    def load_reference(self, source: ModelSource | None = None, *, refreshed: bool = False) -> Reference:
        """The cheapest one that is right: the policy's own base under LoRA, or else the source loaded again.

        By default it is the policy as it starts. `refreshed` says that it will be set to the policy during the run.
        """
        policy = self.policy
        is_start = source is None or source is self.source or (isinstance(source, str) and source == self.source)
        if is_start and adapters.has_adapter(policy.model):
            began_adapted = not vars(policy.model).pop("starts_as_base", False)
            self.reference = AdapterReference(policy, copy_adapter=refreshed or began_adapted)
        elif is_start and isinstance(self.source, nn.Module):
            self.reference = FrozenPolicy(
                self._narrowed(copy.deepcopy(policy.model).requires_grad_(False)), like=policy
            )
        else:
            model = self._open("reference", self.source if source is None else source, trains=False)
            sizes = vocabulary_size(model), vocabulary_size(policy.model)
            require(
                None in sizes or sizes[0] == sizes[1],
                f"`reference` has {sizes[0]} tokens, but the policy has {sizes[1]}.",
            )
            self.reference = FrozenPolicy(model, like=policy)
            if not refreshed:
                return self.reference
            require(
                list(dict(self.reference.named_parameters())) == list(dict(policy.named_parameters())),
                "To be refreshed, `reference` must be built like the policy; leave it unset.",
            )
        name, holder = ("reference", self.reference) if isinstance(self.reference, Policy) else ("policy", policy)
        own = set(map(id, self.reference.own_parameters()))
        self.snapshots = {key for key, parameter in holder.named_parameters(name) if id(parameter) in own}
        return self.reference

    def load_teacher(self, source: ModelSource) -> Teacher:
        is_policy = isinstance(source, nn.Module) and adapters.unwrap(source) is self.policy.model
        require(not is_policy, "`teacher` is the very module that trains; pass a copy.")
        tokenizer = teachers_tokenizer(source, self.tokenizer, self.model_kwargs)
        self.teacher = Teacher(self._open("teacher", source, trains=False), like=self.policy, tokenizer=tokenizer)
        return self.teacher

    def load_critic(
        self, source: ModelSource | None = None, *, pooled: bool = False, orthogonal: bool = False
    ) -> Critic:
        """By default, a head on the policy's trunk."""
        trunk, score = (None, None) if source is None else self._load_trunk(source)
        self.critic = Critic(self._hidden_size(trunk), trunk, pooled=pooled, orthogonal=orthogonal)
        self.critic.has_new_head = score is None
        if score and not self.without_weights:
            with torch.no_grad():
                for name, parameter in score.named_parameters():
                    self.critic.head.get_parameter(name).copy_(full_tensor(parameter))
        return self.critic

    def _load_trunk(self, source: ModelSource) -> tuple[Trunk, nn.Linear | None]:
        """Also returns a reward model's scalar head."""
        if isinstance(source, nn.Module):
            whole: Any = adapters.unwrap(source)
            whole = copy.deepcopy(whole) if whole is self.policy.model else whole
            model = self._open("critic", trunk_of(whole) if hasattr(whole, "base_model") else whole)
        else:
            with loading("critic", source):
                config = transformers.AutoConfig.from_pretrained(os.fspath(source), **hub_options(self.model_kwargs))
            scores = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
            kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
            whole = self._open("critic", source, kind=kind, trunk_only=True)
            model = trunk_of(whole)
        sizes = vocabulary_size(model), vocabulary_size(self.policy.model)
        if sizes[0] and sizes[1]:
            require(sizes[0] >= sizes[1], f"`critic` reads the policy's {sizes[1]} tokens, but has only {sizes[0]}.")
        score = getattr(whole, "score", None)
        scalar = isinstance(score, nn.Linear) and full_shape(score.weight)[0] == 1
        return Trunk(model, gradient_checkpointing=self.gradient_checkpointing), score if scalar else None

    def _hidden_size(self, trunk: Trunk | None) -> int:
        model = (trunk or self.policy).model
        if isinstance(model, transformers.PreTrainedModel):
            config = model.config.get_text_config()
            return getattr(config, "word_embed_proj_dim", None) or config.hidden_size
        batch = self.probe_batch().to(next(model.parameters()).device)
        with torch.no_grad():
            hidden = trunk(batch) if trunk else self.policy.hidden(batch)
        require(
            hidden is not None,
            "A value head on a module of your own needs `last_hidden_state` beside its `logits`; or pass a `critic`.",
        )
        return hidden.shape[1]

    def _open(
        self,
        setting: str,
        source: ModelSource,
        *,
        kind: type | None = None,
        trains: bool = True,
        trunk_only: bool = False,
        new_head: Mapping[str, Any] | None = None,
    ) -> Any:
        """The model that `setting` names, with its fingerprint noted and, if it trains, its adapter added."""
        options, frozen = {**self.model_kwargs, **(new_head or {})}, not trains or bool(self.lora)
        as_stored = bool(self.quantization) and not (
            isinstance(source, nn.Module) or self.has_dtype or self.without_weights
        )
        if as_stored:  # in fp32, a base that needs quantising might not fit the host
            options["dtype"] = AS_STORED
        kind = kind or (transformers.AutoModelForCausalLM if self.loads_as_causal_lm else None)
        if self.without_weights and isinstance(source, str | os.PathLike):
            model = open_outline(os.fspath(source), setting, options, kind=kind, frozen=frozen)
        else:
            with self.loading():
                model = open_model(source, setting, options, kind=kind, frozen=frozen, new_head=bool(new_head))
        trains_vision = setting == "policy" and self.vision.train
        if not self.loads_as_causal_lm:
            freeze_unreached(model, besides=list(vision_towers(model).values()) if trains_vision else ())
        trained = trunk_of(model) if trunk_only else model
        add_adapter = trains and self.lora and not adapters.has_adapter(model)
        # A module that trains whole is overwritten by the checkpoint, whatever its weights are now.
        replaced = isinstance(source, nn.Module) and trains and not add_adapter
        kept = (parameter for parameter in base_parameters(model) if not (replaced and parameter.requires_grad))
        self.fingerprints[setting] = vars(model).get("fingerprint_before_quantizing", fingerprint(kept))
        if self.lora and add_adapter:
            settings = asdict(self.lora) if self.loads_as_causal_lm else self.lora
            adapters.add_adapter(trained, settings, with_vision=trains_vision)
        if not (trains or isinstance(source, nn.Module)):
            model.requires_grad_(False)
        if self.quantization:
            self._quantize(setting, model, trained if trains else None)
        if trains or as_stored:
            widen(trained, frozen_too=as_stored or not adapters.has_adapter(trained))
        if as_stored:
            narrow_ends(model, with_towers=not trains_vision)
        return model if isinstance(source, nn.Module) else self._narrowed(model)  # its owner may have other uses for it

    def _quantize(self, setting: str, model: nn.Module, trained: Any) -> None:
        if trained is not None:
            require(adapters.has_adapter(trained), "`quantization` needs `lora`: 4-bit weights cannot train.")
            adapter = trained.peft_config[adapters.TRAINED]
            require(
                not (adapter.use_dora or adapter.target_parameters),
                "`quantization` cannot be used with DoRA or `target_parameters`, which read the base's weights. peft "
                "may take down_proj in `target_modules` to mean stacked experts too; the default leaves them alone.",
            )
        if self.without_weights:
            return
        vars(model)["fingerprint_before_quantizing"] = self.fingerprints[setting]  # a later run may get this module
        nf4.quantize(model, self.quantizing_device)

    @property
    def has_dtype(self) -> bool:
        """Whether `model_kwargs` sets the dtype of frozen weights."""
        return bool(self.model_kwargs.keys() & DTYPE_OPTIONS)

    def _narrowed(self, model: nn.Module) -> nn.Module:
        if self.frozen_dtype and not self.has_dtype:
            narrow_frozen(model, self.frozen_dtype)
        return model
