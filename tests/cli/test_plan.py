"""`lit-rlhf plan`, on folders that hold a real model's config and no weights."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

from lit_rlhf.cli import CLI, main
from lit_rlhf.data.steps import step_batches
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.memory import footprint
from lit_rlhf.memory.plan import make_plan
from lit_rlhf.models.packing import Packing
from lit_rlhf.types import Episode, TokenSequence
from tests.algorithms.offline.common import CLASSIFIER, PAIRS
from tests.branching import experience_of
from tests.tiny import make_tokenizer, save_model

QWEN = {  # hidden size, intermediate size, layers, heads, key heads
    "1.5B": (1536, 8960, 28, 12, 2),
    "7B": (3584, 18944, 28, 28, 4),
    "32B": (5120, 27648, 64, 40, 8),
}
VLLM = ['--model.sampler={class_path: lit_rlhf.VLLMSampler, init_args: {url: "http://127.0.0.1:8000"}}']


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it


def save_shape(name):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, QWEN[name], strict=True))
    transformers.Qwen2Config(**sizes, vocab_size=151936, tie_word_embeddings=name == "1.5B").save_pretrained(name)
    make_tokenizer().save_pretrained("tokenizer")
    return {"policy": name, "tokenizer": "tokenizer"}


def write_config(model, trainer=None, kind="GRPO"):
    data = {"class_path": "ExampleDataModule", "init_args": {"examples": PAIRS}}
    if kind in ("GRPO", "PPO"):
        model = {"reward": "tests.runs.never_ties", **model}
        data = {"class_path": "ExperienceDataModule", "init_args": {"prompts": ["a" * 100], "prompts_per_round": 64}}
    config = {"model": {"class_path": kind, "init_args": model}, "data": data, "trainer": trainer or {}}
    Path("run.yaml").write_text(json.dumps(config))


@pytest.fixture
def plan(capsys):
    """Return a function that gives the command's exit code and output."""

    def run(*arguments):
        try:
            main(["plan", "--config", "run.yaml", *arguments])
            code = 0
        except SystemExit as end:
            code = end.code
        return code, capsys.readouterr().out

    return run


def number(pattern, text):
    return float(re.search(pattern, text)[1].replace(",", ""))


def test_it_prints_the_phases_the_budget_and_the_cache(plan):
    write_config(save_shape("1.5B"), {"accelerator": "gpu"})
    code, text = plan("--gpu-memory", "80")
    assert code == 0
    assert "1,543,714,304 parameters" in text
    assert "mixed precision" in text
    for phase in ("loading", "sampling", "scoring", "update"):
        assert re.search(rf"(?m)^{phase} .* [\d.]+ GB$", text)
    # Weights, gradients, Adam, the reference and autocast's copies take 20 bytes per parameter; a token takes 2.25 MB.
    tokens = number(r"budget: ([\d,]+) tokens", text)
    assert 60e9 < 20 * 1.54e9 + 2.25e6 * tokens < 70e9
    cache = number(r"KV cache: ([\d,]+) tokens", text)
    assert number(r"KV cache: .* ([\d.]+) GB", text) == pytest.approx(cache * 28 * 2 * 2 * 128 * 2 / 1e9, abs=0.05)
    assert sorted(os.listdir()) == ["1.5B", "run.yaml", "tokenizer"]


@pytest.mark.parametrize(
    ("shape", "gigabytes", "devices", "named", "change"),
    [
        ("7B", 80, 1, "train LoRA adapters", ["--model.lora={r: 16}"]),
        ("7B", 80, 8, "ZeRO-2", ["--trainer.strategy=deepspeed_stage_2"]),
        ("7B", 16, 1, "QLoRA", ["--model.lora={r: 16}", "--model.quantization=nf4"]),
        ("32B", 16, 1, "use 128 devices", ["--trainer.devices=128", "--trainer.strategy=deepspeed_stage_3", *VLLM]),
    ],
)
@pytest.mark.lengthy
def test_a_run_that_does_not_fit_exits_with_1_and_fits_after_the_change_that_is_named(
    plan, shape, gigabytes, devices, named, change
):
    write_config(save_shape(shape), {"devices": devices})
    code, text = plan(f"--gpu-memory={gigabytes}")
    assert code == 1
    assert named in re.search("The cheapest change that fits: .*", text)[0]
    assert plan(f"--gpu-memory={gigabytes}", *change)[0] == 0


