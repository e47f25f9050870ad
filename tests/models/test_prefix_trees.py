"""A prefix tree gives the results of one stock forward pass for each sequence, and computes shared tokens once."""

import random
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import varlen as torch_varlen

from lit_rlhf import GRPO, ExperienceDataModule
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models import branches, varlen
from lit_rlhf.models.checks import probe_batch
from lit_rlhf.models.critic import Trunk
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.tree_check import verify_prefix_trees
from lit_rlhf.types import Episode, TokenSequence
from tests.branching import distinct_tokens, experience_of, long_episode, random_episodes
from tests.families import make_family
from tests.images.common import (
    EXACT,
    load_processor,
    load_stock,
    picture,
    question,
    save_vlm,
    stock_inputs,
    stock_logprobs,
)
from tests.memory.counting import TensorBytes
from tests.models.common import eager, gradients, verified
from tests.models.test_packing import LAYERS
from tests.models.test_routing import forced, plain_logprobs, replaying
from tests.models.test_varlen import stand_in
from tests.runs import make_module
from tests.tiny import make_model

CPU = torch.device("cpu")
GROUPS = [random_episodes(seed, roles=("", "judge")) for seed in range(2)]


def sequences_of(batch):
    """Return the prompt and the own tokens of each sequence, in the order of the batch's tokens."""
    contexts = list(chain.from_iterable(batch.contexts))
    owns = batch.ids.split([context.length for context in contexts])
    return [(context.prompt.tolist(), own.tolist()) for context, own in zip(contexts, owns, strict=True)]


def one_by_one(model, batch):
    logprobs = []
    for prompt, ids in sequences_of(batch):
        logits = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -len(ids) - 1 : -1]
        logprobs.append(logits.log_softmax(-1)[range(len(ids)), ids])
    return torch.cat(logprobs)


def assert_same_results(actual, model, expected, plain):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    weights = torch.linspace(-1, 2, len(actual)) / len(actual)
    found = gradients(actual @ weights, model)
    torch.testing.assert_close(found, gradients(expected @ weights, plain), atol=1e-5, rtol=1e-4)


@pytest.fixture
def through_varlen(monkeypatch, no_kernels):
    monkeypatch.setattr(torch_varlen, "varlen_attn", stand_in)
    monkeypatch.setattr(varlen, "DTYPES", [torch.float32])
    monkeypatch.setattr(varlen, "VERIFIED_DEVICES", {CPU})


def test_the_random_episodes_have_prefixes_in_several_runs_and_need_several_parts():
    packing = Packing(experience_of(*GROUPS), CPU)
    assert max(len(run.prefix) for run in packing.runs) >= 3
    assert isinstance(packing.by_blocks, branches.InParts)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # The second has a sliding window in one layer.
@pytest.mark.parametrize("path", ["kernel", "no_kernels", "through_varlen", "fallback"])
def test_logprobs_and_gradients_are_those_of_one_pass_for_each_sequence(request, path, family):
    if path not in ("kernel", "fallback"):
        request.getfixturevalue(path)
    policy = verified(Policy(make_model(family)))
    policy.fast &= path != "fallback"
    assert policy.fast == (path != "fallback")
    batch = experience_of(*GROUPS)
    plain = eager(policy.model)
    assert_same_results(policy(batch).logprobs, policy.model, one_by_one(plain, batch), plain)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "llama4", "lfm2", "mamba2"])
def test_soft_caps_sinks_chunks_and_recurrent_layers_with_gradient_checkpointing(family):
    make = make_model if family == "gemma2" else make_family
    policy = verified(Policy(make(family), gradient_checkpointing=True))
    assert policy.fast
    batch = experience_of(GROUPS[0])
    plain = eager(make(family))
    assert_same_results(policy(batch).logprobs, policy.model, one_by_one(plain, batch), plain)


