"""Fused decoder layers on a simulated GPU, where Triton's interpreter runs their kernels."""

import copy
import logging
import sys
from dataclasses import replace
from functools import wraps

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import lit_rlhf.kernels
from benchmarks import counted_work
from lit_rlhf import GRPO, LoRA
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import for_decoding
from lit_rlhf.kernels import triton_layers
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.models import fused_layers, lora, projections
from lit_rlhf.models.attention import fast_view, fuse_layers_on, has_fused_layers
from lit_rlhf.models.checks import probe_batch, verify_fast_path
from lit_rlhf.models.fused_layers import fused_forward
from lit_rlhf.models.layers import cast_frozen_to_16_bits
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.projections import project
from tests.algorithms.common import assert_same_tensors
from tests.cuda.simulated import cuda
from tests.cuda.simulated.device import DEVICE, NAME, state
from tests.families import make_family
from tests.models.common import awkward_batch, eager, row_by_row_logprobs
from tests.runs import fit, make_module
from tests.tiny import make_config, make_model

cuda.install()
BATCH = awkward_batch(16)


def uneven(model, adapter=None):
    """Move the norms, biases and adapters off their starting values, which would hide one that is left out."""
    if adapter:
        torch.manual_seed(0)
        lora.add_adapter(model, adapter)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name or "lora_B" in name:
            parameter.data += torch.arange(parameter.numel()).sin().view_as(parameter) / 5
    return model


def fused_policy(model, **options):
    policy = Policy(copy.deepcopy(model), **options).to(DEVICE)
    policy.fast = True
    fuse_layers_on(DEVICE, policy.model)
    return policy


def results(logprobs, model):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    loss = (logprobs * torch.arange(len(logprobs)).cos().to(logprobs.device)).sum()
    gradients = dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))
    return {name: tensor.detach().cpu() for name, tensor in {"logprobs": logprobs, **gradients}.items()}


def stock_results(model):
    stock = eager(model)
    return results(row_by_row_logprobs(stock, BATCH), stock)


def policy_results(policy, dtype=None):
    with torch.autocast(NAME, dtype, enabled=dtype is not None):
        logprobs = policy(BATCH.to(DEVICE)).logprobs
    return results(logprobs, policy.model)


def stand_ins(model):
    """Return the kinds of module in the first layer that a fast view replaces."""
    layer = fast_view(model).model.layers[0]
    modules = {"layer": layer, "attention": layer.self_attn, "mlp": layer.mlp}
    return " ".join(kind for kind, module in modules.items() if module.forward.__module__ == fused_layers.__name__)


_MIXTRAL = {"num_local_experts": 3, "num_key_value_heads": 2, "intermediate_size": 8, "sliding_window": 6}
_SOME_TARGETS = LoRA(r=3, target_modules=["q_proj", "v_proj", "up_proj"])


@pytest.mark.parametrize(
    ("family", "settings", "adapter", "kinds"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True}, None, "layer attention mlp"),
        ("llama", {"hidden_act": "gelu"}, _SOME_TARGETS, "layer attention mlp"),
        ("mistral", {"head_dim": 12}, None, "layer attention mlp"),
        ("qwen2", {}, LoRA(r=4, lora_alpha=6), "layer attention mlp"),
        ("qwen3", {"head_dim": 12}, None, "layer attention mlp"),
        ("mixtral", _MIXTRAL, None, "layer attention"),
        ("qwen3_moe", None, None, "layer attention"),
        ("olmoe", None, None, "layer"),
        ("ernie4_5", {"intermediate_size": 8, "head_dim": 8}, None, "layer mlp"),  # It turns neighbouring features.
        ("gemma2", {}, None, "mlp"),
    ],
)
def test_in_fp32_they_give_the_stock_models_results_and_gradients(family, settings, adapter, kinds):
    model = make_family(family) if settings is None else make_model(family, vocab_size=16, **settings)
    policy = fused_policy(uneven(model, adapter))
    assert stand_ins(policy.model) == kinds
    assert_same_tensors(policy_results(policy), stock_results(model))
    assert list(map(type, policy.model.modules())) == list(map(type, model.modules()))


