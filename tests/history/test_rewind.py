"""A rewound checkpoint against the one that the run itself saved after that round, outside its folder."""

import shutil
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO, PPO, Distillation, OnlineDPO, RolloutCallback, Sampling, Source, UsageError, rewind
from lit_rlhf.callbacks import RoundLog
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.store import locate
from lit_rlhf.history.branches import Run
from lit_rlhf.history.page import inspect_run
from lit_rlhf.rewards import Reward
from lit_rlhf.runtime.autosave import Autosave
from tests.agents.episodes import RESEARCH, letters, rivals
from tests.environments.common import Dice, look_up, turn_count
from tests.families import make_family
from tests.history.common import SaveEachRound, assert_same_checkpoint, differences, state_of, train
from tests.images.common import picture, question, save_vlm
from tests.processes.jobs import LORA
from tests.processes.launch import launch_shared
from tests.rollout.common import Plain, Served, often_ties
from tests.rollout.test_stops import terminate_in_step
from tests.runs import PROMPTS, letter_share, make_data, make_module, make_trainer, never_ties, sgd
from tests.tiny import LETTERS, make_tokenizer, save_model

pytestmark = pytest.mark.lengthy


def assert_rewinds(folder, *rounds, **options):
    for number in rounds:
        output = Path(folder, f"rewound-{number}.ckpt")
        largest = rewind(Path(folder, "run"), round=number, output=output, **options)
        assert "loss/total" in largest
        assert not any(largest.values())
        assert_same_checkpoint(output, Path(folder, "saved", str(number)))


class Counting:
    """A reward with a state."""

    calls = 0

    def __call__(self, completion_ids):
        self.calls += 1
        return [score * self.calls for score in never_ties(completion_ids)]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def per_token(completion_ids):
    return [[token / 10 for token in ids] for ids in completion_ids]


