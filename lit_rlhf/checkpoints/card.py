"""Writes the model card of an export."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.formats.prompt_template import fill
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.reading.record import Record

_PROMPTING_HEADING = (
    "How to prompt it\n\nThe model was trained on prompts in this form. Put your text in place of the names in braces "
    "in `whole_prompt`, or pass the other settings to the chat template yourself."
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# We know under which names the classes of these packages take secrets.
_KNOWN_PACKAGES = ("lit_rlhf.", "torch.", "bitsandbytes.")


def model_card(
    metadata: RunMetadata,
    *,
    base: str | None,
    settings: Mapping[str, Any],
    adapter: bool,
    revision: str | None = None,
    prompting: Mapping[str, Any] | None = None,
    base_options: Mapping[str, Any] | None = None,
) -> str:
    """Return the card as Markdown. The user's text appears only in YAML blocks, where it cannot become markup."""
    settings = without_secrets(_without_foreign_arguments(settings))
    base = without_secrets(base)
    sections: dict[str, Mapping[str, Any]] = {
        _PROMPTING_HEADING: prompting or {},
        "Load the base model with these options": base_options or {},
        "Training": _describe_training(metadata, base, revision),
        "Final metrics": _final_metrics(metadata),
        "Settings": {name: value for name, value in settings.items() if not name.startswith("_")},
    }
    subject = "A LoRA adapter" if adapter else "A model"
    parts = [_front_matter(metadata, base, adapter=adapter), f"# {subject} trained with lit_rlhf\n"]
    for heading, values in sections.items():
        if values:
            parts.append(f"## {heading}\n\n{_yaml_block(values)}")
    return "\n".join(parts)


def describe_prompting(prompt_format: Mapping[str, Any], tools: Sequence[dict], formatter: Formatter) -> dict[str, Any]:
    """Return the settings that shaped the run's prompts, and a prompt as the model read it."""
    names = ("system_prompt", "template", "prefill", "chat_template_kwargs")
    description = {name: without_secrets(prompt_format[name]) for name in names if prompt_format.get(name)}
    task = None
    if tools:
        description["tools"] = list(tools)  # A schema holds no secrets, whatever its arguments are called.
        task = ""
    if not description and not prompt_format.get("chat"):
        return {}
    template = prompt_format.get("template") or "{prompt}"
    text_with_placeholders = fill(template, lambda column: f"{{{column}}}")
    record = Record("prompt", text_with_placeholders, tools=tools, task=task)
    description["apply_chat_template"] = formatter.uses_chat(record)
    with suppress(UsageError):  # A chat template may refuse a prompt of one turn.
        description["whole_prompt"] = without_secrets(formatter.prompt(record).text)
    return description


def _front_matter(metadata: RunMetadata, base: str | None, *, adapter: bool) -> str:
    """Return the YAML header that the hub reads."""
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["lit_rlhf"]}
    if metadata.algorithm:
        header["tags"].append(metadata.algorithm.lower())
    if base and _HUB_ID.fullmatch(base) and not os.path.exists(base):  # The hub refuses a card that names a folder.
        header["base_model"] = base
    return f"---\n{yaml.safe_dump(header)}---\n"


def _describe_training(metadata: RunMetadata, base: str | None, revision: str | None) -> dict[str, Any]:
    training: dict[str, Any] = {"base_model": base, "algorithm": metadata.algorithm or None}
    if metadata.step:  # The step is also 0 if other processes did the training, as under `ddp_spawn`.
        training["steps"] = metadata.step
        training["run"] = metadata.run
    if revision:
        training["base_revision"] = revision
    return training


def _final_metrics(metadata: RunMetadata) -> dict[str, float]:
    """Return the last logged metrics to six digits, without those that measure the hardware."""
    metrics = {}
    for name, value in sorted(metadata.metrics.items()):
        if not name.startswith(("time/", "speed/")):
            metrics[name] = float(f"{value:.6g}")
    return metrics


def _without_foreign_arguments(settings: Any) -> Any:
    """Return the settings without the arguments of the user's own classes.

    A card is published, and such a class may take a secret under any name.
    """
    if isinstance(settings, list):
        return [_without_foreign_arguments(item) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    if "class_path" in settings and not str(settings["class_path"]).startswith(_KNOWN_PACKAGES):
        return {"class_path": str(settings["class_path"])}
    return {name: _without_foreign_arguments(item) for name, item in settings.items()}


def _yaml_block(values: Mapping[str, Any]) -> str:
    """Return a Markdown code block whose fence is longer than any run of backticks inside it."""
    text = yaml.dump(dict(values), Dumper=_EscapingDumper, sort_keys=False, allow_unicode=True, width=10**9)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}yaml\n{text}{fence}\n"


class _EscapingDumper(yaml.SafeDumper):
    """Writes line breaks as escapes, since those of a prompt have to be copied exactly."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        if "\n" in value:
            style = '"'
        return super().represent_scalar(tag, value, style)
