"""A scored round as JSON, for a checkpoint. What JSON cannot hold is only shown by then, and becomes text."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from lit_rlhf.core.images import dump_images, load_images
from lit_rlhf.rollout.round import Round
from lit_rlhf.types import Episode, Prompt, Sample, Score, Turns


def dump_round(rollout: Round) -> str:
    prompts = {id(sample.prompt): sample.prompt for group in rollout.sampled for sample in group}  # a group shares one
    places = {key: place for place, key in enumerate(prompts)}
    groups = {id(group): place for place, group in enumerate(rollout.sampled)}

    def plain(sample: Sample) -> dict[str, Any]:
        turns = sample.turns
        parts = {"episode": _plain(sample.episode), "score": vars(sample.score), "turns": turns and vars(turns)}
        return {"prompt": places[id(sample.prompt)], "text": sample.text, **parts}

    stored = {
        "prompts": [_plain(prompt) for prompt in prompts.values()],
        "sampled": [[plain(sample) for sample in group] for group in rollout.sampled],
        "kept": [groups[id(group)] for group in rollout],
        **{name: getattr(rollout, name) for name in ("version", "reward_metrics", "seconds")},
    }
    return json.dumps(
        stored, skipkeys=True, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)
    )


def load_round(text: str, rewards: Sequence[str]) -> Round:
    """The round keeps its totals. A reward that the run has gained since then has given it no score."""
    stored = json.loads(text)
    prompts = [Prompt(**_with_images(each)) for each in stored.pop("prompts")]

    def sample(each: dict[str, Any]) -> Sample:
        terms = {name: each["score"]["terms"].get(name) for name in rewards}
        return Sample(
            prompt=prompts[each["prompt"]],
            episode=Episode(**_with_images(each["episode"])),
            text=each["text"],
            score=Score(**each["score"] | {"terms": terms}),
            turns=each["turns"] and Turns(**each["turns"]),
        )

    sampled = [[sample(each) for each in group] for group in stored.pop("sampled")]
    return Round([sampled[place] for place in stored.pop("kept")], sampled=sampled, **stored)


def _plain(value: Prompt | Episode) -> dict[str, Any]:
    own = fields(Prompt if isinstance(value, Prompt) else Episode)
    return {each.name: getattr(value, each.name) for each in own} | {"images": dump_images(value.images)}


def _with_images(plain: dict[str, Any]) -> dict[str, Any]:
    return plain | {"images": load_images(plain.get("images", ()))}
