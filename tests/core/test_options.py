"""Every option is in the signature and the help of the class that users call."""

import inspect
import pydoc
import re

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
from tests.runs import make_module

CLASSES = [GRPO, PPO, OnPolicyModule, SFT, RewardModeling, DPO, KTO, OnlineDPO, Distillation]
CLASSES += [ExperienceDataModule, ExampleDataModule]
OWN_DEFAULTS = {
    GRPO: {"kl_coef"},
    PPO: {"group_size", "kl_coef", "kl_estimator", "kl_in"},
    OnlineDPO: {"group_size"},
}
KL = {"kl_coef", "kl_estimator", "kl_in", "kl_to", "kl_target", "kl_horizon", "kl_clamp"}
WITHOUT_MEANING = {
    RewardModeling: {"vision"},
    OnlineDPO: KL | {"aggregation", "importance_cap", "reward_clip", "normalize_rewards"},
    Distillation: KL | {"reference", "reference_refresh", "normalize_rewards"},
}


@pytest.mark.parametrize("kind", CLASSES)
def test_the_signature_has_the_options_of_every_parent_with_their_types_and_defaults(kind):
    own = inspect.signature(kind).parameters
    assert not any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in own.values())
    for parent in (parent for parent in kind.__mro__[1:] if parent.__module__.startswith("lit_rlhf")):
        for name, inherited in inspect.signature(parent).parameters.items():
            if name in WITHOUT_MEANING.get(kind, ()):
                assert name not in own
                continue
            changed = name in OWN_DEFAULTS.get(kind, ())
            assert own[name] == (inherited.replace(default=own[name].default) if changed else inherited)


@pytest.mark.parametrize("kind", CLASSES)
def test_help_explains_every_option(kind):
    explained = re.findall(r"(?m)^ \|      (\w+): \S", pydoc.plaintext.docclass(kind).partition("Method resolution")[0])
    assert explained == list(inspect.signature(kind).parameters)


def test_an_editor_shows_every_option():
    for kind in CLASSES:
        script = jedi.Script(
            f"from lit_rlhf import {kind.__name__}\n{kind.__name__}(", environment=jedi.InterpreterEnvironment()
        )
        assert [each.name for each in script.get_signatures()[0].params] == list(inspect.signature(kind).parameters)


class Mine(GRPO):
    def __init__(self, *args, text_weight=0.1, **kwargs):
        self.lr = kwargs.pop("taken_out", None)
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "keyword", "nearest"),
    [
        (GRPO, "learning_rate", "lr"),
        (GRPO, "kl_coeff", "kl_coef"),
        (GRPO, "temperature", "sampling.temperature"),
        (PPO, "gae_lamda", "gae_lambda"),
        (SFT, "warmup", "warmup_steps"),
        (DPO, "betta", "beta"),
        (OnlineDPO, "kl_coef", "sft_coef"),
        (RewardModeling, "label", "labels"),
        (ExperienceDataModule, "val_prompt", "val_prompts"),
        (ExampleDataModule, "example_per_step", "examples_per_step"),
        (Mine, "text_wieght", "text_weight"),
        (Mine, "groupsize", "group_size"),
    ],
)
def test_a_misspelt_keyword_names_the_class_and_the_nearest_option(kind, keyword, nearest):
    with pytest.raises(TypeError, match=f"^{kind.__name__} has no option `{keyword}`. The nearest is `{nearest}`.$"):
        kind("model", **{keyword: 1})


def test_a_subclass_may_take_keywords_of_its_own_and_they_are_its_hyperparameters():
    module = make_module(Mine, taken_out=3, text_weight=0.5)
    assert (module.lr, module.hparams.text_weight, module.hparams.group_size) == (1e-2, 0.5, 4)


def test_an_option_that_is_set_on_the_module_reaches_its_part():
    module = make_module()
    module.group_size, module.lr = 7, 0.5
    assert (module.collector.group_size, module._optimization.lr) == (7, 0.5)


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", lit_rlhf.__version__)
