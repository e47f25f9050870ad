"""The values that pass between data, sampler and rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from lit_rlhf.core.defaults import MAX_NEW_TOKENS
from lit_rlhf.core.errors import as_settings, require, require_count, require_number
from lit_rlhf.core.images import Placed, moved

Message = dict[str, Any]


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
        object.__setattr__(self, "stop", [self.stop] if isinstance(self.stop, str) else list(self.stop or ()))
        require(all(isinstance(text, str) and text for text in self.stop), "`stop` takes non-empty strings.")

    @property
    def token_limit(self) -> int:
        """`max_new_tokens` as a number. A module fills in its default before a sampler is given these settings."""
        return self.max_new_tokens or MAX_NEW_TOKENS

    @property
    def narrows(self) -> bool:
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
    """A `Sampling` stands as it is. Of anything else, only the fields that are given replace those of `base`."""
    if given is None or isinstance(given, Sampling):
        return given or base
    changes = vars(as_settings(setting, given, SamplingChanges))
    return replace(base, **{name: value for name, value in changes.items() if value != "same"})


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of the data, ready for the policy."""

    ids: list[int]  # what the policy reads: templates and prefill included
    text: str  # the same as text, for people
    content: str | list[Message]  # what rewards get as `prompts`
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's own columns, and `ground_truth`
    prefill: str = ""  # the start of the reply, which ends `text` and opens what rewards read
    source: str = ""  # the name of its task in a mix, or else its source's label where a stage is held out from several
    images: Placed = ()  # in `ids`


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks a sampler for one completion of `prompt_ids` for each seed."""

    prompt_ids: list[int]
    seeds: list[int]
    images: Placed = ()  # in `prompt_ids`; only the built-in sampler is given any


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One completion as it was sampled. The learner trains on these very ids."""

    ids: list[int]  # the stop token included
    truncated: bool = False  # ran out of tokens before it stopped
    logprobs: list[float] | None = None  # under softmax(logits / temperature); None if the sampler cannot tell
    chosen: list[bool] | None = None  # False where a token is not the policy's (a tool's reply); None is all True
    images: Placed = ()  # that replies brought, in `ids`

    @property
    def num_chosen(self) -> int:
        return len(self.ids) if self.chosen is None else sum(self.chosen)


@dataclass(frozen=True, kw_only=True)
class Score:
    """What the rewards made of one completion."""

    total: float | None = None  # weighted sum of every term, per-token ones included; None if no reward scored it
    per_token: list[float] | None = None  # the part of `total` that per-token rewards gave, one float per token
    terms: dict[str, float | None] = field(default_factory=dict)  # each reward's own unweighted score, by name
    extras: dict[str, Any] = field(default_factory=dict)  # columns that rewards added by `log_extra`
    failures: dict[str, str] = field(default_factory=dict)  # why a reward timed out or failed, by name

    def of(self, reward: str | None) -> float | None:
        """One reward's own score, or for None the total."""
        return self.total if reward is None else self.terms[reward]


Ending = Literal["answer", "done", "max_turns", "max_tokens", "fault"]


@dataclass(frozen=True, kw_only=True)
class Turns:
    """How an episode with tools or an environment went."""

    messages: list[Message]  # all that follows the prompt. The last is the policy's
    tools: list[dict]  # the schemas of those on offer
    ended: Ending
    last_start: int = 0  # where the last turn starts in the episode's ids
    last_reply: str = ""  # of the environment or the tools, which the policy did not read
    rewards: list[float] | None = None  # the environment's, one float per token
    calls: int = 0
    errors: int = 0  # calls that got an error reply
    timeouts: int = 0
    exceptions: list[str] = field(default_factory=list)  # of tools: each type and place, then a line with the message
    cut_replies: int = 0
    seconds: float = 0.0  # spent waiting for tools and steps
    fault: str = ""  # why the environment failed


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A prompt, one completion of it and its score."""

    prompt: Prompt
    episode: Episode
    text: str  # the prefill, then the decoded completion, with no special token but think and tool tags
    score: Score = field(default_factory=Score)
    turns: Turns | None = None  # with these, `text` is the last turn alone

    @property
    def fault(self) -> str:
        return self.turns.fault if self.turns else ""

    @property
    def images(self) -> Placed:
        """The prompt's and the replies', in the prompt's ids and the episode's after them."""
        return self.prompt.images + moved(self.episode.images, len(self.prompt.ids))


class Sampler(Protocol):
    """Turns prompts into episodes with the policy's current weights.

    One that keeps its own copy of them also has `update_weights(weights)`. It gets no `policy.model`, and may be asked
    to sample on another thread, beside training. Any may have a `close()`, which is called when a run ends.
    """

    # `policy` is `Any` because jsonargparse refuses a sampler whose annotation of it differs from this one.
    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        """Return one episode per seed, in the order of the requests.

        `policy.model` is the network with its current weights, `policy.tokenizer` its tokenizer and
        `policy.stop_ids` the tokens that end a completion.
        """
        ...
