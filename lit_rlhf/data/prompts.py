"""Serves prompts from users' own data, in an order that a seed and a cursor fix."""

import json
import re
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import accumulate, cycle, islice
from typing import Annotated, Any, Literal, NamedTuple, Unpack

import numpy as np
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf.core.errors import UsageError, require, require_choice, require_count
from lit_rlhf.core.options import Default, option_group, options_of, with_options
from lit_rlhf.core.seeds import derive_seed, permutation
from lit_rlhf.data.base import Data, DataOptions, SourceDataModule, digest_of
from lit_rlhf.data.streamed import Streamed
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.formats.rows import Location, error_at, ignored_names, stable
from lit_rlhf.formats.sources import Source, as_sources, labels_of
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.code_tasks import CodeTasks
from lit_rlhf.reading.columns import Columns
from lit_rlhf.reading.formatting import (
    Formatter,
    LengthLimit,
    PromptFormat,
    PromptTokeniser,
    require_length_options,
)
from lit_rlhf.reading.pools import PromptPool
from lit_rlhf.reading.records import RowParser, read_row
from lit_rlhf.types import Prompt, Tokenizer

HeldOut = int | Data  # A number counts the tasks that an environment is to supply.
_MEASURED_PROMPTS = 32  # About this many prompts of each source are tokenised to find the median length.
_RANKED_LENGTHS = 1000  # A prompt's length is ranked among those of at least this many prompts of its source, or all.


class Stratum(NamedTuple):
    """Prompts that are alike in all that is known before they are sampled.

    Attributes:
        task: The name of their task, which is empty in a run that mixes no tasks.
        decile: From 0 for the shortest tenth of the source's prompts to 9 for the longest.
    """

    lane: int
    source: int
    task: str
    decile: int


class Candidate(NamedTuple):
    """A prompt that is next in line. Its `key` is a number that identifies it in every pass."""

    key: int
    stratum: Stratum


@option_group
class PromptOptions(DataOptions, total=False):
    """The options of the data modules that serve prompts.

    Format options:
        prefill: The start of every reply, such as `<think>`.

    Length options:
        min_prompt_chars: Drop prompts with fewer characters than this.
        max_prompt_tokens: The longest prompt, templates included. The model's context sets a limit as well.

    Validation options:
        val_prompts: Prompts to validate on, in any of the forms of `prompts`; or how many tasks the environment is to
            supply.
        test_prompts: Prompts to test and predict on, in any of the forms of `val_prompts`.
        max_val_prompts: Validate on at most this many prompts, always the same ones.
    """

    prefill: Annotated[str, Default("")]
    min_prompt_chars: Annotated[int, Default(0)]
    max_prompt_tokens: Annotated[int | None, Default(None)]
    val_prompts: Annotated[HeldOut | None, Default(None)]
    test_prompts: Annotated[HeldOut | None, Default(None)]
    max_val_prompts: Annotated[int | None, Default(None)]


