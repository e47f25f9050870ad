"""The subcommands of `lit-rlhf`: LightningCLI's own with our defaults, and some more.

There are three kinds. `fit`, `validate`, `test` and `predict` call the Trainer's method of that name. `compare`,
`plan`, `preview`, `prompts` and `rescore` build a config's module and data too, and then call the method of that name
on `CLI`. The tools, such as `export`, take no config and are plain functions: see `tools.py`.
"""

import sys
from importlib.metadata import version
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy

import lit_rlhf
from lit_rlhf._patches.cli import ExtensibleCLI, replace_deepspeed, spawns_processes
from lit_rlhf._patches.console import ignore_resume_warnings
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.cli.compare import compare
from lit_rlhf.cli.configs import SaveConfig
from lit_rlhf.cli.parser import ConfigOption, Parser
from lit_rlhf.cli.plan import planned_hardware, planning_trainer, show_plan
from lit_rlhf.cli.predictions import PredictionWriter
from lit_rlhf.cli.preview import preview, show_sampled_prompts
from lit_rlhf.cli.rescore import rescore
from lit_rlhf.cli.tools import ABOUT_BRANCH, TOOLS, tool_parser
from lit_rlhf.cli.trainer_defaults import default_precision, ignore_requeue_signal_after_fit, with_default_callbacks
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.redaction import SECRET, settings_with
from lit_rlhf.data.selection import Solved
from lit_rlhf.datamodules.experience import ExperienceDataModule
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.runtime.run_folder import RunFolder
from lit_rlhf.strategies import DeepSpeedStrategy

_TRAINER_COMMANDS = {
    "fit": "Train, or with --ckpt_path go on training.",
    "validate": "Score the validation data.",
    "test": "Score the test data.",
    "predict": "Write a completion of each test prompt, or else each validation or training prompt, as JSON Lines.",
}
_CONFIG_COMMANDS = {
    "compare": "Compare models on a config's rewards and held-out prompts, with the same random numbers.",
    "plan": "Print the memory that a config needs, and whether it fits. It loads no weights and needs no GPU.",
    "preview": "Print the first rows of the training data as the model will get them. It loads no weights.",
    "rescore": "Score a run's logged samples, or a file of your own completions, with a config's rewards.",
    "prompts": "Given a run and its --config, print how often each training prompt was solved, as JSON Lines.",
}
_HELP_EPILOG = (
    "A class's options are listed by --model.help GRPO (or PPO, Distillation, OnlineDPO, SFT, RewardModeling, DPO, "
    "KTO) and --data.help ExperienceDataModule (or ExampleDataModule). Set one as in --model.lr 1e-5."
)
# LightningCLI takes these at the top level of a config. We refuse them there, and say where they belong.
_MISPLACED_OPTIONS = ("optimizer", "lr_scheduler")


