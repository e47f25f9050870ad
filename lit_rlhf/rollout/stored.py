"""Rounds as JSON, for a checkpoint or the round log. A value that JSON cannot hold becomes text."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from lit_rlhf.core.images import Placed, dump_images, load_images
from lit_rlhf.experience import joined_lists
from lit_rlhf.generation.backends import Recording
from lit_rlhf.models.routing import experts_as_text, experts_from_text
from lit_rlhf.rollout.round import Group, Round, Runs, as_runs, from_runs
from lit_rlhf.types import Episode, Prompt, Sample, Score, TokenSequence, Turns

DumpImages = Callable[[Placed], list[Any]]
LoadImages = Callable[[Sequence[Any]], Placed]
_Place = tuple[Any, str | int]  # A dict or a list in a round's values, and the key of a list of numbers in it.

_PROMPT_FIELDS = [field.name for field in fields(Prompt)]  # A subclass's further fields are not stored.
_EPISODE_FIELDS = [field.name for field in fields(Episode)]


def dump_round(round_: Round) -> str:
    return as_json(RoundWriter().values_of(round_))


def load_round(text: str, reward_names: Sequence[str]) -> Round:
    """Return the round with the totals that it had. A reward that the run has gained since then has no score in it."""
    return RoundReader(json.loads(text), reward_names).round()


def dump_recording(recording: Recording) -> str:
    writer = RoundWriter()
    return as_json({digest: writer.dump_episode(turn) for digest, turn in recording.items()})


def load_recording(text: str) -> Recording:
    return {int(digest): _load_episode(turn, load_images) for digest, turn in json.loads(text).items()}


class RoundWriter:
    """Turns one round into plain values. It stores each row once, though every episode with turns has its own `Prompt`.

    Args:
        dump: Returns the plain values that stand for some images.
        keeps_experts: Whether to store the experts that were recorded for routing replay.
    """

    def __init__(self, dump: DumpImages = dump_images, *, keeps_experts: bool = True) -> None:
        self._dump = dump
        self._keeps_experts = keeps_experts
        self._prompts: list[dict[str, Any]] = []
        self._prompts_by_row: dict[int, list[tuple[int, Prompt]]] = {}  # By the identity of the row's columns.

    def values_of(self, round_: Round) -> dict[str, Any]:
        """Return the round's values. "kept" lists the groups to train on, by their places in "sampled" and "edited"."""
        places = {id(group): place for place, group in enumerate(round_.sampled)}
        edited = [group for group in round_.groups if id(group) not in places]  # An override of `collect` made these.
        places |= {id(group): place for place, group in enumerate(edited, len(round_.sampled))}
        return {
            "prompts": self._prompts,
            "sampled": [list(map(self._dump_sample, group)) for group in round_.sampled],
            "edited": [list(map(self._dump_sample, group)) for group in edited],
            "kept": [places[id(group)] for group in round_.groups],
            "version": round_.version,
            "reward_metrics": round_.reward_metrics,
            "seconds": round_.seconds,
        }

    def _dump_sample(self, sample: Sample) -> dict[str, Any]:
        return {
            "prompt": self._place_of(sample.prompt),
            "text": sample.text,
            "episode": self.dump_episode(sample.episode),
            "score": dict(vars(sample.score)),
            "turns": sample.turns and dict(vars(sample.turns)),
            "earlier_sequences": [
                [each.prompt_ids, self._dump_images(each.prompt_images), self.dump_episode(each.episode), each.role]
                for each in sample.earlier_sequences
            ],
            "role": sample.role,
        }

    def _place_of(self, prompt: Prompt) -> int:
        prompts_of_row = self._prompts_by_row.setdefault(id(prompt.columns), [])
        for place, earlier in prompts_of_row:
            if earlier is prompt or earlier == prompt:
                return place
        entry = {name: getattr(prompt, name) for name in _PROMPT_FIELDS}
        entry["images"] = self._dump_images(prompt.images)
        if prompts_of_row:
            del entry["columns"]
            entry["columns_of"] = prompts_of_row[0][0]
        prompts_of_row.append((len(self._prompts), prompt))
        self._prompts.append(entry)
        return len(self._prompts) - 1

    def dump_episode(self, episode: Episode) -> dict[str, Any]:
        entry = {name: getattr(episode, name) for name in _EPISODE_FIELDS}
        entry["images"] = self._dump_images(episode.images)
        entry["experts"] = None
        if episode.experts is not None and self._keeps_experts:
            entry["experts"] = experts_as_text(episode.experts)
        return entry

    def _dump_images(self, images: Placed) -> list[Any]:
        if not images:
            return []
        return self._dump(images)


