"""A mixture of experts in CUDA graphs, on cards with and without a grouped matmul kernel."""

import copy
import sys

import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.integrations import moe

import lit_rlhf.kernels
from lit_rlhf import GRPO, Request, Sampling
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.graphs import graph_backend_for
from lit_rlhf.generation.sequence import Sequences
from tests.cuda.simulated import cuda
from tests.cuda.simulated.device import DEVICE, NAME, state
from tests.families import make_family
from tests.models.common import assert_a_round_has_the_stock_experts
from tests.runs import fit, make_module

cuda.install()


def on_card(monkeypatch, capability, total_bytes):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(cuda, "TOTAL_BYTES", total_bytes)


@pytest.mark.parametrize(
    ("capability", "gigabytes", "dtype", "most_rows"),
    [
        ((9, 0), 80, torch.bfloat16, 512),
        ((9, 0), 80, torch.float16, 16),
        ((8, 0), 80, torch.bfloat16, 16),
        ((12, 0), 32, torch.bfloat16, 0),
    ],
)
def test_the_graphs_of_a_layer_as_wide_as_qwen3_30b(monkeypatch, capability, gigabytes, dtype, most_rows):
    on_card(monkeypatch, capability, gigabytes * 10**9)
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    model.model.embed_tokens.to_empty(device=DEVICE)
    with torch.autocast(NAME, dtype):
        graphs = graph_backend_for(model)
    sizes_with_a_graph = [rows for rows in range(1, 513) if graphs and graphs.padded(rows)]
    assert sizes_with_a_graph == list(range(1, most_rows + 1))


def test_where_grouped_matmul_waits_experts_that_always_use_it_get_no_graph_and_dense_ones_get_all(monkeypatch):
    on_card(monkeypatch, (8, 0), 10**3)
    assert graph_backend_for(make_family("llama4_text").to(DEVICE)).padded(512)
    on_card(monkeypatch, (8, 0), 10**11)
    model = make_family("olmoe")
    model.set_experts_implementation("grouped_mm")
    assert graph_backend_for(model.to(DEVICE)) is None


def test_a_large_batch_is_not_captured_where_transformers_would_copy_its_experts(monkeypatch):
    bytes_per_row = 2 * 3 * 24 * 8 * 4
    on_card(monkeypatch, (8, 0), 50 * 20 * bytes_per_row)  # A fiftieth of this card holds the experts of 20 rows.
    monkeypatch.setattr(moe, "get_device_type", lambda device: "cuda")
    monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cuda", lambda device: (1e3, False))
    monkeypatch.setattr(moe, "is_cuda_stream_capturing", lambda: state.capture is not None)
    monkeypatch.setattr("lit_rlhf.generation.graphs.warm_up", lambda run: None)  # This device's own matmul is a loop.
    captured_rows = []
    copying = moe.batched_mm_experts_forward

    def watched(experts, hidden, *choice):
        if state.capture is not None:
            captured_rows.append(len(hidden))
        return copying(experts, hidden, *choice)

    monkeypatch.setattr(moe, "batched_mm_experts_forward", watched)
    sampler = LocalSampler(4096)
    sampler.uses_graphs = True
    model = make_family("qwen3_moe", num_hidden_layers=1).eval().to(DEVICE)
    for rows in (3, 40):
        with torch.no_grad(), sampler.engine(model, Sequences(Sampling(max_new_tokens=2))) as engine:
            engine.finish([Request(prompt_ids=[3, 4], seeds=list(range(rows)))])
    assert sampler.uses_graphs
    assert captured_rows == [16]


def test_cuda_graphs_record_the_experts_while_the_host_runs_ahead(monkeypatch):
    monkeypatch.setitem(sys.modules, "lit_rlhf.kernels.triton_attention", None)
    monkeypatch.delattr(lit_rlhf.kernels, "triton_attention", raising=False)
    model = make_family("qwen3_moe")
    model.set_experts_implementation("batched_mm")  # This device's grouped matmul is a loop on the host.
    module = make_module(GRPO, copy.deepcopy(model), routing_replay=True, sampling=Sampling(max_new_tokens=14))
    run = fit(module, **cuda.on_device())
    assert module.sampler.path == "fast with graphs"
    assert_a_round_has_the_stock_experts(model, run.rounds[0])
