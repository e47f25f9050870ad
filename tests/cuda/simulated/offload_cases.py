"""The layers' inputs leave a simulated GPU, and come back for backward."""

from unittest.mock import Mock

import torch

from lit_rlhf import Experience, Sampling
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.generation import builtin
from lit_rlhf.memory import footprint
from lit_rlhf.models import attention
from lit_rlhf.models.policy import Policy
from lit_rlhf.modules import base, sampling
from tests.algorithms.common import Scripted, assert_same_tensors
from tests.cuda.simulated import cuda
from tests.cuda.simulated.cases import without_triton  # noqa: F401 (it is a fixture)
from tests.cuda.simulated.device import DEVICE, NAME
from tests.memory.counting import TensorBytes
from tests.runs import fit, make_data, make_module
from tests.tiny import EOS, make_model

cuda.install()
TOKENS = 100
LAYER_INPUT_BYTES = TOKENS * 32 * 4


def test_the_device_keeps_no_layer_input_of_a_pass_above_the_limit():
    policy = Policy(make_model(num_hidden_layers=6)).to(DEVICE)
    policy.fast = True
    batch = Experience.from_ids([[3]], [[list(range(TOKENS))]]).to(DEVICE)
    kept = []
    gradients = []
    for limit in (TOKENS, TOKENS - 1):
        with policy.checkpointing(tile_tokens=50, offloading_above=limit):
            with TensorBytes(NAME) as memory:
                hidden = policy.hidden(batch)
            kept.append(memory.live)
            gradients.append(
                [each.cpu() for each in torch.autograd.grad(hidden.sum(), policy.model.model.parameters())]
            )
    assert kept[0] - kept[1] == 6 * LAYER_INPUT_BYTES
    torch.testing.assert_close(gradients[1], gradients[0], rtol=0, atol=0)


def test_a_run_that_would_not_fit_otherwise_offloads_by_itself_and_has_the_same_gradient(monkeypatch, without_triton):  # noqa: F811
    monkeypatch.setattr(footprint, "_CUDA_BYTES", 0)
    offloads = []

    def save_on_cpu(stock=attention.save_on_cpu, **options):
        offloads.append(options)
        return stock(**options)

    def run(gpu_bytes):
        monkeypatch.setattr(base.Hardware, "of", lambda *_: Hardware(gpu_bytes, 1e10))
        completions = [[3 + (index * step) % 13 for index in range(240)] + [EOS] for step in range(1, 3)]
        policy = make_model(vocab_size=16, num_hidden_layers=12, intermediate_size=8)
        sampler = Scripted(*completions)
        module = make_module(policy=policy, sampler=sampler, sampling=Sampling(max_new_tokens=245), group_size=2)
        (gradient,) = fit(module, make_data(prompts_per_round=1), **cuda.on_device()).gradients
        return module.memory_plan, gradient

    monkeypatch.setattr(attention, "save_on_cpu", save_on_cpu)
    plan, expected = run(1e9)
    assert not offloads
    job = plan.job
    tight = footprint.resident(job).device + footprint.update_overhead(job) + 9e5
    plan, found = run(tight)
    assert plan.expects_offload and offloads == 2 * 12 * [{"pin_memory": True}]
    assert_same_tensors(found, expected)


def test_the_kv_cache_leaves_room_for_a_prefill_of_the_longest_sequence(monkeypatch, without_triton):  # noqa: F811
    engine = Mock(wraps=builtin.Engine)
    monkeypatch.setattr(builtin, "Engine", engine)
    cache_tokens = []
    for prefill_bytes in (0, cuda.FREE_BYTES / 2):
        monkeypatch.setattr(sampling, "long_prefill", lambda job, size=prefill_bytes: size)
        fit(make_module(), **cuda.on_device())
        cache_tokens.append(engine.call_args.kwargs["cache_tokens"])
    assert 0.4 < cache_tokens[1] / cache_tokens[0] < 0.6
