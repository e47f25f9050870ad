"""Episodes that pause, take a reply and go on."""

import random

import numpy as np
import pytest
import torch

from lit_rlhf import Request, Sampling
from lit_rlhf.core.errors import UsageError
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.sequence import Sequences
from tests.generation.test_engine import (
    REQUESTS,
    SAMPLING,
    TOKENIZER,
    assert_same_episodes,
    model_and_episodes,
    tokens_in_cache,
)
from tests.generation.test_replay import Counting, LikeCuda, Refusing
from tests.models.common import SCALED_HEADS
from tests.tiny import EOS, FAST_FAMILIES, make_model

STOPS = frozenset([EOS, 5, 9])
LONG = Sampling(max_new_tokens=48, temperature=0.9)
TURNS = 3
FEW = REQUESTS[1:3]  # a prompt longer than a window, and one of a single token


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def reply_to(ids):
    """From no token to more than a window of 6, with stop tokens among them."""
    return [(sum(ids) + 7 * at) % 16 for at in range((3 * sum(ids) + len(ids)) % 11)]


def start(model=None, sampling=LONG, stops=STOPS, cache_tokens=65536, **options):
    sequences = Sequences(sampling, TOKENIZER, stops)
    return Engine(model or model_and_episodes("llama")[0], sequences, cache_tokens=cache_tokens, **options)


def play(engine, requests=REQUESTS, *, eagerness=1.0, seed=0, add_late=False, after_step=lambda: None):
    """After each step, each paused sequence gets its answer with probability `eagerness`."""
    chance, unsent, paused, started = random.Random(seed), list(requests), [], []
    while unsent or paused or engine.ready:
        while unsent and not (add_late and chance.random() < 0.7):
            started += engine.add(unsent.pop(0))
        if engine.ready:
            paused += engine.step()
            after_step()
        chance.shuffle(paused)
        for sequence in [sequence for sequence in paused if chance.random() < eagerness]:
            paused.remove(sequence)
            if len(sequence.replies) < TURNS - 1 and len(reply := reply_to(sequence.ids)) < sequence.room:
                engine.extend(sequence, reply)
            else:
                engine.release(sequence)
    assert {sequence.status for sequence in started} == {"released"}
    return [sequence.episode() for sequence in started]


def assert_the_stock_model_agrees(model, episodes, requests=REQUESTS, room=LONG.max_new_tokens):
    """Plays each episode again from one forward of the stock model on its joined ids."""
    rows = [(request.prompt_ids, seed) for request in requests for seed in request.seeds]
    for (prompt, seed), episode in zip(rows, episodes, strict=True):
        table = (model(torch.tensor([prompt + episode.ids])).logits[0, len(prompt) - 1 : -1] / 0.9).log_softmax(-1)
        uniforms = torch.from_numpy(np.random.default_rng(seed).random(len(table), dtype=np.float32))
        drawn = (table.exp().cumsum(-1) <= uniforms[:, None]).sum(-1).tolist()
        ids, chosen, turns = [], [], 1
        while len(ids) < room:
            ids, chosen = [*ids, drawn[len(ids)]], [*chosen, True]
            if ids[-1] in STOPS:
                if turns == TURNS or len(ids) + len(reply := reply_to(ids)) >= room:
                    break
                ids, chosen, turns = ids + reply, chosen + [False] * len(reply), turns + 1
        assert (episode.ids, episode.chosen or [True] * len(ids)) == (ids, chosen)
        assert episode.truncated == (ids[-1] not in STOPS)
        expected = table[range(len(ids)), ids] * torch.tensor(chosen)
        assert episode.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", [*FAST_FAMILIES, *SCALED_HEADS])