@pytest.mark.parametrize(
    ("family", "adapter", "dtype"), [("qwen3", None, torch.bfloat16), ("qwen2", LoRA(r=4), torch.float16)]
)
def test_in_mixed_precision_they_are_as_accurate_as_stock_code_also_when_recomputed(family, adapter, dtype):
    def error(actual, expected):
        return sum((actual[name] - tensor).norm() / tensor.norm() for name, tensor in expected.items())

    fused_error = 0
    unfused_error = 0
    for seed in range(6):  # On one tiny model, the luck of rounding decides.
        model = uneven(make_model(family, vocab_size=16, num_hidden_layers=1, seed=seed), adapter)
        expected = stock_results(model)
        policy = fused_policy(model)
        cast_frozen_to_16_bits(policy.model, dtype)
        fused = policy_results(policy, dtype)
        if seed == 0:
            with policy.checkpointing():
                torch.testing.assert_close(policy_results(policy, dtype), fused, rtol=0, atol=0)
        fuse_layers_on(None, policy.model)
        fused_error += error(fused, expected)
        unfused_error += error(policy_results(policy, dtype), expected)
    assert 0 < fused_error < 1.1 * unfused_error


def test_the_residual_stream_stays_in_fp32_and_checkpointing_skips_the_last_matmul(monkeypatch):
    policy = fused_policy(make_model(vocab_size=16, num_hidden_layers=1), gradient_checkpointing=True)
    streams = []
    policy.model.model.layers[0].register_forward_hook(lambda module, inputs, output: streams.append(output.dtype))
    widths = []

    def noted(outputs, *others, write=projections._write_outputs):
        widths.append([output.shape[1] for output in outputs])
        write(outputs, *others)

    monkeypatch.setattr(projections, "_write_outputs", noted)
    policy_results(policy, torch.bfloat16)
    forward = [[32, 16, 16], [32], [48, 48], [32]]
    assert widths == forward + forward[:-1]
    assert streams[0] == torch.float32


def test_the_bare_base_and_the_frozen_adapter_give_their_own_results():
    base = uneven(make_model("qwen2", vocab_size=16))
    model = copy.deepcopy(base)
    torch.manual_seed(0)
    lora.add_adapter(model, {"r": 2, "target_modules": "all-linear", "init_lora_weights": False})
    expected = {None: base, lora.FROZEN: eager(model)}
    lora.add_frozen_adapter(model)
    for _, trained in lora.adapter_pairs(model):
        trained.data += 0.1
    policy = fused_policy(model)
    for adapter, stock in expected.items():
        with torch.no_grad():
            actual = policy(BATCH.to(DEVICE), adapter=adapter).logprobs.cpu()
            torch.testing.assert_close(actual, row_by_row_logprobs(stock, BATCH), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "name", ["input_layernorm", "post_attention_layernorm", "q_norm", "k_proj", "base_layer", "default", "act_fn"]
)
def test_a_hook_on_any_submodule_still_changes_the_result(name):
    model = uneven(make_model("qwen3", vocab_size=16, num_hidden_layers=1), LoRA(r=2))
    without_hooks = stock_results(model)["logprobs"]
    for path, module in model.named_modules():
        if path.endswith(name):
            module.register_forward_hook(lambda module, inputs, output: 1.5 * output + 0.1)
    expected = stock_results(model)
    assert not torch.allclose(expected["logprobs"], without_hooks, atol=1e-3)
    assert_same_tensors(policy_results(fused_policy(model)), expected)


@pytest.mark.parametrize("variant", [{"use_dora": True}, {"lora_bias": True}])
def test_other_kinds_of_adapter_run_pefts_own_code(variant):
    model = make_model("qwen2", vocab_size=16, num_hidden_layers=1)
    uneven(model, {"r": 2, "target_modules": ["q_proj", "v_proj"], **variant})
    assert_same_tensors(policy_results(fused_policy(model)), stock_results(model))


