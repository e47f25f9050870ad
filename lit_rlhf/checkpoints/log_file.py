"""The file format of the round log, which holds each round's samples and scores for `rewind`, `inspect` and `rescore`.

Each call of `fit` writes one file, and only ever appends to it. The file's first line names the format and its version.
Records follow, each a frame with a checksum, and then two zlib streams: JSON, and the round's token ids and log-probs.
A kill can only cut the last record short, and a reader then ends before that record.

The first record is a `FitRecord`. Each round adds a `RoundRecord` before its updates, and its metrics after them.
"""

import base64
import io
import json
import pickle
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypedDict

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import LazyImage, Placed, PlacedImage
from lit_rlhf.core.redaction import SECRET, without_secrets
from lit_rlhf.data.selection import Choices
from lit_rlhf.formats.rows import Location
from lit_rlhf.rollout.round import Round
from lit_rlhf.rollout.stored import (
    RoundReader,
    RoundWriter,
    as_json,
    by_column,
    by_row,
    compacted,
    expanded,
    samples_in,
)

FOLDER = "rounds"
SUFFIX = ".rounds"
FORMAT_VERSION = 1
STATE_KEY = "RoundLog"  # Among its callbacks' states, a checkpoint names the log of the `fit` that saved it.

# The kinds of record: the fit, a round, a round that was sampled in advance and left in the queue, and metrics.
Kind = Literal[b"F", b"R", b"Q", b"M"]

_TITLE = b"lit_rlhf round log, format "
_FRAME = struct.Struct("<cIIII")  # The kind, the round's number, the optimizer step, and the sizes of the two streams.
_CHECKSUM = struct.Struct("<I")
_DICTIONARY_BYTES = 2**14
_QUICK_ABOVE_BYTES = 2**16  # More than this is compressed at zlib's fastest level.
_IMAGES = "images"
_MOST_CHARACTERS_OF_A_COLUMN = 2_000  # A row's tests or documents may take megabytes, and no update reads them.
_CUT = " [the log leaves out the rest]"


class Position(NamedTuple):
    """A place in a run.

    Attributes:
        step: The optimizer steps that have been taken.
        rounds: The rounds that have been handed over for training. The last one may still have steps to take.
    """

    step: int
    rounds: int


class Conditions(TypedDict):
    """What a run had at some round that does not follow from its settings and its samples.

    Attributes:
        cursor: The prompt cursor after the round.
        choices: The prompts that were chosen for it.
        stream: The place in a stream of prompts, as `pack_state` returned it.
        reward_states: Each rank's state of the rewards after the round was scored, as `pack_state` returned it.
        token_budget: The fields of the `TokenBudget`. The size of micro-batches decides the rounding.
        coefficients: The module's options that a callback may set during a run.
        agent_reports: What the agent had reported, or None without an agent.
    """

    cursor: int
    choices: Choices
    stream: str
    reward_states: str | None  # It is None if they were too large.
    token_budget: dict[str, Any]
    coefficients: dict[str, float]
    agent_reports: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class FitRecord:
    """How a call of `fit` began.

    Attributes:
        id: The id by which the lineage of checkpoints knows this `fit`.
        run: The fields of the `RunMetadata` that it began with.
        started: The time at which it began.
        start: Its first `Position`.
        parent: The id of the `fit` that had got there. It is empty if there was none, or if that kept no log.
        checkpoint: The path of the checkpoint that it loaded, if it loaded one.
        working_folder: The folder against which its relative paths were read.
        is_in_a_version: Whether the log lies in the folder of a logger's version. The run may have others beside it.
        round_began: If it took over a round that had steps left, the step at which that round began.
        module, data, trainer: Their settings, which `callbacks/round_log.py` lists.
    """

    id: str
    run: dict[str, Any]
    started: float
    start: tuple[int, int]
    parent: str
    checkpoint: str
    working_folder: str
    is_in_a_version: bool
    round_began: int | None
    module: dict[str, Any]
    data: dict[str, Any]
    trainer: dict[str, Any]
    conditions: Conditions

    @cached_property
    def metadata(self) -> RunMetadata:
        lineage = [(fit_id, step) for fit_id, step in self.run["lineage"]]
        return replace(RunMetadata(**self.run), lineage=lineage)

    @property
    def reward_weights(self) -> dict[str, float]:
        """The weight of each reward, by its name."""
        return {name: reward["weight"] for name, reward in self.module["rewards"]["reward"].items()}


@dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """What the log holds of a round beside its samples.

    Attributes:
        rows: For each sampled group, where its row stands in the data.
        solved: For each sampled completion, whether it passed, or None if nothing judged it.
        advantages: For each episode of the groups that were trained on, the advantage of each role that is in the loss.
    """

    conditions: Conditions
    rows: list[Location | None]
    solved: list[bool | None]
    advantages: list[list[float | None]]


class _Frame(NamedTuple):
    """Says what a record is and where it lies. `step` is that of the run when the record was written."""

    kind: Kind
    number: int
    step: int
    text_bytes: int
    token_bytes: int
    offset: int


# Writing


class LogWriter:
    """Appends to the log of one `fit`.

    Args:
        folder: The folder that gets the file.
        fit: The file's first record.
        keeps_experts: Whether to store the experts of routing replay, which take far more bytes than the tokens.
    """

    def __init__(self, folder: Path, fit: FitRecord, *, keeps_experts: bool) -> None:
        self.path = folder / f"{fit.id}{SUFFIX}"
        self._keeps_experts = keeps_experts
        self._dictionaries: dict[Kind, bytes] = {}
        self._stored_images: set[str] = set()
        with storage.writing(self.path):
            folder.mkdir(parents=True, exist_ok=True)
        self._write(b"%s%d\n" % (_TITLE, FORMAT_VERSION) + self._record(b"F", 0, fit.start[0], vars(fit)))

    def add_round(self, number: int, step: int, round_: Round, record: RoundRecord, *, is_queued: bool = False) -> None:
        """Append round `number`, which counts from 1."""
        values = RoundWriter(self._dump_images, keeps_experts=self._keeps_experts).values_of(round_)
        _withhold_secrets_and_long_columns(values)
        tables, planes = compacted(values)
        choices = record.conditions["choices"]
        conditions = {**record.conditions, "choices": {**choices, "chosen": by_column(choices["chosen"])}}
        stored = {"round": tables, "record": vars(record) | {"conditions": conditions}}
        self._write(self._record(b"Q" if is_queued else b"R", number, step, stored, planes))

    def add_metrics(self, number: int, step: int, metrics: Mapping[str, float]) -> None:
        """Append the metrics that round `number` had logged by this step."""
        shortest = {name: float(str(np.float32(value))) for name, value in metrics.items()}
        self._write(self._record(b"M", number, step, shortest))

    def _record(self, kind: Kind, number: int, step: int, values: object, planes: Sequence[bytes] = ()) -> bytes:
        """Return a record's bytes.

        Its JSON is compressed against that of the first record of its kind, so keys and templates cost almost nothing.
        """
        text = as_json(values, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")
        packed_text = _compress([text], zdict=self._dictionaries.get(kind, b""))
        self._dictionaries.setdefault(kind, _dictionary_of(text))
        packed_tokens = b""
        if planes:
            packed_tokens = _compress(planes, strategy=_strategy_for(planes))
        frame = _FRAME.pack(kind, number, step, len(packed_text), len(packed_tokens))
        return frame + _CHECKSUM.pack(zlib.crc32(frame)) + packed_text + packed_tokens

    def _write(self, data: bytes) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror or error}.") from error

    def _dump_images(self, images: Placed) -> list[Any]:
        """Refer to an image file by its path. Any other image is stored once, in a folder beside the log."""
        stored = []
        for placed in images:
            image = placed.image
            path = ""
            if isinstance(image.source, Path):
                path = str(image.source.absolute())
            elif image.digest not in self._stored_images:
                self._store_image(image)
            stored.append([image.digest, *image.size, path, placed.start, placed.stop])
        return stored

    def _store_image(self, image: LazyImage) -> None:
        target = self.path.parent / _IMAGES / image.digest
        staged = storage.staging_path(target.with_suffix(f".{self.path.stem}"))
        with storage.writing(target, staged):
            if not target.exists():
                target.parent.mkdir(exist_ok=True)
                staged.write_bytes(image.encoded())
                storage.move(staged, target)
        self._stored_images.add(image.digest)


def _withhold_secrets_and_long_columns(values: dict[str, Any]) -> None:
    """Shorten the rows' columns in a round's values, and take the secrets out of those and of errors' messages."""
    for prompt in values["prompts"]:
        if prompt.get("columns"):
            prompt["columns"] = without_secrets({name: _shortened(cell) for name, cell in prompt["columns"].items()})
    for sample in samples_in(values):
        score = sample["score"]
        turns = sample["turns"]
        if score["failures"]:
            score["failures"] = without_secrets(score["failures"])
        if turns and (turns["exceptions"] or turns["fault"]):
            turns |= {name: without_secrets(turns[name]) for name in ("exceptions", "fault")}