@with_options
class PromptDataModule(SourceDataModule):
    """Reads prompts, formats them for a tokenizer and hands them out in a reproducible order.

    Data options:
        prompts: A file, folder, glob or hub id; a list of strings or dicts; a dataset or stream; a `Source`; or a
            list of sources to mix. An environment that writes the prompts needs none.
    """

    _format_options = (
        "prompt_column",
        "template",
        "system_prompt",
        "prefill",
        "chat",
        "chat_template",
        "chat_template_kwargs",
        "max_prompt_tokens",
        "overlong",
        "ignore",
    )

    def __init__(self, prompts: Data | None = None, **given: Unpack[PromptOptions]) -> None:
        options = PromptOptions(**given)
        super().__init__(**options_of(SourceDataModule, options))
        self.prompts = prompts
        self.val_prompts = options["val_prompts"]
        self.test_prompts = options["test_prompts"]
        self.max_val_prompts = options["max_val_prompts"]
        self.prefill = options["prefill"] or ""
        self.min_prompt_chars = options["min_prompt_chars"]
        self.max_prompt_tokens = options["max_prompt_tokens"]
        self.ignore = sorted(ignored_names(self.ignore))
        require(self.val_share < 1, "`val_share` must be below 1, to leave prompts to train on.")
        require_count("min_prompt_chars", self.min_prompt_chars, minimum=0)
        require_length_options("max_prompt_tokens", self.max_prompt_tokens, self.overlong)
        if self.max_val_prompts is not None:
            require_count("max_val_prompts", self.max_val_prompts)
        require(not (self.chat is False and self.chat_template), "`chat_template` has no effect when `chat` is false.")
        self._loaded: _Opened | None = None
        self._tasks: Tasks | None = None
        self._processor: Processor | None = None
        self._reward_columns: frozenset[str] = frozenset()
        self._code_tasks: CodeTasks | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The pools' temporary files cannot be sent to another process, which therefore opens the data again.
        return {**self.__dict__, "_loaded": None, "_tasks": None, "_processor": None, "_code_tasks": None}

    def open(
        self,
        tokenizer: Any,
        *,
        room: int | None,
        tasks: Tasks | None = None,
        processor: Processor | None = None,
        reward_columns: Collection[str] = (),
        code_tasks: CodeTasks | None = None,
        is_for_test: bool = False,
    ) -> None:
        """Read and check every source, unless the same sources are already open for the same model.

        Args:
            tokenizer: The policy's tokenizer.
            room: The most tokens that the model's context leaves for a prompt.
            tasks: The module's tools and environments.
            processor: The image processor, if the policy is a multimodal model.
            reward_columns: The columns that a reward names. They need not reach the model.
            code_tasks: What the module's code rewards say about the rows, if it has such rewards.
            is_for_test: Read only `test_prompts`.
        """
        self._reward_columns = frozenset(reward_columns)
        self._code_tasks = code_tasks
        self._tasks = tasks or None
        self._processor = processor
        inputs = (tokenizer, processor, self._tasks, code_tasks, self.prompts, self.val_prompts, self.test_prompts)
        if self._loaded and self._loaded.was_opened_with(inputs, room) and (is_for_test or self._loaded.is_whole):
            return
        require(not self.val_share or self.val_prompts is None, "Set `val_share` or `val_prompts`, not both.")
        limit = LengthLimit.for_prompts(room, self.max_prompt_tokens, self.overlong)
        tokeniser = PromptTokeniser(Formatter(tokenizer, self._prompt_format(), processor), limit)
        stream = None
        pools: list[PromptPool] = []
        val_pools: list[PromptPool] = []
        if not is_for_test:
            stream, pools = self._read_training_prompts(tokeniser)
            val_pools = self._read(self.val_prompts, "validate", tokeniser)
        train = _kept_prompts(pools)
        validate = [_Subset(pool, pool.held_out) for pool in pools if len(pool.held_out)]
        validate += _kept_prompts(val_pools)
        test = _kept_prompts(self._read(self.test_prompts, "test", tokeniser))
        weights = [pool.source.weight for pool in pools if pool.source.weight is not None]
        order = Order([len(pool.kept) for pool in pools], weights, shuffle=self.shuffle)
        self._loaded = _Opened(inputs, room, tokeniser.formatter, order, train, validate, test, stream, not is_for_test)

    def training_prompts(self, cursor: int, count: int, *, seed: int) -> list[Prompt]:
        """Return the `count` training prompts from position `cursor` on, in a run that skips none."""
        self.require_prompts()
        return self.prompts_at([self.lane_of(position) for position in range(cursor, cursor + count)], seed)

    def lane_of(self, position: int) -> tuple[int, int]:
        """Return the lane that serves a position of the run, and how many positions it has served before."""
        return self._opened.order.lane_of(position)

    def candidate_at(self, lane: int, place: int, seed: int) -> Candidate:
        """Describe the prompt at a place in a lane. Unless it comes from a stream, it is neither read nor tokenised."""
        opened = self._opened
        if opened.stream:
            (prompt,) = opened.stream.take(place, 1, seed)
            decile = _decile_of(len(prompt.text), opened.sorted_lengths[0])
            return Candidate(_key_of_contents(prompt), Stratum(lane, 0, prompt.source, decile))
        key = opened.order.index_at(lane, place, seed)
        source, index_in_source = opened.order.source_of(key)
        pool, indices = opened.train[source]
        row = indices[index_in_source]
        decile = _decile_of(pool.lengths[row], opened.sorted_lengths[source])
        return Candidate(key, Stratum(lane, source, pool.task_of(row) or "", decile))

    def prompts_at(self, places: Iterable[tuple[int, int]], seed: int) -> list[Prompt]:
        """Return the training prompt for each lane and place."""
        opened = self._opened
        prompts = []
        for lane, place in places:
            if opened.stream:
                prompts += opened.stream.take(place, 1, seed)
            else:
                prompts.append(self._prompt_by_index(opened.order.index_at(lane, place, seed)))
        return _with_columns_of(opened.train, prompts)

    def prompts_by_key(self, keys: Collection[int], stream_position: int) -> Iterator[tuple[int, Prompt]]:
        """Yield the prompts that have these keys, in the order of the data. A stream is read again to that position."""
        stream = self._opened.stream
        if not stream:
            yield from ((key, self._prompt_by_index(key)) for key in sorted(keys))
            return
        missing = set(keys)
        for prompt in stream.items_up_to(stream_position):
            key = _key_of_contents(prompt)
            if key in missing:
                missing.remove(key)
                yield key, prompt

    def location_of(self, key: int) -> Location | None:
        """Return where the row of the training prompt with this key stands in its source. A stream does not say."""
        opened = self._opened
        if opened.stream or self.prompts is None:
            return None
        source, index_in_source = opened.order.source_of(key)
        pool, indices = opened.train[source]
        return pool.location(indices[index_in_source])

    def _prompt_by_index(self, index: int) -> Prompt:
        source, index_in_source = self._opened.order.source_of(index)
        pool, indices = self._opened.train[source]
        return pool.prompt(indices[index_in_source])

    def first_prompts(self, count: int) -> list[Prompt]:
        """Return the first `count` training prompts of each source, in the order of the data.

        A stream gives those of its first block, which were stored when it was opened. It is neither read nor moved.
        """
        train = self._opened.train
        prompts = []
        for pool, indices in train:
            prompts += [pool.prompt(index) for index in indices[:count]]
        return _with_columns_of(train, prompts)

    def held_out(self, stage: Literal["validate", "test", "predict"]) -> list[Prompt]:
        """Return the prompts of a stage, in the order of the data.

        Prediction takes the test prompts, or else the validation prompts, or else the training prompts.
        """
        opened = self._opened
        stages = {"validate": opened.validate, "test": opened.test}
        stages["predict"] = opened.test or opened.validate or opened.train
        require_choice("stage", stage, stages)
        subsets = stages[stage]
        labels = labels_of([subset.pool.source for subset in subsets])
        rows = []
        for (pool, indices), label in zip(subsets, labels, strict=True):
            rows += [(pool, index, label) for index in indices]
        if stage == "validate" and self.max_val_prompts is not None:
            # We do not take the first ones, because files are often sorted by subject or difficulty.
            sample = permutation(len(rows), "validation")[: self.max_val_prompts]
            rows = [rows[position] for position in np.sort(sample)]
        prompts = []
        for pool, index, label in rows:
            prompt = pool.prompt(index)
            prompts.append(replace(prompt, source=prompt.source or label))
        return _with_columns_of(opened.train + subsets, prompts)

    def render(
        self,
        rows: Sequence[Any],
        tokenizer: Any,
        *,
        room: int | None,
        tasks: Tasks | None = None,
        processor: Processor | None = None,
    ) -> list[Prompt]:
        """Return one prompt for each string, list of messages or dict, formatted as the training prompts are."""
        require(not isinstance(rows, str | dict | int | None), "Pass a list of prompts, even for a single one.")
        prompt_format = PromptFormat.of(self.format_settings())
        processor = processor or self._processor
        overlong = self.overlong
        if overlong == "drop":  # The caller needs a prompt for each row.
            overlong = "error"
        limit = LengthLimit.for_prompts(room, self.max_prompt_tokens, overlong)
        tokeniser = PromptTokeniser(Formatter(tokenizer, prompt_format, processor), limit)
        columns = self._columns(tokeniser.formatter, tasks or self._tasks)
        parser = RowParser(replace(columns, guard_answer=False))
        prompts = []
        for index, row in enumerate(rows):
            location = ("the prompts", "index", index)
            record = read_row(parser, location, row)
            try:
                prompts.append(tokeniser.prompt(record))
            except UsageError as error:
                raise error_at(location, error) from None
        return prompts

    def require_prompts(self) -> None:
        """Raise if there are no prompts to train on."""
        if self._opened.train:
            return
        advice = "set `prompts`"
        if self._tasks and self._tasks.names:
            advice += f", or give each of the tasks {', '.join(self._tasks.names)} an environment"
        raise UsageError(f"There is nothing to train on: {advice}.")

    @property
    def stream(self) -> Streamed[Prompt] | None:
        """The training prompts, if they are a stream."""
        return self._opened.stream

    @property
    def num_prompts(self) -> int:
        """The number of prompts to train on. For a stream, it counts those of the first block."""
        return sum(len(subset.indices) for subset in self._opened.train)

    @property
    def num_held_out(self) -> int:
        """The number of prompts to validate on."""
        count = sum(len(subset.indices) for subset in self._opened.validate)
        return min(count, self.max_val_prompts or count)

    @property
    def has_structured_prompts(self) -> bool:
        """Whether any has tool calls or reasoning, comes from a reply's dialogue, or has a list in its template."""
        return any(subset.pool.is_structured for subset in self._opened.train)

    def prompt_lengths(self) -> tuple[int, int]:
        """Return the tokens of the median training prompt and of the longest. Only a few prompts are tokenised."""
        opened = self._opened
        sample: list[int] = []
        longest = 1
        for pool, indices in opened.train or opened.validate or opened.test:
            sample += [len(pool.prompt(index).ids) for index in _evenly_spaced(indices, _MEASURED_PROMPTS)]
            longest = max(longest, *sample, len(pool.prompt(pool.longest).ids))
        return statistics.median_high(sample or [1]), longest

    def fingerprint(self) -> str:
        """Return a digest of the training prompts, their answers, weights and formatting, wherever they are stored."""
        return self._fingerprint(self.chat)

    def column_digests(self) -> list[dict[str, str]]:
        """Return a digest of each column of each training source, because rewards may read any of them."""
        return [subset.pool.column_digests for subset in self._opened.train]

    def column_names(self) -> list[str]:
        """Return the names of the columns that rewards get for the training prompts."""
        return list(_blank_columns(self._opened.train))

    def describe_prompts(self) -> dict[str, str]:
        """Return a few words on the prompts, by which a resumed run can say what has changed."""
        opened = self._opened
        val_digest = digest_of((f"{len(indices)} of {pool.digest}" for pool, indices in opened.validate), size=4)
        cuts = []
        for pool, _ in opened.train:
            cuts += [f"{count} {cause}" for cause, count in pool.stats.counts.items() if cause.startswith("cut to")]
        return {
            "prompts": f"{self.num_prompts} with the digest {self.fingerprint()[:8]}",
            "val_prompts": f"{self.num_held_out} with the digest {val_digest}",
            "overlong prompts": ", ".join(cuts) or "none",
        }

    @property
    def _opened(self) -> "_Opened":
        if self._loaded is None:
            raise RuntimeError("Call `open(tokenizer, room=...)` before asking for prompts.")
        return self._loaded

    def _read_training_prompts(self, tokeniser: PromptTokeniser) -> tuple[Streamed[Prompt] | None, list[PromptPool]]:
        """Return the stream, if the prompts are one, and the pools. A stream's only pool is its first usable block."""
        pools: list[PromptPool] = []

        def read_block(block: Source) -> list[Prompt]:
            pool = self._read_source(block, "train", tokeniser)
            _report(pool, "train", self._tasks)
            if len(pool) and not pools:
                pools.append(pool)
            return _with_columns_of(_kept_prompts([pool]), [pool.prompt(index) for index in range(len(pool))])

        stream = self._open_stream(self.prompts, read_block)
        if stream:
            return stream, pools
        data: object = self.prompts
        if data is None and self._tasks:
            data = self._tasks.blank_rows() or None
        pools = self._read(data, "train", tokeniser)
        if self._tasks and pools:
            _warn_of_untrained_tasks(self._tasks, pools)
        return None, pools

    def _read(self, data: object, stage: str, tokeniser: PromptTokeniser) -> list[PromptPool]:
        """Return a pool for each source of the data."""
        if data is None:
            return []
        if isinstance(data, int):
            data = self._blank_rows(data, stage)
        pools = [self._read_source(source, stage, tokeniser) for source in as_sources(data)]
        for pool in pools:
            _report(pool, stage, self._tasks)
        return pools

    def _read_source(self, source: Source, stage: str, tokeniser: PromptTokeniser) -> PromptPool:
        columns = self._columns(tokeniser.formatter, self._tasks)
        val_share = self.val_share if stage == "train" else 0.0
        return PromptPool(
            source,
            stage,
            columns,
            tokeniser,
            min_chars=self.min_prompt_chars,
            val_share=val_share,
            code_tasks=self._code_tasks,
        )

    def _blank_rows(self, count: int, stage: str) -> list[dict[str, str]]:
        """Return `count` rows whose prompts the environments will write. The tasks take turns."""
        rows: list[dict[str, str]] = []
        if self._tasks:
            rows = self._tasks.blank_rows()
        require(rows, f"To {stage} on {count} tasks, the module needs an `environment_factory` that supplies them.")
        require_count("val_prompts" if stage == "validate" else "test_prompts", count)
        return list(islice(cycle(rows), count))

    def _columns(self, formatter: Formatter, tasks: Tasks | None) -> Columns:
        prompt_format = formatter.prompt_format
        assign_task = None
        if tasks:
            tasks.require_format_reaches_agent(prompt_format)
            assign_task = tasks.assign
        is_code_task = None
        if self._code_tasks:
            is_code_task = partial(self._code_tasks.needs_chat, formatter)
        columns = prompt_format.columns(formatter.processor, assign_task)
        return replace(columns, reward_columns=self._reward_columns, is_code_task=is_code_task)

    def _fingerprint(self, chat: bool | None) -> str:
        """Return the fingerprint that the prompts would have with this value of `chat`."""
        wording = [self.system_prompt, self.prefill, chat, self.chat_template, self.chat_template_kwargs or {}]
        texts = [json.dumps(wording, sort_keys=True, default=_variable_text)]
        for pool, indices in self._opened.train:
            texts.append(f"{len(indices)} of {pool.digest}, weight {float(pool.source.weight or 0)}")
        return digest_of(texts)

    def _is_all_chat(self) -> bool:
        pools = self._formatted_pools()
        return bool(pools) and all(self._opened.formatter.uses_chat(pool.record(0)) for pool in pools)

    def _formatted_sources(self) -> list[Source]:
        return [pool.source for pool in self._formatted_pools()]

    def _formatted_pools(self) -> list[PromptPool]:
        """Return the pools that show how the model is prompted: those for training, or else held-out ones."""
        if self._loaded is None:
            return []
        return [subset.pool for subset in self._loaded.train or self._loaded.validate or self._loaded.test]