class CLI(ExtensibleCLI):
    """Parses the arguments, builds what they describe, and runs the subcommand.

    LightningCLI calls the hooks below in the order in which they stand.

    Args:
        args: The command line after the program's name. By default, it is read from `sys.argv`.
    """

    def __init__(self, args: list[str] | None = None) -> None:
        for name in lit_rlhf.__all__:  # Once a class is imported, a config can give it by its bare name.
            getattr(lit_rlhf, name)
        arguments = sys.argv[1:] if args is None else args
        self._first_argument = next(iter(arguments), None)
        parser_kwargs: dict[str, Any] = {"description": "PPO and GRPO for language and vision-language models."}
        for name, description in _TRAINER_COMMANDS.items():
            parser_kwargs[name] = {"description": description, "epilog": _HELP_EPILOG}
        super().__init__(
            args=args,
            seed_everything_default=0,  # Lightning's default draws a new seed at every start.
            save_config_callback=SaveConfig,
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            trainer_defaults={"log_every_n_steps": 1},
            parser_kwargs=parser_kwargs,
        )

    # Parsing

    def setup_parser(self, add_subcommands: bool, main_kwargs: dict, subparser_kwargs: dict) -> None:
        """Add the subcommands. A config's options are slow to gather, so only a subcommand that is named gets them."""
        trainer_commands = self.subcommands()
        config_commands = _CONFIG_COMMANDS
        named = self._first_argument
        if named in trainer_commands or named in config_commands:
            trainer_commands = {name: skipped for name, skipped in trainer_commands.items() if name == named}
            config_commands = {name: description for name, description in config_commands.items() if name == named}
        self.subcommands = lambda: trainer_commands  # type: ignore[method-assign]
        super().setup_parser(add_subcommands, main_kwargs, subparser_kwargs)

        if "predict" in trainer_commands:
            _add_predict_options(self.subcommand_parser("predict"))
        for name, description in config_commands.items():
            parser = self.parser_for_a_config(name, description=description, epilog=_HELP_EPILOG)
            _add_config_command_options(name, parser)
            self.add_subcommand(name, parser)
        self._tool_parsers = {name: tool_parser(name) for name in TOOLS}
        for name, parser in self._tool_parsers.items():
            self.add_subcommand(name, parser)

    def init_parser(self, **kwargs: object) -> LightningArgumentParser:
        header = [f"lit_rlhf=={lit_rlhf.__version__}", f"lightning.pytorch=={version('lightning')}"]
        parser = Parser(dump_header=header, **kwargs)
        about = "A YAML file, or a name that `lit-rlhf configs` lists. Given again, the later one overrides it."
        parser.add_argument("-c", "--config", action=ConfigOption, help=about)
        return parser

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in _MISPLACED_OPTIONS:
            parser.add_argument(f"--{name}", type=Any, help=f"Not here: set model.init_args.{name}.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse the command line. A tool needs no Trainer, so it runs here and ends the program.

        Lightning's own method is not called, because it warns when a script or notebook has arguments of its own.
        """
        self.config = parser.parse_args(args)
        subcommand = self.config["subcommand"]
        if subcommand in TOOLS:
            options = self._tool_parsers[subcommand].instantiate(self.config[subcommand])
            TOOLS[subcommand](**options.as_dict())
            raise SystemExit(0)

    # Building the module, the data and the Trainer

    def before_instantiate_classes(self) -> None:
        settings = self.config[self.subcommand]
        redacted = ", ".join(f"`{name}`" for name in settings_with(SECRET, settings.as_dict()))
        require(not redacted, f"A saved config holds no secrets. Give {redacted} again, where it has {SECRET}.")
        for name in _MISPLACED_OPTIONS:
            require(
                settings[name] is None,
                f"A top-level `{name}` would lose parameter groups and offload: move it to `model.init_args.{name}`.",
            )

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        try:
            return self._make_trainer({**self.config_init[self.subcommand]["trainer"], **kwargs})
        except UsageError:
            raise
        except (ValueError, TypeError) as error:  # The Trainer refuses some settings with these.
            raise UsageError(f"`trainer`: {error}") from error

    def _make_trainer(self, config: dict[str, Any]) -> Trainer:
        """Return the Trainer for this subcommand. Unless it is one of the Trainer's own, that saves nothing."""
        _require_usable_strategy(config["strategy"])
        config["strategy"] = replace_deepspeed(config["strategy"], DeepSpeedStrategy)  # Ours also runs on a CPU.
        if self.subcommand == "plan":
            self._hardware = planned_hardware(config, self.config["plan.gpu_memory"])
            return planning_trainer(config, self._hardware)
        if self.subcommand in ("compare", "rescore"):
            return _idle_trainer(config["accelerator"], default_precision(config, None))
        if self.subcommand in ("preview", "prompts"):
            return _idle_trainer("cpu", None)
        self._fill_in_defaults(config)
        trainer = super().instantiate_trainer(**config)
        require(
            not spawns_processes(trainer),
            "`ddp_spawn` would have to pickle the command's parser. Use `ddp`, which trains in the same way.",
        )
        ignore_requeue_signal_after_fit(trainer)
        return trainer

    def _fill_in_defaults(self, config: dict[str, Any]) -> None:
        """Complete the Trainer's arguments for `fit`, `validate`, `test` or `predict`."""
        if config["logger"] in (None, True):  # A CSV log needs no account or package, whatever else is installed.
            config["default_root_dir"] = config["default_root_dir"] or "."
            config["logger"] = CSVLogger(config["default_root_dir"], flush_logs_every_n_steps=1)
        config["callbacks"] = with_default_callbacks(config)
        config["precision"] = default_precision(config, self.config[self.subcommand].get("ckpt_path"))
        if self.subcommand == "validate" and config["limit_val_batches"] == 0:  # That limit is meant for `fit`.
            config["limit_val_batches"] = None
        if self.subcommand == "predict":
            writer = PredictionWriter(self.config["predict.output"], self.config["predict.min_reward"])
            config["callbacks"].append(writer)

    def after_instantiate_classes(self) -> None:
        if isinstance(self.model, PolicyModule):
            self.model.config_has_defaults = False  # Our parser leaves an optimizer's rate and decay unset.
        if self.subcommand == "predict":
            self._set_best_of()
        require(self.datamodule is not None, "The config has no `data`.")
        if self.subcommand not in _CONFIG_COMMANDS:
            self._require_checkpoint()
        ignore_resume_warnings()

    def _set_best_of(self) -> None:
        if not isinstance(self.model, OnPolicyModule):
            raise UsageError(
                f"`predict` is for modules that sample, such as PPO and GRPO, not {type(self.model).__name__}."
            )
        best_of = self.config["predict.best_of"]
        if best_of is not None:
            require_count("best_of", best_of)
            self.model.best_of = best_of

    def _require_checkpoint(self) -> None:
        """Check that a `ckpt_path` of `last` or `best` can be found, before the Trainer starts other processes."""
        ckpt_path = self.config_init[self.subcommand].get("ckpt_path")
        if ckpt_path not in ("last", "best"):
            return
        is_found = RunFolder.of(self.trainer).resolve(ckpt_path) != ckpt_path
        # Without a last checkpoint, `fit` starts from the beginning.
        require(is_found or self.subcommand == "fit", "`ckpt_path` is last, but there is no last.ckpt yet.")

    # The subcommands that the Trainer does not have

    def compare(self) -> None:
        if not isinstance(self.model, OnPolicyModule) or not isinstance(self.datamodule, ExperienceDataModule):
            raise UsageError("`compare` needs the rewards and prompts of a PPO or GRPO config.")
        options = self.config["compare"]
        compare(
            options["models"], self.model, self.datamodule, self.trainer, best=options["best"], output=options["output"]
        )

    def plan(self) -> None:
        show_plan(self.model, self.datamodule, self.trainer, self._hardware)

    def preview(self) -> None:
        preview(self.model, self.datamodule, self.config["preview.rows"])

    def rescore(self) -> None:
        options = {name: self.config["rescore"][name] for name in ("rounds", "branch", "output")}
        rescore(self.config["rescore.run"], self.model, self.datamodule, self.trainer, **options)

    def prompts(self) -> None:
        options = self.config["prompts"]
        show_sampled_prompts(self.model, self.datamodule, options["run"], options["solved"])


def _require_usable_strategy(strategy: object) -> None:
    """Refuse the older FSDP, and the name of one of our overlays, which the Trainer does not know."""
    require(
        not (isinstance(strategy, FSDPStrategy) or str(strategy).startswith("fsdp")),
        "For FSDP, use `ModelParallelStrategy`, which is FSDP2: add `--config strategies/fsdp2`.",
    )
    require(
        not str(strategy).startswith("zero"),
        f"`trainer.strategy` takes names such as deepspeed_stage_2. Use one, or add `--config strategies/{strategy}`.",
    )


def _idle_trainer(accelerator: Any, precision: Any) -> Trainer:
    """Return a Trainer that only stands for one device and a precision. It has no logger and saves nothing."""
    return Trainer(accelerator=accelerator, precision=precision, devices=1, logger=False, enable_checkpointing=False)


def _add_predict_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--output", type=str, help="The file. By default, predictions.jsonl in the log folder.")
    parser.add_argument("--best_of", type=int, help="Keep the best of this many completions, by reward.")
    parser.add_argument("--min_reward", type=float, help="Write only whole completions with at least this reward.")


def _add_config_command_options(subcommand: str, parser: LightningArgumentParser) -> None:
    if subcommand == "preview":
        parser.add_argument("--rows", type=int, default=3, help="How many rows to print.")
    elif subcommand == "prompts":
        parser.add_argument("run", help="A checkpoint, or a run's folder for its last checkpoint.")
        parser.add_argument(
            "--solved", type=Solved, default="any", help="Print the prompts that were solved this often."
        )
    elif subcommand == "rescore":
        parser.add_argument("run", help="A run's default_root_dir, or a data file with the column `completion`.")
        parser.add_argument("--rounds", help="The rounds to score, as in 5-12 or all. By default, up to 10 of them.")
        parser.add_argument("--branch", type=int, help=ABOUT_BRANCH)
        parser.add_argument("--output", type=str, help="Write each sample with its scores to this JSON Lines file.")
    elif subcommand == "plan":
        about = "Plan for GPUs with this many gigabytes each, in place of this machine's devices."
        parser.add_argument("--gpu-memory", "--gpu_memory", type=float, metavar="GB", help=about)
    elif subcommand == "compare":
        about = "Two or more checkpoints, runs' folders, exports or hub ids. The others are compared with the first."
        parser.add_argument("models", nargs="+", help=about)
        parser.add_argument("--output", type=str, default="comparison.html", help="The page of completions to write.")
        parser.add_argument("--best", type=bool, default=False, help="Of a run's folder, take the best checkpoint.")
    for name in ("ckpt_path", "weights_only"):  # A config that was written for `fit` may have these.
        parser.add_argument(f"--{name}", type=Any, help="Has no effect here.")
