"""The calling convention of rewards: which keywords a function gets, how it reads them, and what it may return."""

import copy
import functools
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Mapping, MutableSequence, MutableSet, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from torch import nn

from lit_rlhf._patches.pillow import copy_on_write
from lit_rlhf.chat.conversation import Transcript, transcript
from lit_rlhf.core.concurrency import PoolThread
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import LazyImage
from lit_rlhf.types import Message, Prompt

Value = float | list[float] | None
Content = str | Sequence[Message]

LOGGERS = ("log_metric", "log_extra")
# A function that names `images` or `image` gets them from this column.
IMAGES_SEEN = "images seen"
# A reward logs the cause under this name where it cannot read a completion. That completion then gets no total, or it
# would escape this reward and keep the others'.
UNSCORABLE = "unscorable because"
# These cost time to make, or would surprise a function that takes all its `**kwargs` for columns of the data.
BY_NAME_ONLY = (
    "token_offsets",
    "sample_seeds",
    "sample_groups",
    "logged_as",
    "opens_reasoning",
    "completion_reasonings",
    "completion_answers",
    "step_rewards",
    "agent_scores",
    "image_data_urls",
)
# These open and close a reasoning block. Most models use the first tag. The others are those of Mistral, Gemma 4 and
# gpt-oss.
OPENING_TAG = re.compile(r"<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>")
CLOSING_TAG = re.compile(r"</think>|\[/THINK\]|<channel\|>|(?:assistant)?<\|channel\|>final<\|message\|>")
_CONTAINERS = (MutableSequence, MutableSet, dict, np.ndarray)
_LARGEST_FP32 = 3.4e38
_LEVELS_SEARCHED = 3
_ITEMS_SEARCHED = 100


class Unusable(UsageError):
    """The reward cannot be used at all. No completion is to blame, so `on_error` does not excuse it."""


class WrongCount(Unusable):
    """The reward returned a list of the wrong length."""


@dataclass(frozen=True)
class RewardBatch:
    """The keywords that are available for some completions.

    Attributes:
        columns: The keywords that have one entry per completion.
        shared: The keywords that have one value for all.
        environment_threads: The thread of each completion's environment. It is empty if no completion has one.
        decoded_images: The images that have been decoded so far, so that none is decoded twice.
    """

    size: int
    columns: Mapping[str, Sequence[Any]]
    shared: Mapping[str, Any]
    environment_threads: Sequence[PoolThread | None] = ()
    decoded_images: dict[LazyImage, PIL.Image.Image] = field(default_factory=dict)

    def row(self, index: int) -> "RewardBatch":
        """Return the batch of one completion."""
        columns = {key: [values[index]] for key, values in self.columns.items()}
        return replace(self, size=1, columns=columns, environment_threads=self.environment_threads[index : index + 1])

    def for_worker(self) -> "RewardBatch":
        """Return the batch without the parts that belong to this process."""
        return RewardBatch(self.size, self.columns, self.shared)


@dataclass
class Outcome:
    """One reward's result for one completion."""

    value: Value = None
    timed_out: bool = False
    error: str | None = None
    refused: bool = False  # Whether the error was a UsageError.
    cause: Exception | None = None  # The exception behind the error, if it was raised in this process.
    extras: dict[str, Any] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)  # A call's metrics go with its first completion.


def failure(error: Exception) -> Outcome:
    """Return the outcome of a completion on which a reward raised this error."""
    if isinstance(error, UsageError):
        return Outcome(error=str(error), refused=True, cause=error)
    return Outcome(error="".join(traceback.format_exception_only(error)).rstrip(), cause=error)


