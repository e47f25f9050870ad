"""Routing replay: the sampler records its experts, and the learner trains on them."""

import copy
import os
import random
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lit_rlhf import GRPO, PPO, Episode, LoRA, Request, Sampling, UsageError
from lit_rlhf.callbacks import SampleObserver
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.fallback import LOOPS, run_loop
from lit_rlhf.generation.graphs import TracedSteps
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.models.checks import probe_batch
from lit_rlhf.models.parts import routers
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.routing import RoutedModel, find_routers
from lit_rlhf.types import TokenSequence
from tests.algorithms.common import assert_same_tensors, weights_of
from tests.branching import experience_of
from tests.environments.common import Dice, chatml_tokenizer
from tests.families import make_family, of_kind, save_family
from tests.generation.common import STOPS, run_episodes
from tests.models.common import assert_a_round_has_the_stock_experts, assert_has_the_stock_experts, gradients, verified
from tests.processes.jobs import SaveEachStep, set_up
from tests.processes.launch import launch_shared
from tests.runs import fit, make_data, make_module, sgd
from tests.tiny import make_model

REQUESTS = [Request(prompt_ids=[3, 4, 6], seeds=[0, 1, 2]), Request(prompt_ids=[7, 3, 3, 8, 4], seeds=[3, 4])]


def replaying(model, **options):
    policy = verified(Policy(copy.deepcopy(model), **options))
    policy.routers = find_routers(policy, probe_batch(list(range(16))))
    return policy


def plain_logprobs(model, prompt, ids, experts):
    """Return a Qwen3-MoE's log-probs of `ids`, with each expert layer written out and these experts forced on it."""

    def expert_layer(block, forced):
        def forward(hidden):
            outputs = []
            for state, own_experts in zip(hidden[0], forced.tolist(), strict=True):
                probabilities = (block.gate.weight @ state).softmax(0)
                if -1 in own_experts:
                    own_experts = probabilities.topk(2).indices.tolist()
                output = 0
                for expert in own_experts:
                    gate, up = (block.experts.gate_up_proj[expert] @ state).chunk(2)
                    weight = probabilities[expert] / probabilities[own_experts].sum()
                    output = output + weight * (block.experts.down_proj[expert] @ (F.silu(gate) * up))
                outputs.append(output)
            return torch.stack(outputs)[None]

        return forward

    for index, layer in enumerate(model.model.layers):
        layer.mlp.forward = expert_layer(layer.mlp, experts[:, index])
    logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(ids)), ids]


def arbitrary_experts(ids, layers=2, experts=5):
    """Return experts that no router would choose. They follow from the tokens so far, as real ones do."""
    rows = []
    for position in range(len(ids)):
        chance = np.random.default_rng(ids[: position + 1])
        rows.append([chance.permutation(experts)[:2] for _ in range(layers)])
    return np.array(rows, np.int8)


def forced(prompt, ids, **sizes):
    episode = Episode(ids=ids, experts=arbitrary_experts(prompt + ids[:-1], **sizes))
    return TokenSequence(prompt_ids=prompt, episode=episode)


# The learner


