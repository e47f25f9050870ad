"""The rows of one file."""

import io
import json
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.delimited import is_table, read_delimited
from lit_rlhf.formats.jsonfile import read_json
from lit_rlhf.formats.rows import ClassNames, ReadStats, Rows, with_class_names, without_padding
from lit_rlhf.formats.textfile import TextFile, open_bytes

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class FileOptions:
    """`names` are those that mark a table's header. With `by_position`, a table may have no header."""

    names: Collection[str]
    by_position: bool
    encoding: str | None = None
    decimal: str | None = None


def suffix_of(path: str | Path) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, stats: ReadStats, options: FileOptions) -> Rows:
    suffix = suffix_of(path)
    require(suffix in SUFFIXES, f"{path}: unknown kind of file. Use {', '.join(SUFFIXES)}, or gzip of those.")
    file = TextFile(path, options.encoding or "utf-8")
    header: dict[str, Any] = {"names": options.names, "by_position": options.by_position}
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path)
        elif suffix == ".txt" and not is_table(file, **header):
            yield from _read_text(file, stats)
        elif suffix in (".csv", ".tsv", ".txt"):
            yield from read_delimited(file, stats, tabs=suffix != ".csv", decimal=options.decimal, **header)
        else:
            yield from read_json(file, lines=suffix != ".json", names=options.names)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def _read_text(file: TextFile, stats: ReadStats) -> Rows:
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
        try:
            # Parquet is read out of order, which a gzip stream does only by starting over.
            whole = io.BytesIO(stream.read()) if path.suffix == ".gz" else stream
            file = pyarrow.parquet.ParquetFile(whole, buffer_size=1 << 20, pre_buffer=False)
            size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
            count = min(2048, 1 + _BATCH_BYTES * file.metadata.num_rows // max(size, 1))  # a row may hold images
            rows = (without_padding(row) for batch in file.iter_batches(batch_size=count) for row in batch.to_pylist())
            if class_names := _class_names(file.schema_arrow.metadata or {}):
                rows = (with_class_names(row, class_names) for row in rows)
            for number, row in enumerate(rows, 1):
                yield (name, "row", number), row
        except pyarrow.ArrowException as error:
            raise UsageError(f"{path} cannot be read as Parquet: {error}") from error


def _class_names(metadata: dict[bytes, bytes]) -> ClassNames:
    """Return the names of the `ClassLabel` columns, which Hugging Face stores in a Parquet file's metadata."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
