"""Rewards that a config names by an import path or a `class_path` dict."""

import copy
import sys

import pytest
import yaml
from jsonargparse import ArgumentParser

from lit_rlhf import UsageError
from lit_rlhf.rewards import Reward
from lit_rlhf.rewards.scorer import RewardSpec, Scorer
from lit_rlhf.rewards.state import definition_of
from tests.rewards.samples import sample, totals

USERS_FILE = """
def length(completions):
    import users_constants
    return [users_constants.UNIT * len(text) for text in completions]

class Constant:
    def __init__(self, value: float = 5):
        self.value = value

    def __call__(self, completions):
        return [self.value] * len(completions)
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "users_rewards.py").write_text(USERS_FILE)
    (tmp_path / "users_constants.py").write_text("UNIT = 1")
    monkeypatch.chdir(tmp_path)
    # As under a console script, the working folder is not on the path.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    for name in ("users_rewards", "users_constants"):
        sys.modules.pop(name, None)


def builtin(name, **init_args):
    """Return the config of a built-in reward."""
    return {"class_path": f"lit_rlhf.rewards.{name}", "init_args": init_args}


class Module:
    def __init__(self, reward: RewardSpec):
        self.reward = reward


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("spec", "total"),
    [
        ("users_rewards.length", 2),
        ("users_rewards.py:length", 2),
        ("users_rewards.Constant", 5),
        ({"class_path": "users_rewards.Constant", "init_args": {"value": 3}}, 3),
        (builtin("Reward", fn="users_rewards.length", weight=2, timeout=20), 4),
        ("lit_rlhf.rewards.MathReward", 1),
        (
            [
                "users_rewards.length",
                builtin("Reward", fn=builtin("MathReward"), weight=3),
                builtin("LengthReward", max_tokens=6),
            ],
            4.5,
        ),
    ],
)
def test_a_config_survives_printing_and_scores_the_same_as_its_plain_values(spec, total):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Module, "model")
    printed = parser.dump(parser.parse_object({"model": {"reward": copy.deepcopy(spec)}}))
    config = parser.parse_string(printed)
    assert parser.dump(config) == printed
    for reward in (parser.instantiate(config).model.reward, yaml.safe_load(printed)["model"]["reward"], spec):
        assert totals(reward, [sample("42", ground_truth="42")]) == [total]


def test_a_users_class_may_be_wrapped_in_plain_values():
    constant = {"class_path": "users_rewards.Constant", "init_args": {"value": 3}}
    assert totals(builtin("Reward", fn=constant, weight=2), ["a"]) == [6]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("users_rewards.lenght", "lenght"),
        ("nowhere.length", "No module named 'nowhere'"),
        ("nowhere.py:length", "nowhere.py"),
        ("some-org/some-model", "RewardModel"),
        ("users_constants.UNIT", "is a callable"),
        ({"class_path": "users_rewards.length"}, "no class"),
        ({"init_args": {}}, "needs a `class_path`"),
        ({**builtin("MathReward"), "weight": 2}, "no setting .'weight'"),
        (builtin("MathReward", mdoe="strict"), "mdoe"),
        (builtin("LengthReward"), "max_tokens"),
        ([], "empty list"),
        (None, "Give a `reward`, or an `environment_factory`"),
    ],
)
def test_a_wrong_config_is_refused_with_the_cause(spec, message):
    with pytest.raises(UsageError, match=message):
        Scorer(spec)


@pytest.mark.parametrize(
    ("spec", "definition"),
    [
        (builtin("MathReward"), "_Grader with the digest 90f9719d"),
        (builtin("JudgeReward", model="judge", rubric="x", mode="rank"), "_Judge with the digest 504b0626"),
        (builtin("ThinkFormatReward"), "ThinkFormatReward with the digest aef35b07"),
        (builtin("LengthReward", max_tokens=9, free_tokens=2), "LengthReward with the digest a4c75cfb"),
        (builtin("RepetitionReward"), "RepetitionReward with the digest 559ca1e8"),
        (builtin("RewardModel", model="m"), "RewardModel with the digest 7e985ee8"),
        (builtin("ClassifierReward", model="m", label=1), "ClassifierReward with the digest 87bdd5a3"),
    ],
)
def test_a_builtin_reward_keeps_the_definition_that_checkpoints_store(spec, definition):
    """Renaming a private attribute would change it, and older runs would report a changed reward when they resume."""
    assert definition_of(Reward(spec).fn) == definition
