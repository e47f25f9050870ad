"""A resumed run is the same run, or says what differs."""

import datetime
import functools
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import IterableDataset

from lit_rlhf import SFT, ExampleDataModule, OnPolicyModule, UsageError
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.formats.streams import BLOCK_ROWS
from lit_rlhf.rewards import MathReward, Reward
from tests.checkpoints.common import keeps_last, logits, messages, run
from tests.reading.common import contents, opened
from tests.runs import PROMPTS, Recorder, letter_share, make_data, make_trainer, never_ties
from tests.tiny import save_model

ADAM = {"optimizer": torch.optim.Adam, "lr": 0.01}


class Novelty:
    """A reward with a state. It can fail in the middle of a round, after it has changed that state."""

    def __init__(self, fails_at=None):
        self.calls = 0
        self.fails_at = fails_at

    def __call__(self, completion_ids):
        self.calls += 1
        if self.fails_at and self.calls >= self.fails_at:
            raise UsageError("It is down.")
        return [(sum(ids) * self.calls) % 5 for ids in completion_ids]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("wrap", [lambda reward: reward, Reward, lambda reward: reward.__call__])
def test_a_rewards_state_is_part_of_the_run(base, tmp_path, wrap):
    with pytest.raises(UsageError, match="It is down"):
        run(base, tmp_path, 4, callbacks=[ModelCheckpoint(every_n_epochs=9)], module={"reward": wrap(Novelty(3))})
    reward = Novelty()
    with messages() as said:
        resumed = run(base, tmp_path, 4, module={"reward": wrap(reward)}, ckpt_path="last")
    unbroken = run(base, tmp_path / "unbroken", 4, module={"reward": Novelty()})
    assert reward.calls == 4
    assert torch.equal(logits(resumed.policy.model), logits(unbroken.policy.model))
    assert not any("differ" in line for line in said)


@pytest.mark.parametrize("ahead", [0, 1])
def test_validation_does_not_change_what_a_reward_gives_in_training(base, tmp_path, ahead):
    def launch(name, **data):
        reward = Novelty()
        model = run(base, tmp_path / name, 3, module={"reward": reward}, data={"rounds_ahead": ahead, **data})
        return model, reward.calls

    plain, calls = launch("plain")
    validated, calls_with_validation = launch("validated", val_prompts=["ab"])
    assert "val/reward/mean" in validated.trainer.callback_metrics
    assert calls_with_validation == calls >= 3
    assert torch.equal(logits(validated.policy.model), logits(plain.policy.model))


def test_a_rewards_state_may_hold_numpys_values_and_the_common_containers(base, tmp_path):
    class Keeping(Novelty):
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    first = Keeping()
    second = Keeping()
    first.state = [np.float32(0.5), np.eye(2), deque([{1}], 3), defaultdict(list, a=[np.int64(2)])]
    run(base, tmp_path, 1, module={"reward": first})
    run(base, tmp_path, 2, module={"reward": second}, ckpt_path="last")
    mean, array, recent, seen = second.state
    assert mean == 0.5
    assert np.array_equal(array, np.eye(2))
    assert (recent, recent.maxlen) == (deque([{1}]), 3)
    assert seen == {"a": [2]}
    assert seen["new"] == []


def test_a_change_of_the_trainers_clipping_is_reported(base, tmp_path):
    run(base, tmp_path, 1, gradient_clip_val=1.0)
    with messages() as said:
        run(base, tmp_path, 2, gradient_clip_val=0.5, ckpt_path="last")
    assert any("trainer.gradient_clip_val 1.0 -> 0.5" in line for line in said)


def test_a_chat_template_prints_the_date_on_which_the_run_began(tmp_path, monkeypatch):
    policy = save_model(tmp_path / "base")
    template = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"

    def fit_on(day, steps):
        class Today(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(2031, 4, day)

        monkeypatch.setattr("lit_rlhf.modules.base.datetime", Today)
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Today)
        data = ExampleDataModule([{"question": "q", "answer": "a"}], chat_template=template)
        trainer = make_trainer(max_epochs=steps, default_root_dir=tmp_path, enable_checkpointing=True)
        model = SFT(policy)
        trainer.fit(model, datamodule=data, ckpt_path="last")
        return model, model.tokenizer.decode(data.first_examples(model)[0].prompts[0])

    fit_on(9, 1)
    model, prompt = fit_on(10, 2)
    assert len(model.run_metadata.lineage) == 3
    assert prompt.startswith("09 Apr 2031")


def scaled(completion_ids, factor):
    return [factor * score for score in never_ties(completion_ids)]


@pytest.mark.parametrize(
    ("part", "before", "after", "said"),
    [
        ("module", Reward(never_ties), Reward(never_ties, weight=2), "reward.never_ties.weight 1.0 -> 2"),
        ("module", Reward(never_ties, "r"), Reward(letter_share, "r"), "reward.r.function 'never_ties with"),
        ("module", functools.partial(scaled, factor=1), functools.partial(scaled, factor=2), "reward.scaled.function"),
        ("module", [Reward(never_ties)], [Reward(never_ties), letter_share], "reward names"),
        ("data", {"val_prompts": ["a"]}, {"val_prompts": ["b"]}, "val_prompts '1 with"),
        ("data", {}, {"max_prompt_tokens": 4, "overlong": "cut"}, "overlong prompts 'none' -> '2 cut to 4 tokens'"),
    ],
)
def test_a_change_is_reported(base, tmp_path, part, before, after, said):
    for steps, value in ((1, before), (2, before), (3, after)):
        settings = {"reward": value} if part == "module" else value
        with messages() as lines:
            run(base, tmp_path, steps, ckpt_path="last", **{part: settings})
        reports = [line for line in lines if "differ from the checkpoint's" in line]
        if steps == 3:
            assert len(reports) == 1
            assert said in reports[0]
        else:
            assert not reports


