"""Runs the command that checks a GPU at toy size on the CPU, and plans its real sizes for real cards."""

import json
import logging
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import gpu_check, gpu_models, gpu_rounds, gpu_runs, gpu_scenarios
from benchmarks.gpu_card import Card, FallbackHandler, Part, watch_fallbacks
from lit_rlhf.generation.engine import Engine
from lit_rlhf.memory import footprint
from lit_rlhf.memory.plan import make_plan

T4 = Card("T4", 15.6e9, (7, 5), host_bytes=13e9, disk_bytes=50e9)
L4 = Card("L4", 23.6e9, (8, 9), host_bytes=32e9, disk_bytes=50e9)
RTX_4090 = Card("RTX 4090", 25.2e9, (8, 9), host_bytes=64e9, disk_bytes=50e9)
A100 = Card("A100", 42.3e9, (8, 0), host_bytes=85e9, disk_bytes=50e9)
H100 = Card("H100", 85e9, (9, 0), host_bytes=128e9, disk_bytes=50e9)
SCENARIOS = ["full_cache", "tools", "agent", "experts", "long", "images", "fp16", "reward_model"]
ROUNDS = ["round", "lora_round"]


def check(folder, *options, without=()):
    """Run the command, `without` these libraries. Return its exit code, its report and what it printed."""
    site = folder.parent / "site"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({without!r}))")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--out", folder, *options]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=590)
    return done.returncode, json.loads((folder / "report.json").read_text()), done.stdout + done.stderr


@pytest.mark.slow
def test_every_part_passes_and_reports_its_figures(tmp_path):
    folder = tmp_path / "report"
    code, report, printed = check(folder, "--device", "cpu", without=("wandb", "datasets"))
    assert code == 0, (printed, (folder / "log.txt").read_text()[-5000:])
    assert list(report) == [*gpu_check.CORRECTNESS, *gpu_check.TIMINGS]
    assert {file.name for file in folder.iterdir()} == {"report.json", "log.txt", "profiles.txt"}

    assert report["learning"]["first_reward"] < 0.25 and report["learning"]["last_reward"] >= 0.8
    assert report["fp16"]["precision"] == "16-mixed" and report["tests"]["skipped"] > 50
    assert report["experts"]["paths"]["routing_replay"]
    assert report["two_ranks"]["ddp"]["ranks"] == report["two_ranks"]["context_parallel"]["ranks"] == 2
    for part, name in [("strategies", "ddp"), ("strategies", "fsdp2"), ("zero", "zero1"), ("zero", "zero3")]:
        assert report[part][name]["ranks"] == 1 and report[part][name]["our_collectives"]["all_reduce"] > 10
    for name in SCENARIOS + ROUNDS:
        gaps = report[name]["sampler_gap"]
        assert len(gaps["by_round"]) == (1 if name == "reward_model" else 2)  # Its second round is stale.
        assert all(0 < gap < gaps["limit"] < 0.01 for gap in gaps["by_round"])
        for phase in ("sampling", "scoring", "update"):
            assert report[name]["memory"][phase]["measured"] and report[name]["memory"][phase]["planned"]

    for entry in (report[name] for name in ROUNDS):
        assert entry["completions"] < entry["tokens"] < entry["completions"] * entry["longest"]
        assert 0 < entry["tokens_per_second"]["sampling"] < entry["bandwidth_limit"]
        assert [rows for rows, step in entry["decode_steps"].items() if step["milliseconds"]] == ["16", "128", "512"]
        assert entry["generate_tokens_per_second"] and entry["paths"]["engine"]
    profiles = (folder / "profiles.txt").read_text()
    assert "aten::" in profiles and profiles.count("decode steps of 512 rows") == 2
    assert "The target on an H100 is 25,000" in printed and "prime-rl on an H100 has 6,230 in 23.3 GiB" in printed


@pytest.mark.slow
def test_it_goes_on_after_a_part_that_is_not_run_and_that_is_no_pass(tmp_path):
    folder = tmp_path / "report"
    code, report, printed = check(folder, "--device", "cpu", "--parts", "zero", "machine", without=("deepspeed",))
    assert code == 1 and [entry["status"] for entry in report.values()] == ["not run", "passed"]
    assert "Install deepspeed" in printed and "--parts zero\n" in printed
    assert check(folder, "--parts", "machine")[:2] == (2, report)  # A report is never replaced.


