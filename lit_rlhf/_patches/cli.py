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
    """Lets a subclass reach its subcommands and add others. A checkpoint's settings are left unread."""

    def subcommand_parser(self, name: str) -> LightningArgumentParser:
        return self._subcommand_parsers[name]

    def add_subcommand(self, name: str, parser: LightningArgumentParser) -> None:
        """`--help` lists it with the parser's description."""
        subcommands: Any = self.parser._subcommands_action
        subcommands.add_subcommand(name, parser, help=parser.description)

    def parser_for_a_config(self, name: str, **kwargs: object) -> LightningArgumentParser:
        """For a subcommand that takes a model, data and a Trainer, and is run by the CLI's method of that name."""
        self._subcommand_parsers[name] = parser = self.init_parser(**kwargs)
        self._add_arguments(parser)
        return parser

    def _run_subcommand(self, subcommand: str) -> None:
        if hasattr(self.trainer, subcommand):
            return super()._run_subcommand(subcommand)
        getattr(self, subcommand)()

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: object) -> None:
        """Lightning lists each subcommand with the Trainer's docstring, whatever its parser's description."""
        super()._add_subcommands(parser, **kwargs)
        subcommands: Any = parser._subcommands_action
        for listed in subcommands._choices_actions:
            listed.help = self.subcommand_parser(listed.dest).description

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings override the command line's."""


class ShortHelpFormatter(DefaultHelpFormatter):
    def _format_usage(self, usage: str | None, actions: Iterable[Action], groups: Iterable, prefix: str | None) -> str:
        """The options follow in full, so it names only the arguments that have no flag."""
        return super()._format_usage(usage, [action for action in actions if not action.option_strings], groups, prefix)

    def _expand_help(self, action: Action) -> str:
        """For a module or a dataset, jsonargparse would list every subclass in torch and transformers."""
        return re.sub(r", known subclasses: torch\.(nn|utils)\.[^)]*", "", super()._expand_help(action))


def replace_deepspeed(strategy: object, subclass: type[DeepSpeedStrategy]) -> object:
    """Lightning's DeepSpeed strategy, by name or as an instance, becomes a `subclass` that has no state of its own."""
    if isinstance(strategy, str) and strategy.startswith("deepspeed") and strategy in StrategyRegistry:
        return subclass(**StrategyRegistry[strategy]["init_params"])
    if type(strategy) is DeepSpeedStrategy:
        strategy.__class__ = subclass
    return strategy


def spawns_processes(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_start_method", None) in ("spawn", "forkserver")


def leave_unset(parser: ArgumentParser, option: str) -> None:
    """Keep an option's default out of the parsed config. The option is then there only if the user gives it."""
    for action in parser._actions:
        if action.dest == option:
            action.default = SUPPRESS


def causes_of(error: BaseException) -> list[BaseException]:
    """For a Union, jsonargparse tries every member. It chains the first failure, and the others stay in its frame."""
    failures = [names["exceptions"] for names in _locals_of(error, "raise_union_unexpected_value")]
    return failures[0] if failures else [error.__cause__] if error.__cause__ else []


def accepted_options(error: BaseException) -> set[str]:
    """The options of the innermost parser that raised `error`."""
    parsers = [names["self"] for names in _locals_of(error, "error", "validate")]
    return set(_options(parsers[-1])) if parsers else set()


def _locals_of(error: BaseException, *functions: str) -> list[dict[str, Any]]:
    return [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name in functions]


def _options(parser: ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield action.dest
        if isinstance(action.choices, dict):  # subcommands
            yield from (name for subparser in action.choices.values() for name in _options(subparser))
