"""Chooses the groups that fit on the page of `lit-rlhf inspect`, and turns them into its JSON."""

import base64
import io
import json
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from lit_rlhf.chat.conversation import prompt_for_display, shown
from lit_rlhf.checkpoints.log_file import LoggedRound, LogReader
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import LazyImage, Placed
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.core.text import with_visible_controls
from lit_rlhf.formats.rows import describe
from lit_rlhf.types import Sample

RoundKey = tuple[str, int]  # The id of a `fit`, and the number of a round in its log.

_PASSES = 3  # What the small rounds leave of their share goes to the large ones in a later pass.
_BYTES_AROUND_A_ROUND = 80
_THUMBNAIL_SIZE = (320, 320)


@dataclass
class _ShownRound:
    """`groups` holds the JSON of each group that is shown, by its place among the round's `size` groups."""

    size: int
    groups: dict[int, str] = field(default_factory=dict)


class ShownSamples:
    """The groups on a page, which take at most `budget` bytes together with their images.

    Attributes:
        images: A small copy of each of their images as a data URL, by the image's digest.
        count: The number of their samples.
    """

    def __init__(self, logs: Mapping[str, LogReader], budget: int) -> None:
        self._logs = logs
        self._bytes_left = budget
        self.rounds: dict[RoundKey, _ShownRound] = {}
        self.images: dict[str, str] = {}
        self.count = 0

    @property
    def are_rounds_whole(self) -> bool:
        return all(len(each.groups) == each.size for each in self.rounds.values())

    def fill(self, keys: Collection[RoundKey], first: Sequence[RoundKey]) -> None:
        """Give each round an equal share of the bytes. If that is less than a group, show evenly spaced rounds."""
        in_order = sorted(keys, key=lambda key: (key[1], key[0]))
        pending = list(dict.fromkeys([*first, *in_order[-1:], *_coarse_to_fine(in_order)]))
        for _ in range(_PASSES):
            for index, key in enumerate(pending):
                if not self._add_groups(key, self._bytes_left / (len(pending) - index)):
                    return
            pending = [key for key in pending if len(self.rounds[key].groups) < self.rounds[key].size]

    def _add_groups(self, key: RoundKey, share: float) -> bool:
        """Add groups of a round until its share is used, and at least one. Return False once the page is full."""
        fit_id, number = key
        logged = self._logs[fit_id].round(number, with_tokens=False)
        shown_round = self.rounds.get(key) or _ShownRound(len(logged.samples.group_sizes))
        used = 0
        for place in _by_interest(logged):
            if place in shown_round.groups:
                continue
            if used > share:
                break
            new_images: dict[str, str] = {}
            text = as_page_json(self._describe_group(logged, place, new_images))
            size = len(text.encode()) + len(json.dumps(new_images)) + _BYTES_AROUND_A_ROUND
            if size > self._bytes_left:
                return False
            used += size
            self._bytes_left -= size
            self.images |= new_images
            self.count += logged.samples.group_sizes[place]
            shown_round.groups[place] = text
            self.rounds[key] = shown_round
        return True

    def as_json(self) -> str:
        entries = []
        for (fit_id, number), shown_round in self.rounds.items():
            groups = ",".join(text for _, text in sorted(shown_round.groups.items()))
            entries.append(f'{as_page_json(f"{fit_id}/{number}")}:{{"size":{shown_round.size},"groups":[{groups}]}}')
        return "{" + ",".join(entries) + "}"

    def _describe_group(self, logged: LoggedRound, place: int, new_images: dict[str, str]) -> dict[str, Any]:
        group = logged.samples.group(place)
        prompt = group[0].prompt
        prompt_text = prompt_for_display(group[0])
        columns = {name: value for name, value in prompt.columns.items() if value not in (None, prompt.content)}
        digests = [placed.image.digest for placed in prompt.images]
        location = dict(enumerate(logged.record.rows)).get(place)
        samples = []
        for sample, advantages in zip(group, _advantages_of(logged, place), strict=True):
            described = _describe_sample(sample) | {"advantages": advantages}
            if prompt_for_display(sample) != prompt_text:  # An environment has given it another opening.
                described["prompt"] = with_visible_controls(prompt_for_display(sample))
            own_images = tuple(placed for placed in sample.images if placed.image.digest not in digests)
            described["images"] = self._thumbnails(own_images, new_images)
            samples.append({name: value for name, value in described.items() if value not in ("", {}, ())})
        return {
            "id": f"{derive_seed(ascii((prompt_text, columns, digests))):x}",  # It is equal in every round and branch.
            "row": with_visible_controls(describe(location) if location else ""),
            "prompt": with_visible_controls(prompt_text),
            "columns": _as_texts(columns),
            "images": self._thumbnails(prompt.images, new_images),
            "isTrained": place in logged.samples.kept,
            "samples": samples,
        }

    def _thumbnails(self, images: Placed, new_images: dict[str, str]) -> tuple[str, ...]:
        """Return the images' digests, and add those that the page lacks to `new_images`."""
        for placed in images:
            digest = placed.image.digest
            if digest not in self.images and digest not in new_images:
                new_images[digest] = _thumbnail_url(placed.image)
        return tuple(placed.image.digest for placed in images)