class PromptBatch:
    """Held-out prompts. It is a plain class, so that Lightning does not search their columns for tensors to move.

    Attributes:
        start: The place of its first prompt among all those of its stage.
    """

    def __init__(self, prompts: list[Prompt], start: int) -> None:
        self.prompts = prompts
        self.start = start

    def __len__(self) -> int:
        return len(self.prompts)


class Order:
    """Says which training prompt comes at each position of the run.

    A lane is an endless series of passes over some prompts. Without weights, all sources are joined in lane 0. With
    weights, each source is a lane that serves its share of the positions. A prompt's index counts through all sources.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], *, shuffle: bool) -> None:
        self.sizes = sizes
        self.shuffle = shuffle
        self._starts = [0, *accumulate(sizes)]
        exact = [Fraction(str(weight)) for weight in weights]
        # Each source takes its share of the positions that the sources before it leave.
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]
        # For each lane, this caches the seed and the number of its latest pass, and that pass's permutation.
        self._passes: dict[int, tuple[tuple[int, int], np.ndarray]] = {}

    def lane_of(self, position: int) -> tuple[int, int]:
        """Return the lane that serves this position, and how many positions it has served before."""
        for lane, share in enumerate(self._shares):
            # A source's positions are evenly spaced and not random, so that each round has the mixture's proportions.
            served_before = _round_half_up(position * share)
            if _round_half_up((position + 1) * share) > served_before:
                return lane, served_before
            position -= served_before
        return 0, position

    def index_at(self, lane: int, place: int, seed: int) -> int:
        """Return the index of the prompt that follows `place` others in a lane."""
        size = self.sizes[lane] if self._shares else self._starts[-1]
        pass_number, offset = divmod(place, size)
        if not self.shuffle:
            return self._starts[lane] + offset
        key = (seed, pass_number)
        if lane not in self._passes or self._passes[lane][0] != key:
            self._passes[lane] = (key, permutation(size, seed, "prompts", lane, pass_number))
        _, order = self._passes[lane]
        return self._starts[lane] + int(order[offset])

    def source_of(self, index: int) -> tuple[int, int]:
        """Return the source of the prompt with this index, and the prompt's index in that source."""
        source = bisect_right(self._starts, index) - 1
        return source, index - self._starts[source]


