"""Opens a source of rows: files, a data set on the Hugging Face hub, or an object in memory."""

import codecs
import copy
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from lit_rlhf.formats.streams import Block, is_instance_of, is_stream, rows_of

# For each stage, these splits are looked for in order, unless the user names one.
DEFAULT_SPLITS = {"train": ("train",), "validate": ("validation", "test"), "test": ("test",)}
_MAX_HELD_OUT_ROWS = 100_000
_RESERVED_LABELS = ("source", "reward", "completion", "loss")  # These say nothing, or start a pooled metric's name.
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")  # Hugging Face's `save_to_disk` writes one of these.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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
        encoding: The encoding, such as cp1252, of text files that are not UTF-8 and have no byte-order mark.
        decimal: The decimal mark of the numbers in a CSV or TSV file. With a comma, `1.234,5` is read as `1234.5`.
        label: The name of this source's validation and test metrics, when there are several sources. By default it is
            the file's name.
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
        """The name by which messages refer to this source."""
        if isinstance(self.path, Block):
            block = self.path
            first_row = block.place["row"]
            if first_row == 0:
                return f"the first {len(block)} rows of {block.name}"
            return f"the {len(block)} rows of {block.name} after row {first_row:,}"
        if isinstance(self.path, _FileStream):
            return self.path.name
        if isinstance(self.path, str | os.PathLike):
            return without_secrets(str(self.path))
        return f"the {type(self.path).__name__}"


def as_sources(data: Any) -> list[Source]:
    """Return whatever a user may give as `prompts` as a list of sources."""
    if not _is_list_of_sources(data):
        return [_as_source(data)]
    sources = [_as_source(item) for item in data]
    has_weight = [source.weight is not None for source in sources]
    require(all(has_weight) or not any(has_weight), "Give every source of a mixture a `weight`, or give none a weight.")
    return sources


def _as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    return Source(data)


def _is_list_of_sources(data: object) -> bool:
    """Return whether this is a list of sources or of files, as opposed to a list of rows."""
    if not isinstance(data, list | tuple) or not data:
        return False
    return any(isinstance(item, Source) for item in data) or all(map(_names_a_file, data))


def _names_a_file(item: object) -> bool:
    """Return whether an item of a list is a data file's path. Nobody means to train on the prompt "train.jsonl"."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return suffix_of(item) in SUFFIXES and (not re.search(r"\s", item) or os.path.isfile(item))


def labels_of(sources: Sequence[Source]) -> list[str]:
    """Return a different label for each source, fit for a metric's name. A single source gets an empty label."""
    if len(sources) == 1:
        return [""]
    labels: list[str] = []
    for number, source in enumerate(sources, 1):
        label = source.label or _default_label(source)
        label = re.sub(r"[^\w.-]+", "_", label).strip("_") or "source"
        if label in labels or label in _RESERVED_LABELS:
            label = f"{label}_{number}"
        labels.append(label)
    return labels


def _default_label(source: Source) -> str:
    if not isinstance(source.path, str | os.PathLike):
        return ""
    stem = Path(source.name).name.split(".")[0]
    return "_".join(filter(None, (stem, source.config, source.split)))


