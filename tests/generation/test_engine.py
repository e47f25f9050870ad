"""Every loop samples what a decode without cache or batch would."""

import functools

import numpy as np
import pytest
import torch

from lit_rlhf import Request, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler, PolicyView, for_decoding
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.fallback import LOOPS, run_loop
from lit_rlhf.generation.sequence import Sequences
from tests.models.common import SCALED_HEADS, eager, with_biases
from tests.tiny import EOS, FAST_FAMILIES, LETTERS, make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("without_gradients")

TOKENIZER = make_tokenizer(LETTERS)
SAMPLING = Sampling(max_new_tokens=12, temperature=0.9)
REQUESTS = [
    Request(prompt_ids=[3 + (5 * at + slot) % 13 for at in range(length)], seeds=[10 * slot + at for at in range(size)])
    for slot, (length, size) in enumerate([(4, 3), (11, 4), (1, 2), (4, 1), (8, 3)])
]


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def sample(model, loop=None, *, requests=REQUESTS, sampling=SAMPLING, stop_ids=(EOS,), cache_tokens=65536, **options):
    sequences = Sequences(sampling, TOKENIZER, frozenset(stop_ids))
    if loop is None:
        Engine(model, sequences, cache_tokens=cache_tokens, **options).finish(requests)
    else:
        queued = [sequence for request in requests for sequence in sequences.start(request)]
        run_loop(model, sequences, queued, loop, cache_tokens=cache_tokens)
    return sequences.episodes()


def tokens_in_cache(engine):
    return engine.cache.layers[0][0].shape[1]


def assert_same_episodes(found, expected):
    assert [(e.ids, e.chosen, e.truncated) for e in found] == [(e.ids, e.chosen, e.truncated) for e in expected]
    for one, other in zip(found, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=2e-5)


@functools.cache
def model_and_episodes(family):
    model = eager(with_biases(make_model(family, vocab_size=16, **SCALED_HEADS.get(family, {}))))
    return model, sample(model, LOOPS[-1])


def test_the_plainest_loop_inverts_the_models_own_distribution():
    model, episodes = model_and_episodes("llama")
    rows = [(request.prompt_ids, seed) for request in REQUESTS for seed in request.seeds]
    assert {episode.truncated for episode in episodes} == {True, False}
    for (prompt, seed), episode in zip(rows, episodes, strict=True):
        table = (model(torch.tensor([prompt + episode.ids])).logits[0, len(prompt) - 1 : -1] / 0.9).log_softmax(-1)
        uniforms = torch.from_numpy(np.random.default_rng(seed).random(len(table), dtype=np.float32))
        assert episode.ids == (table.exp().cumsum(-1) <= uniforms[:, None]).sum(-1).tolist()
        assert episode.logprobs == pytest.approx(table[range(len(table)), episode.ids].tolist(), abs=2e-5)
        assert EOS not in episode.ids[:-1]
        assert len(episode.ids) == 12 if episode.truncated else episode.ids[-1] == EOS


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", [*FAST_FAMILIES, *SCALED_HEADS])
@pytest.mark.lengthy
def test_the_engine_samples_what_the_general_loop_does(family):
    model, expected = model_and_episodes(family)
    assert_same_episodes(sample(model), expected)
    assert_same_episodes(sample(model, cache_tokens=120, steps_per_read=3), expected)


@pytest.mark.parametrize("cache_tokens", [1, 50, 90, 200])
@pytest.mark.parametrize("steps_per_read", [1, 8])
def test_the_budget_and_the_steps_per_read_change_no_sample(cache_tokens, steps_per_read):
    model, expected = model_and_episodes("qwen2")
    assert_same_episodes(sample(model, cache_tokens=cache_tokens, steps_per_read=steps_per_read), expected)


@pytest.mark.parametrize("cache_tokens", [50, 90, 200])
def test_the_cache_stays_within_its_budget(cache_tokens):
    sequences = Sequences(SAMPLING, TOKENIZER, frozenset([EOS]))
    engine = Engine(model_and_episodes("llama")[0], sequences, cache_tokens=cache_tokens)
    engine.finish(REQUESTS)
    assert tokens_in_cache(engine) <= cache_tokens


@pytest.mark.parametrize("loop", LOOPS[:-1], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_the_cached_loops_sample_the_same(family, loop):
    model, expected = model_and_episodes(family)
    assert_same_episodes(sample(model, loop, cache_tokens=400), expected)


def test_a_completion_does_not_depend_on_the_other_requests():
    model, expected = model_and_episodes("gpt2")
    assert_same_episodes(sample(model, requests=REQUESTS[:0:-3]), expected[-3:] + expected[3:7])


@pytest.mark.usefixtures("with_and_without_kernels")
def test_caches_grow_past_their_first_block():
    model = model_and_episodes("gemma2")[0]
    options = {"requests": REQUESTS[1:2], "sampling": Sampling(max_new_tokens=45), "stop_ids": ()}
    assert_same_episodes(sample(model, steps_per_read=4, **options), sample(model, LOOPS[0], **options))


@pytest.mark.parametrize("options", [{}, {"steps_per_read": 5}, {"loop": LOOPS[0]}], ids=str)
def test_stop_strings_cut_a_completion_where_they_first_end(options):
    model, free = model_and_episodes("llama")
    texts = [TOKENIZER.decode(episode.ids) for episode in free]
    longest = max(texts, key=len)
    stops = [TOKENIZER.decode(free[texts.index(longest)].ids[3:6]), "k"]
    found = sample(model, sampling=Sampling(max_new_tokens=12, temperature=0.9, stop=stops), **options)
    for episode, whole in zip(found, free, strict=True):
        ends = [n for n in range(1, len(whole.ids) + 1) if any(s in TOKENIZER.decode(whole.ids[:n]) for s in stops)]
        assert episode.ids == whole.ids[: min(ends, default=None)]
        assert episode.truncated == (whole.truncated and not ends)
    assert sum(len(e.ids) for e in found) < sum(len(e.ids) for e in free)


def test_a_prompt_is_read_once_and_finished_rows_leave_the_batch():
    model, fed = make_model(vocab_size=16).eval(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    episodes = sample(model)
    assert sum(fed) == sum(len(r.prompt_ids) for r in REQUESTS) + sum(len(e.ids) - 1 for e in episodes)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_the_samplers_replaced_layers_sample_the_same_and_follow_the_model(family):
    model = with_biases(make_model(family, vocab_size=16, hidden_size=256, num_hidden_layers=1, initializer_range=0.03))
    sampler, view = LocalSampler(65536), PolicyView(model.eval(), TOKENIZER, frozenset([EOS]))
    sampler.choose_loop(model, [[3, 4, 5], [6]], Ranks(), try_engine=True)
    assert sampler.loop is None
    assert any("forward" in vars(layer) for layer in for_decoding(model).modules())
    for _ in range(2):
        assert_same_episodes(sampler.sample(view, REQUESTS, SAMPLING), sample(model, LOOPS[0]))
        for parameter in model.parameters():
            parameter.mul_(1.2)
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_sampling_under_autocast_leaves_the_weights_in_fp32():
    model = make_model("gpt2", vocab_size=16)
    with torch.autocast("cpu", torch.bfloat16):
        assert for_decoding(model).lm_head.weight.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
