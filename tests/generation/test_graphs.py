"""Replayed decode steps. On a CPU, a trace of the operations stands in for a CUDA graph: neither runs any Python."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rlhf import Request, Sampling
from lit_rlhf.generation import sampler as sampler_module
from lit_rlhf.generation.drafts import Drafts
from lit_rlhf.generation.sampler import LocalSampler, PolicyView
from lit_rlhf.strategies.ranks import Ranks
from tests.generation.test_engine import REQUESTS, SAMPLING, TOKENIZER, assert_same_episodes, model_and_episodes, sample
from tests.tiny import EOS, FAST_FAMILIES

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def as_on_a_gpu(no_kernels):
    with torch.no_grad():
        yield


class HostTraffic(TorchDispatchMode):
    """Counts what would make the host wait for a GPU, or copy to it."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select)
        self.count += operation.overloadpacket in (*reads, aten.lift_fresh)
        return operation(*args, **kwargs or {})


class Tracer:
    def __init__(self, device=None):
        self.recorded = 0

    def record(self, run):
        with HostTraffic() as traffic:
            output = run()
        assert traffic.count == 0
        self.recorded += 1
        trace = make_fx(run)()
        return lambda: output.copy_(trace())


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_replays_sample_what_the_general_loop_does(family):
    model, expected = model_and_episodes(family)
    assert_same_episodes(sample(model, recorder=Tracer(), cache_tokens=150, steps_between_looks=3), expected)


def test_long_completions_take_few_recordings():
    model, tracer = model_and_episodes("qwen2")[0], Tracer()
    requests = [Request(prompt_ids=[3, 4, 5], seeds=[0, 1, 2])]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=140), "stop_ids": ()}
    assert_same_episodes(sample(model, recorder=tracer, steps_between_looks=8, **options), sample(model, **options))
    assert tracer.recorded == 3  # for 64, 128 and 140 own tokens


def test_between_two_looks_the_host_neither_reads_nor_sends(monkeypatch):
    counts = []
    monkeypatch.setattr(Drafts, "before_forward", lambda self: counts.append(traffic.count))
    with HostTraffic() as traffic:
        sample(
            model_and_episodes("llama")[0],
            sampling=Sampling(max_new_tokens=9, top_k=5, top_p=0.9),
            steps_between_looks=8,
        )
    assert len(counts) == 9 and len(set(counts[1:])) == 1


class Stale(Tracer):
    def record(self, run):
        output = run()
        return lambda: output


class Refusing(Tracer):
    def record(self, run):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("recorder", [Tracer, Stale, Refusing])
def test_only_replays_that_pass_the_proof_are_used(recorder, monkeypatch):
    monkeypatch.setitem(sampler_module.RECORDERS, "cpu", recorder)
    (model, expected), sampler = model_and_episodes("llama"), LocalSampler(65536)
    sampler.choose_loop(model, [[3, 4, 5], [6]], Ranks(), try_engine=True)
    assert (sampler.loop, sampler.recorder) == (None, Tracer if recorder is Tracer else None)
    assert_same_episodes(sampler.sample(PolicyView(model, TOKENIZER, frozenset([EOS])), REQUESTS, SAMPLING), expected)


def test_a_capture_that_fails_later_loses_no_sample():
    (model, expected), sampler = model_and_episodes("llama"), LocalSampler(65536)
    sampler.loop, sampler.recorder = None, Refusing
    assert_same_episodes(sampler.sample(PolicyView(model, TOKENIZER, frozenset([EOS])), REQUESTS, SAMPLING), expected)
    assert sampler.recorder is None
