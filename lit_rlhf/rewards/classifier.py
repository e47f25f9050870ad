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

from lit_rlhf._patches.transformers import quietly
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count
from lit_rlhf.models.layers import with_onednn
from lit_rlhf.models.loading import hub_options
from lit_rlhf.models.network import eval_view
from lit_rlhf.models.padded import with_pad_id
from lit_rlhf.rewards.calling import Content, text_of
from lit_rlhf.rewards.classifier_input import ClassifierInput, Encoding, check_template

DType = Literal["auto", "float32", "bfloat16", "float16"]

# Long texts get smaller batches, because the mask that hides their padding grows with the square of their length.
MAX_BATCH_TOKENS = 16_384


@dataclass
class ClassifierSettings:
    """The options that `RewardModel` and `ClassifierReward` share. Those classes document them."""

    model: str | nn.Module
    tokenizer: Any
    template: str
    max_length: int | None
    batch_size: int
    dtype: str | None
    model_kwargs: dict[str, Any] | None
    fallback_template: str = "auto"  # It is used if `template` is "auto" and the model's config names none.

    def __post_init__(self) -> None:
        check_template(self.template)
        require_count("batch_size", self.batch_size)
        if self.max_length is not None:
            require_count("max_length", self.max_length)
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.")
            require_choice("dtype", self.dtype, get_args(DType))


class Classifier:
    """A loaded sequence classifier, which turns prompts and their completions into logits."""

    def __init__(self, settings: ClassifierSettings) -> None:
        source = _source_of(settings.model)
        require(
            settings.tokenizer is not None or source, "A reward model that is given as a module needs its `tokenizer`."
        )
        self.model = _load_model(settings, source)
        self.config = self.model.config
        tokenizer = _load_tokenizer(settings, source)

        template = settings.template
        if template == "auto":
            template = getattr(self.config, "reward_template", None) or settings.fallback_template
        _check_max_length(settings.max_length, self.config)
        max_length = settings.max_length or length_limit(self.model, tokenizer)
        self.encode = ClassifierInput(tokenizer, template, max_length)
        self.batch_size = settings.batch_size
        self._filler_id = tokenizer.eos_token_id or tokenizer.pad_token_id or 0
        self._can_pad: bool | None = None  # The first call finds this out.

    def logits(self, prompts: Sequence[Content] | None, completions: Sequence[Content]) -> Tensor:
        """Return logits of shape (N, labels), in fp32 on the CPU. A reply that is too long to read gets NaN."""
        prompts = prompts or [""] * len(completions)
        rows = []
        encodings = []
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            reply = text_of(completion)
            if self.encode.reply_fits(reply):
                rows.append(row)
                encodings.append(self._at_least_one_token(self.encode(prompt, reply)))

        logits = torch.full((len(completions), self.config.num_labels), torch.nan, dtype=torch.float32)
        for batch in self._batches(encodings):
            batch_rows = [rows[index] for index in batch]
            logits[batch_rows] = self._forward([encodings[index] for index in batch])
        return logits

    def _at_least_one_token(self, encoding: Encoding) -> Encoding:
        """Replace an empty encoding by one filler token, so that the model has a token to pool."""
        if encoding["input_ids"]:
            return encoding
        filler = {key: [0] for key in encoding}
        filler["input_ids"] = [self._filler_id]
        return filler

    def _batches(self, encodings: list[Encoding]) -> Iterator[list[int]]:
        """Yield the indices of each batch, shortest texts first. If padding is unsafe, a batch has one length."""
        if self._can_pad is None:
            self._can_pad = self._padding_changes_nothing()

        def length(index: int) -> int:
            return len(encodings[index]["input_ids"])

        order = sorted(range(len(encodings)), key=length)
        groups = [order]
        if not self._can_pad:
            groups = [list(group) for _, group in itertools.groupby(order, key=length)]
        for group in groups:
            batch: list[int] = []
            for index in group:
                padded_tokens = (len(batch) + 1) * length(index)
                if batch and (len(batch) == self.batch_size or padded_tokens > MAX_BATCH_TOKENS):
                    yield batch
                    batch = []
                batch.append(index)
            if batch:
                yield batch

    def _padding_changes_nothing(self) -> bool:
        """Compare a text's logits with and without padding. Some models ignore the mask, or pool the last column."""
        short = self.encode("a", "b")
        long = self.encode("a b c d", "e f g h i j k l")
        alone = self._forward([short])[0]
        padded = self._forward([short, long])[0]
        tolerance = 1e-4 if self.model.dtype == torch.float32 else 3e-2
        return bool((alone - padded).abs().max() <= tolerance * alone.abs().max())

    def _forward(self, encodings: list[Encoding]) -> Tensor:
        """Return the logits of one batch, computed in eval mode without changing the model's own mode."""
        model: Any = with_onednn(self.model, [self.model])
        if any(module.training for module in model.modules()):
            model = eval_view(model)
        model, pad_id = with_pad_id(model, [encoding["input_ids"][-1] for encoding in encodings])
        inputs = _pad_right(encodings, pad_id)
        device = self.model.device
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                output = model(**{key: tensor.to(device) for key, tensor in inputs.items()})
                return output.logits.float().cpu()
        except torch.OutOfMemoryError as error:
            raise UsageError("The reward model ran out of memory. Lower its `batch_size` or `max_length`.") from error


