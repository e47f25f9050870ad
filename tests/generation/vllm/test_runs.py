"""Whole runs on a server: against the plain gradient, under each strategy, resumed, and through failures."""

import os
import signal
import threading
import time
from contextlib import closing

import lightning as L
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lit_rlhf import GRPO, PPO, Sampling, UsageError
from lit_rlhf.cli import CLI
from tests.algorithms.common import check_against_plain
from tests.environments.common import look_up
from tests.generation.vllm.common import ADAPTER, largest_gap, make_client, on, roll_out, take_a_large_step
from tests.generation.vllm.stand_in import Refusal, StandIn
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import Job, launch_shared
from tests.rollout.common import Versions, assert_goes_on_as, pause, slow_reward
from tests.runs import fit, make_data, sgd


def settings(sampler, ahead=1, **module):
    module = {"sampler": sampler, "reward": slow_reward, "group_size": 2, "optimizer": sgd, **module}
    return {
        "module": {"sampling": Sampling(max_new_tokens=4), **module},
        "data": {"rounds_ahead": ahead},
        "max_epochs": 3,
    }


@pytest.mark.parametrize(("algorithm", "ahead", "tools"), [(GRPO, 0, None), (PPO, 1, None), (GRPO, 1, [look_up])])
@pytest.mark.lengthy
def test_the_gradient_is_the_plain_one(server, algorithm, ahead, tools):
    extra = {"sampler": on(server), "tokenizer": transformers.AutoTokenizer.from_pretrained(server.name)}
    if tools:
        extra |= {"tools": tools, "max_turns": 3, "sampling": Sampling(max_new_tokens=200, temperature=0.8)}
    policy = transformers.AutoModelForCausalLM.from_pretrained(server.name)
    _, run, _ = check_against_plain(algorithm, policy, rounds=2, ahead=ahead, lr=0.01, extra=extra)
    assert all(metrics["sampler/probe_gap"] < 1e-4 and metrics["time/sync"] > 0 for metrics in run.metrics)


@pytest.mark.parametrize("lora", [None, ADAPTER])
@pytest.mark.lengthy
def test_each_round_has_the_logprobs_of_its_stated_version(server, lora):
    data = make_data(rounds_ahead=2, val_prompts=["ab"])
    run = fit(make_client(server, lora=lora), data, callbacks=[versions := Versions()], max_epochs=4)
    assert [each.policy_version for each in run.rounds] == [0, 0, 0, 1]
    assert max(versions.gaps) < 1e-4 and min(versions.gaps_to_learner[1:]) > 1e-3


@pytest.mark.lengthy
def test_a_run_resumes_from_every_step_under_random_delays(server, tmp_path):
    server.before = lambda path, body: "stop_token_ids" in body and pause()
    whole = train(server.name, callbacks=[SaveEachStep(tmp_path)], **settings(on(server)))
    rounding = 0 if isinstance(server, StandIn) else 1e-5  # a real server's depends on its batches
    for name in ("step-1", "end-2", "step-2", "step-3", "end-4", "step-5"):
        resumed = train(server.name, ckpt_path=tmp_path / f"{name}.ckpt", **settings(on(server)))
        assert_goes_on_as(resumed, whole, rounding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "lora"),
    [("ddp", None), ("zero2", None), ("zero3", None), ("zero3", ADAPTER), ("fsdp2", None), ("fsdp2", ADAPTER)],
)
def test_two_ranks_send_the_weights_and_give_the_run_of_one(server, strategy, lora):
    found = launch_shared(train, server.name, strategy, **settings(on(server), lora=lora))
    assert all(metrics["sampler/probe_gap"] < 1e-4 for metrics in found["metrics"])
    if not (lora and strategy == "zero3"):  # which draws other first weights for an adapter
        assert_goes_on_as(found, train(server.name, **settings(on(server), lora=lora)), 1e-5)


