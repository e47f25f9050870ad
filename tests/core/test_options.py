"""Each option is declared once, and shows in the signature and the help of every class that takes it."""

import inspect
import json
import pydoc
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jedi
import pytest

import lit_rlhf
from lit_rlhf import (
    DPO,
    GRPO,
    KTO,
    PPO,
    SFT,
    Distillation,
    ExampleDataModule,
    ExperienceDataModule,
    OnlineDPO,
    OnPolicyModule,
    RewardModeling,
)
from lit_rlhf.core.options import options_by_topic
from tests.runs import make_data, make_module, make_trainer

MODULES = [GRPO, PPO, OnPolicyModule, SFT, RewardModeling, DPO, KTO, OnlineDPO, Distillation]
CLASSES = [*MODULES, ExperienceDataModule, ExampleDataModule]
CHANGED_DEFAULTS = {
    PPO: {"group_size", "kl_coef", "kl_estimator", "kl_in"},
    OnlineDPO: {"group_size"},
}
KL = {"kl_coef", "kl_estimator", "kl_in", "kl_to", "kl_target", "kl_horizon", "kl_clamp"}
HIDDEN = {
    RewardModeling: {"vision"},
    OnlineDPO: KL | {"aggregation", "importance_cap", "reward_clip", "normalize_rewards"},
    Distillation: KL | {"reference", "reference_refresh", "normalize_rewards"},
}


class Mine(GRPO):
    def __init__(self, *args, text_weight=0.1, **kwargs):
        self.taken_out = kwargs.pop("taken_out", None)
        super().__init__(*args, **kwargs)


def editor_parameters(cls, project=None):
    source = f"from lit_rlhf import {cls.__name__}\n{cls.__name__}("
    script = jedi.Script(source, environment=jedi.InterpreterEnvironment(), project=project)
    (signature,) = script.get_signatures()
    return signature.params


@pytest.mark.parametrize("cls", CLASSES)
def test_the_signature_has_the_options_of_every_parent_with_their_types_and_defaults(cls):
    parameters = inspect.signature(cls).parameters
    for parameter in parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    parents = [parent for parent in cls.__mro__[1:] if parent.__module__.startswith("lit_rlhf")]
    for parent in parents:
        for name, inherited in inspect.signature(parent).parameters.items():
            if name in HIDDEN.get(cls, ()):
                assert name not in parameters
            elif (cls, name) == (GRPO, "kl_coef"):  # Its default depends on the rewards.
                assert parameters[name] == inherited.replace(default=None, annotation=float | None)
            elif name in CHANGED_DEFAULTS.get(cls, ()):
                assert parameters[name] == inherited.replace(default=parameters[name].default)
            else:
                assert parameters[name] == inherited


@pytest.mark.parametrize("cls", CLASSES)
def test_help_explains_every_option(cls):
    class_help = pydoc.plaintext.docclass(cls).partition("Method resolution")[0]
    assert re.findall(r"(?m)^ \|      (\w+): \S", class_help) == list(inspect.signature(cls).parameters)


@pytest.mark.parametrize("cls", MODULES)
def test_every_option_of_a_module_has_a_topic(cls):
    assert "" not in options_by_topic(cls)


def test_an_editor_shows_every_option_with_its_default():
    for cls in CLASSES:
        expected = inspect.signature(cls).parameters
        shown = editor_parameters(cls)
        assert sorted(parameter.name for parameter in shown) == sorted(expected)
        positional = [
            parameter.name for parameter in shown if parameter.kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
        ]
        assert positional == list(expected)[: len(positional)]
        for parameter in shown:
            assert parameter.kind == expected[parameter.name].kind
            default = re.search(r"Default\((.*)\)\]$|=(.*)$", parameter.to_string())
            if default:
                assert eval(default[1] or default[2]) == expected[parameter.name].default
            else:
                assert expected[parameter.name].default is inspect.Parameter.empty


NEW_OPTION = '''
        patience: An option that this test adds.
    """

    patience: Annotated[int, Default(7)]
'''
REPORT_NEW_OPTION = """
import inspect, json, sys
import lit_rlhf
from lit_rlhf.cli.parser import Parser

report = {}
for name in sys.argv[1:]:
    cls = getattr(lit_rlhf, name)
    parser = Parser()
    parser.add_class_arguments(cls)
    required = ["model", "teacher"] if name == "Distillation" else ["model"]
    rewards = {"reward": lambda completions: []} if issubclass(cls, lit_rlhf.OnPolicyModule) else {}
    report[name] = [
        inspect.signature(cls).parameters["patience"].default,
        parser.get_default("patience"),
        cls(*required, **rewards, patience=3).hparams["patience"],
        "patience: An option that this test adds." in cls.__doc__,
    ]
print(json.dumps(report))
"""


