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
from lit_rlhf.rewards.calling import UNSCORABLE, Content, Unusable
from lit_rlhf.rewards.classifier import Classifier, ClassifierSettings, DType

CLASSIFIER_TEMPLATE = "{prompt}{response}"
_BOOLEAN_INDICES = {"false": "0", "true": "1"}


class _ModelReward:
    """The base of both rewards. It holds the settings until `setup` or the first call loads the model."""

    def __init__(self, settings: ClassifierSettings) -> None:
        self._settings = settings
        self._classifier: Classifier | None = None

    @property
    def model_sources(self) -> list[object]:
        """The hub ids or folders of the model and of the tokenizer. An entry is None where it is not known."""
        return [_name_or_path(self._settings.model), _name_or_path(self._settings.tokenizer)]

    @property
    def loaded_tokenizer(self) -> object:
        """The model's tokenizer, or None until the model is loaded."""
        if self._classifier is None:
            return None
        return self._classifier.encode.tokenizer

    def model_outline(self) -> nn.Module:
        """Return the model for the memory plan. If it is not loaded yet, it has no weights."""
        settings = self._settings
        if self._classifier is not None:
            return self._classifier.model
        if isinstance(settings.model, nn.Module):
            return settings.model
        options = {"dtype": settings.dtype, **(settings.model_kwargs or {})}
        auto_class = AutoModelForSequenceClassification
        outline = load_outline(str(settings.model), "reward", options, kind=auto_class, frozen=True)
        return outline.requires_grad_(False)

    def setup(self, device: torch.device | str) -> None:
        """Load the model, once, and move it to `device`."""
        self._loaded_classifier().model.to(device)

    def _loaded_classifier(self) -> Classifier:
        if self._classifier is None:
            # Validation may come first. Tensors that are made in its inference mode cannot be moved later.
            with torch.inference_mode(False):
                classifier = Classifier(self._settings)
            self._check_head(classifier.config)
            self._classifier = classifier
        return self._classifier

    def _check_head(self, config: PreTrainedConfig) -> None:
        """Refuse a model whose head does not fit the settings."""

    def _logits(
        self,
        prompts: Sequence[Content] | None,
        completions: Sequence[Content],
        images: Sequence[Sequence[str]] | None,
        log_extra: Callable | None,
    ) -> list[torch.Tensor | None]:
        """Return each completion's logits, or None for a reply that is too long.

        If such a reply were cut, it would score the same whatever its end said.
        """
        classifier = self._loaded_classifier()
        if any(images or ()) and classifier.encode.reads_prompt:
            raise Unusable(
                f"The prompts have images, which {type(self).__name__} cannot see. Use a JudgeReward whose model can, "
                'or score the completion alone with `template="{response}"`.'
            )
        too_long = f"the reply has more than the {classifier.encode.max_length} tokens that the reward model reads"
        rows: list[torch.Tensor | None] = []
        failures: list[str | None] = []
        for logits in classifier.logits(prompts, completions):
            if logits.isnan().all():
                rows.append(None)
                failures.append(too_long)
            else:
                rows.append(logits)
                failures.append(None)
        if log_extra:
            log_extra(UNSCORABLE, failures)
        return rows


