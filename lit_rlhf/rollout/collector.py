"""Prompts to a scored round. Each group is sampled and scored on one rank, and then every rank gets them all."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_rlhf.errors import memory_advice, require, require_count
from lit_rlhf.generation.sampler import LocalSampler, PolicyView
from lit_rlhf.metrics import tied_groups
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.round import Group, Round, TrainerState
from lit_rlhf.seeds import derive_seed
from lit_rlhf.strategies.heartbeat import Heartbeat
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.sharding import is_sharded
from lit_rlhf.text import decode_completion
from lit_rlhf.types import Episode, Prompt, Request, Sample, Sampler, Sampling

Key = tuple[int | str, ...]  # the run's seed, and what the samples are for
_Metrics = Mapping[str, list[float]]
_BEFORE_TRAINING = TrainerState()


class Collector:
    """Owns a round: it samples, scores and replaces tied groups. Every rank calls it with the same prompts.

    The `networks` must have been loaded. The options are those of the modules, and these:

    Args:
        heartbeat: Connects the ranks. By default there is one.
        context: Is entered around every use of the models, for autocast and the like.
    """

    def __init__(
        self,
        networks: Networks,
        scorer: Scorer | None,
        *,
        sampling: Sampling,
        group_size: int,
        refill_tries: int = 0,
        tie_reward: int | str | None = None,
        sampler: Sampler | None = None,
        cache_tokens: int | None = None,
        lockstep: bool = False,
        heartbeat: Heartbeat | None = None,
        context: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        require_count("group_size", group_size)
        if cache_tokens is not None:
            require_count("cache_tokens", cache_tokens)
        require_count("refill_tries", refill_tries, minimum=0)
        require(not refill_tries or group_size > 1, "`refill_tries` needs a `group_size` of at least 2.")
        require(
            sampler is None or hasattr(sampler, "sample"),
            "`sampler` needs a `sample(policy, requests, sampling)` method.",
        )
        self.networks, self.scorer, self.context = networks, scorer, context
        self.sampling, self.group_size, self.refill_tries, self.lockstep = sampling, group_size, refill_tries, lockstep
        self.tie_reward = scorer.name_of(tie_reward, "tie_reward") if scorer else None
        self.heartbeat = heartbeat or Heartbeat()
        self.sampler: Sampler = sampler or LocalSampler(cache_tokens, self.heartbeat.on_forward)
        self._warned_of_ties = False

    def choose_paths(self, ranks: Ranks) -> None:
        """Prove the built-in sampler's fast path, after the networks'. Until then it takes the general one."""
        if isinstance(self.sampler, LocalSampler):
            policy = self.networks.policy
            with self.context(), policy.sampling_model(gather=not self.lockstep) as model:
                self.sampler.choose_loop(model, self.networks.probe_batch().prompts, ranks, try_engine=policy.fast)

    def collect(
        self,
        prompts: Sequence[Prompt],
        *,
        seed: int,
        number: int,
        more_prompts: Callable[[int], Sequence[Prompt]] = lambda count: [],
        state: TrainerState = _BEFORE_TRAINING,
    ) -> Round:
        """Round `number` of a run. Up to `refill_tries` times, tied groups are replaced by those of `more_prompts`."""
        if not self.refill_tries:
            return self.roll_out(prompts, key=(seed, "round", number, 0), state=state)
        size, tries, varied = len(prompts), list[Round](), list[bool]()
        while not tries or prompts:
            tries.append(self.roll_out(prompts, key=(seed, "round", number, len(tries)), state=state))
            varied += (~tied_groups(tries[-1], self.tie_reward)).tolist()
            refill = sum(varied) < size and len(tries) <= self.refill_tries
            prompts = more_prompts(size - sum(varied)) if refill else []
        if sum(varied) < size and not self._warned_of_ties:
            self._warned_of_ties = True
            rank_zero_warn(
                f"After {self.refill_tries} `refill_tries`, only {sum(varied)} of {size} groups have scores that "
                "differ; tied ones fill the round. Check the reward, or raise `group_size` or `refill_tries`."
            )
        sampled = [group for each in tries for group in each]
        kept = [sampled[index] for index in sorted(range(len(sampled)), key=lambda index: not varied[index])[:size]]
        seconds = {phase: sum(each.seconds[phase] for each in tries) for phase in tries[0].seconds}
        metrics = _merged(each.reward_metrics for each in tries)
        return Round(kept, version=state.global_step, sampled=sampled, reward_metrics=metrics, seconds=seconds)

    def roll_out(
        self,
        prompts: Sequence[Prompt],
        *,
        key: Key,
        first: int = 0,
        group_size: int | None = None,
        sampling: Sampling | None = None,
        scored: bool = True,
        from_reference: bool = False,
        state: TrainerState = _BEFORE_TRAINING,
    ) -> Round:
        """A group for each prompt. A sample's seed follows from `key`, `first` plus its prompt's slot, and its index.

        `from_reference` samples the reference, if there is one, in place of the policy.
        """
        require(prompts, "There are no prompts to sample from.")
        self.networks.require_known(max(max(prompt.ids) for prompt in prompts))
        ranks, size, started = self.heartbeat.ranks, group_size or self.group_size, time.perf_counter()
        mine = range(ranks.rank, len(prompts), ranks.size)
        requests = [
            Request(prompt_ids=prompts[slot].ids, seeds=[derive_seed(*key, first + slot, i) for i in range(size)])
            for slot in mine
        ]
        episodes = self._sample(requests, sampling or self.sampling, prompts, from_reference)
        sampled = time.perf_counter()

        tokenizer = self.networks.tokenizer
        samples = [
            Sample(prompt=p, episode=e, text=p.prefill + decode_completion(tokenizer, p.ids, e.ids))
            for p, e in zip((prompts[slot] for slot in mine for _ in range(size)), episodes, strict=True)
        ]
        samples, metrics = self._score(samples, requests, state) if scored else (samples, {})
        seconds = {"sample": sampled - started, "reward": time.perf_counter() - sampled}

        # Prompts stay behind: every rank has them, and their columns may be any object.
        shares = ranks.gather(([{"episode": s.episode, "text": s.text, "score": s.score} for s in samples], metrics))
        results = [iter(share) for share, _ in shares]
        groups = [
            [Sample(prompt=prompt, **fields) for fields in islice(results[slot % ranks.size], size)]  # type: ignore[arg-type]
            for slot, prompt in enumerate(prompts)
        ]
        return Round(
            groups, version=state.global_step, reward_metrics=_merged(each for _, each in shares), seconds=seconds
        )

    def _sample(
        self, requests: list[Request], sampling: Sampling, prompts: Sequence[Prompt], from_reference: bool
    ) -> list[Episode]:
        networks, idle = self.networks, None
        reference = networks.reference if from_reference else None
        lent = (reference or networks.policy).sampling_model(gather=not self.lockstep)
        advice = memory_advice("while sampling: lower `cache_tokens`, or under ZeRO-3 set `lockstep`.")
        with advice, self.context(), lent as model:
            sampler = self._sampler_for(model, reference.fast, prompts, sampling) if reference else self.sampler
            policy = PolicyView(model, networks.tokenizer, networks.stop_ids)
            if isinstance(sampler, LocalSampler) and is_sharded(model):
                idle = partial(sampler.idle_forward, policy, prompts[0].ids[0])
            with self.heartbeat.join(idle):
                episodes = list(sampler.sample(policy, requests, sampling)) if requests else []
                _check(episodes, requests, sampler)
        return episodes

    def _sampler_for(self, model: nn.Module, fast: bool, prompts: Sequence[Prompt], sampling: Sampling) -> LocalSampler:
        """The reference may be of another architecture than the policy, so it gets a sampler and a proof of its own."""
        tokens = sum(len(prompt.ids) + sampling.max_new_tokens for prompt in prompts)
        sampler = LocalSampler(tokens, self.heartbeat.on_forward)
        sampler.choose_loop(model, self.networks.probe_batch().prompts, self.heartbeat.ranks, try_engine=fast)
        return sampler

    def _score(self, samples: Group, requests: list[Request], state: TrainerState) -> tuple[Group, _Metrics]:
        device = torch.device(self.heartbeat.ranks.device)
        with (
            self.heartbeat.join(),
            memory_advice("while scoring: lower the reward model's `batch_size`, or set its `dtype`."),
            torch.autocast(device.type, enabled=False),  # Lightning validates inside autocast
        ):
            if not samples or self.scorer is None:
                return samples, {}
            seeds = [derive_seed(seed, "reward") for request in requests for seed in request.seeds]
            tokenizer = self.networks.tokenizer
            scores, metrics = self.scorer.score(samples, tokenizer=tokenizer, seeds=seeds, trainer_state=state)
            return [replace(sample, score=score) for sample, score in zip(samples, scores, strict=True)], metrics


def _merged(shares: Iterable[_Metrics]) -> _Metrics:
    merged: dict[str, list[float]] = defaultdict(list)
    for share in shares:
        for name, values in share.items():
            merged[name] += values
    return merged


def _check(episodes: list[Episode], requests: list[Request], sampler: Sampler) -> None:
    name, wanted = f"`sampler` ({type(sampler).__name__})", sum(len(request.seeds) for request in requests)
    require(len(episodes) == wanted, f"{name} returned {len(episodes)} episodes for {wanted} seeds.")
    for episode in episodes:
        require(isinstance(episode, Episode), f"{name} must return `Episode`s, not {type(episode).__name__}.")
        require(len(episode.ids), f"{name} returned an empty episode; one that stops at once holds its stop token.")
        for setting, values in (("logprobs", episode.logprobs), ("chosen", episode.chosen)):
            require(values is None or len(values) == len(episode.ids), f"{name} must give `{setting}` for each token.")
