"""The interface of a backend, and the two backends that answer each request by itself: a server, and a recording.

The others work in batches. Those for turns are in `backends.py`, and those for agents in `agent_backends.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lit_rlhf.core.concurrency import run_together, wait_for
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.checks import forward_logprobs
from lit_rlhf.generation.sequence import LaterTurn, LiveSequence
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models.routing import Routers
from lit_rlhf.types import Episode, Request, Sampling

Recording = dict[int, Episode]  # Turns that were sampled, by a digest of the seed and the context that gave each.


@dataclass(frozen=True, kw_only=True)
class AgentRequest:
    """One call of an agent. It stands by itself: the backend finds out what it has cached of the context.

    Attributes:
        prompt_ids: The whole context. With `max_tokens`, it must fit the model's context length.
        images: The images in `prompt_ids`.
        seed: The reply's first token is drawn with this seed's first random number, whatever was cached.
        max_tokens: The longest reply, unless the run's `max_new_tokens` is less.
        stop, stop_ids: The strings and tokens that end the reply, beside the run's own. They stay in it.
        episode, group: Numbers that are equal for the calls of one episode, and for those of one group.
        already_read: How many of `prompt_ids` an earlier call has read. The reply may leave out their `experts`.
    """

    prompt_ids: list[int]
    images: Placed = ()
    seed: int
    max_tokens: int
    stop: tuple[str, ...] = ()
    stop_ids: Collection[int] = ()
    episode: int
    group: int
    already_read: int = 0

    @property
    def digest(self) -> int:
        """A number that stands for all that decides the reply, apart from the weights and the run's settings."""
        images = [(placed.image.digest, placed.start) for placed in self.images]
        stops = (sorted(self.stop), sorted(self.stop_ids))
        return derive_seed(self.seed, self.max_tokens, str(self.prompt_ids), str(images), ascii(stops))

    def for_sampler(self, policy: PolicyView, sampling: Sampling) -> tuple[PolicyView, Request, Sampling]:
        """Return the arguments with which a sampler is asked for the reply, given the run's own."""
        policy = replace(policy, stop_ids=policy.stop_ids.union(self.stop_ids))
        request = LaterTurn(
            prompt_ids=self.prompt_ids,
            seeds=[self.seed],
            images=self.images,
            group=self.group,
            first_seed=self.seed,
            position=0,
            already_read=self.already_read,
        )
        max_tokens = min(self.max_tokens, sampling.token_limit)
        return policy, request, replace(sampling, max_new_tokens=max_tokens, stop=[*sampling.stop, *self.stop])


@dataclass(eq=False)
class Backend:
    """Samples for one rollout. Each kind of sampler has an adapter, so a new sampler needs none.

    It is opened either for turns (`generate`, `release` and `serve`) or for agents (`begin_episode`, `complete`,
    `end_episode` and `serve_agents`).

    Attributes:
        stop_ids: The tokens that end a turn.
        blocks_training: Whether the Trainer's thread must wait until it has finished, as when it samples with the
            learner's own weights.
    """

    stop_ids: frozenset[int]
    blocks_training = False

    async def generate(self, sequence: LiveSequence) -> Episode:
        """Return the policy's next turn of this sequence."""
        raise NotImplementedError("This backend was opened for agents.")

    def release(self, sequence: LiveSequence) -> None:
        """Note that this sequence will have no further turn."""

    async def serve(self, sequences: Sequence[LiveSequence]) -> None:
        """Do the backend's own work beside the episodes, until all these sequences have been released."""

    def begin_episode(self, episode: int) -> None:
        """Note that the agent of this episode is about to start."""

    async def complete(self, request: AgentRequest) -> Episode:
        """Return the reply to an agent's call. A call that is cancelled frees what it holds."""
        raise NotImplementedError("This backend was opened for turns.")

    def end_episode(self, episode: int) -> None:
        """Note that this episode of an agent will make no further call."""

    async def serve_agents(self, episodes: Collection[int]) -> None:
        """Do the backend's own work beside the agents, until all these episodes have ended or this is cancelled.

        A backend that has no such work returns at once. Until it returns, it may correct the rounding of the `logprobs`
        that it has handed out, so read those only afterwards.
        """

    def free(self) -> None:
        """Let go of the KV cache and of any gathered weights, since the rewards and the update need their memory."""