@pytest.mark.slow
def test_a_part_fails_without_a_gpu_and_is_stopped_when_its_time_is_over(tmp_path, monkeypatch):
    report = {}
    context = multiprocessing.get_context("spawn")
    others = multiprocessing.active_children()
    gpu_check.supervise("round", report, tmp_path, "cpu", 0.1, context)
    assert report["round"]["status"] == "timed out" and set(multiprocessing.active_children()) <= set(others)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpu_check.supervise("machine", report, tmp_path, "cuda", 60, context)
    assert report["machine"]["status"] == "failed" and gpu_check.NO_GPU in report["machine"]["error"]
    assert json.loads((tmp_path / "report.json").read_text()) == report


@pytest.mark.parametrize(("seconds", "error"), [(60, "RuntimeError: torch sees no GPU."), (0.01, "")])
def test_the_other_parts_are_not_run_without_a_gpu_or_without_time(tmp_path, monkeypatch, seconds, error):
    def supervise(name, report, *_):
        time.sleep(0.02)
        report[name] = {"status": "failed", "seconds": 0, "error": error}

    monkeypatch.setattr(gpu_check, "process_context", lambda device: None)
    monkeypatch.setattr(gpu_check, "supervise", supervise)
    report = {name: {"status": "not run"} for name in ("machine", "learning")}
    gpu_check.run_parts(report, tmp_path, "cuda", seconds)
    assert [entry["status"] for entry in report.values()] == ["failed", "not run"]


def test_a_part_that_hangs_leaves_time_for_the_others():
    parts = gpu_check.chosen_parts(["machine", "correctness"])
    assert parts == list(gpu_check.CORRECTNESS)
    assert 30 < gpu_check.time_limit(parts, 570) < 60
    assert gpu_check.time_limit(parts[-1:], 200) == 200
    assert gpu_check.time_limit(parts, float("inf")) == gpu_check.MAX_PART_SECONDS


# The sizes on real cards


@pytest.fixture(scope="module")
def plan_for(tmp_path_factory):
    """Gives the run that a part or a published row takes on a card, and its plan. Each model is built only once."""
    scratch = tmp_path_factory.mktemp("outlines")
    weightless_job = gpu_models.weightless_job
    jobs = {}

    def cached_job(run, card, scratch):
        key = repr(replace(run, options={}))
        if key not in jobs:
            jobs[key] = weightless_job(run, card, scratch)
        return replace(jobs[key], hardware=card.hardware)

    def plan(card, part=None, row=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu_models, "weightless_job", cached_job)
            if row:
                run = gpu_rounds.update_run(row, card, scratch)
            else:
                run = gpu_models.choose(gpu_models.candidates(part, card), card, scratch)
        return run, run and make_plan(cached_job(run, card, scratch))

    return plan


@pytest.mark.lengthy
@pytest.mark.parametrize("card", [T4, L4, RTX_4090, A100, H100], ids=lambda card: card.name)
def test_every_part_has_a_run_that_fits_the_card(plan_for, card):
    plans = {part: plan_for(card, part)[1] for part in SCENARIOS + ROUNDS}
    updates = [plan_for(card, row=row)[1] for row in gpu_rounds.PRIME_RL]
    assert any(updates)
    for plan in [*plans.values(), *filter(None, updates)]:
        assert plan.job.policy.parameters > 3e8 and plan.job.half_precision
        assert plan.peak.device < 0.92 * card.gpu_bytes and plan.peak.host < card.host_bytes
    full = plans["full_cache"]
    assert full.cache_tokens < full.job.workload.sampled_tokens / 2


