"""Gives every rank the groups that each has sampled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.rollout.round import Group
from lit_rlhf.types import Prompt, Sample

Metrics = Mapping[str, list[float]]


def gather_groups(
    ranks: Ranks, prompts: Sequence[Prompt], size: int, samples: Sequence[Sample], metrics: Metrics
) -> tuple[list[Group], Metrics]:
    """The prompts are dealt to the ranks in turn, and `samples` are this rank's: `size` for each of its prompts."""
    shares = ranks.gather(([_to_send(sample) for sample in samples], metrics))
    results = [iter(share) for share, _ in shares]
    groups = [
        [_received(each, prompt) for each in islice(results[slot % ranks.size], size)]
        for slot, prompt in enumerate(prompts)
    ]
    return groups, merged(each for _, each in shares)


def _to_send(sample: Sample) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every rank has the prompts, whose columns may be any object. Only what an environment changes is sent."""
    changed = ("ids", "text", "content", "prefill", "images") if sample.turns else ()
    fields = {name: value for name, value in vars(sample).items() if name != "prompt"}
    return fields, {name: getattr(sample.prompt, name) for name in changed}


def _received(sent: tuple[dict[str, Any], dict[str, Any]], prompt: Prompt) -> Sample:
    fields, changed = sent
    return Sample(
        prompt=Prompt(columns=prompt.columns, source=prompt.source, **changed) if changed else prompt, **fields
    )


def merged(shares: Iterable[Metrics]) -> Metrics:
    found: dict[str, list[float]] = defaultdict(list)
    for share in shares:
        for name, values in share.items():
            found[name] += values
    return found