@pytest.mark.lengthy
def test_three_turns_are_what_the_stock_model_gives_on_the_joined_ids(family):
    model = model_and_episodes(family)[0]
    episodes = play(start(model), FEW, eagerness=0.3)
    assert_the_stock_model_agrees(model, episodes, FEW)
    assert sum(episode.chosen is not None for episode in episodes) > len(episodes) / 2
    assert_same_episodes(play(start(model, recorder=LikeCuda(), steps_per_read=3), FEW, eagerness=0.2), episodes)


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize(
    ("recorder", "cache_tokens", "steps_per_read", "timing"),
    [
        (None, 65536, 8, {"eagerness": 0.03}),
        (None, 330, 1, {"add_late": True}),
        (Counting, 65536, 1, {"eagerness": 0.03, "add_late": True}),
        (LikeCuda, 330, 5, {"eagerness": 0.1, "add_late": True}),
        (Counting, 1, 2, {"eagerness": 0.5}),
    ],
)
@pytest.mark.lengthy
def test_episodes_do_not_depend_on_when_requests_and_replies_come(recorder, cache_tokens, steps_per_read, timing):
    model = model_and_episodes("qwen2")[0]
    engine = start(model, cache_tokens=cache_tokens, steps_per_read=steps_per_read, recorder=recorder and recorder())
    assert_the_stock_model_agrees(model, play(engine, **timing))


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("room", [1, 2, 9])
def test_max_new_tokens_bounds_turns_and_replies_together(room):
    model = model_and_episodes("gpt2")[0]
    engine = start(model, Sampling(max_new_tokens=room, temperature=0.9), recorder=LikeCuda(), steps_per_read=8)
    episodes = play(engine, eagerness=0.2)
    assert_the_stock_model_agrees(model, episodes, room=room)
    assert max(len(episode.ids) for episode in episodes) == room


