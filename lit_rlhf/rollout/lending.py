"""Gives a sampler the weights to sample with: for the length of a call, or as a copy that it keeps."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch.distributed as dist
from torch import nn

from lit_rlhf.core.errors import memory_advice
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.distributed.sharding import is_sharded, weights_digest
from lit_rlhf.generation.builtin import LocalSampler, PolicyView
from lit_rlhf.generation.checks import forward_logprobs
from lit_rlhf.generation.sending import Weights
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.networks import Networks
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.types import Prompt, Request, Sample, Sampler, Sampling


class Lender:
    """`context` is entered around every use of the models."""

    def __init__(self, networks: Networks, heartbeat: Heartbeat, context: Callable[[], AbstractContextManager]) -> None:
        self._networks, self._heartbeat, self._context = networks, heartbeat, context
        self._sent: tuple[int, int, int] | None = None  # to which sampler, at which step, and their digest

    def is_remote(self, sampler: Sampler) -> bool:
        """Whether it samples from a copy of its own. One rank of several must not change the copy that all use."""
        is_alone = dist.is_initialized() and dist.get_world_size() > self._heartbeat.ranks.size
        return hasattr(sampler, "update_weights") and not is_alone

    def view(
        self, prompts: Sequence[Prompt], model: nn.Module | None = None, encode: Encode | None = None
    ) -> PolicyView:
        end_of_turn = prompts[0].turn_format.stop_ids if isinstance(prompts[0], TaskPrompt) else frozenset()
        return PolicyView(
            cast(nn.Module, model), self._networks.tokenizer, self._networks.stop_ids | end_of_turn, encode
        )

    @contextmanager
    def lend(
        self, sampler: Sampler, prompts: Sequence[Prompt], sampling: Sampling, *, from_reference: bool, lockstep: bool
    ) -> Iterator[tuple[Sampler, PolicyView]]:
        """No rank leaves before the others."""
        networks, idle = self._networks, None
        reference = networks.reference if from_reference else None
        network = reference or networks.policy
        advice = memory_advice("while sampling: lower `cache_tokens`, or under ZeRO-3 set `lockstep`.")
        with advice, self._context(), network.sampling_model(gather=not lockstep) as model:
            encode = network.encoder_for(model)
            if reference or hasattr(sampler, "update_weights"):  # the reference may be of another architecture
                tokens = sum(len(prompt.ids) + sampling.token_limit for prompt in prompts)
                sampler = LocalSampler(tokens, self._heartbeat.on_forward)
                self.prove(sampler, model, encode, self._heartbeat.ranks, try_engine=network.fast)
            policy = self.view(prompts, model, encode)
            if isinstance(sampler, LocalSampler) and is_sharded(model):
                idle = partial(sampler.idle_forward, policy, prompts[0].ids[0])
            with self._heartbeat.join(idle):
                yield sampler, policy

    def prove(
        self, sampler: LocalSampler, model: nn.Module, encode: Encode | None, ranks: Ranks, *, try_engine: bool
    ) -> None:
        probe = self._networks.probe_batch()
        images = probe.images_of(len(probe) - 1)
        sampler.choose_loop(model, probe.prompts, ranks, try_engine=try_engine, images=images, encode=encode)

    def send(
        self, sampler: Any, sampling: Sampling, *, version: int, needs_logprobs: bool, make_way: Callable[[], None]
    ) -> dict[str, float]:
        """Unless the sampler has these weights. Returns metrics. `make_way` waits for all that needs the old ones."""
        trained = (each for each in self._networks.policy.parameters() if each.requires_grad)
        now = id(sampler), version, weights_digest(trained)  # a callback may change weights without a step
        if not self._heartbeat.ranks.max(now != self._sent)[0]:
            return {}
        make_way()
        started, self._sent = time.perf_counter(), None
        weights = Weights(self._networks, self._heartbeat, version, sampling, needs_logprobs)
        with self._context(), memory_advice("while copying the weights for the `sampler`, on the first rank's host."):
            metrics = sampler.update_weights(weights)
        self._sent = now
        return {**(metrics or {}), "time/sync": time.perf_counter() - started}

    def forget(self) -> None:
        self._sent = None


def with_logprobs(sample: Sample, model: nn.Module, temperature: float) -> Sample:
    """For a sampler that gives none. By the time that the round is trained on, these weights are gone."""
    if sample.episode.logprobs is not None:
        return sample
    request = Request(prompt_ids=sample.prompt.ids, seeds=[0])
    logprobs, _ = forward_logprobs(model, [request], [sample.episode], temperature)
    return replace(sample, episode=replace(sample.episode, logprobs=logprobs.tolist()))
