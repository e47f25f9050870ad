"""Prompts to a scored round. Each group is sampled and scored on one rank, and then every rank gets them all."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_rlhf.environments.tasks import Tasks
from lit_rlhf.errors import UsageError, memory_advice, require, require_count
from lit_rlhf.generation.resubmit import Resubmitter
from lit_rlhf.generation.sampler import LocalSampler, PolicyView, checked_sample
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.metrics import tied_groups
from lit_rlhf.models.networks import Networks
from lit_rlhf.reading.task_prompt import TaskPrompt
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.episodes import Episodes
from lit_rlhf.rollout.play import Play
from lit_rlhf.rollout.round import Group, Round, TrainerState, require_played
from lit_rlhf.rollout.sharing import gather_groups, merged
from lit_rlhf.seeds import derive_seed
from lit_rlhf.strategies.heartbeat import Heartbeat
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.sharding import is_sharded
from lit_rlhf.text import decode_completion, printable
from lit_rlhf.types import Prompt, Request, Sample, Sampler, Sampling, Score

Key = tuple[int | str, ...]  # the run's seed, and what the samples are for
_Lent = tuple[Sampler, PolicyView]
_Lend = Callable[[], AbstractContextManager[_Lent]]
_BEFORE_TRAINING = TrainerState()


class Collector:
    """Owns a round: it samples, scores and replaces tied groups. Every rank calls it with the same prompts.

    The `networks` must have been loaded. The options are those of the modules, and these:

    Args:
        tasks: The tools and environments. With them, the prompts must come from a data module that has them too.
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
        tasks: Tasks | None = None,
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
        self.tasks = Tasks() if tasks is None else tasks
        self._warned_of_ties = self._warned_of_faults = False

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
            rollout = self.roll_out(prompts, key=(seed, "round", number, 0), state=state)
            require_played(rollout)
            return rollout
        size, tries, varied = len(prompts), list[Round](), list[bool]()
        while not tries or prompts:
            tries.append(self.roll_out(prompts, key=(seed, "round", number, len(tries)), state=state))
            varied += (~tied_groups(tries[-1], self.tie_reward)).tolist()
            refill = sum(varied) < size and len(tries) <= self.refill_tries
            prompts = more_prompts(size - sum(varied)) if refill else []
        sampled = [group for each in tries for group in each]
        require_played(sampled)
        if sum(varied) < size and not self._warned_of_ties:
            self._warned_of_ties = True
            rank_zero_warn(
                f"After {self.refill_tries} `refill_tries`, only {sum(varied)} of {size} groups have scores that "
                "differ; tied ones fill the round. Check the reward, or raise `group_size` or `refill_tries`."
            )
        order = sorted(range(len(sampled)), key=lambda at: (not varied[at], all(each.fault for each in sampled[at])))
        kept = [sampled[index] for index in order[:size]]
        seconds = {phase: sum(each.seconds[phase] for each in tries) for phase in tries[0].seconds}
        metrics = merged(each.reward_metrics for each in tries)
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
        mine, sampling = range(ranks.rank, len(prompts), ranks.size), sampling or self.sampling
        seeds = {slot: [derive_seed(*key, first + slot, i) for i in range(size)] for slot in mine}
        lend = partial(self._lend, prompts, sampling, from_reference)
        with ExitStack() as environments_open:
            if self.tasks:
                plays = [self._plays(prompts[slot], seeds[slot], (*key, first + slot)) for slot in mine]
                episodes = Episodes(plays, self.heartbeat.on_wait)
                environments_open.enter_context(episodes.closing())
                samples, instances = self._play(episodes, lend, sampling), episodes.instances
            else:
                samples, instances = self._sample([(prompts[slot], seeds[slot]) for slot in mine], lend, sampling), []
            sampled, metrics = time.perf_counter(), dict[str, list[float]]()
            if scored:
                samples, metrics = self._score(samples, [*chain(*seeds.values())], instances, state)
            seconds = {"sample": sampled - started, "reward": time.perf_counter() - sampled}

        groups, merged_metrics = gather_groups(ranks, prompts, size, samples, metrics)
        rollout = Round(groups, version=state.global_step, reward_metrics=merged_metrics, seconds=seconds)
        if not self._warned_of_faults and (fault := next((s.fault for g in rollout for s in g if s.fault), None)):
            self._warned_of_faults = True
            rank_zero_warn(
                f"An episode gets no score, and further faults are only counted. Its cause: {printable(fault)}"
            )
        return rollout

    def opened(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With what their environments add, on this rank alone. Nothing is sampled."""
        if not self.tasks.has_environment:
            return list(prompts)
        episodes = Episodes([self._plays(each, [0], ("opened", at)) for at, each in enumerate(prompts)], lambda: None)
        with episodes.closing():
            episodes.open()
        for play in episodes.plays:
            require(not play.ended, f"The environment failed: {printable(play.fault)}")
        return [play.prompt for play in episodes.plays]

    @contextmanager
    def _lend(self, prompts: Sequence[Prompt], sampling: Sampling, from_reference: bool) -> Iterator[_Lent]:
        """The weights to sample with. No rank leaves before the others."""
        networks, idle = self.networks, None
        reference = networks.reference if from_reference else None
        lent = (reference or networks.policy).sampling_model(gather=not self.lockstep)
        advice = memory_advice("while sampling: lower `cache_tokens`, or under ZeRO-3 set `lockstep`.")
        with advice, self.context(), lent as model:
            sampler = self._sampler_for(model, reference.fast, prompts, sampling) if reference else self.sampler
            end_of_turn = prompts[0].turn_format.stop_ids if isinstance(prompts[0], TaskPrompt) else frozenset()
            policy = PolicyView(model, networks.tokenizer, networks.stop_ids | end_of_turn)
            if isinstance(sampler, LocalSampler) and is_sharded(model):
                idle = partial(sampler.idle_forward, policy, prompts[0].ids[0])
            with self.heartbeat.join(idle):
                yield sampler, policy

    def _sample(self, mine: list[tuple[Prompt, list[int]]], lend: _Lend, sampling: Sampling) -> Group:
        requests = [Request(prompt_ids=prompt.ids, seeds=seeds) for prompt, seeds in mine]
        with lend() as (sampler, policy):
            episodes = checked_sample(sampler, policy, requests, sampling) if requests else []
        return [
            Sample(prompt=p, episode=e, text=p.prefill + decode_completion(policy.tokenizer, p.ids, e.ids))
            for p, e in zip((prompt for prompt, seeds in mine for _ in seeds), episodes, strict=True)
        ]

    def _plays(self, prompt: Prompt, seeds: list[int], key: Key) -> list[Play]:
        if not isinstance(prompt, TaskPrompt):
            raise UsageError(
                "With tools or environments, make the prompts by a data module's `render(..., tasks=...)`."
            )
        task_seed = derive_seed(*key, "environment") % 2**31  # which any library takes
        return [Play(prompt, self.tasks, seed=seed, task_seed=task_seed) for seed in seeds]

    def _play(self, episodes: Episodes, lend: _Lend, sampling: Sampling) -> Group:
        with self.heartbeat.join():
            episodes.open()
        with lend() as (sampler, policy):
            in_order = self.lockstep or torch.are_deterministic_algorithms_enabled()
            if isinstance(sampler, LocalSampler) and sampler.loop is None:
                sequences = Sequences(sampling, policy.tokenizer, policy.stop_ids, sampler.on_forward)
                with sampler.engine(policy.model, sequences, batch_invariant=True) as engine:
                    episodes.play(engine, policy.stop_ids, in_order=in_order)
            else:  # the general loops round a row by the batch that it is in
                resubmitter = Resubmitter(partial(checked_sample, sampler, policy), sampling)
                episodes.play(resubmitter, policy.stop_ids, in_order=in_order or isinstance(sampler, LocalSampler))
        with self.heartbeat.join():
            episodes.finish()
        return [play.sample() for play in episodes.plays]

    def _sampler_for(self, model: nn.Module, fast: bool, prompts: Sequence[Prompt], sampling: Sampling) -> LocalSampler:
        """The reference may be of another architecture than the policy, so it gets a sampler and a proof of its own."""
        tokens = sum(len(prompt.ids) + sampling.max_new_tokens for prompt in prompts)
        sampler = LocalSampler(tokens, self.heartbeat.on_forward)
        sampler.choose_loop(model, self.networks.probe_batch().prompts, self.heartbeat.ranks, try_engine=fast)
        return sampler

    def _score(
        self, samples: Group, seeds: list[int], instances: list[object], state: TrainerState
    ) -> tuple[Group, dict[str, list[float]]]:
        """No reward sees an episode whose environment failed."""
        device = torch.device(self.heartbeat.ranks.device)
        with (
            self.heartbeat.join(),
            memory_advice("while scoring: lower the reward model's `batch_size`, or set its `dtype`."),
            torch.autocast(device.type, enabled=False),  # Lightning validates inside autocast
        ):
            if not samples or self.scorer is None:
                return samples, {}
            whole = [at for at, sample in enumerate(samples) if not sample.fault]
            scores, metrics = self.scorer.score(
                [samples[at] for at in whole],
                tokenizer=self.networks.tokenizer,
                seeds=[derive_seed(seeds[at], "reward") for at in whole],
                trainer_state=state,
                environments=instances and [instances[at] for at in whole],
            )
            found, unscored = dict(zip(whole, scores, strict=True)), Score(terms=dict.fromkeys(self.scorer.names))
            return [replace(sample, score=found.get(at, unscored)) for at, sample in enumerate(samples)], metrics
