"""Training on a simulated GPU matches the result on a CPU, for every module."""

import copy
import sys
from functools import partial

import pytest
import torch

import lit_rlhf.kernels
from lit_rlhf import GRPO, PPO, LoRA, Request, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.models.packing import Packing
from tests.algorithms.offline.common import STAGES, assert_same_weights, make_examples, make_stage, train
from tests.algorithms.test_trajectories import PlaysAgent
from tests.cuda.simulated import cuda
from tests.cuda.simulated.device import DEVICE, state
from tests.cuda.simulated.launches import DECODE_CASES, launches_per_layer
from tests.families import make_family
from tests.generation.common import assert_same_episodes
from tests.images.common import ROWS, save_vlm
from tests.runs import PROMPTS, fit, make_data, make_module, sgd
from tests.tiny import make_model

cuda.install()


@pytest.fixture
def without_triton(monkeypatch):
    """Make Triton unavailable. Its interpreter is slow, and a real machine may lack it too."""
    for name in ("triton_attention", "triton_head", "triton_layers"):
        monkeypatch.setitem(sys.modules, f"lit_rlhf.kernels.{name}", None)
        monkeypatch.delattr(lit_rlhf.kernels, name, raising=False)


@pytest.fixture
def like_apples(monkeypatch):
    """Make the device like an Apple GPU, which is not CUDA and has no float64."""
    monkeypatch.setattr(state, "has_float64", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", False)


def test_the_device_notices_what_it_is_there_for(like_apples):
    ones = torch.ones(3, device=DEVICE)
    stalls = len(state.stalls)
    with pytest.raises(RuntimeError, match="two devices"):
        ones + torch.ones(3)
    with pytest.raises(TypeError, match="no float64"):
        ones.double()
    ones.sum().item()
    ones.tolist()
    ones[ones > 0]
    torch.ones(3).to(DEVICE)
    assert len(state.stalls) == stalls + 4
    graph = cuda.Graph()
    with graph.capturing():
        ones.exp()
    del ones
    with pytest.raises(AssertionError, match="has been freed"):
        graph.replay()


@pytest.mark.parametrize(("fixture", "path"), [("without_triton", "fast with graphs"), ("like_apples", "fast")])
@pytest.mark.parametrize(("algorithm", "family"), [(GRPO, "gemma2"), (PPO, "gpt2")])
def test_in_fp32_it_gives_the_cpus_completions_and_weights(request, fixture, path, algorithm, family):
    request.getfixturevalue(fixture)
    options = {"optimizer": sgd, "sampling": Sampling(max_new_tokens=10, top_p=0.95), "normalize_rewards": True}
    modules = [make_module(algorithm, make_model(family, vocab_size=16), **options) for _ in range(2)]
    on_cpu, on_device = (
        fit(module, make_data(val_prompts=PROMPTS[:2]), accumulate_grad_batches=2, gradient_clip_val=1.0, **where)
        for module, where in zip(modules, ({}, cuda.on_device()), strict=True)
    )
    assert modules[1].policy.fast and modules[1].sampler.path == path
    assert on_device.rounds[0].ids.tolist() == on_cpu.rounds[0].ids.tolist()
    assert_same_weights(modules[1].cpu(), modules[0], atol=1e-5)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("family", ["qwen3_5", "falcon_h1", "rwkv", "gpt_oss", "llama4_text"])
def test_current_families_give_the_cpus_completions_and_weights(family):
    options = {"optimizer": partial(torch.optim.SGD, lr=0.002), "sampling": Sampling(max_new_tokens=10)}
    # This device cannot differentiate Llama 4's complex rotation, and its grouped matmul is a loop on the host.
    settings = {}
    if family == "llama4_text":
        settings = {"no_rope_layers": [0, 0], "layer_types": ["chunked_attention", "full_attention"]}
    path = "fast" if family == "gpt_oss" else "fast with graphs"
    model = make_family(family, **settings)
    modules = [make_module(GRPO, copy.deepcopy(model), **options) for _ in range(2)]
    on_cpu = fit(modules[0])
    on_device = fit(modules[1], **cuda.on_device())
    assert modules[1].policy.fast and modules[1].sampler.path == path
    assert on_device.rounds[0].ids.tolist() == on_cpu.rounds[0].ids.tolist()
    assert_same_weights(modules[1].cpu(), modules[0], atol=1e-5)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(("family", "train"), [("qwen3_vl", False), ("gemma3", True)])
def test_images_give_the_cpus_completions_and_weights(tmp_path, family, train):
    folder = save_vlm(tmp_path, family)
    modules = [make_module(GRPO, folder, optimizer=sgd, vision={"train": train}) for _ in range(2)]
    on_cpu = fit(modules[0], make_data(ROWS))
    on_device = fit(modules[1], make_data(ROWS), **cuda.on_device())
    assert modules[1].policy.fast
    assert on_device.rounds[0].ids.tolist() == on_cpu.rounds[0].ids.tolist()
    assert_same_weights(modules[1].cpu(), modules[0], atol=1e-5)


@pytest.mark.usefixtures("without_triton")
def test_episodes_with_branches_and_roles_give_the_cpus_weights(monkeypatch):
    monkeypatch.setattr(PPO, "expects_branches", True)
    modules = [make_module(PPO, optimizer=sgd, micro_batch_tokens=64) for _ in range(2)]
    for module, where in zip(modules, ({}, cuda.on_device()), strict=True):
        fit(module, make_data(prompts_per_round=1), callbacks=[PlaysAgent(roles=True)], **where)
    assert modules[1].policy.fast
    assert_same_weights(modules[1].cpu(), modules[0], atol=1e-5)


@pytest.mark.usefixtures("like_apples")
@pytest.mark.parametrize("stage", STAGES)
def test_the_offline_modules_give_the_cpus_weights(stage):
    modules = [make_stage(stage) for _ in range(2)]
    for module, where in zip(modules, ({}, cuda.on_device()), strict=True):
        train(
            module, make_examples(stage, val_examples=STAGES[stage][3][:2]), max_steps=2, val_check_interval=2, **where
        )
    assert_same_weights(modules[1].cpu(), modules[0], atol=1e-5)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    ("algorithm", "precision", "options"),
    [
        (GRPO, "bf16-mixed", {"lora": LoRA(r=2), "gradient_checkpointing": True}),
        (PPO, "16-mixed", {"head_bytes": 2**12}),
    ],
)
def test_mixed_precision_stays_on_the_fast_path(base, algorithm, precision, options):
    module = make_module(algorithm, base, **options)
    metrics = fit(module, max_epochs=2, **cuda.on_device(precision)).metrics
    assert module.policy.fast and module.sampler.path == "fast with graphs"
    assert max(logged["policy/sampler_gap"] for logged in metrics) < 0.03


