"""Finds a row's images, in its `image` or `images` column and in its messages, and marks their places in its texts.

A mark is a short string that stands for one image. A placeholder, `<image>`, only says that some image goes there.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_rlhf.chat.conversation import PLACEHOLDER, mark_of, marks_in
from lit_rlhf.chat.dialogues import as_dialogue
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage
from lit_rlhf.formats.rows import is_array_of_objects, is_dialogue, listing, normalize_name
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.image_cells import IMAGE_PARTS, image_in, image_source, require_no_settings
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.schemas import all_replies, all_turns
from lit_rlhf.types import Message

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
NO_IMAGE = f"with {PLACEHOLDER} in the text, and no image"
_IMAGE_COLUMNS = ("image", "images")
_FILE_COLUMNS = ("file_name", "file_names")  # Hugging Face's image folders use these.
_LIKELY_IMAGE_COLUMN = re.compile("image|img|picture|photo")
# This matches the name of a source whose rows the caller made, such as "the list".
_IN_MEMORY = re.compile(r"the (?:\w+$|(?:first )?\d+ rows of the \w+)")


def image_columns(processor: Processor | None, ignore: Collection[str]) -> list[str]:
    """Return the normalised names of the columns that may hold images for the policy."""
    ignored = set(map(normalize_name, ignore))
    if processor is None or not ignored.isdisjoint(_IMAGE_COLUMNS):
        return []
    configured = processor.vision.columns
    if isinstance(configured, str):
        configured = [configured]
    names = map(normalize_name, configured or (*_IMAGE_COLUMNS, *_FILE_COLUMNS))
    return [name for name in names if name not in ignored]


class RowImages:
    """Replaces the images of a row by marks. Read `row` into a record, and then `attach` the images to it.

    Attributes:
        row: A copy of the row in which each image has become text.
        keys: The columns that hold the row's images.
        columns: The row as rewards get it. An image column that holds no image is None.
    """

    def __init__(self, row: Mapping[str, Any], file: str, processor: Processor, ignore: Collection[str]) -> None:
        self._file = file
        self._processor = processor
        self._ignore = ignore
        self._images: dict[str, LazyImage] = {}
        self._column_marks: list[str] = []  # These stand for the images of the columns, in order.
        self.row = dict(row)
        self.columns = dict(row)
        self.keys = self._image_keys(row)
        self._expects_images = bool(self.keys)
        for key in self.keys:
            self._read_column(key, row[key])
        for key, cell in row.items():
            if key in ignore or key in self.keys:
                continue
            messages = _as_messages(cell)
            if is_dialogue(messages):
                self.row[key] = [self._marked_message(message) for message in messages]

    def attach(self, record: Record) -> None:
        """Give the record its images.

        Each placeholder takes the next image of the columns. If there is no placeholder, those images open the
        user's first turn.
        """
        prompt_texts = [*_input_texts(record.prompt), record.template or ""]
        in_prompt = _count_placeholders(prompt_texts)
        if not self._expects_images:
            if in_prompt:
                _note_missing_image(record)
            return
        turns = all_turns(record)
        require(
            not any(marks_in(turn["content"]) for turn in turns if turn["role"] == "assistant"),
            "an image stands in a turn of the assistant, who can only write text.",
        )
        record.images = self._images
        placed = set(marks_in("\n".join([*prompt_texts, *_input_texts(turns)])))
        counts = {in_prompt + _count_placeholders(_input_texts(reply)) for reply in all_replies(record)}
        if counts == {0} and placed.issuperset(self._column_marks):
            require(placed or not self._images, "its images stand in turns that are no part of the prompt or a reply.")
        elif counts == {0} and not placed:
            record.prompt = _opened_with("".join(self._column_marks), record.prompt)
        else:
            self._fill_placeholders(record, counts)

    def _fill_placeholders(self, record: Record, counts: set[int]) -> None:
        """Replace the placeholders by marks. `counts` says how many the prompt has together with each reply."""
        for count in counts:
            require(
                count == len(self._column_marks),
                f"the row has {len(self._column_marks)} image(s) in its columns, but {count} "
                f"placeholder(s): {PLACEHOLDER} in a text, or a part of type image.",
            )
        marks = iter(self._column_marks)
        if isinstance(record.prompt, str):
            record.prompt = _fill_text(record.prompt, marks)
        else:
            record.prompt = _fill_turns(record.prompt, marks)
        if record.template:
            record.template = _fill_text(record.template, marks)
        remaining = list(marks)  # Every reply gets all of these.
        if record.reply:
            record.reply = _fill_turns(record.reply, iter(remaining))
        record.pairs = tuple(
            (_fill_turns(chosen, iter(remaining)), _fill_turns(rejected, iter(remaining)))
            for chosen, rejected in record.pairs
        )

    def _image_keys(self, row: Mapping[str, Any]) -> list[str]:
        keys = []
        for name in image_columns(self._processor, self._ignore):
            keys += [key for key in row if normalize_name(key) == name]
        if self._processor.vision.columns:
            return keys
        return [key for key in keys if normalize_name(key) not in _FILE_COLUMNS or _names_image_files(row[key])]

    def _read_column(self, key: str, cell: object) -> None:
        marks = [self._mark(value) for value in _values_in(cell)]
        self.row[key] = "".join(marks)
        if not marks:
            self.columns[key] = None
        # Among the default columns, `image` may repeat one of `images`. Configured columns all count.
        if self._processor.vision.columns:
            self._column_marks += marks
        elif set(marks) >= set(self._column_marks):
            self._column_marks = marks
        elif not set(marks) <= set(self._column_marks):
            self._column_marks += marks

    def _mark(self, value: object) -> str:
        """Check an image, remember it, and return its mark."""
        require_no_settings(value, self._ignore)
        file = Path(self._file)
        folder = _folder_of(file)
        source = image_source(value, folder, fetch=self._processor.vision.fetch_urls)
        if isinstance(source, Path) and not _IN_MEMORY.match(self._file):
            data_folders = [folder]
            if file.is_file():
                # In the hub's cache, the data file and its images are all links into one folder.
                data_folders.append(file.resolve().parent)
            self._require_within(source, data_folders)
        image = LazyImage.of(source)
        self._processor.admit(image)
        mark = mark_of(image)
        self._images[mark] = image
        return mark

    def _require_within(self, path: Path, data_folders: list[Path]) -> None:
        """Refuse a path outside the data's folders and `vision.image_roots`.

        Someone else's data must not make the run read, and save, any picture on this machine.
        """
        configured = self._processor.vision.image_roots or []
        if isinstance(configured, str):
            configured = [configured]
        roots = [*data_folders, *(Path(root).expanduser() for root in configured)]
        require(
            any(path.resolve().is_relative_to(root.resolve()) for root in roots),
            f"the image {path} lies outside the data's folder. If you trust the data, name a folder that holds it in "
            "`vision.image_roots`.",
        )

    def _marked_message(self, message: object) -> object:
        """Return the message with text parts in place of its image parts."""
        if not isinstance(message, Mapping):
            return message
        key = "content" if "content" in message else "value"
        content = message.get(key)
        if isinstance(content, Mapping):
            return {**message, key: self._marked_part(content)}
        if isinstance(content, list | tuple):
            return {**message, key: [self._marked_part(part) for part in content]}
        return message

    def _marked_part(self, part: object) -> object:
        """Return an image part as a text part, and any other part as it is."""
        if not isinstance(part, Mapping):
            return part
        part_type = part.get("type")
        if not part_type and part.get("image") is not None:
            part_type = "image"
        if part_type == "tool_result":
            return self._marked_message(part)
        if part_type not in IMAGE_PARTS or part_type in self._ignore:
            return part
        self._expects_images = True
        return {"type": "text", "text": self._text_for(part)}

    def _text_for(self, part: Mapping) -> str:
        """Return the mark of the image that a part holds or points to, or else a placeholder."""
        if image_in(part) is not None:
            return self._mark(part)
        index = part.get("index")
        if index is None:
            return PLACEHOLDER
        count = len(self._column_marks)
        require(index in range(count), f"an image's `index` is {index!r}, of {count} images.")
        return self._column_marks[int(index)]


def _folder_of(file: Path) -> Path:
    """Return the folder that relative paths start from. For rows in memory, that is the working folder."""
    if file.is_file():
        return file.parent
    if file.is_dir():
        return file
    return Path()


def _values_in(cell: Any) -> list[object]:
    """Return the images that a cell lists, without blanks."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # A table's cell holds a list as JSON.
        with suppress(ValueError):
            cell = json.loads(cell)
    if not (isinstance(cell, list | tuple) or is_array_of_objects(cell)):
        cell = [cell]
    return [value for value in cell if not _is_blank(value)]


