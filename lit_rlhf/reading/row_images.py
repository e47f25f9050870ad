"""A row's images, from its `image` or `images` column and the parts of its messages, as marks in its texts."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_rlhf.chat.conversation import PLACEHOLDER, mark_of, marks_in
from lit_rlhf.chat.dialogues import as_dialogue
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage
from lit_rlhf.formats.rows import is_array_of_objects, is_dialogue, listing, normalize_name
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.image_cells import IMAGE_PARTS, held_in, image_source, require_no_settings
from lit_rlhf.reading.record import Record
from lit_rlhf.types import Message

_COLUMNS = ("image", "images", "file_name", "file_names")  # the last two are those of Hugging Face's image folders
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_IN_MEMORY = re.compile(r"the (?:\w+$|(?:first )?\d+ rows of the \w+)")  # how rows that the caller made are named
_LIKELY = re.compile("image|img|picture|photo")
NO_IMAGE = f"with {PLACEHOLDER} in the text, and no image"


def image_columns(processor: Processor | None, ignore: Collection[str]) -> list[str]:
    """The names that may hold images for the policy."""
    ignored = set(map(normalize_name, ignore))
    if processor is None or not ignored.isdisjoint(_COLUMNS[:2]):
        return []
    given = processor.vision.columns
    return [
        name
        for name in map(normalize_name, [given] if isinstance(given, str) else given or _COLUMNS)
        if name not in ignored
    ]


class RowImages:
    """Parse `row`, whose images have become text, and then `attach` them to the record.

    Attributes:
        keys: Of the columns that hold its images.
        columns: What rewards get: the row, with None in such a column if it holds none.
    """

    def __init__(self, row: Mapping[str, Any], file: str, processor: Processor, ignore: Collection[str]) -> None:
        self._file, self._processor, self._ignore = file, processor, ignore
        self._images: dict[str, LazyImage] = {}
        self._listed: list[str] = []  # the marks of the columns, in order
        self._expects_images = False
        self.row, self.columns = dict(row), dict(row)
        self.keys = [key for name in image_columns(processor, ignore) for key in row if normalize_name(key) == name]
        if not processor.vision.columns:
            self.keys = [key for key in self.keys if "file" not in normalize_name(key) or _names_images(row[key])]
        for key in self.keys:
            marks = [self._mark(each) for each in _listed(row[key])]
            self.row[key], self.columns[key], self._expects_images = "".join(marks), row[key] if marks else None, True
            if not processor.vision.columns and set(marks) >= set(self._listed):  # `image` may repeat one of `images`
                self._listed.clear()
            self._listed += marks if processor.vision.columns or not set(marks) <= set(self._listed) else []
        for key in (key for key in row if key not in ignore and key not in self.keys):
            if is_dialogue(messages := _as_messages(row[key])):
                self.row[key] = [self._message(each) for each in messages]

    def _mark(self, value: object) -> str:
        require_no_settings(value, self._ignore)
        file = Path(self._file)
        folder = file.parent if file.is_file() else file if file.is_dir() else Path()
        source = image_source(value, folder, fetch=self._processor.vision.fetch_urls)
        if isinstance(source, Path) and not _IN_MEMORY.match(self._file):
            # In the hub's cache, the data file and its images are all links into one folder.
            self._require_within(source, [folder, *([file.resolve().parent] if file.is_file() else [])])
        image = LazyImage.of(source)
        self._processor.admit(image)
        self._images[mark_of(image)] = image
        return mark_of(image)

    def _require_within(self, path: Path, own_folders: list[Path]) -> None:
        """Someone else's data must not make the run read, and save, any picture on this machine."""
        given = self._processor.vision.image_roots or []
        roots = [*own_folders, *(Path(root).expanduser() for root in ([given] if isinstance(given, str) else given))]
        require(
            any(path.resolve().is_relative_to(root.resolve()) for root in roots),
            f"the image {path} lies outside the data's folder. If you trust the data, name a folder that holds it in "
            "`vision.image_roots`.",
        )

    def _message(self, message: object) -> object:
        if not isinstance(message, Mapping):
            return message
        said = "content" if "content" in message else "value"
        content = message.get(said)
        if isinstance(content, Mapping):
            return {**message, said: self._part(content)}
        return {**message, said: [*map(self._part, content)]} if isinstance(content, list | tuple) else message

    def _part(self, part: object) -> object:
        if not isinstance(part, Mapping):
            return part
        kind = part.get("type") or ("image" if part.get("image") is not None else "text")
        if kind == "tool_result":
            return self._message(part)
        if kind not in IMAGE_PARTS or kind in self._ignore:
            return part
        self._expects_images, held, index = True, held_in(part), part.get("index")
        if held is None and index is not None:
            require(
                index in range(len(self._listed)), f"an image's `index` is {index!r}, of {len(self._listed)} images."
            )
            return {"type": "text", "text": self._listed[int(index)]}
        return {"type": "text", "text": PLACEHOLDER if held is None else self._mark(part)}

    def attach(self, record: Record) -> None:
        """Each placeholder takes the next image of the columns. Without any, they open the user's first turn."""
        sides = [record.reply or [], *(side for pair in record.pairs for side in pair)]
        asked = [*_texts(record.prompt), record.template or ""]
        wanted = sum(text.count(PLACEHOLDER) for text in asked)
        if not self._expects_images:
            likely = [key for key in record.unread if _LIKELY.search(normalize_name(key))]
            require(not (wanted and likely), f"the row comes {NO_IMAGE}. Name {listing(likely)} in `vision.columns`.")
            record.remarks += (NO_IMAGE,) * bool(wanted)
            return
        said = [turn for turns in [record.prompt, *sides] if not isinstance(turns, str) for turn in turns]
        require(
            not any(marks_in(turn["content"]) for turn in said if turn["role"] == "assistant"),
            "an image stands in a turn of the assistant, who can only write text.",
        )
        record.images = self._images
        present = {mark for text in [*asked, *_texts(said)] for mark in marks_in(text)}
        counts = {wanted + sum(text.count(PLACEHOLDER) for text in _texts(side)) for side in sides}
        if counts == {0} and present.issuperset(self._listed):
            require(present or not self._images, "its images stand in turns that are no part of the prompt or a reply.")
            return
        if counts == {0} and not present:
            record.prompt = _opened_with("".join(self._listed), record.prompt)
            return
        for count in counts:
            require(
                count == len(self._listed),
                f"the row has {len(self._listed)} image(s) in its columns, but {count} "
                f"placeholder(s): {PLACEHOLDER} in a text, or a part of type image.",
            )
        marks = iter(self._listed)
        record.prompt = _mapped(record.prompt, _filling(marks))
        record.template = record.template and _filling(marks)(record.template)
        later = list(marks)
        record.reply = record.reply and _mapped(record.reply, _filling(iter(later)))
        record.pairs = tuple(
            (_mapped(a, _filling(iter(later))), _mapped(b, _filling(iter(later)))) for a, b in record.pairs
        )


