"""Episodes that pause, take a reply and go on."""

import pytest
import torch

from lit_rlhf import Request, Sampling, UsageError
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.sequence import Sequences
from tests.generation.common import (
    LONG,
    REQUESTS,
    SAMPLING,
    STOPS,
    TOKENIZER,
    Counting,
    LikeCuda,
    Refusing,
    assert_same_episodes,
    assert_the_stock_model_agrees,
    make_engine,
    model_and_episodes,
    run_episodes,
    stock_logprobs,
    tokens_in_cache,
)
from tests.models.common import SCALED_HEADS
from tests.tiny import FAST_FAMILIES, make_model

pytestmark = pytest.mark.usefixtures("without_gradients")

FEW = REQUESTS[1:3]  # One prompt is longer than a window, and the other is a single token.


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", [*FAST_FAMILIES, *SCALED_HEADS])
@pytest.mark.lengthy
def test_three_turns_are_what_the_stock_model_gives_on_the_joined_ids(family):
    model = model_and_episodes(family)[0]
    episodes = run_episodes(make_engine(model), FEW, eagerness=0.3)
    assert_the_stock_model_agrees(model, episodes, FEW)
    assert sum(episode.chosen is not None for episode in episodes) > len(episodes) / 2
    assert_same_episodes(
        run_episodes(make_engine(model, graphs=LikeCuda(), steps_per_read=3), FEW, eagerness=0.2), episodes
    )


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize(
    ("make_graphs", "cache_tokens", "steps_per_read", "timing"),
    [
        (lambda: None, 65536, 8, {"eagerness": 0.03}),
        (lambda: None, 330, 1, {"add_late": True}),
        (Counting, 65536, 1, {"eagerness": 0.03, "add_late": True}),
        (LikeCuda, 330, 5, {"eagerness": 0.1, "add_late": True}),
        (Counting, 1, 2, {"eagerness": 0.5}),
    ],
)
@pytest.mark.lengthy
def test_episodes_do_not_depend_on_when_requests_and_replies_come(make_graphs, cache_tokens, steps_per_read, timing):
    model = model_and_episodes("qwen2")[0]
    engine = make_engine(model, cache_tokens=cache_tokens, steps_per_read=steps_per_read, graphs=make_graphs())
    assert_the_stock_model_agrees(model, run_episodes(engine, **timing))


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("room", [1, 2, 9])
def test_max_new_tokens_bounds_turns_and_replies_together(room):
    model = model_and_episodes("gpt2")[0]
    engine = make_engine(model, Sampling(max_new_tokens=room, temperature=0.9), graphs=LikeCuda(), steps_per_read=8)
    episodes = run_episodes(engine, eagerness=0.2)
    assert_the_stock_model_agrees(model, episodes, room=room)
    assert max(len(episode.ids) for episode in episodes) == room


def test_no_token_goes_through_the_model_twice():
    model = make_model(vocab_size=16).eval()
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    episodes = run_episodes(make_engine(model), eagerness=0.2, add_late=True)
    prompt_tokens = sum(len(request.prompt_ids) for request in REQUESTS)
    assert sum(fed) == prompt_tokens + sum(len(episode.ids) - 1 for episode in episodes)


def test_pauses_cost_no_new_graph():
    graphs = LikeCuda()
    engine = make_engine(stops=frozenset(range(8)), graphs=graphs)
    for request in REQUESTS:
        engine.add(request)
    paused = []
    for step in range(30):
        paused += engine.step()
        while paused and (step % 4 == 0 or not engine.ready):
            engine.extend(paused.pop(), [3])
    assert graphs.captures == 1


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("cache_tokens", [65536, 260])
def test_ever_longer_prompts_join_running_sequences_within_the_budget(cache_tokens):
    model = model_and_episodes("mistral")[0]
    sizes = []
    requests = [
        Request(prompt_ids=[3 + position % 13 for position in range(length)], seeds=[length, length + 1])
        for length in (1, 3, 20, 45, 90, 2)
    ]
    engine = make_engine(model, cache_tokens=cache_tokens, graphs=Counting())
    options = {"eagerness": 0.3, "add_late": True, "after_step": lambda: sizes.append(tokens_in_cache(engine))}
    assert_the_stock_model_agrees(model, run_episodes(engine, requests, **options), requests)
    assert max(sizes) <= cache_tokens


def test_a_step_is_captured_again_when_a_late_request_has_moved_the_cache():
    def episodes(graphs):
        engine = make_engine(stops=frozenset(), graphs=graphs)
        engine.finish([REQUESTS[1], REQUESTS[3]])
        engine.finish([REQUESTS[1], REQUESTS[1]])  # These are more rows, in a step of the same padded shape.
        return engine._sequences.episodes()

    graphs = Counting()
    assert_same_episodes(episodes(graphs), episodes(None))
    assert graphs.captures == 2


def test_a_late_request_runs_beside_the_first():
    engine = make_engine(stops=frozenset())
    first = engine.add(REQUESTS[2])
    engine.step()
    engine.step()
    second = engine.add(REQUESTS[1])
    engine.step()
    engine.step()
    assert [len(sequence.ids) for sequence in first + second] == [3, 3, 2, 2, 2, 2]


