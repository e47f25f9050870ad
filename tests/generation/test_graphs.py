"""Decode steps as graphs. Without the kernels, a CPU traces the same operations that a CUDA graph would hold."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from lit_rlhf import Request, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler, PolicyView, for_decoding
from lit_rlhf.generation.cache import States
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.generation.graphs import GraphedStep, TracedSteps, warm_up
from lit_rlhf.generation.sequence import Sequences
from tests.generation.common import (
    REQUESTS,
    SAMPLING,
    TOKENIZER,
    Counting,
    HostTraffic,
    LikeCuda,
    Refusing,
    assert_same_episodes,
    model_and_episodes,
    sample,
)
from tests.tiny import EOS, FAST_FAMILIES, make_model

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_traced_steps_sample_what_the_fallback_does(family):
    model, expected = model_and_episodes(family)
    for graphs, options in [(Counting(), {}), (LikeCuda(), {"cache_tokens": 150, "steps_per_read": 3})]:
        with torch.inference_mode():
            assert_same_episodes(sample(for_decoding(model), graphs=graphs, **options), expected)
        assert graphs.captures


@pytest.mark.parametrize(("fixture", "captures"), [("kernels", 1), ("no_kernels", 3)])
def test_long_completions_take_few_graphs(request, fixture, captures):
    request.getfixturevalue(fixture)
    model = model_and_episodes("qwen2")[0]
    graphs = LikeCuda()
    requests = [Request(prompt_ids=[3, 4, 5], seeds=[0, 1, 2])]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=140), "stop_ids": ()}
    assert_same_episodes(sample(model, graphs=graphs, steps_per_read=8, **options), sample(model, **options))
    assert graphs.captures == captures  # Without a kernel, they are for 64, 128 and 140 completion tokens.


def test_no_graph_outlives_one_that_is_replaced():
    graphs = Counting()
    graphed_step = GraphedStep(lambda tokens, layout: tokens + 1, graphs)

    def captures_after_step(rows, version):
        layout = SimpleNamespace(
            shape=SimpleNamespace(rows=rows),
            states=States(),
            version=version,
            copy_=lambda other: None,
            has_the_sizes_of=lambda other: other.version == version,
        )
        graphed_step(torch.zeros(rows), layout)
        return graphs.captures

    steps = [(16, 0), (32, 0), (16, 0), (32, 1), (16, 0)]
    assert [captures_after_step(rows, version) for rows, version in steps] == [1, 2, 2, 3, 4]


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("cache_tokens", [1000, 65536])
def test_a_large_batch_runs_as_graphs_as_it_shrinks(cache_tokens):
    model = model_and_episodes("llama")[0]
    graphs = Counting()
    requests = [
        Request(prompt_ids=[3 + group] * (1 + group), seeds=list(range(9 * group, 9 * group + 9))) for group in range(9)
    ]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=20), "stop_ids": (EOS, 5)}
    episodes = sample(model, graphs=graphs, cache_tokens=cache_tokens, **options)
    assert_same_episodes(episodes, sample(model, LOOPS[0], **options))
    assert 2 <= graphs.captures <= 4


@pytest.mark.usefixtures("no_kernels")
def test_between_two_reads_of_the_tokens_the_host_neither_reads_nor_sends(monkeypatch):
    counts = []
    sampling = Sampling(max_new_tokens=9, top_k=5, top_p=0.9)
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
def test_a_step_that_reads_its_values_is_not_captured(name, mode):
    for capture in (TracedSteps().capture, warm_up):
        with mode(), pytest.raises(RuntimeError, match="depend on its values"):
            capture(lambda: READS[name](torch.ones(3)))


def test_a_warm_up_keeps_no_intermediate():
    def run():
        first = torch.ones(3).exp()
        held = weakref.ref(first)
        second = first + 1
        del first
        freed.append(held() is None)
        return second

    freed = []
    warm_up(run)
    assert freed == [True]


def test_ranks_meet_as_often_and_agree_on_graphs_when_one_has_no_kernels(kernels, request):
    class BesideAnother(Ranks):
        """The other rank passes every check, but does not support graphs."""

        def gather(self, value):
            gathered.append(value)
            if isinstance(value, bool):
                return [value, False]
            return [value, None]

    counts = []
    for _ in range(2):
        gathered = []
        sampler = LocalSampler(65536)
        sampler.choose_loop(model_and_episodes("llama")[0], [[3, 4, 5], [6]], BesideAnother(), try_engine=True)
        counts.append((len(gathered), sampler.loop, sampler.uses_graphs))
        request.getfixturevalue("no_kernels")
    assert counts == [(2, None, False)] * 2


class Stale(TracedSteps):
    """Returns the first step's output for every later step."""

    def capture(self, run, restore):
        output = run()
        return lambda: output


def verified_samples(model, sampler):
    """Run the start-up check, which the engine must pass, and then sample."""
    sampler.choose_loop(model, [[3, 4, 5], [6]], Ranks(), try_engine=True)
    assert sampler.loop is None
    return sampler.sample(PolicyView(model, TOKENIZER, frozenset([EOS])), REQUESTS, SAMPLING)


@pytest.mark.parametrize("backend", [TracedSteps, Stale, Refusing])
def test_only_graphs_that_pass_the_start_up_check_are_used(backend, monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.builtin.graph_backend_for", lambda model: backend())
    (model, expected) = model_and_episodes("llama")
    sampler = LocalSampler(65536)
    assert_same_episodes(verified_samples(model, sampler), expected)
    assert sampler.uses_graphs == (backend is TracedSteps)


def test_a_capture_that_fails_later_loses_no_sample(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.builtin.graph_backend_for", lambda model: Refusing())
    (model, expected) = model_and_episodes("llama")
    sampler = LocalSampler(65536)
    sampler.loop = None
    sampler.uses_graphs = True
    assert_same_episodes(sampler.sample(PolicyView(model, TOKENIZER, frozenset([EOS])), REQUESTS, SAMPLING), expected)
    assert not sampler.uses_graphs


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
    assert_same_episodes(verified_samples(model, LocalSampler(65536)), sample(model, LOOPS[-1]))