def test_the_command_trains_and_validates_on_it(server):
    sampler = f"--model.sampler={{class_path: lit_rlhf.VLLMSampler, init_args: {{url: [{server.url}]}}}}"
    model = ["--model=GRPO", f"--model.policy={server.name}", "--model.reward=tests.runs.never_ties", sampler]
    data = [
        "--data=ExperienceDataModule",
        "--data.prompts=[ab, cd]",
        "--data.val_prompts=[ef]",
        "--data.rounds_ahead=1",
    ]
    sizes = ["--data.prompts_per_round=2", "--model.group_size=2", "--model.sampling.max_new_tokens=4"]
    cli = CLI(["fit", *model, *data, *sizes, "--trainer.max_epochs=2", "--trainer.enable_progress_bar=false"])
    assert {"sampler/probe_gap", "policy/lag", "val/reward/mean"} <= cli.trainer.callback_metrics.keys()


def test_a_server_that_lost_its_weights_unseen_gets_them_before_its_samples_count(server, client):
    take_a_large_step(module := client())
    first = roll_out(module)
    server.stop(), server.start()
    again = roll_out(module)
    assert largest_gap(module.policy.model, again) < 1e-4
    assert [sample.episode.ids for sample in again] == [sample.episode.ids for sample in first]


def on_sample(server, number, action):
    """Runs `action` as that request for a sample arrives."""
    lock, seen = threading.Lock(), []

    def before(path, body):
        with lock:
            seen.extend([path] * ("stop_token_ids" in body))
            is_due = "stop_token_ids" in body and len(seen) == number
        if is_due:
            action()

    server.before = before


def restart(server, seconds):
    server.stop()
    threading.Timer(seconds, server.start).start()


@pytest.mark.lengthy
@pytest.mark.parametrize("lora", [None, ADAPTER])
@pytest.mark.parametrize("seconds", [0.05, 1.0], ids=["within the retries", "within the patience"])
def test_a_restart_in_a_round_changes_nothing(stand_in, lora, seconds):
    server = stand_in()
    expected = train(server.name, **settings(on(server), lora=lora))
    on_sample(server, 15, lambda: restart(server, seconds))
    server.loaded.clear()
    assert_goes_on_as(train(server.name, **settings(on(server, retries=1), lora=lora)), expected)
    assert len(server.loaded) == 3 + 1


@pytest.mark.parametrize("trouble", ["hangs", 429, 500])
def test_a_request_that_hangs_or_fails_is_sent_again(stand_in, trouble):
    def misbehave():
        if trouble != "hangs":
            raise Refusal(trouble, "busy")
        time.sleep(30)

    server = stand_in()
    module = make_client(server, on(server, timeout=1))
    with closing(module.collector):
        expected = roll_out(module)
        on_sample(server, 1, misbehave)
        assert roll_out(module) == expected and len(server.samples) == 2 + 3


def test_a_server_that_stays_down_leaves_its_share_and_rejoins_at_a_later_sync(stand_in):
    first, second = stand_in(), stand_in()
    expected = train(first.name, **settings(on(first), ahead=0))
    on_sample(second, 1, second.stop)
    returns = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.current_epoch == 1 and second.start())
    found = train(first.name, callbacks=[returns], **settings(on(first, second, retries=1), ahead=0))
    assert_goes_on_as(found, expected)
    assert [metrics["sampler/servers"] for metrics in found["metrics"]] == [2, 1, 2] and len(second.samples) > 2


def test_a_run_waits_for_its_first_server(stand_in):
    restart(server := stand_in(), 0.5)
    assert fit(make_client(server, on(server, retries=0))).metrics[0]["sampler/servers"] == 1


def test_a_server_that_passes_the_probe_and_fails_every_sample_does_not_hold_the_run(stand_in):
    server = stand_in()
    server.before = lambda path, body: "stop_token_ids" in body and 1 / 0
    with pytest.raises(UsageError, match=r"No vLLM server is left.*ZeroDivisionError"):
        fit(make_client(server, on(server, retries=0, patience=0.5)))


