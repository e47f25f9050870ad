"""The argument parser, with help that fits on a few screens."""

from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lit_rlhf.cli.overlays import forget_replaced_data
from lit_rlhf.runtime.patches.cli import ShortHelpFormatter
from lit_rlhf.runtime.patches.verbatim import VerbatimParser

_DEFAULTS: dict[str, Any] = {"prog": "lit-rlhf", "exit_on_error": False, "formatter_class": ShortHelpFormatter}


class Parser(VerbatimParser, LightningArgumentParser):
    """jsonargparse makes the parsers of nested classes from this class too."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**_DEFAULTS | kwargs)

    def before_option(self, config: Namespace, option: str, value: object) -> None:
        if option.startswith("--data."):
            forget_replaced_data(config, f"data: {{{option.rpartition('.')[2]}: {value}}}")
