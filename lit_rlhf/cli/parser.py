"""The argument parser, with help that fits on a few screens."""

import inspect
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser
from torch.optim import Optimizer

from lit_rlhf._patches.cli import ShortHelpFormatter, leave_unset
from lit_rlhf._patches.verbatim import VerbatimParser
from lit_rlhf.cli.overlays import forget_replaced_data

_DEFAULTS: dict[str, Any] = {"prog": "lit-rlhf", "exit_on_error": False, "formatter_class": ShortHelpFormatter}


class Parser(VerbatimParser, LightningArgumentParser):
    """jsonargparse makes the parsers of nested classes from this class too."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**_DEFAULTS | kwargs)

    def add_class_arguments(self, class_type: Any, *args: Any, **kwargs: Any) -> list[str]:
        """An optimizer's own rate and decay are not filled in, so that the module can tell what the user set."""
        added = super().add_class_arguments(class_type, *args, **kwargs)
        if inspect.isclass(class_type) and issubclass(class_type, Optimizer):
            leave_unset(self, "lr")
            leave_unset(self, "weight_decay")
        return added

    def before_option(self, config: Namespace, option: str, value: object) -> None:
        if option.startswith("--data."):
            forget_replaced_data(config, f"data: {{{option.rpartition('.')[2]}: {value}}}")
