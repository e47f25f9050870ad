"""`rounds_ahead`: the lag is fixed, work overlaps, and a seed gives one run, resumed or on two ranks."""

import os
import signal
import threading
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lit_rlhf import Experience, Sampling, UsageError
from lit_rlhf.rewards import Reward
from lit_rlhf.rewards.reward import RewardError
from lit_rlhf.rollout.stored import dump_round, load_round
from tests.algorithms.common import Witness, logprobs_under
from tests.environments.common import Dice, Echo, look_up, save_caller
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import Job, launch_shared
from tests.rollout.common import Plain, Remote, Versions, assert_goes_on_as, often_ties, slow_reward
from tests.runs import PROMPTS, fit, make_data, make_module, make_trainer, never_ties, sgd

SAMPLERS = {"engine": lambda: None, "plain": Plain, "remote": Remote}


def settings(sampler="engine", ahead=1, data=None, **module):
    module = {"reward": slow_reward, "sampler": SAMPLERS[sampler](), **module}
    return {"module": module, "data": {"rounds_ahead": ahead, **(data or {})}, "max_epochs": 3}


@pytest.mark.parametrize(("sampler", "ahead", "refills"), [(s, *each) for s in SAMPLERS for each in ((1, 2), (2, 0))])
@pytest.mark.lengthy
def test_a_round_is_sampled_by_the_weights_of_so_many_rounds_before(sampler, ahead, refills):
    module = make_module(reward=often_ties, sampler=SAMPLERS[sampler](), refill_tries=refills, group_size=2)
    data = make_data(rounds_ahead=ahead, updates_per_round=2, shuffle=False, prompt_selection="uniform")
    callbacks = [Versions(), Witness()]
    run = fit(module, data, callbacks=callbacks, max_epochs=4)
    assert [each.policy_version for each in run.rounds] == [2 * max(0, number - ahead) for number in range(4)]
    assert [metrics["policy/lag"] for metrics in run.metrics] == [2 * min(number, ahead) for number in range(4)]
    assert max(callbacks[0].gaps) < 1e-5 and min(callbacks[0].gaps_to_learner[1:]) > 0.01
    taken = [group[0].prompt.text for groups in callbacks[1].rounds for group in groups]
    assert taken == (4 * PROMPTS)[: data.cursor] and (data.cursor > 12) == bool(refills)


def test_the_logprobs_that_a_sampler_leaves_out_are_found_at_its_temperature():
    def logprobs(sampler):
        module = make_module(sampler=sampler, sampling=Sampling(max_new_tokens=8, temperature=0.6))
        return fit(module, make_data(rounds_ahead=1), max_epochs=2).rounds[1].sampler_logprobs

    torch.testing.assert_close(logprobs(Plain()), logprobs(Remote()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("sampler", ["engine", "remote"])
def test_the_next_round_is_worked_on_during_the_update(sampler):
    updating, calls = [threading.Event() for _ in range(3)], []

    def wait_for_the_update():
        calls.append(len(calls) == 0 or updating[len(calls) - 1].wait(20))

    class Waits(Remote):
        def sample(self, *arguments):
            wait_for_the_update()
            return super().sample(*arguments)

    def waits(completion_ids):
        wait_for_the_update()
        return never_ties(completion_ids)

    module = make_module(sampler=Waits()) if sampler == "remote" else make_module(reward=waits)
    tell = L.pytorch.callbacks.LambdaCallback(on_before_backward=lambda t, *_: updating[t.global_step].set())
    run = fit(module, make_data(rounds_ahead=1), callbacks=[tell], max_epochs=3)
    assert calls == [True] * 4
    assert {"time/learner_wait", "time/sampler_wait"} <= run.metrics[1].keys()


def test_the_side_that_waits_is_the_one_logged():
    def waits(reward_seconds, update_seconds):
        def reward(completion_ids):
            time.sleep(reward_seconds)
            return never_ties(completion_ids)

        slow = L.pytorch.callbacks.LambdaCallback(on_before_backward=lambda *_: time.sleep(update_seconds))
        metrics = fit(make_module(reward=reward), make_data(rounds_ahead=1), callbacks=[slow], max_epochs=2).metrics[1]
        return metrics["time/learner_wait"] > metrics["time/sampler_wait"]

    assert waits(0.6, 0) and not waits(0, 0.6)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("grpo", {}),
        ("ppo", {"ahead": 2, "normalize_rewards": True, "kl_target": 0.1}),
        ("grpo", {"sampler": "remote", "ahead": 2, "group_size": 2}),
        ("grpo", {"sampler": "remote", "reward": often_ties, "refill_tries": 2, "group_size": 2}),
        ("grpo", {"reward": often_ties, "refill_tries": 2, "data": {"updates_per_round": 1}}),
    ],
    ids=["grpo", "ppo", "remote", "remote refills", "refills"],
)
def test_a_run_resumes_exactly_from_every_step(base, tmp_path, algorithm, options):
    whole = train(base, "single", algorithm, **settings(**options))
    assert_goes_on_as(
        train(base, "single", algorithm, callbacks=[SaveEachStep(tmp_path)], **settings(**options)), whole
    )
    for path in sorted(tmp_path.glob("[se]*.ckpt")):
        if not path.stem.endswith(f"-{whole['progress'][0]}"):
            resumed = train(base, "single", algorithm, ckpt_path=path, weights_only=True, **settings(**options))
            assert_goes_on_as(resumed, whole)


