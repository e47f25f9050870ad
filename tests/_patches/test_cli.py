from argparse import ArgumentError

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer, strategies
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_rlhf._patches.cli import (
    ExtensibleCLI,
    ShortHelpFormatter,
    accepted_options,
    causes_of,
    replace_deepspeed,
)
from lit_rlhf.strategies import DeepSpeedStrategy


class Model(LightningModule):
    def __init__(self, size: int = 0):
        super().__init__()


class BareTrainer(Trainer):
    """Has no options, so that its parser is quick to build."""

    def __init__(self):
        raise NotImplementedError


def parsed(kind, *args):
    """Return the CLI as it is just before it builds the classes."""

    class Stopped(kind):
        def before_instantiate_classes(self):
            raise StopIteration(self)

    with pytest.raises(StopIteration) as stop:
        described = {"fit": {"description": "Our words."}}
        Stopped(
            Model, trainer_class=BareTrainer, args=list(args), parser_kwargs=described, seed_everything_default=False
        )
    return stop.value.value


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["prog"])


def test_the_command_line_overrides_a_checkpoint_and_not_the_reverse(tmp_path):
    torch.save({"hyper_parameters": {"size": 1}}, tmp_path / "last.ckpt")
    args = "fit", "--model.size=2", f"--ckpt_path={tmp_path / 'last.ckpt'}"
    assert parsed(LightningCLI, *args).config["fit.model.size"] == 1
    assert parsed(ExtensibleCLI, *args).config["fit.model.size"] == 2


def test_subcommands_can_be_extended_and_added_and_are_listed_by_their_descriptions():
    cli = parsed(ExtensibleCLI, "fit")
    cli.subcommand_parser("fit").add_argument("--extra", type=int)
    cli.add_subcommand("tool", LightningArgumentParser(description="Does a job."))
    assert cli.parser.parse_args(["fit", "--extra=3"])["fit.extra"] == 3
    assert cli.parser.parse_args(["tool"]).subcommand == "tool"
    page = " ".join(cli.parser.format_help().split())
    assert "fit Our words." in page
    assert "tool Does a job." in page


def test_help_leaves_flags_out_of_the_usage_and_lists_no_subclasses_from_torch():
    def page(**options):
        parser = ArgumentParser(prog="prog", **options)
        parser.add_argument("path")
        parser.add_argument("--layer", type=torch.nn.Module, help="Any module.")
        return parser.format_help()

    assert "[--layer" in page()
    assert "torch.nn.Linear" in page()
    short = page(formatter_class=ShortHelpFormatter)
    assert short.startswith("usage: prog path\n")
    assert "torch.nn.Linear" not in short


def test_lightnings_deepspeed_strategy_becomes_the_subclass_with_its_settings():
    named = replace_deepspeed("deepspeed_stage_3", DeepSpeedStrategy)
    built = replace_deepspeed(strategies.DeepSpeedStrategy(stage=3), DeepSpeedStrategy)
    assert type(named) is type(built) is DeepSpeedStrategy
    assert named.config == built.config
    assert named.zero_stage_3
    assert vars(built).keys() == vars(DeepSpeedStrategy()).keys()
    assert replace_deepspeed("ddp", DeepSpeedStrategy) == "ddp"


def innermost_errors(parse):
    def leaves(error):
        errors = []
        for cause in causes_of(error):
            errors += leaves(cause)
        return errors or [error]

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--size", type=bool | list[int])
    with pytest.raises(ArgumentError) as caught:
        parse(parser)
    return leaves(caught.value)


def test_every_member_of_a_union_gives_a_cause():
    reasons = " ".join(map(str, innermost_errors(lambda parser: parser.parse_args(["--size=x"]))))
    assert "bool" in reasons
    assert "list" in reasons


@pytest.mark.parametrize(
    "parse", [lambda parser: parser.parse_args(["--sise=1"]), lambda parser: parser.parse_object({"sise": 1})]
)
def test_an_unknown_option_leads_to_the_accepted_ones(parse):
    (error,) = innermost_errors(parse)
    assert "size" in accepted_options(error)