def test_a_critics_own_trunk_reads_the_tree():
    trunk = verified(Trunk(make_model().model))
    batch = experience_of(*GROUPS)
    plain = eager(trunk.model)
    expected = [
        plain(torch.tensor([p + ids])).last_hidden_state[0, -len(ids) - 1 : -1] for p, ids in sequences_of(batch)
    ]
    assert trunk.fast
    torch.testing.assert_close(trunk(batch), torch.cat(expected), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "fallback"])
def test_equal_ids_with_other_replayed_experts_are_not_shared(fast):
    first = forced([3, 4, 5, 6], [7, 8, 9])
    retry = forced([3, 4, 5, 6, 7], [10, 11])
    rerouted = forced([3, 4, 5, 6], [7, 8, 12])
    rerouted.episode.experts[2] = (rerouted.episode.experts[2] + 1) % 4
    sequences = [first, retry, rerouted]
    batch = experience_of([sequences])
    assert Packing(batch, CPU).ids[0].tolist() == [3, 4, 5, 6, 7, 8, 10, 5, 6, 7, 8]

    plain = make_family("qwen3_moe", norm_topk_prob=True)
    policy = replaying(make_family("qwen3_moe", norm_topk_prob=True))
    policy.fast = fast
    expected = [plain_logprobs(plain, each.prompt_ids, each.episode.ids, each.episode.experts) for each in sequences]
    assert_same_results(policy(batch).logprobs, policy.model, torch.cat(expected), plain)


@pytest.mark.parametrize("family", EXACT)
def test_an_image_is_shared_only_with_the_same_image(tmp_path, family):
    folder = str(save_vlm(tmp_path, family))
    answered = [question(picture(0), "what"), question("a cat", role="assistant")]
    conversations = [
        [question(picture(0), "what")],
        [question(picture(1), "what")],  # It has the same ids as the first.
        [*answered, question(picture(2), "and this")],
        [*answered, question(picture(3), "and this")],
        [*answered, question(picture(3), "or this")],
    ]
    module = make_module(GRPO, folder, kl_coef=0)
    module.build()
    rows = [{"prompt": messages} for messages in conversations]
    prompts = ExperienceDataModule().render(rows, module.tokenizer, room=None, processor=module.networks.processor)
    module.verify_fast_paths()
    verify_prefix_trees({"policy": module.policy}, module.networks.probe_batch(), Ranks())
    assert module.policy.fast
    assert prompts[0].ids == prompts[1].ids

    reply = Episode(ids=[5, 6, 7])
    batch = experience_of([[TokenSequence(prompt_ids=p.ids, prompt_images=p.images, episode=reply) for p in prompts]])
    stock = load_stock(folder)
    processor = load_processor(folder)
    with torch.no_grad():
        expected = [stock_logprobs(stock, stock_inputs(processor, messages), reply.ids) for messages in conversations]
        torch.testing.assert_close(module.policy(batch).logprobs, torch.cat(expected), atol=2e-5, rtol=0)
        module.policy.fast = False
        torch.testing.assert_close(module.policy(batch).logprobs, torch.cat(expected), atol=2e-5, rtol=0)
    packing = Packing(batch, CPU).encode_images(module.policy.encoder)
    slots = sum(len(module.policy.encoder([p.images[-1].image])[p.images[-1].image].slots) for p in prompts[:4])
    assert len(packing.splice._slots) == slots  # Each of the four images is in the row once.


