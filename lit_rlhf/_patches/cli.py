"""The private parts of LightningCLI, jsonargparse and argparse that the command needs."""

import re
import traceback
from argparse import SUPPRESS, Action
from collections.abc import Iterable, Iterator
from typing import Any

from jsonargparse import ArgumentParser, DefaultHelpFormatter
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.strategies import DeepSpeedStrategy, StrategyRegistry


class ExtensibleCLI(LightningCLI):
    """Lets a subclass reach its subcommands and add others. It reads no settings from a checkpoint."""

    def subcommand_parser(self, name: str) -> LightningArgumentParser:
        return self._subcommand_parsers[name]

    def add_subcommand(self, name: str, parser: LightningArgumentParser) -> None:
        """Add a subcommand, which `--help` lists with its parser's description."""
        subcommands: Any = self.parser._subcommands_action
        subcommands.add_subcommand(name, parser, help=parser.description)

    def parser_for_a_config(self, name: str, **kwargs: object) -> LightningArgumentParser:
        """Return the parser of a new subcommand that takes a model, data and a Trainer. The method `name` runs it."""
        parser = self.init_parser(**kwargs)
        self._subcommand_parsers[name] = parser
        self._add_arguments(parser)
        return parser

    def _run_subcommand(self, subcommand: str) -> None:
        if hasattr(self.trainer, subcommand):
            super()._run_subcommand(subcommand)
        else:
            getattr(self, subcommand)()

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: object) -> None:
        """List each subcommand with its parser's description, where Lightning would use the Trainer's docstring."""
        super()._add_subcommands(parser, **kwargs)
        subcommands: Any = parser._subcommands_action
        for action in subcommands._choices_actions:
            action.help = self.subcommand_parser(action.dest).description

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning would let the checkpoint's settings override the command line's."""


class ShortHelpFormatter(DefaultHelpFormatter):
    """Formats `--help` without the two long lists that jsonargparse would print."""

    def _format_usage(self, usage: str | None, actions: Iterable[Action], groups: Iterable, prefix: str | None) -> str:
        """Name only the positional arguments, since the options follow in full."""
        positional = [action for action in actions if not action.option_strings]
        return super()._format_usage(usage, positional, groups, prefix)

    def _expand_help(self, action: Action) -> str:
        """Leave out the list of every subclass of an option that is a module, a dataset or a callback."""
        return re.sub(
            r", known subclasses: (torch\.(nn|utils)\.|lightning\.Callback)[^)]*", "", super()._expand_help(action)
        )


def replace_deepspeed(strategy: object, subclass: type[DeepSpeedStrategy]) -> object:
    """Turn Lightning's DeepSpeed strategy, given by name or as an instance, into a `subclass` with the same settings.

    The subclass must have no state of its own. Any other strategy is returned as it is.
    """
    if isinstance(strategy, str) and strategy.startswith("deepspeed") and strategy in StrategyRegistry:
        return subclass(**StrategyRegistry[strategy]["init_params"])
    if type(strategy) is DeepSpeedStrategy:
        strategy.__class__ = subclass
    return strategy


def spawns_processes(trainer: Trainer) -> bool:
    """Return whether the strategy starts its ranks in a way that pickles the Trainer."""
    return getattr(trainer.strategy, "_start_method", None) in ("spawn", "forkserver")


def leave_unset(parser: ArgumentParser, option: str) -> None:
    """Keep an option's default out of the parsed config. The option is then there only if the user gives it."""
    for action in parser._actions:
        if action.dest == option:
            action.default = SUPPRESS


def causes_of(error: BaseException) -> list[BaseException]:
    """Return the errors that directly caused a parser's error.

    For a Union, jsonargparse tries every member. It chains only the first failure, and the others stay in its frame.
    """
    frames = _locals_in_traceback(error, "raise_union_unexpected_value")
    if frames:
        return frames[0]["exceptions"]
    if error.__cause__:
        return [error.__cause__]
    return []


def accepted_options(error: BaseException) -> set[str]:
    """Return the options of the innermost parser that raised `error`."""
    frames = _locals_in_traceback(error, "error", "validate")
    if not frames:
        return set()
    return set(_option_names(frames[-1]["self"]))


def _locals_in_traceback(error: BaseException, *function_names: str) -> list[dict[str, Any]]:
    """Return the local variables of each call to these functions in the traceback, the outermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame.f_locals for frame in frames if frame.f_code.co_name in function_names]


def _option_names(parser: ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield action.dest
        if isinstance(action.choices, dict):  # These choices are subcommands, each with its own parser.
            for subparser in action.choices.values():
                yield from _option_names(subparser)
