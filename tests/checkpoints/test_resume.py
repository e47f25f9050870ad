"""A resumed run, in a new process, ends bit for bit as the unbroken one."""

import logging
import shutil

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import UsageError
from tests.processes.jobs import LORA, SaveEachStep, largest_difference, set_up, train
from tests.processes.launch import Job, launch, launch_shared
from tests.runs import full_tensor, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer, save_model

# Three rounds of four steps. The third runs past the end of the seven prompts.
DATA = {"epochs_per_round": 2}
RESUMED_BY_EPOCHS = [f"step-{step}" for step in range(1, 13)] + ["end-8", "inside-0", "inside-6"]
RESUMED_BY_STEPS = ["step-4", "step-7", "step-9", "step-12", "end-8", "inside-4"]
STATEFUL = {
    "kl_target": 0.01,
    "kl_horizon": 20,
    "normalize_rewards": True,
    "warmup_steps": 2,
    "lr_decay": "cosine",
    "reference_refresh": 2,
    "lr": 3e-3,
}


def settings(base, **more):
    return {"algorithm": "ppo", "module": {**STATEFUL, "critic": base}, "data": DATA, "gradient_clip_val": 1.0, **more}


def assert_same_end(resumed, unbroken):
    assert largest_difference(resumed, unbroken) == 0
    assert resumed["rounds"] == unbroken["rounds"][len(unbroken["rounds"]) - len(resumed["rounds"]) :]
    for key in ("progress", "state", "lr"):
        assert resumed[key] == unbroken[key], key


@pytest.fixture(scope="module")
def unbroken(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    result = train(base, callbacks=[SaveEachStep(folder)], **settings(base, max_epochs=3))
    assert result["state"]["kl"]["coef"] != result["state"]["kl"]["initial_coef"]
    assert result["state"]["scores"]["count"]
    return folder, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit"),
    [(name, {"max_epochs": 3}) for name in RESUMED_BY_EPOCHS]
    + [(name, {"max_steps": 12}) for name in RESUMED_BY_STEPS],
    ids=str,
)
def test_resuming_from_any_step(base, unbroken, name, limit):
    folder, expected = unbroken
    torch.manual_seed(99)
    options = settings(base, **limit)
    options["module"]["seed"] = None  # The checkpoint's seed applies.
    assert_same_end(launch(train, 1, base, ckpt_path=folder / f"{name}.ckpt", **options), expected)


@pytest.mark.parametrize("stops", [(3, 4), (4, 9)])
def test_stopping_twice_by_max_steps(base, tmp_path, stops):
    options = {
        "algorithm": "ppo",
        "module": {**STATEFUL, "lr_decay": "constant"},
        "data": {**DATA, "val_prompts": ["a"]},
    }
    last = None
    for stop in stops:
        trainer, model, data, _ = set_up(base, max_steps=stop, **options)
        trainer.fit(model, datamodule=data, ckpt_path=last)
        last = tmp_path / f"{stop}.ckpt"
        trainer.save_checkpoint(last)
    resumed = train(base, ckpt_path=last, max_epochs=3, **options)
    expected = train(base, max_epochs=3, **options)
    assert_same_end(resumed, expected)
    assert resumed["metrics"][-1]["val/reward/mean"] == expected["metrics"][-1]["val/reward/mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "lora", "precision"),
    [
        ("ddp", None, "32-true"),
        ("zero1", LORA, "32-true"),
        ("zero2", None, "bf16-mixed"),
        ("zero2+offload", None, "32-true"),
        ("zero3", LORA, "32-true"),
        ("zero3+offload", None, "32-true"),
        ("fsdp2", None, "32-true"),
        ("fsdp2", LORA, "32-true"),
    ],
)
def test_resuming_on_two_ranks(base, tmp_path, strategy, lora, precision):
    options = {"algorithm": "ppo", "module": {**STATEFUL, "lora": lora, "reference_refresh": 1}, "precision": precision}
    expected = launch_shared(train, base, strategy, callbacks=[SaveEachStep(tmp_path)], max_epochs=3, **options)
    for name, limit in (("inside-3", {"max_epochs": 3}), ("end-2", {"max_steps": 6})):
        assert_same_end(
            launch(train, 2, base, strategy, ckpt_path=tmp_path / f"{name}.ckpt", **options, **limit), expected
        )


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "then"), [("ddp", "single"), ("fsdp2", "fsdp2")])
def test_resuming_on_another_device_count_and_accumulation(base, tmp_path, strategy, then):
    module = {"optimizer": sgd}
    expected = launch_shared(train, base, strategy, module=module, callbacks=[SaveEachStep(tmp_path)])
    found = launch(train, 1, base, then, module=module, ckpt_path=tmp_path / "step-1.ckpt", accumulate_grad_batches=3)
    assert found["progress"] == expected["progress"]
    assert found["rounds"] == expected["rounds"][1:]
    assert largest_difference(found, expected) < 1e-5