@pytest.mark.parametrize("options", [{"advantage": "gdpo"}, {"refill_tries": 1, "tie_reward": "letter_share"}])
def test_a_run_with_rounds_ahead_takes_one_more_reward(base, tmp_path, options):
    run(base, tmp_path, 2, data={"rounds_ahead": 1})
    module = {"reward": [never_ties, letter_share], **options}
    assert run(base, tmp_path, 4, module=module, data={"rounds_ahead": 1}, ckpt_path="last").run_metadata.step == 4


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_run_goes_on_without_its_bad_prompts_when_told_to(base, tmp_path, ahead):
    def launch(steps, prompts, **options):
        data = {"prompts": prompts, "shuffle": False, "rounds_ahead": ahead, **options}
        seen = Recorder()
        model = run(base, tmp_path, steps, callbacks=[keeps_last(), seen], module=ADAM, data=data, ckpt_path="last")
        sampled_prompts = []
        for experience in seen.rounds:
            sampled_prompts += [model.tokenizer.decode(ids) for ids in experience.prompts]
        return sampled_prompts

    launch(1, PROMPTS)
    with pytest.raises(UsageError, match="other `prompts`.*`resume_with_new_data`"):
        launch(2, PROMPTS[3:])
    with messages() as said:
        assert launch(2, PROMPTS[3:], resume_with_new_data=True) == PROMPTS[3:5]
    assert any("prompts '7 with" in line for line in said)
    assert launch(3, PROMPTS[3:], resume_with_new_data=True) == PROMPTS[5:]  # a later restart keeps its place
    adam = torch.load(tmp_path / "checkpoints/last.ckpt")["optimizer_states"][0]["state"][0]
    assert adam["step"] == 3


def test_a_new_template_keeps_the_place_in_the_prompts(base, tmp_path):
    run(base, tmp_path, 1, data={"shuffle": False})
    data = {"shuffle": False, "template": "m{prompt}", "resume_with_new_data": True}
    seen = Recorder()
    model = run(base, tmp_path, 2, callbacks=[keeps_last(), seen], data=data, ckpt_path="last")
    assert [model.tokenizer.decode(ids) for ids in seen.rounds[0].prompts] == ["mh", "mijk"]


def test_new_examples_start_the_epoch_again_and_later_restarts_are_exact(base, tmp_path):
    def launch(root, letters, **limit):
        class Watched(SFT):
            def training_step(self, batch, batch_idx):
                seen.append(self.tokenizer.decode(batch.prompts[0]))
                return super().training_step(batch, batch_idx)

        seen = []
        rows = [{"prompt": letter, "completion": "m"} for letter in letters]
        data = ExampleDataModule(rows, examples_per_step=1, shuffle=False, resume_with_new_data=True)
        trainer = make_trainer(default_root_dir=root, enable_checkpointing=True, **limit)
        trainer.fit(Watched(base, seed=0), datamodule=data, ckpt_path="last")
        assert planned_steps(trainer) == trainer.global_step  # `lr_decay` ends on that step.
        return "".join(seen)

    assert launch(tmp_path, "abcd", max_steps=6) == "abcdab"
    assert launch(tmp_path, "efg", max_steps=8) == "ef"
    assert launch(tmp_path, "efg", max_epochs=3) == "gefg"


class Dropping(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from ("abcdefg"[index % 7] for index in range(self.rows))
        raise ConnectionError("The connection was reset.")


def test_saving_reads_no_new_rows_of_a_stream(base, tmp_path):
    options = {"module": {"group_size": 2}, "callbacks": [ModelCheckpoint(every_n_epochs=9)]}
    with pytest.raises(UsageError, match="connection was reset"):
        run(base, tmp_path, 2, data={"prompts": Dropping(BLOCK_ROWS), "prompts_per_round": BLOCK_ROWS}, **options)
    resumed = run(
        base, tmp_path, 2, data={"prompts": Dropping(2 * BLOCK_ROWS)}, module={"group_size": 2}, ckpt_path="last"
    )
    assert [step for _, step in resumed.run_metadata.lineage] == [0, 1, 2]


def test_a_stream_that_has_failed_goes_on_from_its_place_in_the_same_process():
    stream = Dropping(BLOCK_ROWS + 10)
    data = opened(stream, shuffle=False)
    with pytest.raises(UsageError, match="connection was reset"):
        data.training_prompts(BLOCK_ROWS, 2, seed=0)
    stream.rows = 2 * BLOCK_ROWS
    assert contents(data.training_prompts(BLOCK_ROWS, 2, seed=0)) == ["e", "f"]


class Regret(OnPolicyModule):
    def __init__(self, *args, clip: float = 0.2, **kwargs):
        super().__init__(*args, **kwargs)
        self.clip = clip

    def training_step(self, batch, batch_idx):
        return batch.reduce(self.evaluate(batch)[0].logprobs)


def test_a_subclass_that_passes_its_arguments_on_by_position_loads(base, tmp_path):
    trainer = make_trainer(default_root_dir=tmp_path, enable_checkpointing=True)
    trainer.fit(
        Regret(base, MathReward, clip=0.1, sampling={"max_new_tokens": 2}),
        datamodule=make_data([{"prompt": "a", "answer": "1"}]),
    )
    loaded = Regret.load_from_checkpoint(tmp_path)
    assert loaded.clip == 0.1
    assert loaded.scorer.names == ["MathReward"]
