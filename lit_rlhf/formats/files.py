"""Reads the rows of one file, with the reader that its suffix calls for. Plain text and Parquet are read here."""

import io
import json
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.delimited import is_table, read_delimited
from lit_rlhf.formats.jsonfile import read_json
from lit_rlhf.formats.rows import ClassNames, ReadStats, Rows, with_class_names, without_padding
from lit_rlhf.formats.textfile import TextFile, open_bytes

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_PARQUET_BATCH_BYTES = 4 << 20
_PARQUET_BATCH_ROWS = 2048


@dataclass(frozen=True)
class FileOptions:
    """The settings for reading a file.

    Attributes:
        names: The known column names, by which a table's header is recognised.
        by_position: Whether columns are chosen by their position. A table may then have no header.
        encoding: The encoding of a text file that has no byte-order mark. By default it is UTF-8.
        decimal: The decimal mark of a table's numbers, if the user has named it.
    """

    names: Collection[str]
    by_position: bool
    encoding: str | None = None
    decimal: str | None = None


def read_file(path: Path, stats: ReadStats, options: FileOptions) -> Rows:
    """Yield the rows of a file with their locations, and count the skipped rows in `stats`."""
    suffix = suffix_of(path)
    require(suffix in SUFFIXES, f"{path}: unknown kind of file. Use {', '.join(SUFFIXES)}, or gzip of those.")
    file = TextFile(path, options.encoding or "utf-8")
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path)
        elif suffix == ".txt" and not is_table(file, names=options.names, by_position=options.by_position):
            yield from _read_text(file, stats)
        elif suffix in (".csv", ".tsv", ".txt"):
            yield from read_delimited(
                file,
                stats,
                tabs=suffix != ".csv",
                names=options.names,
                by_position=options.by_position,
                decimal=options.decimal,
            )
        else:
            yield from read_json(file, lines=suffix != ".json", names=options.names)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def suffix_of(path: str | Path) -> str:
    """Return a file's suffix in lower case, not counting `.gz`."""
    name = Path(path).name.lower().removesuffix(".gz")
    return Path(name).suffix


def _read_text(file: TextFile, stats: ReadStats) -> Rows:
    """Yield each line that is not blank as a row."""
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield file.location(number), line.rstrip()
        else:
            stats.add("blank rows skipped", file.location(number))


def _read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    name = str(path)
    with open_bytes(path) as stream:
        seekable: IO[bytes] = stream
        if path.suffix == ".gz":  # Parquet is read out of order, which a gzip stream does only by starting over.
            seekable = io.BytesIO(stream.read())
        try:
            file = pyarrow.parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
            # The size of a batch is limited in bytes too, since a row may hold images.
            total_bytes = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            rows_that_fit = 1 + _PARQUET_BATCH_BYTES * file.metadata.num_rows // max(total_bytes, 1)
            batches = file.iter_batches(batch_size=min(_PARQUET_BATCH_ROWS, rows_that_fit))
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            class_names = _class_names(file.schema_arrow.metadata or {})
            for number, row in enumerate(map(without_padding, rows), 1):
                if class_names:
                    row = with_class_names(row, class_names)
                yield (name, "row", number), row
        except pyarrow.ArrowException as error:
            raise UsageError(f"{path} cannot be read as Parquet: {error}") from error


def _class_names(metadata: dict[bytes, bytes]) -> ClassNames:
    """Return the class names of the `ClassLabel` columns, which Hugging Face stores in a Parquet file's metadata."""
    info = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {})
    features = info.get("features") or {}
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