@pytest.mark.lengthy
def test_the_models_follow_the_card_its_host_and_its_disk(plan_for):
    def titles(card):
        return [plan_for(card, part)[0].title for part in ROUNDS]

    assert titles(H100) == list(gpu_rounds.SAMPLING_TARGETS)
    assert all(plan_for(H100, row=row)[0] for row in gpu_rounds.PRIME_RL)
    assert titles(T4) == ["Qwen2.5-0.5B", "Qwen2.5-1.5B with LoRA"]
    assert titles(replace(H100, disk_bytes=10e9))[1] == "Qwen3-4B with LoRA"
    assert titles(replace(H100, host_bytes=8e9)) == titles(T4)
    assert plan_for(replace(T4, gpu_bytes=8e9), "round")[0] is None
    assert (T4.precision, L4.precision) == ("16-mixed", "bf16-mixed")


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("Qwen2.5-0.5B", 494_032_768),
        ("Qwen2.5-1.5B", 1_543_714_304),
        ("Qwen2.5-7B", 7_615_616_512),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-4B", 4_022_468_096),
    ],
)
def test_the_shapes_have_the_published_models_parameters(tmp_path, model, parameters):
    assert gpu_models.weightless_job(gpu_models.Run(model=model), H100, tmp_path).policy.parameters == parameters


# What fails a part


@pytest.fixture
def part(tmp_path):
    """A part at toy size in this process, whose loggers are put back afterwards."""
    part = Part("tools", Card.of("cpu", tmp_path), tmp_path, tmp_path)
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric", "lit_rlhf")]
    before = [(list(logger.handlers), logger.level) for logger in loggers]
    watch_fallbacks(part)
    yield part
    for logger, (handlers, level) in zip(loggers, before, strict=True):
        logger.handlers[:] = handlers
        logger.setLevel(level)


def entry_of(part):
    entry = {}
    for line in (part.scratch / "results.jsonl").read_text().splitlines():
        entry |= json.loads(line)
    return entry


def test_a_sampler_that_is_slightly_off_and_a_plan_that_is_too_low_fail(part, monkeypatch):
    logits = Engine._logits

    def skewed_logits(engine, hidden):
        is_start_up_check = engine._max_new_tokens < 10
        return logits(engine, hidden) * (1 if is_start_up_check else 1.03)

    monkeypatch.setattr(Engine, "_logits", skewed_logits)
    monkeypatch.setattr(footprint, "PROCESS_BYTES", 1e6)
    monkeypatch.setattr(gpu_runs, "_NEGLIGIBLE_BYTES", 0)
    part.name = "round"
    gpu_scenarios.two_rounds(part)
    entry = entry_of(part)
    assert "fallbacks" not in entry
    assert any("The sampler gap" in line for line in entry["failed"])
    assert any("The update allocated" in line for line in entry["failed"])


def test_a_fallback_fails_and_its_traceback_is_logged(part, monkeypatch, capsys):
    def broken_logits(engine, hidden):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(Engine, "_logits", broken_logits)
    logging.getLogger("lit_rlhf").handlers[-1].setStream(sys.stderr)
    part.name = "round"
    gpu_scenarios.two_rounds(part)
    entry = entry_of(part)
    assert entry["fallbacks"] == ["Sampling uses the fallback, which is slower: RuntimeError: no kernel image."]
    assert entry["failed"][0] == f"Unexpected fallback: {entry['fallbacks'][0]}"
    assert "in broken_logits" in capsys.readouterr().err


def test_a_run_that_does_not_learn_fails(part, monkeypatch):
    monkeypatch.setattr(gpu_scenarios, "_MOST_ROUNDS", 2)
    gpu_scenarios.learning(part)
    assert entry_of(part)["failed"][-1].startswith("The reward reached only")


@pytest.mark.parametrize(
    ("name", "card", "path", "line", "passes"),
    [
        ("tools", T4, "varlen_attention", "16-bit passes run without variable-length attention", True),
        ("tools", L4, "varlen_attention", "16-bit passes run without variable-length attention", False),
        ("experts", A100, "graphs", "Sampling runs without CUDA graphs or traced steps", True),
        ("experts", H100, "graphs", "Sampling runs without CUDA graphs or traced steps", False),
        ("tools", A100, "graphs", "Sampling runs without CUDA graphs or traced steps", False),
        ("tools", T4, "fused_head", "The output head runs without its Triton kernels", False),
    ],
)
def test_a_slower_path_passes_only_on_a_card_for_which_it_is_right(tmp_path, name, card, path, line, passes):
    part = Part(name, card, tmp_path, tmp_path)
    line += ", which is slower: a reason."
    FallbackHandler(part).emit(logging.makeLogRecord({"msg": line}))
    gpu_runs.checked_paths(part, {path: False})
    entry = entry_of(part)
    assert entry["fallbacks"] == [line]
    assert len(entry.get("failed", ())) == (0 if passes else 2)