def test_a_tensor_that_is_left_on_the_host_fails(monkeypatch, without_triton):
    start = Packing.__init__

    def forgetful(self, batch, device):
        start(self, batch, device)
        self.predictors = self.predictors.cpu()

    monkeypatch.setattr(Packing, "__init__", forgetful)
    module = make_module()
    fit(module, **cuda.on_device())
    assert not module.policy.fast


def sampled(sampler, model, on_forward=lambda *_: None):
    sequences = Sequences(Sampling(max_new_tokens=10, top_k=9, top_p=0.9), on_forward=on_forward)
    with torch.no_grad(), sampler.engine(model, sequences) as engine:
        engine.finish([Request(prompt_ids=[3, 4, 5], seeds=[0, 1]), Request(prompt_ids=[6], seeds=[2])])
    return sequences.episodes()


@pytest.mark.parametrize(("triton", "path"), [(False, "fast with graphs"), (True, "fast with Triton and graphs")])
def test_the_host_does_not_wait_inside_the_decode_loop(request, monkeypatch, triton, path):
    if not triton:
        request.getfixturevalue("without_triton")
    monkeypatch.setattr("lit_rlhf.generation.graphs._GPU_ROWS", (4,))  # The interpreter runs one row at a time.
    model = make_model("mistral", vocab_size=16, num_hidden_layers=1, num_key_value_heads=1).eval()
    expected = sampled(LocalSampler(None), model)
    sampler = LocalSampler(None)
    stalls = []
    with torch.no_grad():
        sampler.choose_loop(model.to(DEVICE), [[3, 4, 5], [6]], Ranks(device=DEVICE), try_engine=True)
    assert sampler.path == path
    assert_same_episodes(sampled(sampler, model, lambda *_: stalls.append(len(state.stalls))), expected)
    _prefill, _captured, first, *graph_steps = stalls
    assert len(graph_steps) == 7  # The host has read and planned twice in these, and the GPU always had work.
    assert state.stalls[first : graph_steps[-1]] == []


@pytest.mark.parametrize("case", DECODE_CASES)
def test_a_decode_step_launches_few_kernels_per_layer(case):
    assert 10 < launches_per_layer(case, fused=True) <= 20


@pytest.mark.parametrize("case", ["Qwen2", "Qwen2, LoRA merged"])
def test_so_does_a_decode_step_without_fused_layers(case):
    assert launches_per_layer(case, fused=False) <= 33
