"""A stop waits for no code of the user's, keeps no score from after the signal, and is resumed exactly."""

import itertools
import os
import signal
import subprocess
import threading
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lit_rlhf import Sampling
from tests.environments.common import Dice, look_up
from tests.processes.jobs import train
from tests.processes.launch import Job, launch_shared
from tests.rollout.common import Remote, assert_goes_on_as, often_ties
from tests.runs import fit, make_data, make_module, never_ties

PATIENCE = 20
SHORT = Sampling(max_new_tokens=99)


def settings(reward=never_ties, rounds_ahead=1, **module):
    return {"module": {"reward": reward, **module}, "data": {"rounds_ahead": rounds_ahead}, "max_epochs": 3}


def stopped_run(policy, folder, *callbacks, saver=None, strategy="single", **options):
    saver = saver or ModelCheckpoint(folder, save_last=True, save_top_k=0)
    return train(policy, strategy, callbacks=[*callbacks, saver], enable_checkpointing=True, **options)


def stop(policy, folder, *callbacks, **options):
    """Run until a signal stops the run, and return the checkpoint that it left."""
    with pytest.raises(SystemExit):
        stopped_run(policy, folder, *callbacks, **options)
    return folder / "last.ckpt"


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


class LosesItsChildren:
    """Scores 0 from the moment that a signal kills its child process too, as one to a process group would.

    It counts its calls, so a resume that scores a round twice, or not at all, gives other scores.
    """

    def __init__(self, at_step=None, scores=never_ties):
        self.at_step = at_step
        self.scores = scores
        self.calls = 0
        self.has_lost_them = False

    def __call__(self, prompts, completion_ids, trainer_state):
        self.calls += 1
        if trainer_state.global_step == self.at_step and not self.has_lost_them:
            child = subprocess.Popen(["sleep", "30"])
            terminate()
            child.terminate()
            self.has_lost_them = child.wait() != 0
        if self.has_lost_them:
            return [0.0] * len(prompts)
        scores = often_ties(prompts, completion_ids) if self.scores is often_ties else never_ties(completion_ids)
        return [score**self.calls for score in scores]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize(
    "options",
    [{}, {"rounds_ahead": 0}, {"rounds_ahead": 2}, {"sampler": Remote()}, {"refill_tries": 1}],
    ids=["engine", "no lag", "two rounds", "remote", "refills"],
)
def test_scores_from_after_the_signal_are_not_kept_and_the_resume_is_exact(base, tmp_path, options):
    scores = often_ties if "refill_tries" in options else never_ties
    last = stop(base, tmp_path, **settings(LosesItsChildren(2, scores), **options))
    resumed = train(base, ckpt_path=last, weights_only=True, **settings(LosesItsChildren(None, scores), **options))
    assert resumed["rounds"]
    assert_goes_on_as(resumed, train(base, **settings(LosesItsChildren(None, scores), **options)))


class CountsItsCalls:
    """Its scores depend on its state. A signal arrives during its call of this number."""

    def __init__(self, signal_in_call=None):
        self.signal_in_call = signal_in_call
        self.calls = 0

    def __call__(self, completion_ids):
        self.calls += 1
        if self.calls == self.signal_in_call:
            terminate()
            time.sleep(PATIENCE)
        return [score ** (1 + self.calls / 10) for score in never_ties(completion_ids)]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.lengthy
@pytest.mark.parametrize("wave", [1, 2, 3])
def test_a_signal_in_any_wave_saves_the_rewards_state_from_before_the_round(caller, tmp_path, monkeypatch, wave):
    monkeypatch.setattr("lit_rlhf.rollout.dispatch.MOST_OPEN_ENVIRONMENTS", 4)  # A round of three groups has three.
    options = {"rounds_ahead": 0, "environment_factory": Dice, "sampling": Sampling(max_new_tokens=4)}
    last = stop(caller, tmp_path, **settings(CountsItsCalls(3 + wave), **options))
    resumed = train(caller, ckpt_path=last, **settings(CountsItsCalls(), **options))
    assert_goes_on_as(resumed, train(caller, **settings(CountsItsCalls(), **options)))


def test_validation_after_a_resume_finds_the_round_that_was_saved_unscored_scored(base, tmp_path):
    def run(**options):
        scores = {}

        def note(trainer, module):
            scores[trainer.global_step] = float(trainer.callback_metrics["val/reward/mean"])

        callbacks = [LambdaCallback(on_validation_end=note), *options.pop("callbacks", ())]
        data = make_data(val_prompts=["ab", "cd"], updates_per_round=2, rounds_ahead=1)
        fit(make_module(policy=base, reward=CountsItsCalls()), data, max_epochs=3, callbacks=callbacks, **options)
        return scores

    signal_in_round = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.global_step == 3 and terminate())
    with pytest.raises(SystemExit):
        run(callbacks=[signal_in_round, ModelCheckpoint(tmp_path, save_last=True)], enable_checkpointing=True)
    resumed = run(ckpt_path=tmp_path / "last.ckpt")
    unbroken = run()
    assert resumed == {4: unbroken[4], 6: unbroken[6]}


def test_a_signal_during_the_last_save_still_stops_the_program(base, tmp_path):
    def signal_at_the_end(trainer, module, checkpoint):
        if trainer.current_epoch == 3:
            terminate()

    saver = ModelCheckpoint(tmp_path, save_last=True, save_top_k=0, every_n_epochs=100)
    last = stop(base, tmp_path, LambdaCallback(on_save_checkpoint=signal_at_the_end), saver=saver, **settings())
    assert torch.load(last)["global_step"] == 6