def _listed(cell: Any) -> list[object]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a table's cell
        with suppress(ValueError):
            cell = json.loads(cell)
    values = list(cell) if isinstance(cell, list | tuple) or is_array_of_objects(cell) else [cell]
    return [each for each in values if not _is_blank(each)]


def _names_images(cell: object) -> bool:
    return all(str(each).lower().endswith(IMAGE_SUFFIXES) for each in _listed(cell) or [""])


def _is_blank(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(item is None for item in value.values())
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
    )


def _as_messages(value: Any) -> Any:
    is_json = isinstance(value, str) and value.lstrip().startswith("[") and "image" in value
    return as_dialogue(value) if is_json else value.tolist() if is_array_of_objects(value) else value


def _texts(turns: str | list[Message]) -> list[str]:
    """What the assistant wrote holds no placeholder, whatever it spells."""
    return [turns] if isinstance(turns, str) else [turn["content"] for turn in turns if turn["role"] != "assistant"]


def _mapped(turns: Any, change: Callable[[str], str]) -> Any:
    if isinstance(turns, str):
        return change(turns)
    return [turn if turn["role"] == "assistant" else turn | {"content": change(turn["content"])} for turn in turns]


def _filling(marks: Iterator[str]) -> Callable[[str], str]:
    return lambda text: re.sub(PLACEHOLDER, lambda _: next(marks), text)


def _opened_with(marks: str, prompt: str | list[Message]) -> str | list[Message]:
    if isinstance(prompt, str):
        return marks + prompt
    first = next((turn for turn in prompt if turn["role"] == "user"), None)
    require(first, "the row has an image, but no turn of the user to put it in.")
    return [turn | {"content": marks + turn["content"]} if turn is first else turn for turn in prompt]