@pytest.mark.slow
def test_a_zero_checkpoint_names_why_it_cannot_resume_elsewhere_and_notices_damage(base, tmp_path):
    launch_shared(train, base, "zero2", callbacks=[SaveEachStep(tmp_path)], max_epochs=1)
    path = tmp_path / "step-1.ckpt"
    for strategy, here in (("zero2", r"ZeRO-2 on 1 device"), ("single", "DDP or a single device")):
        kind, text = Job(train, 1, base, strategy, ckpt_path=path).outcomes()[0]
        assert kind == "UsageError"
        assert "ZeRO-2 on 2 device" in text
        assert here in text
        assert "lit-rlhf export" in text
    shard = next(path.rglob("*optim_states.pt"))
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(UsageError, match="optim_states.pt is truncated or missing"):
        train(base, ckpt_path=path)


def validated(base, strategy, path):
    trainer, model, data, _ = set_up(base, strategy, data={"val_prompts": list("abc")})
    score = trainer.validate(model, datamodule=data, ckpt_path=path, verbose=False)[0]["val/reward/mean"]
    return score, {name: full_tensor(p) for name, p in model.named_parameters()}


@pytest.mark.slow
def test_a_zero3_folder_validates_under_any_strategy_and_resumes_without_weights_only(base, tmp_path):
    data = {"val_prompts": list("abc")}
    expected = launch_shared(train, base, "zero3", data=data, callbacks=[SaveEachStep(tmp_path)])
    for strategy, ranks in (("zero3", 2), ("zero2", 1), ("fsdp2", 1)):
        score, weights = launch(validated, ranks, base, strategy, tmp_path / "end-4.ckpt")
        assert score == expected["metrics"][-1]["val/reward/mean"]
        assert largest_difference({"weights": weights}, expected) == 0
    resumed = launch(train, 2, base, "zero3", data=data, ckpt_path=tmp_path / "step-3.ckpt", weights_only=False)
    assert_same_end(resumed, expected)


def test_the_reference_is_not_the_resumed_policy(base, tmp_path):
    # The second process is even given other weights to start from: a module's snapshot is in the checkpoint.
    expected = train(make_model(vocab_size=16), callbacks=[SaveEachStep(tmp_path)])
    found = train(make_model(vocab_size=16, seed=5), ckpt_path=tmp_path / "end-2.ckpt")
    assert_same_end(found, expected)
    assert found["metrics"][-1]["kl/reference"] == expected["metrics"][-1]["kl/reference"] > 1e-3
    start = make_model(vocab_size=16).state_dict()
    assert all(torch.equal(found["weights"][f"reference.model.{name}"], value) for name, value in start.items())


def test_new_settings_win_over_the_checkpoints_and_are_reported(base, tmp_path, caplog):
    train(base, module={"lr": 1e-2, "kl_coef": 0.1}, callbacks=[SaveEachStep(tmp_path)], max_epochs=1)
    with caplog.at_level(logging.INFO, logger="lightning.pytorch"):
        module = {"lr": 0.0, "kl_coef": 0.3, "weight_decay": 0.5}
        found = train(base, module=module, data={"prompts_per_round": 2}, ckpt_path=tmp_path / "end-2.ckpt")
    saved = torch.load(tmp_path / "end-2.ckpt", weights_only=True)["state_dict"]
    assert all(torch.equal(found["weights"][name], saved[name]) for name in found["trained"])  # The rate is 0.
    assert found["metrics"][-1]["kl/coef"] == pytest.approx(0.3)
    assert len(found["rounds"][0][0]) == 2
    assert all(text in caplog.text for text in ("lr 0.01 -> 0.0", "kl_coef 0.1 -> 0.3", "prompts_per_round 3 -> 2"))


