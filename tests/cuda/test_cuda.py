"""Tests on a real GPU. They need only torch, lightning, transformers and peft, and skip DeepSpeed if it is missing."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from benchmarks.growth import Numbers
from lit_rlhf import GRPO, PPO, Experience, LoRA, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models import varlen
from lit_rlhf.models.checks import verify_varlen_attention
from lit_rlhf.models.policy import Policy
from tests.families import make_family
from tests.generation.common import with_large_scores
from tests.kernels import triton_cases
from tests.kernels.head_cases import *  # noqa: F403 (here they run on the GPU)
from tests.kernels.triton_cases import *  # noqa: F403 (here they run on the GPU)
from tests.models.common import awkward_batch, gradients, verified
from tests.runs import fit, full_tensor, make_data, make_module, sgd
from tests.tiny import FAST_FAMILIES, make_model

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ON_GPU = {"accelerator": "cuda", "devices": 1}
IS_BEFORE_AMPERE = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
HALF_PRECISION = "16-mixed" if IS_BEFORE_AMPERE else "bf16-mixed"


@pytest.fixture(autouse=True)
def _without_emulated_bf16(request, monkeypatch):
    """On a card without bf16, skip the cases that name it, and give the attention kernel fp16."""
    if not IS_BEFORE_AMPERE:
        return
    monkeypatch.setattr(triton_cases, "HALF_DTYPE", torch.float16)
    case = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if case.get("dtype") is torch.bfloat16 or case.get("precision") == "bf16-mixed":
        pytest.skip("this GPU only emulates bf16")


def weights(module):
    return {name: parameter.detach().cpu() for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_in_fp32_a_gpu_gives_the_cpus_completions_and_weights(family, algorithm):
    options = {"optimizer": sgd, "sampling": Sampling(max_new_tokens=20, top_p=0.95), "kl_in": "loss"}
    modules = [make_module(algorithm, make_model(family, vocab_size=16), **options) for _ in range(2)]
    on_cpu = fit(modules[0], max_epochs=2, accumulate_grad_batches=2)
    on_gpu = fit(modules[1], max_epochs=2, accumulate_grad_batches=2, **ON_GPU)
    assert modules[1].policy.fast and modules[1].sampler.path == "fast with Triton and graphs"
    assert [batch.ids.tolist() for batch in on_gpu.rounds] == [batch.ids.tolist() for batch in on_cpu.rounds]
    torch.testing.assert_close(weights(modules[1]), weights(modules[0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", HALF_PRECISION])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "falcon_h1", "gpt_oss", "llama4_text"])
def test_current_families_stay_on_the_fast_path(family, precision):
    module = make_module(GRPO, make_family(family), lr=1e-4, sampling=Sampling(max_new_tokens=20))
    metrics = fit(module, max_epochs=2, precision=precision, **ON_GPU).metrics
    assert module.policy.fast and module.sampler.path.startswith("fast with Triton")
    tolerance = {"32-true": 1e-4, HALF_PRECISION: 0.03}[precision]
    assert max(logged["policy/sampler_gap"] for logged in metrics) < tolerance


@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_mixed_precision_learns_on_the_fast_path(algorithm, precision, lora):
    def reward(completions):
        return [float(text.count("a")) for text in completions]

    module = make_module(algorithm, reward=reward, lora=lora, kl_coef=0.001, gradient_checkpointing=True)
    run = fit(
        module, make_data(prompts_per_round=16), max_epochs=40, precision=precision, gradient_clip_val=1.0, **ON_GPU
    )
    assert module.policy.fast and run.metrics[0]["policy/sampler_gap"] < 0.02
    assert module.sampler.path == "fast with Triton and graphs"
    assert run.metrics[-1]["reward/mean"] > run.metrics[0]["reward/mean"] + 0.5


@pytest.mark.parametrize("cache_tokens", [None, 2000], ids=["all at once", "preempted"])
def test_long_completions_with_large_scores_stay_close_to_the_learner(cache_tokens):
    model = with_large_scores(max_position_embeddings=1024, eos_token_id=None)
    module = make_module(
        policy=model, tokenizer=Numbers(), sampling=Sampling(max_new_tokens=700), cache_tokens=cache_tokens
    )
    run = fit(module, make_data(["3 4 5", "6"], prompts_per_round=2), precision=HALF_PRECISION, **ON_GPU)
    assert module.sampler.path == "fast with Triton and graphs" and run.metrics[0]["policy/sampler_gap"] < 0.03


@pytest.mark.skipif(IS_BEFORE_AMPERE, reason="needs FlashAttention")
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_variable_length_attention_is_verified_and_agrees_with_the_padded_calls(family):
    policy = verified(Policy(make_model(family))).cuda()
    batch = awkward_batch().to("cuda")
    results = []
    verify_varlen_attention(batch.ids.device, Ranks())
    assert batch.ids.device in varlen.VERIFIED_DEVICES
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            logprobs = policy(batch).logprobs
        flat_gradient = torch.cat([gradient.flatten() for gradient in gradients(logprobs.sum(), policy).values()])
        results.append((logprobs, flat_gradient))
        varlen.VERIFIED_DEVICES.clear()
    (fast, fast_gradient), (padded, gradient) = results
    assert (fast - padded).abs().max() < 0.05
    assert (fast_gradient - gradient).norm() < 0.03 * gradient.norm()


def test_the_head_stays_within_its_byte_budget():
    module = make_module(policy=make_model(vocab_size=150_000), kl_coef=0, head_bytes=2**28)
    module.build()
    module.cuda().verify_fast_paths()
    batch = Experience.from_ids([[3, 4]], [[[5] * 250] * 16]).to("cuda")  # Its dense logits would take 2.4 GB.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    module.policy(batch).logprobs.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2**28 + 2**27  # The rest is for the trunk and the gradients.


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
@pytest.mark.parametrize("strategy", ["deepspeed_stage_1", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"])
def test_lightnings_deepspeed_names_give_the_plain_run(strategy):
    # A forked process could not use the GPU, which the import of DeepSpeed has opened.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        plain, sharded = pool.map(trained_weights, ["auto", strategy])
    torch.testing.assert_close(sharded, plain, atol=1e-5, rtol=0)


def trained_weights(strategy):
    module = make_module(optimizer=sgd)
    fit(module, max_epochs=2, accumulate_grad_batches=2, strategy=strategy, **ON_GPU)
    return {name: full_tensor(parameter).cpu().numpy() for name, parameter in module.named_parameters()}