class _Subset(NamedTuple):
    """Some of a pool's prompts, by their indices."""

    pool: PromptPool
    indices: np.ndarray


@dataclass
class _Opened:
    """What `open` has read. If there is a `stream`, `train` holds its first usable block."""

    inputs: tuple[object, ...]
    room: int | None
    formatter: Formatter
    order: Order
    train: list[_Subset]
    validate: list[_Subset]
    test: list[_Subset]
    stream: Streamed[Prompt] | None
    is_whole: bool  # It is false if only the test prompts have been read.

    def was_opened_with(self, inputs: tuple[object, ...], room: int | None) -> bool:
        return room == self.room and all(new is old for new, old in zip(inputs, self.inputs, strict=True))

    @cached_property
    def sorted_lengths(self) -> list[list[int]]:
        """For each source, the lengths in characters of some evenly spaced training prompts."""
        if self.stream:
            return [sorted(len(prompt.text) for prompt in self.stream.first_items)]
        by_source = []
        for pool, indices in self.train:
            by_source.append(sorted(pool.lengths[index] for index in _evenly_spaced(indices, _RANKED_LENGTHS)))
        return by_source


def formatter_of(prompt_format: Mapping[str, Any], tokenizer: Tokenizer) -> Formatter:
    """Return the formatter that the result of a `format_settings()` describes."""
    return Formatter(tokenizer, PromptFormat.of(prompt_format))