def test_a_new_rate_keeps_its_place_in_the_schedule(base, tmp_path):
    train(base, module={"lr": 0.01, "warmup_steps": 8}, callbacks=[SaveEachStep(tmp_path)], max_epochs=1)
    found = train(base, module={"lr": 0.04, "warmup_steps": 8}, ckpt_path=tmp_path / "end-2.ckpt")
    assert found["metrics"][-1]["optimizer/lr"] == pytest.approx(0.04 * (2 + 3) / 2 / 8)


def test_the_round_is_saved_only_while_it_is_in_use(unbroken):
    folder, _ = unbroken
    saved = {n: torch.load(folder / f"{n}.ckpt", weights_only=True) for n in ("step-3", "step-4", "inside-4")}
    held = {name: checkpoint["ExperienceDataModule"]["experience"] is not None for name, checkpoint in saved.items()}
    assert held == {"step-3": True, "step-4": False, "inside-4": True}


class TestRefusals:
    @pytest.fixture
    def path(self, base, tmp_path_factory, unbroken, tmp_path):
        return shutil.copy(unbroken[0] / "step-2.ckpt", tmp_path / "last.ckpt")

    def refused(self, base, path, message, **changes):
        before = path.read_bytes()
        saver = ModelCheckpoint(path.parent, save_last=True, enable_version_counter=False)
        with pytest.raises(UsageError, match=message):
            train(base, ckpt_path=path, callbacks=[saver], enable_checkpointing=True, **settings(base, **changes))
        assert path.read_bytes() == before
        assert list(path.parent.iterdir()) == [path]

    def test_truncated(self, base, path):
        path.write_bytes(path.read_bytes()[:-2000])
        self.refused(base, path, "truncated")

    def test_newer_format(self, base, path):
        checkpoint = torch.load(path, weights_only=True)
        checkpoint["lit_rlhf"]["format_version"] += 1
        torch.save(checkpoint, path)
        self.refused(base, path, "format version 2.*upgrade lit_rlhf")

    def test_other_prompts(self, base, path):
        self.refused(base, path, "other `prompts`", data={**DATA, "prompts": list("abcdefg")})

    def test_another_base_model(self, path, tmp_path_factory):
        other = save_model(
            tmp_path_factory.mktemp("other"),
            tokenizer=make_tokenizer(LETTERS),
            seed=1,
            tie_word_embeddings=True,
            num_hidden_layers=1,
        )
        self.refused(other, path, "another base model")

    def test_another_algorithm(self, base, path):
        self.refused(base, path, "another model, algorithm", algorithm="grpo", module={})


class FailsInsideStep(L.Callback):
    """Fails in the second batch of an optimizer step, when the first one's metrics have been tracked."""

    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == self.step and trainer.fit_loop.epoch_loop.batch_idx % 2:
            raise KeyError("inside a step")


def last_round_metrics(run):
    return {name: value for name, value in run["metrics"][-1].items() if not name.startswith(("time/", "speed/"))}


@pytest.mark.parametrize("name", ["step-8", "inside-8", "step-9", "inside-10"])
def test_a_resumed_round_logs_what_the_unbroken_one_does(base, unbroken, name):
    folder, expected = unbroken
    resumed = train(base, ckpt_path=folder / f"{name}.ckpt", **settings(base, max_epochs=3))
    assert last_round_metrics(resumed) == pytest.approx(last_round_metrics(expected))


def test_a_round_keeps_its_metrics_through_max_steps_and_an_error(base, tmp_path):
    options = {"data": DATA, "default_root_dir": tmp_path, "enable_checkpointing": True, "ckpt_path": "last"}
    train(base, max_steps=1, **options)
    with pytest.raises(KeyError, match="inside a step"):
        train(base, max_epochs=1, callbacks=[FailsInsideStep(2)], **options)
    resumed = train(base, max_epochs=1, **options)
    expected = train(base, max_epochs=1, data=DATA)
    assert last_round_metrics(resumed) == pytest.approx(last_round_metrics(expected))
