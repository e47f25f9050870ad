"""Samples as plain records, for files and for loggers' tables. What a model wrote is never markup there."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lit_rlhf.images import LazyImage
from lit_rlhf.reading.records import TASK_COLUMN
from lit_rlhf.text import printable
from lit_rlhf.types import Sample


def as_example(sample: Sample, spell: Callable[[LazyImage], str] = LazyImage.data_url) -> dict[str, Any]:
    """A row that SFT reads. `spell` writes the images that have no file."""
    row: dict[str, Any] = {"prompt": sample.prompt.content, "completion": sample.text, "reward": sample.score.total}
    if sample.episode.truncated:
        row["truncated"] = True
    if turns := sample.turns:
        row |= {"completion": turns.messages, **({"tools": turns.tools} if turns.tools else {})}
    if images := [each.image for each in sample.images]:
        row["images"] = [str(image.source) if isinstance(image.source, Path) else spell(image) for image in images]
    return row


def as_record(sample: Sample, spell: Callable[[LazyImage], str] = LazyImage.data_url) -> dict[str, Any]:
    record = {
        **as_example(sample, spell),
        "rewards": sample.score.terms,
        "tokens": len(sample.episode.ids),
        "truncated": sample.episode.truncated,
    }
    optional = {"ground_truth": sample.prompt.columns.get("ground_truth"), "extras": sample.score.extras or None}
    if turns := sample.turns:
        optional |= {TASK_COLUMN: sample.prompt.source or None, "ended": turns.ended, "fault": turns.fault or None}
    return record | {name: value for name, value in optional.items() if value is not None}


def json_line(record: Mapping[str, Any]) -> str:
    """Strict JSON in which every script stays readable, and which is safe to `cat`."""
    text = json.dumps(_jsonable(record), ensure_ascii=False)
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    return text + "\n"


def _jsonable(value: object) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return _jsonable(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def log_table(trainer: Trainer, key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
    """To each logger that can show text. A column must hold one type, or None. A tuple holds images."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, WandbLogger):
            cells = ([row.get(name) for name in columns] for row in rows)
            shown = cache(_wandb_images)
            data = [[shown(cell) if isinstance(cell, tuple) else cell for cell in row] for row in cells]
            logger.log_table(key, columns, data, step=step)
        elif isinstance(logger, TensorBoardLogger):
            # TensorBoard renders Markdown, in which indented lines are literal.
            blocks = [
                "".join(
                    f"    {printable(f'{name}: {value}')}\n" for name, value in row.items() if type(value) is not tuple
                )
                for row in rows
            ]
            logger.experiment.add_text(key, "\n".join(blocks), step)


def _wandb_images(images: tuple[LazyImage, ...]) -> list[object] | None:
    import wandb

    return [wandb.Image(image.thumbnail()) for image in images] or None
