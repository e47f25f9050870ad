"""A server answers an agent's calls by each call's own seed, limit and stops."""

from dataclasses import replace

import torch

from lit_rlhf import Sampling
from lit_rlhf.core.concurrency import run_together
from lit_rlhf.models.networks import Networks
from tests.generation.test_agent_backends import play
from tests.generation.test_prefixes import call
from tests.generation.vllm.common import roll_out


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
