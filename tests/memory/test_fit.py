"""What a run does with the memory that it finds."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from lit_rlhf import Sampling, UsageError
from lit_rlhf.distributed import hardware
from lit_rlhf.generation import builtin
from lit_rlhf.memory import footprint
from lit_rlhf.memory.plan import make_plan
from tests.algorithms.common import Scripted, assert_same_tensors, tokens_in, watch
from tests.algorithms.offline.common import make_examples, make_stage
from tests.runs import fit, make_data, make_module, make_trainer
from tests.tiny import EOS, make_config, make_model, make_tokenizer


@pytest.fixture
def host(monkeypatch):
    """Return a function that sets the memory of the host, of which the process itself takes none."""
    monkeypatch.setattr(footprint, "PROCESS_BYTES", 0)
    return lambda size: monkeypatch.setattr(hardware, "total_host_bytes", lambda: size)


def long_run():
    """Return a module whose sequences have 200 tokens. Its eight layers keep about 25 KB for machine token."""
    policy = make_model(vocab_size=16, num_hidden_layers=8)
    completions = [[3 + (index * step) % 13 for index in range(190)] + [EOS] for step in range(1, 6)]
    return make_module(policy=policy, sampler=Scripted(*completions), sampling=Sampling(max_new_tokens=200))


def test_less_memory_gives_smaller_micro_batches_then_checkpointing_and_the_same_gradient(host):
    gradients = []
    largest = []
    checkpointed = []
    for size in (1e9, 2e7, 6e6):
        host(size)
        module = long_run()
        seen = watch(module)
        gradients += fit(module).gradients
        largest.append(max(tokens_in(batch) for batch, _ in seen))
        checkpointed.append({checkpointing for _, checkpointing in seen})
        assert module.memory_plan.peak.host <= size
    assert largest[0] > 2000 > 1000 > largest[1]
    assert checkpointed == [{False}, {False}, {True}]
    for gradient in gradients[1:]:
        assert_same_tensors(gradient, gradients[0])


def test_a_run_that_cannot_fit_is_refused_before_it_samples(host):
    host(2.5e6)
    module = long_run()
    with pytest.raises(UsageError, match="does not fit in memory: its .* phase needs about .* which has 2.5 MB"):
        fit(module)
    assert module.sampler.prompts == []


def test_an_offline_stage_is_refused_too(host):
    host(1e5)
    with pytest.raises(UsageError, match="does not fit in memory"):
        fit(make_stage("dpo"), make_examples("dpo"))


def test_a_policy_that_outgrows_the_host_is_refused_before_its_weights_are_read(tmp_path):
    make_config(hidden_size=16384, intermediate_size=65536, num_hidden_layers=40).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="does not fit in memory"):
        fit(make_module(policy=str(tmp_path)))


def test_a_budget_that_the_user_set_too_high_gets_a_warning_and_holds(host):
    host(2e7)
    module = long_run()
    module.micro_batch_tokens = 5000
    with pytest.warns(UserWarning, match="leave `micro_batch_tokens` unset"):
        fit(module)
    assert module.token_budget.tokens == 5000


def test_the_longest_prompt_is_found_among_many():
    module = make_module()
    fit(module, make_data(["ab"] * 777 + ["a" * 200] + ["cd"] * 500))
    workload = module.memory_plan.job.workload
    assert (workload.typical_prompt, workload.longest_sequence) == (2, 208)


def test_the_kv_cache_of_a_cpu_follows_the_memory(host, monkeypatch):
    engine = Mock(wraps=builtin.Engine)
    monkeypatch.setattr(builtin, "Engine", engine)
    cache_tokens = []
    for size in (1e10, 4e6):
        host(size)
        fit(make_module())
        cache_tokens.append(engine.call_args.kwargs["cache_tokens"])
    bytes_per_token = 2 * 2 * 16 * 4  # Two layers machine have a key and a value of 16 floats.
    assert cache_tokens[0] == 65536
    assert 0.5 * 4e6 < cache_tokens[1] * bytes_per_token < 4e6


def test_the_budget_does_not_depend_on_what_is_free(monkeypatch):
    budgets = []
    for available in (1e6, 1e10):
        memory = SimpleNamespace(total=int(1e10), available=available, free=available)
        monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda memory=memory: memory)
        module = make_module()
        fit(module)
        budgets.append(module.token_budget)
    assert budgets[0] == budgets[1]


def test_ranks_on_one_host_share_its_memory():
    module = long_run()
    fit(module)
    job = module.memory_plan.job
    alone, shared = (hardware.Hardware(None, 3e9, 4, per_host) for per_host in (1, 4))
    plans = [make_plan(replace(job, hardware=machine)) for machine in (alone, shared)]
    assert plans[0].budget.checkpointing_above > 10 * plans[1].budget.checkpointing_above


@pytest.mark.parametrize(
    ("cgroups", "limits", "expected"),
    [
        ("0::/", {"memory.max": "5000"}, 5000),
        ("0::/job/step", {"job/memory.max": "4000", "job/step/memory.max": "max"}, 4000),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("0::/", {}, None),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, cgroups, limits, expected):
    for name, text in {**limits, "cgroups": cgroups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    assert hardware.total_bytes(torch.device("cpu")) == (expected or hardware.psutil.virtual_memory().total)


def test_saving_a_checkpoint_makes_no_copy_of_it_in_memory(tmp_path):
    trainer = make_trainer()
    trainer.fit(make_module(policy=make_model(vocab_size=16, hidden_size=128, num_hidden_layers=24)), make_data())
    tracemalloc.start()
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "run.ckpt").stat().st_size / 4
