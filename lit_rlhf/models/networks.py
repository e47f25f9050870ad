"""The models of a run: where each comes from, how it is loaded, and what a run needs to know about them."""

import copy
import os
from collections.abc import Mapping, Sized
from functools import cached_property
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf._patches.transformers import quietly
from lit_rlhf.core.errors import as_settings, require, require_count
from lit_rlhf.distributed.placement import Placement
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import full_shape, full_tensor
from lit_rlhf.experience import Experience
from lit_rlhf.models import nf4
from lit_rlhf.models.checks import (
    fast_path_obstacle,
    probe_batch,
    probe_prompt,
    verify_fast_path,
    verify_image_encoders,
    verify_varlen_attention,
)
from lit_rlhf.models.critic import Critic, Trunk
from lit_rlhf.models.fused_head import verify_fused_head
from lit_rlhf.models.layers import restore_casting_head
from lit_rlhf.models.loading import (
    DTYPE_OPTIONS,
    ModelSource,
    TokenizerSource,
    hub_options,
    load_tokenizer,
    loading,
)
from lit_rlhf.models.lora import Base, LoRA, base_of, from_peft_config, tokenizer_of, unwrap
from lit_rlhf.models.network import LONGROPE_LIMIT, Network, eos_ids
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.opening import Opener
from lit_rlhf.models.parts import has_adapter, tower_parameters, trunk_of
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.processor import Processor, Vision, takes_images
from lit_rlhf.models.reference import AdapterReference, FrozenPolicy, Reference
from lit_rlhf.models.sources import (
    declared_stop_ids,
    name_of,
    vocabulary_size,
)
from lit_rlhf.models.teacher import Teacher, load_teacher_tokenizer

PROBE_VOCABULARY = 997  # the start-up checks use only token ids below this