@pytest.mark.parametrize(
    ("checkpointing", "tile_tokens"), [(False, None), (True, None), (True, 4)], ids=["", "recomputed", "in tiles"]
)
@pytest.mark.parametrize("fast", [True, False], ids=["fast", "fallback"])
def test_logprobs_and_gradients_are_those_of_plain_pytorch_on_the_recorded_experts(fast, checkpointing, tile_tokens):
    model = make_family("qwen3_moe", norm_topk_prob=True)
    partly_known = forced([3, 4, 5], [9, 8, 7, 6])
    partly_known.episode.experts[4] = -1
    groups = [
        [[forced([3, 4, 5], [6, 7, 8])], [forced([3, 4, 5], [9])], [partly_known]],
        [[forced([6, 7], [3, 3])], [forced([6, 7, 12], [4, 5])]],  # An environment has changed one of the prompts.
        [[forced([8], [5, 6]), forced([9, 10, 11], [12, 13, 3])]],  # This episode has two contexts.
    ]
    batch = experience_of(*groups)
    sequences = [sequence for group in groups for episode in group for sequence in episode]
    expected = [plain_logprobs(model, each.prompt_ids, each.episode.ids, each.episode.experts) for each in sequences]
    expected = torch.cat(expected)

    policy = replaying(make_family("qwen3_moe", norm_topk_prob=True), gradient_checkpointing=checkpointing)
    policy.fast = fast
    with policy.checkpointing(tile_tokens) if tile_tokens else nullcontext():
        actual = policy(batch).logprobs[batch.mask]
    torch.testing.assert_close(actual, expected)
    weights = torch.linspace(-1, 2, len(actual))
    actual_gradients = gradients(actual @ weights, policy.model)
    assert_same_tensors(actual_gradients, gradients(expected @ weights, model))
    assert actual_gradients["model.layers.0.mlp.gate.weight"].any()
    assert (policy(batch.replace(experts=None)).logprobs[batch.mask] - expected).abs().max() > 1e-3


@pytest.mark.lengthy
@pytest.mark.parametrize("family", of_kind("experts"))
def test_every_family_records_its_own_experts_and_trains_on_any_that_it_is_given(family):
    model = make_family(family).eval()
    policy = replaying(model)
    sequences = Sequences(Sampling(max_new_tokens=5), routers=policy.routers)
    Engine(model, sequences, cache_tokens=4096).finish(REQUESTS[:1])
    for episode in sequences.episodes():
        assert_has_the_stock_experts(model, REQUESTS[0].prompt_ids, episode)

    sequence = forced([3, 4], [5, 6, 7], layers=len(policy.routers.blocks), experts=policy.routers.experts)
    counts = policy.routed(experience_of([[sequence]])).routing.counts
    by_layer = sequence.episode.experts[1:].swapaxes(0, 1)
    assert counts.tolist() == [np.bincount(each.ravel(), minlength=counts.shape[1]).tolist() for each in by_layer]


def test_a_replayed_expert_keeps_its_weight_where_the_router_would_choose_another_group():
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 8}
    sizes |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    model = make_model("deepseek_v2", topk_method="group_limited_greedy", num_key_value_heads=4, **sizes)
    policy = replaying(model)
    outputs = []
    routers(policy.model)[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    for experts in ([0, 1], [2, 3]):
        episode = Episode(ids=[5, 6], experts=np.tile(np.int8(experts), (3, len(policy.routers.blocks), 1)))
        policy(experience_of([[TokenSequence(prompt_ids=[3, 4], episode=episode)]]))
        logits, weights, _ = outputs[-1]
        torch.testing.assert_close(weights, logits.softmax(-1)[:, experts])


@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["whole", "lora"])
def test_the_reference_keeps_its_own_routing(lora):
    module = make_module(GRPO, make_family("qwen3_moe"), lora=lora, routing_replay=True)
    module.verify_fast_paths()
    batch = experience_of([[forced([3, 4], [5, 6, 7])]])
    free = module.policy(batch.replace(experts=None)).logprobs
    torch.testing.assert_close(module.reference(batch).logprobs, free)
    assert not torch.allclose(module.policy(batch).logprobs, free)


# The sampler


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.cache.PAGE_TOKENS", 4)
    monkeypatch.setattr("lit_rlhf.generation.scheduler._MIN_CLAIM_TOKENS", 4)


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize(
    "options",
    [{"steps_per_read": 3, "graphs": TracedSteps()}, {"steps_per_read": 2, "cache_tokens": 56}],
    ids=["graphs", "preempted"],
)
def test_the_engine_records_the_experts_of_every_turn_and_reply(options):
    model = make_family("qwen3_moe").eval()
    sequences = Sequences(Sampling(max_new_tokens=30), stop_ids=STOPS, routers=replaying(model).routers)
    engine = Engine(model, sequences, **{"cache_tokens": 4096, **options})
    episodes = run_episodes(engine, REQUESTS, eagerness=0.5)
    assert not engine.graphed_step.failure
    prompts = [request.prompt_ids for request in REQUESTS for _ in request.seeds]
    for prompt, episode in zip(prompts, episodes, strict=True):
        assert_has_the_stock_experts(model, prompt, episode)


