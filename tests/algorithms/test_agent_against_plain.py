"""Training an agent gives the gradient of plain PyTorch that knows only what the sampler was asked and answered."""

import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_rlhf import GRPO, PPO, Episode, Sampling
from lit_rlhf.types import TokenSequence
from tests.agents.episodes import Client, user
from tests.algorithms import plain_calls as plain
from tests.algorithms.plain_calls import Call, Played
from tests.branching import distinct_tokens
from tests.environments.common import END, chatml_tokenizer
from tests.families import make_family
from tests.processes.launch import launch_shared
from tests.runs import fit, make_data
from tests.tiny import make_model

TOPICS = ["Topic one.", "Another topic."]


class RecordingSampler:
    """Answers with random letters, and keeps every request with its reply."""

    def __init__(self):
        self.calls = []

    def sample(self, policy, requests, sampling):
        episodes = []
        for request in requests:
            for seed in request.seeds:
                chance = random.Random(seed)
                text = "".join(chance.choices("abcdefgh", k=chance.randint(7, 10)))
                episodes.append(Episode(ids=policy.tokenizer.encode(text + END, add_special_tokens=False)))
                self.calls.append((list(request.prompt_ids), episodes[-1].ids))
        return episodes


def scores_of(name, summary):
    """The critic always does better, and the two roles' scores vary apart."""
    return {"writer": sum(map(ord, summary)) % 11 / 10, "critic": 3 + sum(map(ord, name)) % 7 / 5}


def agent(base_url, api_key, model, prompt, *, has_roles):
    """It retries a turn, runs two sub-agents at once, and goes on from a summary. Its first reply names the episode."""
    writer = Client(base_url, api_key, f"{model}:writer" if has_roles else model)
    critic = Client(base_url, api_key, f"{model}:critic" if has_roles else model)
    history = [user(prompt)]
    history += [writer.chat(history), user("Go on.")]
    name = history[1]["content"]
    writer.chat(history)
    history += [writer.chat(history), user("And then?")]
    writer.chat(history)

    def sub_agent(task):
        messages = [{"role": "system", "content": f"Criticise {name}."}, user(task)]
        messages += [critic.chat(messages), user("Why?")]
        return critic.chat(messages)["content"]

    notes = []
    if name[0] > "b":  # Some episodes lack the critic.
        with ThreadPoolExecutor(2) as pool:
            notes = list(pool.map(sub_agent, ["Style.", "Facts."]))
    scores = scores_of(name, writer.ask(f"Summary of {name}: {' '.join(notes)}"))
    return scores if has_roles else scores["writer"]


def shared_reward(agent_results):
    return [result["writer"] ** 2 for result in agent_results]


def episodes_in(calls, tokenizer, *, has_roles, has_reward):
    """Return the groups of episodes, which are told apart by their names."""

    def text_of(ids):
        return tokenizer.decode(ids).removesuffix(END)

    groups = [[] for _ in TOPICS]
    for first_prompt, first_reply in calls:
        if text_of(first_prompt).count(END) > 1 or "Summary" in text_of(first_prompt):
            continue
        name = text_of(first_reply)
        own = [Call(prompt, reply) for prompt, reply in calls if name in text_of(prompt + reply)]
        (summary,) = (text_of(call.reply) for call in own if "Summary" in text_of(call.prompt))
        scores = scores_of(name, summary)
        terms = {"": [scores["writer"]]}
        if has_roles:
            terms = {role: [scores["writer"] ** 2] * has_reward + [score] for role, score in scores.items()}
            for call in own:
                call.role = "critic" if "Criticise" in text_of(call.prompt) else "writer"
        (number,) = (number for number, topic in enumerate(TOPICS) if topic in text_of(first_prompt))
        groups[number].append(Played(own, terms))
    return groups


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = chatml_tokenizer()
    for seed, name in enumerate(["policy", "reference"]):
        make_model(vocab_size=len(tokenizer), max_position_embeddings=1024, seed=seed).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return str(folder)