class Keywords:
    """The keywords that a function takes."""

    def __init__(self, fn: Callable) -> None:
        try:
            signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
        except ValueError as error:
            raise UsageError(f"A reward is called with keywords, and {fn!r} does not say which it takes.") from error
        parameters = signature.parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.named = [parameter.name for parameter in named]
        self.required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self.takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def takes(self, key: str) -> bool:
        return key in self.named or (self.takes_all and key not in BY_NAME_ONLY)

    def select(self, batch: RewardBatch, reward_name: str) -> RewardBatch:
        """Return the part of the batch that the function takes, or raise if it needs a keyword that is missing."""
        columns = dict(batch.columns)
        if IMAGES_SEEN in columns:
            columns |= self._image_columns(columns.pop(IMAGES_SEEN), columns)
        available = [*columns, *batch.shared, *LOGGERS]
        for key in self.required:
            if key not in available:
                raise UsageError(
                    f"The reward `{reward_name}` needs `{key}`.{self._hint(key)} Available: {', '.join(available)}."
                )
        return replace(
            batch,
            columns={key: values for key, values in columns.items() if self.takes(key)},
            shared={key: value for key, value in batch.shared.items() if self.takes(key)},
        )

    def _hint(self, missing_key: str) -> str:
        if "solution_str" in self.named:
            return " If it was written for verl, wrap it in lit_rlhf.rewards.VerlReward."
        if missing_key == "ground_truth":
            return " It comes from the data's answer column, and none was found."
        return ""

    def _image_columns(self, seen: Sequence[list], columns: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Return `images` and `image`. Where the policy saw no image, the data's column of that name stays as it is."""
        image_columns: dict[str, list[Any]] = {}
        if "images" in self.named:
            image_columns["images"] = list(seen)
            for index, cell in enumerate(columns.get("images") or ()):
                if not seen[index] and cell is not None:
                    image_columns["images"][index] = cell
        if "image" in self.named and "image" in columns:
            image_columns["image"] = list(columns["image"])
            for index, cell in enumerate(columns["image"]):
                if seen[index] and isinstance(cell, Mapping):  # `datasets` would have decoded such a cell.
                    image_columns["image"][index] = seen[index][0]
        return image_columns


class RewardCall:
    """One call of a reward function: the arguments that it gets, and the outcomes that its result stands for."""

    def __init__(self, reward_name: str, keywords: Keywords, batch: RewardBatch) -> None:
        self._reward_name = reward_name
        self._keywords = keywords
        self._batch = batch
        self._outcomes = [Outcome() for _ in range(batch.size)]

    def arguments(self) -> dict[str, Any]:
        """Return copies of the columns, with the shared keywords and the loggers that the function takes."""
        batch = self._batch
        arguments = {key: copied(list(values), batch.decoded_images) for key, values in batch.columns.items()}
        arguments |= batch.shared
        if self._keywords.takes("log_metric"):
            arguments["log_metric"] = self._log_metric
        if self._keywords.takes("log_extra"):
            arguments["log_extra"] = self._log_extra
        return arguments

    def outcomes(self, result: object) -> list[Outcome]:
        """Return each completion's outcome. An invalid score is the error of its own completion only."""
        for outcome, value in zip(self._outcomes, self._one_for_each(result, "returned"), strict=True):
            try:
                outcome.value = _as_value(_plain(value))
            except ValueError as error:
                outcome.error = str(error)
        return self._outcomes

    def _log_metric(self, name: str, value: float) -> None:
        self._outcomes[0].metrics.append((name, float(value)))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for outcome, value in zip(self._outcomes, self._one_for_each(values, "logged"), strict=True):
            outcome.extras[column] = _plain(value)

    def _one_for_each(self, values: object, verb: str) -> list[Any]:
        values = _plain(values)
        if not isinstance(values, list | tuple):
            given = f"{values!r:.80}"
        elif len(values) != self._batch.size:
            given = f"{len(values)} values"
        else:
            return list(values)
        raise WrongCount(
            f"The reward `{self._reward_name}` {verb} {given} for {self._batch.size} completions; give a list with one "
            "each."
        )


def copied(value: object, decoded_images: dict[LazyImage, PIL.Image.Image] | None = None) -> Any:
    """Return a copy of a cell, since a function may change what it gets, and a group shares one row.

    Objects other than containers stay themselves. An image is decoded, unless `decoded_images` has it already.
    """
    if decoded_images is None:
        decoded_images = {}
    if isinstance(value, LazyImage):
        if value not in decoded_images:
            decoded_images[value] = value.open()
        return copy_on_write(decoded_images[value])
    if type(value) is list:
        return [copied(item, decoded_images) for item in value]
    if type(value) is tuple:
        return tuple(copied(item, decoded_images) for item in value)
    if type(value) is dict:
        return {key: copied(item, decoded_images) for key, item in value.items()}
    if isinstance(value, _CONTAINERS):
        return copy.deepcopy(value)
    return value


def name_of(fn: Callable) -> str:
    """Return the name of a function, or of a callable object's class."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def holds_sqlite(value: object, levels: int = _LEVELS_SEARCHED) -> bool:
    """Return whether a SQLite connection is among an object's attributes. Those work only on their own thread."""
    sqlite = sys.modules.get("sqlite3")
    if sqlite is None:
        return False
    if isinstance(value, sqlite.Connection | sqlite.Cursor):
        return True
    if levels == 0:
        return False
    contents: Any = value
    if not isinstance(value, dict | list | tuple):
        contents = getattr(value, "__dict__", ())
    if isinstance(contents, Mapping):
        contents = contents.values()
    return any(holds_sqlite(item, levels - 1) for item in islice(contents, _ITEMS_SEARCHED))


def _plain(value: object) -> Any:
    """Return tensors, arrays and their scalars as Python lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def _as_value(value: object) -> Value:
    """Return a score, or one score per token. A list with a gap in it counts as no score."""
    if not isinstance(value, list | tuple):
        return _as_number(value)
    numbers = [_as_number(item) for item in value]
    if None in numbers:
        return None
    return [number for number in numbers if number is not None]


def _as_number(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, Exception):  # `asyncio.gather` may return exceptions among its results.
        raise ValueError(failure(value).error)
    if not hasattr(value, "__float__"):
        raise ValueError(f"it returned {value!r:.80}, which is not a float, None or one float per token.")
    number = float(value)
    if abs(number) > _LARGEST_FP32:
        raise ValueError(f"it returned {number}. Return a finite score, or None for no score.")
    if math.isnan(number):
        return None
    return number


class ReasoningAndAnswer(NamedTuple):
    """A completion's text, split into its reasoning blocks and what follows them."""

    reasoning: str
    answer: str


def content_of(message: Message) -> str:
    """Return the text of one message, whose content may be a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def text_of(completion: Content) -> str:
    """Return what the policy wrote. For an episode with several turns, that is the last turn."""
    if isinstance(completion, str):
        return completion
    if isinstance(completion, Transcript):
        return completion.text
    return "\n".join(content_of(message) for message in completion if message.get("role", "assistant") == "assistant")


def prompt_text(prompt: Content) -> str:
    """Return a dialogue as text, for a model without a chat template. Each turn after the first names its role."""
    if isinstance(prompt, str):
        return prompt
    return transcript(prompt)


def opens_reasoning(prompt: Prompt) -> bool:
    """Return whether the prompt opens a reasoning block, so that the completion's text starts inside it.

    A tag in the prefill does not count, because the prefill is part of the completion's text.
    """
    ending = prompt.text.removesuffix(prompt.prefill).rstrip()[-100:]
    return any(tag.end() == len(ending) for tag in OPENING_TAG.finditer(ending))


def split_reasoning(text: str, opened: bool = False) -> ReasoningAndAnswer:
    """Split a completion into its reasoning and its answer. `opened` says that the prompt opened a block.

    The answer is what follows the last closed block. Nothing inside a block that never closes is an answer.
    """
    *closed_blocks, rest = CLOSING_TAG.split(text)
    if opened and not closed_blocks:
        rest = "<think>" + rest
    answer, *unclosed_blocks = OPENING_TAG.split(rest)
    thoughts = []
    for block in closed_blocks + unclosed_blocks:
        thought = OPENING_TAG.split(block, maxsplit=1)[-1].strip()
        if thought:
            thoughts.append(thought)
    return ReasoningAndAnswer("\n\n".join(thoughts), answer.strip())
