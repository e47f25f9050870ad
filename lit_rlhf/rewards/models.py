"""Rewards from a frozen sequence-classification model."""

import random
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.chat.messages import parse_tools
from lit_rlhf.core.errors import UsageError, require, require_choice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.models.loading import load_outline
from lit_rlhf.rewards.calling import UNSCORABLE, Unusable
from lit_rlhf.rewards.classifier import Classifier, DType, Settings
from lit_rlhf.rewards.messages import Content

CLASSIFIER_TEMPLATE = "{prompt}{response}"


class _ModelReward:
    """Holds the settings until `setup` or the first call loads the model."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._classifier: Classifier | None = None

    @property
    def model_sources(self) -> list[object]:
        given = (self._settings.model, self._settings.tokenizer)
        return [
            str(each) if isinstance(each, str | PathLike) else getattr(each, "name_or_path", None) for each in given
        ]

    @property
    def loaded_tokenizer(self) -> object:
        return self._classifier and self._classifier.encode.tokenizer

    def model_outline(self) -> nn.Module:
        """Return the model for the memory plan. If it is not loaded yet, it has no weights."""
        settings = self._settings
        if self._classifier is not None:
            return self._classifier.model
        if isinstance(settings.model, nn.Module):
            return settings.model
        options = {"dtype": settings.dtype, **(settings.model_kwargs or {})}
        kind = AutoModelForSequenceClassification
        return load_outline(str(settings.model), "reward", options, kind=kind, frozen=True).requires_grad_(False)

    def setup(self, device: torch.device | str) -> None:
        """Load the model, once, and move it to `device`."""
        self._loaded().model.to(device)

    def _loaded(self) -> Classifier:
        if self._classifier is None:
            with torch.inference_mode(False):  # validation may come first, and its tensors cannot be moved later
                classifier = Classifier(self._settings)
            self._check(classifier.config)
            self._classifier = classifier
        return self._classifier

    def _check(self, config: PreTrainedConfig) -> None:
        """Refuse a model whose head does not fit the settings."""

    def _logits(
        self,
        prompts: Sequence[Content] | None,
        completions: Sequence[Content],
        images: Sequence[Sequence[str]] | None,
        log_extra: Callable | None,
    ) -> list[torch.Tensor | None]:
        """Return None for a reply that is too long. If it were cut, it would score the same whatever its end said."""
        classifier = self._loaded()
        if any(images or ()) and classifier.encode.reads_prompt:
            raise Unusable(
                f"The prompts have images, which {type(self).__name__} cannot see. Use a JudgeReward whose model can, "
                'or score the completion alone with `template="{response}"`.'
            )
        rows = [None if row.isnan().all() else row for row in classifier.logits(prompts, completions)]
        if log_extra:
            cause = f"the reply has more than the {classifier.encode.max_length} tokens that the reward model reads"
            log_extra(UNSCORABLE, [cause if row is None else None for row in rows])
        return rows


class RewardModel(_ModelReward):
    """The score that a reward model gives to a prompt and its completion.

    Args:
        model: Hub id, folder or module of a sequence classifier with one output, or with one output per bin.
        tokenizer: Hub id, folder or object. The default is the model's own.
        template: `chat` for the tokenizer's chat template, `pair` for a sentence pair, or a text with `{prompt}` and
            `{response}`. `auto` is the config's `reward_template`, else chat where there is one, else pair.
        max_length: Most tokens that the model reads; the default is its own limit. A long prompt loses its start, and
            a reply that is longer by itself gets no score.
        batch_size: Texts in one forward pass.
        dtype: Of the weights. The default is float32; `auto` is the checkpoint's. A module keeps its own.
        model_kwargs: For `from_pretrained`, such as `revision` or `trust_remote_code`.
        bin_values: The score that each output of a binned head stands for. The default is the config's `bin_values`.
        bin_score: For a binned head: the `expectation` over the bins, or one bin's value drawn as a `sample`.
    """

    def __init__(
        self,
        model: str | nn.Module,
        *,
        tokenizer: object = None,
        template: str = "auto",
        max_length: int | None = None,
        batch_size: int = 16,
        dtype: DType | None = None,
        model_kwargs: dict[str, Any] | None = None,
        bin_values: list[float] | None = None,
        bin_score: Literal["expectation", "sample"] = "expectation",
    ) -> None:
        super().__init__(Settings(model, tokenizer, template, max_length, batch_size, dtype, model_kwargs))
        require_choice("bin_score", bin_score, ("expectation", "sample"))
        self._bin_values, self._bin_score = bin_values, bin_score

    def _check(self, config: PreTrainedConfig) -> None:
        self._bin_values = self._bin_values or getattr(config, "bin_values", None)
        outputs = config.num_labels
        if self._bin_values:
            bins = len(self._bin_values)
            require(bins == outputs, f"`bin_values` has {bins} values, but the reward model has {outputs} outputs.")
        else:
            require(
                outputs == 1,
                f"The reward model has {outputs} outputs. Give each a score in `bin_values`, or reward one of "
                f"{list((config.id2label or {}).values())} with ClassifierReward.",
            )
            require(self._bin_score != "sample", "`bin_score` is sample, but the reward model has no bins.")

    def __call__(
        self,
        *,
        completions: Sequence[Content],
        prompts: Sequence[Content] | None = None,
        sample_seeds: Sequence[int] | None = None,
        tools: Sequence[object] | None = None,
        image_data_urls: Sequence[Sequence[str]] | None = None,
        log_extra: Callable | None = None,
    ) -> list[float | None]:
        if self._bin_score == "sample" and sample_seeds is None:
            raise UsageError("A sampled bin needs `sample_seeds`, one integer per completion.")
        rows = self._logits(_with_tools(prompts, tools), completions, image_data_urls, log_extra)
        seeds = sample_seeds or [0] * len(rows)
        return [None if row is None else self._score(row, seed) for row, seed in zip(rows, seeds, strict=True)]

    def _score(self, logits: torch.Tensor, seed: int) -> float:
        if not self._bin_values:
            return float(logits[0])
        probabilities = logits.softmax(-1)
        if self._bin_score == "expectation":
            return float((probabilities * torch.tensor(self._bin_values)).sum())
        # Derived, so that the draw is unrelated to the one that chose the completion's first token.
        draw = random.Random(derive_seed(seed, "reward bin"))
        return float(draw.choices(self._bin_values, probabilities.tolist())[0])


class ClassifierReward(_ModelReward):
    """How strongly a classifier gives a completion the wanted label.

    Args:
        model: Hub id, folder or module of a sequence classifier.
        label: The wanted label, by name or index.
        label_column: Instead of `label`, the column of the data that holds each prompt's own label.
        output: The label's `probability` or its `logit`.
        tokenizer: Hub id, folder or object. The default is the model's own.
        template: What the classifier reads: a text with `{response}` and perhaps `{prompt}`, `chat` or `pair`.
            `auto` is the config's `reward_template`, else `{prompt}{response}`.
        max_length: Most tokens that the model reads; the default is its own limit. A long prompt loses its start, and
            a reply that is longer by itself gets no score.
        batch_size: Texts in one forward pass.
        dtype: Of the weights. The default is float32; `auto` is the checkpoint's. A module keeps its own.
        model_kwargs: For `from_pretrained`, such as `revision` or `trust_remote_code`.
    """

    def __init__(
        self,
        model: str | nn.Module,
        label: int | str | None = None,
        *,
        label_column: str | None = None,
        output: Literal["probability", "logit"] = "probability",
        tokenizer: object = None,
        template: str = "auto",
        max_length: int | None = None,
        batch_size: int = 16,
        dtype: DType | None = None,
        model_kwargs: dict[str, Any] | None = None,
    ) -> None:
        settings = Settings(
            model, tokenizer, template, max_length, batch_size, dtype, model_kwargs, CLASSIFIER_TEMPLATE
        )
        super().__init__(settings)
        require((label is None) != (label_column is None), "ClassifierReward needs one of `label` and `label_column`.")
        require_choice("output", output, ("probability", "logit"))
        self._label, self._label_column, self._output = label, label_column, output

    def _check(self, config: PreTrainedConfig) -> None:
        if self._label is not None:
            label_index(config, self._label)

    @property
    def named_columns(self) -> list[str]:
        return [self._label_column] if self._label_column else []

    def __call__(
        self,
        *,
        completions: Sequence[Content],
        prompts: Sequence[Content] | None = None,
        image_data_urls: Sequence[Sequence[str]] | None = None,
        log_extra: Callable | None = None,
        **columns: Sequence[object],
    ) -> list[float | None]:
        config = self._loaded().config
        labels = [self._label] * len(completions) if self._label_column is None else self._labels(config, columns)
        indices = [None if label is None else label_index(config, label) for label in labels]
        rows = self._logits(_with_tools(prompts, columns.get("tools")), completions, image_data_urls, log_extra)
        return [
            None if row is None or index is None else float(self._outputs(config, row)[index])
            for row, index in zip(rows, indices, strict=True)
        ]

    def _labels(self, config: PreTrainedConfig, columns: Mapping[str, Sequence[object]]) -> Sequence[object]:
        """A `ClassLabel` counts by its name where the classifier has that name, since their orders may differ."""
        column = str(self._label_column)
        require(column in columns, f"`label_column` is {column!r}, which is not among {', '.join(columns)}.")
        known = {str(name).casefold() for name in (config.id2label or {}).values()}
        rows = zip(columns[column], columns.get(f"{column}_name") or columns[column], strict=True)
        return [name if isinstance(name, str) and name.casefold() in known else label for label, name in rows]

    def _outputs(self, config: PreTrainedConfig, logits: torch.Tensor) -> torch.Tensor:
        if self._output == "logit":
            return logits
        is_independent = len(logits) == 1 or config.problem_type == "multi_label_classification"
        return logits.sigmoid() if is_independent else logits.softmax(-1)


def _with_tools(prompts: Sequence[Content] | None, column: Sequence[object] | None) -> Sequence[Content] | None:
    """A prompt of text does not carry its row's tools, as a `Conversation` does."""
    if prompts is None or column is None:
        return prompts
    rows = zip(prompts, map(parse_tools, column), strict=True)
    return [Conversation.of(prompt, tools) if tools and isinstance(prompt, str) else prompt for prompt, tools in rows]


def label_index(config: PreTrainedConfig, label: object) -> int:
    """By name, by name in any case, then by index, which a CSV file holds as text."""
    names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
    wanted = str(label.item() if hasattr(label, "item") else label)
    by_name = [index for index, name in names.items() if name == wanted]
    by_name += [index for index, name in names.items() if name.casefold() == wanted.casefold()]
    place = {"false": "0", "true": "1"}.get(wanted.casefold(), wanted) if len(names) == 2 else wanted
    by_index = [index for index in names if str(index) == place]
    found = by_name + by_index if isinstance(label, str) or place != wanted else by_index + by_name
    require(found, f"The classifier has no label {label!r}; its labels are {names}.")
    return found[0]
