"""Where rows come from: files, the hub, or objects in memory."""

import codecs
import copy
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import DataLoader, Dataset, IterableDataset

from lit_rlhf.core.errors import UsageError, require, require_choice, require_number
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.formats.files import SUFFIXES, FileOptions, read_file, suffix_of
from lit_rlhf.formats.folders import find_files
from lit_rlhf.formats.rows import (
    AnnotatedRow,
    ReadStats,
    Rows,
    class_names_of,
    is_array_of_objects,
    listing,
    normalize_name,
    with_class_names,
    without_padding,
)
from lit_rlhf.formats.streams import Block, is_stream, rows_of

DEFAULT_SPLITS = {"train": ("train",), "validate": ("validation", "test"), "test": ("test",)}
_MOST_HELD_OUT_ROWS = 100_000
_NO_LABELS = ("source", "reward", "completion", "loss")  # these tell nothing, or begin the names of pooled metrics


@dataclass(frozen=True)
class Source:
    """One data set, with settings of its own. A list of these is a mixture.

    Args:
        path: A file, folder, glob or hub id; or a dataset or list of rows.
        config: The name of a hub data set's configuration.
        split: The split of a hub data set or folder. By default the one that fits the use: train, validation or test.
            `all` reads every file of a folder or glob.
        weight: This source's share of the prompts drawn, relative to the others. Give it to all sources or to none.
        prompt_column: Overrides the data module's setting for this source.
        answer_column: Overrides the data module's setting for this source.
        template: Overrides the data module's setting for this source.
        encoding: Of text files that are not UTF-8 and have no byte-order mark, such as cp1252.
        decimal: The decimal mark of the numbers in a CSV or TSV file. With a comma, `1.234,5` is read as `1234.5`.
        label: Names its own validation and test metrics, when there are several sources. By default, the file's name.
        streaming: Read the files or the hub data set as training goes, and not whole at the start.
    """

    path: str | Dataset | Path
    _: KW_ONLY
    config: str | None = None
    split: str | None = None
    weight: float | None = None
    prompt_column: int | str | None = None
    answer_column: int | str | None = None
    template: str = ""
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    label: str = ""
    streaming: bool = False

    def __post_init__(self) -> None:
        if self.weight is not None:
            require_number("weight", self.weight, positive=True)
        if self.decimal is not None:
            require_choice("decimal", self.decimal, (".", ","))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"`encoding` is {self.encoding!r}, which Python does not know.") from None

    @property
    def name(self) -> str:
        if isinstance(self.path, Block):
            place = self.path.place
            return (
                f"the {'first ' * (not place['row'])}{len(self.path)} rows of {self.path.name}"
                + f" after row {place['row']:,}" * bool(place["row"])
            )
        if isinstance(self.path, _FileStream):
            return self.path.name
        return (
            without_secrets(str(self.path))
            if isinstance(self.path, str | os.PathLike)
            else f"the {type(self.path).__name__}"
        )


def as_sources(data: Any) -> list[Source]:
    """Whatever a user may give as `prompts`, as a list of sources."""
    if not _lists_sources(data):
        return [data if isinstance(data, Source) else Source(data)]
    sources = [item if isinstance(item, Source) else Source(item) for item in data]
    weighted = {source.weight is not None for source in sources}
    require(len(weighted) == 1, "Give every source of a mixture a `weight`, or give none a weight.")
    return sources


def labels_of(sources: Sequence[Source]) -> list[str]:
    """A different one for each source, fit for a metric's name. A single source needs none."""
    labels: list[str] = []
    for number, source in enumerate(sources, 1):
        is_named = isinstance(source.path, str | os.PathLike)
        parts = (Path(source.name).name.split(".")[0], source.config, source.split) if is_named else ()
        label = re.sub(r"[^\w.-]+", "_", source.label or "_".join(filter(None, parts))).strip("_") or "source"
        labels.append(f"{label}_{number}" if label in (*labels, *_NO_LABELS) else label)
    return labels if len(labels) > 1 else [""] * len(labels)


def stream_of(data: object, *, names: Collection[str], by_position: bool) -> Source | None:
    """The source with a stream as its `path`, if `data` is a single one to train on."""
    source, *others = as_sources(data)
    if _is_instance(splits := source.path, "datasets", "IterableDatasetDict") and (source.split or "train") in splits:  # type: ignore[operator]
        source = replace(source, path=splits[source.split or "train"])  # type: ignore[index]
    if not any(each.streaming or is_stream(each.path) for each in (source, *others)):
        return None
    require(
        not others, "A stream must be the only source to train on. Mix streams with `datasets.interleave_datasets`."
    )
    if not isinstance(source.path, str | os.PathLike):
        return source if is_stream(source.path) else None
    path = os.path.expanduser(source.path)
    if files := [] if source.config else _find(path, source.split, DEFAULT_SPLITS["train"]):
        options = FileOptions(names, by_position, source.encoding, source.decimal)
        return replace(
            source,
            path=_FileStream(
                source.name,
                lambda: (_of_file(row, file) for file in files for _, row in read_file(file, ReadStats(), options)),
            ),
        )
    return replace(source, path=_load_dataset(path, source, "train", saved=False))


def _of_file(row: object, file: Path) -> object:
    if type(row) is dict:
        row = AnnotatedRow(row)
    if isinstance(row, AnnotatedRow):
        row.from_file = str(file)
    return row


class _FileStream(IterableDataset):
    """The rows of some files, read anew for each pass."""

    def __init__(self, name: str, rows: Callable[[], Iterator[object]]) -> None:
        self.name, self._rows = name, rows

    def __iter__(self) -> Iterator[object]:
        return self._rows()