def length_limit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the most tokens that the model and its tokenizer take, or None if neither states a limit."""
    positions = _max_positions(model.config)
    embeddings = getattr(model.base_model, "embeddings", None)
    position_embeddings = getattr(embeddings, "position_embeddings", None)
    padding_idx = getattr(position_embeddings, "padding_idx", None)
    if padding_idx is not None:
        positions -= padding_idx + 1  # RoBERTa counts positions from after its pad id.
    # Tokenizers without a limit state 1e30, and models without one state -1.
    limits = [int(limit) for limit in (positions, tokenizer.model_max_length) if 0 < limit < 1e9]
    return min(limits, default=None)


def _max_positions(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 0


def _check_max_length(max_length: int | None, config: PreTrainedConfig) -> None:
    """Refuse a `max_length` that exceeds the model's positions."""
    positions = _max_positions(config)
    # DeBERTa has relative positions, and reads past its nominal limit.
    has_relative_positions = getattr(config, "position_biased_input", True) is False
    if max_length is None or positions <= 0 or has_relative_positions:
        return
    require(max_length <= positions, f"`max_length` is {max_length}, but the reward model has {positions} positions.")


def _pad_right(encodings: list[Encoding], pad_id: int) -> dict[str, Tensor]:
    """Return a batch with its attention mask.

    The padding is on the right, whatever the tokenizer prefers, so that positions count from each text's first token.
    """
    rows = [{**encoding, "attention_mask": [1] * len(encoding["input_ids"])} for encoding in encodings]
    width = max(len(row["input_ids"]) for row in rows)
    batch = {}
    for key in rows[0]:
        padding = pad_id if key == "input_ids" else 0
        batch[key] = torch.tensor([row[key] + [padding] * (width - len(row[key])) for row in rows])
    return batch


def _source_of(model: str | nn.Module) -> str:
    """Return the hub id or folder of a model. It is empty for a module that was not loaded from one."""
    if isinstance(model, nn.Module):
        return getattr(model, "name_or_path", "")
    return str(model)


def _load_model(settings: ClassifierSettings, source: str) -> Any:
    """Load and freeze the model. A module that the user gave is only cast to `dtype`."""
    if isinstance(settings.model, nn.Module):
        if settings.dtype not in (None, "auto"):
            settings.model.to(getattr(torch, str(settings.dtype)))
        return settings.model

    options: dict[str, Any] = {"trust_remote_code": False, "dtype": settings.dtype or "float32"}
    options.update(settings.model_kwargs or {})
    with _loading("reward model", source):
        auto_class = transformers.AutoModelForSequenceClassification
        model, report = auto_class.from_pretrained(source, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"{source!r} is not a trained sequence classifier: it has no weights for {', '.join(missing[:4])}, so its "
        "scores would be random.",
    )
    model.config.use_cache = False
    model.requires_grad_(False)
    return model


def _load_tokenizer(settings: ClassifierSettings, source: str) -> Any:
    """Return the tokenizer that the user gave or named, or else the model's own."""
    tokenizer = settings.tokenizer
    if tokenizer is None or isinstance(tokenizer, str):
        model_kwargs = {}
        if tokenizer is None:  # Options such as `revision` apply only to the model's own repository.
            model_kwargs = settings.model_kwargs or {}
        options = hub_options(model_kwargs)
        name = tokenizer or source
        with _loading("reward model's tokenizer", name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    # For a folder without tokenizer files, transformers makes up a tokenizer that knows its special tokens only.
    require(
        len(tokenizer) > len(set(tokenizer.all_special_ids)),
        f"The reward model {source!r} has no tokenizer files. Give its `tokenizer`.",
    )
    return tokenizer


@contextlib.contextmanager
def _loading(what: str, source: str) -> Iterator[None]:
    """Silence transformers, and report a failed load in one line."""
    try:
        with quietly():
            yield
    except (OSError, ValueError) as error:
        first_line = str(error).strip().splitlines()[0]
        raise UsageError(f"Cannot load the {what} {source!r}: {first_line}") from error
