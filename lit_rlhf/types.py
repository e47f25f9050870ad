"""The values that pass between the data, the sampler, the rewards and the learner."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypedDict

import numpy as np

from lit_rlhf.core.defaults import MAX_NEW_TOKENS
from lit_rlhf.core.errors import as_settings, require, require_count, require_number
from lit_rlhf.core.images import Placed, moved

Message = dict[str, Any]
UNKNOWN_EXPERT = -1  # In `Episode.experts`, it marks a position whose routing was not recorded.


class Tokenizer(Protocol):
    """What a tokenizer that is not from transformers must offer. Chat data also needs `apply_chat_template`."""

    eos_token_id: int | None

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How completions are drawn.

    Args:
        max_new_tokens: Longest completion. One that reaches it without stopping is truncated. By default it is
            1,024, or 4,096 with tools or an environment, and less in a model with a short context.
        temperature: Divides the logits, for sampler and learner alike. 0 is greedy, and not for training.
        top_k: Draw among the k likeliest tokens only.
        top_p: Draw among the fewest likeliest tokens that hold this much probability.
        min_p: Draw among tokens at least this share as likely as the likeliest.
        stop: Strings that end a completion, beside the model's stop tokens. They stay in its text.
    """

    max_new_tokens: int | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    stop: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            require_count("max_new_tokens", self.max_new_tokens)
        require_number("temperature", self.temperature)
        require_number("top_p", self.top_p, positive=True, at_most=1)
        require_number("min_p", self.min_p, at_most=1)
        if self.top_k is not None:
            require_count("top_k", self.top_k, minimum=0)  # 0 means off, as in transformers
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        else:
            object.__setattr__(self, "stop", list(self.stop or ()))
        require(all(isinstance(text, str) and text for text in self.stop), "`stop` takes non-empty strings.")

    @property
    def token_limit(self) -> int:
        """`max_new_tokens` as a number. A module fills in its default before a sampler is given these settings."""
        return self.max_new_tokens or MAX_NEW_TOKENS

    @property
    def excludes_tokens(self) -> bool:
        """Whether some tokens of the policy can never be drawn."""
        return bool(self.top_k) or self.top_p < 1 or self.min_p > 0


Same = Literal["same"]


@dataclass(frozen=True, kw_only=True)
class SamplingChanges:
    """What a config or a dict gives as `val_sampling`. A field that is left out is the `same` as in `sampling`.

    Args:
        max_new_tokens: Longest completion.
        temperature: Divides the logits. 0 is greedy.
        top_k: Draw among the k likeliest tokens only.
        top_p: Draw among the fewest likeliest tokens that hold this much probability.
        min_p: Draw among tokens at least this share as likely as the likeliest.
        stop: Strings that end a completion.
    """

    max_new_tokens: int | Same | None = "same"
    temperature: float | Same = "same"
    top_k: int | Same | None = "same"
    top_p: float | Same = "same"
    min_p: float | Same = "same"
    stop: list[str] | Same = "same"


def changed_sampling(setting: str, base: Sampling, given: object) -> Sampling:
    """Return `given` if it is a `Sampling`. Otherwise, return `base` with the fields that `given` sets."""
    if given is None or isinstance(given, Sampling):
        return given or base
    changes = vars(as_settings(setting, given, SamplingChanges))
    return replace(base, **{name: value for name, value in changes.items() if value != "same"})


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of the data, ready for the policy."""

    ids: list[int]  # The tokens that the policy reads, with the templates and the prefill.
    text: str  # The same as text, for people.
    content: str | list[Message]  # What rewards get as `prompts`.
    columns: Mapping[str, Any] = field(default_factory=dict)  # The row's own columns, and `ground_truth`.
    prefill: str = ""  # The start of the reply. It ends `text`, and opens what rewards read.
    source: str = ""  # Its task in a mix, or else its source's label if a stage is held out from several sources.
    images: Placed = ()  # The images, with their places in `ids`.


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks a sampler for one completion of `prompt_ids` for each seed."""

    prompt_ids: list[int]
    seeds: list[int]
    images: Placed = ()  # The images in `prompt_ids`. Only the built-in sampler is given any.
    group: int | None = None  # It is equal for all the turns of one group, whose prompts share a prefix.


