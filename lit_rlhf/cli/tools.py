"""The subcommands that take no config. Each is a plain function, which gets its options as keywords."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningArgumentParser

from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.cli.check import check
from lit_rlhf.cli.configs import show_configs
from lit_rlhf.cli.parser import Parser
from lit_rlhf.cli.plot import plot
from lit_rlhf.history.page import inspect_run
from lit_rlhf.history.rewinding import rewind
from lit_rlhf.tasks import new_model

TOOLS: dict[str, Callable[..., Any]] = {
    "check": check,
    "export": export_checkpoint,
    "inspect": inspect_run,
    "rewind": rewind,
    "new-model": new_model,
    "plot": plot,
    "configs": show_configs,
}
ABOUT_RUN = "The run's default_root_dir."
ABOUT_BRANCH = "The branch, as `inspect` numbers them. By default it is the one that was trained last."


def tool_parser(name: str) -> LightningArgumentParser:
    """Return a tool's parser. The first line of the function's docstring describes it in the help."""
    function = TOOLS[name]
    parser = Parser(description=str(function.__doc__).splitlines()[0])
    if name == "plot":
        parser.add_argument("runs", nargs="+", help="A run's default_root_dir, a version's folder, or a metrics.csv.")
        parser.add_argument("--output", default="curves.png", help="The image to write.")
        parser.add_argument("--metrics", nargs="+", help="Draw these in place of the main ones.")
    elif name == "configs":
        parser.add_argument("name", nargs="?", help="The config to print.")
    elif name == "inspect":
        parser.add_argument("run", help=ABOUT_RUN)
        parser.add_argument("--output", help="The page to write. By default it is inspect.html in the run's folder.")
        parser.add_argument("--rounds", help="Show samples of these rounds only, as in 40-60, and so more of each.")
    elif name == "rewind":
        _add_rewind_options(parser)
    else:
        parser.add_function_arguments(function, as_positional=True)
    return parser


def _add_rewind_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("run", help=ABOUT_RUN)
    parser.add_argument("--round", type=int, required=True, help="Rebuild the state after this many rounds.")
    parser.add_argument("--output", required=True, help="The checkpoint to write.")
    parser.add_argument("--branch", type=int, help=ABOUT_BRANCH)
    about = "Those of the run's callbacks that changed its weights or settings, as in trainer.callbacks."
    parser.add_argument("--callbacks", type=list[Callback], default=[], help=about)
    about = "Import paths that the log may name beside ours, such as the run's own module class or optimizer."
    parser.add_argument("--allow", nargs="+", default=[], help=about)
    about = "Run the code of a model or tokenizer that the run itself trusted."
    parser.add_argument("--trust_remote_code", type=bool, default=False, help=about)
    about = "false trusts the log and the checkpoints with everything, which includes running their code."
    parser.add_argument("--weights_only", type=bool | None, help=about)
