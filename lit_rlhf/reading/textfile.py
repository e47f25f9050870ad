"""A file's bytes as text, gzipped or not.

Statistical detectors (chardet, charset-normalizer) do not fit here. They judge a sample, or need the whole file in
memory, and they take damaged UTF-8 for Windows-1252, which would train a model on mojibake without an error.
"""

import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from lit_rlhf.reading.rows import MAX_RECORD_CHARS, Location, ReadStats, error_at, too_large

# Under `surrogateescape`: five accents in a row, a byte that Windows-1252 lacks, or a character of real UTF-8.
_NOT_CP1252 = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]|[^\x00-\x7f\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def detect(cls, path: Path, stats: ReadStats) -> "TextFile":
        with open_bytes(path) as stream:
            file = cls(path, json.detect_encoding(stream.read(4)))  # tells the UTFs apart, for any text
        if not file.encoding.startswith("utf-8"):
            return file
        line, record_chars, invalid, not_cp1252 = 1, 0, None, False
        with file.open("surrogateescape") as text:
            while record_chars <= MAX_RECORD_CHARS and (chunk := text.read(1 << 20)):  # past that, it is refused anyway
                not_cp1252 = not_cp1252 or (not chunk.isascii() and bool(_NOT_CP1252.search(chunk)))
                try:
                    chunk.encode()
                except UnicodeEncodeError as error:
                    invalid = invalid or file.location(line + chunk.count("\n", 0, error.start))
                if invalid and not_cp1252:
                    cause = "this is neither UTF-8 nor Windows-1252. Save it as UTF-8, or set `Source.encoding`."
                    raise error_at(invalid, cause)
                line += chunk.count("\n")
                record_chars = 0 if "\n" in chunk or "}" in chunk else record_chars + len(chunk)
        if invalid is None:
            return file
        stats.remarks.append(f"{path} read as Windows-1252")
        return cls(path, "cp1252")

    def open(self, errors: str = "strict") -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors)

    def location(self, line: int) -> Location:
        return str(self.path), "line", line

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
                if len(line) > MAX_RECORD_CHARS:
                    raise too_large(self.location(number))
                if "\0" in line:
                    raise error_at(self.location(number), "this is not text: it holds a NUL byte.")
                yield line.lstrip("\ufeff")  # files joined end to end keep each one's byte-order mark