def _shortened(cell: object) -> object:
    """Return a column's value in the types of JSON, or the start of its text if it is long."""
    text = cell if isinstance(cell, str) else as_json(cell, ensure_ascii=False)
    if len(text) > _MOST_CHARACTERS_OF_A_COLUMN:
        # A secret that the cut would split is recognised only while it is whole.
        return without_secrets(text[: 2 * _MOST_CHARACTERS_OF_A_COLUMN])[:_MOST_CHARACTERS_OF_A_COLUMN] + _CUT
    return cell if isinstance(cell, str) else json.loads(text)


def is_incomplete(cell: object) -> bool:
    """Return whether the log has left out part of a column's value."""
    return _CUT in str(cell) or SECRET in str(cell)


def _compress(parts: Sequence[bytes], **options: Any) -> bytes:
    """Return one zlib stream, in which each part has Huffman codes of its own."""
    level = 1 if sum(map(len, parts)) > _QUICK_ABOVE_BYTES else 6
    compressor = zlib.compressobj(level, **options)
    blocks = [compressor.compress(part) + compressor.flush(zlib.Z_BLOCK) for part in parts]
    return b"".join(blocks) + compressor.flush()


def _strategy_for(planes: Sequence[bytes]) -> int:
    """Have zlib search for repeats, which prompts have, unless the round is large and nearly all of it was sampled."""
    ids = len(planes[0])
    logprobs = len(planes[-1])
    if ids > _QUICK_ABOVE_BYTES and logprobs > 0.9 * ids:
        return zlib.Z_RLE  # This is over twice as fast.
    return zlib.Z_FILTERED


