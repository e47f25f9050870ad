"""Puts an export in place. The folder then holds that model alone, beside whatever is not a model's file."""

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
from lit_rlhf.checkpoints.base_tokenizer import TOKENIZER_FILES
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.core.errors import UsageError, require

MANIFEST = "lit_rlhf.json"  # whose weights the folder holds, in which form, and the files as they were written
CARD, SECOND_CARD = "README.md", "model_card.md"
_OPENERS = ("config.json", "adapter_config.json", "weights.pt")  # without these, nothing loads the folder
_MODEL_FILES = (  # what transformers or peft would read
    *_OPENERS,
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "generation_config.json"),
    *TOKENIZER_FILES,
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "*processor_config.json"),
)


def require_writable(folder: Path, metadata: RunMetadata) -> None:
    require(not folder.is_file(), f"Cannot export to {folder}: it is a file.")
    for source in metadata.sources:
        require(
            not source or storage.is_remote(folder) or Path(source).resolve() != folder.resolve(),
            f"Cannot export to {folder}: the run loads that folder, and its checkpoints would no longer open. Export "
            "to another one.",
        )
    try:
        if storage.is_remote(folder):
            storage.require_writable(folder)
        else:
            nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"Cannot export to {folder}: {error.strerror or error}.") from error


def holds(folder: Path, metadata: RunMetadata, form: Mapping[str, object]) -> bool:
    """Whether the folder is a whole export of these very weights, in this form."""
    manifest = _manifest(folder)
    same = manifest.get("lineage") == [list(launch) for launch in metadata.lineage] and manifest["form"] == form
    sizes = {name: size for name, (size, _) in manifest.get("files", {}).items() if name not in (CARD, SECOND_CARD)}
    weights = [name for name in sizes if name.endswith((".safetensors", ".pt"))]  # users may edit the others
    is_whole = all((folder / name).is_file() for name in sizes) and all(
        _state(folder / n)[0] == sizes[n] for n in weights
    )
    return same and is_whole


def is_model_file(name: str) -> bool:
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in _MODEL_FILES)


def exported_files(folder: Path) -> list[str]:
    return list(_manifest(folder)["files"])


@contextmanager
def replacing(folder: Path, metadata: RunMetadata, form: Mapping[str, object]) -> Iterator[Path]:
    """Gives a folder to write the model's files to. They reach `folder` only if all were written."""
    require_writable(folder, metadata)
    earlier = _manifest(folder)
    if earlier and _metadata_of(earlier).lineage == metadata.lineage:
        # The user wants both forms, and not one in place of the other.
        held = "an adapter" if earlier["form"]["adapter"] else "a whole model"
        require(earlier["form"]["adapter"] == form["adapter"], f"{folder} already holds {held}; use another folder.")
    target = folder.resolve()
    # A folder that exists may be a mount point, in a parent that cannot be written. A remote one cannot be renamed.
    exists = target.exists() or storage.is_remote(target)
    staged = storage.staging_path(target / "export" if exists else target)
    with storage.writing(folder, staged):
        storage.remove(staged)
        staged.mkdir(parents=True, exist_ok=True)
        if storage.is_remote(staged):
            with tempfile.TemporaryDirectory() as local:  # transformers writes to a disk only
                yield Path(local)
                staged.fs.put(f"{local}/", f"{staged.path}/", recursive=True)  # type: ignore[attr-defined]
        else:
            yield staged
        if (staged / CARD).exists() and (target / CARD).exists() and CARD not in _model_files(target, earlier):
            (staged / CARD).rename(staged / SECOND_CARD)
        written = {name: _state(staged / name) for name in _names(staged, "**/*")}
        manifest = {"lineage": metadata.lineage, "form": form, "files": written}
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        if exists:
            _clear(target, metadata, earlier, incoming=set(written))
            _move_in(staged, target)
        else:
            staged.rename(target)


def _clear(folder: Path, metadata: RunMetadata, manifest: Mapping[str, Any], incoming: set[str]) -> None:
    names = _model_files(folder, manifest) | {name for name in incoming if (folder / name).exists()}
    found = _metadata_of(manifest) if manifest else None
    untouched = all(manifest.get("files", {}).get(name) == _state(folder / name) for name in names)
    # An export of an earlier `fit` may have been shipped, or be another run's base.
    if names and not (found and untouched and found.launch == metadata.launch and metadata.continues(found)):
        backup = storage.backup_path(folder, found)
        staged = storage.staging_path(backup)
        with storage.writing(backup, staged):
            storage.remove(staged)
            for name in names | ({MANIFEST} if manifest else set()):
                _duplicate(folder / name, staged / name)
            staged.rename(backup)
        rank_zero_info(f"{folder} held another model, or files named like a model's. They are now in {backup}.")
    for name in sorted(names, key=lambda name: name not in _OPENERS):
        (folder / name).unlink()


def _duplicate(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if storage.is_remote(file):
        file.fs.copy(file.path, copy.path)  # type: ignore[attr-defined]
        return
    try:
        os.link(file.resolve(), copy)
    except OSError:  # another file system, or one without links
        shutil.copy2(file, copy)


def _move_in(staged: Path, folder: Path) -> None:
    for name in sorted(_names(staged, "**/*"), key=lambda name: (name in _OPENERS, name != MANIFEST)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        storage.move(staged / name, folder / name)
    storage.remove(staged)


def _model_files(folder: Path, manifest: Mapping[str, Any]) -> set[str]:
    names = {name for pattern in _MODEL_FILES for name in _names(folder, pattern)}
    if names and (folder / CARD).is_file() and (folder / CARD).read_bytes().startswith(b"---"):  # a card's metadata
        names.add(CARD)
    return names | {name for name in manifest.get("files", ()) if (folder / name).is_file()}


def _names(folder: Path, pattern: str) -> list[str]:
    return [path.relative_to(folder.resolve()).as_posix() for path in storage.search(folder, pattern) if path.is_file()]


def _state(file: Path) -> list[int]:
    """Return what changes when a file is edited. A remote file's date changes when it is moved, too."""
    return [file.stat().st_size, 0 if storage.is_remote(file) else file.stat().st_mtime_ns]


def _manifest(folder: Path) -> dict[str, Any]:
    """Empty for a folder that we did not write. A downloaded one is not trusted to name files outside itself."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text("utf-8"))
        inside = all(not Path(name).is_absolute() and ".." not in Path(name).parts for name in manifest["files"])
        return manifest if inside and _metadata_of(manifest).run.isalnum() and "adapter" in manifest["form"] else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _metadata_of(manifest: Mapping[str, Any]) -> RunMetadata:
    return RunMetadata([(str(launch), int(step)) for launch, step in manifest["lineage"]])