def open_source(
    source: Source,
    stage: str,
    stats: ReadStats,
    *,
    names: Collection[str],
    by_position: bool,
    images: Collection[str] = (),
) -> tuple[Rows, Any | None]:
    """Return the source's rows, and the dataset that gives them again by index, if there is one.

    Args:
        source: The source to read.
        stage: "train", "validate" or "test". It decides the default split.
        stats: Counts the rows that are skipped.
        names: The known column names, by which a table's header is recognised.
        by_position: Whether columns are chosen by their position.
        images: The columns that hold images. They stay encoded, for our own reader to check.
    """
    data: Any = source.path
    if isinstance(data, Block):
        return _with_locations(data, data.name, start=data.place["row"]), None
    if isinstance(data, str | os.PathLike):
        path = os.path.expanduser(data)
        require(path.strip(), "The path of the data is empty.")
        is_saved = any(os.path.isfile(os.path.join(path, name)) for name in _SAVED_DATASET_FILES)
        files = [] if is_saved else _files_of(path, source, stage)
        if files:
            if not os.path.isfile(path):
                stats.remarks.append(f"read from {listing(file.name for file in files)}")
            options = FileOptions(names, by_position, source.encoding, source.decimal)
            return chain.from_iterable(read_file(file, stats, options) for file in files), None
        data = _load_dataset(path, source, stage, is_saved=is_saved)

    dataset = _as_indexable(data, source, stage)
    if is_instance_of(dataset, "datasets", "Dataset"):
        dataset = _ArrowRows(_with_images_encoded(dataset, images))
        return _with_locations(dataset, source.name), dataset
    rows = map(dataset.__getitem__, range(len(dataset)))  # Iterating over one of PyTorch's datasets may never end.
    return _with_locations(rows, source.name), dataset


def _with_locations(rows: Iterable[object], name: str, start: int = 0) -> Rows:
    return (((name, "index", index), row) for index, row in enumerate(rows, start))


def stream_of(data: object, *, names: Collection[str], by_position: bool) -> Source | None:
    """Return the source to train on with a stream as its `path`, or None if `data` is not to be streamed."""
    sources = as_sources(data)
    source = sources[0]
    splits: Any = source.path
    split = source.split or "train"
    if is_instance_of(splits, "datasets", "IterableDatasetDict") and split in splits:
        source = replace(source, path=splits[split])
        sources[0] = source
    if not any(candidate.streaming or is_stream(candidate.path) for candidate in sources):
        return None
    require(
        len(sources) == 1,
        "A stream must be the only source to train on. Mix streams with `datasets.interleave_datasets`.",
    )
    if is_stream(source.path):
        return source
    if not isinstance(source.path, str | os.PathLike):
        return None
    path = os.path.expanduser(source.path)
    files = _files_of(path, source, "train")
    if files:
        options = FileOptions(names, by_position, source.encoding, source.decimal)
        return replace(source, path=_FileStream(source.name, files, options))
    return replace(source, path=_load_dataset(path, source, "train", is_saved=False))


class _FileStream(IterableDataset):
    """The rows of some files, which are read anew for each pass. Each row that is a dict knows its file."""

    def __init__(self, name: str, files: list[Path], options: FileOptions) -> None:
        self.name = name
        self._files = files
        self._options = options

    def __iter__(self) -> Iterator[object]:
        for file in self._files:
            for _, row in read_file(file, ReadStats(), self._options):
                if type(row) is dict:
                    row = AnnotatedRow(row)
                if isinstance(row, AnnotatedRow):
                    row.from_file = str(file)
                yield row


def _files_of(path: str, source: Source, stage: str) -> list[Path]:
    """Return the local files that the path means. A source with a `config` has none: `datasets` loads it."""
    if source.config:
        return []
    try:
        return find_files(path, source.split, DEFAULT_SPLITS[stage])
    except OSError as error:
        raise UsageError(f"{path[:200]} cannot be read: {error.strerror}.") from error


def _load_dataset(path: str, source: Source, stage: str, *, is_saved: bool) -> Any:
    """Load a hub id or a folder with Hugging Face's `datasets`. `is_saved` says that `save_to_disk` wrote it."""
    is_hub_id = _HUB_ID.fullmatch(path) and suffix_of(path) not in SUFFIXES
    if not is_hub_id and not os.path.isdir(path):
        if os.path.isfile(path):
            raise UsageError(f"{path} is one file, so it has no configuration {source.config!r}. Leave `config` out.")
        raise UsageError(
            f"No data file matches {path!r} (the working folder is {os.getcwd()}). Prompts themselves go in a list."
        )
    import datasets

    split = source.split or None
    if split is None and stage == "train":
        split = "train"
    try:
        if is_saved:
            return datasets.load_from_disk(path)
        if source.streaming:
            return datasets.load_dataset(path, source.config, split=split, streaming=True)
        return datasets.load_dataset(path, source.config, split=split)
    except Exception as error:  # The errors of the hub client, the network and Arrow share no base class.
        subject = "There is no such file or folder, and it"
        if os.path.isdir(path):
            subject = "The folder"
        raise UsageError(f"{path}: {subject} cannot be loaded as a Hugging Face data set: {error}") from error