TWO_STEPS = {"updates_per_round": 2}
RUNS = {
    "grpo": (GRPO, {"lr_decay": "cosine", "warmup_steps": 1}, {}),
    "ppo with a KL controller": (
        PPO,
        {"kl_target": 0.01, "kl_horizon": 20, "normalize_rewards": True, "reward": [never_ties, per_token]},
        TWO_STEPS | {"epochs_per_round": 2},
    ),
    "online dpo": (OnlineDPO, {"lora": LORA, "reference_refresh": 1}, {}),
    "gdpo": (GRPO, {"advantage": "gdpo", "reward": [never_ties, Reward(letter_share, weight=-0.3)]}, TWO_STEPS),
    "micro-batches": (GRPO, {"micro_batch_tokens": 16, "early_stop_kl": 1e-4}, TWO_STEPS | {"epochs_per_round": 2}),
    "refills": (GRPO, {"reward": often_ties, "refill_tries": 2}, {"rounds_ahead": 1}),
    "ahead, with a stateful reward": (GRPO, {"reward": Counting()}, {"rounds_ahead": 2}),
    "a server": (PPO, {"sampler": Served()}, {"rounds_ahead": 1}),
    "a sampler without log-probs": (GRPO, {"sampler": Plain(), "optimizer": sgd}, TWO_STEPS),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_rewound_checkpoint_is_the_one_that_the_run_had(base, tmp_path, name):
    algorithm, module, data = RUNS[name]
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    train(base, "single", tmp_path, algorithm, module=module, data=data, **options)
    assert_rewinds(tmp_path, 2)
    assert list(differences(state_of(tmp_path / "rewound-2.ckpt"), state_of(tmp_path / "saved/3")))


def test_distillation_in_mixed_precision_is_rewound(base, tmp_path):
    teacher = save_model(tmp_path / "teacher", tokenizer=make_tokenizer(LETTERS), seed=1)
    train(base, "single", tmp_path, Distillation, module={"teacher": teacher, "reward": None}, precision="bf16-mixed")
    assert_rewinds(tmp_path, 3)


@pytest.mark.parametrize("rounds_ahead", [0, 1])
def test_skipped_prompts_and_their_history_are_rewound(base, tmp_path, rounds_ahead):
    data = {"prompts": [Source(PROMPTS[:4], weight=2), Source(PROMPTS[4:], weight=1)], "rounds_ahead": rounds_ahead}
    train(base, "single", tmp_path, module={"reward": often_ties}, data=data, max_epochs=7)
    assert state_of(tmp_path / "saved/6")["ExperienceDataModule"]["selection"]["skipped_by_lane"]
    assert_rewinds(tmp_path, 6)


def test_the_place_in_a_stream_is_rewound(base, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("\n".join("abcdefgh"[: 1 + index % 7] for index in range(600)))
    data = {"prompts": Source(file, streaming=True), "prompts_per_round": 100}
    train(base, "single", tmp_path, module={"group_size": 2, "sampling": Sampling(max_new_tokens=2)}, data=data)
    assert state_of(tmp_path / "saved/3")["ExperienceDataModule"]["stream"]["start"] > 0
    file.unlink()
    assert_rewinds(tmp_path, 3)


TURNS = {
    "tools": {"tools": [look_up], "reward": turn_count, "max_turns": 3, "sampling": Sampling(max_new_tokens=120)},
    "environment": {"environment_factory": Dice, "reward": None, "sampling": Sampling(max_new_tokens=120)},
    "agent": RESEARCH | {"reward": letters},
    "roles": RESEARCH | {"agent": rivals, "reward": None},
}


@pytest.mark.parametrize("name", TURNS)
def test_episodes_are_rewound_without_their_tools(caller, tmp_path, name):
    data = {"prompts_per_round": 2, "rounds_ahead": int(name in ("environment", "agent"))}
    train(caller, "single", tmp_path, module=TURNS[name], data=data, max_epochs=2)
    assert_rewinds(tmp_path, 2)


def test_images_are_rewound_from_files_and_from_memory(tmp_path):
    policy = save_vlm(tmp_path / "policy", "qwen3_vl")
    picture(2).save(tmp_path / "two.png")
    rows = [{"prompt": [question(picture(1), "ab")]}, {"prompt": "<image>cd", "image": str(tmp_path / "two.png")}]
    data = {"prompts": [*rows, {"prompt": [question("ef")]}], "prompts_per_round": 2, "rounds_ahead": 1}
    train(policy, "single", tmp_path, data=data)
    assert len(list(tmp_path.rglob("rounds/images/*"))) == 1
    assert_rewinds(tmp_path, 2)


def test_objects_that_a_log_cannot_store_are_asked_for_and_replayed_experts_are_rewound(tmp_path):
    train(make_family("olmoe"), "single", tmp_path, module={"routing_replay": True}, max_epochs=2)
    with pytest.raises(UsageError, match=r"output=\.\.\., policy=\.\.\., tokenizer=\.\.\."):
        rewind(tmp_path / "run", round=2, output=tmp_path / "x.ckpt")
    assert_rewinds(tmp_path, 2, policy=make_family("olmoe"), tokenizer=make_tokenizer(LETTERS))


def test_groups_that_an_override_of_collect_has_edited_are_rewound(base, tmp_path):
    class DropsSome(RolloutCallback):
        def collect(self, trainer, module, data):
            collected = super().collect(trainer, module, data)
            return replace(collected, groups=[collected.groups[2], collected.groups[0][1:]])

    train(base, "single", tmp_path, callbacks=[DropsSome()])
    assert_rewinds(tmp_path, 2)


# Restarts


def resume_and_lose(base, folder, checkpoint, **options):
    """Resume from a checkpoint that is gone afterwards, as `last.ckpt` is."""
    copy = shutil.copy(checkpoint, folder / "resumed.ckpt")
    try:
        train(base, "single", folder, ckpt_path=copy, **options)
    finally:
        Path(copy).unlink()


@pytest.mark.parametrize("rounds_ahead", [0, 1])
def test_restarts_with_other_settings_rewards_and_prompts_are_followed(base, tmp_path, rounds_ahead):
    data = {"updates_per_round": 3, "rounds_ahead": rounds_ahead}
    train(base, "single", tmp_path, data=data, max_steps=4)  # It ends inside round 2.
    module = {"lr": 3e-3, "reward": [never_ties, letter_share], "kl_coef": 0.2}
    resume_and_lose(base, tmp_path, tmp_path / "saved/2", module=module, data=data, max_epochs=3)
    data |= {"prompts": ["a", "bc", "def"], "resume_with_new_data": True, "updates_per_round": 2}
    resume_and_lose(base, tmp_path, tmp_path / "saved/3", module=module, data=data, max_epochs=5)
    assert_rewinds(tmp_path, 1, 2, 3, 4)
    (branch,) = Run(tmp_path / "run").branches
    changes = dict(branch.restarts())
    assert "lr 0.01 -> 0.003" in changes[3]
    assert "updates_per_round 3 -> 2" in changes[4]


def test_a_fit_that_was_stopped_before_its_first_update_still_counts(base, tmp_path):
    train(base, "single", tmp_path, max_epochs=1)
    saver = ModelCheckpoint(tmp_path / "stopped", save_last=True, save_top_k=0)
    stopped = {"callbacks": [terminate_in_step(1), saver], "enable_checkpointing": True}
    module = {"advantage": "rloo", "micro_batch_tokens": 16}
    with pytest.raises(SystemExit):
        resume_and_lose(base, tmp_path, tmp_path / "saved/1", module=module, **stopped)
    outline = files.outline(tmp_path / "stopped/last.ckpt")
    assert (outline["global_step"], outline["ExperienceDataModule"]["rounds"]) == (1, 2)
    resume_and_lose(base, tmp_path, tmp_path / "stopped/last.ckpt")
    shutil.rmtree(tmp_path / "stopped")
    assert_rewinds(tmp_path, 2)


def test_a_second_fit_of_one_trainer_is_followed(base, tmp_path):
    saver = SaveEachRound(tmp_path / "saved")
    trainer = make_trainer(default_root_dir=tmp_path / "run", logger=CSVLogger(tmp_path / "run"), callbacks=[saver])
    module = make_module(policy=base)
    data = make_data()
    trainer.fit(module, datamodule=data)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, datamodule=data)
    assert_rewinds(tmp_path, 3)


def test_the_nearest_earlier_checkpoint_is_used_and_one_of_that_round_is_copied(base, tmp_path, capsys):
    saver = ModelCheckpoint(every_n_train_steps=3, save_top_k=-1)
    train(base, "single", tmp_path, data=TWO_STEPS, callbacks=[saver], enable_checkpointing=True, max_epochs=4)
    assert_rewinds(tmp_path, 2)
    assert "step=3.ckpt" in capsys.readouterr().out
    assert rewind(tmp_path / "run", round=3, output=tmp_path / "copy.ckpt") == {}
    assert_same_checkpoint(tmp_path / "copy.ckpt", tmp_path / "saved/3")


def test_a_log_that_begins_late_needs_the_checkpoint_that_it_began_with(base, tmp_path):
    train(base, "single", tmp_path, callbacks=[RoundLog(enabled=False)], max_epochs=1)
    with pytest.raises(UsageError, match="has no round log, .* from a release that kept no such log"):
        rewind(tmp_path / "run", round=1, output=tmp_path / "x.ckpt")
    train(base, "single", tmp_path, ckpt_path=tmp_path / "saved/1")
    assert_rewinds(tmp_path, 2)
    (tmp_path / "saved/1").unlink()
    with pytest.raises(UsageError, match="begins after round 1, and the checkpoint that the run had then is gone"):
        rewind(tmp_path / "run", round=2, output=tmp_path / "x.ckpt")


# Going on


def test_a_run_goes_on_from_a_rewound_checkpoint_as_it_did(base, tmp_path):
    options = {"module": {"reward": Counting()}, "data": {"rounds_ahead": 1}, "max_epochs": 4}
    train(base, "single", tmp_path, **options)
    original = state_of(tmp_path / "saved/4")
    rewind(tmp_path / "run", round=2, output=tmp_path / "2.ckpt")
    train(base, "single", tmp_path, ckpt_path=tmp_path / "2.ckpt", **options | {"module": {"reward": Counting()}})
    again = state_of(tmp_path / "saved/4")
    for part in ("state_dict", "optimizer_states"):
        assert list(differences(again[part], original[part])) == []


class ScoresTheRound(L.Callback):
    def __init__(self, factor):
        self.factor = factor

    def on_train_epoch_end(self, trainer, module):
        module.log("score", self.factor * float(trainer.datamodule.rounds))


def test_both_branches_are_kept_and_the_best_checkpoint_is_of_the_new_one(base, tmp_path, capsys):
    def fit(factor, **options):
        savers = [ModelCheckpoint(monitor="score", mode="max", save_last=True), ScoresTheRound(factor)]
        train(base, "single", tmp_path, callbacks=savers, enable_checkpointing=True, **options)

    fit(100, max_epochs=4)
    original = shutil.copytree(tmp_path / "saved", tmp_path / "original")
    rewind(tmp_path / "run", round=1, output=tmp_path / "1.ckpt")
    fit(1, ckpt_path=tmp_path / "1.ckpt", module={"reward": letter_share})

    best = files.outline(locate(tmp_path / "run", best=True))
    assert (best["global_step"], best["hyper_parameters"]["reward"]) == (3, "tests.runs.letter_share")
    assert_same_checkpoint(tmp_path / "run/lightning_logs/version_0/checkpoints/last.ckpt", original / "4")
    assert_rewinds(tmp_path, 2)
    assert "Following branch 2" in capsys.readouterr().out
    rewind(tmp_path / "run", round=2, output=tmp_path / "first.ckpt", branch=1)
    assert_same_checkpoint(tmp_path / "first.ckpt", original / "2")
    with pytest.raises(
        UsageError, match=r"(?s)no round 4.*Branch 2 has rounds 1 to 3. It leaves branch 1 after round 1"
    ):
        rewind(tmp_path / "run", round=4, output=tmp_path / "x.ckpt")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("has_dirpath", [False, True])
def test_last_is_the_new_branch_even_if_that_is_killed_before_its_first_save(base, tmp_path, monkeypatch, has_dirpath):
    def fit(*callbacks, **options):
        saver = ModelCheckpoint(tmp_path / "run/fixed" if has_dirpath else None, every_n_epochs=4, save_last=True)
        train(base, "single", tmp_path, callbacks=[saver, *callbacks], enable_checkpointing=True, **options)

    def kill(trainer, module):
        monkeypatch.setattr(Autosave, "after_error", lambda *_: None)
        raise Killed

    fit(max_epochs=4)
    rewind(tmp_path / "run", round=1, output=tmp_path / "1.ckpt")
    with pytest.raises(Killed):
        fit(LambdaCallback(on_train_epoch_end=kill), ckpt_path=tmp_path / "1.ckpt")
    assert files.outline(locate(tmp_path / "run"))["global_step"] == 1
    fit(ckpt_path="last", max_epochs=3, module={"reward": letter_share})
    assert Run(tmp_path / "run").branch().metrics_by_round[2].keys() >= {"reward/letter_share"}
    steps = {files.outline(path)["global_step"] for path in (tmp_path / "run").rglob("last*.ckpt")}
    assert steps >= {3, 4}
    assert_rewinds(tmp_path, 2)


def test_other_work_at_the_output_is_moved_and_named(base, tmp_path, capsys):
    train(base, "single", tmp_path)
    shutil.copy(tmp_path / "saved/3", tmp_path / "rewound-1.ckpt")
    assert_rewinds(tmp_path, 1)
    (backup,) = tmp_path.glob("earlier/*/rewound-1.ckpt")
    assert f"held other work, which is now {backup}." in capsys.readouterr().out
    assert_same_checkpoint(backup, tmp_path / "saved/3")


def test_a_relative_policy_needs_the_folder_that_the_run_had(base, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(base).parent)
    train(Path(base).name, "single", tmp_path, max_epochs=1)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=f"relative to {Path(base).parent}. Call `rewind` from that folder"):
        rewind("run", round=1, output="x.ckpt")


