"""A server's samples mean what the engine's do. Those with the `server` fixture also run on a real vLLM."""

import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from lit_rlhf import Sampling, UsageError, VLLMSampler
from tests.environments.common import Echo, look_up
from tests.generation.vllm.common import LONG, largest_gap, make_client, on, roll_out, tables_of
from tests.runs import make_module


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_logprobs_are_the_learners_whatever_the_generation_config_says(client, temperature):
    module = client(sampling=Sampling(max_new_tokens=12, temperature=temperature), group_size=8)
    samples = roll_out(module)
    assert largest_gap(module.policy.model, samples, temperature) < 1e-4
    ranks = [
        (t > t[i]).sum() for s in samples for t, i in zip(tables_of(module.policy.model, s), s.episode.ids, strict=True)
    ]
    assert max(ranks) >= 3  # the config's top_k


@pytest.mark.parametrize("temperature", [0.7, 1.0])
@pytest.mark.parametrize("filters", [{"top_k": 4}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8}], ids=str)
def test_top_k_top_p_and_min_p_samples_stay_in_our_set_and_never_get_logprobs_of_that_set(client, temperature, filters):
    sampling = Sampling(max_new_tokens=6, temperature=temperature, **filters)
    module = client(sampling=sampling, group_size=6)
    for sample in roll_out(module):
        assert sample.episode.logprobs is None
        for table, token in zip(tables_of(module.policy.model, sample, temperature), sample.episode.ids, strict=True):
            best = table.exp().topk(sampling.top_k or len(table)).values
            likelier = best[best > table[token].exp()]
            assert len(likelier) < len(best) and likelier.sum() < sampling.top_p * best.sum()
            assert table[token].exp() >= sampling.min_p * best[0]


def test_raw_logprobs_serve_top_p_samples_at_a_temperature_of_1(stand_in):
    module = make_client(stand_in(logprobs_mode="raw_logprobs"), sampling=Sampling(max_new_tokens=6, top_p=0.6))
    with closing(module.collector):
        assert largest_gap(module.policy.model, roll_out(module)) < 1e-5


def test_greedy_turns_are_the_engines_to_the_token(server, client):
    rows, greedy = ["Go.", LONG, "1 + 1"], Sampling(max_new_tokens=20, temperature=0)
    remote, local = client(), make_module(policy=server.name, group_size=2)
    assert [s.episode.ids for s in roll_out(remote, rows, sampling=greedy)] == [
        s.episode.ids for s in roll_out(local, rows, sampling=greedy)
    ]


def test_a_turn_ends_with_its_stop_token_or_string_or_is_truncated(client):
    module, hot = client(group_size=24), Sampling(max_new_tokens=10, temperature=1.5)
    free, tokenizer, stop_ids = roll_out(module, sampling=hot), module.tokenizer, module.networks.stop_ids
    assert {sample.episode.truncated for sample in free} == {True, False}
    for episode in (sample.episode for sample in free):
        assert stop_ids.isdisjoint(episode.ids[:-1]) and (episode.ids[-1] not in stop_ids) == episode.truncated
        assert len(episode.ids) == 10 or not episode.truncated
    # More than a server takes, and each across two tokens. The first is a special token.
    stop = ["<|im_end|>", *(tokenizer.decode(s.episode.ids[2:4]) for s in free if len(s.episode.ids) > 5)]
    assert len(stop) > 5
    for whole, cut in zip(free, roll_out(module, sampling=replace(hot, stop=stop)), strict=True):
        ids = whole.episode.ids
        ends = [n for n in range(1, len(ids) + 1) if any(text in tokenizer.decode(ids[:n]) for text in stop)]
        assert cut.episode.ids == ids[: min(ends, default=None)]
        assert cut.episode.truncated == (whole.episode.truncated and not ends)


def test_a_stop_token_of_the_servers_own_ends_nothing(stand_in):
    server = stand_in(stop_token_ids=list(range(3, 110)))
    module = make_client(server, group_size=4)
    with closing(module.collector):
        samples = roll_out(module)
    assert all(len(s.episode.ids) == 6 or s.episode.ids[-1] == 0 for s in samples) and len(server.samples) > 8
    assert largest_gap(module.policy.model, samples) < 1e-5