def _as_indexable(data: Any, source: Source, stage: str) -> Any:
    """Return data in memory as something that has a length and gives rows by index."""
    if is_instance_of(data, "datasets", "DatasetDict") or is_instance_of(data, "datasets", "IterableDatasetDict"):
        data = _split_of(data, source, stage)
    if is_instance_of(data, "pandas", "DataFrame"):
        return _rows_of_data_frame(data)
    if is_instance_of(data, "pandas", "Series"):
        return data.tolist()
    require(
        not isinstance(data, DataLoader),
        "A DataLoader cannot be used, because the data module orders and batches the rows. Pass `loader.dataset`.",
    )
    if is_stream(data):
        require(stage != "train", "A stream must be the only source to train on, without `val_share` or a `weight`.")
        rows = list(islice(rows_of(data), _MAX_HELD_OUT_ROWS + 1))
        if len(rows) > _MAX_HELD_OUT_ROWS:
            raise UsageError(f"A stream to {stage} on may have at most {_MAX_HELD_OUT_ROWS:,} rows.")
        return rows
    require(
        hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping),
        f"Rows cannot be read by index from a {type(data).__name__}. Pass a path, a hub id, a map-style dataset, an "
        "`IterableDataset`, or a list of strings or dicts.",
    )
    return data


def _split_of(splits: Mapping[str, Any], source: Source, stage: str) -> Any:
    """Return the split of a `DatasetDict` that the source names, or else the stage's default split."""
    candidates: Sequence[str] = DEFAULT_SPLITS[stage]
    if source.split:
        candidates = [source.split]
    for name in candidates:
        if name in splits:
            return splits[name]
    raise UsageError(f"{source.name} has no split {candidates[0]!r}. Set `Source.split` to one of {listing(splits)}.")


def _rows_of_data_frame(frame: Any) -> list[dict]:
    """Return the rows of a pandas `DataFrame`, with None for missing values and lists in place of arrays."""
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    for index, row in enumerate(rows):
        if any(map(is_array_of_objects, row.values())):
            rows[index] = without_padding(row)
    return rows


class _ArrowRows:
    """The rows of a Hugging Face dataset. Iterating reads them in batches, which is many times faster than indexing."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._class_names = class_names_of(dataset)

    def __iter__(self) -> Iterator[object]:
        rows = map(without_padding, self._dataset)
        return map(with_class_names, rows, repeat(self._class_names))

    def __getitem__(self, index: int) -> object:
        return with_class_names(without_padding(self._dataset[index]), self._class_names)


def _with_images_encoded(dataset: Any, image_columns: Collection[str]) -> Any:
    """Return a Hugging Face dataset that does not decode these columns.

    `datasets` would fetch any URL, and would fail on a damaged image without naming its row. A dataset with a transform
    is returned as it is, because the transform needs the pixels.
    """
    names = [name for name in dataset.features if normalize_name(name) in image_columns]
    if not names or dataset.format["type"] == "custom":
        return dataset
    # The copy shares the dataset's table, whereas `cast_column` would write a column of lists again.
    dataset = copy.deepcopy(dataset)
    for name in names:
        column_feature = dataset.features[name]
        image_feature = getattr(column_feature, "feature", column_feature)  # A column may hold a list of images.
        if hasattr(image_feature, "decode"):
            image_feature.decode = False
            dataset.info.features[name] = column_feature
    return dataset
