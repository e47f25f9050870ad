"""Finds the data files that a path, folder or glob means. If their names leave that in doubt, the user must choose."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.files import SUFFIXES, suffix_of
from lit_rlhf.formats.rows import listing

_ALL_SPLITS = "all"  # This value of `split` reads every file.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "训练"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "验证"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "测试"), "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?:s|set|data)?(?![a-z])")
_SHARD_NUMBER = re.compile(r"[-_. ]*(?:[0-9a-f]{16}|(?:part|shard|chunk|of)?[-_]?\d+)")
_HIDDEN_PREFIXES = (".", "__", "~$")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
# These files hold data that we cannot read. They are refused, so that none is skipped in silence.
_UNREADABLE_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".arrow", ".feather", ".avro", ".orc", ".xml"),
    *(".pkl", ".pickle", ".h5", ".db", ".sqlite", ".zst", ".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"),
)
_ADVICE = (
    "Name the files that you mean, in a list or a narrower glob, or set `Source.split` to a word of their names. "
    f'split="{_ALL_SPLITS}" reads them all.'
)


def find_files(pattern: str, split: str | None, default_splits: Sequence[str]) -> list[Path]:
    """Return the files to read in a fixed order, or an empty list if nothing by that name exists.

    Args:
        pattern: A file, a folder or a glob.
        split: The split that the user asked for, if any.
        default_splits: The splits that are looked for otherwise, in order of preference.
    """
    path = Path(pattern).expanduser()
    if path.is_file():
        require(split is None, f"{path} is one file, so it has no split {split!r}. Leave `split` out.")
        return [path]
    folder, names = _data_files(path)
    if not names:
        return []
    try:
        names = _files_of_split(names, split, default_splits, is_glob=not path.is_dir())
    except UsageError as error:
        raise UsageError(f"{path}: {error} {_ADVICE}") from None
    unreadable = [name for name in names if suffix_of(name) not in SUFFIXES]
    require(
        not unreadable,
        f"{path} holds {listing(unreadable)}, which cannot be read. Save the data as one of {', '.join(SUFFIXES)}, "
        "or name the other files in a list or a glob.",
    )
    return [folder / name for name in names]


def _data_files(path: Path) -> tuple[Path, list[str]]:
    """Return the folder that holds all data files of a folder or glob, and their paths relative to it."""
    folder = path
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_data(file, folder)]
        require(files, f"The folder {path} holds no data file ({', '.join(SUFFIXES)}, or gzip of those).")
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
        files = [file for file in matches if _is_data(file, file.parent)]
        if files:
            folder = Path(os.path.commonpath([file.parent for file in files]))
    return folder, [file.relative_to(folder).as_posix() for file in files]


def _is_data(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(_HIDDEN_PREFIXES) for part in file.relative_to(folder).parts)
    holds_data = suffix_of(file) in (*SUFFIXES, *_UNREADABLE_SUFFIXES) and file.stem.lower() not in _NOT_DATA
    return holds_data and not is_hidden and file.is_file()


def _files_of_split(names: list[str], split: str | None, default_splits: Sequence[str], *, is_glob: bool) -> list[str]:
    """Return the names of the files that belong to the split, and raise if the names leave that in doubt."""
    if split == _ALL_SPLITS:
        return names
    if split:
        matching = _files_named_for(split.lower(), names)
        _require_one_data_set(matching, split)
        return matching

    if not any(map(_splits_in, names)):
        return names
    if is_glob:
        is_one_split = len({_splits_in(name) for name in names}) == 1
        require(is_one_split, f"it matches files of different splits: {listing(names)}.")
        return names

    if "train" in default_splits:
        unclear = [name for name in names if len(_splits_in(name)) != 1]
        require(not unclear, f"among {listing(names)}, it is not clear whether {listing(unclear)} is for training.")
    for default_split in default_splits:
        matching = [name for name in names if _splits_in(name) == {default_split}]
        if matching:
            _require_one_data_set(matching, default_split)
            return matching
    raise UsageError(f"no file is named for the split {default_splits[0]!r}: {listing(names)}.")


def _splits_in(name: str) -> frozenset[str]:
    """Return the splits, out of train, validation and test, that the words of a file's name mention."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # This takes the words of camel case apart.
    words = re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", words)
    return frozenset(_SPLIT_OF_WORD[word] for word in _SPLIT_WORD.findall(words))


def _files_named_for(split: str, names: list[str]) -> list[str]:
    """Return the files that have this very name, or else those that have it as a word, or else those of a synonym."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])")
    by_exact_name = [name for name in names if split in _unnumbered_parts(name)]
    by_word = [name for name in names if word.search(name.lower())]
    by_synonym = [name for name in names if _SPLIT_OF_WORD.get(split) in _splits_in(name)]
    matching = by_exact_name or by_word or by_synonym
    require(matching, f"no file is named for the split {split!r}: {listing(names)}.")
    return matching


def _unnumbered_parts(name: str) -> list[str]:
    """Return the pieces of a path between its slashes and dots, in lower case and without shard numbers."""
    return [_SHARD_NUMBER.sub("", part) for part in re.split("[/.]", name.lower())]


def _require_one_data_set(names: list[str], split: str) -> None:
    """Refuse files that are not shards of one data set, which are numbered files or the files of one split's folder."""
    data_sets = {_data_set_of(name, split) for name in names}
    require(len(data_sets) == 1, f"several data sets are named for the split {split!r}: {listing(names)}.")


def _data_set_of(name: str, split: str) -> str:
    """Return a file's path up to the folder or file name that mentions a split, without shard numbers."""
    parts = name.split("/")
    length = 1
    for position, part in enumerate(parts, 1):
        if _splits_in(part) or split.lower() in part.lower():
            length = position
            break
    return _SHARD_NUMBER.sub("", "/".join(parts[:length]))
