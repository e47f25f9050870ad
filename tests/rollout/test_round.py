"""A round on its way between the ranks."""

import math
import pickle
from types import SimpleNamespace

from benchmarks.host_work import time_a_round
from lit_rlhf import GRPO, Prompt
from lit_rlhf.rollout.round import gather_groups
from lit_rlhf.types import Episode, Sample, Score, Turns


def test_long_episodes_arrive_exactly_as_they_were_sent_and_in_fewer_bytes():
    prompt = Prompt(ids=[1], text="a", content="a")
    action_mask = [True] * 300 + [False] * 299 + [True]
    sparse = [0.0] * 200 + [-0.0] * 200 + [math.nan] * 2 + [0.0] * 197 + [0.1]
    dense = [index / 7 for index in range(600)]
    samples = []
    for chosen, rewards in ((action_mask, sparse), (None, dense), (action_mask, None)):
        episode = Episode(ids=list(range(600)), logprobs=dense, chosen=chosen)
        turns = Turns(messages=[], tools=[], ended="done", rewards=rewards and list(rewards))
        samples.append(Sample(prompt=prompt, episode=episode, text="", score=Score(per_token=rewards), turns=turns))
    sizes = []

    def gather(value):
        sent = pickle.dumps(value)
        sizes.append(len(sent))
        return [pickle.loads(sent), pickle.loads(sent)]

    groups, _ = gather_groups(SimpleNamespace(size=2, gather=gather), [prompt, prompt], 3, samples, {})
    assert repr(groups) == repr([samples, samples])  # Unlike `==`, this tells -0.0 from 0.0, and True from 1.
    assert sizes[0] < len(pickle.dumps(samples)) - 8 * 2 * len(sparse)


def test_the_benchmark_of_the_hosts_work_reaches_every_step():
    stopwatch = time_a_round(GRPO, prompts=8, mean_tokens=16, has_turns=True)
    assert [step for step, seconds in stopwatch.seconds.items() if not seconds] == []
