"""How the sampler reads long prompts, replies and preempted sequences."""

import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import varlen as torch_varlen

from lit_rlhf import Experience
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation import layouts
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.cache import KVCache, States
from lit_rlhf.generation.layouts import Extend, Prefill
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.models import varlen
from lit_rlhf.models.packing import WITHOUT_CUDNN, Packing
from tests.generation.common import (
    REQUESTS,
    assert_the_stock_model_agrees,
    make_engine,
    model_and_episodes,
    run_episodes,
)
from tests.memory.counting import TensorBytes
from tests.models.test_packing import CPU, LAYERS, LONG, SMALL_PEAK, long_inputs
from tests.models.test_varlen import stand_in
from tests.runs import fit, make_module
from tests.tiny import make_model

FEW = REQUESTS[1:3]
cudnn_is_enabled = torch.backends.cuda.cudnn_sdp_enabled


def paged(cache, prompt_tokens, tokens, cached=0):
    """Return a sequence that has its pages in the cache."""
    counts = [cache.pages_for(prompt_tokens), cache.pages_for(tokens)]
    cache.grow(cache.pages + sum(counts))
    return Sequence([1] * prompt_tokens, np.empty(0), *map(cache.take, counts), ids=[2] * tokens, cached=cached)


@pytest.mark.usefixtures("no_kernels", "without_gradients")
@pytest.mark.parametrize("is_prompt", [False, True], ids=["preempted", "prompt"])
@pytest.mark.parametrize(("kind", "value_width"), [*((kind, 8) for kind in LAYERS), ("plain", 4)])
def test_memory_does_not_grow_with_the_square_of_a_sequence(kind, value_width, is_prompt):
    cache = KVCache()
    if is_prompt:
        sequence = paged(cache, LONG, 0)
        layout = Prefill(cache, [sequence], Packing(Experience.from_ids([sequence.prompt], [[[0]]]), CPU))
    else:
        layout = Extend(cache, States(), [paged(cache, 100, LONG)], None, CPU)
    with FakeTensorMode(allow_non_fake_inputs=True), TensorBytes() as memory:
        output = layout.attend(*long_inputs(LAYERS[kind], LONG, value_width))
    assert output.shape == (1, LONG, 1, value_width)
    assert memory.peak < SMALL_PEAK


@pytest.fixture
def kernel(monkeypatch, no_kernels):
    """Put a stand-in for the variable-length kernel on the CPU, in fp32."""
    kernel = Mock(side_effect=stand_in)
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    monkeypatch.setattr(varlen, "DTYPES", [torch.float32])
    monkeypatch.setattr(varlen, "VERIFIED_DEVICES", {CPU})
    return kernel


@pytest.mark.parametrize(("limit", "keys_per_call"), [(2**15, [45 + 13 + 9]), (22, [45, 13 + 9])])
def test_replies_share_a_call_while_the_copy_of_their_keys_is_small(monkeypatch, kernel, limit, keys_per_call):
    monkeypatch.setattr(layouts, "_MAX_COPIED_KEYS", limit)
    cache = KVCache()
    batch = [paged(cache, 5, 40, cached=37), paged(cache, 3, 10), paged(cache, 1, 8, cached=6)]
    inputs = torch.zeros(3, 1, 2, 3 + 10 + 2, 8)
    Extend(cache, States(), batch, None, CPU).attend(*inputs, LAYERS["plain"])
    assert [len(call.args[1]) for call in kernel.call_args_list] == keys_per_call


@pytest.mark.usefixtures("without_gradients")
@pytest.mark.parametrize(("family", "limit"), [("qwen2", 2**15), ("mistral", 40)])
def test_turns_through_the_variable_length_kernel_are_the_stock_models(monkeypatch, kernel, family, limit):
    model = model_and_episodes(family)[0]
    monkeypatch.setattr(layouts, "_MAX_COPIED_KEYS", limit)
    monkeypatch.setattr(layouts.Block, "attend", None)
    assert_the_stock_model_agrees(model, run_episodes(make_engine(model), FEW, eagerness=0.3), FEW)


@pytest.mark.usefixtures("without_gradients")
@pytest.mark.parametrize("is_right", [True, False])
def test_the_start_up_check_reads_a_reply_through_the_kernel(kernel, is_right):
    kernel.side_effect = lambda *arguments, **options: stand_in(*arguments, from_the_end=is_right, **options)
    sampler = LocalSampler(cache_tokens=None)
    sampler.choose_loop(make_model("qwen2", vocab_size=16).eval(), [[3, 4, 5], [6, 7]], Ranks(), try_engine=True)
    assert (sampler.loop is None) == is_right


@pytest.fixture
def cudnn_in_each_call(monkeypatch):
    """Return a list that notes, for each call of torch's attention, whether it could have chosen cuDNN."""
    seen = []
    attention = F.scaled_dot_product_attention

    def noting(*arguments, **options):
        seen.append(cudnn_is_enabled())
        return attention(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    return seen


@pytest.mark.usefixtures("no_kernels", "without_gradients")
def test_the_engine_never_lets_torch_choose_cudnn(cudnn_in_each_call):
    run_episodes(make_engine(), FEW)
    assert set(cudnn_in_each_call) == {False}
    assert cudnn_is_enabled()


def test_the_fallback_does_not_either_in_a_run_or_after_it(cudnn_in_each_call):
    module = make_module(fast_path=False)
    fit(module)
    assert cudnn_is_enabled()
    calls_in_the_run = len(cudnn_in_each_call)
    module.generate(["a"])
    assert 0 < calls_in_the_run < len(cudnn_in_each_call)
    assert set(cudnn_in_each_call) == {False}


def test_cudnn_stays_off_until_the_last_thread_is_done():
    has_entered = threading.Event()
    may_leave = threading.Event()

    def other_pass():
        with WITHOUT_CUDNN:
            has_entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=other_pass)
    with WITHOUT_CUDNN:
        thread.start()
        assert has_entered.wait(10)
    while_it_runs = cudnn_is_enabled()
    may_leave.set()
    thread.join()
    assert (while_it_runs, cudnn_is_enabled()) == (False, True)


@pytest.mark.parametrize("chosen", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION])
def test_a_users_choice_of_kernel_is_kept(chosen):
    def switches():
        return [
            getattr(torch.backends.cuda, f"{name}_sdp_enabled")()
            for name in ("cudnn", "flash", "mem_efficient", "math")
        ]

    with sdpa_kernel(chosen):
        before = switches()
        with WITHOUT_CUDNN:
            assert switches() == before
        assert switches() == before