def test_seeds_differ_by_run_sample_and_turn_and_not_by_order(client):
    def turns(seed, rows, **options):
        sampling = Sampling(max_new_tokens=200, stop=list("0123456789"))
        module = client(seed=seed, environment_factory=Echo, sampling=sampling)
        module.policy.model.model.norm.weight.data /= 50  # so that it is nearly uniform
        samples = roll_out(module, rows, **options)
        return [[each["content"] for each in s.turns.messages if each["role"] == "assistant"] for s in samples]

    first, other = turns(0, ["Go.", "Go."]), turns(1, ["Go.", "Go."])
    long = [turn for episode in first + other for turn in episode if len(turn) >= 4]
    assert len(long) > 12 and len(set(long)) == len(long)
    assert turns(0, ["Go."], first=1) == first[2:]


def test_turns_keep_the_learners_logprobs(client):
    module = client(tools=[look_up], max_turns=4, sampling=Sampling(max_new_tokens=300), group_size=12)
    samples = roll_out(module)
    assert max(sample.turns.calls for sample in samples) > 1 and largest_gap(module.policy.model, samples) < 1e-4


def test_an_episode_goes_on_while_another_waits(client):
    finished, waited = threading.Event(), []

    class Race(Echo):
        def reset(self, slow):
            self.steps, self.slow = 0, slow

        def step(self, message):
            if self.slow:
                waited.append(finished.wait(20))
            elif self.steps == 2:
                finished.set()
            return super().step("")

    module = client(environment_factory=Race, sampling=Sampling(max_new_tokens=300))
    roll_out(module, [{"prompt": "Go.", "slow": slow} for slow in (True, False)], group_size=1)
    assert waited == [True] * 3


def test_a_group_and_its_later_turns_stay_on_one_server_and_use_its_cache(stand_in):
    servers = [stand_in(), stand_in()]
    options = {"environment_factory": Echo, "sampling": Sampling(max_new_tokens=300)}
    module = make_client(servers[0], on(*servers), **options)
    with closing(module.collector):
        samples = roll_out(module, [f"{number}: go on." for number in range(4)])
    numbers = [Counter(module.tokenizer.decode(b["prompt"]).partition(":")[0][-1] for b in s.samples) for s in servers]
    assert [set(each) for each in numbers] == [{"0", "2"}, {"1", "3"}] and min(numbers[1].values()) > 2
    assert max(servers[0].hits) > len(samples[0].prompt.ids)


def test_requests_are_bounded(stand_in):
    server, open_now, most = stand_in(), [], []

    def count(path, body):
        if "stop_token_ids" in body:
            open_now.append(1)
            time.sleep(0.05)
            most.append(len(open_now))
            open_now.pop()

    server.before, module = count, make_client(server, on(server, max_requests=3), group_size=12)
    with closing(module.collector):
        roll_out(module)
    assert max(most) == 3


def test_a_subclass_is_asked_through_its_own_sample(server, client):
    class Counts(VLLMSampler):
        asked = 0

        def sample(self, policy, requests, sampling):
            self.asked += len(requests)
            return super().sample(policy, requests, sampling)

    module = client(sampler=Counts(server.url + "/v1/"))
    assert len(module.generate(["a", "b"])) == module.sampler.asked == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "127.0.0.1:8000"}, "such as http://"),
        ({"url": "http://127.0.0.1:8000x"}, "such as http://"),
        ({"url": "http://127.0.0.1:80000"}, "such as http://"),
        ({"url": "http://127.0.0.1:1,http://127.0.0.1:2"}, "such as http://"),
        ({"url": "http://127.0.0.1:1", "folder": None}, "must be a path"),
        ({"url": []}, "at least one"),
        ({"url": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "twice"),
        ({"url": "http://127.0.0.1:1", "max_requests": 0}, "max_requests"),
        ({"url": "http://127.0.0.1:1", "timeout": 0}, "timeout"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        VLLMSampler(**options)


def test_settings_that_vllm_reads_otherwise_are_refused(client):
    with pytest.raises(UsageError, match="not both"):
        client(val_sampling={"min_p": 0.1, "top_p": 0.9})
    for temperature in (0.001, 2.5):
        with pytest.raises(UsageError, match=r"from 0\.01 to 2"):
            roll_out(client(), sampling=Sampling(temperature=temperature))