@pytest.mark.slow
def test_one_edit_adds_an_option_to_every_module(tmp_path):
    shutil.copytree(Path(lit_rlhf.__file__).parent, tmp_path / "lit_rlhf")
    declarations = tmp_path / "lit_rlhf" / "modules" / "options.py"
    end_of_first_docstring = '\n    """\n'
    declarations.write_text(declarations.read_text("utf-8").replace(end_of_first_docstring, NEW_OPTION, 1), "utf-8")

    names = [cls.__name__ for cls in MODULES]
    command = [sys.executable, "-c", REPORT_NEW_OPTION, *names]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert json.loads(output.splitlines()[-1]) == {name: [7, 7, 3, True] for name in names}
    project = jedi.Project(tmp_path)
    for cls in MODULES:
        assert "patience" in [parameter.name for parameter in editor_parameters(cls, project)]


@pytest.mark.parametrize(
    ("cls", "keyword", "nearest"),
    [
        (GRPO, "learning_rate", "lr"),
        (GRPO, "kl_coeff", "kl_coef"),
        (GRPO, "beta", "kl_coef"),
        (GRPO, "temperature", "sampling.temperature"),
        (PPO, "gae_lamda", "gae_lambda"),
        (SFT, "warmup", "warmup_steps"),
        (SFT, "peft_config", "lora"),
        (DPO, "betta", "beta"),
        (OnlineDPO, "kl_coef", "sft_coef"),
        (RewardModeling, "label", "labels"),
        (ExperienceDataModule, "val_prompt", "val_prompts"),
        (ExampleDataModule, "example_per_step", "examples_per_step"),
        (Mine, "text_wieght", "text_weight"),
        (Mine, "groupsize", "group_size"),
    ],
)
def test_a_misspelt_keyword_names_the_class_and_the_nearest_option(cls, keyword, nearest):
    with pytest.raises(TypeError, match=f"^{cls.__name__} has no option `{keyword}`. The nearest is `{nearest}`.$"):
        cls("model", **{keyword: 1})


def test_an_option_of_trl_that_has_no_counterpart_gets_advice_and_no_nearest_option():
    with pytest.raises(TypeError, match=r"^SFT has no option `use_liger_kernel`. Leave it out: .*`head_bytes`.$"):
        SFT("model", use_liger_kernel=True)


def test_a_misspelt_keyword_is_refused_by_load_from_checkpoint_too(base, tmp_path):
    trainer = make_trainer()
    trainer.fit(make_module(policy=base), datamodule=make_data())
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    with pytest.raises(TypeError, match="GRPO has no option `kl_coeff`"):
        GRPO.load_from_checkpoint(tmp_path / "one.ckpt", kl_coeff=0.1)


def test_the_hyperparameters_are_every_option_of_the_class_that_was_called():
    module = make_module(OnlineDPO, "folder", beta=0.3)
    assert sorted(module.hparams) == sorted(inspect.signature(OnlineDPO).parameters)
    assert (module.hparams.policy, module.hparams.beta, module.hparams.tool_timeout) == ("folder", 0.3, 60.0)


def test_a_subclass_may_take_keywords_of_its_own_and_they_are_its_hyperparameters():
    module = make_module(Mine, "folder", taken_out=3, text_weight=0.5)
    assert (module.taken_out, module.hparams.text_weight, module.hparams.group_size) == (3, 0.5, 4)
    assert (module.hparams.policy, module.hparams.reward) == ("folder", "tests.runs.never_ties")


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (GRPO, "group_size"),
        (GRPO, "sampling"),
        (GRPO, "val_sampling"),
        (GRPO, "lr"),
        (GRPO, "lora"),
        (GRPO, "max_turns"),
        (PPO, "max_ratio"),
        (OnlineDPO, "beta"),
    ],
)
def test_an_option_that_a_part_of_the_module_holds_can_be_read_but_not_assigned(cls, name):
    module = make_module(cls)
    value = getattr(module, name)
    with pytest.raises(AttributeError, match=name):
        setattr(module, name, value)


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", lit_rlhf.__version__)
