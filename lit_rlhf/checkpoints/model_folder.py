"""Puts an export into its folder, and backs up any other model that was there.

Afterwards the folder holds that model alone, beside any files that are not a model's.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.preprocessors import TOKENIZER_FILES
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.core.errors import UsageError, require

# This file records whose weights the folder holds ("lineage"), the export options ("form"), and the size and date of
# each file as it was written ("files").
MANIFEST = "lit_rlhf.json"
CARD = "README.md"
# The card gets this name if the folder has a README.md of the user's.
SECOND_CARD = "model_card.md"
# Without one of these files, nothing loads the folder. They are deleted first and moved in last, so that a folder
# which is half replaced never loads.
_ENTRY_FILES = ("config.json", "adapter_config.json", "weights.pt")
# These patterns match every file that transformers or peft would read.
_MODEL_FILES = (
    *_ENTRY_FILES,
    *TOKENIZER_FILES,
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_model.*",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)


@contextmanager
def replacing(folder: Path, metadata: RunMetadata, options: Mapping[str, object]) -> Iterator[Path]:
    """Yield a local folder to write the model's files to. They reach `folder` only if all of them were written."""
    require_writable(folder, metadata)
    old_manifest = _read_manifest(folder)
    _require_same_format(folder, old_manifest, metadata, options)
    target = folder.resolve()
    # A folder that exists may be a mount point, in a parent that cannot be written. A remote one cannot be renamed.
    # In both cases the files are staged inside the folder, and moved one by one.
    stages_inside = target.exists() or storage.is_remote(target)
    staged = storage.staging_path(target / "export" if stages_inside else target)
    with storage.writing(folder, staged):
        storage.remove(staged)
        staged.mkdir(parents=True, exist_ok=True)
        with _local_folder_for(staged) as local:
            yield local
        if (staged / CARD).exists() and _has_users_readme(target, old_manifest):
            (staged / CARD).rename(staged / SECOND_CARD)
        written = {name: _size_and_date(staged / name) for name in _file_names(staged, "**/*")}
        manifest = {"lineage": metadata.lineage, "form": options, "files": written}
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        if stages_inside:
            _remove_old_model(target, metadata, old_manifest, incoming=set(written))
            _move_in(staged, target)
        else:
            staged.rename(target)


def require_writable(folder: Path, metadata: RunMetadata) -> None:
    """Refuse a folder that cannot be written, or from which the run loads one of its models."""
    require(not folder.is_file(), f"Cannot export to {folder}: it is a file.")
    is_remote = storage.is_remote(folder)
    if not is_remote:
        sources = [Path(source).resolve() for source in metadata.sources if source]
        require(
            folder.resolve() not in sources,
            f"Cannot export to {folder}: the run loads that folder, and its checkpoints would no longer open. Export "
            "to another one.",
        )
    try:
        if is_remote:
            storage.require_writable(folder)
        else:
            tempfile.TemporaryFile(dir=scratch_place(folder)).close()
    except OSError as error:
        raise UsageError(f"Cannot export to {folder}: {error.strerror or error}.") from error


def scratch_place(folder: Path) -> Path | None:
    """Return an existing folder on the export's own disk, for temporary files. A remote export has none."""
    if storage.is_remote(folder):
        return None
    ancestors = (folder.absolute(), *folder.absolute().parents)
    return next(path for path in ancestors if os.path.lexists(path))


def holds(folder: Path, metadata: RunMetadata, options: Mapping[str, object]) -> bool:
    """Return whether the folder is a complete export of these very weights, with these export options."""
    manifest = _read_manifest(folder)
    lineage = [list(entry) for entry in metadata.lineage]
    if manifest.get("lineage") != lineage or manifest["form"] != options:
        return False
    for name, (size, _) in manifest["files"].items():
        if name in (CARD, SECOND_CARD):
            continue
        if not (folder / name).is_file():
            return False
        is_weights = name.endswith((".safetensors", ".pt"))  # Users may edit the other files.
        if is_weights and (folder / name).stat().st_size != size:
            return False
    return True


def is_model_file(name: str) -> bool:
    """Return whether transformers or peft would read a file with this path inside a model's folder."""
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in _MODEL_FILES)


def exported_files(folder: Path) -> list[str]:
    """Return the names of the files that the export wrote."""
    return list(_read_manifest(folder)["files"])


def _require_same_format(
    folder: Path, manifest: Mapping[str, Any], metadata: RunMetadata, options: Mapping[str, object]
) -> None:
    """Refuse to replace an adapter by its merged model, or the reverse. A user who exports both wants to keep both."""
    if manifest and _metadata_of(manifest).lineage == metadata.lineage:
        holds_adapter = manifest["form"]["adapter"]
        content = "an adapter" if holds_adapter else "a whole model"
        require(holds_adapter == options["adapter"], f"{folder} already holds {content}; use another folder.")


