"""Prompts to a scored round. Each group is sampled and scored on one rank, and then every rank gets them all."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial

import torch
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.core.defaults import Defaults, default_max_new_tokens
from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.images import renewed
from lit_rlhf.core.text import printable
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.background import Background
from lit_rlhf.rollout.episodes import Episodes
from lit_rlhf.rollout.gathering import gather_groups
from lit_rlhf.rollout.lending import Lender, with_logprobs
from lit_rlhf.rollout.pending import PendingRound
from lit_rlhf.rollout.round import Key, Round, TrainerState
from lit_rlhf.rollout.share import Share, plays_of
from lit_rlhf.types import Prompt, Sampler, Sampling

_BEFORE_TRAINING = TrainerState()


class Collector:
    """Owns a round: it samples, scores and replaces tied groups. Every rank calls it with the same prompts.

    The `networks` must have been loaded. The options are those of the modules, and these:

    Args:
        tasks: The tools and environments. With them, the prompts must come from a data module that has them too.
        heartbeat: Connects the ranks. By default there is one.
        context: Is entered around every use of the models, for autocast and the like.
        defaults: Those of the run, which give the default `max_new_tokens`.

    Attributes:
        needs_logprobs: Whether the loss will read the sampler's.
    """

    needs_logprobs = False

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
        defaults: Defaults | None = None,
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
        require(not (lockstep and networks.vision.train), "`lockstep` cannot be used with `vision.train`.")
        self.tie_reward = scorer.name_of(tie_reward, "tie_reward") if scorer else None
        self.heartbeat = heartbeat or Heartbeat()
        self.sampler: Sampler = sampler or LocalSampler(cache_tokens, self.heartbeat.on_forward)
        self.tasks = Tasks() if tasks is None else tasks
        self._defaults = defaults or Defaults()
        self._lender = Lender(networks, self.heartbeat, context)
        self._background: Background | None = None
        self._pending: list[PendingRound] = []
        self._metrics: dict[str, float] = defaultdict(float)
        self._warned: set[str] = set()

    @property
    def sampling(self) -> Sampling:
        return self.with_token_limit(self._sampling)

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        self._sampling = sampling

    def with_token_limit(self, sampling: Sampling) -> Sampling:
        """Fill in an unset `max_new_tokens`: with that of training, or once the models are loaded, with the default."""
        if sampling.max_new_tokens is not None:
            return sampling
        limit = self._defaults.max_new_tokens or self._sampling.max_new_tokens
        if limit is None and self.networks.policy is not None:
            limit = default_max_new_tokens(self.networks.context_length, has_turns=bool(self.tasks))
        return replace(sampling, max_new_tokens=limit)

    @property
    def image_refusal(self) -> str:
        """Why its sampler cannot be given images, if it cannot."""
        name = type(self.sampler).__name__
        refusal = f"`sampler` ({name}) cannot be given images. Leave it out, to use the built-in one."
        return "" if isinstance(self.sampler, LocalSampler) else refusal

    def verify_fast_paths(self, ranks: Ranks) -> None:
        """Prove the built-in sampler's fast path, after the networks'. Until then it takes the general one."""
        if isinstance(self.sampler, LocalSampler):
            policy = self.networks.policy
            with self.context(), policy.sampling_model(gather=not self.lockstep) as model:
                self._lender.prove(self.sampler, model, policy.encoder_for(model), ranks, try_engine=policy.fast)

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

        def sample(prompts: Sequence[Prompt], retry: int) -> Round:
            return self.roll_out(prompts, key=(seed, "round", number, retry), state=state)

        return self._tries(prompts, sample, more_prompts).result()

    def begin(
        self,
        prompts: Sequence[Prompt],
        *,
        seed: int,
        number: int,
        more_prompts: Callable[[int], Sequence[Prompt]] = lambda count: [],
        state: TrainerState = _BEFORE_TRAINING,
    ) -> PendingRound:
        """The same round, for later. The weights may change once this returns, while the rest goes on beside them."""
        remote = self._lender.is_remote(self.sampler)
        self._background = background = self._background or Background(self.heartbeat, self._metrics)
        if remote:
            self._send_weights(state)
        if self.tasks.has_environment:  # a `reset` may need the global generators to itself
            background.wait_until_scored()
        first = self._share(prompts, key=(seed, "round", number, 0), state=state)
        with ExitStack() as on_error:
            on_error.callback(first.close)
            self._open(first)
            if not remote:
                self._sample_here(first, ahead=True)
            background.start(first, partial(self._sample_there, first) if remote else None, partial(self._score, first))
            on_error.pop_all()

        def sample(prompts: Sequence[Prompt], retry: int) -> Round:
            if retry:  # a remote sampler still has the first try's weights
                return self._run(self._share(prompts, key=(seed, "round", number, retry), state=state), ahead=True)
            background.hand_back(first)
            return self._gather(first)

        pending = self._tries(prompts, sample, more_prompts)
        self._pending = [*(each for each in self._pending if not each.is_over), pending]
        if self.refill_tries and not remote:
            pending.result()
        return pending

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
        share = self._share(prompts, key=key, first=first, group_size=group_size, sampling=sampling, state=state)
        from_reference = from_reference and self.networks.reference is not None
        if self._background:  # no sampler or reward is called from two threads at once
            self._background.wait_until_scored()
        if self._lender.is_remote(self.sampler) and not from_reference:
            self._send_weights(state)
        return self._run(share, scored=scored, from_reference=from_reference)

    def opened(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With what their environments add, on this rank alone. Nothing is sampled."""
        if not self.tasks.has_environment:
            return list(prompts)
        plays = [plays_of(each, self.tasks, [0], ("opened", at)) for at, each in enumerate(prompts)]
        with closing(Episodes(plays, lambda: None)) as episodes:
            episodes.open()
        for play in episodes.plays:
            require(not play.ended, f"The environment failed: {printable(play.fault)}")
        return [play.prompt for play in episodes.plays]

    def take_metrics(self) -> dict[str, float]:
        """Of the syncs and waits since the last call, which belong to no one round."""
        metrics = dict(self._metrics)
        self._metrics.clear()
        return metrics

    def close(self) -> None:
        """Ends the threads, the rewards' workers and the sampler's connections. The next use starts new ones."""
        background, self._background = self._background, None
        while self._pending:
            self._pending.pop().cancel()
        if background:
            background.close()
        self._lender.forget()
        for part in (self.sampler, self.scorer):
            getattr(part, "close", lambda: None)()

    def _tries(
        self,
        prompts: Sequence[Prompt],
        sample: Callable[[Sequence[Prompt], int], Round],
        more_prompts: Callable[[int], Sequence[Prompt]],
    ) -> PendingRound:
        warn = partial(self._warn_once, "ties")
        return PendingRound(prompts, sample, more_prompts, self.refill_tries, self.tie_reward, warn)

    def _share(
        self,
        prompts: Sequence[Prompt],
        *,
        key: Key,
        state: TrainerState,
        first: int = 0,
        group_size: int | None = None,
        sampling: Sampling | None = None,
    ) -> Share:
        require(prompts, "There are no prompts to sample from.")
        self.networks.require_known(max(max(prompt.ids) for prompt in prompts))
        if any(prompt.images for prompt in prompts):
            require(not self.image_refusal, self.image_refusal)
            prompts = [replace(prompt, images=renewed(prompt.images)) for prompt in prompts]
        size = group_size or self.group_size
        sampling = self.with_token_limit(sampling or self.sampling)
        return Share(
            prompts,
            self.heartbeat,
            key=key,
            first=first,
            group_size=size,
            sampling=sampling,
            tasks=self.tasks,
            state=state,
        )

    def _send_weights(self, state: TrainerState) -> None:
        def make_way() -> None:
            if self._background:
                self._background.wait_until_sampled()
            for pending in self._pending if self.refill_tries else ():
                pending.result()

        self._metrics |= self._lender.send(
            self.sampler,
            self.sampling,
            version=state.global_step,
            needs_logprobs=self.needs_logprobs,
            make_way=make_way,
        )

    def _run(self, share: Share, *, scored: bool = True, from_reference: bool = False, ahead: bool = False) -> Round:
        """On this thread."""
        with closing(share):
            self._open(share)
            if self._lender.is_remote(self.sampler) and not from_reference:
                with self.heartbeat.join():
                    self._sample_there(share)
            else:
                self._sample_here(share, from_reference=from_reference, ahead=ahead)
            if scored:
                with self.heartbeat.join():
                    self._score(share)
        return self._gather(share)

    def _open(self, share: Share) -> None:
        if self.tasks:
            with share.timing("sample"), self.heartbeat.join():
                share.open()

    def _sample_here(self, share: Share, *, from_reference: bool = False, ahead: bool = False) -> None:
        """The log-probs of a round that is `ahead` go into the loss, so even their rounding must follow the seed."""
        in_order = ahead or self.lockstep or torch.are_deterministic_algorithms_enabled()
        options = {"from_reference": from_reference, "lockstep": self.lockstep}
        with share.timing("sample"):
            with self._lender.lend(self.sampler, share.prompts, share.sampling, **options) as (sampler, policy):
                share.sample(sampler, policy, in_order=in_order)
                if ahead and not self.lockstep:
                    share.samples = [with_logprobs(s, policy.model, share.sampling.temperature) for s in share.samples]
            if self.tasks:
                with self.heartbeat.join():
                    share.finish()

    def _sample_there(self, share: Share) -> None:
        with share.timing("sample"):
            share.sample(self.sampler, self._lender.view(share.prompts), in_order=self.needs_logprobs)
            share.finish()

    def _score(self, share: Share) -> None:
        if self.scorer:
            with share.timing("reward"):
                share.score(self.scorer, self.networks.tokenizer, torch.device(self.heartbeat.ranks.device))

    def _gather(self, share: Share) -> Round:
        ranks = self.heartbeat.ranks
        groups, metrics = gather_groups(ranks, share.prompts, share.group_size, share.samples, share.metrics)
        if fault := next((sample.fault for group in groups for sample in group if sample.fault), None):
            message = f"An episode gets no score, and further faults are only counted. Its cause: {printable(fault)}"
            self._warn_once("faults", message)
        return Round(groups, version=share.state.global_step, reward_metrics=metrics, seconds=share.seconds)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            rank_zero_warn(message)
