"""A batch with every awkward shape, and each of its rows through the stock model alone."""

import copy

import torch

from lit_rlhf import Experience
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models.checks import choose_path, probe_batch

SMALL = {"intermediate_size": 48, "num_key_value_heads": 2}
SCALED_HEADS = {"cohere": {**SMALL, "logit_scale": 0.4}, "granite": {**SMALL, "logits_scaling": 3.0}}


def with_biases(model):
    """A new model's are all 0, which would hide one that is left out."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 10)
    return model


def awkward_batch(vocabulary=103):
    """Prompts and completions of one token, of equal and similar lengths, and far longer than a window of 6."""
    generator = torch.Generator().manual_seed(0)

    def ids(length):
        return torch.randint(vocabulary, (length,), generator=generator).tolist()

    shapes = [(15, [1, 14, 12, 11, 3, 2]), (1, [9, 1, 4]), (15, [5, 13]), (3, [1])]
    return Experience.from_ids([ids(prompt) for prompt, _ in shapes], [list(map(ids, group)) for _, group in shapes])


def proven(network):
    choose_path(network, "policy", probe_batch(list(range(16))), Ranks(), try_fast=True)
    return network


def eager(model):
    """A copy on transformers' plainest attention."""
    twin = copy.deepcopy(model).eval()
    twin.set_attn_implementation("eager")
    return twin


def row_by_row(model, batch, field="logits"):
    """(T, ...): the outputs that predict each completion token."""
    outputs = []
    for group, ids in zip(batch.groups, batch.ids.split(batch.lengths.tolist()), strict=True):
        output = model(torch.tensor([batch.prompts[group] + ids.tolist()]))
        outputs.append(output[field][0, -len(ids) - 1 : -1])
    return torch.cat(outputs)


def gradients(loss, model):
    named = dict(model.named_parameters())
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(named, found, strict=True) if gradient is not None}