def saving(folder):
    return {
        "callbacks": [ModelCheckpoint(folder, save_last=True, save_top_k=0, every_n_epochs=9)],
        "enable_checkpointing": True,
    }


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.lengthy
def test_with_no_server_left_the_run_saves_and_stops_and_skips_no_prompt(stand_in, tmp_path, ahead):
    server = stand_in()
    expected = train(server.name, **settings(on(server), ahead))
    on_sample(server, 15, server.stop)
    with pytest.raises(UsageError, match=f"No vLLM server is left.*{server.url}"):
        train(server.name, **saving(tmp_path), **settings(on(server, retries=0, patience=0.3), ahead))
    server.start()
    resumed = train(server.name, ckpt_path=tmp_path / "last.ckpt", **settings(on(server), ahead))
    assert resumed["versions"] == [4] and resumed["rounds"][0][0] == expected["rounds"][2][0]
    assert (largest_difference(resumed, expected) == 0) == (not ahead)


def test_a_server_that_is_busy_at_a_sync_is_asked_again(stand_in):
    server, refusals = stand_in(), [Refusal(503, "busy")]

    def once(path, body):
        if body.get("method") == "reload_weights" and refusals:
            raise refusals.pop()

    server.before = once
    assert fit(make_client(server)).metrics[0]["sampler/servers"] == 1 and not refusals


def test_any_refusal_of_a_server_saves_the_run(stand_in, tmp_path):
    server = stand_in()
    on_sample(server, 7, lambda: server.flags.update(max_model_len=2))
    with pytest.raises(UsageError, match="--max-model-len"):
        train(server.name, **saving(tmp_path), **settings(on(server), ahead=0))
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 2


def test_a_signal_saves_before_it_waits_for_a_server_and_a_second_ctrl_c_leaves_nothing(stand_in, tmp_path):
    server = stand_in()
    is_in_second_round = threading.Event()

    def note_the_round(trainer, *_):
        if trainer.current_epoch == 1:
            is_in_second_round.set()

    def hang():
        is_in_second_round.wait(20)  # An earlier signal would drop the round that hangs, and have nothing to wait for.
        os.kill(os.getpid(), signal.SIGINT)
        for _ in range(400):
            if (tmp_path / "last.ckpt").exists():
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGINT)
                return time.sleep(5)
            time.sleep(0.05)

    on_sample(server, 15, hang)
    options = saving(tmp_path)
    options["callbacks"].append(L.pytorch.callbacks.LambdaCallback(on_train_batch_start=note_the_round))
    with pytest.raises(KeyboardInterrupt):
        train(server.name, **options, **settings(on(server)))
    assert not list(tmp_path.glob("vllm-weights-*"))
    resumed = train(server.name, ckpt_path=tmp_path / "last.ckpt", **settings(on(server)))
    assert resumed["progress"] == (6, 3, 3, 9)


@pytest.mark.slow
def test_two_ranks_restore_a_server_once_and_save_together_when_it_is_gone(stand_in, tmp_path):
    server = stand_in()
    expected = train(server.name, **settings(on(server)))
    on_sample(server, 15, lambda: restart(server, 0.05))
    server.loaded.clear()
    assert_goes_on_as(launch_shared(train, server.name, "ddp", **settings(on(server))), expected, 1e-5)
    assert len(server.loaded) == 3 + 1
    on_sample(server, 18, server.stop)
    options = saving(tmp_path) | settings(on(server, retries=0, patience=0.3))
    outcomes = Job(train, 2, server.name, "ddp", **options).outcomes()
    assert all("No vLLM server is left" in text for _, text in outcomes) and (tmp_path / "last.ckpt").exists()


class GeneratesOnOneRank(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.is_global_zero:
            assert len(module.generate(["ab"])) == 1


@pytest.mark.slow
def test_generate_on_one_of_two_ranks_leaves_the_servers_alone(stand_in):
    server = stand_in()
    found = launch_shared(train, server.name, "ddp", callbacks=[GeneratesOnOneRank()], **settings(on(server)))
    assert len(server.loaded) == 3 and found["versions"] == [0, 0, 2]