def test_no_token_is_forwarded_twice():
    model, fed = make_model(vocab_size=16).eval(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    episodes = play(start(model), eagerness=0.2, add_late=True)
    assert sum(fed) == sum(len(r.prompt_ids) for r in REQUESTS) + sum(len(e.ids) - 1 for e in episodes)


def test_pauses_cost_no_recording():
    engine = start(stops=frozenset(range(8)), recorder=(recorder := LikeCuda()))
    for request in REQUESTS:
        engine.add(request)
    paused = []
    for step in range(30):
        paused += engine.step()
        while paused and (step % 4 == 0 or not engine.ready):
            engine.extend(paused.pop(), [3])
    assert recorder.recorded == 1


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("cache_tokens", [65536, 260])
def test_ever_longer_prompts_join_running_sequences_within_the_budget(cache_tokens):
    model, sizes = model_and_episodes("mistral")[0], []
    requests = [Request(prompt_ids=[3 + at % 13 for at in range(n)], seeds=[n, n + 1]) for n in (1, 3, 20, 45, 90, 2)]
    engine = start(model, cache_tokens=cache_tokens, recorder=Counting())
    options = {"eagerness": 0.3, "add_late": True, "after_step": lambda: sizes.append(tokens_in_cache(engine))}
    assert_the_stock_model_agrees(model, play(engine, requests, **options), requests)
    assert max(sizes) <= cache_tokens


def test_a_step_is_recorded_again_when_a_late_request_has_moved_the_cache():
    def episodes(recorder):
        engine = start(stops=frozenset(), recorder=recorder)
        engine.finish([REQUESTS[1], REQUESTS[3]])
        engine.finish([REQUESTS[1], REQUESTS[1]])  # more rows, in a step of the same padded shape
        return engine._sequences.episodes()

    assert_same_episodes(episodes(recorder := Counting()), episodes(None))
    assert recorder.recorded == 2


def test_a_late_request_runs_beside_the_first():
    engine = start(stops=frozenset())
    first = engine.add(REQUESTS[2])
    engine.step(), engine.step()
    second = engine.add(REQUESTS[1])
    engine.step(), engine.step()
    assert [len(sequence.ids) for sequence in first + second] == [3, 3, 2, 2, 2, 2]


def test_many_long_replies_are_read_over_several_steps(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.scheduler.PREFILL_TOKENS", 5)
    engine = start(stops=frozenset(range(16)))
    group = engine.add(REQUESTS[0])
    for sequence in engine.step():
        engine.extend(sequence, [3, 4, 6])
    assert [engine.step(), engine.step()] == [group[:2], group[2:]]


def test_a_stop_string_counts_only_within_the_turn_being_sampled():
    model = model_and_episodes("llama")[0]
    request, free = Request(prompt_ids=[3, 4], seeds=[1]), start(model, stops=frozenset(range(16)))
    (sequence,) = free.add(request)
    free.extend(*free.step(), sequence.ids * 2)
    free.step()
    first, *_, last = (TOKENIZER.decode([token]) for token in sequence.ids)
    assert first != last

    engine = start(model, Sampling(max_new_tokens=48, temperature=0.9, stop=[first, first + last]), frozenset())
    (found,) = engine.add(request)
    engine.extend(*engine.step(), found.ids * 2)
    assert engine.step() == [] and found.ids == sequence.ids


def test_paused_sequences_that_fill_the_cache_hold_up_the_queue_until_they_are_released():
    engine = start(sampling=Sampling(max_new_tokens=4), stops=frozenset(range(16)), cache_tokens=1)
    (first,), (second,) = (engine.add(Request(prompt_ids=[3, 4], seeds=[seed])) for seed in (0, 1))
    assert engine.step() == [first] and not engine.ready
    with pytest.raises(UsageError, match="nothing to run.*extend or release"):
        engine.step()
    engine.extend(first, [6])
    assert engine.ready and engine.step() == [first]
    engine.release(first)
    assert engine.ready and engine.step() == [second]


def test_misuse_is_named_and_changes_nothing():
    engine = start(sampling=Sampling(max_new_tokens=4), stops=frozenset())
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

    engine = start(sampling=Sampling(max_new_tokens=4), stops=frozenset(range(16)))
    (sequence,) = engine.add(REQUESTS[3])
    with pytest.raises(UsageError, match="A reply of 3 tokens .* room for 3"):
        engine.extend(*engine.step(), [3, 3, 3])
    engine.extend(sequence, [3, 3])
    assert_refused("extended")
    assert engine.step() == [sequence] and sequence.episode().chosen == [True, False, False, True]
    for request in (Request(prompt_ids=[], seeds=[0]), Request(prompt_ids=[3], seeds=[])):
        with pytest.raises(UsageError, match="at least one prompt token and one seed"):
            engine.add(request)


def test_a_recording_that_fails_keeps_the_episodes_under_way(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.builtin.recorder_for", lambda model: Refusing())
    model, sampler = model_and_episodes("llama")[0], LocalSampler(65536)
    sampler.loop, sampler.replays = None, True
    with sampler.engine(model, Sequences(LONG, TOKENIZER, STOPS)) as engine:
        episodes = play(engine, eagerness=0.3)
    assert_the_stock_model_agrees(model, episodes)
    assert not sampler.replays


def test_turns_run_under_autocast():
    model, sampler = make_model("qwen2", vocab_size=16).eval(), LocalSampler(65536)
    with torch.autocast("cpu", torch.bfloat16), sampler.engine(model, Sequences(LONG, TOKENIZER, STOPS)) as engine:
        episode = play(engine, REQUESTS[:1])[0]
    table = (model(torch.tensor([REQUESTS[0].prompt_ids + episode.ids])).logits[0, 3:-1] / 0.9).log_softmax(-1)
    expected = table[range(len(table)), episode.ids] * torch.tensor(episode.chosen)
    assert episode.logprobs == pytest.approx(expected.tolist(), abs=0.05)


def test_progress_counts_a_sequence_as_finished_only_while_it_is_stopped():
    heard, model = [], model_and_episodes("llama")[0]
    sequences = Sequences(SAMPLING, TOKENIZER, frozenset(range(16)), lambda *progress: heard.append(progress))
    engine = Engine(model, sequences, cache_tokens=65536)
    engine.add(REQUESTS[0])
    engine.extend(engine.step()[0], [3])
    engine.finish()
    assert heard == [(0, 3), (2, 3)]
