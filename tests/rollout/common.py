"""Samplers and rewards that take a time which no seed fixes, and a check of who sampled each round."""

import asyncio
import copy
import hashlib
import random
import time

import lightning as L
import torch

from lit_rlhf import AsyncSampler, Episode
from tests.algorithms.common import logprobs_under
from tests.processes.jobs import largest_difference
from tests.runs import never_ties


def assert_goes_on_as(found, whole, tolerance=0.0):
    assert largest_difference(found, whole) <= tolerance and found["progress"] == whole["progress"]
    for key in ("rounds", "versions"):
        assert found[key] == whole[key][len(whole[key]) - len(found[key]) :]


def pause():
    time.sleep(random.SystemRandom().random() / 20)


def slow_reward(completion_ids):
    pause()
    return never_ties(completion_ids)


def often_ties(prompts, completion_ids):
    scores = zip(prompts, slow_reward(completion_ids), strict=True)
    return [0.0 if len(prompt) == 3 else score for prompt, score in scores]


class Plain:
    """Samples from the model that it is given, and gives no log-probs."""

    def sample(self, policy, requests, sampling):
        return [
            Episode(**vars(each) | {"logprobs": None}) for each in complete(policy.model, policy, requests, sampling)
        ]


class Remote:
    """Keeps a copy of the weights."""

    def __init__(self):
        self.versions, self.closed = [], 0

    def update_weights(self, weights):
        self.model = weights.copy()
        self.versions.append(weights.version)

    def sample(self, policy, requests, sampling):
        assert policy.model is None
        pause()
        return list(complete(self.model, policy, requests, sampling))

    def close(self):
        self.closed += 1


class Served(AsyncSampler):
    """Keeps a copy of the weights, and is asked for each turn by itself."""

    def update_weights(self, weights):
        self.model = weights.copy()

    async def generate(self, policy, request, sampling):
        await asyncio.sleep(random.SystemRandom().random() / 1000)
        (episode,) = complete(self.model, policy, [request], sampling)
        return episode


_completions = {}  # Many runs, and the resumes of one run, ask the same weights for the same completions.


def complete(model, policy, requests, sampling):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().double()
    digest = hashlib.sha256(weights.numpy().tobytes()).digest()
    settings = (digest, type(model), policy.stop_ids, sampling.max_new_tokens, sampling.temperature)
    for request in requests:
        for seed in request.seeds:
            key = (*settings, tuple(request.prompt_ids), seed)
            if key not in _completions:
                _completions[key] = complete_one(model, policy, request.prompt_ids, seed, sampling)
            yield copy.deepcopy(_completions[key])


@torch.no_grad()
def complete_one(model, policy, prompt_ids, seed, sampling):
    generator = torch.Generator().manual_seed(seed)
    ids = []
    logprobs = []
    cache = None
    while len(ids) < sampling.max_new_tokens and policy.stop_ids.isdisjoint(ids):
        unread = ids[-1:] or prompt_ids
        output = model(torch.tensor([unread]), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        table = (output.logits[0, -1] / sampling.temperature).log_softmax(-1)
        ids.append(int(torch.multinomial(table.exp(), 1, generator=generator)))
        logprobs.append(float(table[ids[-1]]))
    return Episode(ids=ids, logprobs=logprobs, truncated=policy.stop_ids.isdisjoint(ids))


class Versions(L.Callback):
    """Keeps the weights of every step, and scores each round under those of its stated version."""

    def __init__(self):
        self.models, self.gaps, self.gaps_to_learner = {}, [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.models.setdefault(trainer.global_step, copy.deepcopy(module.policy.model))
        if batch_idx == 0:
            whole = trainer.datamodule.experience
            for gaps, step in ((self.gaps, whole.policy_version), (self.gaps_to_learner, trainer.global_step)):
                errors = logprobs_under(self.models[step], whole) - whole.sampler_logprobs
                gaps.append(float(errors[whole.chosen].abs().max()))