def _is_blank(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(item is None for item in value.values())
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None


def _names_image_files(cell: object) -> bool:
    names = _values_in(cell)
    return bool(names) and all(str(name).lower().endswith(IMAGE_SUFFIXES) for name in names)


def _as_messages(cell: Any) -> Any:
    """Return a cell that may hold messages with images as a plain list, and any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and "image" in cell:
        return as_dialogue(cell)
    if is_array_of_objects(cell):
        return cell.tolist()
    return cell


def _note_missing_image(record: Record) -> None:
    """Count a row that has a placeholder and no image. Refuse it if another column seems to hold the image."""
    likely = [key for key in record.unread if _LIKELY_IMAGE_COLUMN.search(normalize_name(key))]
    require(not likely, f"the row comes {NO_IMAGE}. Name {listing(likely)} in `vision.columns`.")
    record.remarks += (NO_IMAGE,)


def _input_texts(turns: str | list[Message]) -> list[str]:
    """Return the texts that may hold placeholders. What the assistant wrote holds none, whatever it spells."""
    if isinstance(turns, str):
        return [turns]
    return [turn["content"] for turn in turns if turn["role"] != "assistant"]


def _count_placeholders(texts: list[str]) -> int:
    return sum(text.count(PLACEHOLDER) for text in texts)


def _fill_text(text: str, marks: Iterator[str]) -> str:
    """Return the text with the next of `marks` in place of each placeholder."""
    return re.sub(PLACEHOLDER, lambda _: next(marks), text)


def _fill_turns(turns: list[Message], marks: Iterator[str]) -> list[Message]:
    filled = []
    for turn in turns:
        if turn["role"] != "assistant":
            turn = turn | {"content": _fill_text(turn["content"], marks)}
        filled.append(turn)
    return filled


def _opened_with(marks: str, prompt: str | list[Message]) -> str | list[Message]:
    """Return the prompt with the marks at the start of the user's first turn."""
    if isinstance(prompt, str):
        return marks + prompt
    first = next((turn for turn in prompt if turn["role"] == "user"), None)
    require(first, "the row has an image, but no turn of the user to put it in.")
    return [turn | {"content": marks + turn["content"]} if turn is first else turn for turn in prompt]