class AsyncSampler(ABC):
    """The base of a sampler that takes requests while it works on others, as an inference server does.

    It keeps its own copy of the weights. With `rounds_ahead`, it samples while the learner trains.
    """

    @abstractmethod
    def update_weights(self, weights: Weights) -> Mapping[str, float] | None:
        """Take new weights, and perhaps return metrics. It is called on every rank, while no request is open."""

    @abstractmethod
    async def generate(self, policy: Any, request: Request, sampling: Sampling) -> Episode:
        """Return the completion of a request that has one seed.

        `policy.tokenizer` is the tokenizer, and `policy.stop_ids` are the tokens that end a completion.
        """

    def require_supported(self, sampling: Sampling) -> None:  # noqa: B027
        """Raise a `UsageError` for settings that this sampler cannot honour. A module asks before it loads anything."""

    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        """Return one episode per seed, and block meanwhile. If a subclass overrides this, all turns go through it."""
        turns = []
        for request in requests:
            for seed in request.seeds:
                turns.append(self.generate(policy, replace(request, seeds=[seed]), sampling))
        return wait_for(run_together(turns))


class AsyncBackend(Backend):
    """Passes each turn or call on as it comes, so that no episode waits for another."""

    def __init__(self, sampler: AsyncSampler, policy: PolicyView, sampling: Sampling) -> None:
        super().__init__(policy.stop_ids)
        self._sampler = sampler
        self._policy = policy
        self._sampling = sampling

    async def generate(self, sequence: LiveSequence) -> Episode:
        sampling = replace(self._sampling, max_new_tokens=sequence.room)
        return await self._ask(self._policy, sequence.request(), sampling)

    async def complete(self, request: AgentRequest) -> Episode:
        return await self._ask(*request.for_sampler(self._policy, self._sampling))

    async def _ask(self, policy: PolicyView, request: Request, sampling: Sampling) -> Episode:
        turn = await self._sampler.generate(policy, request, sampling)
        return checked_turn(self._sampler, request, turn, policy.routers)


class RecordedBackend(Backend):
    """Hands out the turns that a checkpoint holds, so that a round can be played again and scored after a resume.

    Attributes:
        has_diverged: Whether an episode has asked for a turn in a context that was not recorded.
    """

    blocks_training = True  # It needs no weights, but the collector must see how it went before it goes on.

    def __init__(self, recording: Recording, stop_ids: frozenset[int]) -> None:
        super().__init__(stop_ids)
        self._recording = recording
        self.has_diverged = False

    async def generate(self, sequence: LiveSequence) -> Episode:
        return self._look_up(sequence.digest(len(sequence.episode.ids)), sequence.prompt.ids)

    async def complete(self, request: AgentRequest) -> Episode:
        return self._look_up(request.digest, request.prompt_ids)

    def _look_up(self, digest: int, prompt_ids: list[int]) -> Episode:
        turn = self._recording.get(digest)
        if turn is None:
            self.has_diverged = True
            return Episode(ids=prompt_ids[-1:], truncated=True)  # The round is sampled anew, so this is not used.
        return turn


def with_logprobs(model: nn.Module, request: Request, turn: Episode, temperature: float) -> Episode:
    """Return the turn with log-probs. If the sampler gave none, they come from the model's standard forward pass."""
    if turn.logprobs is not None:
        return turn
    logprobs, _ = forward_logprobs(model, [request], [turn], temperature)
    return replace(turn, logprobs=logprobs.tolist())


def require_one_per_seed(sampler: object, episodes: int, seeds: int) -> None:
    require(episodes == seeds, f"`sampler` ({type(sampler).__name__}) returned {episodes} episodes for {seeds} seeds.")


def checked_turn(sampler: object, request: Request, episode: object, routers: Routers | None) -> Episode:
    """Return a sampler's result, with its experts only if they will be replayed. Say what is wrong, if anything is."""
    name = f"`sampler` ({type(sampler).__name__})"
    require(isinstance(episode, Episode), f"{name} must return `Episode`s, not {type(episode).__name__}.")
    assert isinstance(episode, Episode)
    require(len(episode.ids), f"{name} returned an empty episode; one that stops at once holds its stop token.")
    for setting, values in (("logprobs", episode.logprobs), ("chosen", episode.chosen)):
        require(values is None or len(values) == len(episode.ids), f"{name} must give `{setting}` for each token.")
    if episode.experts is None:
        return episode
    if routers is None:
        return replace(episode, experts=None)
    experts = routers.checked(episode.experts, name)
    positions = len(request.prompt_ids) + len(episode.ids) - 1
    already_read = request.already_read if isinstance(request, LaterTurn) else 0
    require(
        len(experts) in (positions, positions - already_read),  # An earlier turn's rows may be left out.
        f"{name} gave `experts` for {len(experts)} positions. It must give {positions}: one for each token of "
        "`prompt_ids` and `ids`, except the last.",
    )
    return replace(episode, experts=experts)