@dataclass(frozen=True, kw_only=True)
class Episode:
    """The tokens that follow a prompt, as they were sampled. The learner trains on these very ids.

    A sampler returns one for each turn. With tools, all turns and replies are then joined into one.
    """

    ids: list[int]  # The tokens, with the stop token.
    truncated: bool = False  # Whether it ran out of tokens before it stopped.
    logprobs: list[float] | None = None  # Under softmax(logits / temperature), or None if the sampler cannot tell.
    chosen: list[bool] | None = None  # The action mask, which is False for a tool's reply. None means all True.
    images: Placed = ()  # The images that replies brought, with their places in `ids`.
    # For routing replay, the experts that a mixture of experts chose, (positions, layers, k). The last position is the
    # one that predicted the last of `ids`, and the others go back from there, as far as the prompt's first token.
    experts: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def action_mask(self) -> list[bool]:
        """`chosen`, with a value for every token."""
        return self.chosen or [True] * len(self.ids)

    @property
    def num_chosen(self) -> int:
        """The number of tokens that the policy sampled."""
        if self.chosen is None:
            return len(self.ids)
        return sum(self.chosen)

    def last_experts(self, positions: int) -> np.ndarray:
        """Return the last `positions` rows of `experts`. If it has fewer, the first ones are unknown."""
        assert self.experts is not None
        missing = positions - len(self.experts)
        if missing <= 0:
            return self.experts[-missing:]
        return np.concatenate([unknown_experts(missing, like=self.experts), self.experts])


def unknown_experts(positions: int, *, like: np.ndarray) -> np.ndarray:
    """Return experts for so many positions that leave every choice to the router."""
    return np.full((positions, *like.shape[1:]), UNKNOWN_EXPERT, like.dtype)


@dataclass(frozen=True, kw_only=True)
class Score:
    """What the rewards made of one completion."""

    total: float | None = None  # The weighted sum of every term, per-token ones included. None means no score.
    per_token: list[float] | None = None  # The part of `total` that per-token rewards gave, one float per token.
    terms: dict[str, float | None] = field(default_factory=dict)  # Each reward's own unweighted score, by name.
    extras: dict[str, Any] = field(default_factory=dict)  # The columns that rewards added by `log_extra`.
    failures: dict[str, str] = field(default_factory=dict)  # Why a reward timed out or failed, by name.
    by_role: dict[str, float] = field(default_factory=dict)  # Each role's total. A role that is missing has `total`.
    # For each role, the term that the agent reported for it. It replaces the term of that name, or else has weight 1.
    terms_by_role: dict[str, dict[str, float]] = field(default_factory=dict)

    def of(self, reward: str | None) -> float | None:
        """Return one reward's own score, or for None the total."""
        if reward is None:
            return self.total
        return self.terms[reward]

    @property
    def rank_key(self) -> float:
        """The total, for sorting. A completion without one comes below all others."""
        return -math.inf if self.total is None else self.total

    def reaches(self, reward: str | None, pass_score: float) -> bool | None:
        """Return whether one reward's own score, or for None the total, reaches `pass_score`. None means no score."""
        value = self.of(reward)
        if value is None:
            return None
        return bool(value >= pass_score)

    def of_role(self, role: str) -> "Score":
        """Return the score of one role of the episode."""
        if self.total is None:
            return self
        terms = self.terms | self.terms_by_role.get(role, {})
        return replace(self, total=self.by_role.get(role, self.total), terms=terms)


PassTest = Callable[[Score], bool | None]  # It says whether a completion passes, or None if nothing has judged it.
Ending = Literal["answer", "done", "max_turns", "max_tokens", "fault"]  # A "fault" is an environment error.


class Branch(TypedDict):
    """One whole conversation of an agent with the policy, which no later call extends."""

    role: str  # The role of its last call.
    messages: list[Message]
    tools: list[dict]


@dataclass(frozen=True, kw_only=True)
class Turns:
    """How an episode with tools, an environment or an agent went."""

    messages: list[Message]  # All that follows the prompt. The last message is the policy's.
    tools: list[dict]  # The schemas of the tools on offer.
    ended: Ending
    last_start: int = 0  # Where the last turn starts in the episode's ids.
    last_reply: str = ""  # The reply of the environment or the tools that the policy did not read.
    rewards: list[float] | None = None  # The environment's rewards, one float per token.
    calls: int = 0
    errors: int = 0  # The calls that got an error reply.
    timeouts: int = 0
    exceptions: list[str] = field(default_factory=list)  # Of each tool that raised: type and place, then the message.
    cut_replies: int = 0
    seconds: float = 0.0  # The time spent waiting for tools and steps.
    fault: str = ""  # The environment error that ended the episode, if one did.

    # Only an agent's episode has the rest. Its `messages` hold just the sample's text.
    branches: list[Branch] | None = None  # Their order follows from their content.
    arrival: list[int] = field(default_factory=list, compare=False)  # The place in time of each one's last reply.
    model_calls: int = 0
    refusals: int = 0
    result: str = ""  # The `repr` of what the agent returned, if that is no text.
    returned_text: bool = False  # Whether it returned a text, which is then the sample's.
    lowest_score: float | None = None  # The lowest score that the agent reported, or the one that stands in for it.
    lacks_score: bool = False  # Whether a limit has ended it before the agent reported a score.


