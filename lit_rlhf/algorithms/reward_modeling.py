"""Trains the model that `RewardModel` or `ClassifierReward` scores with."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_accuracy

from lit_rlhf.algorithms.offline import OfflineModule, lowest_limit, split_key
from lit_rlhf.chat.conversation import reply_of, transcript
from lit_rlhf.core.errors import require
from lit_rlhf.core.options import options_of, read_only, with_options
from lit_rlhf.data.base import Example
from lit_rlhf.experience import Batch
from lit_rlhf.formats.prompt_template import placeholders
from lit_rlhf.models.scoring import ScoringNetwork, ScoringNetworks
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.optimization import Rates
from lit_rlhf.modules.options import ModuleOptions
from lit_rlhf.reading.examples import ExampleReader, Labelled
from lit_rlhf.rewards.classifier import length_limit
from lit_rlhf.rewards.classifier_input import ClassifierInput, check_template
from lit_rlhf.rewards.models import CLASSIFIER_TEMPLATE, label_index
from lit_rlhf.types import Message


class _Row(NamedTuple):
    """An example before it is tokenised."""

    prompt: Any
    replies: list[list[Message]]  # two for a preference pair, and one for a labelled text
    fields: dict[str, list[int]]  # what the batch gets beside the tokens


@with_options
class RewardModeling(OfflineModule):
    """A sequence classifier learns from preference pairs (Bradley and Terry 1952), class labels or binned scores.

    Model options:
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

    labels = read_only("networks.labels")
    bin_values = read_only("networks.bin_values")
    template = read_only("networks.template")

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        labels: list[str] | None = None,
        bin_values: list[float] | None = None,
        template: str = "auto",
        **given: Unpack[ModuleOptions],
    ) -> None:
        options = ModuleOptions(**given)
        super().__init__(policy, **options_of(PolicyModule, options))
        check_template(template)
        require(labels is None or bin_values is None, "Set `labels` or `bin_values`, not both.")
        for name, values in (("labels", labels), ("bin_values", bin_values)):
            if values is not None:
                require(len(set(values)) == len(values) > 1, f"`{name}` takes two or more, all different.")
        self.networks.labels = labels
        self.networks.bin_values = bin_values
        self.networks.template = template
        self.networks.make_room_for_a_head(CLASSIFIER_TEMPLATE)

    @property
    def _is_classifier(self) -> bool:
        """Whether the model learns classes or binned scores, and not preference pairs."""
        return bool(self.labels or self.bin_values)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logits = self.policy(batch)  # (N, outputs)
        if not self._is_classifier:
            return self.preference_loss(batch, logits[:, 0])
        losses = nn.functional.cross_entropy(logits, batch.labels, reduction="none")
        return self.reduce_examples(batch, losses, {"reward/accuracy": _accuracy(logits, batch.labels)})

    def optimizer_rates(self) -> Rates:
        hidden_size = getattr(self.policy.model.config.get_text_config(), "hidden_size", 1)
        return Rates(self.default_lr, new_head=self.networks.new_head(), head_inputs=hidden_size)

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        only_frames_prompt = settings["template"] and set(placeholders(settings["template"])) == {"prompt"}
        has_chat_settings = settings["chat"] or settings["chat_template"] or settings["chat_template_kwargs"]
        require(
            not (only_frames_prompt or has_chat_settings),
            "A reward model reads its input as its own `template` formats it, so the data takes no chat setting, and a "
            "`template` only to join columns.",
        )
        as_written: dict[str, Any] = {**settings, "chat": False, "max_tokens": None}
        reader = ExampleReader(self.tokenizer, report=rank_zero_info, **as_written)
        if self._is_classifier:
            rows = [self._labelled_row(labelled) for labelled in reader.labelled(data, stage)]
        else:
            rows = [_Row(pair.prompt, list(pair.turns), {}) for pair in reader.pairs(data, stage, tokenised=False)]
        return self._tokenise(rows, settings["max_tokens"], settings["overlong"])

    def _labelled_row(self, labelled: Labelled) -> _Row:
        """Return the row of a labelled text. A text with no reply stands where the rewards will put a completion."""
        prompt = labelled.prompt
        reply: object = labelled.reply
        if reply is None:
            prompt = ""
            reply = labelled.prompt
        require(isinstance(reply, str), "A labelled dialogue must end with the assistant's reply.")
        return _Row(prompt, [reply_of(str(reply))], {"labels": [self._target(labelled)]})

    def _target(self, labelled: Labelled) -> int:
        """Return the index of the output that a label stands for.

        A `ClassLabel` counts by its name if that is one of `labels` or a number, and otherwise by its index.
        """
        label = labelled.label
        if labelled.label_index is not None:
            is_named = label.casefold() in map(str.casefold, self.labels or ())
            is_score = self.bin_values and re.fullmatch(r"-?[\d.]+", label)
            if not (is_named or is_score):
                label = labelled.label_index
        if not self.bin_values:
            return label_index(self.policy.model.config, label)
        try:
            distances = [abs(float(label) - value) for value in self.bin_values]
        except (TypeError, ValueError):
            distances = [torch.nan]
        require(min(distances) < torch.inf, f"With `bin_values`, a label must be a finite number, not {label!r}.")
        return distances.index(min(distances))

    def _tokenise(self, rows: list[_Row], max_tokens: int | None, overlong: str) -> list[Example]:
        """Tokenise the rows as the rewards will, and report how many were dropped."""
        limit = lowest_limit(max_tokens, length_limit(self.policy.model, self.tokenizer))
        cut_at = limit if overlong == "cut" else None
        encode = ClassifierInput(self.tokenizer, self.policy.model.config.reward_template, cut_at)
        for row in rows:
            require(
                not getattr(row.prompt, "tools", None) or encode.shows_tools(row.prompt),
                "The reward model would not see the rows' `tools`. Give it a tokenizer whose chat template has a place "
                "for them, or add 'tools' to `ignore`.",
            )
        examples = []
        for row in rows:
            example = self._tokenise_row(row, encode, limit, overlong)
            if example is not None:
                examples.append(example)
        if len(examples) < len(rows):
            summary = (
                f"{len(rows) - len(examples):,} of {len(rows):,} examples were empty or over {limit} tokens, or were "
                "pairs whose replies are the same as far as the model reads them."
            )
            require(examples, summary)
            rank_zero_info(f"{summary} They are dropped.")
        return examples

    def _tokenise_row(self, row: _Row, encode: ClassifierInput, limit: int | None, overlong: str) -> Example | None:
        """Return the row's example, or None if it is dropped."""
        texts = [encode(row.prompt, reply) for reply in row.replies]
        lengths = [len(text["input_ids"]) for text in texts]
        if limit is not None and max(lengths) > limit:
            require(
                overlong == "drop",
                f"The example that ends {transcript(row.replies[0])[-40:]!r} has {max(lengths):,} tokens, but the "
                f"model and `max_tokens` allow {limit}. Set `overlong` to 'drop' or 'cut'.",
            )
            return None
        are_alike = len(texts) == 2 and texts[0] == texts[1]  # The replies differed only in what was cut.
        if are_alike or not all(lengths):
            return None
        prompts, completions, token_fields = self.policy.arrange(texts)
        key = split_key(row.prompt) or transcript(row.replies[0])
        return Example(prompts, completions, key, row.fields | token_fields)


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return 1 for each example whose highest logit is its label's, and 0 for the others. `logits` is (N, classes)."""
    return multiclass_accuracy(
        logits.detach()[..., None],
        labels[:, None],
        logits.shape[1],
        average="micro",
        multidim_average="samplewise",
        validate_args=False,
    )
