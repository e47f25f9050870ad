"""Which files a path, folder or glob means. Where their names leave that in doubt, the user has to choose."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.files import SUFFIXES, suffix_of
from lit_rlhf.formats.rows import listing

_EVERY_FILE = "all"  # as a `split`
_SPLITS = {
    **dict.fromkeys(("train", "training", "训练"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "验证"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "测试"), "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?:s|set|data)?(?![a-z])")
_SHARD_NUMBER = re.compile(r"[-_. ]*(?:[0-9a-f]{16}|(?:part|shard|chunk|of)?[-_]?\d+)")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_UNREADABLE_DATA = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".arrow", ".feather", ".avro", ".orc", ".xml"),
    *(".pkl", ".pickle", ".h5", ".db", ".sqlite", ".zst", ".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"),
)
_WAY_OUT = (
    "Name the files that you mean, in a list or a narrower glob, or set `Source.split` to a word of their names. "
    f'split="{_EVERY_FILE}" reads them all.'
)


def find_files(pattern: str, split: str | None, default_splits: Sequence[str]) -> list[Path]:
    """Return the files in a fixed order, or none if nothing by that name exists."""
    path = Path(pattern).expanduser()
    if path.is_file():
        require(split is None, f"{path} is one file, so it has no split {split!r}. Leave `split` out.")
        return [path]
    if path.is_dir():
        folder = path
        files = [file for file in sorted(path.rglob("*")) if _is_data(file, folder)]
        require(files, f"The folder {path} holds no data file ({', '.join(SUFFIXES)}, or gzip of those).")
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
        files = [file for file in matches if _is_data(file, file.parent)]
        if not files:
            return []
        folder = Path(os.path.commonpath([file.parent for file in files]))
    names = [file.relative_to(folder).as_posix() for file in files]
    try:
        chosen = _choose(names, split, default_splits, is_glob=not path.is_dir())
    except UsageError as error:
        raise UsageError(f"{path}: {error} {_WAY_OUT}") from None
    unreadable = [name for name in chosen if suffix_of(name) not in SUFFIXES]
    require(
        not unreadable,
        f"{path} holds {listing(unreadable)}, which cannot be read. Save the data as one of {', '.join(SUFFIXES)}, "
        "or name the other files in a list or a glob.",
    )
    return [folder / name for name in chosen]


def _is_data(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith((".", "__", "~$")) for part in file.relative_to(folder).parts)
    holds_data = suffix_of(file) in (*SUFFIXES, *_UNREADABLE_DATA) and file.stem.lower() not in _NOT_DATA
    return holds_data and not is_hidden and file.is_file()


def _choose(names: list[str], split: str | None, default_splits: Sequence[str], *, is_glob: bool) -> list[str]:
    if split == _EVERY_FILE:
        return names
    if split:
        return _of_one_set(_named_for(split.lower(), names), split)
    kinds = {_splits_in(name) for name in names}
    if kinds == {frozenset()} or (is_glob and len(kinds) == 1):
        return names
    require(not is_glob, f"it matches files of different splits: {listing(names)}.")
    if "train" in default_splits:
        unclear = [name for name in names if len(_splits_in(name)) != 1]
        require(not unclear, f"among {listing(names)}, it is not clear whether {listing(unclear)} is for training.")
    for wanted in default_splits:
        if chosen := [name for name in names if _splits_in(name) == {wanted}]:
            return _of_one_set(chosen, wanted)
    raise UsageError(f"no file is named for the split {default_splits[0]!r}: {listing(names)}.")


def _words(name: str) -> str:
    """Return a file's name in lower case, with the words of camel case apart."""
    return re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _splits_in(name: str) -> frozenset[str]:
    return frozenset(_SPLITS[word] for word in _SPLIT_WORD.findall(_words(name)))


def _named_for(split: str, names: list[str]) -> list[str]:
    """Return the files that have this very name, else those that have it as a word, else those of a synonym."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])")
    candidates = (
        [name for name in names if split in (_SHARD_NUMBER.sub("", part) for part in re.split("[/.]", name.lower()))],
        [name for name in names if word.search(name.lower())],
        [name for name in names if _SPLITS.get(split) in _splits_in(name)],
    )
    require(any(candidates), f"no file is named for the split {split!r}: {listing(names)}.")
    return next(filter(None, candidates))


def _of_one_set(names: list[str], split: str) -> list[str]:
    """Return the names if they are shards of one data set: numbered files, or the files of one split's folder."""
    data_sets = set()
    for name in names:
        parts = name.split("/")
        last = next((at for at, part in enumerate(parts) if _splits_in(part) or split.lower() in part.lower()), 0)
        data_sets.add(_SHARD_NUMBER.sub("", "/".join(parts[: last + 1])))
    require(len(data_sets) == 1, f"several data sets are named for the split {split!r}: {listing(names)}.")
    return names
