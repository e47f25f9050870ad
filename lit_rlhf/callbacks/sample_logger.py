"""Keeps what the model wrote beside the run's metrics: as JSON Lines, and as tables in W&B or TensorBoard."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger, Logger

from lit_rlhf.chat.conversation import as_example, shown
from lit_rlhf.core.errors import require_count
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.text import printable
from lit_rlhf.datamodules.experience import experience_data
from lit_rlhf.modules.sampling import SampleObserver, SamplingModule
from lit_rlhf.reading.records import TASK_COLUMN
from lit_rlhf.types import Sample


class SampleLogger(SampleObserver):
    """Appends samples to `samples.jsonl` in the logger's folder, and shows some in W&B or TensorBoard.

    The modules install one. It does nothing in a Trainer without a logger.

    Args:
        every_n_rounds: Write the training samples of every this many rounds to the file. With 0 there is no file.
        table_every_n_rounds: Log a table of training samples every this many rounds. With 0 there are no tables.
        table_rows: The most samples in a table.
    """

    def __init__(self, *, every_n_rounds: int = 1, table_every_n_rounds: int = 10, table_rows: int = 32) -> None:
        require_count("every_n_rounds", every_n_rounds, minimum=0)
        require_count("table_every_n_rounds", table_every_n_rounds, minimum=0)
        require_count("table_rows", table_rows)
        self.every_n_rounds = every_n_rounds
        self.table_every_n_rounds = table_every_n_rounds
        self.table_rows = table_rows

    def on_samples(self, trainer: Trainer, module: SamplingModule, stage: str, groups: list[list[Sample]]) -> None:
        logger = real_logger(trainer)
        if stage == "predict" or logger is None or not trainer.is_global_zero:
            return
        if _is_due(trainer, stage, self.every_n_rounds):
            _append_to_file(trainer, logger, stage, groups)
        if _is_due(trainer, stage, self.table_every_n_rounds):
            per_group = max(2, self.table_rows // len(groups))  # The table should show several prompts.
            samples = []
            for group in groups:
                samples += group[:per_group]
            rows = [_table_row(sample) for sample in samples[: self.table_rows]]
            log_table(trainer, f"samples/{stage}", rows, trainer.global_step)


def real_logger(trainer: Trainer) -> Logger | None:
    """Return the Trainer's first logger, unless that is the stand-in of `fast_dev_run`."""
    if isinstance(trainer.logger, DummyLogger):
        return None
    return trainer.logger


def _is_due(trainer: Trainer, stage: str, interval: int) -> bool:
    """Return whether to log these samples. The interval counts training rounds, and every evaluation is logged."""
    if interval <= 0:
        return False
    return stage != "train" or trainer.current_epoch % interval == 0


# JSON Lines


def _append_to_file(trainer: Trainer, logger: Logger, stage: str, groups: list[list[Sample]]) -> None:
    position = {"stage": stage, "round": _round_of(trainer, stage), "step": trainer.global_step}
    lines = []
    for index, group in enumerate(groups):
        for sample in group:
            lines.append(json_line({**position, "group": index, **as_record(sample, _image_digest)}))
    folder = log_folder(trainer, logger)
    filesystem = get_filesystem(folder)
    filesystem.makedirs(folder, exist_ok=True)
    with filesystem.open(os.path.join(folder, "samples.jsonl"), "ab") as file:
        file.write("".join(lines).encode())


def _round_of(trainer: Trainer, stage: str) -> int:
    """Return the number of the round that these samples train, from 1. Held-out ones get that of the latest round."""
    data = experience_data(trainer)
    if stage == "train":
        return data.rounds + 1
    if trainer.state.fn != "fit" and data.rounds_in_checkpoint is not None:
        return data.rounds_in_checkpoint
    return data.rounds


def log_folder(trainer: Trainer, logger: Logger) -> str:
    """Return the folder of the logger's version, where Lightning also puts this run's checkpoints.

    `trainer.log_dir` does not serve: it is a collective, and all of W&B's runs share it.
    """
    root = logger.save_dir or trainer.default_root_dir
    return logger.log_dir or os.path.join(root, str(logger.name or ""), str(logger.version or ""))


def _image_digest(image: LazyImage) -> str:
    """Return a short name for an image. Its pixels, once for each completion, would swamp the file."""
    return f"sha256:{image.digest}"


def as_record(sample: Sample, image_as_text: Callable[[LazyImage], str] = LazyImage.data_url) -> dict[str, Any]:
    """Return a sample as a line of `samples.jsonl`: the row of `as_example`, with each reward and how it ended."""
    record = as_example(sample, image_as_text)
    record["rewards"] = sample.score.terms
    record["tokens"] = sample.num_tokens
    record["truncated"] = sample.episode.truncated
    optional = {"ground_truth": sample.prompt.columns.get("ground_truth"), "extras": sample.score.extras or None}
    if sample.turns:
        optional[TASK_COLUMN] = sample.prompt.source or None
        optional["ended"] = sample.turns.ended
        optional["fault"] = sample.turns.fault or None  # This is the message of an environment error.
        optional["agent_result"] = sample.turns.result or None
        optional["reward_by_role"] = sample.score.by_role or None
    return record | {name: value for name, value in optional.items() if value is not None}


def json_line(record: Mapping[str, Any]) -> str:
    """Return a line of strict JSON. Text in every script stays readable, and what a terminal would obey is escaped."""
    text = json.dumps(_jsonable(record), ensure_ascii=False)
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    return text + "\n"


def _jsonable(value: object) -> Any:
    """Convert a value to the types of strict JSON. NaN and infinity become None, and unknown objects become text."""
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return _jsonable(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value)


# Tables


def log_table(trainer: Trainer, key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
    """Send a table to each logger that can show text. A column must hold one type, or None. A tuple holds images."""
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            _log_to_wandb(logger, key, rows, step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(key, "\n".join(_as_markdown(row) for row in rows), step)


def _log_to_wandb(logger: WandbLogger, key: str, rows: Sequence[Mapping[str, Any]], step: int) -> None:
    columns: list[str] = []
    for row in rows:
        columns += [name for name in row if name not in columns]
    convert_images = cache(_wandb_images)  # The samples of a group share their images.
    data = []
    for row in rows:
        cells = [row.get(name) for name in columns]
        data.append([convert_images(cell) if isinstance(cell, tuple) else cell for cell in cells])
    logger.log_table(key, columns, data, step=step)


def _wandb_images(images: tuple[LazyImage, ...]) -> list[object] | None:
    import wandb

    return [wandb.Image(image.thumbnail()) for image in images] or None


def _as_markdown(row: Mapping[str, Any]) -> str:
    """Return a row's text as indented lines, which TensorBoard's Markdown shows literally. Images are left out."""
    lines = [printable(f"{name}: {value}") for name, value in row.items() if type(value) is not tuple]
    return "".join(f"    {line}\n" for line in lines)


def _table_row(sample: Sample) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": sample.prompt.text, "completion": shown(sample), "reward": sample.score.total}
    if sample.images:
        row["images"] = tuple(placed.image for placed in sample.images)
    for name, term in sample.score.terms.items():
        row[f"reward/{name}"] = term
    notes = {"ground_truth": sample.prompt.columns.get("ground_truth"), **sample.score.extras}
    for name, value in notes.items():
        if value is not None and name not in row:
            row[name] = str(value)
    return row