# Callbacks, and what cannot be repeated


def test_coefficients_that_a_callback_sets_are_logged(base, tmp_path):
    def schedule(trainer, module):
        module.entropy_coef = 0.1 * trainer.current_epoch
        module.kl_coef = 0.3 + trainer.current_epoch

    train(base, "single", tmp_path, callbacks=[LambdaCallback(on_train_epoch_start=schedule)])
    assert_rewinds(tmp_path, 3)


def test_a_callback_that_changed_the_weights_is_noticed_and_can_be_given(base, tmp_path):
    @torch.no_grad()
    def shrink(trainer, module):
        if trainer.current_epoch == 1:
            module.policy.model.lm_head.weight.mul_(0.5)

    train(base, "single", tmp_path, callbacks=[LambdaCallback(on_train_epoch_start=shrink)])
    with pytest.raises(UsageError, match="Round 2 cannot be repeated"):
        rewind(tmp_path / "run", round=3, output=tmp_path / "x.ckpt")
    assert not (tmp_path / "x.ckpt").exists()
    assert_rewinds(tmp_path, 3, callbacks=[LambdaCallback(on_train_epoch_start=shrink)])


def test_differences_of_rounding_are_reported(base, tmp_path, capsys):
    train(base, "single", tmp_path)
    largest = rewind(
        tmp_path / "run", round=3, output=tmp_path / "x.ckpt", fast_path=False
    )  # It sums in another order.
    assert 0 < max(largest.values()) < 1e-3
    printed = capsys.readouterr().out
    assert "From round 1 on, the replay differs from the log" in printed
    assert f"gradient norm: {largest['optimizer/grad_norm']:.2g}, in round" in printed