class RewardModel(_ModelReward):
    """Scores a prompt and its completion with a reward model.

    Args:
        model: The hub id, folder or module of a sequence classifier with one output, or with one output per bin.
        tokenizer: A hub id, folder or object. The default is the model's own.
        template: `chat` for the tokenizer's chat template, `pair` for a sentence pair, or a text with `{prompt}` and
            `{response}`. `auto` is the config's `reward_template`, else chat where there is one, else pair.
        max_length: The most tokens that the model reads. The default is its own limit. A long prompt loses its start,
            and a reply that is longer by itself gets no score.
        batch_size: The most texts in one forward pass.
        dtype: The weights' dtype. The default is float32, or a module's own. `auto` is the checkpoint's.
        model_kwargs: Keywords for `from_pretrained`, such as `revision` or `trust_remote_code`.
        bin_values: The score that each output of a binned head stands for. The default is the config's `bin_values`.
        bin_score: The score of a binned head: the `expectation` over the bins, or one bin's value drawn as a `sample`.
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
        super().__init__(ClassifierSettings(model, tokenizer, template, max_length, batch_size, dtype, model_kwargs))
        require_choice("bin_score", bin_score, ("expectation", "sample"))
        self._bin_values = bin_values
        self._bin_score = bin_score

    def _check_head(self, config: PreTrainedConfig) -> None:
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
        return [self._score(logits, seed) for logits, seed in zip(rows, seeds, strict=True)]

    def _score(self, logits: torch.Tensor | None, seed: int) -> float | None:
        if logits is None:
            return None
        if not self._bin_values:
            return float(logits[0])
        probabilities = logits.softmax(-1)
        if self._bin_score == "expectation":
            return float((probabilities * torch.tensor(self._bin_values)).sum())
        # A derived seed keeps this draw unrelated to the one that chose the completion's first token.
        rng = random.Random(derive_seed(seed, "reward bin"))
        return float(rng.choices(self._bin_values, probabilities.tolist())[0])


class ClassifierReward(_ModelReward):
    """Scores how strongly a classifier gives a completion the wanted label.

    Args:
        model: The hub id, folder or module of a sequence classifier.
        label: The wanted label, by name or index.
        label_column: Instead of `label`, the column of the data that holds each prompt's own label.
        output: The score is the label's `probability` or its `logit`.
        tokenizer: A hub id, folder or object. The default is the model's own.
        template: What the classifier reads: a text with `{response}` and perhaps `{prompt}`, `chat` or `pair`.
            `auto` is the config's `reward_template`, else `{prompt}{response}`.
        max_length: The most tokens that the model reads. The default is its own limit. A long prompt loses its start,
            and a reply that is longer by itself gets no score.
        batch_size: The most texts in one forward pass.
        dtype: The weights' dtype. The default is float32, or a module's own. `auto` is the checkpoint's.
        model_kwargs: Keywords for `from_pretrained`, such as `revision` or `trust_remote_code`.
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
        settings = ClassifierSettings(
            model, tokenizer, template, max_length, batch_size, dtype, model_kwargs, CLASSIFIER_TEMPLATE
        )
        super().__init__(settings)
        require((label is None) != (label_column is None), "ClassifierReward needs one of `label` and `label_column`.")
        require_choice("output", output, ("probability", "logit"))
        self._label = label
        self._label_column = label_column
        self._output = output

    def _check_head(self, config: PreTrainedConfig) -> None:
        if self._label is not None:
            label_index(config, self._label)

    @property
    def named_columns(self) -> list[str]:
        """The columns of the data that this reward reads."""
        if not self._label_column:
            return []
        return [self._label_column]

    def __call__(
        self,
        *,
        completions: Sequence[Content],
        prompts: Sequence[Content] | None = None,
        image_data_urls: Sequence[Sequence[str]] | None = None,
        log_extra: Callable | None = None,
        **columns: Sequence[object],
    ) -> list[float | None]:
        config = self._loaded_classifier().config
        labels = self._wanted_labels(config, columns, len(completions))
        indices = [None if label is None else label_index(config, label) for label in labels]
        rows = self._logits(_with_tools(prompts, columns.get("tools")), completions, image_data_urls, log_extra)
        return [self._score(config, logits, index) for logits, index in zip(rows, indices, strict=True)]

    def _wanted_labels(
        self, config: PreTrainedConfig, columns: Mapping[str, Sequence[object]], count: int
    ) -> Sequence[object]:
        """Return the wanted label of each of `count` completions.

        A `ClassLabel` counts by its name where the classifier has that name, since their orders may differ.
        """
        column = self._label_column
        if column is None:
            return [self._label] * count
        require(column in columns, f"`label_column` is {column!r}, which is not among {', '.join(columns)}.")
        known_names = {str(name).casefold() for name in (config.id2label or {}).values()}
        names = columns.get(f"{column}_name") or columns[column]
        labels: list[object] = []
        for label, name in zip(columns[column], names, strict=True):
            if isinstance(name, str) and name.casefold() in known_names:
                labels.append(name)
            else:
                labels.append(label)
        return labels

    def _score(self, config: PreTrainedConfig, logits: torch.Tensor | None, index: int | None) -> float | None:
        if logits is None or index is None:
            return None
        if self._output == "logit":
            return float(logits[index])
        labels_are_independent = len(logits) == 1 or config.problem_type == "multi_label_classification"
        if labels_are_independent:
            return float(logits.sigmoid()[index])
        return float(logits.softmax(-1)[index])


def label_index(config: PreTrainedConfig, label: object) -> int:
    """Return the index of the classifier's output for a label.

    A text is tried as a name, then as a name in any case, and then as an index, which a CSV file holds as text. A
    number is tried as an index first. If there are two labels, "false" and "true" also stand for 0 and 1.
    """
    names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
    text = str(label.item() if hasattr(label, "item") else label)
    by_name = [index for index, name in names.items() if name == text]
    by_name += [index for index, name in names.items() if name.casefold() == text.casefold()]

    is_boolean = len(names) == 2 and text.casefold() in _BOOLEAN_INDICES
    if is_boolean:
        text = _BOOLEAN_INDICES[text.casefold()]
    by_index = [index for index in names if str(index) == text]

    require(by_name or by_index, f"The classifier has no label {label!r}; its labels are {names}.")
    if isinstance(label, str) or is_boolean:
        return (by_name or by_index)[0]
    return (by_index or by_name)[0]


def _with_tools(prompts: Sequence[Content] | None, tools_column: Sequence[object] | None) -> Sequence[Content] | None:
    """Attach its row's tools to each prompt that is a text. A `Conversation` carries them already."""
    if prompts is None or tools_column is None:
        return prompts
    with_tools = []
    for prompt, cell in zip(prompts, tools_column, strict=True):
        tools = parse_tools(cell)
        if tools and isinstance(prompt, str):
            prompt = Conversation.of(prompt, tools)
        with_tools.append(prompt)
    return with_tools


def _name_or_path(model_or_tokenizer: object) -> object:
    if isinstance(model_or_tokenizer, str | PathLike):
        return str(model_or_tokenizer)
    return getattr(model_or_tokenizer, "name_or_path", None)
