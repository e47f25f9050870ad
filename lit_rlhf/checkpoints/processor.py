"""The files that tell a server how to prepare a wrapper's images, video and sound."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import cached_file

from lit_rlhf.models.loading import hub_options
from lit_rlhf.models.parts import towers

_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def processor_files(model: nn.Module, model_kwargs: Mapping[str, Any]) -> list[Path]:
    """Those of the model's source. They are copied, since loading a processor would need libraries for each medium."""
    if not (towers(model) and (source := getattr(model, "name_or_path", None))):
        return []
    options = {key: value for key, value in hub_options(model_kwargs).items() if key != "trust_remote_code"}
    found = []
    for name in _FILES:
        try:
            found.append(Path(cached_file(source, name, **options) or ""))
        except OSError:  # a processor has only some of them
            continue
    return found


def copy_processor(files: list[Path], folder: Path) -> None:
    """After the tokenizer: a processor would prefer an old chat_template.json to the template that the run used."""
    for file in files:
        if file.name != "chat_template.json" or not (folder / "chat_template.jinja").exists():
            shutil.copyfile(file, folder / file.name)
