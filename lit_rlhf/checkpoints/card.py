"""The model card of an export."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.formats.templates import fill
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.reading.record import Record

_PROMPTING = (
    "How to prompt it\n\nThe model was trained on prompts in this form. Put your text in place of the names in braces "
    "in `whole_prompt`, or pass the other settings to the chat template yourself."
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def describe_prompting(prompt_format: Mapping[str, Any], tools: Sequence[dict], formatter: Formatter) -> dict[str, Any]:
    """Return the settings that shaped the run's prompts, and a prompt as the model read it."""
    names = ("system_prompt", "template", "prefill", "chat_template_kwargs")
    described = {name: prompt_format[name] for name in names if prompt_format.get(name)}
    if tools:
        described["tools"] = list(tools)
    if not described and not prompt_format.get("chat"):
        return {}
    template = prompt_format.get("template") or "{prompt}"
    record = Record("prompt", fill(template, "{{{}}}".format), tools=tools, task="" if tools else None)
    described["apply_chat_template"] = formatter.uses_chat(record)
    with suppress(UsageError):  # a template may refuse a prompt of one turn
        described["whole_prompt"] = formatter.prompt(record).text
    return {name: value if name == "tools" else without_secrets(value) for name, value in described.items()}


def model_card(
    metadata: RunMetadata,
    *,
    base: str | None,
    settings: Mapping[str, Any],
    adapter: bool,
    revision: str | None = None,
    prompting: Mapping[str, Any] | None = None,
) -> str:
    """Users' text stands only in YAML, where it cannot become markup."""
    settings = without_secrets(_without_foreign_arguments(settings))
    base = without_secrets(base)
    front_matter: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["lit_rlhf"]}
    if metadata.algorithm:
        front_matter["tags"].append(metadata.algorithm.lower())
    if base and _HUB_ID.fullmatch(base) and not os.path.exists(base):  # the hub refuses a card that names a folder
        front_matter["base_model"] = base
    training = {
        "base_model": base,
        "algorithm": metadata.algorithm or None,
        "steps": metadata.step,
        "run": metadata.run,
    }
    if revision:
        training["base_revision"] = revision
    if not metadata.step:  # or trained in other processes, under `ddp_spawn`
        del training["steps"], training["run"]
    metrics = {name: float(f"{value:.6g}") for name, value in sorted(metadata.metrics.items())}
    sections: dict[str, Mapping[str, Any]] = {
        _PROMPTING: prompting or {},
        "Training": training,
        "Final metrics": {name: value for name, value in metrics.items() if not name.startswith(("time/", "speed/"))},
        "Settings": {name: value for name, value in settings.items() if not name.startswith("_")},
    }
    title = f"# {'A LoRA adapter' if adapter else 'A model'} trained with lit_rlhf\n"
    blocks = [f"## {heading}\n\n{_fenced(values)}" for heading, values in sections.items() if values]
    return "\n".join([f"---\n{yaml.safe_dump(front_matter)}---\n", title, *blocks])


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Spell line breaks out, since a prompt's have to be copied exactly."""
        return super().represent_scalar(tag, value, '"' if "\n" in value else style)


def _fenced(values: Mapping[str, Any]) -> str:
    text = yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}\n"


def _without_foreign_arguments(settings: Any) -> Any:
    """A card is published, and a class of the user's may take a secret under any name."""
    if isinstance(settings, list):
        return [_without_foreign_arguments(item) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    path = str(settings.get("class_path", "lit_rlhf."))
    if not path.startswith(("lit_rlhf.", "torch.", "bitsandbytes.")):
        return {"class_path": path}
    return {name: _without_foreign_arguments(item) for name, item in settings.items()}
