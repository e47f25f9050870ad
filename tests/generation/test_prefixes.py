"""Agents' calls in the engine: their replies never depend on the cache, and they read little that it has held."""

import random
from functools import partial

import pytest

from lit_rlhf import Sampling
from lit_rlhf.generation import engine as engine_module
from lit_rlhf.generation.adapters import AgentRequest
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.graphs import TracedSteps
from lit_rlhf.generation.prefixes import CallScheduler
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.models.parts import contains_recurrent_layers
from tests.families import make_family, of_kind
from tests.generation.common import (
    STOPS,
    TEMPERATURE,
    TOKENIZER,
    LikeCuda,
    inverse_cdf,
    model_and_episodes,
    stock_logprobs,
)
from tests.generation.test_states import model_of
from tests.models.common import assert_has_the_stock_experts
from tests.models.test_routing import plain_logprobs, replaying
from tests.tiny import make_model

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.prefixes._FIRST_CACHE_TOKENS", 32)
    monkeypatch.setattr("lit_rlhf.generation.prefixes._HEADROOM_TOKENS", 2)


@pytest.fixture
def tokens_read(monkeypatch):
    """A list that gets the number of tokens in each forward pass."""
    counts = []
    run_trunk = engine_module.run_trunk
    monkeypatch.setattr(engine_module, "run_trunk", lambda *given: counts.append(given[1].numel()) or run_trunk(*given))
    return counts


def llama():
    return model_and_episodes("llama")[0]


def engine_for_calls(model, *, cache_tokens=65536, stop_ids=STOPS, max_new_tokens=12, engine=None, **options):
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=options.pop("temperature", TEMPERATURE))
    sequences = Sequences(sampling, TOKENIZER, frozenset(stop_ids), **options)
    scheduler = partial(CallScheduler, sequences=sequences, is_recurrent=contains_recurrent_layers(model))
    return Engine(model, sequences, cache_tokens=cache_tokens, make_scheduler=scheduler, **engine or {})


def text(length, *key):
    return random.Random(str(key)).choices(range(3, 16), k=length)


def call(ids, seed=0, *, episode=0, group=0, max_tokens=8, **options):
    return AgentRequest(prompt_ids=ids, seed=seed, max_tokens=max_tokens, episode=episode, group=group, **options)


def answer(engine, *requests):
    calls = [engine.scheduler.submit(request) for request in requests]
    replies = {}
    while engine.ready:
        replies.update(engine.scheduler.collect(engine.step()))
    return [replies[each] for each in calls]


def busy_agent(episode):
    """Yield lists of parallel calls, and take their replies. It makes every kind of call that an agent can."""
    group = episode // 3
    seeds = iter(range(100 * episode, 100 * episode + 100))

    def ask(ids, **options):
        return call(ids, next(seeds), episode=episode, group=group, **options)

    opening = text([13, 1][group % 2], group)
    (first,) = yield [ask(opening)]
    history = opening + first.ids + text(9, episode)
    _, retry = yield [ask(history, stop_ids=(4, 6)), ask(history, max_tokens=12)]
    history = history + retry.ids
    left, right, _ = yield [ask(history), ask(history + text(6, 1)), ask(history[:9] + text(3, 2), max_tokens=1)]
    (edited,) = yield [ask(history + left.ids[:-1] + text(2, 3))]
    (summary,) = yield [ask(text(7, "summary") + right.ids + edited.ids)]
    yield [ask(history + text(6, 1) + right.ids + summary.ids)]


def run_agents(engine, agents, *, seed=0):
    """Submit each call after a random number of steps, and return every request with its reply."""
    chance = random.Random(seed)
    scheduler = engine.scheduler
    asked = {agent: next(agent) for agent in agents}
    unsent = [request for requests in asked.values() for request in requests]
    replies = {}
    while asked:
        chance.shuffle(unsent)
        while unsent and chance.random() < 0.6:
            scheduler.submit(unsent.pop())
        if engine.ready:
            replies |= {done.request.seed: (done.request, reply) for done, reply in scheduler.collect(engine.step())}
        for agent, requests in list(asked.items()):
            if all(request.seed in replies for request in requests):
                try:
                    asked[agent] = agent.send([replies[request.seed][1] for request in requests])
                    unsent += asked[agent]
                except StopIteration:
                    scheduler.end_episode(requests[0].episode)
                    del asked[agent]
    return list(replies.values())