def test_many_long_replies_are_read_over_several_steps(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.scheduler.PREFILL_TOKENS", 5)
    engine = make_engine(stops=frozenset(range(16)))
    group = engine.add(REQUESTS[0])
    for sequence in engine.step():
        engine.extend(sequence, [3, 4, 6])
    assert [engine.step(), engine.step()] == [group[:2], group[2:]]


def test_a_stop_string_counts_only_within_the_turn_being_sampled():
    model = model_and_episodes("llama")[0]
    request = Request(prompt_ids=[3, 4], seeds=[1])
    without_strings = make_engine(model, stops=frozenset(range(16)))
    (sequence,) = without_strings.add(request)
    without_strings.extend(*without_strings.step(), sequence.ids * 2)
    without_strings.step()
    first, *_, last = (TOKENIZER.decode([token]) for token in sequence.ids)
    assert first != last

    engine = make_engine(model, Sampling(max_new_tokens=48, temperature=0.9, stop=[first, first + last]), frozenset())
    (stopping,) = engine.add(request)
    engine.extend(*engine.step(), stopping.ids * 2)
    assert engine.step() == [] and stopping.ids == sequence.ids


def test_paused_sequences_that_fill_the_cache_hold_up_the_queue_until_they_are_released():
    engine = make_engine(sampling=Sampling(max_new_tokens=4), stops=frozenset(range(16)), cache_tokens=1)
    (first,), (second,) = (engine.add(Request(prompt_ids=[3, 4], seeds=[seed])) for seed in (0, 1))
    assert engine.step() == [first] and not engine.ready
    with pytest.raises(UsageError, match="nothing to run.*extend or release"):
        engine.step()
    engine.extend(first, [6])
    assert engine.ready and engine.step() == [first]
    engine.release(first)
    assert engine.ready and engine.step() == [second]


def test_misuse_is_named_and_changes_nothing():
    engine = make_engine(sampling=Sampling(max_new_tokens=4), stops=frozenset())
    (sequence,) = engine.add(REQUESTS[3])

    def assert_refused(status):
        for action in (lambda: engine.extend(sequence, [3]), lambda: engine.release(sequence)):
            with pytest.raises(UsageError, match=f"Only a paused sequence .* is {status}"):
                action()

    assert_refused("waiting")
    engine.step()
    assert_refused("running")
    assert [engine.step() for _ in range(3)] == [[], [], [sequence]]
    with pytest.raises(UsageError, match="`max_new_tokens` leaves room for 0"):
        engine.extend(sequence, [])
    engine.release(sequence)
    assert_refused("released")
    assert len(sequence.ids) == 4 and sequence.episode().truncated and not engine.ready

    engine = make_engine(sampling=Sampling(max_new_tokens=4), stops=frozenset(range(16)))
    (sequence,) = engine.add(REQUESTS[3])
    with pytest.raises(UsageError, match="A reply of 3 tokens .* room for 3"):
        engine.extend(*engine.step(), [3, 3, 3])
    engine.extend(sequence, [3, 3])
    assert_refused("extended")
    assert engine.step() == [sequence] and sequence.episode().chosen == [True, False, False, True]
    for request in (Request(prompt_ids=[], seeds=[0]), Request(prompt_ids=[3], seeds=[])):
        with pytest.raises(UsageError, match="at least one prompt token and one seed"):
            engine.add(request)


def test_a_capture_that_fails_keeps_the_episodes_under_way(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.builtin.graph_backend_for", lambda model: Refusing())
    model = model_and_episodes("llama")[0]
    sampler = LocalSampler(65536)
    sampler.loop = None
    sampler.uses_graphs = True
    with sampler.engine(model, Sequences(LONG, TOKENIZER, STOPS)) as engine:
        episodes = run_episodes(engine, eagerness=0.3)
    assert_the_stock_model_agrees(model, episodes)
    assert not sampler.uses_graphs


def test_turns_run_under_autocast():
    model = make_model("qwen2", vocab_size=16).eval()
    sampler = LocalSampler(65536)
    with torch.autocast("cpu", torch.bfloat16), sampler.engine(model, Sequences(LONG, TOKENIZER, STOPS)) as engine:
        episode = run_episodes(engine, REQUESTS[:1])[0]
    logprobs = stock_logprobs(model, REQUESTS[0].prompt_ids, episode.ids)
    expected = logprobs[range(len(logprobs)), episode.ids] * torch.tensor(episode.chosen)
    assert episode.logprobs == pytest.approx(expected.tolist(), abs=0.05)


def test_progress_counts_a_sequence_as_finished_only_while_it_is_stopped():
    reports = []
    model = model_and_episodes("llama")[0]
    sequences = Sequences(SAMPLING, TOKENIZER, frozenset(range(16)), lambda *progress: reports.append(progress))
    engine = Engine(model, sequences, cache_tokens=65536)
    engine.add(REQUESTS[0])
    engine.extend(engine.step()[0], [3])
    engine.finish()
    assert reports == [(0, 3), (2, 3)]