def test_code_that_a_user_has_wrapped_is_not_replaced():
    class WrappedMLP(LlamaMLP):
        @wraps(LlamaMLP.forward)
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    class InheritedMLP(LlamaMLP):
        pass

    assert fused_forward(WrappedMLP(make_config())) is None
    assert fused_forward(InheritedMLP(make_config())) is not None


def test_a_decode_step_rounds_an_unmerged_adapter_as_the_learner_does():
    model = make_model("qwen2", hidden_size=160, num_hidden_layers=1)
    attention = uneven(model, LoRA(r=20)).model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        layer.base_layer.bias.data *= 100
    inputs = torch.randn(1, 19, 160, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    fuse_layers_on(DEVICE, model.to(DEVICE))

    def projected(model, inputs):
        attention = model.model.layers[0].self_attn
        outputs = project(inputs, attention.q_proj, attention.k_proj, attention.v_proj)
        return torch.cat(outputs, -1).detach().flatten().cpu()

    with torch.autocast(NAME, torch.bfloat16):
        learner = projected(model, inputs)
        replica = for_decoding(model)
        steps = inputs.transpose(0, 1).bfloat16()
        with torch.no_grad():
            before = state.launches
            sampler = projected(replica, steps)
    assert state.launches - before == 6  # There are three matmuls, the adapters' kernel, a `cat` and a copy.
    assert (sampler == learner).float().mean() > 0.995  # The order of a sum may differ.
    torch.testing.assert_close(sampler, learner, rtol=2**-7, atol=2**-7)


def test_a_norms_weight_gradient_sums_over_all_tiles_of_a_program(monkeypatch):
    monkeypatch.setattr(triton_layers, "_TILE", 64)
    monkeypatch.setattr(triton_layers, "_BACKWARD_PROGRAMS", 2)
    generator = torch.Generator().manual_seed(0)
    residual, update, d_sums, d_outputs = torch.randn(4, 1, 11, 24, generator=generator)
    weight = torch.randn(24, generator=generator)

    def plain(residual, update, weight):
        sums = residual + update
        return sums, sums / (sums.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    def fused(residual, update, weight):
        return triton_layers.add_and_normalize(residual, update, triton_layers.Norm(weight, 0.1), torch.float32)

    def run(function, where):
        leaves = [tensor.to(where).requires_grad_() for tensor in (residual, update, weight)]
        outputs = function(*leaves)
        gradients = torch.autograd.grad(outputs, leaves, [d_sums.to(where), d_outputs.to(where)])
        return [tensor.detach().cpu().double() for tensor in (*outputs, *gradients)]

    torch.testing.assert_close(run(fused, DEVICE), run(plain, torch.float64), rtol=0, atol=1e-5)


def verified(model):
    policy = Policy(model).to(DEVICE)
    with torch.inference_mode(), torch.autocast(NAME, torch.bfloat16):
        verify_fast_path(policy, "policy", probe_batch(list(range(16))).to(DEVICE), Ranks(device=DEVICE), try_fast=True)
    return policy


def _without_gate_gradient(context, d_outputs, backward=triton_layers._SwiGLU.backward):
    d_gate, d_up = backward(context, d_outputs)
    return 0 * d_gate, d_up


def _without_window(module, norms, *inputs, sliding_window, attention=fused_layers._attention, **options):
    return attention(module, norms, *inputs, **options)


@pytest.mark.parametrize(
    ("target", "name", "broken", "reason"),
    [
        (triton_layers._SwiGLU, "backward", staticmethod(_without_gate_gradient), "the gradient of"),
        (triton_layers, "add_adapters_", lambda *_: None, "a decode step differs"),
        (fused_layers, "_attention", _without_window, "the fast path differs"),
        (None, None, None, "ModuleNotFoundError"),
    ],
)
def test_a_wrong_or_missing_kernel_leaves_the_fast_path_unfused(monkeypatch, caplog, target, name, broken, reason):
    if target is None:
        monkeypatch.setitem(sys.modules, triton_layers.__name__, None)
        monkeypatch.delattr(lit_rlhf.kernels, "triton_layers")
    else:
        monkeypatch.setattr(target, name, broken)
    model = uneven(make_model("qwen2", vocab_size=16), LoRA(r=2))
    fuse_layers_on(DEVICE, model)  # An earlier run's result does not count.
    with caplog.at_level(logging.INFO):
        policy = verified(model)
    assert policy.fast and not has_fused_layers(policy.model)
    assert "The policy runs without fused layers" in caplog.text and reason in caplog.text


def test_the_check_draws_no_global_random_number_and_holds_only_for_its_model_and_device():
    model = make_model("qwen3", vocab_size=16, num_hidden_layers=1)
    other = copy.deepcopy(model)
    random_state = torch.get_rng_state()
    policy = verified(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert has_fused_layers(policy.model)
    assert all(weight.grad is None for weight in policy.parameters())
    assert not has_fused_layers(other.to(DEVICE))
    assert not has_fused_layers(policy.model.cpu())


def test_a_run_samples_in_cuda_graphs_and_trains_with_them(monkeypatch, tmp_path):
    for name in ("triton_attention", "triton_head"):  # Other tests run these, and the interpreter is slow.
        monkeypatch.setitem(sys.modules, f"lit_rlhf.kernels.{name}", None)
        monkeypatch.delattr(lit_rlhf.kernels, name, raising=False)
    monkeypatch.setattr("lit_rlhf.generation.builtin.MOST_MERGED", 0)
    model = uneven(make_model("qwen3", vocab_size=16, num_hidden_layers=1), LoRA(r=2))
    module = make_module(GRPO, model)
    (metrics,) = fit(module, **cuda.on_device("bf16-mixed")).metrics
    assert has_fused_layers(module.policy.model.to(DEVICE)) and module.sampler.path == "fast with graphs"
    assert metrics["policy/sampler_gap"] < 0.03


@pytest.mark.parametrize("name", list(counted_work.MODELS))
def test_the_memory_plan_counts_what_they_save_for_backward(name):
    def saved_and_planned(layers):
        model = counted_work.MODELS[name]
        model = replace(model, sizes=model.sizes | {"num_hidden_layers": layers})
        count = counted_work.count_update(model, fused=True, tokens=4000)
        shape = ModelShape.of(counted_work.outline(model))
        planned = shape.activation_bytes(half_precision=True, context=4000, fused=True)
        return torch.tensor([count.saved_bytes / count.tokens, planned])

    saved, planned = (saved_and_planned(2) - saved_and_planned(1)).tolist()
    assert saved == pytest.approx(planned, rel=0.02)


def test_the_memory_plan_expects_no_saving_where_stock_code_runs():
    def savings(family="llama", adapter=None, **settings):
        return ModelShape.of(uneven(make_model(family, **settings), adapter)).fused_savings

    assert savings() == savings(adapter=LoRA(r=2)) > 0
    assert savings(hidden_act="gelu") == savings("mixtral", **_MIXTRAL) == 0
    assert savings(adapter={"r": 2, "target_modules": ["up_proj"], "use_dora": True}) == 0
    failed = make_model()
    fuse_layers_on(None, failed)
    assert ModelShape.of(failed).fused_savings == 0


@pytest.mark.parametrize("adapter", [None, LoRA(r=4)], ids=["full", "lora"])
def test_a_fused_mlp_works_in_tiles(adapter, monkeypatch):
    model = uneven(make_model("qwen3", vocab_size=16, num_hidden_layers=1), adapter)
    policy = fused_policy(model)
    tile_sizes = []

    def noted(gate, up, swiglu=triton_layers.swiglu):
        tile_sizes.append(gate.shape[1])
        return swiglu(gate, up)

    monkeypatch.setattr(triton_layers, "swiglu", noted)
    with policy.checkpointing(tile_tokens=16, offloading_above=0):
        assert_same_tensors(policy_results(policy), stock_results(model))
    assert 8 < max(tile_sizes) <= 16