class Networks:
    """A policy, and the reference, critic and teacher that an algorithm asks for. Only a `load_` method loads a model.

    Attributes:
        policy: A `Policy` once it is loaded, or a `ScoringNetwork` in `ScoringNetworks`.
        are_paths_verified: Whether the start-up checks have run under the present Trainer.
        are_images_verified: Whether the last start-up checks included an image.
        end_of_turn: The chat template's stop tokens, which a base model does not declare.
        fingerprints: A few values of each model's weights as they were loaded, by the option that named the model.
        frozen_dtype: Under mixed precision, the dtype in which frozen models that we load keep their linear layers.
        loads_as_causal_lm: Whether the run began with an old version, in which `AutoModelForCausalLM` loaded every
            model, towers trained, and peft chose the layers for "all-linear". The run's checkpoints have those
            parameters, so it continues that way.
        placement: It casts the weights that are loaded, and shards them if the strategy does.
        quantizing_device: The device on which weights are quantised, one at a time.
        snapshots: The names of frozen parameters that have no source to be loaded from again.
        without_weights: Whether models that are given by name are only built from their configs, on the meta device.
    """

    policy: Any = None
    are_paths_verified = False
    are_images_verified = False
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
        self.source = policy
        self._tokenizer_source = tokenizer
        self.model_kwargs = dict(model_kwargs or {})
        self.lora = as_settings("lora", from_peft_config(lora), LoRA) if lora else None
        self.quantization = quantization
        self.vision = as_settings("vision", vision or Vision(), Vision)
        self.gradient_checkpointing = gradient_checkpointing
        self.fast_path = fast_path
        self.head_bytes = head_bytes

        # The module sets these before it loads a model.
        self.placement = Placement()
        self.frozen_dtype: torch.dtype | None = None
        self.quantizing_device = torch.device("cpu")
        self.loads_as_causal_lm = False

        self.reference: Reference | None = None
        self.critic: Critic | None = None
        self.teacher: Teacher | None = None
        self.fingerprints: dict[str, Tensor] = {}
        self.snapshots: set[str] = set()
        self.end_of_turn: frozenset[int] = frozenset()
        self._vocabulary_size: int | None = None
        self._declared_stop_ids: frozenset[int] = frozenset()

    # Loading the models

    def load_policy(self) -> None:
        model = self._open("policy", self.source)
        self.policy = Policy(model, head_bytes=self.head_bytes, gradient_checkpointing=self.gradient_checkpointing)
        self._read_policy_tokens()
        require(
            takes_images(model) or self.vision == Vision(),
            f"`vision` has no use: {type(model).__name__} takes no images.",
        )
        if self.vision.train:
            require(
                any(weight.requires_grad for weight in tower_parameters(model)),
                "`vision.train` is set, but no weight of the tower can train. With `lora`, `target_modules` must name "
                "some of its layers. An adapter that was made without it has none there: start from a merged export.",
            )
            self.policy.trains_tower_with = self.processor

    def policy_outline(self, frozen_dtype: torch.dtype | None) -> Self:
        """Return a copy of these settings that holds the policy alone, without weights."""
        outline = copy.copy(self)
        outline.without_weights = True
        outline.frozen_dtype = frozen_dtype
        outline.placement = Placement()
        outline.fingerprints = {}
        with torch.random.fork_rng(devices=[]):  # a new adapter draws its weights
            outline.load_policy()
        return outline

    def load_reference(self, source: ModelSource | None = None, *, refreshed: bool = False) -> Reference:
        """Load the reference in the cheapest way. Under LoRA, it shares the policy's base.

        Args:
            source: The reference model. By default, it is the policy as it starts.
            refreshed: Whether the reference will be set to the policy's weights during the run.
        """
        policy = self.policy
        is_starting_policy = (
            source is None or source is self.source or (isinstance(source, str) and source == self.source)
        )
        if is_starting_policy and has_adapter(policy.model):
            starts_as_base = vars(policy.model).pop("starts_as_base", False)
            self.reference = AdapterReference(policy, copy_adapter=refreshed or not starts_as_base)
            self.snapshots = self._names_in_policy(self.reference.own_parameters())
            return self.reference

        if is_starting_policy and isinstance(self.source, nn.Module):
            model = copy.deepcopy(policy.model).requires_grad_(False)
            self._opener.cast_for_autocast(model)
            self.reference = FrozenPolicy(model, like=policy)
            needs_snapshot = True
        else:
            self.reference = self._load_frozen_reference(self.source if source is None else source, refreshed)
            needs_snapshot = refreshed
        if needs_snapshot:
            self.snapshots = {name for name, _ in self.reference.named_parameters("reference")}
        return self.reference

    def _load_frozen_reference(self, source: ModelSource, refreshed: bool) -> FrozenPolicy:
        """Load a reference that is a model of its own, and check that it fits the policy."""
        model = self._open("reference", source, trains=False, overwritten=refreshed)
        size = vocabulary_size(model)
        policy_size = vocabulary_size(self.policy.model)
        if size is not None and policy_size is not None:
            require(size == policy_size, f"`reference` has {size} tokens, but the policy has {policy_size}.")
        reference = FrozenPolicy(model, like=self.policy)
        if refreshed:
            require(
                list(dict(reference.named_parameters())) == list(dict(self.policy.named_parameters())),
                "To be refreshed, `reference` must be built like the policy; leave it unset.",
            )
        return reference

    def _names_in_policy(self, parameters: list[nn.Parameter]) -> set[str]:
        """Return the names that some of the policy's parameters have in a checkpoint."""
        wanted = set(parameters)
        return {name for name, parameter in self.policy.named_parameters("policy") if parameter in wanted}

    def load_teacher(self, source: ModelSource) -> Teacher:
        is_policy = isinstance(source, nn.Module) and unwrap(source) is self.policy.model
        require(not is_policy, "`teacher` is the very module that trains; pass a copy.")
        tokenizer = load_teacher_tokenizer(source, self.tokenizer, self.model_kwargs)
        self.teacher = Teacher(self._open("teacher", source, trains=False), like=self.policy, tokenizer=tokenizer)
        return self.teacher

    def load_critic(
        self, source: ModelSource | None = None, *, pooled: bool = False, orthogonal: bool = False
    ) -> Critic:
        """Load the critic. Without a `source`, it is a value head on the policy's trunk."""
        trunk = None
        reward_head = None
        if source is not None:
            trunk, reward_head = self._load_trunk(source)
        self.critic = Critic(self._hidden_size(trunk), trunk, pooled=pooled, orthogonal=orthogonal)
        self.critic.has_new_head = reward_head is None
        if reward_head is not None and not self.without_weights:
            with torch.no_grad():
                for name, parameter in reward_head.named_parameters():
                    self.critic.head.get_parameter(name).copy_(full_tensor(parameter))
        return self.critic

    def _load_trunk(self, source: ModelSource) -> tuple[Trunk, nn.Linear | None]:
        """Return a critic's own trunk, and the scalar head of `source` if that is a reward model."""
        with_head: Any
        if isinstance(source, nn.Module):
            with_head = unwrap(source)
            if with_head is self.policy.model:
                with_head = copy.deepcopy(with_head)
            model = self._open("critic", trunk_of(with_head) if hasattr(with_head, "base_model") else with_head)
        else:
            with_head = self._open("critic", source, model_class=self._critic_class(source), trunk_only=True)
            model = trunk_of(with_head)

        size = vocabulary_size(model)
        policy_size = vocabulary_size(self.policy.model)
        if size and policy_size:
            require(size >= policy_size, f"`critic` reads the policy's {policy_size} tokens, but has only {size}.")
        trunk = Trunk(model, gradient_checkpointing=self.gradient_checkpointing)
        head = getattr(with_head, "score", None)
        if isinstance(head, nn.Linear) and full_shape(head.weight)[0] == 1:
            return trunk, head
        return trunk, None

    def _critic_class(self, source: str | os.PathLike) -> type:
        """Return the class that loads a reward model with its head, and any other model without one."""
        with loading("critic", source):
            config = transformers.AutoConfig.from_pretrained(os.fspath(source), **hub_options(self.model_kwargs))
        if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            return transformers.AutoModelForSequenceClassification
        return transformers.AutoModel

    def _hidden_size(self, trunk: Trunk | None) -> int:
        """Return the width of the hidden states that a value head reads: the trunk's, or else the policy's."""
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

    def _open(self, setting: str, source: ModelSource, **options: Any) -> Any:
        """Return a model that is ready for the run, and note its fingerprint. See `Opener.open`."""
        model, self.fingerprints[setting] = self._opener.open(setting, source, **options)
        return model

    @property
    def _opener(self) -> Opener:
        return Opener(
            model_kwargs=self.model_kwargs,
            lora=self.lora,
            quantizing_device=self.quantizing_device if self.quantization else None,
            trains_vision=self.vision.train,
            frozen_dtype=self.frozen_dtype,
            placement=self.placement,
            loads_as_causal_lm=self.loads_as_causal_lm,
            without_weights=self.without_weights,
        )

    @property
    def has_dtype(self) -> bool:
        """Whether `model_kwargs` sets the dtype of frozen weights."""
        return bool(self.model_kwargs.keys() & DTYPE_OPTIONS)

    def by_name(self) -> dict[str, Network]:
        """Return the loaded networks that hold a model of their own."""
        candidates = {
            "policy": self.policy,
            "reference": self.reference,
            "critic": getattr(self.critic, "trunk", None),
            "teacher": self.teacher,
        }
        return {name: network for name, network in candidates.items() if isinstance(network, Network)}

    # The tokenizer, the processor, and the limits on tokens

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that the user gave, or else the policy's. It loads on first use."""
        given = self._tokenizer_source
        if not isinstance(given, str | os.PathLike | None):
            return load_tokenizer(given, self.model_kwargs)
        name = os.fspath(given or name_of(self.source))
        require(name, "`policy` is a module that was not loaded from anywhere, so pass its `tokenizer` too.")
        return tokenizer_of(name, self.model_kwargs)

    @cached_property
    def processor(self) -> Processor | None:
        """The loaded policy's image processor, or None if the policy takes no images."""
        if not (isinstance(self.policy, Policy) and takes_images(self.policy.model)):
            return None
        return Processor(self.policy.model, self.source, self.tokenizer, self.vision, self.model_kwargs)

    def _read_policy_tokens(self) -> None:
        """Note the policy's vocabulary size and stop tokens, which every round needs.

        This runs when the policy is loaded. It runs again with the start-up checks, because the user may have changed
        the loaded model in between.
        """
        self._vocabulary_size = vocabulary_size(self.policy.model)
        self._declared_stop_ids = declared_stop_ids(self.policy.model)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a completion."""
        return self._declared_stop_ids.union(eos_ids(self.tokenizer), self._learned_stop_ids)

    @property
    def _learned_stop_ids(self) -> frozenset[int]:
        """The stop tokens that the policy is trained to write, whether or not it declares them."""
        if self.teacher is None:
            return self.end_of_turn
        return self.end_of_turn | self.teacher.stop_ids

    def require_known(self, token: int) -> None:
        """Refuse a token id for which the policy has no embedding."""
        if self._vocabulary_size and token >= self._vocabulary_size:
            self._read_policy_tokens()  # the user may have resized the embeddings since they were loaded
        size = self._vocabulary_size
        require(not size or token < size, f"`tokenizer` gave the id {token}, but `policy` has {size} tokens.")

    @property
    def vocabulary_size(self) -> int | None:
        """The number of tokens that the policy has, if it tells."""
        return self._vocabulary_size

    @property
    def context_length(self) -> int | None:
        """The shortest context of any model, or None if none has a limit."""
        lengths = [network.context_length for network in self.by_name().values()]
        return min(filter(None, lengths), default=None)

    def prompt_room(self, new_tokens: int) -> int | None:
        """Return the length of the longest prompt to which every network can still add `new_tokens`."""
        context = self.context_length
        if context is None:
            return None
        message = (
            f"`max_new_tokens` is {new_tokens}, which leaves no room for a prompt in the model's context of {context}."
        )
        if any(network.longrope_limit == context for network in self.by_name().values()):
            message += f" {LONGROPE_LIMIT.format(context)}"
        else:
            message += " Lower it, or set `max_position_embeddings` and `rope_parameters` in `model_kwargs`."
        require(new_tokens < context, message)
        return context - new_tokens

    # The start-up checks

    def verify_fast_paths(self, ranks: Ranks, *, expects_images: bool = False) -> None:
        """Run the start-up checks of every network. The weights must be on `ranks.device`, in their final dtype.

        The checks include an image if the data has had one, if the vision tower trains, or if tools may return images.
        """
        self._read_policy_tokens()
        for network in self.by_name().values():
            restore_casting_head(network.model)
        if self.has_read_images or self.vision.train or expects_images:
            self._verify_images(ranks)
        batch = self.probe_batch().to(ranks.device)
        if self.fast_path and batch.ids.is_cuda:
            verify_varlen_attention(batch.ids.device, ranks)
            verify_fused_head(self.by_name().values(), batch.ids.device, ranks)
        for name, network in self.by_name().items():
            verify_fast_path(network, name, batch, ranks, try_fast=self.fast_path)
        self.are_paths_verified = True

    def _verify_images(self, ranks: Ranks) -> None:
        """Check that every network can be given images. A failure is an error only once the run needs an image."""
        processor = self.processor
        if processor is None:
            return
        if not processor.refusal:
            processor.refusal = verify_image_encoders(self.by_name(), processor, ranks)
        if processor.has_read or self.vision.train:
            require(not processor.refusal, processor.refusal)
        self.are_images_verified = not processor.refusal

    def probe_batch(self) -> Experience:
        """Return the batch for the start-up checks."""
        size = vocabulary_size(self.policy.model) or _tokenizer_size(self.tokenizer)
        with_image = None
        if self.are_images_verified and self.processor:
            with_image = probe_prompt(self.processor)
        return probe_batch(list(range(min(size, PROBE_VOCABULARY))), with_image)

    @property
    def has_read_images(self) -> bool:
        """Whether the data has had an image."""
        processor = vars(self).get("processor")  # reading the property would create one
        return processor is not None and processor.has_read

    @property
    def awaits_image_check(self) -> bool:
        """Whether an image has come since the start-up checks, so that they must run again."""
        return self.has_read_images and not self.are_images_verified

    @property
    def expects_fast_paths(self) -> bool:
        """Whether every model takes the fast path. Before the start-up checks, this is a forecast."""
        networks = self.by_name().values()
        if self.are_paths_verified:
            return all(network.fast for network in networks)
        return self.fast_path and not any(map(fast_path_obstacle, networks))

    # What checkpoints and exports need

    @cached_property
    def base(self) -> Base | None:
        """Where the policy's weights were loaded from, if that is known."""
        name = name_of(self.source)
        if isinstance(self.source, str | os.PathLike):
            return base_of(name, self.model_kwargs)
        if not name:
            return None
        return Base(name, self.model_kwargs)

    @property
    def is_resized(self) -> bool:
        """Whether the policy has another number of tokens than the model that it was loaded from."""
        return self._source_vocabulary_size not in (None, vocabulary_size(self.policy.model))

    @cached_property
    def _source_vocabulary_size(self) -> int | None:
        if self.base is None:
            return None
        options = hub_options(self.base.model_kwargs) | {"local_files_only": True}
        try:
            with quietly():
                return transformers.AutoConfig.from_pretrained(self.base.source, **options).get_text_config().vocab_size
        except (OSError, ValueError):  # the source has moved, or needs remote code that only its user trusted
            return None

    def without_source(self) -> set[str]:
        """Return the names of frozen parameters that a checkpoint must store, because no source holds them.

        These are the `snapshots`, and the frozen embeddings and head of a resized policy.
        """
        frozen: list[nn.Parameter] = []
        if self.is_resized:
            for layer in (self.policy.model.get_input_embeddings(), self.policy.model.get_output_embeddings()):
                if layer is not None:
                    frozen.extend(parameter for parameter in layer.parameters() if not parameter.requires_grad)
        return self.snapshots | self._names_in_policy(frozen)

    @property
    def generation_config(self) -> Any:
        """The policy's generation config for an export, which stops at the tokens where the run's samples did."""
        config = getattr(self.policy.model, "generation_config", None)
        declared = eos_ids(config)
        if config is None or self._learned_stop_ids <= set(declared):
            return config
        config = copy.deepcopy(config)
        config.eos_token_id = [*declared, *sorted(self.stop_ids - set(declared))]
        return config


def _tokenizer_size(tokenizer: object) -> int:
    """Return how many tokens a tokenizer has. One that does not say is assumed to have at least two."""
    if isinstance(tokenizer, Sized):
        return len(tokenizer)
    return getattr(tokenizer, "vocab_size", 2)