class RoundReader:
    """Turns the values of a `RoundWriter` back into a round, or into some of its groups.

    Args:
        values: What `RoundWriter.values_of` returned.
        reward_names: The rewards for which each score gets a term.
        load: Returns the images for which some plain values stand.
    """

    def __init__(self, values: Mapping[str, Any], reward_names: Sequence[str], load: LoadImages = load_images) -> None:
        self._values = values
        self._reward_names = reward_names
        self._load = load
        self._groups = values["sampled"] + values.get("edited", [])
        self.version: int = values["version"]
        self.kept: list[int] = values["kept"]
        self.group_sizes = [len(group) for group in self._groups]

    def round(self) -> Round:
        groups = [self.group(place) for place in range(len(self._groups))]
        return Round(
            groups=[groups[place] for place in self.kept],
            version=self.version,
            sampled=groups[: len(self._values["sampled"])],
            reward_metrics=self._values["reward_metrics"],
            seconds=self._values["seconds"],
        )

    def group(self, place: int) -> Group:
        return [self._load_sample(entry) for entry in self._groups[place]]

    def prompt_of(self, place: int) -> Prompt:
        """Return the prompt of a group's first sample."""
        return self._prompts[self._groups[place][0]["prompt"]]

    def has_failures(self, place: int) -> bool:
        """Return whether a reward, a tool or an environment failed or timed out in a group."""
        for entry in self._groups[place]:
            turns = entry["turns"]
            if entry["score"]["failures"] or (turns and (turns["fault"] or turns["timeouts"] or turns["exceptions"])):
                return True
        return False

    @cached_property
    def _prompts(self) -> list[Prompt]:
        prompts: list[Prompt] = []
        for stored in self._values["prompts"]:
            entry = stored | {"images": self._load(stored.get("images", ()))}
            if "columns_of" in entry:
                entry["columns"] = prompts[entry.pop("columns_of")].columns
            prompts.append(Prompt(**entry))
        return prompts

    def _load_sample(self, entry: Mapping[str, Any]) -> Sample:
        terms = {name: entry["score"]["terms"].get(name) for name in self._reward_names}
        earlier_sequences = [
            TokenSequence(
                prompt_ids=ids, prompt_images=self._load(images), episode=_load_episode(episode, self._load), role=role
            )
            for ids, images, episode, role in entry.get("earlier_sequences", ())
        ]
        return Sample(
            prompt=self._prompts[entry["prompt"]],
            episode=_load_episode(entry["episode"], self._load),
            text=entry["text"],
            score=Score(**entry["score"] | {"terms": terms}),
            turns=entry["turns"] and Turns(**entry["turns"]),
            earlier_sequences=tuple(earlier_sequences),
            role=entry.get("role", ""),
        )


def _load_episode(entry: dict[str, Any], load: LoadImages) -> Episode:
    episode_fields: dict[str, Any] = entry | {"images": load(entry.get("images", ()))}
    if entry.get("experts"):
        episode_fields["experts"] = experts_from_text(entry["experts"])
    return Episode(**episode_fields)


def as_json(stored: object, **options: Any) -> str:
    """Return JSON in which an array is a list, and any other unknown object is its text."""

    def fallback(value: Any) -> object:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, bytes):  # It may be a whole image.
            return f"<{len(value):,} bytes>"
        return str(value)

    return json.dumps(stored, skipkeys=True, default=fallback, **options)


# The compact form, which the round log compresses


