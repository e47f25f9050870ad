"""Prompts from users' own data, in an order that a seed and a cursor fix."""

import hashlib
import json
import statistics
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any, Literal, Protocol, cast

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import Dataset

from lit_rlhf.chat.template import template_text
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count, require_number
from lit_rlhf.core.seeds import permutation
from lit_rlhf.data.streamed import Streamed
from lit_rlhf.formats.rows import error_at, ignored_names
from lit_rlhf.formats.sources import Source, as_sources, labels_of
from lit_rlhf.formats.streams import Block
from lit_rlhf.formats.templates import placeholders
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.formatting import Formatter, LengthLimit
from lit_rlhf.reading.pools import PromptPool
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import RowParser, read_row, training_stream
from lit_rlhf.reading.schemas import Columns
from lit_rlhf.types import Prompt, Tokenizer


class Order:
    """Without weights the sources are one list. With them each source makes its own passes, at its own pace."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, *, shuffle: bool) -> None:
        self.sizes, self.shuffle = sizes, shuffle
        self._starts = [0, *accumulate(sizes)]
        exact = [Fraction(str(weight)) for weight in weights or ()]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]  # of what earlier ones leave
        self._passes: dict[int, tuple[tuple[int, int], np.ndarray]] = {}

    def at(self, position: int, seed: int) -> tuple[int, int]:
        """The source, and the index in it, of the stream's prompt at `position`."""
        for source, share in enumerate(self._shares):
            # Evenly spaced rather than drawn at random, so that each round has the mixture's proportions.
            before, after = (int(count * share + Fraction(1, 2)) for count in (position, position + 1))
            if after > before:
                return source, self._index(source, self.sizes[source], before, seed)
            position -= before
        index = self._index(0, self._starts[-1], position, seed)
        source = bisect_right(self._starts, index) - 1
        return source, index - self._starts[source]

    def _index(self, stream: int, size: int, position: int, seed: int) -> int:
        number, offset = divmod(position, size)
        if not self.shuffle:
            return offset
        if stream not in self._passes or self._passes[stream][0] != (seed, number):
            self._passes[stream] = (seed, number), permutation(size, seed, "prompts", stream, number)
        return int(self._passes[stream][1][offset])


# Plain `dict`: under `dict[str, Any]`, jsonargparse would read a row's "007" again, as a number.
# `Path` stops it from loading a data file as a nested config, and comes last because it would print anything.
Data = str | Source | list[Source] | list[str | dict | list[dict]] | Dataset | Path
HeldOut = int | Data  # a number counts the tasks that an environment supplies
_Part = tuple[PromptPool, np.ndarray]  # some of a pool's prompts, by index
_MEASURED_PROMPTS = 32  # of each source


class TaskTable(Protocol):
    """What the rows get from the module's tools and environments."""

    @property
    def names(self) -> list[str]: ...

    def assign(self, record: Record, label: str) -> Record: ...

    def blank_rows(self) -> list[dict[str, str]]: ...


@dataclass
class _Opened:
    inputs: tuple[Any, ...]
    length_limit: LengthLimit
    order: Order
    train: list[_Part]
    validate: list[_Part]
    test: list[_Part]
    stream: Streamed[Prompt] | None  # with one, `train` is its first block


