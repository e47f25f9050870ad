"""The configs that come with the package."""

import difflib
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import yaml
from jsonargparse import ActionConfigFile

from lit_rlhf.cli.overlays import forget_replaced_data
from lit_rlhf.core.errors import UsageError, require


def _shipped() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # or a checkout
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def _find(name: str) -> Path:
    shipped = _shipped()
    if name in shipped:
        return shipped[name]
    close = difflib.get_close_matches(name.removeprefix("configs/").removesuffix(".yaml"), shipped, n=1)
    advice = f"Did you mean `{close[0]}`?" if close else "`lit-rlhf configs` lists those."
    raise UsageError(f"{name!r} is neither a file nor the name of a shipped config. {advice}")


def show_configs(name: str | None = None) -> None:
    """List the shipped configs, each of which `--config NAME` runs from any folder, or print one to start from."""
    if name is not None:
        print(_find(name).read_text("utf-8"), end="")
        return
    shipped = _shipped()
    width = max(map(len, shipped))
    for each, path in shipped.items():
        first_line = path.read_text("utf-8").partition("\n")[0]
        print(f"{each:{width}}  {first_line.removeprefix('# ') if first_line.startswith('#') else ''}")


class ConfigOption(ActionConfigFile):
    """Takes a shipped config's name too. A file of that name comes first."""

    def __call__(self, parser: ArgumentParser, cfg: Namespace, value: object, option_string: str | None = None) -> None:
        given = str(value)
        is_file = os.path.exists(os.path.expanduser(given)) and not os.path.isdir(given)
        is_inline = ":" in given or given in ("-", "{}")
        given = given if is_file or is_inline else str(_find(given))
        file = Path(os.path.expanduser(given))
        text = file.read_text("utf-8", "replace") if os.path.isfile(file) else given
        _require_unambiguous(text, given if is_file else "The config")
        forget_replaced_data(cfg, text)  # type: ignore[arg-type]
        super().__call__(parser, cfg, given, option_string)


def _require_unambiguous(text: str, name: str) -> None:
    """YAML keeps only the last of two equal keys. The parser reports any other fault."""
    try:
        nodes = [yaml.compose(text, yaml.SafeLoader)]
    except yaml.YAMLError:
        return
    require(nodes[0] is not None, f"{name} is empty. `lit-rlhf configs NAME` prints a config to start from.")
    seen: set[int] = set()
    for node in nodes:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, _ in node.value:
                line = key.start_mark.line + 1
                require(
                    str(key.value) not in lines or key.value == "<<",
                    f"{name} has `{key.value}` twice, in lines {lines.get(str(key.value))} and {line}. Merge the two.",
                )
                lines[str(key.value)] = line
            children = [value for _, value in node.value]
        nodes += [child for child in children if id(child) not in seen]  # an alias repeats a node
        seen.update(map(id, children))