def compacted(values: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    """Return a round's values as tables, and its token ids and log-probs as planes. This changes `values`."""
    planes = _take_out(_places_of_ids(values), np.uint32) + _take_out(_places_of_logprobs(values), np.float32)
    for container, key, dtype in _places_of_runs(values):
        runs = as_runs(container[key], dtype)
        if isinstance(runs, Runs):
            container[key] = vars(runs)
    tables = {
        "prompts": by_column(values["prompts"]),
        "sampled": [len(group) for group in values["sampled"]],
        "edited": [len(group) for group in values["edited"]],
        "samples": by_column(list(samples_in(values))),
    }
    return values | tables, planes


def expanded(tables: dict[str, Any], planes: bytes | None) -> dict[str, Any]:
    """Undo `compacted`. Without the planes, each list of ids or log-probs is a range of its length."""
    values = tables | {"prompts": by_row(tables["prompts"])}
    samples = iter(by_row(values.pop("samples")))
    for name in ("sampled", "edited"):
        values[name] = [list(islice(samples, size)) for size in values[name]]
    for container, key, _ in _places_of_runs(values):
        if isinstance(container[key], dict):
            container[key] = from_runs(**container[key])
    stream = None if planes is None else io.BytesIO(planes)
    _put_back(list(_places_of_ids(values)), stream, np.uint32)
    _put_back(list(_places_of_logprobs(values)), stream, np.float32)
    return values


def samples_in(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for group in values["sampled"] + values["edited"]:
        yield from group


def _episodes_in(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for sample in samples_in(values):
        for _, _, episode, _ in sample["earlier_sequences"]:
            yield episode
        yield sample["episode"]


def _places_of_ids(values: Mapping[str, Any]) -> Iterator[_Place]:
    for prompt in values["prompts"]:
        yield prompt, "ids"
    for sample in samples_in(values):
        for sequence in sample["earlier_sequences"]:
            yield sequence, 0
    for episode in _episodes_in(values):
        yield episode, "ids"


def _places_of_logprobs(values: Mapping[str, Any]) -> Iterator[_Place]:
    for episode in _episodes_in(values):
        if episode["logprobs"] is not None:
            yield episode, "logprobs"


def _places_of_runs(values: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str, type]]:
    """Yield the places of the lists that seldom change from token to token, each with the type of its items."""
    for episode in _episodes_in(values):
        yield episode, "chosen", bool
    for sample in samples_in(values):
        yield sample["score"], "per_token", np.float64
        if sample["turns"]:
            yield sample["turns"], "rewards", np.float64


def by_column(rows: list[Any]) -> dict[str, Any] | list[Any]:
    """Turn dicts that all have the same keys into one dict of columns, which spells each key once. Others stay."""
    if not rows or not all(type(row) is dict for row in rows):
        return rows
    keys = list(rows[0])
    if not keys or any(type(key) is not str for key in keys) or any(list(row) != keys for row in rows):
        return rows
    return {key: by_column([row[key] for row in rows]) for key in keys}


def by_row(table: dict[str, Any] | list[Any]) -> list[Any]:
    """Undo `by_column`."""
    if isinstance(table, list):
        return table
    return [dict(zip(table, cells, strict=True)) for cells in zip(*map(by_row, table.values()), strict=True)]


def _take_out(places: Iterable[_Place], dtype: type) -> list[bytes]:
    """Replace each list of numbers by its length, and return all the numbers as planes.

    The first plane has the first byte of every number, and so on. Such planes compress much better than the numbers.
    """
    lists = []
    for container, key in places:
        lists.append(container[key])
        container[key] = len(container[key])
    numbers = joined_lists(lists, dtype).astype(np.dtype(dtype).newbyteorder("<"))
    return [plane.tobytes() for plane in numbers.view(np.uint8).reshape(-1, numbers.itemsize).T]


def _put_back(places: Sequence[_Place], tokens: io.BytesIO | None, dtype: type) -> None:
    """Undo `_take_out`, with the next planes of `tokens`."""
    if tokens is None:
        for container, key in places:
            container[key] = range(container[key])
        return
    stored_type = np.dtype(dtype).newbyteorder("<")
    count = sum(container[key] for container, key in places)
    planes = np.frombuffer(tokens.read(count * stored_type.itemsize), np.uint8).reshape(stored_type.itemsize, count)
    numbers = np.frombuffer(planes.T.tobytes(), stored_type).tolist()
    start = 0
    for container, key in places:
        stop = start + container[key]
        container[key] = numbers[start:stop]
        start = stop
