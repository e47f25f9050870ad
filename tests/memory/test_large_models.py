"""The plans of GRPO on models of Qwen3's published shapes, and the table of them in the manual."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.large_models import HEADER, SETTINGS, Setting, row_of
from lit_rlhf.memory import footprint
from lit_rlhf.memory.advice import explain_misfit, fitting_changes, split_that_avoids_offload
from lit_rlhf.memory.plan import make_plan

pytestmark = pytest.mark.lengthy
plan_of = functools.cache(Setting.plan)

QLORA_8B = Setting("Qwen3-8B", "QLoRA", 1, 80, 128_000)
LORA_4B = Setting("Qwen3-4B", "LoRA", 1, 24, 32_000)
SHARDED_32B = Setting("Qwen3-32B", "LoRA", 4, 80, 32_000, "fsdp2", uses_vllm=True)
SPLIT_8B = Setting("Qwen3-8B", "all weights", 8, 80, 128_000, "fsdp2", context_parallel_size=4)


def with_length(job, tokens):
    return replace(job, workload=replace(job.workload, longest_sequence=tokens))


@pytest.mark.parametrize(
    ("setting", "parameters", "hidden_size"), [(QLORA_8B, 8_190_735_360, 4096), (LORA_4B, 4_022_468_096, 2560)]
)
def test_a_long_sequence_fits_one_gpu_in_every_phase(setting, parameters, hidden_size):
    plan = plan_of(setting)
    job = plan.job
    assert job.policy.parameters - job.policy.trained == parameters
    assert job.workload.longest_sequence == setting.tokens
    assert plan.expects_tiles and plan.expects_offload
    for phase in ("sampling", "scoring", "update"):
        assert job.policy.weight_bytes < plan.phases[phase].device < 0.9 * setting.gigabytes * 1e9

    # Both models have 36 layers with 8 KV heads of 128, and a prefill holds at least the residual stream and one MLP.
    cache_bytes = setting.tokens * 36 * 2 * 8 * 128 * 2
    prefill_bytes = setting.tokens * (4 * hidden_size + 3 * 2 * 3 * hidden_size)
    assert plan.cache_bytes >= cache_bytes
    assert plan.phases["sampling"].device > job.policy.weight_bytes + plan.cache_bytes + prefill_bytes
    layer_inputs = setting.tokens * 36 * hidden_size * 4
    assert plan.phases["update"].host > plan.offloaded_bytes >= layer_inputs


def test_each_way_of_saving_memory_comes_only_when_the_one_before_is_not_enough():
    job = plan_of(QLORA_8B).job
    plans = [make_plan(with_length(job, tokens)) for tokens in (4000, 32_000, 128_000)]
    assert [plan.expects_tiles for plan in plans] == [False, True, True]
    assert [plan.offloaded_bytes > 0 for plan in plans] == [False, False, True]


def test_a_host_that_cannot_hold_the_layer_inputs_is_named():
    job = plan_of(QLORA_8B).job
    plan = make_plan(replace(job, hardware=replace(job.hardware, host_bytes=64e9)))
    assert not plan.fits
    assert "on the host, which has 64.0 GB" in explain_misfit(plan)


def test_a_policy_that_no_gpu_can_sample_is_sent_to_vllm_and_then_needs_no_copy_and_no_cache():
    through_vllm = plan_of(SHARDED_32B)
    assert through_vllm.fits and "sampling" not in through_vllm.phases and through_vllm.cache_bytes == 0

    plan = make_plan(replace(with_length(through_vllm.job, 64_000), samples_locally=True))
    least = 2 * plan.job.policy.parameters + 64_000 * 64 * 2 * 8 * 128 * 2
    _, reason, cheapest, *_ = explain_misfit(plan).splitlines()
    assert not plan.fits
    assert f"each GPU needs {least / 1e9:.1f} GB for a whole copy of the policy" in reason and "`VLLMSampler`" in reason
    assert cheapest.startswith("The cheapest change that fits: sample through vLLM")


def test_context_parallelism_divides_a_ranks_activations_and_leaves_the_sampling_as_it_is():
    split = plan_of(SPLIT_8B)
    whole = make_plan(replace(split.job, context_parallel_size=1))
    assert split.job.context_parallel_size == 4
    assert 3.5 < split.budget.tokens / whole.budget.tokens < 4.5
    assert whole.expects_offload and not split.expects_offload
    assert split_that_avoids_offload(whole.job) == 2
    assert not make_plan(replace(split.job, context_parallel_size=2)).expects_offload
    assert split.phases["sampling"].device == whole.phases["sampling"].device
    assert footprint.resident(split.job) == footprint.resident(whole.job)
    assert footprint.head(split.job, 400) == footprint.head(whole.job, 100)


def test_zero_3_needs_room_for_all_the_experts_of_a_layer():
    job = replace(plan_of(SPLIT_8B).job, sharding="zero3")
    assert footprint.gathered_weights(job) == 2 * 1e9
    experts = 128 * 3 * 4096 * 1536  # as in a layer of Qwen3-235B-A22B
    policy = replace(job.policy, tiled_parameters=job.policy.layers * experts)
    assert footprint.gathered_weights(replace(job, models={"policy": policy})) == 2 * experts


def test_the_advice_offers_context_parallelism_before_shorter_sequences():
    job = replace(with_length(plan_of(SPLIT_8B).job, 400_000), context_parallel_size=1, samples_locally=False)
    assert not make_plan(job).fits
    *_, split, shorter = fitting_changes(job)
    host = make_plan(replace(job, context_parallel_size=4)).peak.host / 1e9
    assert split.endswith(f"over 4 devices (`context_parallel_size: 4`), if the host has {host:,.1f} GB")
    assert shorter.startswith("lower the sum of")
    assert [make_plan(replace(job, context_parallel_size=size)).fits for size in (2, 4)] == [False, True]


def test_the_manuals_table_is_what_the_plans_say():
    """After a change to the plan, paste in what `python -m benchmarks.large_models` prints."""
    assert all(plan_of(setting).fits for setting in SETTINGS)
    table = "\n".join([HEADER, *(row_of(setting, plan_of(setting)) for setting in SETTINGS)])
    assert f"\n{table}\n\n" in (Path(__file__).parents[2] / "docs" / "scaling.md").read_text("utf-8")
