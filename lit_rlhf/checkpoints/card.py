"""The model card of an export."""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from lit_rlhf.checkpoints.stamp import Stamp

_SECRET_KEY = re.compile(r"(?i)(^|[_-])(api_?key|key|token|secret|password|authorization)$")
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_card(stamp: Stamp, *, base: str | None, settings: Mapping[str, Any], adapter: bool) -> str:
    """Users' text stands only in YAML, where it cannot become markup."""
    metadata: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["lit_rlhf"]}
    if stamp.algorithm:
        metadata["tags"].append(stamp.algorithm.lower())
    if base and _HUB_ID.fullmatch(base) and not os.path.exists(base):  # the hub refuses a card that names a folder
        metadata["base_model"] = base
    training = {"base_model": base, "algorithm": stamp.algorithm or None, "steps": stamp.step, "run": stamp.run}
    if not stamp.step:  # or trained in other processes, under `ddp_spawn`
        del training["steps"], training["run"]
    metrics = {name: float(f"{value:.6g}") for name, value in sorted(stamp.metrics.items())}
    sections: dict[str, Mapping[str, Any]] = {
        "Training": training,
        "Final metrics": {name: value for name, value in metrics.items() if not name.startswith(("time/", "speed/"))},
        "Settings": {name: value for name, value in settings.items() if not name.startswith("_")},
    }
    title = f"# {'A LoRA adapter' if adapter else 'A model'} trained with lit_rlhf\n"
    blocks = [f"## {heading}\n\n{_fenced(values)}" for heading, values in sections.items() if values]
    return "\n".join([f"---\n{yaml.safe_dump(metadata)}---\n", title, *blocks])


def _fenced(values: Mapping[str, Any]) -> str:
    text = yaml.safe_dump(_without_secrets(values), sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}\n"


def _without_secrets(value: object) -> object:
    if isinstance(value, Mapping):
        return {k: "<left out>" if _SECRET_KEY.search(k) and v else _without_secrets(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return _CREDENTIALS.sub("", value) if isinstance(value, str) else value