def assert_the_stock_model_agrees(model, answered):
    for request, reply in answered:
        logprobs = stock_logprobs(model, request.prompt_ids, reply.ids)
        stops = STOPS.union(request.stop_ids)
        assert reply.ids == inverse_cdf(logprobs, request.seed)
        assert stops.isdisjoint(reply.ids[:-1])
        assert reply.truncated == (reply.ids[-1] not in stops)
        assert len(reply.ids) == request.max_tokens if reply.truncated else len(reply.ids) <= request.max_tokens
        assert reply.logprobs == pytest.approx(logprobs[range(len(reply.ids)), reply.ids].tolist(), abs=2e-5)


def used_pages(engine):
    return engine.cache.pages - engine.cache.free_pages


SETTINGS = {
    "roomy": {},
    "evicted": {"cache_tokens": 120},
    "past its budget": {"cache_tokens": 8},
    "few rows": {"engine": {"max_rows": 2}},
    "as on a GPU": {"cache_tokens": 160, "engine": {"steps_per_read": 4, "graphs": TracedSteps()}},
}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("family", ["llama", of_kind("hybrid")[0]])
def test_replies_are_those_of_the_stock_model_whatever_was_cached(family, settings):
    model = llama() if family == "llama" else model_of(family)
    engine = engine_for_calls(model, **SETTINGS[settings])
    answered = run_agents(engine, [busy_agent(episode) for episode in range(1, 4)], seed=len(settings))
    assert len(answered) == 27
    assert_the_stock_model_agrees(model, answered)
    assert not engine.graphed_step.failure
    assert used_pages(engine) <= 3 + 1  # Only the groups' first prompts are left.
    if settings in ("evicted", "as on a GPU"):
        assert engine.cache.pages * engine.cache.page_tokens <= SETTINGS[settings]["cache_tokens"]
    if settings == "few rows" and family != "llama":
        assert engine.states.slots <= 2


@pytest.mark.parametrize("family", ["mistral", of_kind("recurrent")[0]])
def test_a_sliding_window_and_a_model_without_attention_agree_too(family):
    model = make_model(family, vocab_size=16, sliding_window=6) if family == "mistral" else model_of(family)
    assert_the_stock_model_agrees(model, run_agents(engine_for_calls(model), [busy_agent(0), busy_agent(1)]))


@pytest.mark.parametrize("family", ["llama", of_kind("hybrid")[0]])
def test_a_chain_of_calls_reads_each_token_once_and_a_group_reads_its_prompt_once(family, tokens_read):
    engine = engine_for_calls(llama() if family == "llama" else model_of(family))
    opening = text(30)
    distinct = len(opening) - 1
    for episode in range(3):  # Each begins after the one before it has ended.
        history = opening
        for turn in range(3):
            (reply,) = answer(engine, call(history, 10 * episode + turn, episode=episode))
            history = history + reply.ids + text(5, turn)
        distinct += len(history) - len(opening) - 5
        engine.scheduler.end_episode(episode)
    assert sum(tokens_read) == distinct


def test_calls_that_arrive_together_share_their_prompt_or_its_start(tokens_read):
    engine = engine_for_calls(llama())
    instructions = text(40)
    requests = [call([*instructions, 3, 4], seed, episode=seed, max_tokens=1) for seed in range(4)]
    requests.append(call([*instructions, 7, 8, 9], 4, max_tokens=1))
    assert_the_stock_model_agrees(llama(), zip(requests, answer(engine, *requests), strict=True))
    assert sum(tokens_read) == 41 + 4 + 3


def test_a_retry_and_a_sub_agent_read_only_what_is_new_and_the_first_branch_stays_cached(tokens_read):
    engine = engine_for_calls(llama(), stop_ids=())
    (first,) = answer(engine, call(text(10)))
    history = text(10) + first.ids + text(30, 1)
    (second,) = answer(engine, call(history, 1))
    for context, new_tokens in [(history, 1), ([*history[:-10], 2, 2, 2], 3), ([*history, *second.ids, 3], 2)]:
        tokens_read.clear()
        answer(engine, call(context, 2, max_tokens=1))
        assert sum(tokens_read) == new_tokens


def test_a_short_cache_evicts_the_episodes_that_began_last(tokens_read):
    engine = engine_for_calls(llama(), cache_tokens=80, stop_ids=())
    openings = [call(text(17, episode), episode=episode, group=episode) for episode in range(3)]
    replies = [answer(engine, request)[0] for request in openings]
    answer(engine, call(text(17, 3), episode=3, group=3))
    tokens_read.clear()
    answer(engine, call(openings[0].prompt_ids + replies[0].ids, max_tokens=1))
    assert sum(tokens_read) == 1


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("length", [1, 9])
def test_a_cancelled_call_frees_its_pages_and_leaves_its_group_alone(steps, length):
    engine = engine_for_calls(llama(), stop_ids=())
    other = call(text(length), 1, episode=1)
    cancelled = engine.scheduler.submit(call(text(length)))
    kept = engine.scheduler.submit(other)
    for _ in range(steps):
        assert not engine.scheduler.collect(engine.step())
    engine.scheduler.cancel(cancelled)
    replies = []
    while engine.ready:
        replies += engine.scheduler.collect(engine.step())
    assert replies == [(kept, replies[0][1])]
    assert replies[0][1].ids == answer(engine_for_calls(llama(), stop_ids=()), other)[0].ids
    engine.scheduler.end_episode(1)
    assert used_pages(engine) == engine.cache.pages_for(length - 1)


