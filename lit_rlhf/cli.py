"""The `lit-rlhf` command: LightningCLI, with `export` beside its subcommands."""

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy as StockDeepSpeedStrategy
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.errors import UsageError, is_out_of_memory, require
from lit_rlhf.strategies import DeepSpeedStrategy
from lit_rlhf.strategies.pace import OtherRankFailed

_TOOLS = {"export": export_checkpoint}


class CLI(LightningCLI):
    def __init__(self, args: list[str] | None = None) -> None:
        super().__init__(
            args=args,
            seed_everything_default=0,  # Lightning's default draws a new seed at every start
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            trainer_defaults={"log_every_n_steps": 1},
            parser_kwargs={"prog": "lit-rlhf", "description": "PPO and GRPO for language models."},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in ("optimizer", "lr_scheduler"):
            parser.add_argument(f"--{name}", type=Any, help=f"Not here: set model.init_args.{name}.")

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        super()._add_subcommands(parser, **kwargs)
        for name, function in _TOOLS.items():
            summary = (function.__doc__ or "").splitlines()[0]
            tool = LightningArgumentParser(description=summary)
            tool.add_function_arguments(function, as_positional=True)
            parser._subcommands_action.add_subcommand(name, tool, help=summary)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings override the command line's. Tools end here."""
        name = self.config["subcommand"]
        if name in _TOOLS:
            _TOOLS[name](**self.config[name].as_dict())
            raise SystemExit(0)

    def before_instantiate_classes(self) -> None:
        for name in ("optimizer", "lr_scheduler"):
            require(
                self.config[self.subcommand][name] is None,
                f"A top-level `{name}` would lose parameter groups and offload: move it to `model.init_args.{name}`.",
            )

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        config["strategy"] = _runnable_on_cpu(config["strategy"])
        if config["logger"] in (None, True):  # needs no account or package, whatever else is installed
            config["logger"] = CSVLogger(config["default_root_dir"] or ".", flush_logs_every_n_steps=1)
        given = config["callbacks"] if isinstance(config["callbacks"], list) else [config["callbacks"]]
        if config["enable_checkpointing"] is not False and not any(isinstance(each, Checkpoint) for each in given):
            callbacks = [*callbacks, ModelCheckpoint(filename="last", enable_version_counter=False)]
        return super()._instantiate_trainer(config, callbacks)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        arguments = super()._prepare_subcommand_kwargs(subcommand)
        require(arguments.get("datamodule") is not None, "The config has no `data`.")
        if arguments.get("ckpt_path") == "last":
            arguments["ckpt_path"] = _newest_last(self.trainer)
            require(
                arguments["ckpt_path"] or subcommand == "fit", "`ckpt_path` is last, but there is no last.ckpt yet."
            )
            if not arguments["ckpt_path"]:
                rank_zero_info("There is no last.ckpt yet, so the run starts from the beginning.")
        return arguments


def _runnable_on_cpu(strategy: Any) -> Any:
    """Lightning's DeepSpeed names and class become ours, which differs only in accepting a CPU."""
    if isinstance(strategy, str) and strategy.startswith("deepspeed") and strategy in StrategyRegistry:
        return DeepSpeedStrategy(**StrategyRegistry[strategy]["init_params"])
    if type(strategy) is StockDeepSpeedStrategy:
        strategy.__class__ = DeepSpeedStrategy
    return strategy


def _newest_last(trainer: Trainer) -> str | None:
    """Lightning looks only in the new run's folder, which is empty when the logger numbers its versions."""
    found: list[Path] = []
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            name = f"{saver.CHECKPOINT_NAME_LAST}*{saver.FILE_EXTENSION}"
            if saver.dirpath and "://" in str(saver.dirpath):
                return "last"
            if saver.dirpath or trainer.logger is None:
                found += Path(saver.dirpath or Path(trainer.default_root_dir, "checkpoints")).glob(name)
            else:
                root = Path(trainer.logger.save_dir or trainer.default_root_dir, str(trainer.logger.name))
                found += root.glob(f"*/checkpoints/{name}")
    return str(max(found, key=lambda path: path.stat().st_mtime_ns)) if found else None


def _users_mistake(error: BaseException | None) -> BaseException | None:
    """The parser wraps what a constructor raises."""
    while error is not None:
        if isinstance(error, UsageError | OtherRankFailed | FloatingPointError) or is_out_of_memory(error):
            return error
        error = error.__cause__
    return None


def main() -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    warnings.filterwarnings(
        "ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated"
    )  # between Lightning and torch
    sys.path.append(str(Path.cwd()))  # as under `python -m`, a config may name classes in the working folder
    try:
        CLI()
    except Exception as error:
        mistake = _users_mistake(error)
        if mistake is None:
            raise
        sys.exit(f"lit-rlhf: error: {mistake}")
