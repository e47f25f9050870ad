"""A server answers an agent's calls by each call's own seed, limit and stops."""

import random
import time
from dataclasses import replace

import pytest
import torch

from lit_rlhf import Sampling
from lit_rlhf.core.concurrency import run_together
from lit_rlhf.models.networks import Networks
from tests.agents.episodes import RESEARCH, letters
from tests.generation.test_agent_backends import play
from tests.generation.test_prefixes import call
from tests.generation.vllm.common import on, roll_out
from tests.generation.vllm.stand_in import StandIn
from tests.processes.jobs import SaveEachStep, train
from tests.rollout.common import assert_goes_on_as
from tests.runs import sgd


def test_a_call_has_its_own_seed_limit_and_stops(client, monkeypatch):
    module = client(sampling=Sampling(max_new_tokens=10))
    (sample, _) = roll_out(module)  # This sends the weights.
    monkeypatch.setattr(Networks, "stop_ids", frozenset())
    request = call(sample.prompt.ids, 1, max_tokens=50)

    async def agent(backend, episode):
        free = await backend.complete(request)
        stop = module.tokenizer.decode(free.ids[4:6])
        changes = [{}, {"seed": 2}, {"max_tokens": 3}, {"stop_ids": (free.ids[1],)}, {"stop": (stop,)}]
        return free, *await run_together(backend.complete(replace(request, **change)) for change in changes)

    ((free, again, other, short, by_id, by_string),) = play(module, [agent], stop_ids=())
    assert len(free.ids) == 10
    assert again.ids == free.ids != other.ids
    assert [(each.ids, each.truncated) for each in (short, by_id, by_string)] == [
        (free.ids[:3], True),
        (free.ids[:2], False),
        (free.ids[:6], False),
    ]
    with torch.no_grad():
        table = module.policy.model(torch.tensor([request.prompt_ids + free.ids])).logits[0, -11:-1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(free.logprobs), table[range(10), free.ids], atol=1e-4, rtol=0)


@pytest.mark.lengthy
@pytest.mark.parametrize("rounds_ahead", [0, 1])
def test_a_seed_gives_one_run_in_whatever_order_the_server_answers(server, tmp_path, rounds_ahead):
    server.before = lambda path, body: "stop_token_ids" in body and time.sleep(random.SystemRandom().random() / 200)
    options = {
        "module": RESEARCH | {"reward": letters, "optimizer": sgd},
        "data": {"prompts": ["ab", "cd", "e"], "prompts_per_round": 1, "rounds_ahead": rounds_ahead},
        "max_epochs": 3,
    }

    def run(**more):
        return train(server.name, **options | {"module": options["module"] | {"sampler": on(server)}}, **more)

    whole = run(callbacks=[SaveEachStep(tmp_path)])
    assert whole["metrics"][0]["episode/turns"] == 10
    assert whole["metrics"][0]["policy/sampler_gap"] < 1e-4
    assert whole["versions"] == [[0, 2, 4], [0, 0, 2]][rounds_ahead]
    rounding = 0 if isinstance(server, StandIn) else 1e-5  # A real server's depends on its batches.
    assert_goes_on_as(run(ckpt_path=tmp_path / "step-1.ckpt"), whole, rounding)