@dataclass(frozen=True, kw_only=True)
class TokenSequence:
    """One context of the policy: a prompt, and the tokens that followed it.

    The prompt is the whole context up to the first sampled token that this sequence owns. It may repeat tokens that
    another sequence of the episode owns, as a retry's does.
    """

    prompt_ids: list[int]
    episode: Episode
    prompt_images: Placed = ()
    role: str = ""  # Who the policy played. Each role of an episode is a row of the loss, with its own baseline.

    @property
    def images(self) -> Placed:
        """All its images, with their places counted from the start of the prompt."""
        if not self.episode.images:
            return self.prompt_images
        return self.prompt_images + moved(self.episode.images, len(self.prompt_ids))


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One episode as the learner sees it: one or more token sequences, and one score.

    An agent's episode has several sequences if it branches, as at a retry, or if the policy's context starts afresh, as
    after a summary. Each token is trained in the context that it was sampled in. Advantages and loss weights count the
    episode once for each role.
    """

    sequences: tuple[TokenSequence, ...]  # Their order follows from their content, and says nothing about time.
    score: Score  # Its `per_token` rewards belong to the last sequence.
    has_failed: bool = False  # Whether an environment error ended it. No token of it is then trained.
    truncated: bool = False  # Whether the episode ended by running out of tokens, whatever befell single calls.

    @property
    def num_chosen(self) -> int:
        """The number of tokens that the policy sampled."""
        return sum(sequence.episode.num_chosen for sequence in self.sequences)

    def by_role(self) -> "dict[str, Trajectory]":
        """Return the part of each role that took a turn, with that role's score.

        A role to which the agent gave no score, such as a simulated user, is left out if another has one.
        """
        last_role = self.sequences[-1].role
        parts = {}
        for role in dict.fromkeys(sequence.role for sequence in self.sequences):
            sequences = tuple(sequence for sequence in self.sequences if sequence.role == role)
            score = self.score.of_role(role)
            if role != last_role:
                score = replace(score, per_token=None)
            parts[role] = replace(self, sequences=sequences, score=score)
        scored = {role: part for role, part in parts.items() if not math.isnan(part.score.total or 0.0)}
        return scored or parts


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A prompt, one completion of it and its score."""

    prompt: Prompt
    episode: Episode
    text: str  # The prefill and the decoded completion, with no special token but think and tool tags.
    score: Score = field(default_factory=Score)
    turns: Turns | None = None  # With these, `text` is the last turn alone.
    earlier_sequences: tuple[TokenSequence, ...] = ()  # An agent's other contexts, beside `prompt` and `episode`.
    role: str = ""  # The role of the sequence that `prompt` and `episode` hold.

    @property
    def trajectory(self) -> Trajectory:
        """The tokens and the score to train on."""
        prompt = self.prompt
        last = TokenSequence(prompt_ids=prompt.ids, prompt_images=prompt.images, episode=self.episode, role=self.role)
        sequences = (*self.earlier_sequences, last)
        return Trajectory(
            sequences=sequences, score=self.score, has_failed=bool(self.fault), truncated=self.episode.truncated
        )

    @property
    def num_tokens(self) -> int:
        """The number of tokens after the prompt, in all the sequences of the episode."""
        return sum(len(sequence.episode.ids) for sequence in self.trajectory.sequences)

    @property
    def branches(self) -> list[Branch] | None:
        """The conversations of an agent's episode, or None without an agent."""
        if self.turns is None:
            return None
        return self.turns.branches

    @property
    def fault(self) -> str:
        """The environment error that ended the episode. It is empty if there was none."""
        if self.turns is None:
            return ""
        return self.turns.fault

    @property
    def images(self) -> Placed:
        """The images of the prompt and of the replies, with their places counted from the start of the prompt.

        An image that several of an agent's sequences hold is given once, with its place in the first of them.
        """
        first, *later = self.trajectory.sequences
        images = first.images
        for sequence in later:
            seen = {placed.image for placed in images}
            images += tuple(placed for placed in sequence.images if placed.image not in seen)
        return images


class Sampler(Protocol):
    """Turns prompts into episodes with the policy's current weights.

    A sampler that keeps its own copy of them also has `update_weights(weights)`. It gets no `policy.model`, and may
    be asked to sample on another thread, beside training. Any sampler may have a `close()`, which is called when a run
    ends.
    """

    # `policy` is `Any` because jsonargparse refuses a sampler whose annotation of it differs from this one.
    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        """Return one episode per seed, in the order of the requests.

        `policy.model` is the network with its current weights, `policy.tokenizer` its tokenizer and
        `policy.stop_ids` the tokens that end a completion.
        """
        ...