@pytest.mark.lengthy
@pytest.mark.parametrize("sampler", ["engine", "remote"])
def test_episodes_resume_exactly(tmp_path, sampler):
    module = {"tools": [look_up], "environment_factory": Dice, "max_turns": 3, "sampling": Sampling(max_new_tokens=99)}
    options, caller = {"data": {"prompts": None, "prompts_per_round": 2}, **module}, save_caller(tmp_path / "model")
    whole = train(caller, callbacks=[SaveEachStep(tmp_path)], **settings(sampler, **options))
    assert whole["metrics"][1]["episode/turns"] > 1
    resumed = train(caller, ckpt_path=tmp_path / "step-1.ckpt", **settings(sampler, **options))
    assert_goes_on_as(resumed, whole)
    for name in ("episode/turns", "tools/calls", "reward/mean"):
        assert resumed["metrics"][1][name] == whole["metrics"][1][name]


def test_a_stream_resumes_exactly(base, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter({"prompt": prompt} for prompt in 3 * PROMPTS)

    whole = train(base, callbacks=[SaveEachStep(tmp_path)], **settings(data={"prompts": Stream()}))
    assert_goes_on_as(train(base, ckpt_path=tmp_path / "step-1.ckpt", **settings(data={"prompts": Stream()})), whole)


def test_a_finished_run_goes_on_as_a_longer_one_would(base, tmp_path):
    trainer = make_trainer(max_epochs=1, accumulate_grad_batches=2)
    trainer.fit(make_module(policy=base), datamodule=make_data(rounds_ahead=1, updates_per_round=2))
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert_goes_on_as(train(base, ckpt_path=tmp_path / "end.ckpt", **settings()), train(base, **settings()))


@pytest.mark.parametrize(("before", "after", "versions"), [(0, 1, [2, 2]), (2, 0, [0, 0]), (1, 0, [0, 4])])
def test_a_resumed_run_may_change_the_lag_and_skips_no_prompt(base, tmp_path, before, after, versions):
    whole = train(base, callbacks=[SaveEachStep(tmp_path)], **settings(ahead=before))
    resumed = train(base, ckpt_path=tmp_path / "end-2.ckpt", **settings(ahead=after))
    assert resumed["versions"] == versions and ("importance/mean" in resumed["metrics"][0]) == bool(before)
    assert [each[0] for each in resumed["rounds"]] == [each[0] for each in whole["rounds"][1:]]


@pytest.mark.parametrize("sampler", ["engine", "remote"])
def test_validation_sees_the_current_weights_changes_nothing_and_never_shares_the_reward(base, sampler):
    busy, seen = threading.Lock(), []

    def alone(prompts, completion_ids):
        assert busy.acquire(blocking=False)
        scores = often_ties(prompts, completion_ids)
        busy.release()
        return scores

    class Sees(Witness):
        def on_samples(self, trainer, module, stage, groups):
            if stage == "val":
                experience = Experience.from_samples(groups)
                gaps = logprobs_under(module.policy.model, experience) - experience.sampler_logprobs
                seen.append(float(gaps.abs().max()) < 1e-5)

    options = {"reward": alone, "refill_tries": int(sampler == "remote"), "group_size": 2}
    validating = settings(sampler, data={"val_prompts": ["ab"]}, **options)
    found = train(base, callbacks=[Sees()], val_check_interval=2, **validating)
    assert_goes_on_as(found, train(base, **settings(sampler, **options)))
    assert seen == [True] * 6
    if remote := validating["module"]["sampler"]:
        assert remote.versions == list(range(7)) and remote.closed == 1


def test_weights_that_change_without_a_step_are_sent_again():
    module = make_module(sampler=(remote := Remote()))
    prompts = make_data().render(["ab"], module.tokenizer, room=8)
    for change in (0, 0, 1e-7):
        module.policy.model.lm_head.weight.data[0, 0] += change
        module.roll_out(prompts, key=())
    assert remote.versions == [0, 0]


@pytest.mark.parametrize("where", ["reward", "update"])
def test_a_signal_saves_the_rounds_in_flight(base, tmp_path, where):
    def stop(step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    def reward(completion_ids, trainer_state):
        stop(trainer_state.global_step * (where == "reward"))
        time.sleep(0.6 * (trainer_state.global_step == 2))
        return never_ties(completion_ids)

    stops = L.pytorch.callbacks.LambdaCallback(
        on_before_backward=lambda t, *_: stop(t.global_step * (where == "update"))
    )
    callbacks = [stops, ModelCheckpoint(tmp_path, save_last=True, save_top_k=0)]
    with pytest.raises(SystemExit):
        train(base, callbacks=callbacks, enable_checkpointing=True, **settings(reward=reward))
    assert_goes_on_as(train(base, ckpt_path=tmp_path / "last.ckpt", **settings()), train(base, **settings()))


def test_a_checkpoint_on_an_exception_holds_the_rounds_in_flight(base, tmp_path):
    crash = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda t, *_: 1 / (3 - t.global_step))
    callbacks = [crash, OnExceptionCheckpoint(tmp_path, "crash")]
    with pytest.raises(ZeroDivisionError):
        train(base, callbacks=callbacks, enable_checkpointing=True, default_root_dir=tmp_path, **settings())
    assert_goes_on_as(train(base, ckpt_path=tmp_path / "crash.ckpt", **settings()), train(base, **settings()))


def fails_ahead(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and trainer_state.is_world_process_zero:
        raise ValueError("the judge has left")
    return never_ties(completion_ids)


def test_an_asynchronous_rollout_that_fails_stops_the_run_when_it_is_due_and_costs_no_prompt(base, tmp_path):
    with pytest.raises(RewardError, match="the judge has left"), pytest.warns(match="no checkpoint holds it"):
        train(base, callbacks=[SaveEachStep(tmp_path)], **settings(reward=fails_ahead))
    resumed = train(base, ckpt_path=tmp_path / "end-4.ckpt", **settings())
    assert resumed["versions"] == [4] and resumed["rounds"][0][0] == train(base, **settings())["rounds"][2][0]


def test_a_run_that_ends_in_an_error_closes_every_environment_and_thread(tmp_path):
    opened = []

    class Counted(Echo):
        def reset(self):
            super().reset()
            opened.append(self)

        def close(self):
            opened.remove(self)

    crash = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: 1 / 0)
    options = settings("remote", environment_factory=Counted, sampling=Sampling(max_new_tokens=99))
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        train(save_caller(tmp_path), callbacks=[crash], **options)
    for thread in set(threading.enumerate()) - before:
        thread.join(5 * thread.name.startswith("lit_rlhf s"))
        assert not (thread.is_alive() and thread.name.startswith("lit_rlhf s"))
    assert not opened


def uses_an_alarm(completion_ids):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return never_ties(completion_ids)


def test_a_reward_that_needs_the_main_thread_is_told_the_way_out():
    with pytest.raises(RewardError, match="workers=1"):
        fit(make_module(reward=uses_an_alarm), make_data(rounds_ahead=1))
    run = fit(make_module(reward=Reward(uses_an_alarm, workers=1)), make_data(rounds_ahead=1), max_epochs=2)
    assert run.metrics[1]["reward/unscored"] == 0


def test_a_stored_round_keeps_what_is_shown():
    def reward(completion_ids, log_extra):
        log_extra("why", [{"set": {1}, "text": "\ud800é"}] * len(completion_ids))
        return [None, *([0.1] * len(ids) for ids in completion_ids[1:])]

    module = make_module(reward=reward)
    rollout = module.roll_out(make_data().render([{"prompt": "ab", "level": 3}], module.tokenizer, room=8), key=())
    (group,) = rollout.groups
    (again,) = load_round(dump_round(rollout), list(group[0].score.terms)).groups
    assert [(s.prompt, s.episode, s.text, s.score.per_token, s.score.total) for s in group] == [
        (s.prompt, s.episode, s.text, s.score.per_token, s.score.total) for s in again
    ]
    assert again[0].score.extras == {"why": {"set": "{1}", "text": "\ud800é"}}


def test_the_lag_is_a_count():
    with pytest.raises(UsageError, match="rounds_ahead"):
        make_data(rounds_ahead=-1)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "sampler"), [("ddp", "engine"), ("zero3", "engine"), ("fsdp2", "remote")])
def test_two_ranks_give_the_run_of_one_and_resume_exactly(base, tmp_path, strategy, sampler):
    options = {"optimizer": sgd, "group_size": 2}
    whole = launch_shared(train, base, strategy, callbacks=[SaveEachStep(tmp_path)], **settings(sampler, **options))
    alone = train(base, **settings(sampler, **options))
    assert whole["rounds"] == alone["rounds"] and largest_difference(whole, alone) < 1e-5
    for step in range(1, 6) if strategy == "ddp" else [3]:
        path = tmp_path / f"step-{step}.ckpt"
        assert_goes_on_as(launch_shared(train, base, strategy, ckpt_path=path, **settings(sampler, **options)), whole)


@pytest.mark.slow
def test_one_ranks_failure_in_an_asynchronous_rollout_ends_both(base):
    outcomes = Job(train, 2, base, "ddp", **settings(reward=fails_ahead)).outcomes()
    assert [kind for kind, _ in outcomes] == ["RewardError", "OtherRankFailed"]
    assert all("the judge has left" in text for _, text in outcomes)