@contextmanager
def _local_folder_for(staged: Path) -> Iterator[Path]:
    """Yield a local folder whose files end up in `staged`. transformers writes only to a disk."""
    if not storage.is_remote(staged):
        yield staged
        return
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        staged.fs.put(f"{local}/", f"{staged.path}/", recursive=True)  # type: ignore[attr-defined]


def _has_users_readme(folder: Path, manifest: Mapping[str, Any]) -> bool:
    """Return whether the folder has a README.md that is not the card of the model in it."""
    return (folder / CARD).exists() and CARD not in _model_files(folder, manifest)


def _remove_old_model(folder: Path, metadata: RunMetadata, manifest: Mapping[str, Any], incoming: set[str]) -> None:
    """Delete the old model's files and any that the `incoming` ones would overwrite. Other work is backed up first."""
    names = _model_files(folder, manifest) | {name for name in incoming if (folder / name).exists()}
    if names and not _may_overwrite(folder, names, manifest, metadata):
        _back_up(folder, names, manifest)
    for name in sorted(names, key=lambda name: name not in _ENTRY_FILES):
        (folder / name).unlink()


def _may_overwrite(folder: Path, names: set[str], manifest: Mapping[str, Any], metadata: RunMetadata) -> bool:
    """Return whether these files are an unedited export of an earlier step of the same `fit`.

    An export of an earlier `fit` does not count. It may have been shipped, or be another run's base.
    """
    if not manifest:
        return False
    old = _metadata_of(manifest)
    if old.launch != metadata.launch or not metadata.continues(old):
        return False
    return all(manifest["files"].get(name) == _size_and_date(folder / name) for name in names)


def _back_up(folder: Path, names: set[str], manifest: Mapping[str, Any]) -> None:
    """Copy these files of a folder, and its manifest, into the backups beside it."""
    old = None
    if manifest:
        old = _metadata_of(manifest)
        names = names | {MANIFEST}
    backup = storage.backup_path(folder, old)
    staged = storage.staging_path(backup)
    with storage.writing(backup, staged):
        storage.remove(staged)
        for name in names:
            _link_or_copy(folder / name, staged / name)
        staged.rename(backup)
    rank_zero_info(f"{folder} held another model, or files named like a model's. They are now in {backup}.")


def _link_or_copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if storage.is_remote(file):
        file.fs.copy(file.path, copy.path)  # type: ignore[attr-defined]
        return
    try:
        os.link(file.resolve(), copy)
    except OSError:  # The copy is on another file system, or on one without links.
        shutil.copy2(file, copy)


def _move_in(staged: Path, folder: Path) -> None:
    """Move the staged files into the folder: the manifest first, and the entry files last."""
    names = sorted(_file_names(staged, "**/*"), key=lambda name: (name in _ENTRY_FILES, name != MANIFEST))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        storage.move(staged / name, folder / name)
    storage.remove(staged)


def _model_files(folder: Path, manifest: Mapping[str, Any]) -> set[str]:
    """Return the names of the files that belong to the model in a folder, whoever wrote it."""
    names = set()
    for pattern in _MODEL_FILES:
        names.update(_file_names(folder, pattern))
    readme = folder / CARD
    if names and readme.is_file() and readme.read_bytes().startswith(b"---"):  # A card begins with a YAML header.
        names.add(CARD)
    names.update(name for name in manifest.get("files", ()) if (folder / name).is_file())
    return names


def _file_names(folder: Path, pattern: str) -> list[str]:
    """Return the files that match a glob pattern, as paths relative to the folder."""
    paths = storage.search(folder, pattern)
    return [path.relative_to(folder.resolve()).as_posix() for path in paths if path.is_file()]


def _size_and_date(file: Path) -> list[int]:
    """Return what changes when a file is edited. A remote file's date counts as 0, since a move changes it too."""
    status = file.stat()
    if storage.is_remote(file):
        return [status.st_size, 0]
    return [status.st_size, status.st_mtime_ns]


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Return a folder's manifest, or an empty dict if it has no valid one.

    The folder may have been downloaded, so a manifest that names a file outside it is not valid.
    """
    try:
        manifest = json.loads((folder / MANIFEST).read_text("utf-8"))
        paths = [Path(name) for name in manifest["files"]]
        stays_inside = not any(path.is_absolute() or ".." in path.parts for path in paths)
        if stays_inside and _metadata_of(manifest).run.isalnum() and "adapter" in manifest["form"]:
            return manifest
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return {}


def _metadata_of(manifest: Mapping[str, Any]) -> RunMetadata:
    return RunMetadata([(str(launch), int(step)) for launch, step in manifest["lineage"]])