def test_branches_whose_experts_differ_inside_an_image_each_get_the_whole_image(tmp_path):
    folder = str(save_vlm(tmp_path, "qwen3_vl"))
    messages = [question(picture(0), "what")]
    module = make_module(GRPO, folder, kl_coef=0)
    module.build()
    processor = module.networks.processor
    [prompt] = ExperienceDataModule().render([{"prompt": messages}], module.tokenizer, room=None, processor=processor)
    module.verify_fast_paths()
    assert module.policy.fast

    # This model has no routers, so the recorded experts change the layout and not the result.
    replies = [[5, 6, 7], [8, 9, 10]]
    episodes = [Episode(ids=ids, experts=np.zeros((len(prompt.ids) + 2, 1, 1), np.int8)) for ids in replies]
    episodes[1].experts[prompt.images[0].start + 2] = 1
    sequences = [TokenSequence(prompt_ids=prompt.ids, prompt_images=prompt.images, episode=each) for each in episodes]
    inputs = stock_inputs(load_processor(folder), messages)
    with torch.no_grad():
        expected = torch.cat([stock_logprobs(load_stock(folder), inputs, ids) for ids in replies])
        torch.testing.assert_close(module.policy(experience_of([sequences])).logprobs, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_an_episode_of_40_calls_trains_on_no_more_than_its_distinct_tokens(retries):
    episode = long_episode(random.Random(0), calls=40, retries=retries)
    packed = Packing(experience_of([episode]), CPU)
    assert 0.95 * distinct_tokens([episode]) < packed.ids.shape[1] <= distinct_tokens([episode])


def test_the_episodes_and_roles_of_a_prompt_share_their_tokens():
    sequences = list(chain.from_iterable(GROUPS[0]))
    inputs = [[replace(each, episode=Episode(ids=each.episode.ids[:-1]))] for each in sequences]
    assert Packing(experience_of(GROUPS[0]), CPU).ids.shape[1] == distinct_tokens(inputs)


@pytest.mark.parametrize("path", ["by_blocks", "by_varlen", "recurrent"])
def test_many_branches_do_not_multiply_the_memory(monkeypatch, path):
    context = np.arange(2000).tolist()
    retries = [TokenSequence(prompt_ids=context, episode=Episode(ids=[index] * 3)) for index in range(40)]
    packing = Packing(experience_of([retries]), CPU)
    tokens = packing.ids.shape[1]
    # Only the kernel's inputs matter here, and it keeps them for backward.
    monkeypatch.setattr(torch_varlen, "varlen_attn", lambda q, k, v, *_, **__: q * (k * v).sum())
    layer = {"by_blocks": packing.by_blocks, "by_varlen": packing.by_varlen}.get(path)
    packing.run_recurrent(lambda hidden, _: hidden, torch.zeros(1, tokens, 1))
    with FakeTensorMode(allow_non_fake_inputs=True), TensorBytes() as memory:
        query, key, value = (torch.empty(1, 1, tokens, 512, requires_grad=True) for _ in range(3))
        if layer:
            output = layer.attend(query, key, value, LAYERS["plain"])
        else:
            output = packing.run_recurrent(lambda hidden, _: hidden.sin(), query[0])
        output.sum().backward()
    assert memory.peak < 30 * query.numel() * 4  # A copy of the keys for each branch would take 40 by itself.


def checked(policy):
    verify_prefix_trees({"policy": verified(policy)}, probe_batch(list(range(16))), Ranks())
    return policy.fast


@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2"])
def test_the_start_up_check_passes(family):
    policy = Policy(make_family(family))
    with torch.inference_mode():  # as in `Trainer.validate`
        assert checked(policy)
    with torch.autocast("cpu", torch.bfloat16):
        assert checked(Policy(make_family(family)))


def test_the_start_up_check_finds_a_prefix_that_stops_at_the_parent(monkeypatch):
    bounds = Packing._bounds.func

    def without_grandparents(packing):
        runs = bounds(packing)
        parents = runs[:, 2]
        is_deep = (parents >= 0) & (runs[parents, 2] >= 0)
        runs[is_deep, 2:] = runs[parents[is_deep], 2:]
        return runs

    monkeypatch.setattr(Packing, "_bounds", property(without_grandparents))
    assert verified(Policy(make_model())).fast
    assert not checked(Policy(make_model()))


def test_the_start_up_check_finds_a_wrong_gradient(monkeypatch, no_kernels):
    def without_key_gradients(function, *inputs):
        if len(inputs) == 4:
            inputs = (inputs[0], inputs[1].detach() + 0 * inputs[1], *inputs[2:])
        return function(*inputs)

    monkeypatch.setattr(branches, "recomputed", without_key_gradients)
    assert not checked(Policy(make_model()))