def test_a_preempted_sequence_is_read_again_with_the_experts_that_it_had():
    model = make_family("qwen3_moe", norm_topk_prob=True).eval()
    sequences = Sequences(Sampling(max_new_tokens=6), routers=replaying(model).routers)
    engine = Engine(model, sequences, cache_tokens=4096)
    (sequence,) = engine.add(Request(prompt_ids=[3, 4], seeds=[0]))
    for _ in range(5):
        engine.step()
    as_if_rounded_otherwise = arbitrary_experts(sequence.ids[:4])
    sequence.experts[2:6] = as_if_rounded_otherwise
    engine.scheduler._deactivate(sequence)
    engine.finish()
    episode = sequence.episode()
    assert episode.experts[2:6].tolist() == as_if_rounded_otherwise.tolist()
    expected = plain_logprobs(model, [3, 4], episode.ids, episode.experts)
    assert episode.logprobs[-1] == pytest.approx(expected[-1].item(), abs=1e-5)


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_the_fallback_records_its_experts(loop):
    model = make_family("qwen3_moe").eval()
    sequences = Sequences(Sampling(max_new_tokens=8), stop_ids=STOPS, routers=replaying(model).routers)
    with torch.no_grad():
        run_loop(model, sequences, sequences.start(REQUESTS[0]), loop, cache_tokens=4096)
    assert len({len(episode.ids) for episode in sequences.episodes()}) > 1
    for episode in sequences.episodes():
        assert_has_the_stock_experts(model, REQUESTS[0].prompt_ids, episode)


# Whole runs


def with_near_ties(seed=0):
    """Return a model whose experts differ greatly, and whose routers' logits lie within a few roundings of bf16."""
    model = make_family("qwen3_moe", seed=seed)
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.data
        weight.copy_(weight[0] + 0.02 * weight)
        layer.mlp.experts.down_proj.data.mul_(10)
    return model


def test_in_16_bits_it_is_the_default_and_lowers_the_sampler_gap():
    gaps = {}
    for option in (None, False):
        module = make_module(GRPO, with_near_ties(), routing_replay=option, sampling=Sampling(max_new_tokens=24))
        run = fit(module, make_data(prompts_per_round=7), precision="bf16-mixed")
        assert (run.rounds[0].experts is not None) == (option is None)
        gaps[option] = run.metrics[0]["policy/sampler_gap"]
    assert gaps[None] < gaps[False] / 2


@pytest.mark.lengthy
@pytest.mark.parametrize("family", of_kind("experts"))
def test_every_family_passes_the_start_up_check_in_bf16(family):
    module = make_module(GRPO, make_family(family), kl_coef=0)
    with torch.autocast("cpu", torch.bfloat16):
        module.verify_fast_paths()
    assert module.policy.routers


def test_in_fp32_it_is_off_and_changes_nothing_when_it_is_on():
    modules = [make_module(PPO, make_family("olmoe"), optimizer=sgd, routing_replay=option) for option in (None, True)]
    off, on = (fit(module, make_data(updates_per_round=1), accumulate_grad_batches=2) for module in modules)
    assert off.rounds[0].experts is None
    assert on.rounds[0].experts.dtype == torch.int8
    assert_same_tensors(weights_of(modules[1]), weights_of(modules[0]), 1e-6)


class SlowDice(Dice):
    def step(self, message):
        time.sleep(random.SystemRandom().random() / 100)
        return super().step(message)


