"""Keeps what the model wrote, beside the run's metrics."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger, Logger

from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm
from lit_rlhf.chat.conversation import shown
from lit_rlhf.core.errors import require_count
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.text import printable
from lit_rlhf.reading.records import TASK_COLUMN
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


class SampleLogger(SampleObserver):
    """Appends samples to `samples.jsonl` in the logger's folder, and shows some in W&B or TensorBoard.

    The modules install one. It does nothing in a Trainer without a logger.

    Args:
        every_n_rounds: Write the training samples of every this many rounds to the file; 0 for no file.
        table_every_n_rounds: Log a table of training samples every this many rounds; 0 for no tables.
        table_rows: Most samples in a table.
    """

    def __init__(self, *, every_n_rounds: int = 1, table_every_n_rounds: int = 10, table_rows: int = 32) -> None:
        require_count("every_n_rounds", every_n_rounds, minimum=0)
        require_count("table_every_n_rounds", table_every_n_rounds, minimum=0)
        require_count("table_rows", table_rows)
        self.every_n_rounds, self.table_every_n_rounds = every_n_rounds, table_every_n_rounds
        self.table_rows = table_rows

    def on_samples(self, trainer: Trainer, module: OnPolicyAlgorithm, stage: str, groups: list[list[Sample]]) -> None:
        logger = trainer.logger
        if stage == "predict" or logger is None or isinstance(logger, DummyLogger) or not trainer.is_global_zero:
            return

        def due(interval: int) -> bool:
            return interval > 0 and (stage != "train" or trainer.current_epoch % interval == 0)

        if due(self.every_n_rounds):
            when = {"stage": stage, "round": trainer.current_epoch, "step": trainer.global_step}
            records = (
                when | {"group": i} | as_record(sample, _digest) for i, group in enumerate(groups) for sample in group
            )
            folder = _log_folder(trainer, logger)
            files = get_filesystem(folder)
            files.makedirs(folder, exist_ok=True)
            with files.open(os.path.join(folder, "samples.jsonl"), "ab") as file:
                file.write("".join(map(json_line, records)).encode())
        if due(self.table_every_n_rounds):
            share = max(2, self.table_rows // len(groups))  # of each group, so that the table has several prompts
            samples = [sample for group in groups for sample in group[:share]][: self.table_rows]
            log_table(trainer, f"samples/{stage}", [_row(sample) for sample in samples], trainer.global_step)


def _log_folder(trainer: Trainer, logger: Logger) -> str:
    """Where Lightning puts this run's checkpoints. `trainer.log_dir` is a collective, and shared by W&B's runs."""
    root = logger.save_dir or trainer.default_root_dir
    return logger.log_dir or os.path.join(root, str(logger.name or ""), str(logger.version or ""))


def _digest(image: LazyImage) -> str:
    """Its pixels, once for each completion, would swamp the file."""
    return f"sha256:{image.digest}"


def _row(sample: Sample) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": sample.prompt.text, "completion": shown(sample), "reward": sample.score.total}
    row |= {"images": tuple(each.image for each in sample.images)} if sample.images else {}
    row |= {f"reward/{name}": term for name, term in sample.score.terms.items()}
    notes = {"ground_truth": sample.prompt.columns.get("ground_truth"), **sample.score.extras}
    return {**row, **{name: str(value) for name, value in notes.items() if value is not None and name not in row}}
