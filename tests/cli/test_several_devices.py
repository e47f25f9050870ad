"""The command on two ranks, with its default checkpoints, logger and progress bar."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rlhf import GRPO
from lit_rlhf.checkpoints import files
from lit_rlhf.cli import main
from tests.processes.launch import launch
from tests.runs import PROMPTS, never_ties

pytestmark = pytest.mark.slow

DEADLINE = 240  # seconds; the two ranks import their libraries one after the other
ROOT = Path(__file__).parents[2]
WAITING = "waiting"  # a file in the working folder


class Scripted:
    """In the second round, it waits for a signal or fails if the environment says so."""

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def __call__(self, completion_ids, trainer_state):
        script = os.environ.get("SCRIPT") if trainer_state.epoch == 1 else None
        if script == "fail" and not trainer_state.is_world_process_zero:
            raise KeyError("no such answer")
        if script == "wait" and trainer_state.is_world_process_zero:
            Path(WAITING).touch()
            wait_for(lambda: not Path(WAITING).exists())
        return [self.scale * score for score in never_ties(completion_ids)]


def wait_for(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


@pytest.fixture(autouse=True)
def folder(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    model = {
        "policy": base,
        "reward": {"class_path": f"{__name__}.Scripted", "init_args": {"scale": 2.0}},
        "optimizer": {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01}},
        "lora": {"r": 2, "target_modules": ["v_proj"]},
        "sampling": {"max_new_tokens": 4},
    }
    data = {"prompts": PROMPTS, "prompts_per_round": 2}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": data},
        "trainer": {"max_epochs": 2, "accelerator": "cpu", "devices": 2},
    }
    Path("run.yaml").write_text(json.dumps(config))


def fit(strategy, *more):
    return [
        "fit",
        "--config=run.yaml",
        f"--config={ROOT}/configs/strategies/{strategy}.yaml",
        "--ckpt_path=last",
        *more,
    ]


@contextlib.contextmanager
def started(arguments, script):
    """Start the command as a shell would, so Lightning's launcher starts the second rank.

    Both ranks have ended when the block ends.
    """
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "SCRIPT": script}
    with open("output", "w") as output:
        command = [sys.executable, "-m", "lit_rlhf", *arguments]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
        process.wait(DEADLINE)
        wait_for(lambda: not any(running_in(process.pid)))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(Path("output").read_text())


def running_in(group):
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError):
            yield os.getpgid(process.pid) == group and process.info["status"] != psutil.STATUS_ZOMBIE


def last(version):
    return Path(f"lightning_logs/version_{version}/checkpoints/last.ckpt")


def test_sigterm_saves_and_the_unchanged_command_ends_as_the_unbroken_run(base):
    # Nothing is saved at the end of the first round, so the checkpoint is the signal's.
    saver = {"class_path": "ModelCheckpoint", "init_args": {"filename": "last", "every_n_epochs": 2}}
    arguments = fit("zero2_offload", f"--trainer.callbacks+={json.dumps(saver)}")
    with started(arguments, "wait") as process:
        wait_for(lambda: Path(WAITING).exists() or process.poll() is not None)
        process.terminate()
        Path(WAITING).unlink()
    assert process.returncode == 128 + signal.SIGTERM
    assert "Stopped by SIGTERM at optimizer step 1" in Path("output").read_text()
    assert files.read(last(0))["global_step"] == 1

    launch(main, 2, arguments)  # as under torchrun
    launch(main, 2, [*arguments, "--ckpt_path=null"])
    resumed, unbroken = (GRPO.load_from_checkpoint(last(version), allow=[__name__]) for version in (1, 2))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)

    assert resumed.hparams == files.read(last(1))["hyper_parameters"]  # so its own checkpoints load as well
    assert GRPO.load_from_checkpoint(last(1), reward=lambda completions: [1.0]).hparams["reward"].startswith("<not")

    with pytest.raises(SystemExit, match="0"):
        main(["export", str(last(1)), "tuned"])
    ids = torch.tensor([[3, 9, 4]])
    tuned, start = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in ("tuned", base))
    torch.testing.assert_close(tuned, unbroken.policy.model(ids).logits, atol=1e-5, rtol=0)
    assert (tuned - start).abs().max() > 1e-2


def test_an_exception_on_the_second_rank_ends_both_with_an_error():
    with started(fit("fsdp2"), "fail") as process:
        pass
    assert process.returncode != 0
    assert "no such answer" in Path("output").read_text()
    assert files.read(last(0))["global_step"] == 1


def test_a_link_to_a_deleted_checkpoint_does_not_restart_the_run(monkeypatch):
    # A second rank that failed would have Lightning kill this process, some tests later.
    monkeypatch.setattr("subprocess.Popen", lambda *arguments, **options: pytest.fail("it started another rank"))
    last(0).parent.mkdir(parents=True)
    last(0).symlink_to("gone.ckpt")
    with pytest.raises(SystemExit, match="last.ckpt links to a deleted checkpoint"):
        main(fit("ddp"))