def _dictionary_of(text: bytes) -> bytes:
    """Return both ends of a record's JSON. Its start has the prompts, and its end has the keys of everything else."""
    if len(text) <= _DICTIONARY_BYTES:
        return text
    return text[: _DICTIONARY_BYTES // 2] + text[-_DICTIONARY_BYTES // 2 :]


def pack_state(state: object) -> str:
    """Return a `state_dict` as text. It may hold whatever a checkpoint may, such as tensors. None becomes ""."""
    if state is None:
        return ""
    file = io.BytesIO()
    torch.save(state, file)
    return base64.b64encode(file.getvalue()).decode()


def unpack_state(text: str, weights_only: bool | None) -> Any:
    """Return what `pack_state` was given. It is read as data only, unless `weights_only` is False."""
    if not text:
        return None
    try:
        return torch.load(io.BytesIO(base64.b64decode(text)), "cpu", weights_only=weights_only is not False)
    except pickle.UnpicklingError as error:
        raise UsageError(
            "The round log holds the state of a reward or a stream that is not plain data, so reading it could run "
            "code. If you trust the run, set `weights_only` to false."
        ) from error


# Reading


class LoggedRound(NamedTuple):
    """A round as the log holds it. `step` is the optimizer step at which it was handed over for training."""

    number: int
    step: int
    samples: RoundReader
    record: RoundRecord


class LoggedMetrics(NamedTuple):
    """What round `number` had logged by the optimizer step `step`."""

    number: int
    step: int
    values: dict[str, float]


class LogReader:
    """The log of one `fit`, as far as it had been written when this was made. Nothing that it names is run.

    Attributes:
        first_steps: For each round that the `fit` took over for training, the optimizer step at which it did.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._frames = self._find_frames(file)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
        self._dictionaries: dict[Kind, bytes] = {}
        self._rounds = {frame.number: frame for frame in self._frames if frame.kind in (b"R", b"Q")}
        self.first_steps = {frame.number: frame.step for frame in self._frames if frame.kind == b"R"}

    @property
    def is_empty(self) -> bool:
        """Whether the `fit` was killed before its first record was complete."""
        return not self._frames

    @cached_property
    def fit(self) -> FitRecord:
        with self.path.open("rb") as file:
            return FitRecord(**self._values(file, self._frames[0]))

    @cached_property
    def metrics(self) -> list[LoggedMetrics]:
        with self.path.open("rb") as file:
            frames = [frame for frame in self._frames if frame.kind == b"M"]
            return [LoggedMetrics(frame.number, frame.step, self._values(file, frame)) for frame in frames]

    @cached_property
    def end(self) -> Position:
        """The furthest position that the `fit` is known to have reached."""
        end = Position(*self.fit.start)
        for frame in self._frames:
            if frame.kind in (b"R", b"M"):
                end = max(end, Position(frame.step, frame.number))
        return end

    def has_samples_of(self, number: int) -> bool:
        """Return whether the log holds a round, if only as one that was left in the queue."""
        return number in self._rounds

    def round(self, number: int, *, with_tokens: bool = True) -> LoggedRound:
        """Return a round. Without its tokens, which is quicker, each list of ids or log-probs has only its length."""
        frame = self._rounds[number]
        with self.path.open("rb") as file:
            stored = self._values(file, frame)
            planes = None
            if with_tokens:
                file.seek(frame.offset + frame.text_bytes)
                planes = self._decompress(file.read(frame.token_bytes), b"", frame)
        samples = RoundReader(expanded(stored["round"], planes), list(self.fit.reward_weights), self._load_images)
        record = RoundRecord(**stored["record"])
        choices = record.conditions["choices"]
        choices["chosen"] = by_row(choices["chosen"])
        return LoggedRound(number, frame.step, samples, record)

    def _find_frames(self, file: IO[bytes]) -> list[_Frame]:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        title = file.readline(len(_TITLE) + 8)
        if len(title) == size and (_TITLE + b"%d" % FORMAT_VERSION).startswith(title):
            return []
        version = re.fullmatch(re.escape(_TITLE) + rb"(\d+)\n", title)
        if version is None:
            raise UsageError(f"{self.path} is not a round log.")
        require(
            int(version[1]) <= FORMAT_VERSION,
            f"{self.path} has format version {int(version[1])}, and this lit_rlhf reads up to {FORMAT_VERSION}: "
            "upgrade lit_rlhf.",
        )
        frames: list[_Frame] = []
        while file.tell() + _FRAME.size + _CHECKSUM.size <= size:
            packed = file.read(_FRAME.size)
            if _CHECKSUM.unpack(file.read(_CHECKSUM.size)) != (zlib.crc32(packed),):
                last = max((frame.number for frame in frames), default=0)
                rank_zero_warn(f"{self.path} is damaged after round {last}. The rest of it is left out.")
                break
            frame = _Frame._make((*_FRAME.unpack(packed), file.tell()))
            if file.seek(frame.offset + frame.text_bytes + frame.token_bytes) <= size:
                frames.append(frame)
        return frames

    def _values(self, file: IO[bytes], frame: _Frame) -> Any:
        return json.loads(self._text(file, frame).decode("utf-8", "surrogatepass"))

    def _text(self, file: IO[bytes], frame: _Frame) -> bytes:
        first = next(each for each in self._frames if each.kind == frame.kind)
        dictionary = b""
        if frame is not first:
            if frame.kind not in self._dictionaries:
                self._dictionaries[frame.kind] = _dictionary_of(self._text(file, first))
            dictionary = self._dictionaries[frame.kind]
        file.seek(frame.offset)
        return self._decompress(file.read(frame.text_bytes), dictionary, frame)

    def _decompress(self, packed: bytes, dictionary: bytes, frame: _Frame) -> bytes:
        """Return a stream's bytes. zlib checks them against a checksum at the stream's end."""
        damaged = f"{self.path} is damaged in round {frame.number}."
        decompressor = zlib.decompressobj(zdict=dictionary)
        try:
            data = decompressor.decompress(packed)
        except zlib.error as error:
            raise UsageError(damaged) from error
        require(decompressor.eof, damaged)
        return data

    def _load_images(self, stored: Sequence[Any]) -> Placed:
        images = []
        for digest, width, height, path, start, stop in stored:
            require(re.fullmatch("[0-9a-f]+", digest), f"{self.path} is damaged: it names the image {digest!r}.")
            source: Any = Path(path)
            if not path:
                source = _StoredImage(self.path.parent / _IMAGES / digest)
            images.append(PlacedImage(LazyImage(digest, (width, height), source), start, stop))
        return tuple(images)


@dataclass(frozen=True)
class _StoredImage:
    """Reads an image that the log has stored."""

    path: Path

    def __call__(self) -> bytes:
        require(self.path.is_file(), f"The round log's image {self.path} is missing.")
        return self.path.read_bytes()
