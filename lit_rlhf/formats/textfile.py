"""Reads a file as text, in chunks or in lines, whether or not it is gzipped."""

import codecs
import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import MAX_RECORD_CHARS, Location, error_at, too_large

CHUNK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"
_ENCODING_ADVICE = 'Save the file as UTF-8, or name its `encoding`, as in Source(path, encoding="cp1252").'


@dataclass(frozen=True)
class TextFile:
    """A text file. If it has a byte-order mark, that decides its encoding, and otherwise `encoding` does."""

    path: Path
    encoding: str = "utf-8"

    def location(self, line: int) -> Location:
        return str(self.path), "line", line

    def chunks(self) -> Iterator[str]:
        """Yield the text in pieces. Every kind of line ending becomes a line feed."""
        import webencodings

        encoding = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        with open_bytes(self.path) as stream:
            byte_chunks = iter(partial(stream.read, CHUNK_BYTES), b"")
            try:
                texts, _ = webencodings.iter_decode(byte_chunks, encoding, "strict")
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
            pieces = chunk.split("\n")
            pieces[0] = unfinished + pieces[0]
            if len(pieces[0]) > MAX_RECORD_CHARS:  # Only a line that spans several chunks can be so long.
                raise too_large(self.location(number))
            unfinished = pieces.pop()
            number += len(pieces)
            for line in pieces:
                # Files that were joined end to end keep each one's byte-order mark.
                yield line.lstrip(_BYTE_ORDER_MARK) + "\n"
        if unfinished:
            yield unfinished.lstrip(_BYTE_ORDER_MARK)

    def _undecodable(self, error: UnicodeDecodeError, first_line: int) -> UsageError:
        """Return the error for a byte that cannot be decoded, in a chunk that starts on `first_line`."""
        up_to_the_byte = error.object[: error.start] + b"."
        lines_before = len(up_to_the_byte.splitlines()) - 1
        cause = f"the byte {error.object[error.start]:#04x} is not valid in this file's encoding. {_ENCODING_ADVICE}"
        return error_at(self.location(first_line + lines_before), cause)


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading bytes. If its contents are gzipped, they are decompressed, whatever its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    if is_gzipped:
        return cast(IO[bytes], gzip.open(path))
    return path.open("rb")
