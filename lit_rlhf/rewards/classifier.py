"""Loads a frozen sequence classifier and runs it so that a text's logits do not depend on its batch."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lit_rlhf.core.errors import UsageError, require, require_choice, require_count
from lit_rlhf.models.loading import hub_options, quietly
from lit_rlhf.models.network import eval_view
from lit_rlhf.models.padded import with_pad_id
from lit_rlhf.rewards.classifier_input import ClassifierInput, Encoding, check_template
from lit_rlhf.rewards.messages import Content, text_of

DType = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass
class Settings:
    """What RewardModel and ClassifierReward have in common, and document."""

    model: str | nn.Module
    tokenizer: Any
    template: str
    max_length: int | None
    batch_size: int
    dtype: str | None
    model_kwargs: dict[str, Any] | None
    fallback_template: str = "auto"  # for a model whose config names none

    def __post_init__(self) -> None:
        check_template(self.template)
        require_count("batch_size", self.batch_size)
        if self.max_length is not None:
            require_count("max_length", self.max_length)
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.")
            require_choice("dtype", self.dtype, get_args(DType))


class Classifier:
    def __init__(self, settings: Settings) -> None:
        self.model, tokenizer = _load(settings)
        template, max_length = settings.template, settings.max_length
        self.config = self.model.config
        if template == "auto":
            template = getattr(self.config, "reward_template", None) or settings.fallback_template
        limit = length_limit(self.model, tokenizer)
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        require(
            max_length is None or positions <= 0 or max_length <= positions or _has_relative_positions(self.config),
            f"`max_length` is {max_length}, but the reward model has {positions} positions.",
        )
        self.encode = ClassifierInput(tokenizer, template, max_length or limit)
        self.batch_size = settings.batch_size
        self._filler = tokenizer.eos_token_id or tokenizer.pad_token_id or 0
        self._pads_safely: bool | None = None

    def logits(self, prompts: Sequence[Content] | None, completions: Sequence[Content]) -> Tensor:
        """Return (N, labels) in fp32 on the CPU. The row of a reply that is too long to read whole is NaN."""
        replies = [text_of(completion) for completion in completions]
        is_read = [self.encode.reads_whole(reply) for reply in replies]
        pairs = zip(prompts or [""] * len(completions), replies, strict=True)
        rows = [self.encode(prompt, reply) for prompt, reply in itertools.compress(pairs, is_read)]
        logits = torch.full((len(replies), self.config.num_labels), torch.nan, dtype=torch.float32)
        logits[torch.tensor(is_read, dtype=torch.bool)] = self._logits(rows)
        return logits

    def _logits(self, rows: list[Encoding]) -> Tensor:
        rows = [
            row if row["input_ids"] else {key: [self._filler * (key == "input_ids")] for key in row} for row in rows
        ]
        if self._pads_safely is None:
            self._pads_safely = self._padding_changes_nothing()

        def length(index: int) -> int:
            return len(rows[index]["input_ids"])

        logits = torch.empty(len(rows), self.config.num_labels, dtype=torch.float32)
        order = sorted(range(len(rows)), key=length)
        for _, alike in itertools.groupby(order, key=lambda index: self._pads_safely or length(index)):
            while chunk := list(itertools.islice(alike, self.batch_size)):
                logits[chunk] = self._forward([rows[index] for index in chunk])
        return logits

    def _padding_changes_nothing(self) -> bool:
        """Some models ignore the mask or pool the last column. Those get batches of equal length."""
        short, long = self.encode("a", "b"), self.encode("a b c d", "e f g h i j k l")
        alone, padded = self._forward([short])[0], self._forward([short, long])[0]
        tolerance = 1e-4 if self.model.dtype == torch.float32 else 3e-2
        return bool((alone - padded).abs().max() <= tolerance * alone.abs().max())

    def _forward(self, rows: list[Encoding]) -> Tensor:
        model: Any = eval_view(self.model) if any(part.training for part in self.model.modules()) else self.model
        model, pad = with_pad_id(model, [row["input_ids"][-1] for row in rows])
        device = self.model.device
        rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        width = max(len(row["input_ids"]) for row in rows)
        inputs = {  # padded on the right, whatever the tokenizer prefers: positions then count from the first token
            key: torch.tensor([row[key] + [pad if key == "input_ids" else 0] * (width - len(row[key])) for row in rows])
            for key in rows[0]
        }
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return model(**{key: value.to(device) for key, value in inputs.items()}).logits.float().cpu()
        except torch.OutOfMemoryError as error:
            raise UsageError("The reward model ran out of memory. Lower its `batch_size` or `max_length`.") from error


def _load(settings: Settings) -> tuple[Any, Any]:
    model, tokenizer, dtype = settings.model, settings.tokenizer, settings.dtype
    model_kwargs = settings.model_kwargs or {}
    source = getattr(model, "name_or_path", "") if isinstance(model, nn.Module) else str(model)
    require(tokenizer is not None or source, "A reward model that is given as a module needs its `tokenizer`.")
    if not isinstance(model, nn.Module):
        options = {"trust_remote_code": False, "dtype": dtype or "float32", **model_kwargs}
        with _loading("reward model", source):
            kind = transformers.AutoModelForSequenceClassification
            model, report = kind.from_pretrained(source, output_loading_info=True, **options)
        require(
            not report["missing_keys"],
            f"{source!r} is not a trained sequence classifier: it has no weights for "
            f"{', '.join(sorted(report['missing_keys'])[:4])}, so its scores would be random.",
        )
        model.config.use_cache = False
        model.requires_grad_(False)
    elif dtype not in (None, "auto"):
        model.to(getattr(torch, str(dtype)))
    if tokenizer is None or isinstance(tokenizer, str):
        options = hub_options(model_kwargs if tokenizer is None else {})
        with _loading("reward model's tokenizer", tokenizer or source):
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer or source, **options)
    # For a folder without tokenizer files, transformers makes up a tokenizer that knows its special tokens only.
    require(
        len(tokenizer) > len(set(tokenizer.all_special_ids)),
        f"The reward model {source!r} has no tokenizer files. Give its `tokenizer`.",
    )
    return model, tokenizer


@contextlib.contextmanager
def _loading(what: str, source: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the {what} {source!r}: {str(error).strip().splitlines()[0]}") from error


def _has_relative_positions(config: PreTrainedConfig) -> bool:
    return getattr(config, "position_biased_input", True) is False  # DeBERTa reads past its nominal limit


def length_limit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]  # RoBERTa counts from after its pad id
    # Tokenizers without a limit state 1e30, and models without one state -1.
    return min((int(limit) for limit in (positions, tokenizer.model_max_length) if 0 < limit < 1e9), default=None)