def as_page_json(value: object) -> str:
    """Return JSON that can stand inside a script element. It holds no `<`, so no text can end that element."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _coarse_to_fine(keys: Sequence[RoundKey]) -> Iterator[RoundKey]:
    """Yield the keys in an order in which those that have come so far are always evenly spaced. Some come again."""
    stride = 2 ** len(keys).bit_length()
    while stride >= 1:
        yield from keys[::stride]
        stride //= 2


def _by_interest(logged: LoggedRound) -> list[int]:
    """Return the places of a round's groups: first one with an error, and then by a hash of the prompt.

    Every round thus prefers the same prompts, and the user can follow those.
    """
    samples = logged.samples

    def prompt_hash(place: int) -> int:
        return zlib.crc32(samples.prompt_of(place).text.encode("utf-8", "surrogatepass"))

    places = sorted(range(len(samples.group_sizes)), key=prompt_hash)
    with_error = next(filter(samples.has_failures, places), places[0])
    return [with_error, *(place for place in places if place != with_error)]


def _advantages_of(logged: LoggedRound, place: int) -> list[list[float | None]]:
    """Return the advantages of each episode in a group. Those of a group that was not trained on are empty."""
    sizes = logged.samples.group_sizes
    kept = logged.samples.kept
    if place not in kept:
        return [[] for _ in range(sizes[place])]
    starts = [0, *accumulate(sizes[each] for each in kept)]
    start = starts[kept.index(place)]
    return [list(map(_number, each)) for each in logged.record.advantages[start : start + sizes[place]]]


def _describe_sample(sample: Sample) -> dict[str, Any]:
    score = sample.score
    errors = [f"The reward {name} gave no score: {cause}" for name, cause in score.failures.items()]
    if sample.turns:
        errors += [f"A tool raised {exception}" for exception in sample.turns.exceptions]
        if sample.turns.timeouts:
            errors.append(f"{sample.turns.timeouts} tool call(s) timed out.")
        if sample.fault:
            errors.append(f"Environment error: {sample.fault}")
    by_role = {f"total of {role or 'the unnamed role'}": total for role, total in score.by_role.items()}
    return {
        "text": with_visible_controls(shown(sample)),
        "total": _number(score.total),
        "rewards": {with_visible_controls(name): _number(term) for name, term in (score.terms | by_role).items()},
        "tokens": sample.trajectory.num_chosen,
        "isTruncated": sample.episode.truncated,
        "errors": tuple(map(with_visible_controls, errors)),
        "extras": _as_texts(score.extras),
    }


def _number(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return float(f"{value:.5g}")


def _as_texts(values: Mapping[str, object]) -> dict[str, str]:
    texts = {}
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        texts[with_visible_controls(name)] = with_visible_controls(text)
    return texts


def _thumbnail_url(image: LazyImage) -> str:
    """Return a small copy of an image as a data URL, or an empty text if its file is gone or has changed."""
    try:
        thumbnail = image.open()
    except UsageError:
        return ""
    thumbnail.thumbnail(_THUMBNAIL_SIZE)
    file = io.BytesIO()
    thumbnail.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
