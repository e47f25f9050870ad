"""The argument parser, with help that fits on a few screens."""

import re
from typing import Any

from jsonargparse import DefaultHelpFormatter
from lightning.pytorch.cli import LightningArgumentParser

from lit_rlhf.runtime.patches.verbatim import VerbatimParser


class _Formatter(DefaultHelpFormatter):
    def _format_usage(self, usage: Any, actions: Any, groups: Any, prefix: Any) -> str:
        """The options follow in full, so it names only the arguments that have no flag."""
        return super()._format_usage(usage, [action for action in actions if not action.option_strings], groups, prefix)

    def _expand_help(self, action: Any) -> str:
        """For a module or a dataset, jsonargparse would list every subclass in torch and transformers."""
        return re.sub(r", known subclasses: torch\.(nn|utils)\.[^)]*", "", super()._expand_help(action))


class Parser(VerbatimParser, LightningArgumentParser):
    """jsonargparse makes the parsers of nested classes from this class too."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"prog": "lit-rlhf", "exit_on_error": False, "formatter_class": _Formatter, **kwargs})