@pytest.mark.parametrize("fast_path", [True, False], ids=["engine", "fallback"])
def test_episodes_have_the_experts_of_their_turns_and_replies_and_no_batch_depends_on_timing(fast_path, monkeypatch):
    tokenizer = chatml_tokenizer()
    model = make_family("qwen3_moe", vocab_size=len(tokenizer), max_position_embeddings=512)
    model.generation_config.eos_token_id = list(range(0, len(tokenizer), 4))
    options = {"tokenizer": tokenizer, "environment_factory": SlowDice, "max_turns": 3, "fast_path": fast_path}
    options |= {"sampling": Sampling(max_new_tokens=300), "routing_replay": True, "kl_coef": 0}
    append = Sequences.append

    def batch_sizes_of_a_run():
        sizes = []
        monkeypatch.setattr(Sequences, "append", lambda *given: sizes.append(len(given[1])) or append(*given))
        experience = fit(make_module(GRPO, copy.deepcopy(model), None, **options)).rounds[0]
        assert not experience.chosen.all()
        assert_a_round_has_the_stock_experts(model, experience)
        return sizes

    assert batch_sizes_of_a_run() == batch_sizes_of_a_run()


def test_only_samples_that_are_trained_on_have_experts():
    recorded = {}

    class Watch(SampleObserver):
        def on_samples(self, trainer, module, stage, groups):
            recorded[stage] = groups[0][0].episode.experts is not None

    fit(
        make_module(GRPO, make_family("olmoe"), routing_replay=True), make_data(val_prompts=["ab"]), callbacks=[Watch()]
    )
    assert recorded == {"train": True, "val": False}


def gap_on_ranks(policy, strategy, **options):
    module = {"sampling": Sampling(max_new_tokens=12), "gradient_checkpointing": True, **options}
    trainer, module, data, run = set_up(policy, strategy, module=module, precision="bf16-mixed", max_epochs=1)
    # One rank sends a heartbeat at every chance, and the other never does. No start-up check may depend on that.
    with patch("lit_rlhf.distributed.ranks._SECONDS_BETWEEN_SYNCS", 1e9 * int(os.environ["RANK"])):
        trainer.fit(module, datamodule=data)
    return run.metrics[0]["policy/sampler_gap"], run.rounds[0].experts is not None


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "options"), [("fsdp2", {}), ("zero3", {}), ("zero3", {"lockstep": True})])
def test_sharded_ranks_replay_each_others_experts(tmp_path, strategy, options):
    folder = save_family(tmp_path, "qwen3_moe")
    with_near_ties().save_pretrained(folder)
    gap, has_experts = launch_shared(gap_on_ranks, folder, strategy, **options)
    assert has_experts
    assert gap < launch_shared(gap_on_ranks, folder, strategy, routing_replay=False, **options)[0] / 2


def test_a_run_that_began_before_routing_replay_resumes_without_it(tmp_path):
    fit(make_module(GRPO, make_family("olmoe")), callbacks=[SaveEachStep(tmp_path)], precision="bf16-mixed")
    checkpoint = torch.load(tmp_path / "end-1.ckpt", weights_only=False)
    del checkpoint["lit_rlhf"]["state"]["defaults"]  # The releases so far stored none.
    torch.save(checkpoint, tmp_path / "old.ckpt")
    for name, replays in (("end-1", True), ("old", False)):
        module = make_module(GRPO, make_family("olmoe"))
        run = fit(module, ckpt_path=tmp_path / f"{name}.ckpt", precision="bf16-mixed", max_epochs=2)
        assert (run.rounds[0].experts is not None) == replays


class ForcingSampler:
    """Samples with the built-in sampler, and reports other experts, as a server that rounds differently would."""

    def __init__(self, report=arbitrary_experts):
        self.report = report

    def sample(self, policy, requests, sampling):
        episodes = iter(LocalSampler(None).sample(replace(policy, routers=None), requests, sampling))
        reported = []
        for request in requests:
            for _ in request.seeds:
                episode = next(episodes)
                reported.append(replace(episode, experts=self.report(request.prompt_ids + episode.ids[:-1])))
        return reported


