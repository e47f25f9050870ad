"""Trains the model that `RewardModel` or `ClassifierReward` scores with."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lit_rlhf.algorithms.offline import OfflineModule, accuracy, split_key
from lit_rlhf.chat.conversation import reply_of, transcript
from lit_rlhf.core.errors import require
from lit_rlhf.core.options import OptionOf, passed_on, with_options
from lit_rlhf.data.offline import Example
from lit_rlhf.experience import Batch
from lit_rlhf.formats.templates import placeholders
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.scoring import ScoringNetwork, ScoringNetworks
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.optimization import Decay, Rates
from lit_rlhf.reading.examples import ExampleReader, Labelled
from lit_rlhf.rewards.classifier import length_limit
from lit_rlhf.rewards.classifier_input import ClassifierInput, check_template
from lit_rlhf.rewards.models import CLASSIFIER_TEMPLATE, label_index
from lit_rlhf.types import Message

_Row = tuple[Any, list[list[Message]], dict[str, list[int]]]  # a prompt, its one or two replies, and the batch's fields


@with_options
class RewardModeling(OfflineModule):
    """A sequence classifier learns from preference pairs (Bradley and Terry 1952), class labels or binned scores.

    Args:
        policy: A hub id or folder of a decoder or an encoder, which gets a new head unless it has one of the right
            size; or a transformers sequence classifier, which is then trained in place.
        labels: Learn these classes from labelled texts, whose label is one of these names or its index.
        bin_values: Learn scored texts with one output for each of these values. A score counts as its nearest.
        template: What the model reads: `chat`, `pair`, or a text with `{response}` and perhaps `{prompt}`. The export
            keeps it, for the rewards. `auto` is the one that they would choose for this model.
    """

    policy: ScoringNetwork  # type: ignore[assignment]
    networks: ScoringNetworks
    networks_class = ScoringNetworks
    default_lr = 1e-5
    labels, bin_values, template = OptionOf("networks"), OptionOf("networks"), OptionOf("networks")

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        labels: list[str] | None = None,
        bin_values: list[float] | None = None,
        template: str = "auto",
        lr: float | None = None,
        tokenizer: TokenizerSource | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        micro_batch_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(**passed_on(PolicyModule, locals()))
        check_template(template)
        require(labels is None or bin_values is None, "Set `labels` or `bin_values`, not both.")
        for name, values in (("labels", labels), ("bin_values", bin_values)):
            require(
                values is None or len(set(values)) == len(values) > 1, f"`{name}` takes two or more, all different."
            )
        self.labels, self.bin_values, self.template = labels, bin_values, template
        self.networks.make_room_for_a_head(CLASSIFIER_TEMPLATE)

    def optimizer_rates(self) -> Rates:
        hidden_size = getattr(self.policy.model.config.get_text_config(), "hidden_size", 1)
        return Rates(self.default_lr, new_head=self.networks.new_head(), head_inputs=hidden_size)

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        frames = settings["template"] and set(placeholders(settings["template"])) == {"prompt"}
        require(
            not (frames or settings["chat"] or settings["chat_template"] or settings["chat_template_kwargs"]),
            "A reward model reads its input as its own `template` formats it, so the data takes no chat setting, and a "
            "`template` only to join columns.",
        )
        as_written: dict[str, Any] = {**settings, "chat": False, "max_tokens": None}
        reader = ExampleReader(self.tokenizer, report=rank_zero_info, **as_written)
        if self.labels or self.bin_values:
            rows = [self._labelled_row(each) for each in reader.labelled(data, stage)]
        else:
            rows = [(pair.prompt, list(pair.turns), {}) for pair in reader.pairs(data, stage, tokenised=False)]
        return self._tokenise(rows, settings["max_tokens"], settings["overlong"])

    def _labelled_row(self, labelled: Labelled) -> _Row:
        """A text that answers nothing stands where the rewards will put a completion."""
        prompt, reply = ("", labelled.prompt) if labelled.reply is None else (labelled.prompt, labelled.reply)
        require(isinstance(reply, str), "A labelled dialogue must end with the assistant's reply.")
        return prompt, [reply_of(str(reply))], {"labels": [self._target(labelled)]}

    def _target(self, labelled: Labelled) -> int:
        """A `ClassLabel` counts by its name if that is one of `labels` or a number, and otherwise by its index."""
        label = labelled.label
        if labelled.label_index is not None:
            is_named = label.casefold() in map(str.casefold, self.labels or ())
            is_score = self.bin_values and re.fullmatch(r"-?[\d.]+", label)
            label = label if is_named or is_score else labelled.label_index
        if not self.bin_values:
            return label_index(self.policy.model.config, label)
        try:
            distances = [abs(float(label) - value) for value in self.bin_values]
        except (TypeError, ValueError):
            distances = [torch.nan]
        require(min(distances) < torch.inf, f"With `bin_values`, a label must be a finite number, not {label!r}.")
        return distances.index(min(distances))

    def _tokenise(self, rows: list[_Row], max_tokens: int | None, overlong: str) -> list[Example]:
        limit = min(filter(None, (max_tokens, length_limit(self.policy.model, self.tokenizer))), default=None)
        template = self.policy.model.config.reward_template
        encode = ClassifierInput(self.tokenizer, template, limit if overlong == "cut" else None)
        require(
            all(not getattr(prompt, "tools", None) or encode.shows_tools(prompt) for prompt, *_ in rows),
            "The reward model would not see the rows' `tools`. Give it a tokenizer whose chat template has a place for "
            "them, or add 'tools' to `ignore`.",
        )
        examples = []
        for prompt, replies, fields in rows:
            texts = [encode(prompt, reply) for reply in replies]
            lengths = [len(text["input_ids"]) for text in texts]
            fits = limit is None or max(lengths) <= limit
            require(
                fits or overlong == "drop",
                f"The example that ends {transcript(replies[0])[-40:]!r} has {max(lengths):,} tokens, but the "
                f"model and `max_tokens` allow {limit}. Set `overlong` to 'drop' or 'cut'.",
            )
            are_alike = len(texts) == 2 and texts[0] == texts[1]  # they differed only in what was cut
            if fits and all(lengths) and not are_alike:
                prompts, completions, token_fields = self.policy.arrange(texts)
                examples.append(
                    Example(prompts, completions, split_key(prompt) or transcript(replies[0]), fields | token_fields)
                )
        if len(examples) < len(rows):
            summary = (
                f"{len(rows) - len(examples):,} of {len(rows):,} examples were empty or over {limit} tokens, or were "
                "pairs whose replies are the same as far as the model reads them."
            )
            require(examples, summary)
            rank_zero_info(f"{summary} They are dropped.")
        return examples

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logits = self.policy(batch)  # (N, outputs)
        if not (self.labels or self.bin_values):
            return self.preference_loss(batch, logits[:, 0])
        losses = nn.functional.cross_entropy(logits, batch.labels, reduction="none")
        return self.reduce_examples(batch, losses, {"reward/accuracy": accuracy(logits, batch.labels)})