def _lists_sources(data: object) -> bool:
    if not isinstance(data, list | tuple) or not data:
        return False
    return any(isinstance(item, Source) for item in data) or all(map(_names_a_file, data))


def _names_a_file(item: object) -> bool:
    """Nobody means to train on the prompt "train.jsonl"."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return suffix_of(item) in SUFFIXES and (not re.search(r"\s", item) or os.path.isfile(item))


def open_source(
    source: Source,
    stage: str,
    stats: ReadStats,
    *,
    names: Collection[str],
    by_position: bool,
    images: Collection[str] = (),
) -> tuple[Rows, Any | None]:
    """The source's rows, and the dataset that gives them again by index, if there is one.

    The columns in `images` stay encoded, for our own reader to check.
    """
    data: Any = source.path
    if isinstance(data, Block):
        return (((data.name, "index", index), row) for index, row in enumerate(data, data.place["row"])), None
    if isinstance(data, str | os.PathLike):
        path = os.path.expanduser(data)
        require(path.strip(), "The path of the data is empty.")
        saved = any(os.path.isfile(os.path.join(path, mark)) for mark in ("state.json", "dataset_dict.json"))
        files = [] if saved or source.config else _find(path, source.split, DEFAULT_SPLITS[stage])
        if files:
            if not os.path.isfile(path):
                stats.remarks.append(f"read from {listing(file.name for file in files)}")
            options = FileOptions(names, by_position, source.encoding, source.decimal)
            return chain.from_iterable(read_file(file, stats, options) for file in files), None
        data = _load_dataset(path, source, stage, saved=saved)
    data = _indexable(data, source, stage)
    data = _ArrowRows(_undecoded(data, images)) if _is_instance(data, "datasets", "Dataset") else data
    rows = data if isinstance(data, _ArrowRows) else map(data.__getitem__, range(len(data)))  # torch's need not iterate
    name = source.name
    return (((name, "index", index), row) for index, row in enumerate(rows)), data


class _ArrowRows:
    """One of Hugging Face's datasets. They iterate in batches, many times faster than by index."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._class_names = class_names_of(dataset)

    def __iter__(self) -> Iterator[object]:
        return map(with_class_names, map(without_padding, self._dataset), repeat(self._class_names))

    def __getitem__(self, index: int) -> object:
        return with_class_names(without_padding(self._dataset[index]), self._class_names)


def _undecoded(dataset: Any, columns: Collection[str]) -> Any:
    """`datasets` would fetch any URL, and fail on a damaged image without naming its row. A transform needs pixels."""
    names = [name for name in dataset.features if normalize_name(name) in columns]
    if not names or dataset.format["type"] == "custom":
        return dataset
    dataset = copy.deepcopy(dataset)  # but for its table. `cast_column` would write a column of lists again
    for name in names:
        feature = getattr(whole := dataset.features[name], "feature", whole)
        if hasattr(feature, "decode"):
            feature.decode = False
            dataset.info.features[name] = whole
    return dataset


def _find(path: str, split: str | None, default_splits: Sequence[str]) -> list[Path]:
    try:
        return find_files(path, split, default_splits)
    except OSError as error:
        raise UsageError(f"{path[:200]} cannot be read: {error.strerror}.") from error


def _load_dataset(path: str, source: Source, stage: str, *, saved: bool) -> Any:
    hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) and suffix_of(path) not in SUFFIXES
    require(
        hub_id or os.path.isdir(path),
        f"No data file matches {path!r} (the working folder is {os.getcwd()}). Prompts themselves go in a list."
        if not os.path.isfile(path)
        else f"{path} is one file, so it has no configuration {source.config!r}. Leave `config` out.",
    )
    import datasets

    try:
        if saved:
            return datasets.load_from_disk(path)
        split = source.split or ("train" if stage == "train" else None)
        return datasets.load_dataset(
            path, source.config, split=split, **{"streaming": True} if source.streaming else {}
        )
    except Exception as error:  # the hub client, the network and Arrow share no base class
        kind = "The folder cannot" if os.path.isdir(path) else "There is no such file or folder, and it cannot"
        raise UsageError(f"{path}: {kind} be loaded as a Hugging Face data set: {error}") from error


def _indexable(data: Any, source: Source, stage: str) -> Any:
    if _is_instance(data, "datasets", "DatasetDict") or _is_instance(data, "datasets", "IterableDatasetDict"):
        wanted = [source.split] if source.split else DEFAULT_SPLITS[stage]
        split = next((name for name in wanted if name in data), None)
        require(split, f"{source.name} has no split {wanted[0]!r}. Set `Source.split` to one of {listing(data)}.")
        data = data[split]
    if _is_instance(data, "pandas", "DataFrame"):
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
        return [without_padding(row) if any(map(is_array_of_objects, row.values())) else row for row in rows]
    if _is_instance(data, "pandas", "Series"):
        return data.tolist()
    require(
        not isinstance(data, DataLoader),
        "A DataLoader cannot be used, because the data module orders and batches the rows. Pass `loader.dataset`.",
    )
    if is_stream(data):
        require(stage != "train", "A stream must be the only source to train on, without `val_share` or a `weight`.")
        rows = list(islice(rows_of(data), _MOST_HELD_OUT_ROWS + 1))
        require(
            len(rows) <= _MOST_HELD_OUT_ROWS, f"A stream to {stage} on may have at most {_MOST_HELD_OUT_ROWS:,} rows."
        )
        return rows
    require(
        hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping),
        f"Rows cannot be read by index from a {type(data).__name__}. Pass a path, a hub id, a map-style dataset, an "
        "`IterableDataset`, or a list of strings or dicts.",
    )
    return data


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
