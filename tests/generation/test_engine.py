"""The engine and every fallback loop sample what a decode without a cache or a batch would."""

import pytest
import torch

from lit_rlhf import Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler, PolicyView, for_decoding
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.generation.sequence import Sequences
from tests.generation.common import (
    REQUESTS,
    SAMPLING,
    TOKENIZER,
    assert_same_episodes,
    inverse_cdf,
    model_and_episodes,
    prompts_and_seeds,
    sample,
    stock_logprobs,
    tokens_in_cache,
)
from tests.models.common import SCALED_HEADS, with_biases
from tests.tiny import EOS, FAST_FAMILIES, make_model

pytestmark = pytest.mark.usefixtures("without_gradients")


def test_the_loop_without_a_cache_inverts_the_models_own_distribution():
    model, episodes = model_and_episodes("llama")
    assert {episode.truncated for episode in episodes} == {True, False}
    for (prompt, seed), episode in zip(prompts_and_seeds(REQUESTS), episodes, strict=True):
        logprobs = stock_logprobs(model, prompt, episode.ids)
        assert episode.ids == inverse_cdf(logprobs, seed)
        assert episode.logprobs == pytest.approx(logprobs[range(len(logprobs)), episode.ids].tolist(), abs=2e-5)
        assert EOS not in episode.ids[:-1]
        if episode.truncated:
            assert len(episode.ids) == 12
        else:
            assert episode.ids[-1] == EOS


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", [*FAST_FAMILIES, *SCALED_HEADS])
@pytest.mark.lengthy
def test_the_engine_samples_what_the_fallback_does(family):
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
    model, uncut_episodes = model_and_episodes("llama")
    longest = max(uncut_episodes, key=lambda episode: len(TOKENIZER.decode(episode.ids)))
    stops = [TOKENIZER.decode(longest.ids[3:6]), "k"]

    def has_stop(ids):
        return any(stop in TOKENIZER.decode(ids) for stop in stops)

    episodes = sample(model, sampling=Sampling(max_new_tokens=12, temperature=0.9, stop=stops), **options)
    for episode, uncut in zip(episodes, uncut_episodes, strict=True):
        ends = [end for end in range(1, len(uncut.ids) + 1) if has_stop(uncut.ids[:end])]
        assert episode.ids == uncut.ids[: min(ends, default=None)]
        assert episode.truncated == (uncut.truncated and not ends)
    assert sum(len(episode.ids) for episode in episodes) < sum(len(episode.ids) for episode in uncut_episodes)


def test_a_prompt_is_read_once_and_finished_rows_leave_the_batch():
    model = make_model(vocab_size=16).eval()
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    episodes = sample(model)
    prompt_tokens = sum(len(request.prompt_ids) for request in REQUESTS)
    assert sum(fed) == prompt_tokens + sum(len(episode.ids) - 1 for episode in episodes)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_the_samplers_replaced_layers_sample_the_same_and_follow_the_model(family):
    model = with_biases(make_model(family, vocab_size=16, hidden_size=256, num_hidden_layers=1, initializer_range=0.03))
    sampler = LocalSampler(65536)
    view = PolicyView(model.eval(), TOKENIZER, frozenset([EOS]))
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