def test_a_stop_string_ends_only_its_own_call_and_not_from_the_context():
    engine = engine_for_calls(llama(), stop_ids=())
    (free,) = answer(engine, call(text(9), 3))
    stop = TOKENIZER.decode(free.ids[3:5])
    from_the_context = TOKENIZER.decode([text(9)[-1], free.ids[0]])
    stopped, other = answer(engine, call(text(9), 3, stop=(stop, from_the_context)), call(text(9), 3))
    assert (stopped.ids, stopped.truncated) == (free.ids[:5], False)
    assert (other.ids, other.truncated) == (free.ids, True)


@pytest.mark.usefixtures("kernels")
def test_a_context_far_past_max_new_tokens_needs_few_copies_of_the_cache_and_few_graphs(monkeypatch):
    model = make_model("llama", vocab_size=16, max_position_embeddings=1024).eval()
    graphs = LikeCuda()
    engine = engine_for_calls(model, max_new_tokens=3, engine={"graphs": graphs})
    sizes = set()
    history = text(2)
    for turn in range(40):
        request = call(history, turn, max_tokens=3)
        (reply,) = answer(engine, request)
        history = history + reply.ids + text(12, turn)
        sizes.add(engine.cache.pages)
    assert_the_stock_model_agrees(model, [(request, reply)])
    assert len(sizes) <= 4
    assert graphs.captures <= 10


@pytest.mark.usefixtures("kernels")
def test_calls_that_arrive_one_by_one_share_one_graph(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.prefixes._FIRST_CACHE_TOKENS", 4096)
    graphs = LikeCuda()
    engine = engine_for_calls(llama(), max_new_tokens=40, stop_ids=(), engine={"graphs": graphs})
    for episode in range(15):
        engine.scheduler.submit(
            call(text(9, episode // 5), episode, episode=episode, group=episode // 5, max_tokens=40)
        )
        for _ in range(2):
            assert not engine.scheduler.collect(engine.step())
    assert graphs.captures == 1


@pytest.mark.parametrize("settings", ["roomy", "as on a GPU"])
def test_every_reply_has_the_experts_of_its_whole_context(settings):
    model = make_family("qwen3_moe").eval()
    engine = engine_for_calls(model, routers=replaying(model).routers, **SETTINGS[settings])
    for request, reply in run_agents(engine, [busy_agent(episode) for episode in range(1, 4)]):
        assert_has_the_stock_experts(model, request.prompt_ids, reply)


def test_a_token_that_is_read_again_keeps_the_experts_that_it_was_sampled_with(tokens_read):
    model = make_family("qwen3_moe", norm_topk_prob=True).eval()
    engine = engine_for_calls(model, routers=replaying(model).routers, cache_tokens=32, stop_ids=(), temperature=1.0)

    def reverse_the_routers():  # This stands for another rounding.
        for layer in model.model.layers:
            layer.mlp.gate.weight.data.neg_()

    reverse_the_routers()
    (first,) = answer(engine, call(text(5)))
    reverse_the_routers()
    answer(engine, call(text(20, 1), episode=1, group=1))
    history = text(5) + first.ids + text(3, 2)
    tokens_read.clear()
    (second,) = answer(engine, call(history, 1))
    assert sum(tokens_read) == len(history) + 7
    assert second.experts[: len(first.experts)].tolist() == first.experts.tolist()
    expected = plain_logprobs(model, history, second.ids, second.experts)
    assert second.logprobs == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_call_copies_no_token_whose_experts_the_host_has_not_read_yet():
    model = make_family("qwen3_moe").eval()
    engine = engine_for_calls(model, routers=replaying(model).routers, stop_ids=(), engine={"steps_per_read": 4})
    engine.scheduler.submit(call(text(9)))
    for _ in range(2):  # These read its prompt, and launch its first decode steps.
        engine.scheduler.collect(engine.step())
    (reply,) = answer(engine, call([*text(9), 3, 4], 1))
    assert_has_the_stock_experts(model, [*text(9), 3, 4], reply)