def test_a_large_reward_model_counts_and_can_be_loaded_in_16_bits(plan):
    reward = {"class_path": "lit_rlhf.rewards.RewardModel", "init_args": {"model": save_shape("7B")["policy"]}}
    write_config(save_shape("7B") | {"reward": reward, "lora": {"r": 16}}, kind="PPO")
    code, text = plan("--gpu-memory=48")
    assert code == 1
    assert "in 28.3 GB" in text
    assert "fits: load the reward model in 16 bits" in text
    assert plan("--gpu-memory=48", "--model.reward.dtype=bfloat16")[0] == 0


AGENT = {"agent": "tests.agents.episodes.researcher"}


def test_a_reward_model_is_planned_for_the_texts_that_it_can_read(plan):
    def scoring(config):
        config.save_pretrained("scorer")
        reward = {"class_path": "lit_rlhf.rewards.RewardModel", "init_args": {"model": "scorer"}}
        write_config(save_shape("1.5B") | AGENT | {"reward": reward, "lora": {"r": 16}})
        return number(r"scoring +([\d.]+) GB", plan("--gpu-memory=24")[1])

    # A token takes 400 KB in this layer. 16 texts of 512 tokens are 3 GB, and one text of 20,000 is 8 GB.
    sizes = {"hidden_size": 1024, "intermediate_size": 65536, "num_hidden_layers": 1, "num_attention_heads": 16}
    short = scoring(transformers.BertConfig(**sizes, num_labels=1, max_position_embeddings=512))
    assert 4 < scoring(transformers.BertConfig(**sizes, num_labels=1, max_position_embeddings=32768)) - short < 6


def test_it_says_what_an_agent_needs_whose_episodes_are_short(plan, monkeypatch):
    monkeypatch.setattr("lit_rlhf.cli.plan.total_host_bytes", lambda: 80e9)
    write_config(save_shape("1.5B") | {"sampling": {"max_new_tokens": 924}}, {"accelerator": "cpu"})
    without_agent = plan()[1]
    assert "Longest sequence: 1,024 tokens" in without_agent
    write_config(save_shape("1.5B") | AGENT, {"accelerator": "cpu"})
    text = plan()[1]
    short = number(r"up to 1,024 tokens, the update needs ([\d.]+) GB", text)
    assert short == number(r"update +([\d.]+) GB", without_agent)
    assert number(r"update +([\d.]+) GB", text) > short + 20


@pytest.mark.parametrize(("objective", "gigabytes"), [("ppo", 7), ("gspo", 8)])
def test_an_agent_that_is_refused_fits_with_the_limit_that_is_named(plan, objective, gigabytes):
    model = save_shape("1.5B") | AGENT | {"lora": {"r": 16}, "objective": objective}
    write_config(model)
    code, text = plan(f"--gpu-memory={gigabytes}")
    assert code == 1
    limit = int(number(r"`sampling.max_new_tokens` to ([\d,]+)", text))
    write_config(model | {"sampling": {"max_new_tokens": limit}})
    assert plan(f"--gpu-memory={gigabytes}")[0] == 0


