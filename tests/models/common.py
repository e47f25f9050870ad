"""A batch with every awkward shape, and the stock model's results on each of its rows alone."""

import copy

import numpy as np
import torch

from lit_rlhf import Experience
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models.checks import probe_batch, verify_fast_path
from lit_rlhf.models.parts import routers

SMALL = {"intermediate_size": 48, "num_key_value_heads": 2}
SCALED_HEADS = {"cohere": {**SMALL, "logit_scale": 0.4}, "granite": {**SMALL, "logits_scaling": 3.0}}


def with_biases(model):
    """Give a model biases that are not 0. A new model's are all 0, which would hide one that is left out."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 10)
    return model


def awkward_batch(vocabulary=103):
    """Return prompts and completions of one token, of equal and similar lengths, and far longer than a window of 6."""
    generator = torch.Generator().manual_seed(0)

    def random_ids(length):
        return torch.randint(vocabulary, (length,), generator=generator).tolist()

    prompt_lengths = [15, 1, 15, 3]
    completion_lengths = [[1, 14, 12, 11, 3, 2], [9, 1, 4], [5, 13], [1]]
    prompts = [random_ids(length) for length in prompt_lengths]
    groups = [[random_ids(length) for length in group] for group in completion_lengths]
    return Experience.from_ids(prompts, groups)


def verified(network):
    """Run the start-up check on a network, and return the network."""
    verify_fast_path(network, "policy", probe_batch(list(range(16))), Ranks(), try_fast=True)
    return network


def eager(model):
    """Return a copy of the model that uses transformers' plainest attention."""
    plain = copy.deepcopy(model).eval()
    plain.set_attn_implementation("eager")
    return plain


def row_by_row(model, batch, field="logits"):
    """Run each row through the model alone, and return the outputs (T, ...) that predict the completions' tokens."""
    outputs = []
    for group, ids in zip(batch.groups, batch.ids.split(batch.lengths.tolist()), strict=True):
        output = model(torch.tensor([batch.prompts[group] + ids.tolist()]))
        outputs.append(output[field][0, -len(ids) - 1 : -1])
    return torch.cat(outputs)


def row_by_row_logprobs(model, batch):
    """Run each row through the model alone, and return the log-probs (T,) of the completions' tokens."""
    return row_by_row(model, batch).log_softmax(-1).gather(1, batch.ids[:, None])[:, 0]


def gradients(loss, model):
    """Return the gradient of each parameter that the loss depends on, by name."""
    parameters = dict(model.named_parameters())
    results = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(parameters, results, strict=True) if gradient is not None}


def stock_experts(model, ids):
    """Return the experts that the standard forward pass chooses, (positions, layers, k), in ascending order."""
    chosen = []

    def note(router, inputs, output):
        indices = [tensor for tensor in output if not tensor.is_floating_point()]
        chosen.append(indices[0] if indices else output[1].topk(2).indices)  # Llama 4 returns only scores.

    hooks = [router.register_forward_hook(note) for router in routers(model)]
    with torch.no_grad():
        model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values.tolist()


def assert_has_the_stock_experts(model, prompt, episode):
    assert np.sort(episode.experts).tolist() == stock_experts(model, prompt + episode.ids[:-1])


def assert_a_round_has_the_stock_experts(model, experience):
    """Check the experts of every prompt and completion of a round that `model` sampled."""
    lengths = experience.lengths.tolist()
    rows = zip(experience.groups, experience.ids.split(lengths), experience.experts.split(lengths), strict=True)
    for group, ids, experts in rows:
        whole = torch.cat([experience.prompt_experts[group], experts[:-1]])
        assert whole.sort().values.tolist() == stock_experts(model, experience.prompts[group] + ids[:-1].tolist())