class PromptDataModule(LightningDataModule):
    """Reads prompts, formats them for a tokenizer and hands them out in a reproducible order.

    Args:
        prompts: A file, folder, glob or hub id; a list of strings or dicts; a dataset or stream; a `Source`; or a
            list of sources to mix. An environment that writes the prompts needs none.
        val_prompts: Prompts to validate on, in any of the same forms; or how many tasks the environment is to supply.
        test_prompts: Prompts to test and predict on, in any of the forms of `val_prompts`.
        val_share: The share of `prompts` to hold out for validation, in place of `val_prompts`.
        max_val_prompts: Validate on at most this many prompts, always the same ones.
        shuffle: Draw each pass over the prompts in a new order.
        prompt_column: The prompt's column, by name or by position from 0, if it is not recognised.
        answer_column: The column whose final answer rewards get as `ground_truth`, if it is not recognised.
        template: Text in which {prompt} stands for the prompt, and any column's name in braces for its value.
        system_prompt: Opens every prompt that has no system message of its own.
        prefill: The start of every reply, such as `<think>`.
        chat: Whether to apply the chat template. By default it applies to messages, questions, problems and
            instructions, and wherever there is a system prompt or a `chat_template`. Set it to false if `template` is
            a raw format, such as "### Human: {prompt}".
        chat_template: A Jinja template to use in place of the tokenizer's, or `chatml_tools` for ours.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.
        min_prompt_chars: Drop prompts with fewer characters than this.
        max_prompt_tokens: The longest prompt, templates included. The model's context sets a limit as well.
        overlong: What to do with a longer prompt: stop with an error, drop it, or cut it from the left.
        ignore: Columns, fields of messages and types of parts that the model is not meant to see.
    """

    def __init__(
        self,
        prompts: Data | None = None,
        *,
        val_prompts: HeldOut | None = None,
        test_prompts: HeldOut | None = None,
        val_share: float = 0.0,
        max_val_prompts: int | None = None,
        shuffle: bool = True,
        prompt_column: int | str | None = None,
        answer_column: int | str | None = None,
        # No text is `str | None`: jsonargparse reads "### Human: ..." as a YAML comment, and would pass None.
        template: str = "",
        system_prompt: str = "",
        prefill: str = "",
        chat: bool | None = None,
        chat_template: str = "",
        chat_template_kwargs: dict[str, Any] | None = None,
        min_prompt_chars: int = 0,
        max_prompt_tokens: int | None = None,
        overlong: Literal["error", "drop", "cut"] = "error",
        ignore: list[str] | None = None,
    ) -> None:
        super().__init__()
        require_number("val_share", val_share, at_most=1)
        require(val_share < 1, "`val_share` must be below 1, to leave prompts to train on.")
        require_count("min_prompt_chars", min_prompt_chars, minimum=0)
        require_choice("overlong", overlong, ("error", "drop", "cut"))
        for name, count in (("max_val_prompts", max_val_prompts), ("max_prompt_tokens", max_prompt_tokens)):
            if count is not None:
                require_count(name, count)
        require(not template or placeholders(template), "`template` must hold {prompt} or a column in braces.")
        chat_template = template_text(chat_template)
        require(not (chat is False and chat_template), "`chat_template` has no effect when `chat` is false.")
        self.prompts, self.val_prompts, self.test_prompts = prompts, val_prompts, test_prompts
        self.val_share, self.max_val_prompts, self.shuffle = val_share, max_val_prompts, shuffle
        self.prompt_column, self.answer_column, self.template = prompt_column, answer_column, template or ""
        self.system_prompt, self.prefill = system_prompt or "", prefill or ""
        self.chat, self.chat_template, self.chat_template_kwargs = chat, chat_template or "", chat_template_kwargs
        self.min_prompt_chars, self.max_prompt_tokens, self.overlong = min_prompt_chars, max_prompt_tokens, overlong
        self.ignore = sorted(ignored_names(ignore))
        self._loaded: _Opened | None = None
        self._tasks: TaskTable | None = None
        self._processor: Processor | None = None
        self._reward_columns: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": None, "_tasks": None, "_processor": None}  # temporary files do not travel

    def open(
        self,
        tokenizer: Any,
        *,
        room: int | None,
        tasks: TaskTable | None = None,
        processor: Processor | None = None,
        reward_columns: Collection[str] = (),
    ) -> None:
        """Read and check every source.

        `room` is the most tokens that the model's context leaves for a prompt. `reward_columns` are those that a
        reward names, and which need not reach the model.
        """
        self._reward_columns = frozenset(reward_columns)
        self._tasks, self._processor = tasks or None, processor
        inputs = (tokenizer, processor, self._tasks, self.prompts, self.val_prompts, self.test_prompts)
        last = self._loaded
        if last and last.length_limit.room == room and all(a is b for a, b in zip(inputs, last.inputs, strict=True)):
            return
        require(not self.val_share or self.val_prompts is None, "Set `val_share` or `val_prompts`, not both.")
        length_limit = self._length_limit(tokenizer, processor, room, self.chat, self.overlong)
        stream, pools = self._stream(length_limit)
        prompts = (tasks.blank_rows() or None) if tasks and self.prompts is None else self.prompts
        pools = pools or self._read(prompts, "train", length_limit)
        train = [(pool, pool.kept) for pool in pools]
        if tasks and pools and not stream and (unplayed := set(tasks.names).difference(*(p.tasks for p in pools))):
            rank_zero_warn(
                f"No row of `prompts` has the task {', '.join(sorted(unplayed))}, so it is not trained. If its "
                "environment writes the prompts, add a source such as `Source([{}], label=the_task, weight=1)`."
            )
        validate = [(pool, pool.held) for pool in pools if len(pool.held)]
        validate += [(pool, pool.kept) for pool in self._read(self.val_prompts, "validate", length_limit)]
        test = [(pool, pool.kept) for pool in self._read(self.test_prompts, "test", length_limit)]
        weights = [pool.source.weight for pool in pools if pool.source.weight is not None]
        order = Order([len(kept) for _, kept in train], weights, shuffle=self.shuffle)
        self._loaded = _Opened(inputs, length_limit, order, train, validate, test, stream)

    def _stream(self, length_limit: LengthLimit) -> tuple[Streamed[Prompt] | None, list[PromptPool]]:
        source = (
            None if self.prompts is None else training_stream(self.prompts, self._columns, val_share=self.val_share)
        )
        first: list[PromptPool] = []

        def convert(block: Source) -> list[Prompt]:
            pool = PromptPool(block, "train", self._columns, length_limit, min_chars=self.min_prompt_chars, val_share=0)
            if cast(Block, block.path).has_news([*pool.stats.counts, *pool.stats.remarks]):
                rank_zero_info(_summary(pool, "train"))
            first.extend([pool] if len(pool) and not first else [])
            return _with_columns_of([(pool, pool.kept)], [pool.prompt(index) for index in range(len(pool))])

        return Streamed(source, convert, shuffle=self.shuffle) if source else None, first

    @property
    def stream(self) -> Streamed[Prompt] | None:
        return self._opened.stream

    @property
    def _columns(self) -> Columns:
        return Columns(
            self.prompt_column, self.answer_column, self.template or None, **self._shared(self._tasks, self._processor)
        )

    def _shared(self, tasks: TaskTable | None, processor: Processor | None) -> dict[str, Any]:
        require(
            not tasks or self.chat is not False, "Tools and environments need a chat template, and `chat` is false."
        )
        return {
            "ignore": frozenset(self.ignore),
            "assign_task": tasks.assign if tasks else None,
            "processor": processor,
            "is_chat_settled": self.chat is not None or bool(self.chat_template or self.system_prompt or tasks),
            "reward_columns": self._reward_columns,
        }

    def first_prompts(self, count: int) -> list[Prompt]:
        """Of each source to train on, in the order of the data."""
        return [pool.prompt(index) for pool, kept in self._opened.train for index in kept[:count]]

    def prompt_lengths(self) -> tuple[int, int]:
        """Return the tokens of the median training prompt and of the longest. Only a few prompts are tokenised."""
        opened = self._opened
        sample: list[int] = []
        longest = 1
        for pool, indices in opened.train or opened.validate or opened.test:
            evenly_spaced = indices[:: max(1, len(indices) // _MEASURED_PROMPTS)]
            sample += [len(pool.prompt(index).ids) for index in evenly_spaced]
            longest = max(longest, *sample, len(pool.prompt(pool.longest).ids))
        return statistics.median_high(sample or [1]), longest

    @property
    def num_held_out(self) -> int:
        """The number of prompts to validate on."""
        count = sum(len(indices) for _, indices in self._opened.validate)
        return min(count, self.max_val_prompts or count)

    def require_prompts(self) -> None:
        names = self._tasks.names if self._tasks else []
        otherwise = f", or give each of the tasks {', '.join(names)} an environment" * bool(names)
        require(self._opened.train, f"There is nothing to train on: set `prompts`{otherwise}.")

    def take(self, count: int, *, cursor: int, seed: int) -> tuple[list[Prompt], int]:
        """The `count` training prompts from `cursor` on, and the cursor after them."""
        train, order = self._opened.train, self._opened.order
        self.require_prompts()
        if self.stream:
            return _with_columns_of(train, self.stream.take(cursor, count, seed)), cursor + count
        drawn = (order.at(position, seed) for position in range(cursor, cursor + count))
        prompts = [train[source][0].prompt(train[source][1][index]) for source, index in drawn]
        return _with_columns_of(train, prompts), cursor + count

    def held_out(self, stage: Literal["validate", "test", "predict"]) -> list[Prompt]:
        """The prompts of a stage, in the order of the data. Prediction takes test, validation or training prompts."""
        opened = self._opened
        stages = {"validate": opened.validate, "test": opened.test}
        stages["predict"] = opened.test or opened.validate or opened.train
        require_choice("stage", stage, stages)
        labels = labels_of([pool.source for pool, _ in stages[stage]])
        rows = [
            (pool, index, label) for (pool, kept), label in zip(stages[stage], labels, strict=True) for index in kept
        ]
        if stage == "validate" and self.max_val_prompts is not None:
            # Not the first ones: files are often sorted by subject or difficulty.
            rows = [rows[at] for at in np.sort(permutation(len(rows), "validation")[: self.max_val_prompts])]
        prompts = [replace(p := pool.prompt(index), source=p.source or label) for pool, index, label in rows]
        return _with_columns_of(opened.train + stages[stage], prompts)

    @property
    def num_prompts(self) -> int:
        """The number of prompts to train on. Of a stream, those of its first block."""
        return sum(len(indices) for _, indices in self._opened.train)

    @property
    def num_dropped(self) -> int:
        """The number of rows of `prompts` that were dropped as empty, too short, too long or deleted."""
        return sum(pool.stats.num_dropped for pool, _ in self._opened.train)

    @property
    def has_structured_prompts(self) -> bool:
        """Whether any has tool calls or reasoning, comes from a reply's dialogue, or has a list in its template."""
        return any(pool.is_structured for pool, _ in self._opened.train)

    def fingerprint(self) -> str:
        """A digest of the training prompts, their answers, weights and formatting, wherever they are stored."""
        return self._fingerprint(self.chat)

    def _fingerprint(self, chat: bool | None) -> str:
        wording = [self.system_prompt, self.prefill, chat, self.chat_template, self.chat_template_kwargs or {}]
        digest = hashlib.blake2b(json.dumps(wording, sort_keys=True, default=str).encode(), digest_size=16)
        for pool, indices in self._opened.train:
            digest.update(f"{len(indices)} of {pool.digest}, weight {float(pool.source.weight or 0)}".encode())
        return digest.hexdigest()

    def describe_prompts(self) -> dict[str, str]:
        """Return a few words on the prompts, by which a resumed run can say what has changed."""
        opened = self._opened
        cut = [(cause, count) for pool, _ in opened.train for cause, count in pool.stats.counts.items()]
        held_out = hashlib.blake2b(digest_size=4)
        for pool, indices in opened.validate:
            held_out.update(f"{len(indices)} of {pool.digest}".encode())
        return {
            "prompts": f"{self.num_prompts} with the digest {self.fingerprint()[:8]}",
            "val_prompts": f"{self.num_held_out} with the digest {held_out.hexdigest()}",
            "overlong prompts": ", ".join(f"{n} {cause}" for cause, n in cut if cause.startswith("cut to")) or "none",
        }

    def column_digests(self) -> list[dict[str, str]]:
        """Of each training source, by column: rewards may read any of them."""
        return [pool.column_digests for pool, _ in self._opened.train]

    def render(
        self,
        rows: Sequence[Any],
        tokenizer: Any,
        *,
        room: int | None,
        tasks: TaskTable | None = None,
        processor: Processor | None = None,
    ) -> list[Prompt]:
        """One prompt for each string, list of messages or dict, formatted as the training prompts are."""
        require(not isinstance(rows, str | dict | int | None), "Pass a list of prompts, even for a single one.")
        # The caller needs a prompt for each row, so none can be dropped.
        overlong = "cut" if self.overlong == "cut" else "error"
        settings = self.format_settings()
        processor = processor or self._processor
        length_limit = self._length_limit(tokenizer, processor, room, settings["chat"], overlong)
        shared = self._shared(tasks or self._tasks, processor)
        parser = RowParser(
            Columns(self.prompt_column, None, settings["template"] or None, guard_answer=False, **shared)
        )
        prompts = []
        for index, row in enumerate(rows):
            location = ("the prompts", "index", index)
            record = read_row(parser, location, row)
            try:
                prompts.append(length_limit.prompt(record))
            except UsageError as error:
                raise error_at(location, error) from None
        return [prompt for prompt in prompts if prompt is not None]

    def format_settings(self) -> dict[str, Any]:
        """Plain arguments for a data module whose `render` formats prompts as this one does."""
        names = "prompt_column template system_prompt prefill chat chat_template chat_template_kwargs"
        settings = {name: getattr(self, name) for name in [*names.split(), "max_prompt_tokens", "overlong", "ignore"]}
        if self._loaded and (pools := [pool for pool, _ in self._loaded.train or self._loaded.validate]):
            # A model must be asked the way it was trained, even by a bare string.
            if all(self._loaded.length_limit.formatter.uses_chat(pool.record(0)) for pool in pools):
                settings["chat"] = True
            if len({pool.source.template for pool in pools}) == 1:
                settings["template"] = pools[0].source.template or self.template
        return settings

    @property
    def _opened(self) -> _Opened:
        if self._loaded is None:
            raise RuntimeError("Call `open(tokenizer, room=...)` before asking for prompts.")
        return self._loaded

    def _length_limit(
        self, tokenizer: Any, processor: Processor | None, room: int | None, chat: bool | None, overlong: str
    ) -> LengthLimit:
        options = dict(self.chat_template_kwargs or {})
        formatter = Formatter(
            tokenizer,
            self.system_prompt,
            self.prefill,
            chat,
            self.chat_template,
            options,
            frozenset(self.ignore),
            processor,
        )
        return LengthLimit(formatter, room=room, max_prompt_tokens=self.max_prompt_tokens, overlong=overlong)

    def _read(self, data: Any, stage: str, length_limit: LengthLimit) -> list[PromptPool]:
        if data is None:
            return []
        if isinstance(data, int):
            blank = self._tasks.blank_rows() if self._tasks else []
            require(blank, f"To {stage} on {data} tasks, the module needs an `environment_factory` that supplies them.")
            require_count("val_prompts" if stage == "validate" else "test_prompts", data)
            data = list(islice(cycle(blank), data))
        options: dict[str, Any] = {"min_chars": self.min_prompt_chars, "val_share": self.val_share * (stage == "train")}
        pools = [PromptPool(source, stage, self._columns, length_limit, **options) for source in as_sources(data)]
        for pool in pools:
            rank_zero_info(_summary(pool, stage))
        return pools


def _with_columns_of(parts: list[_Part], prompts: list[Prompt]) -> list[Prompt]:
    """None for each column that only other rows have, so that a reward's keywords do not depend on the draw."""
    blank = {name: None for pool, _ in parts for name in pool.columns}
    return [replace(prompt, columns={**blank, **prompt.columns}) for prompt in prompts]


def _summary(pool: PromptPool, stage: str) -> str:
    text = pool.prompt(pool.kept[0]).text if len(pool) else ""
    if len(pool) and not pool.record(0).prompt:
        return f"The environment writes the prompts to {stage} on, which it puts in {text[-400:]!r}"
    shown = text if len(text) <= 400 else f"{text[:200]} [...] {text[-200:]}"
    head = f"{len(pool.kept):,} prompts to {stage} on from {pool.source.name}, schema {' and '.join(pool.schemas)}"
    held = [f"{len(pool.held):,} more held out for validation"] if len(pool.held) else []
    return "; ".join([head, *held, *pool.stats.notes()]) + f". The first reads {shown!r}"


def end_of_turn(prompt_format: Mapping[str, Any], tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens with which the chat template of a `format_settings()` ends the assistant's turn."""
    return formatter_of(prompt_format, tokenizer).stop_ids()


def formatter_of(prompt_format: Mapping[str, Any], tokenizer: Tokenizer) -> Formatter:
    """Return the formatter that a `format_settings()` describes."""
    return Formatter(
        tokenizer,
        system_prompt=prompt_format.get("system_prompt") or "",
        prefill=prompt_format.get("prefill") or "",
        chat=prompt_format.get("chat"),
        chat_template=prompt_format.get("chat_template") or "",
        chat_template_kwargs=prompt_format.get("chat_template_kwargs") or {},
    )


def was_raw_format(data: object, settings: Mapping[str, Any]) -> bool:
    """Return whether 71a96b9, in which a `template` was a raw format, read this data without a chat template."""
    is_chat = settings["chat"] or settings["system_prompt"] or settings["chat_template"]
    sources = as_sources(data) if data is not None else []
    return not is_chat and bool(settings["template"] or (sources and all(source.template for source in sources)))
