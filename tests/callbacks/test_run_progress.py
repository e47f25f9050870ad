"""What someone who reads a run's log sees."""

import re
import sys

import pytest
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf.callbacks import ExportCallback, RunProgress, progress
from tests.algorithms.offline.common import make_examples, make_stage, train
from tests.checkpoints.common import keeps_last, messages, run
from tests.processes.jobs import LORA
from tests.runs import fit, letter_share, make_data, make_module, never_ties


@pytest.fixture
def ten_minutes_a_round(monkeypatch):
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda: clock.now})
    monkeypatch.setattr(progress, "time", clock)

    def reward(completion_ids):
        clock.now += 600
        return [ids[0] for ids in completion_ids]

    return reward


def test_a_log_gets_one_plain_line_per_round(capsys, ten_minutes_a_round):
    module = make_module(reward=ten_minutes_a_round)
    recorder = fit(module, make_data(updates_per_round=2), max_epochs=8, enable_progress_bar=True)
    output = capsys.readouterr().out
    lines = [line for line in output.splitlines() if line.startswith("round")]
    third = recorder.metrics[2]
    assert len(lines) == 8
    assert "\x1b" not in output
    assert "\r" not in output
    assert lines[2] == (
        f"round 3/8 | reward {third['reward/mean']:.4g} | KL {third['kl/reference']:.3g} | length "
        f"{third['completion/length']:.1f} | tokens/s {third['speed/sampled_tokens']:,.0f} | time left 0:50:00"
    )
    assert "time left 1:10:00" in lines[0]


def test_the_line_and_the_bar_show_each_of_several_rewards():
    module = make_module(reward=[never_ties, letter_share])
    with messages() as said:
        (metrics,) = fit(module, make_data(prompt_selection="uniform")).metrics
    (line,) = [line for line in said if line.startswith("round")]
    first, second = metrics["reward/never_ties"], metrics["reward/letter_share"]
    assert f"reward {first + second:.4g} | never_ties {first:.4g} | letter_share {second:.4g} | KL" in line
    on_bar = module.trainer.progress_bar_metrics
    assert (on_bar["round"], on_bar["reward/letter_share"]) == ("1", pytest.approx(second))


def test_a_line_says_when_its_reward_is_an_estimate():
    def only_b_varies(prompts):
        return [place % 2 * (prompt == "b") for place, prompt in enumerate(prompts)]

    with messages() as said:
        recorder = fit(make_module(reward=only_b_varies), make_data(["a", "b", "c"]), max_epochs=6)
    first, *_, last = [line for line in said if line.startswith("round")]
    metrics = recorder.metrics[-1]
    assert first.startswith("round 1/6 | reward ")
    assert last.startswith(f"round 6/6 | estimated reward {metrics['reward/mean']:.4g} | ")
    assert f"| prompts skipped {metrics['selection/skipped']:.0%} |" in last


def test_a_resumed_run_counts_on_at_its_own_pace(base, tmp_path, ten_minutes_a_round):
    run(base, tmp_path, 2)
    with messages() as said:
        run(base, tmp_path, 4, ckpt_path="last", module={"reward": ten_minutes_a_round})
    matches = [re.fullmatch(r"round (\S+) .* KL - .* time left (\S+)", line) for line in said]
    assert [match.groups() for match in matches if match] == [("3/4", "0:10:00"), ("4/4", "0:00:00")]


def test_a_terminal_gets_the_time_left_on_its_bar_and_no_lines(capsys, monkeypatch, ten_minutes_a_round):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    fit(make_module(reward=ten_minutes_a_round), max_epochs=3, enable_progress_bar=True, callbacks=[TQDMProgressBar()])
    output = capsys.readouterr().out
    assert "time_left=0:20:00" in output
    assert "round 1/3" not in output


@pytest.mark.parametrize(("seconds", "steps"), [(0, [1, 2, 3]), (1000, [1, 3])])
def test_a_stage_without_rounds_prints_steps(seconds, steps):
    with messages() as said:
        train(
            make_stage("sft"), make_examples("sft"), callbacks=[RunProgress(seconds=seconds)], accumulate_grad_batches=2
        )
    matches = [re.fullmatch(r"step (\d)/3 \| loss \d\.\d+ \| time left 0:00:\d\d", line) for line in said]
    assert [int(match[1]) for match in matches if match] == steps


def test_the_plan_names_the_model_the_paths_and_the_files(base, tmp_path):
    options = {"callbacks": [keeps_last(), ExportCallback()], "logger": CSVLogger(tmp_path), "precision": "bf16-mixed"}
    with messages() as said:
        model = run(base, tmp_path, 1, module={"lora": LORA, "fast_path": False}, **options)
    plan = "\n".join(said).partition("Plan: ")[2]
    logs = tmp_path / "lightning_logs/version_0"
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    trained = sum(size for size, trains in sizes if trains)
    total = sum(size for size, _ in sizes)
    assert (
        f"{base}, a LlamaForCausalLM; {trained:,} of {total:,} parameters train with LoRA; precision bf16-mixed" in plan
    )
    assert "verified: policy fallback, sampler fallback." in plan
    assert f"Files: checkpoints in {logs}/checkpoints; logs in {logs}; export in {tmp_path}/export." in plan
