"""The general path: right-padded rows through the model's own forward. Causality alone hides the padding."""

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

MIN_LOGIT = -1e30  # stands for a logit of minus infinity, which times a probability of 0 would be NaN


class Padded(NamedTuple):
    ids: Tensor  # (N, S)
    attention_mask: Tensor  # (N, S)
    predicts: Tensor  # (N, S) True where the output predicts a completion token
    splice: Splice | None


def pad(batch: Experience, device: torch.device, encode: Encode | None = None) -> Padded:
    completions = batch.ids.cpu().split(batch.lengths.tolist())
    prompts = [torch.tensor(batch.prompts[group]) for group in batch.groups.tolist()]
    rows = [torch.cat([prompt, completion[:-1]]) for prompt, completion in zip(prompts, completions, strict=True)]
    ids = pad_sequence(rows, batch_first=True)
    columns = torch.arange(ids.shape[1])
    real = columns < torch.tensor([len(row) for row in rows])[:, None]
    predicts = real & (columns >= torch.tensor([len(prompt) - 1 for prompt in prompts])[:, None])
    splice = (
        None
        if encode is None
        else splice_rows(list(map(batch.images_of, range(len(rows)))), [*map(len, rows)], encode, device)
    )
    return Padded(ids.to(device), real.long().to(device), predicts.to(device), splice)


def splice_rows(images: Sequence[Placed], lengths: list[int], encode: Encode, device: torch.device) -> Splice:
    """For rows of these lengths, padded on the right."""
    width = max(lengths)
    stretches = [Stretch(range(row * width, row * width + size), 0, images[row]) for row, size in enumerate(lengths)]
    return Splice(stretches, torch.Size([len(lengths), width]), encode, device)


def run_model(model: nn.Module, ids: Tensor, attention_mask: Tensor | None = None, splice: Splice | None = None) -> Any:
    """A user's own module gets the ids alone, and so does RWKV, which would only warn that it ignores the mask."""
    if not isinstance(model, PreTrainedModel):
        return model(ids)
    if splice:
        return splice.into(model)(input_ids=ids, attention_mask=attention_mask, use_cache=False, **splice.keywords())
    if attention_mask is None or model.config.model_type == "rwkv":
        return model(input_ids=ids, use_cache=False)
    return model(input_ids=ids, attention_mask=attention_mask, use_cache=False)


def field_of(output: object, name: str) -> Tensor | None:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def main_output(output: object, name: str) -> Tensor:
    """`output` itself if it is a tensor, or else its field or first item."""
    found = output if isinstance(output, Tensor) else field_of(output, name)
    found = output[0] if found is None and isinstance(output, tuple) else found
    if not isinstance(found, Tensor) or found.ndim != 3:
        raise UsageError(
            f"A model of your own must map ids (batch, tokens) to a tensor (batch, tokens, size), "
            f"or to a dict or object that holds one as `{name}`; this one returned a {type(output).__name__}."
        )
    return found


def logits_and_hidden(model: nn.Module, rows: Padded) -> tuple[Tensor, Tensor | None]:
    """(T, V) and, if the model shows them, (T, H)."""
    seen: list[Tensor] = []
    if isinstance(model, PreTrainedModel) and (head := model.get_output_embeddings()) is not None:
        hooked = view(model, {model: NO_OUTPUT_CAPTURE, head: {}}.get)
        hooked.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        model = hooked
    output = run_model(model, rows.ids, rows.attention_mask, rows.splice)
    hidden = seen[-1] if seen else field_of(output, "last_hidden_state")
    logits = main_output(output, "logits")[rows.predicts].float().clamp(min=MIN_LOGIT)
    return logits, None if hidden is None else hidden[rows.predicts]


def with_pad_id(model: PreTrainedModel, last_tokens: Sequence[int]) -> tuple[PreTrainedModel, int]:
    """Decoders score the last token that is not the config's pad id. Without one, a view gets one that ends no row."""
    if (pad_id := getattr(model.config.get_text_config(), "pad_token_id", None)) is not None:
        return model, pad_id
    pad_id = next(token for token in itertools.count() if token not in last_tokens)
    config = (copy.copy if model.config.get_text_config() is model.config else copy.deepcopy)(model.config)
    config.get_text_config().pad_token_id = pad_id
    return view(model, {model: {"config": config}}.get), pad_id