def end_of_turn(prompt_format: Mapping[str, Any], tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens with which the chat template of a `format_settings()` ends the assistant's turn."""
    return formatter_of(prompt_format, tokenizer).stop_ids()


def was_raw_format(data: object, settings: Mapping[str, Any]) -> bool:
    """Return whether commit 71a96b9, in which a `template` was a raw format, read this data without a chat template."""
    if settings["chat"] or settings["system_prompt"] or settings["chat_template"]:
        return False
    if settings["template"]:
        return True
    return data is not None and all(source.template for source in as_sources(data))


def _round_half_up(value: Fraction) -> int:
    return int(value + Fraction(1, 2))


def _evenly_spaced(indices: np.ndarray, count: int) -> np.ndarray:
    """Return at least `count` of the indices and less than twice as many, or all if there are fewer."""
    return indices[:: max(1, len(indices) // count)]


def _decile_of(length: int, sorted_lengths: list[int]) -> int:
    """Return the tenth of the lengths in which this one lies. Equal lengths all have the rank of their middle one."""
    rank = (bisect_left(sorted_lengths, length) + bisect_right(sorted_lengths, length)) // 2
    return min(9, 10 * rank // len(sorted_lengths))


def _key_of_contents(prompt: Prompt) -> int:
    """Return a hash of a prompt. A stream's rows have no index, since each pass may bring them in another order."""
    images = [placed.image.digest for placed in prompt.images]
    return derive_seed(ascii((prompt.ids, images, stable(prompt.columns))))


def _variable_text(value: object) -> str:
    """Return the text of a template's variable that JSON cannot hold, in a form that is the same in every process."""
    if isinstance(value, Set):
        return str(sorted(map(str, value)))
    return re.sub(" at 0x[0-9a-fA-F]+", "", str(value))  # A function, such as a tool, prints its address.


def _kept_prompts(pools: list[PromptPool]) -> list[_Subset]:
    return [_Subset(pool, pool.kept) for pool in pools]


def _with_columns_of(subsets: list[_Subset], prompts: list[Prompt]) -> list[Prompt]:
    """Give each prompt None for the columns that only other rows have, so a reward's keywords are always the same."""
    blank = _blank_columns(subsets)
    return [replace(prompt, columns={**blank, **prompt.columns}) for prompt in prompts]


def _blank_columns(subsets: list[_Subset]) -> dict[str, None]:
    blank: dict[str, None] = {}
    for subset in subsets:
        blank |= subset.pool.columns
    return blank


def _warn_of_untrained_tasks(tasks: Tasks, pools: list[PromptPool]) -> None:
    untrained = set(tasks.names).difference(*(pool.tasks for pool in pools))
    if untrained:
        rank_zero_warn(
            f"No row of `prompts` has the task {', '.join(sorted(untrained))}, so it is not trained. If its "
            "environment writes the prompts, add a source such as `Source([{}], label=the_task, weight=1)`."
        )


def _report(pool: PromptPool, stage: str, tasks: Tasks | None) -> None:
    if pool.needs_report:
        rank_zero_info(_summary(pool, stage, has_agent=tasks is not None and tasks.agent is not None))


def _summary(pool: PromptPool, stage: str, *, has_agent: bool) -> str:
    """Return the log's line on a source: its counts, its schemas, and the text of its first prompt."""
    if has_agent and len(pool) and not pool.record(0).prompt:
        return f"The agent writes the prompts to {stage} on."
    text = ""
    if len(pool):
        text = pool.prompt(pool.kept[0]).text
        if not pool.record(0).prompt:
            return f"The environment writes the prompts to {stage} on, which it puts in {text[-400:]!r}"
    if len(text) > 400:
        text = f"{text[:200]} [...] {text[-200:]}"
    parts = [f"{len(pool.kept):,} prompts to {stage} on from {pool.source.name}, schema {' and '.join(pool.schemas)}"]
    if len(pool.held_out):
        parts.append(f"{len(pool.held_out):,} more held out for validation")
    parts += pool.stats.notes()
    if has_agent:  # It writes its own requests, so the policy never reads this text.
        return "; ".join(parts) + "."
    return "; ".join(parts) + f". The first reads {text!r}"
