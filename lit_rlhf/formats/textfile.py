"""A file's bytes as text, gzipped or not."""

import codecs
import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

import webencodings

from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import MAX_RECORD_CHARS, Location, error_at, too_large

CHUNK_BYTES = 1 << 18
_ENCODING_ADVICE = 'Save the file as UTF-8, or name its `encoding`, as in Source(path, encoding="cp1252").'


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@dataclass(frozen=True)
class TextFile:
    """A byte-order mark decides the encoding. Without one, it is `encoding`."""

    path: Path
    encoding: str = "utf-8"

    def location(self, line: int) -> Location:
        return str(self.path), "line", line

    def chunks(self) -> Iterator[str]:
        """Yield the text in pieces. Every kind of line ending becomes a line feed."""
        encoding = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        with open_bytes(self.path) as stream:
            try:
                texts, _ = webencodings.iter_decode(iter(partial(stream.read, CHUNK_BYTES), b""), encoding, "strict")
                for text in map(newlines.decode, texts):
                    if "\0" in text:
                        location = self.location(line + text.count("\n", 0, text.index("\0")))
                        raise error_at(location, f"this is not text: it holds a NUL byte. {_ENCODING_ADVICE}")
                    line += text.count("\n")
                    yield text
            except UnicodeDecodeError as error:
                raise self._undecodable(error, line) from None
        yield newlines.decode("", final=True)

    def lines(self) -> Iterator[str]:
        """Yield each line with its line feed."""
        number = 1
        unfinished = ""
        for chunk in self.chunks():
            *finished, rest = chunk.split("\n")
            if finished:
                finished[0] = unfinished + finished[0]
                unfinished = ""
            unfinished += rest
            if len(finished[0] if finished else unfinished) > MAX_RECORD_CHARS:
                raise too_large(self.location(number))
            number += len(finished)
            for line in finished:
                yield line.lstrip("\ufeff") + "\n"  # files joined end to end keep each one's byte-order mark
        if unfinished:
            yield unfinished.lstrip("\ufeff")

    def _undecodable(self, error: UnicodeDecodeError, first_line: int) -> UsageError:
        lines_before = len((error.object[: error.start] + b".").splitlines()) - 1
        cause = f"the byte {error.object[error.start]:#04x} is not valid in this file's encoding. {_ENCODING_ADVICE}"
        return error_at(self.location(first_line + lines_before), cause)