def test_an_average_of_the_weights_needs_its_callback(base, tmp_path):
    train(base, "single", tmp_path, callbacks=[EMAWeightAveraging(decay=0.5)])
    for callbacks in ([], [EMAWeightAveraging(decay=0.9)]):
        with pytest.raises(UsageError, match=r"averaged its weights with EMAWeightAveraging\(decay=0.5, "):
            rewind(tmp_path / "run", round=2, output=tmp_path / "x.ckpt", callbacks=callbacks)
    assert_rewinds(tmp_path, 2, callbacks=[EMAWeightAveraging(decay=0.5)])


def test_another_base_model_is_refused(tmp_path):
    policy = save_model(tmp_path / "policy", tokenizer=make_tokenizer(LETTERS))
    train(policy, "single", tmp_path, max_epochs=1)
    save_model(tmp_path / "policy", tokenizer=make_tokenizer(LETTERS), seed=1)
    with pytest.raises(UsageError, match="`policy` does not have the weights that the run started from"):
        rewind(tmp_path / "run", round=1, output=tmp_path / "x.ckpt")


class Doubled(GRPO):
    def training_step(self, batch, batch_idx):
        return 2 * super().training_step(batch, batch_idx)


def test_a_log_runs_a_users_class_only_if_that_is_allowed(base, tmp_path):
    train(base, "single", tmp_path, Doubled, max_epochs=1)
    with pytest.raises(UsageError, match=r"add `--allow tests\.history\.test_rewind\.Doubled`"):
        rewind(tmp_path / "run", round=1, output=tmp_path / "x.ckpt")
    assert_rewinds(tmp_path, 1, allow=["tests.history"])
    assert_rewinds(tmp_path, 1, module_class=Doubled)


