"""Replayed decode steps. Without the kernels, a CPU replays the very operations that a CUDA graph would hold."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rlhf import Request, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler, PolicyView, for_decoding
from lit_rlhf.generation.cache import States
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.generation.graphs import CpuRecorder, CudaRecorder, Replayed, warm_up
from lit_rlhf.generation.sequence import Sequences
from tests.generation.test_engine import REQUESTS, SAMPLING, TOKENIZER, assert_same_episodes, model_and_episodes, sample
from tests.tiny import EOS, FAST_FAMILIES, make_model

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Counting(CpuRecorder):
    recorded = 0

    def record(self, run, rewind):
        self.recorded += 1
        return super().record(run, rewind)


class HostTraffic(TorchDispatchMode):
    """Counts what would make the host wait for a GPU, or copy to it."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select)
        self.count += operation.overloadpacket in (*reads, aten.lift_fresh)
        return operation(*args, **kwargs or {})


class LikeCuda(Counting):
    padded = CudaRecorder.padded

    def record(self, run, rewind):
        with HostTraffic() as traffic:
            run()
        assert traffic.count == 0
        return super().record(run, rewind)


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_replays_sample_what_the_general_loop_does(family):
    model, expected = model_and_episodes(family)
    for recorder, options in [(Counting(), {}), (LikeCuda(), {"cache_tokens": 150, "steps_per_read": 3})]:
        with torch.inference_mode():
            assert_same_episodes(sample(for_decoding(model), recorder=recorder, **options), expected)
        assert recorder.recorded


@pytest.mark.parametrize(("fixture", "recordings"), [("kernels", 1), ("no_kernels", 3)])
def test_long_completions_take_few_recordings(request, fixture, recordings):
    request.getfixturevalue(fixture)
    model, recorder = model_and_episodes("qwen2")[0], LikeCuda()
    requests = [Request(prompt_ids=[3, 4, 5], seeds=[0, 1, 2])]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=140), "stop_ids": ()}
    assert_same_episodes(sample(model, recorder=recorder, steps_per_read=8, **options), sample(model, **options))
    assert recorder.recorded == recordings  # without a kernel, for 64, 128 and 140 completion tokens


def test_no_recording_outlives_one_that_is_replaced():
    def step(rows, version):
        layout = SimpleNamespace(shape=SimpleNamespace(rows=rows), version=version, copy_=lambda other: None)
        layout.has_the_sizes_of, layout.states = lambda other: other.version == version, States()
        replayed(torch.zeros(rows), layout)
        return recorder.recorded

    replayed = Replayed(lambda tokens, layout: tokens + 1, recorder := Counting())
    assert [step(16, 0), step(32, 0), step(16, 0), step(32, 1), step(16, 0)] == [1, 2, 2, 3, 4]


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("cache_tokens", [1000, 65536])
def test_a_large_batch_is_replayed_as_it_shrinks(cache_tokens):
    model, recorder = model_and_episodes("llama")[0], Counting()
    requests = [Request(prompt_ids=[3 + at] * (1 + at), seeds=list(range(9 * at, 9 * at + 9))) for at in range(9)]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=20), "stop_ids": (EOS, 5)}
    found = sample(model, recorder=recorder, cache_tokens=cache_tokens, **options)
    assert_same_episodes(found, sample(model, LOOPS[0], **options))
    assert 2 <= recorder.recorded <= 4


@pytest.mark.usefixtures("no_kernels")
def test_between_two_reads_of_the_tokens_the_host_neither_reads_nor_sends(monkeypatch):
    counts, sampling = [], Sampling(max_new_tokens=9, top_k=5, top_p=0.9)
    model = model_and_episodes("llama")[0]
    monkeypatch.setattr(Sequences, "before_forward", lambda self: counts.append(traffic.count))
    with HostTraffic() as traffic:
        sample(model, sampling=sampling, steps_per_read=8)
    assert len(counts) == 9 and len(set(counts[1:])) == 1


READS = {
    "item": lambda x: x * x.sum().item(),
    "if": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "mask": lambda x: x[x > 0],
    "where": lambda x: torch.where(x > 0)[0],
    "equal": lambda x: x * torch.equal(x, x),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_a_step_that_reads_its_values_is_not_recorded(name, mode):
    for record in (CpuRecorder().record, warm_up):
        with mode(), pytest.raises(RuntimeError, match="depend on its values"):
            record(lambda: READS[name](torch.ones(3)))


def test_a_warm_up_keeps_no_intermediate():
    def run():
        first = torch.ones(3).exp()
        held, second = weakref.ref(first), first + 1
        del first
        freed.append(held() is None)
        return second

    freed = []
    warm_up(run)
    assert freed == [True]


def test_ranks_meet_as_often_and_replay_together_when_one_has_no_kernels(kernels, request):
    class BesideAnother(Ranks):
        def gather(self, value):
            gathered.append(value)
            return [value, False if isinstance(value, bool) else None]

    counts = []
    for _ in range(2):
        gathered, sampler = [], LocalSampler(65536)
        sampler.choose_loop(model_and_episodes("llama")[0], [[3, 4, 5], [6]], BesideAnother(), try_engine=True)
        counts.append((len(gathered), sampler.loop, sampler.replays))
        request.getfixturevalue("no_kernels")
    assert counts == [(2, None, False)] * 2


class Stale(CpuRecorder):
    def record(self, run, rewind):
        output = run()
        return lambda: output


class Refusing(CpuRecorder):
    def record(self, run, rewind):
        raise RuntimeError("operation not permitted when stream is capturing")


def proven_samples(model, sampler):
    sampler.choose_loop(model, [[3, 4, 5], [6]], Ranks(), try_engine=True)
    assert sampler.loop is None
    return sampler.sample(PolicyView(model, TOKENIZER, frozenset([EOS])), REQUESTS, SAMPLING)


@pytest.mark.parametrize("recorder", [CpuRecorder, Stale, Refusing])
def test_only_replays_that_pass_the_proof_are_used(recorder, monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.builtin.recorder_for", lambda model: recorder())
    (model, expected), sampler = model_and_episodes("llama"), LocalSampler(65536)
    assert_same_episodes(proven_samples(model, sampler), expected)
    assert sampler.replays == (recorder is CpuRecorder)


def test_a_recording_that_fails_later_loses_no_sample(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.builtin.recorder_for", lambda model: Refusing())
    (model, expected), sampler = model_and_episodes("llama"), LocalSampler(65536)
    sampler.loop, sampler.replays = None, True
    assert_same_episodes(sampler.sample(PolicyView(model, TOKENIZER, frozenset([EOS])), REQUESTS, SAMPLING), expected)
    assert not sampler.replays


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"num_local_experts": 3, "intermediate_size": 48, "num_key_value_heads": 2}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
    ids=["experts", "dynamic rotary"],
)
def test_models_that_branch_on_values_keep_the_engine_and_their_samples(family, settings):
    model = make_model(family, vocab_size=16, **settings).eval()
    assert_same_episodes(proven_samples(model, LocalSampler(65536)), sample(model, LOOPS[-1]))
