import os

import torch

from lit_rlhf import GRPO, LoRA, Sampling, VLLMSampler
from tests.runs import make_data, make_module

ADAPTER = LoRA(r=4, lora_alpha=8)
LONG = "A prompt that fills more than two blocks of a prefix cache. " * 5


def on(*servers, **options):
    return VLLMSampler([each.url for each in servers], **{"folder": os.getcwd(), "patience": 5, **options})


def make_client(server, sampler=None, algorithm=GRPO, **options):
    defaults = {"sampler": sampler or on(server), "sampling": Sampling(max_new_tokens=6), "group_size": 2}
    module = make_module(algorithm, options.pop("policy", server.name), **defaults | options)
    module.build()
    return module


def roll_out(module, rows=("Go.",), key=(), **options):
    prompts = make_data().render(rows, module.tokenizer, room=module.prompt_room(), tasks=module.tasks)
    return [sample for group in module.roll_out(prompts, key=key, **options).groups for sample in group]


@torch.no_grad()
def tables_of(model, sample, temperature=1.0):
    """(tokens, vocabulary), by the model's own forward."""
    ids = sample.episode.ids
    return (model(torch.tensor([sample.prompt.ids + ids])).logits[0, -len(ids) - 1 : -1] / temperature).log_softmax(-1)


def largest_gap(model, samples, temperature=1.0):
    gaps = []
    for sample in samples:
        episode = sample.episode
        expected = tables_of(model, sample, temperature)[range(len(episode.ids)), episode.ids]
        gaps.append((expected - torch.tensor(episode.logprobs)).abs()[episode.chosen or slice(None)].max())
    return float(max(gaps))


@torch.no_grad()
def take_a_large_step(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in (each for each in module.policy.parameters() if each.requires_grad):
        parameter.add_(torch.randn(parameter.shape, generator=generator) / 20)
