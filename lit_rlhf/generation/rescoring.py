"""Gives the replies of an agent's episode log-probs whose rounding does not depend on when its calls arrived.

The sampler's rounding depends on which calls shared a step, and on what was cached. In fp32 that hardly ever changes a
token. But where the loss reads the sampler's log-probs, it would change the weights. So they are computed again, while
the weights that sampled are still there, in one pass over each branch by itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from lit_rlhf.core.images import moved
from lit_rlhf.experience import Experience
from lit_rlhf.generation.adapters import AgentRequest
from lit_rlhf.generation.prefixes import Context
from lit_rlhf.models.layers import computes_in_fp32
from lit_rlhf.models.policy import Policy
from lit_rlhf.types import Episode, Score, TokenSequence, Trajectory

Answered = tuple[AgentRequest, Episode]


def samples_in_fp32_on_a_cpu(model: nn.Module) -> bool:
    """Return whether that is so. In 16 bits, rounding changes tokens, and the loss must see the sampler's own error."""
    return all(weight.is_cpu for weight in model.parameters()) and computes_in_fp32(model)


def rescore(policy: Policy, model: nn.Module, calls: Sequence[Answered]) -> None:
    """Overwrite the log-probs of one episode's replies with those of `model`, which has the policy's weights."""
    for branch, on_branch in _branches(calls):
        start = min(len(request.prompt_ids) for request, _ in on_branch)
        with torch.inference_mode(False), torch.no_grad():
            logprobs = policy.logprobs_by(model, _as_batch(branch, start)).tolist()
        for request, reply in on_branch:
            assert reply.logprobs is not None
            offset = len(request.prompt_ids) - start
            reply.logprobs[:] = logprobs[offset : offset + len(reply.ids)]


def _branches(calls: Sequence[Answered]) -> list[tuple[Context, list[Answered]]]:
    """Return the tokens of each call that no other extends, with the calls that lie on them. Each lies on one."""
    branches: list[tuple[Context, list[Answered]]] = []
    longest_first = sorted(calls, key=lambda call: (-len(call[0].prompt_ids) - len(call[1].ids), call[0].seed))
    for request, reply in longest_first:
        own = Context(np.array(request.prompt_ids + reply.ids), request.images)
        for branch, on_branch in branches:
            if own.common_length(branch, len(own.tokens)) == len(own.tokens):
                on_branch.append((request, reply))
                break
        else:
            branches.append((own, [(request, reply)]))
    return branches


def _as_batch(branch: Context, start: int) -> Experience:
    """Return a batch of one row, whose completion is the branch from `start` on."""
    ids = branch.tokens.tolist()
    prompt_images = tuple(placed for placed in branch.images if placed.start < start)
    later_images = moved([placed for placed in branch.images if placed.start >= start], -start)
    episode = Episode(ids=ids[start:], images=later_images)
    sequence = TokenSequence(prompt_ids=ids[:start], prompt_images=prompt_images, episode=episode)
    return Experience.from_trajectories([[Trajectory(sequences=(sequence,), score=Score())]])