def test_a_run_in_a_remote_folder_is_rewound(base, tmp_path):
    root = f"memory://{tmp_path.name}/run"
    trainer = make_trainer(
        default_root_dir=root, logger=CSVLogger(root), callbacks=[SaveEachRound(tmp_path)], max_epochs=3
    )
    trainer.fit(make_module(policy=base), datamodule=make_data())
    rewind(root, round=2, output=f"{root}/2.ckpt")
    with storage.downloaded(storage.as_path(f"{root}/2.ckpt")) as local:
        assert_same_checkpoint(local, tmp_path / "2")
    inspect_run(root)
    assert b"Findings" in storage.as_path(f"{root}/inspect.html").read_bytes()


# Several ranks


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero2+offload", "zero3", "fsdp2"])
def test_two_ranks_are_rewound(base, tmp_path, strategy):
    options = {"module": {"reward": Counting(), "kl_target": 0.01}, "data": TWO_STEPS | {"rounds_ahead": 1}}
    launch_shared(train, base, strategy, tmp_path, PPO, gradient_clip_val=0.5, **options)
    assert_rewinds(tmp_path, 2)
    if strategy == "zero2+offload":  # The optimizer's state is in the shards, so a further round must show it.
        expected = state_of(tmp_path / "saved/3")["state_dict"]
        options |= {"ckpt_path": tmp_path / "rewound-2.ckpt"}
        launch_shared(train, base, strategy, tmp_path, PPO, gradient_clip_val=0.5, **options)
        assert list(differences(state_of(tmp_path / "saved/3")["state_dict"], expected)) == []
