"""The fallback: right-padded rows go through the model's standard forward pass. Causality alone hides the padding."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lit_rlhf._patches.torch import view
from lit_rlhf._patches.transformers import NO_OUTPUT_CAPTURE
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import Placed
from lit_rlhf.experience import Experience
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.splicing import Splice, Stretch

_MIN_LOGIT = -1e30  # replaces a logit of minus infinity, which times a probability of 0 would be NaN
_LONGEST_MASKED_ROW = 2048


class Padded(NamedTuple):
    """A batch as N rows, each a prompt and one completion without its last token."""

    ids: Tensor  # (N, S)
    attention_mask: Tensor  # (N, S)
    predicts: Tensor  # (N, S) True where the output predicts a completion token
    splice: Splice | None  # the rows' images


def pad(batch: Experience, device: torch.device, encode: Encode | None = None) -> Padded:
    """Return the batch as padded rows. `encode` is None for a pass without images."""
    completions = batch.ids.cpu().split(batch.lengths.tolist())
    prompts = [torch.tensor(batch.prompts[group]) for group in batch.groups.tolist()]
    rows = [torch.cat([prompt, completion[:-1]]) for prompt, completion in zip(prompts, completions, strict=True)]
    lengths = [len(row) for row in rows]
    ids = pad_sequence(rows, batch_first=True)

    columns = torch.arange(ids.shape[1])
    prompt_ends = torch.tensor([len(prompt) - 1 for prompt in prompts])
    is_real = columns < torch.tensor(lengths)[:, None]
    predicts = is_real & (columns >= prompt_ends[:, None])
    splice = None
    if encode is not None:
        images = [batch.images_of(index) for index in range(len(rows))]
        splice = splice_rows(images, lengths, encode, device)
    return Padded(ids.to(device), is_real.long().to(device), predicts.to(device), splice)


def splice_rows(images: Sequence[Placed], lengths: list[int], encode: Encode, device: torch.device) -> Splice:
    """Return the `Splice` for right-padded rows with these images and lengths."""
    width = max(lengths)
    stretches = []
    for row, length in enumerate(lengths):
        start = row * width
        stretches.append(Stretch(range(start, start + length), 0, images[row]))
    return Splice(stretches, torch.Size([len(lengths), width]), encode, device)


def run_model(model: nn.Module, ids: Tensor, attention_mask: Tensor | None = None, splice: Splice | None = None) -> Any:
    """Return the output of the model's standard forward pass. A user's own module is given only the ids."""
    if not isinstance(model, PreTrainedModel):
        return model(ids)
    if splice is not None:
        return splice.into(model)(input_ids=ids, attention_mask=attention_mask, use_cache=False, **splice.keywords())
    if attention_mask is None or model.config.model_type == "rwkv":  # RWKV would only warn that it ignores the mask
        return model(input_ids=ids, use_cache=False)
    if ids.shape[1] > _LONGEST_MASKED_ROW:
        # To hide padding, transformers would build a mask of each query and key. Without any, attention needs no mask.
        attention_mask = torch.ones_like(attention_mask)
    return model(input_ids=ids, attention_mask=attention_mask, use_cache=False)


def logits_and_hidden(model: nn.Module, rows: Padded) -> tuple[Tensor, Tensor | None]:
    """Return the logits (T, V) that predict the completions' tokens, and the hidden states (T, H) behind them.

    The hidden states are None for a user's module that does not return them.
    """
    head_inputs: list[Tensor] = []
    if isinstance(model, PreTrainedModel) and model.get_output_embeddings() is not None:
        hooked = view(model, {model: NO_OUTPUT_CAPTURE, model.get_output_embeddings(): {}}.get)
        hooked.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
        model = hooked
    output = run_model(model, rows.ids, rows.attention_mask, rows.splice)
    logits = main_output(output, "logits")[rows.predicts].float().clamp(min=_MIN_LOGIT)
    hidden = head_inputs[-1] if head_inputs else _field_of(output, "last_hidden_state")
    if hidden is None:
        return logits, None
    return logits, hidden[rows.predicts]


def main_output(output: object, name: str) -> Tensor:
    """Return a model's result: `output` itself if it is a tensor, or else its field `name` or its first item."""
    result = output
    if not isinstance(output, Tensor):
        result = _field_of(output, name)
    if result is None and isinstance(output, tuple):
        result = output[0]
    if not isinstance(result, Tensor) or result.ndim != 3:
        raise UsageError(
            f"A model of your own must map ids (batch, tokens) to a tensor (batch, tokens, size), "
            f"or to a dict or object that holds one as `{name}`; this one returned a {type(output).__name__}."
        )
    return result


def _field_of(output: object, name: str) -> Tensor | None:
    if isinstance(output, Mapping):
        return output.get(name)
    return getattr(output, name, None)


def with_pad_id(model: PreTrainedModel, last_tokens: Sequence[int]) -> tuple[PreTrainedModel, int]:
    """Return a sequence classifier whose config has a pad id, and that id.

    A decoder scores the last token that is not its config's pad id. If the config has none, we return a view whose pad
    id is not among the rows' `last_tokens`.
    """
    text_config = model.config.get_text_config()
    pad_id = getattr(text_config, "pad_token_id", None)
    if pad_id is not None:
        return model, pad_id
    pad_id = next(token for token in itertools.count() if token not in last_tokens)
    # A shallow copy would share a nested text config with the user's model.
    config = copy.copy(model.config) if text_config is model.config else copy.deepcopy(model.config)
    config.get_text_config().pad_token_id = pad_id
    return view(model, {model: {"config": config}}.get), pad_id
