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
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import Sampling
from tests.environments.common import Dice, look_up
from tests.processes.jobs import train
from tests.processes.launch import Job, launch_shared
from tests.rollout.common import Remote, assert_goes_on_as, often_ties
from tests.runs import never_ties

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
