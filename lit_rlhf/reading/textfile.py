"""A file's bytes as text, gzipped or not."""

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from lit_rlhf.reading.rows import MAX_RECORD_CHARS, Place, Tally, error_at, too_large

# Under `surrogateescape`: five accents in a row, a byte that Windows-1252 lacks, or a character of real UTF-8.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]|[^\x00-\x7f\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _stray_byte(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _not_western(text: str) -> int | None:
    return match.start() if (match := _NOT_WESTERN.search(text)) else None


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def detect(cls, path: Path, tally: Tally) -> "TextFile":
        with open_bytes(path) as file:
            found = cls(path, json.detect_encoding(file.read(4)))  # tells the UTFs apart, for any text
        broken = found._first_match(_stray_byte) if found.encoding.startswith("utf-8") else None
        if broken is None:
            return found
        # Windows-1252 decodes almost anything, so damaged UTF-8 and other alphabets would turn to nonsense unseen.
        if found._first_match(_not_western):
            raise error_at(
                broken, "this is neither UTF-8 nor Windows-1252. Save it as UTF-8, or set `Source.encoding`."
            )
        tally.remarks.append(f"{path} read as Windows-1252")
        return cls(path, "cp1252")

    def open(self, errors: str = "strict") -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors)

    def place(self, line: int) -> Place:
        return str(self.path), "line", line

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
                if len(line) > MAX_RECORD_CHARS:
                    raise too_large(self.place(number))
                if "\0" in line:
                    raise error_at(self.place(number), "this is not text: it holds a NUL byte.")
                yield line.lstrip("\ufeff")  # files joined end to end keep each one's byte-order mark

    def _first_match(self, find: Callable[[str], int | None]) -> Place | None:
        line, unbroken = 1, 0
        with self.open("surrogateescape") as file:
            while unbroken <= MAX_RECORD_CHARS and (chunk := file.read(1 << 20)):
                if not chunk.isascii() and (at := find(chunk)) is not None:
                    return self.place(line + chunk.count("\n", 0, at))
                line += chunk.count("\n")
                unbroken = 0 if "\n" in chunk or "}" in chunk else unbroken + len(chunk)  # the reader will refuse it
        return None
