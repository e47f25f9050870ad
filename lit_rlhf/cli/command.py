"""LightningCLI, with our defaults, and tools beside its subcommands."""

import sys
from importlib.metadata import version
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import CSVLogger

import lit_rlhf
from lit_rlhf._patches.cli import ExtensibleCLI, replace_deepspeed, spawns_processes
from lit_rlhf._patches.console import ignore_resume_warnings
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.cli.check import check
from lit_rlhf.cli.compare import compare
from lit_rlhf.cli.parser import Parser
from lit_rlhf.cli.plan import planned_hardware, planning_trainer, show_plan
from lit_rlhf.cli.plot import plot
from lit_rlhf.cli.precision import default_precision
from lit_rlhf.cli.predictions import PredictionWriter
from lit_rlhf.cli.preview import preview
from lit_rlhf.cli.saved_config import SaveConfig
from lit_rlhf.cli.shipped import ConfigOption, show_configs
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.redaction import SECRET, settings_with
from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.runtime.run_folder import RunFolder, saver_of_every_round
from lit_rlhf.strategies import DeepSpeedStrategy
from lit_rlhf.tasks import new_model

_TOOLS: dict[str, Any] = {
    "check": check,
    "export": export_checkpoint,
    "new-model": new_model,
    "plot": plot,
    "configs": show_configs,
}
_SUMMARIES = {
    "fit": "Train, or with --ckpt_path go on training.",
    "validate": "Score the validation data.",
    "test": "Score the test data.",
    "predict": "Write a completion of each test prompt, or else each validation or training prompt, as JSON Lines.",
}
_MORE_HELP = (
    "A class's options are listed by --model.help GRPO (or PPO, Distillation, OnlineDPO, SFT, RewardModeling, DPO, "
    "KTO) and --data.help ExperienceDataModule (or ExampleDataModule). Set one as in --model.lr 1e-5."
)
_ON_A_CONFIG = {  # subcommands that are not the Trainer's
    "compare": "Compare models on a config's rewards and held-out prompts, with the same random numbers.",
    "plan": "Print the memory that a config needs, and whether it fits. It loads no weights and needs no GPU.",
    "preview": "Print the first rows of the training data as the model will get them. It loads no weights.",
}


