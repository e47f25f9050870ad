"""Reads the command's options and configs. It adds a few rules to LightningCLI's parser."""

import argparse
import inspect
import os
import pkgutil
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, Namespace
from lightning.pytorch.cli import LightningArgumentParser
from torch.optim import Optimizer

from lit_rlhf._patches.cli import ShortHelpFormatter, leave_unset
from lit_rlhf._patches.verbatim import VerbatimParser
from lit_rlhf.checkpoints.import_paths import yaml_with_public_paths
from lit_rlhf.cli.configs import find_shipped_config
from lit_rlhf.core.errors import require
from lit_rlhf.formats.sources import Source

_DEFAULTS: dict[str, Any] = {"prog": "lit-rlhf", "exit_on_error": False, "formatter_class": ShortHelpFormatter}


class Parser(VerbatimParser, LightningArgumentParser):
    """The parser of the command and of each subcommand, with help that fits on a few screens.

    jsonargparse makes the parsers of nested classes from this class too.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**_DEFAULTS | kwargs)

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        """Parse a config's text. A config that an earlier release saved may name modules that have moved since."""
        return super().parse_string(yaml_with_public_paths(content), *args, **kwargs)

    def add_class_arguments(self, class_type: Any, *args: Any, **kwargs: Any) -> list[str]:
        """Add a class's options. An optimizer's rate and decay stay unset, so the module can tell what the user set."""
        added = super().add_class_arguments(class_type, *args, **kwargs)
        if inspect.isclass(class_type) and issubclass(class_type, Optimizer):
            leave_unset(self, "lr")
            leave_unset(self, "weight_decay")
        return added

    def before_option(self, config: Namespace, option: str, value: object) -> None:
        """Let an option such as `--data.prompts` replace a data set completely, as a later config does."""
        if option.startswith("--data."):
            name = option.rpartition(".")[2]
            _forget_replaced_data(config, f"data: {{{name}: {value}}}")


class ConfigOption(ActionConfigFile):
    """The `--config` option. It takes a file, inline YAML, or the name of a shipped config, in that order."""

    def __call__(
        self, parser: argparse.ArgumentParser, cfg: argparse.Namespace, value: object, option_string: str | None = None
    ) -> None:
        given = str(value)
        path = os.path.expanduser(given)
        is_file = os.path.exists(path) and not os.path.isdir(path)  # A pipe counts as a file.
        is_inline = ":" in given or given in ("-", "{}")
        if not is_file and not is_inline:
            path = str(find_shipped_config(given))
            given = path
        text = given
        if os.path.isfile(path):  # A pipe can be read only once, so it is left to the parser.
            text = Path(path).read_text("utf-8", "replace")
        _require_unambiguous(text, given if is_file else "The config")
        _forget_replaced_data(cfg, text)  # type: ignore[arg-type]
        super().__call__(parser, cfg, given, option_string)


def _require_unambiguous(text: str, config_name: str) -> None:
    """Refuse a config that is empty or has a key twice. YAML would silently keep only the last of two equal keys."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # The parser reports this.
        return
    require(root is not None, f"{config_name} is empty. `lit-rlhf configs NAME` prints a config to start from.")
    pending = [root]
    visited: set[int] = set()
    while pending:
        node = pending.pop(0)
        if id(node) in visited:  # An alias repeats a node.
            continue
        visited.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            _require_unique_keys(node, config_name)
            pending += [value for _, value in node.value]


def _require_unique_keys(mapping: yaml.MappingNode, config_name: str) -> None:
    lines_by_key: dict[str, int] = {}
    for key_node, _ in mapping.value:
        key = str(key_node.value)
        line = key_node.start_mark.line + 1
        require(
            key not in lines_by_key or key == "<<",
            f"{config_name} has `{key}` twice, in lines {lines_by_key.get(key)} and {line}. Merge the two.",
        )
        lines_by_key[key] = line


def _forget_replaced_data(config: Namespace, overlay: str) -> None:
    """Let a data set's class and a `{path: ...}` source replace each other completely.

    jsonargparse would hand the earlier one's settings, such as `split` and `template`, to the later one.

    Args:
        config: The settings parsed so far. The data sets that `overlay` replaces are removed from it.
        overlay: The YAML that is about to be applied to `config`.
    """
    try:
        data = yaml.safe_load(overlay)["data"]
        given = dict(data.get("init_args", data))
    except (yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError):
        return  # It sets no data, or has a mistake that the parser reports.
    for name, later in given.items():
        key = f"data.init_args.{name}"
        earlier = config.get(key)
        if isinstance(later, dict) and isinstance(earlier, Namespace) and _switches_class(earlier, later):
            config.pop(key)


def _switches_class(earlier: Namespace, later: dict[str, Any]) -> bool:
    """Return whether one of two data settings is a `Source` and the other is a data set of another class."""
    earlier_class = Source
    if "class_path" in earlier:
        earlier_class = pkgutil.resolve_name(earlier["class_path"])
    if earlier_class is Source:
        return not str(later.get("class_path", "Source")).endswith("Source")
    return "path" in later and "path" not in inspect.signature(earlier_class).parameters
