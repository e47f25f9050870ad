"""Prompts to scored samples. Each group is sampled and scored on one rank, and then every rank gets them all."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from lit_rlhf.errors import memory_advice, require
from lit_rlhf.generation.sampler import LocalSampler, PolicyView
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.seeds import derive_seed
from lit_rlhf.strategies.pace import Pace
from lit_rlhf.strategies.sharding import is_sharded
from lit_rlhf.text import decode_completion
from lit_rlhf.types import Episode, Prompt, Request, Sample, Sampler, Sampling


@dataclass
class Rollout:
    groups: list[list[Sample]]  # one for each prompt
    reward_metrics: dict[str, list[float]] = field(default_factory=dict)  # what the rewards counted or logged
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, on this rank


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


def roll_out(
    lend_policy: AbstractContextManager[PolicyView],
    prompts: Sequence[Prompt],
    seeds: Sequence[list[int]],
    *,
    sampler: Sampler,
    sampling: Sampling,
    scorer: Scorer | None,
    pace: Pace,
    trainer_state: TrainerState,
) -> Rollout:
    """`seeds` has a list for each prompt, with one seed for each completion."""
    ranks, started = pace.ranks, time.perf_counter()
    mine = range(ranks.rank, len(prompts), ranks.size)
    requests = [Request(prompt_ids=prompts[slot].ids, seeds=seeds[slot]) for slot in mine]
    with memory_advice("while sampling: lower `cache_tokens`, or under ZeRO-3 set `lockstep`."), lend_policy as policy:
        tokenizer, idle = policy.tokenizer, None
        if isinstance(sampler, LocalSampler) and is_sharded(policy.model):
            idle = partial(sampler.idle_forward, policy, prompts[0].ids[0])
        with pace.together(idle):
            episodes = list(sampler.sample(policy, requests, sampling)) if requests else []
            _check(episodes, requests, sampler)
        del policy, idle  # a gathered copy of the weights
    sampled = time.perf_counter()

    owners = [prompts[slot] for slot in mine for _ in seeds[slot]]
    samples = [
        Sample(prompt=p, episode=e, text=p.prefill + decode_completion(tokenizer, p.ids, e.ids))
        for p, e in zip(owners, episodes, strict=True)
    ]
    metrics: dict[str, list[float]] = {}
    if scorer is not None:
        with (
            pace.together(),
            memory_advice("while scoring: lower the reward model's `batch_size`, or set its `dtype`."),
            torch.autocast(torch.device(ranks.device).type, enabled=False),  # Lightning validates inside autocast
        ):
            if samples:
                reward_seeds = [derive_seed(seed, "reward") for slot in mine for seed in seeds[slot]]
                scores, metrics = scorer.score(
                    samples, tokenizer=tokenizer, seeds=reward_seeds, trainer_state=trainer_state
                )
                samples = [replace(sample, score=score) for sample, score in zip(samples, scores, strict=True)]
    seconds = {"sample": sampled - started, "reward": time.perf_counter() - sampled}

    # Prompts stay behind: every rank has them, and their columns may be any object.
    shares = ranks.gather(([(sample.episode, sample.text, sample.score) for sample in samples], metrics))
    results = [iter(share) for share, _ in shares]
    groups = [[_sample(p, *next(results[slot % ranks.size])) for _ in seeds[slot]] for slot, p in enumerate(prompts)]
    merged: dict[str, list[float]] = defaultdict(list)
    for _, rank_metrics in shares:
        for name, values in rank_metrics.items():
            merged[name] += values
    return Rollout(groups, dict(merged), seconds)


def _sample(prompt: Prompt, episode: Episode, text: str, score: Any) -> Sample:
    return Sample(prompt=prompt, episode=episode, text=text, score=score)


def _check(episodes: list[Episode], requests: list[Request], sampler: Sampler) -> None:
    name, wanted = f"`sampler` ({type(sampler).__name__})", sum(len(request.seeds) for request in requests)
    require(len(episodes) == wanted, f"{name} returned {len(episodes)} episodes for {wanted} seeds.")
    for episode in episodes:
        require(isinstance(episode, Episode), f"{name} must return `Episode`s, not {type(episode).__name__}.")
        require(len(episode.ids), f"{name} returned an empty episode; one that stops at once holds its stop token.")
        for setting, values in (("logprobs", episode.logprobs), ("chosen", episode.chosen)):
            require(values is None or len(values) == len(episode.ids), f"{name} must give `{setting}` for each token.")