class CLI(ExtensibleCLI):
    def __init__(self, args: list[str] | None = None) -> None:
        for name in lit_rlhf.__all__:  # once imported, a class can be given by its bare name
            getattr(lit_rlhf, name)
        self._first_argument = next(iter(sys.argv[1:] if args is None else args), None)
        super().__init__(
            args=args,
            seed_everything_default=0,  # Lightning's default draws a new seed at every start
            save_config_callback=SaveConfig,
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            trainer_defaults={"log_every_n_steps": 1},
            parser_kwargs={"description": "PPO and GRPO for language and vision-language models."}
            | {name: {"description": text, "epilog": _MORE_HELP} for name, text in _SUMMARIES.items()},
        )

    def init_parser(self, **kwargs: object) -> LightningArgumentParser:
        header = [f"lit_rlhf=={lit_rlhf.__version__}", f"lightning.pytorch=={version('lightning')}"]
        parser = Parser(dump_header=header, **kwargs)
        about = "A YAML file, or a name that `lit-rlhf configs` lists. Given again, the later one overrides it."
        parser.add_argument("-c", "--config", action=ConfigOption, help=about)
        return parser

    def setup_parser(self, add_subcommands: bool, main_kwargs: dict, subparser_kwargs: dict) -> None:
        """A subcommand's options are slow to gather, so once one is named the others are left out."""
        offered = self.subcommands()
        wanted = {name: skipped for name, skipped in offered.items() if name == self._first_argument}
        wanted = wanted if wanted or self._first_argument in _ON_A_CONFIG else offered
        self.subcommands = lambda: wanted  # type: ignore[method-assign]
        super().setup_parser(add_subcommands, main_kwargs, subparser_kwargs)
        if "predict" in wanted:
            predict = self.subcommand_parser("predict")
            predict.add_argument(
                "--output", type=str, help="The file. By default, predictions.jsonl in the log folder."
            )
            predict.add_argument("--best_of", type=int, help="Keep the best of this many completions, by reward.")
            predict.add_argument(
                "--min_reward", type=float, help="Write only whole completions with at least this reward."
            )
        for name, about in _ON_A_CONFIG.items():
            if self._first_argument == name or len(wanted) > 1:
                parser = self.parser_for_a_config(name, description=about, epilog=_MORE_HELP)
                self.add_subcommand(name, _with_own_options(name, parser))
        for name in _TOOLS:
            self.add_subcommand(name, _tool_parser(name))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in ("optimizer", "lr_scheduler"):
            parser.add_argument(f"--{name}", type=Any, help=f"Not here: set model.init_args.{name}.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """A tool needs no Trainer, so it runs and ends here."""
        self.config = parser.parse_args(args)  # Lightning's warns when a script or notebook has arguments of its own
        if (name := self.config["subcommand"]) in _TOOLS:
            _TOOLS[name](**self.config[name].as_dict())
            raise SystemExit(0)

    def before_instantiate_classes(self) -> None:
        redacted = ", ".join(f"`{name}`" for name in settings_with(SECRET, self.config[self.subcommand].as_dict()))
        require(not redacted, f"A saved config holds no secrets. Give {redacted} again, where it has {SECRET}.")
        for name in ("optimizer", "lr_scheduler"):
            require(
                self.config[self.subcommand][name] is None,
                f"A top-level `{name}` would lose parameter groups and offload: move it to `model.init_args.{name}`.",
            )

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        try:
            return self._make_trainer({**self.config_init[self.subcommand]["trainer"], **kwargs})
        except UsageError:
            raise
        except (ValueError, TypeError) as error:  # how the Trainer refuses some settings
            raise UsageError(f"`trainer`: {error}") from error

    def _make_trainer(self, config: dict[str, Any]) -> Trainer:
        config["strategy"] = replace_deepspeed(config["strategy"], DeepSpeedStrategy)  # ours also runs on a CPU
        if self.subcommand == "plan":
            self._hardware = planned_hardware(config, self.config["plan.gpu_memory"])
            return planning_trainer(config, self._hardware)
        if self.subcommand in _ON_A_CONFIG:  # these use one device at most, and train, log and save nothing
            return Trainer(
                accelerator=config["accelerator"] if self.subcommand == "compare" else "cpu",
                precision=default_precision(config, None) if self.subcommand == "compare" else None,
                devices=1,
                logger=False,
                enable_checkpointing=False,
            )
        if config["logger"] in (None, True):  # needs no account or package, whatever else is installed
            config["default_root_dir"] = config["default_root_dir"] or "."
            config["logger"] = CSVLogger(config["default_root_dir"], flush_logs_every_n_steps=1)
        config["callbacks"] = _with_default_callbacks(config)
        config["precision"] = default_precision(config, self.config[self.subcommand].get("ckpt_path"))
        if self.subcommand == "validate" and config["limit_val_batches"] == 0:  # which is meant for `fit`
            config["limit_val_batches"] = None
        if self.subcommand == "predict":
            config["callbacks"].append(
                PredictionWriter(self.config["predict.output"], self.config["predict.min_reward"])
            )
        trainer = super().instantiate_trainer(**config)
        require(
            not spawns_processes(trainer),
            "`ddp_spawn` would have to pickle the command's parser. Use `ddp`, which trains in the same way.",
        )
        return trainer

    def after_instantiate_classes(self) -> None:
        if isinstance(self.model, PolicyModule):
            self.model.config_has_defaults = False  # our parser leaves an optimizer's rate and decay unset
        if self.subcommand == "predict":
            self._set_best_of()
        require(self.datamodule is not None, "The config has no `data`.")
        arguments = self.config_init[self.subcommand]
        if (name := arguments.get("ckpt_path")) in ("last", "best") and self.subcommand not in _ON_A_CONFIG:
            folder = RunFolder.of(self.trainer)  # asked now, so that a mistake starts no other process
            found = folder.resolve(name) != name or self.subcommand == "fit"
            require(found, "`ckpt_path` is last, but there is no last.ckpt yet.")
        ignore_resume_warnings()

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

    def _set_best_of(self) -> None:
        if not isinstance(self.model, OnPolicyModule):
            raise UsageError(
                f"`predict` is for modules that sample, such as PPO and GRPO, not {type(self.model).__name__}."
            )
        if (best_of := self.config["predict.best_of"]) is not None:
            require_count("best_of", best_of)
            self.model.best_of = best_of


def _with_own_options(subcommand: str, parser: LightningArgumentParser) -> LightningArgumentParser:
    if subcommand == "preview":
        parser.add_argument("--rows", type=int, default=3, help="How many rows to print.")
    elif subcommand == "plan":
        about = "Plan for GPUs with this many gigabytes each, in place of this machine's devices."
        parser.add_argument("--gpu-memory", "--gpu_memory", type=float, metavar="GB", help=about)
    else:
        about = "Two or more checkpoints, runs' folders, exports or hub ids. The others are compared with the first."
        parser.add_argument("models", nargs="+", help=about)
        parser.add_argument("--output", type=str, default="comparison.html", help="The page of completions to write.")
        parser.add_argument("--best", type=bool, default=False, help="Of a run's folder, take the best checkpoint.")
    for name in ("ckpt_path", "weights_only"):  # a config for `fit` may have them
        parser.add_argument(f"--{name}", type=Any, help="Has no effect here.")
    return parser


def _tool_parser(name: str) -> LightningArgumentParser:
    tool = Parser(description=_TOOLS[name].__doc__.splitlines()[0])
    if name == "plot":
        tool.add_argument("runs", nargs="+", help="A run's default_root_dir, a version's folder, or a metrics.csv.")
        tool.add_argument("--output", default="curves.png", help="The image to write.")
        tool.add_argument("--metrics", nargs="+", help="Draw these in place of the main ones.")
    elif name == "configs":
        tool.add_argument("name", nargs="?", help="The config to print.")
    else:
        tool.add_function_arguments(_TOOLS[name], as_positional=True)
    return tool


def _with_default_callbacks(config: dict[str, Any]) -> list[Callback]:
    given = config["callbacks"] or []
    callbacks = [*given] if isinstance(given, list) else [given]
    savers = [each for each in callbacks if isinstance(each, Checkpoint)]
    if config["enable_checkpointing"] is not False and all(getattr(each, "monitor", None) for each in savers):
        callbacks.append(saver_of_every_round([each for each in savers if isinstance(each, ModelCheckpoint)]))
    shows_bar = config["enable_progress_bar"] is not False
    if shows_bar and not sys.stdout.isatty() and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar(refresh_rate=0))  # a log gets the lines of `RunProgress` in its place
    return callbacks