def first_step(folder, strategy, algorithm, options, has_roles, has_reward):
    """Return a step's gradient, the calls of all ranks, and the value head as it was before."""
    sampler = RecordingSampler()
    more = {"value_init": "orthogonal"} if algorithm is PPO else {}
    module = algorithm(
        f"{folder}/policy",
        shared_reward if has_reward else None,
        agent=partial(agent, has_roles=has_roles),
        reference=f"{folder}/reference",
        sampler=sampler,
        sampling=Sampling(max_new_tokens=500),
        group_size=3,
        seed=0,
        **options | more,
    )
    heads = [None]

    def keep_head(*_):
        if algorithm is PPO:
            heads[0] = copy.deepcopy(module.critic.head)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    callbacks = [L.pytorch.callbacks.LambdaCallback(on_train_start=keep_head)]
    run = fit(module, make_data(TOPICS, prompts_per_round=2), callbacks=callbacks, devices=ranks, strategy=strategy)
    assert module.policy.fast
    assert module.expects_branches
    by_rank = [sampler.calls] * ranks
    if ranks > 1:
        dist.all_gather_object(by_rank, sampler.calls)
    return run.gradients[0], [call for calls in by_rank for call in calls], heads[0]


def long_agent(base_url, api_key, model, prompt):
    """It makes 40 calls: 16 turns that it tries twice each, and a sub-agent after every second one."""
    client = Client(base_url, api_key, model)
    history = [user(prompt)]
    for step in range(16):
        client.chat(history, max_tokens=4)
        history += [client.chat(history, max_tokens=4), user(f"Step {step}.")]
        if step % 2:
            client.chat([{"role": "system", "content": "Check the step."}, user(str(step))], max_tokens=4)
    return sum(map(ord, history[-2]["content"] or "")) % 7


@pytest.mark.parametrize("has_experts", [False, True], ids=["dense", "routing replay"])
def test_an_agent_of_40_calls_trains_on_little_more_than_its_distinct_tokens(has_experts):
    tokenizer = chatml_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    model = make_family("qwen3_moe", **sizes) if has_experts else make_model(**sizes)
    options = {"routing_replay": True} if has_experts else {}
    module = GRPO(
        model,
        agent=long_agent,
        tokenizer=tokenizer,
        group_size=2,
        seed=0,
        sampling=Sampling(max_new_tokens=3000),
        **options,
    )
    packed = []

    def count_tokens(trainer, module, batch, index):
        packed.extend(module.policy.pack(each).ids.numel() for each in batch.micro_batches())

    counts = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=count_tokens)
    run = fit(module, make_data(TOPICS, prompts_per_round=1), callbacks=[counts])
    experience = run.rounds[0]
    sequences = experience.by_sequence()
    own_ids = sequences.ids.split(sequences.lengths.tolist())
    whole = [
        TokenSequence(prompt_ids=p, episode=Episode(ids=ids.tolist()))
        for p, ids in zip(sequences.prompts, own_ids, strict=True)
    ]
    assert run.metrics[0]["episode/turns"] == 40
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5
    assert (experience.experts is not None) == has_experts
    assert sum(packed) <= 1.1 * distinct_tokens([whole])


PPO_OPTIONS = {"kl_coef": 0.1, "gamma": 0.95, "gae_lambda": 0.9}
TWO_RANKS = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("strategy", "algorithm", "options", "has_roles", "has_reward"),
    [
        ("auto", GRPO, {"kl_coef": 0.1}, False, False),
        ("auto", PPO, PPO_OPTIONS, False, False),
        ("auto", GRPO, {"kl_coef": 0.1, "advantage": "gdpo"}, True, False),
        ("auto", GRPO, {"kl_coef": 0.1, "advantage": "gdpo"}, True, True),
        TWO_RANKS("ddp", GRPO, {"kl_coef": 0.1, "aggregation": "sequence"}, True, True),
        TWO_RANKS("ddp", PPO, PPO_OPTIONS, True, False),
    ],
    ids=["grpo", "ppo", "gdpo with roles", "gdpo with roles and a reward", "grpo on two ranks", "ppo on two ranks"],
)
def test_the_gradient_is_that_of_one_pass_for_each_call(folder, strategy, algorithm, options, has_roles, has_reward):
    run = partial(launch_shared, first_step) if strategy == "ddp" else first_step
    gradient, calls, head = run(folder, strategy, algorithm, options, has_roles, has_reward)

    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/policy")
    groups = episodes_in(calls, tokenizer, has_roles=has_roles, has_reward=has_reward)
    sizes = [len(episode.calls) for group in groups for episode in group]
    assert (len(sizes), set(sizes), sum(sizes)) == (6, {5, 9}, len(calls))
    model, reference = (AutoModelForCausalLM.from_pretrained(f"{folder}/{name}") for name in ("policy", "reference"))
    rows = plain.read(groups, model, reference, head)
    loss = (plain.ppo_loss if algorithm is PPO else plain.grpo_loss)(rows, **options)
    torch.testing.assert_close(gradient, plain.gradient_of(loss, model, head), rtol=1e-4, atol=2e-6)
