"""Users' rewards as a Trainer and the command call them."""

import asyncio
import json
import multiprocessing
import os
import signal
import sys
import time

import pytest
import yaml
from lightning.pytorch import Trainer

from lit_rlhf import Source, UsageError
from lit_rlhf.cli import main
from lit_rlhf.rewards import Reward
from lit_rlhf.rewards.reward import RewardError
from lit_rlhf.rewards.scorer import Scorer
from tests.rewards.samples import totals
from tests.runs import fit, make_data, make_module
from tests.tiny import save_model

pytestmark = pytest.mark.timeout(120)
CODE = {"prompt": "cd", "tests": 2, "answer": "7"}


@pytest.mark.parametrize("prompts", [[Source(["ab"]), Source([CODE])], ["ab", CODE]], ids=["sources", "rows"])
def test_a_column_is_available_before_any_row_that_has_it_is_drawn(prompts):
    calls = []

    def reward(prompts, tests, ground_truth):
        calls.append((prompts[0], tests[0], ground_truth[0]))
        return list(range(len(prompts)))

    data = make_data(prompts, val_prompts=["e"], prompts_per_round=1, shuffle=False)
    fit(make_module(reward=reward), data, max_epochs=2, num_sanity_val_steps=1, check_val_every_n_epoch=9)
    assert calls == [("e", None, None), ("ab", None, None), ("cd", 2, "7")]


def test_a_process_that_a_reward_forks_during_a_run_can_be_terminated():
    codes = []

    def forks(completions):
        for delay in (0, 0.1):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            time.sleep(delay)
            child.terminate()
            child.join(5)
            codes.append(child.exitcode)
            child.kill()
        assert callable(signal.getsignal(signal.SIGTERM))
        assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        return list(range(len(completions)))

    async def forks_later(completions):
        return forks(completions)

    # The sanity check runs under Lightning's handler, and the rest under ours.
    fit(make_module(reward=[forks, forks_later]), make_data(val_prompts=["a"]), num_sanity_val_steps=1)
    assert codes == [-signal.SIGTERM] * 12


def exits(completions):
    return [sys.exit(0) if text == "x" else 1 for text in completions]


async def exits_in_a_task(completions):
    async def one(text):
        return exits([text])[0]

    return await asyncio.gather(*map(one, completions))


@pytest.mark.parametrize("fn", [exits, exits_in_a_task])
def test_an_exit_inside_a_reward_is_its_failure(fn):
    with pytest.raises(RewardError, match=r"'x'.*called exit\(0\)"):
        totals(fn, ["a", "x"])
    assert totals(Reward(fn, on_error="skip"), ["a", "x"]) == [1, None]


def test_a_function_for_another_trainer_is_told_what_differs():
    with pytest.raises(UsageError, match="VerlReward"):
        totals(lambda data_source, solution_str, ground_truth, extra_info=None: 1, ["a"])
    with pytest.raises(RewardError, match="strings unless the data holds messages"):
        totals(lambda completions: [len(each[0]["content"]) for each in completions], ["a"])


class Judge:
    def __init__(self, rubric: str | None = None, label: int | str = 0, bare=None):
        self.settings = rubric, label, bare

    def __call__(self, completions):
        return [0] * len(completions)


TEXTS = ["### Human: {prompt}", "Q: a", "007", "no", "null", "{x}"]


def ours(kind, **init_args):
    return {"class_path": f"lit_rlhf.rewards.{kind}", "init_args": init_args}


def rewards_with(text):
    judge = {"class_path": f"{__name__}.Judge", "init_args": dict.fromkeys(("rubric", "label", "bare"), text)}
    return [
        judge,
        ours("Reward", fn=json.loads(json.dumps(judge)), name=text),
        ours("VerlReward", compute_score=f"{__name__}.exits", reward_kwargs={"text": text}),
        ours("ClassifierReward", model="a/b", label=text, template=text + "{response}"),
    ]


def assert_holds(scorer, texts):
    for index, text in enumerate(texts):
        plain, wrapped, verl, classifier = list(scorer.by_name.values())[4 * index : 4 * index + 4]
        assert plain.fn.settings == wrapped.fn.settings == (text, text, text)
        assert wrapped.name == verl.fn._kwargs["text"] == classifier.fn._label == text
        assert classifier.fn._settings.template == text + "{response}"


def test_text_in_plain_values_stays_as_written():
    assert_holds(Scorer([reward for text in TEXTS for reward in rewards_with(text)]), TEXTS)


def test_text_in_a_config_stays_as_written_and_the_command_line_still_reads_numbers(tmp_path, monkeypatch, capsys):
    built = {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Trainer, "fit", lambda self, model, datamodule=None: built.update(model=model, data=datamodule))
    model = {"policy": save_model(tmp_path / "model"), "reward": rewards_with(TEXTS[0]) + rewards_with("007")}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": {"answer_column": "2024"}},
        "trainer": {"accelerator": "cpu", "logger": False},
    }
    typed = ["--data.prompt_column=0", "--data.chat_template_kwargs.enable_thinking=false"]
    capsys.readouterr()
    with pytest.raises(SystemExit, match="^0$"):
        main(["fit", "--config", json.dumps(config), *typed, "--print_config"])
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["data"]["init_args"]["answer_column"] == "2024"
    (tmp_path / "printed.yaml").write_text(printed)
    main(["fit", "--config", "printed.yaml"])
    assert_holds(built["model"].scorer, [TEXTS[0], "007"])
    assert (built["data"].prompt_column, built["data"].answer_column) == (0, "2024")
    assert built["data"].chat_template_kwargs == {"enable_thinking": False}