def hangs_from_step_two(over, reward=never_ties):
    def hanging(completion_ids, trainer_state):
        if trainer_state.global_step >= 2:
            over.wait()
        return reward(completion_ids)

    return hanging


def terminate_in_step(step):
    return L.pytorch.callbacks.LambdaCallback(on_before_backward=lambda t, *_: t.global_step == step and terminate())


@pytest.mark.lengthy
@pytest.mark.parametrize("sampler", [None, Remote()], ids=["engine", "remote"])
def test_episodes_that_were_saved_unscored_get_their_environments_back(caller, tmp_path, over, sampler):
    def reads_the_environment(environments, trainer_state):
        if is_first_run and trainer_state.global_step >= 2:
            over.wait()
        return [environment.state % 11 for environment in environments]

    options = {"tools": [look_up], "environment_factory": Dice, "max_turns": 3, "sampling": SHORT, "sampler": sampler}
    is_first_run = True
    last = stop(caller, tmp_path, terminate_in_step(3), **settings(reads_the_environment, **options))
    is_first_run = False
    resumed = train(caller, ckpt_path=last, **settings(reads_the_environment, **options))
    assert resumed["versions"][-1] == 2
    assert_goes_on_as(resumed, train(caller, **settings(reads_the_environment, **options)))


def test_a_recorded_round_whose_tools_now_answer_otherwise_is_sampled_again(caller, tmp_path, over):
    answers = itertools.count()

    def look_up() -> str:
        """Never gives the same answer twice."""
        return str(next(answers))

    options = {"tools": [look_up], "max_turns": 3, "sampling": SHORT}
    last = stop(caller, tmp_path, terminate_in_step(3), **settings(hangs_from_step_two(over), **options))
    resumed = train(caller, ckpt_path=last, **settings(**options))
    assert resumed["versions"] == [4] and resumed["metrics"][-1]["policy/sampler_gap"] < 1e-4
    assert resumed["progress"] == (6, 3, 3, 9)


def test_a_periodic_save_stops_waiting_for_a_reward_when_a_signal_comes(base, tmp_path, over):
    def hangs_until_the_signal(completion_ids, trainer_state):
        if trainer_state.global_step == 2:
            is_saving.wait(PATIENCE)
            time.sleep(0.1)
            terminate()
            over.wait()
        return never_ties(completion_ids)

    is_saving = threading.Event()
    saves = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == 3 and is_saving.set())
    saver = ModelCheckpoint(tmp_path, save_last=True, every_n_train_steps=3)
    last = stop(base, tmp_path, saves, saver=saver, **settings(hangs_until_the_signal))
    whole = train(base, **settings())
    for path in (last, saver.best_model_path):
        assert torch.load(path)["global_step"] == 3
        assert_goes_on_as(train(base, ckpt_path=path, **settings()), whole)


@pytest.mark.parametrize("rounds_ahead", [0, 1])
def test_the_save_comes_before_an_environment_has_closed(caller, tmp_path, rounds_ahead):
    steps, saved_while_closing = [], []

    class Lingers(Dice):
        def close(self):
            if len(steps) >= 2:
                terminate()
                deadline = time.monotonic() + PATIENCE
                while not (tmp_path / "last.ckpt").exists() and time.monotonic() < deadline:
                    time.sleep(0.02)
                saved_while_closing.append((tmp_path / "last.ckpt").exists())

    counts = L.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=lambda *_: steps.append(1))
    stop(caller, tmp_path, counts, **settings(rounds_ahead=rounds_ahead, environment_factory=Lingers, sampling=SHORT))
    assert saved_while_closing == [True] * 12


@pytest.mark.parametrize("hanging", ["reward", "sampler"])
def test_a_stop_does_not_wait_for_blocking_code_on_the_trainers_thread(base, tmp_path, hanging):
    returned = []

    def hang():
        threading.Timer(0.1, terminate).start()
        time.sleep(PATIENCE)
        returned.append(True)

    def reward(completion_ids, trainer_state):
        if trainer_state.global_step and hanging == "reward":
            hang()
        return never_ties(completion_ids)

    class Hangs(Remote):
        def sample(self, *arguments):
            if self.versions[-1] and hanging == "sampler":
                hang()
            return super().sample(*arguments)

    last = stop(base, tmp_path, **settings(reward, rounds_ahead=0, sampler=Hangs()))
    assert not returned and torch.load(last)["global_step"] == 2


def test_a_round_that_is_still_being_sampled_is_saved_after_the_first_save(base, tmp_path):
    class Waits(Remote):
        def sample(self, *arguments):
            while self.versions[-1] == 2 and not (tmp_path / "last.ckpt").exists():
                time.sleep(0.02)
            return super().sample(*arguments)

    last = stop(base, tmp_path, terminate_in_step(3), **settings(sampler=Waits()))
    resumed = train(base, ckpt_path=last, **settings(sampler=Remote()))
    assert_goes_on_as(resumed, train(base, **settings(sampler=Remote())))


@pytest.mark.slow
def test_two_ranks_resume_exactly_from_a_round_that_was_saved_unscored(base, tmp_path):
    options = settings(LosesItsChildren(2))
    outcomes = Job(stopped_run, 2, base, tmp_path, strategy="ddp", **options).outcomes()
    assert [kind for kind, _ in outcomes] == ["Interrupted"] * 2, outcomes
    options = settings(LosesItsChildren())
    resumed = launch_shared(train, base, "ddp", ckpt_path=tmp_path / "last.ckpt", **options)
    assert_goes_on_as(resumed, launch_shared(train, base, "ddp", **options))
