"""The files that tell a server how to prepare a wrapper's images, video and sound."""

import json
import os
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import nn
from transformers import ProcessorMixin

from lit_rlhf.models.loading import find_file
from lit_rlhf.models.lora import Base
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import towers
from lit_rlhf.models.processor import Processor

_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def processor_files(model: nn.Module, base: Base | None) -> dict[str, str]:
    """Those of the model's source, by name. They are copied, since loading one would need libraries for each medium."""
    return _files_in(base.source, base.model_kwargs) if base and towers(model) else {}


def own_processor_files(networks: Networks) -> dict[str, str]:
    """Those that replace the source's, where the run has another processor or other settings."""
    processor = networks.processor
    is_own = processor and (networks.vision.processor_kwargs or processor.source != networks.policy.model.name_or_path)
    return _files_of(processor) if is_own else {}


@lru_cache(maxsize=4)  # or each checkpoint would ask the hub
def _files_of(processor: Processor) -> dict[str, str]:
    if isinstance(processor.source, ProcessorMixin):
        with tempfile.TemporaryDirectory() as folder:
            processor.source.save_pretrained(folder)
            return _files_in(folder, {})
    files = _files_in(os.fspath(processor.source), processor.model_kwargs) if processor.source else {}
    if processor.vision.processor_kwargs:
        settings = json.loads(processor.stock.to_json_string())
        for name, own in ((_FILES[0], settings), (_FILES[1], settings["image_processor"])):
            files[name] = json.dumps(json.loads(files.get(name, "{}")) | own, indent=2)
    return files


def _files_in(source: str, model_kwargs: Mapping[str, Any]) -> dict[str, str]:
    paths = {name: find_file(source, name, model_kwargs) for name in _FILES}  # a processor has only some of them
    return {name: path.read_text("utf-8") for name, path in paths.items() if path}


def write_processor(files: Mapping[str, str], folder: Path) -> None:
    """After the tokenizer: a processor would prefer an old chat_template.json to the template that the run used."""
    for name in (name for name in _FILES if name in files):
        if name != "chat_template.json" or not (folder / "chat_template.jinja").exists():
            (folder / name).write_text(files[name], "utf-8")
