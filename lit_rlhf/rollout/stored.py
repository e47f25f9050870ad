"""Rounds as JSON, for a checkpoint. A value that JSON cannot hold becomes text, since by then it is only shown."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from lit_rlhf.core.images import dump_images, load_images
from lit_rlhf.generation.backends import Recording
from lit_rlhf.models.routing import experts_as_text, experts_from_text
from lit_rlhf.rollout.round import Round
from lit_rlhf.types import Episode, Prompt, Sample, Score, TokenSequence, Turns


def dump_round(round_: Round) -> str:
    prompts = _PromptTable()
    sampled = [[_dump_sample(sample, prompts) for sample in group] for group in round_.sampled]
    place_of_group = {id(group): place for place, group in enumerate(round_.sampled)}
    stored = {
        "prompts": prompts.entries,
        "sampled": sampled,
        "kept": [place_of_group[id(group)] for group in round_.groups],
        "version": round_.version,
        "reward_metrics": round_.reward_metrics,
        "seconds": round_.seconds,
    }
    return _as_json(stored)


def load_round(text: str, reward_names: Sequence[str]) -> Round:
    """Return the round with the totals that it had. A reward that the run has gained since then has no score in it."""
    stored = json.loads(text)
    prompts: list[Prompt] = []
    for entry in stored["prompts"]:
        if "columns_of" in entry:
            entry["columns"] = prompts[entry.pop("columns_of")].columns
        prompts.append(Prompt(**_with_images(entry)))
    sampled = [[_load_sample(entry, prompts, reward_names) for entry in group] for group in stored["sampled"]]
    return Round(
        groups=[sampled[place] for place in stored["kept"]],
        version=stored["version"],
        sampled=sampled,
        reward_metrics=stored["reward_metrics"],
        seconds=stored["seconds"],
    )


def dump_recording(recording: Recording) -> str:
    return _as_json({digest: _dump_episode(turn) for digest, turn in recording.items()})


def load_recording(text: str) -> Recording:
    return {int(digest): _load_episode(turn) for digest, turn in json.loads(text).items()}


class _PromptTable:
    """Stores each row once, though every episode with turns has a `Prompt` of its own."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self._prompts_by_row: dict[int, list[tuple[int, Prompt]]] = {}  # By the identity of the row's columns.

    def place_of(self, prompt: Prompt) -> int:
        prompts_of_row = self._prompts_by_row.setdefault(id(prompt.columns), [])
        for place, earlier in prompts_of_row:
            if earlier == prompt:
                return place
        entry = _fields_of(prompt, Prompt)
        if prompts_of_row:
            del entry["columns"]
            entry["columns_of"] = prompts_of_row[0][0]
        prompts_of_row.append((len(self.entries), prompt))
        self.entries.append(entry)
        return len(self.entries) - 1


def _dump_sample(sample: Sample, prompts: _PromptTable) -> dict[str, Any]:
    return {
        "prompt": prompts.place_of(sample.prompt),
        "text": sample.text,
        "episode": _dump_episode(sample.episode),
        "score": vars(sample.score),
        "turns": sample.turns and vars(sample.turns),
        "earlier_sequences": [
            [each.prompt_ids, dump_images(each.prompt_images), _dump_episode(each.episode), each.role]
            for each in sample.earlier_sequences
        ],
        "role": sample.role,
    }


def _load_sample(entry: Mapping[str, Any], prompts: Sequence[Prompt], reward_names: Sequence[str]) -> Sample:
    terms = {name: entry["score"]["terms"].get(name) for name in reward_names}
    earlier_sequences = [
        TokenSequence(prompt_ids=ids, prompt_images=load_images(images), episode=_load_episode(episode), role=role)
        for ids, images, episode, role in entry.get("earlier_sequences", ())
    ]
    return Sample(
        prompt=prompts[entry["prompt"]],
        episode=_load_episode(entry["episode"]),
        text=entry["text"],
        score=Score(**entry["score"] | {"terms": terms}),
        turns=entry["turns"] and Turns(**entry["turns"]),
        earlier_sequences=tuple(earlier_sequences),
        role=entry.get("role", ""),
    )


def _dump_episode(episode: Episode) -> dict[str, Any]:
    entry = _fields_of(episode, Episode)
    if episode.experts is not None:
        entry["experts"] = experts_as_text(episode.experts)
    return entry


def _load_episode(entry: dict[str, Any]) -> Episode:
    episode_fields = _with_images(entry)
    if entry.get("experts"):
        episode_fields["experts"] = experts_from_text(entry["experts"])
    return Episode(**episode_fields)


def _fields_of(value: Prompt | Episode, dataclass: type) -> dict[str, Any]:
    plain = {field.name: getattr(value, field.name) for field in fields(dataclass)}
    return plain | {"images": dump_images(value.images)}


def _with_images(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {"images": load_images(entry.get("images", ()))}


def _as_json(stored: object) -> str:
    def fallback(value: Any) -> object:
        if hasattr(value, "tolist"):
            return value.tolist()
        return str(value)

    return json.dumps(stored, skipkeys=True, default=fallback)