def test_the_plan_covers_an_episode_that_stays_whole_and_is_longer_than_the_context():
    shape = save_shape("1.5B")
    config = transformers.AutoConfig.from_pretrained("1.5B", max_position_embeddings=2048)
    config.save_pretrained("1.5B")
    write_config(shape | AGENT, {"accelerator": "cpu"})
    cli = CLI(["plan", "--config", "run.yaml", "--gpu-memory=80"])
    job = cli.model.describe_job(Hardware(None, 100e9), cli.datamodule.workload(cli.model))
    plan = make_plan(job)

    # Twenty retries of a long request fit the default limits, and dividing them would repeat that request.
    retries = [TokenSequence(prompt_ids=[3] * 1700, episode=Episode(ids=[4 + n] * 300)) for n in range(20)]
    step = experience_of([retries])
    step.is_divisible = True
    [batch] = step_batches(step, torch.ones(len(step.ids)), torch.tensor([0]), plan.budget, Ranks())
    tokens = max(Packing(part, torch.device("cpu")).ids.shape[1] for part in batch.micro_batches())
    assert tokens > 3 * job.workload.longest_sequence
    activations = tokens * footprint.bytes_per_token(job, "tiles" if batch.needs_checkpointing else "none")
    assert footprint.resident(job).device + footprint.update_overhead(job) + activations <= plan.phases["update"].host


def test_long_completions_get_checkpointing(plan):
    write_config(save_shape("1.5B") | {"sampling": {"max_new_tokens": 30_000}})
    code, text = plan("--gpu-memory=80")
    assert code == 0
    assert "Gradient checkpointing: on in each step that has a sequence of over" in text


@pytest.mark.parametrize("kind", ["GRPO", "PPO", "DPO", "RewardModeling"])
def test_fit_makes_the_same_plan(kind, monkeypatch):
    model = {"policy": save_model("model")}
    if kind == "PPO":
        scorer = save_model("scorer", kind=CLASSIFIER, num_labels=1)
        reward = {"class_path": "lit_rlhf.rewards.RewardModel", "init_args": {"model": scorer}}
        model |= {"critic": scorer, "reward": reward, "lora": {"r": 2}}
    if kind in ("GRPO", "PPO"):
        model["sampling"] = {"max_new_tokens": 2}
    write_config(model, {"max_steps": 1, "accelerator": "cpu"}, kind)
    planned = CLI(["plan", "--config", "run.yaml"])
    assert all(parameter.is_meta for parameter in planned.model.policy.parameters())
    fitted = CLI(["fit", "--config", "run.yaml"]).model.memory_plan
    hardware = Hardware(None, fitted.job.hardware.host_bytes)
    assert planned.model.describe_job(hardware, planned.datamodule.workload(planned.model)) == fitted.job


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trainer.accelerator=gpu"], "Give its size"),
        (["--gpu-memory=0"], "`--gpu-memory` must be a number above 0"),
        (["--gpu-memory=80", "--trainer.devices=many"], "counts no devices"),
        (["--gpu-memory=80", "--trainer.precision=bf16-true"], "most weights would never move"),
        (["--gpu_memory=80", "--trainer.strategy=fsdp"], "strategies/fsdp2"),
        (["--trainer.strategy=fsdp2"], "--config strategies/fsdp2"),
        (["--trainer.strategy=zero2"], "--config strategies/zero2"),
        (["--trainer.strategy=deepspeed_stage3"], "invalid strategy name"),
        (["--config=strategies/fsdp2", "--model.optimizer=bitsandbytes.optim.AdamW8bit"], "cannot step FSDP2's"),
        (["--model.quantization=nf4"], "`quantization` needs `lora`"),
        (["--model.lockstep=true"], "`lockstep` is for DeepSpeed ZeRO-3 only"),
    ],
)
def test_a_mistake_gets_one_message(plan, arguments, message):
    write_config({"policy": save_model("model")})
    assert message in plan(*arguments)[0]


@pytest.mark.parametrize(("strategy", "devices", "on_host"), [("auto", 1, 15.3), ("deepspeed_stage_3", 8, 0)])
def test_a_bf16_base_loads_at_the_size_of_its_file_and_shards_leave_the_host(plan, strategy, devices, on_host):
    model = save_shape("7B") | {"lora": {"r": 16}}
    transformers.AutoConfig.from_pretrained("7B", dtype="bfloat16").save_pretrained("7B")
    write_config(model, {"strategy": strategy, "devices": devices})
    _, text = plan("--gpu-memory", "80")
    beside = 0.6 + 1.1  # These are the process itself, and a second copy of the embeddings.
    assert number(r"(?m)^loading .* ([\d.]+) GB$", text) == pytest.approx(on_host + devices * beside, abs=0.2)