def test_a_step_of_grpo_has_the_gradient_of_plain_pytorch():
    module = make_module(GRPO, make_family("qwen3_moe", norm_topk_prob=True), sampler=ForcingSampler(), kl_coef=0)
    run = fit(module, accumulate_grad_batches=3)
    batch = run.rounds[0]
    model = make_family("qwen3_moe", norm_topk_prob=True)
    logprobs = []
    for group, ids in zip(batch.groups, batch.ids.split(batch.lengths.tolist()), strict=True):
        prompt = batch.prompts[group]
        logprobs.append(plain_logprobs(model, prompt, ids.tolist(), arbitrary_experts(prompt + ids[:-1].tolist())))
    expected = gradients(-(torch.cat(logprobs) * batch.advantages).mean(), model)
    assert_same_tensors(run.gradients[0], {f"policy.model.{name}": each for name, each in expected.items()})


def test_a_resume_within_a_round_keeps_the_experts_of_that_round_and_of_the_next(tmp_path):
    def train(**options):
        module = make_module(GRPO, make_family("qwen3_moe"), sampler=ForcingSampler(), optimizer=sgd)
        fit(module, make_data(updates_per_round=2, rounds_ahead=1), max_epochs=2, **options)
        return weights_of(module)

    whole = train(callbacks=[SaveEachStep(tmp_path)])
    torch.testing.assert_close(train(ckpt_path=tmp_path / "step-1.ckpt"), whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (lambda ids: np.zeros((len(ids), 3, 2), int), r"shape \(positions, 2, 2\)"),
        (lambda ids: np.full((len(ids), 2, 2), 5), "it has 5 in a layer"),
        (lambda ids: np.zeros((len(ids), 2, 2), int), "one expert twice"),
        (lambda ids: arbitrary_experts([*ids, 0]), "one for each token"),
        (lambda ids: arbitrary_experts(ids[:-1]), "one for each token"),
        (lambda ids: None, "does not report the experts"),
    ],
)
def test_experts_that_cannot_be_the_policys_are_refused(report, message):
    with pytest.raises(UsageError, match=message):
        fit(make_module(GRPO, make_family("qwen3_moe"), sampler=ForcingSampler(report), routing_replay=True))


def test_a_model_that_cannot_replay_is_refused_if_the_option_is_set_and_else_warned_of():
    with pytest.raises(UsageError, match="LlamaForCausalLM has no router"):
        fit(make_module(routing_replay=True))
    model = make_model("phimoe", vocab_size=16, num_key_value_heads=2, intermediate_size=8, num_local_experts=4)
    with pytest.raises(UsageError, match="do not choose their experts with `topk`"):
        fit(make_module(GRPO, model, routing_replay=True))
    with pytest.raises(UsageError, match="call the model's own `compile"), torch.compiler.set_stance("force_eager"):
        fit(make_module(GRPO, torch.compile(make_family("olmoe")), routing_replay=True))
    with pytest.warns(UserWarning, match="trains without routing replay"):
        assert fit(make_module(GRPO, model), precision="bf16-mixed").rounds[0].experts is None


def test_the_start_up_check_finds_experts_that_are_recorded_wrongly(monkeypatch):
    take_chosen = RoutedModel.take_chosen
    monkeypatch.setattr(RoutedModel, "take_chosen", lambda self: take_chosen(self).flip(1))
    with pytest.raises(UsageError, match="differs from the standard forward pass"):
        fit(make_module(GRPO, with_near_ties(), routing_replay=True))


def test_selecting_the_last_completion_by_a_negative_row_keeps_its_tokens_and_experts():
    experience = experience_of([[forced([3, 4], [5, 6, 7])], [forced([3, 4], [8, 9])]])
    last = experience.select(torch.tensor([-1]))
    assert last.ids.tolist() == [8, 9]
    assert last.lengths.tolist() == [2]
    assert torch.equal(last.experts, experience.experts[3:])
