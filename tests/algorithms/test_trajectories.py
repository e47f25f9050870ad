"""An episode with several token sequences has one advantage for each role, and each token is trained in its context."""

import copy
import math
import random
from dataclasses import replace

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, PPO, Episode, Experience, RolloutCallback
from lit_rlhf.rollout.stored import dump_round, load_round
from lit_rlhf.types import Score, TokenSequence, Trajectory
from tests.algorithms import plain_calls as plain
from tests.algorithms.plain_calls import Call, Played
from tests.branching import experience_of, tokens
from tests.families import save_family
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import launch_shared
from tests.runs import fit, make_data, make_module, never_ties, sgd
from tests.tiny import make_model

ROLES = pytest.mark.parametrize("roles", [False, True], ids=["one role", "roles"])
EDGE = 5.0  # The critic's role always scores this much more.


def play(prompt, seed, *, roles):
    """Return an episode as chains of calls that extend each other, and as a list of calls with scores.

    It has a retry, a retry within that retry's branch, two sub-agents and a summary. Some episodes end at once.
    """
    chance = random.Random(seed)

    def call(context, role=""):
        return Call(context, [*tokens(chance, 3, 6), 0], role if roles else "")

    def after(earlier):
        return earlier.prompt + earlier.reply + tokens(chance, 1, 4)

    first = call(prompt)
    chains = [[first]]
    if seed % 4:
        second = call(after(first))
        retry = call(second.prompt)
        after_retry = call(after(retry))
        system_prompt = tokens(chance, 5, 5)
        sub_agents = [[call(system_prompt + tokens(chance, 2, 3), "critic")] for _ in range(2)]
        comment = call(after(second), "critic")  # With roles, it is no part of the first role's branch.
        summary = call(tokens(chance, 2, 4))
        second.rewards = [chance.random() for _ in second.reply]
        others = [[retry, after_retry], [call(after_retry.prompt)], [comment], [summary, call(after(summary))]]
        others += sub_agents
        chance.shuffle(others)
        chains = [*others, [first, second, call(after(comment))] if roles else [first, second]]
    terms = {"": [chance.random(), chance.random()]}
    terms["critic"] = [terms[""][0], chance.random() + EDGE] if roles else terms[""]
    return chains, Played([each for chain in chains for each in chain], terms)


def as_sequence(chain):
    """Return a chain of calls as one sequence, and its per-token rewards."""
    ids = (chain[-1].prompt + chain[-1].reply)[len(chain[0].prompt) :]
    chosen = [False] * len(ids)
    rewards = [0.0] * len(ids)
    for call in chain:
        own = slice(len(call.prompt) - len(chain[0].prompt), len(call.prompt + call.reply) - len(chain[0].prompt))
        chosen[own] = [True] * len(call.reply)
        rewards[own] = call.rewards or rewards[own]
    return TokenSequence(
        prompt_ids=chain[0].prompt, episode=Episode(ids=ids, chosen=chosen), role=chain[0].role
    ), rewards


def second_reward(completions):
    return [0.0] * len(completions)


class PlaysAgent(RolloutCallback):
    """Stands in for an agent: it replaces each sampled episode by one from `play`."""

    def __init__(self, *, roles=False):
        super().__init__()
        self.roles = roles

    def collect(self, trainer, module, data):
        collected = super().collect(trainer, module, data)
        self.played = [[] for _ in collected.groups]
        groups = [
            [
                self._replace(sample, number, 7 * number + index + trainer.global_step)
                for index, sample in enumerate(group)
            ]
            for number, group in enumerate(collected.groups)
        ]
        self.round = replace(collected, groups=groups, sampled=groups)
        return self.round

    def _replace(self, sample, number, seed):
        chains, played = play(sample.prompt.ids, seed, roles=self.roles)
        self.played[number].append(played)
        last, per_token = as_sequence(chains[-1])
        shared, own = played.terms[""]
        score = Score(total=shared + own, per_token=per_token, terms={"never_ties": shared, "second_reward": own})
        if self.roles:
            by_role = {role: sum(terms) for role, terms in played.terms.items()}
            terms_by_role = {role: {"second_reward": terms[1]} for role, terms in played.terms.items()}
            score = replace(score, total=shared, by_role=by_role, terms_by_role=terms_by_role)
        earlier = tuple(as_sequence(chain)[0] for chain in chains[:-1])
        return replace(sample, episode=last.episode, earlier_sequences=earlier, score=score)


def first_step(algorithm, agent, **options):
    """Return a run of one step, the rows as the plain version reads them, and its model and value head."""
    model, reference = make_model(vocab_size=16), make_model(vocab_size=16, seed=1)
    before = {"model": copy.deepcopy(model), "head": None}

    def keep_head(_, module):
        if algorithm is PPO:
            before["head"] = copy.deepcopy(module.critic.head)

    module = make_module(algorithm, model, [never_ties, second_reward], reference=copy.deepcopy(reference), **options)
    keeps = L.pytorch.callbacks.LambdaCallback(on_train_start=keep_head)
    run = fit(module, make_data(prompts_per_round=2), callbacks=[agent, keeps])
    return run, plain.read(agent.played, before["model"], reference, before["head"]), before


def assert_same_gradient(run, loss, before):
    torch.testing.assert_close(run.gradients[0], plain.gradient_of(loss, **before), rtol=1e-4, atol=2e-6)


GRPO_OPTIONS = [
    {},
    {"aggregation": "sequence", "kl_in": "reward"},
    {"aggregation": "constant", "advantage": "dr_grpo"},
    {"advantage": "rloo", "objective": "cispo"},
    {"advantage": "batch_scaled", "objective": "sapo"},
    {"advantage": "gdpo"},
    {"advantage": "reinforce++", "kl_in": "reward"},
    {"advantage": "reinforce++", "objective": "gspo", "aggregation": "sequence"},
]


@ROLES
@pytest.mark.parametrize("options", GRPO_OPTIONS, ids=lambda options: "-".join(options.values()))
def test_grpo_has_the_gradient_of_one_plain_pass_for_each_call(options, roles):
    estimator = {"kl_estimator": "k1"} if "kl_in" in options else {}
    run, rows, before = first_step(GRPO, PlaysAgent(roles=roles), kl_coef=0.1, **options, **estimator)
    assert len(rows) == len(run.rounds[0]) == (14 if roles else 8)  # Two episodes lack the second role.
    assert_same_gradient(run, plain.grpo_loss(rows, kl_coef=0.1, **options), before)


PPO_OPTIONS = {"kl_coef": 0.1, "gamma": 0.9, "gae_lambda": 0.8}


@ROLES
@pytest.mark.parametrize("aggregation", ["token", "sequence"])
def test_ppo_has_the_gradient_of_one_plain_pass_for_each_call(aggregation, roles):
    options = {**PPO_OPTIONS, "aggregation": aggregation}
    run, rows, before = first_step(PPO, PlaysAgent(roles=roles), value_init="orthogonal", **options)
    assert_same_gradient(run, plain.ppo_loss(rows, **options), before)


@pytest.mark.parametrize("layout", [{"fast_path": False}, {}], ids=["fallback", "fast"])
@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_an_episode_that_does_not_fit_is_divided_between_micro_batches(algorithm, layout, monkeypatch):
    divided = []
    divide = Experience.divided
    monkeypatch.setattr(Experience, "divided", lambda *given: divided.append(given) or divide(*given))
    options = PPO_OPTIONS if algorithm is PPO else {"kl_coef": 0.1}
    more = {"value_init": "orthogonal"} if algorithm is PPO else {}
    run, rows, before = first_step(
        algorithm, PlaysAgent(roles=True), micro_batch_tokens=16, **options, **more, **layout
    )
    assert divided
    assert_same_gradient(run, (plain.ppo_loss if algorithm is PPO else plain.grpo_loss)(rows, **options), before)


def test_an_episode_stays_whole_if_its_tokens_share_a_ratio():
    options = {"kl_coef": 0.1, "objective": "gspo", "advantage": "reinforce++"}
    run, rows, before = first_step(GRPO, PlaysAgent(), micro_batch_tokens=16, **options)
    assert_same_gradient(run, plain.grpo_loss(rows, **options), before)


def test_a_pooled_value_counts_the_score_and_each_tokens_kl_once():
    run, rows, _ = first_step(
        PPO, PlaysAgent(), kl_coef=0.1, pooled_value=True, value_init="orthogonal", micro_batch_tokens=16
    )
    experience = run.rounds[0]
    lengths = experience.lengths.tolist()
    for row, returns, values in zip(
        rows, experience.returns.split(lengths), experience.old_values.split(lengths), strict=True
    ):
        kl = float((row.joined(row.logprobs) - row.joined(row.reference)).detach().sum())
        assert returns.tolist() == pytest.approx([row.score - 0.1 * kl] * len(returns), abs=1e-5)
        assert len(values.unique()) == 1


def test_ppos_whitening_gives_a_roles_constant_edge_no_signal():
    run, _, _ = first_step(PPO, PlaysAgent(roles=True), kl_coef=0.1, gae_lambda=1.0)
    experience = run.rounds[0]
    for role in (0, 1):
        advantages = experience.advantages[experience.mask & (experience.token_roles() == role)]
        assert abs(advantages.mean()) < 1e-5
        assert advantages.std() > 0.1


def test_a_sequence_follows_whole_turns_only():
    main = Episode(ids=[5, 6, 0, 9, 7, 8, 0], chosen=[True] * 3 + [False] + [True] * 3)
    prompts = {
        (3, 4): -1,  # a retry of the first turn
        (3, 4, 5, 6, 0, 9): 2,  # a retry of the second
        (3, 4, 5, 6, 0, 9, 7, 8, 0, 9): 6,
        (3, 4, 5, 6, 0, 9, 7, 0, 9): 2,  # The agent has cut the second turn short.
        (3, 4, 5, 6, 0, 9, 7): 4,  # The policy goes on in mid-turn.
        (4, 5, 6, 0): -1,  # The first turn is quoted in another context.
    }
    others = [TokenSequence(prompt_ids=list(prompt), episode=Episode(ids=[15])) for prompt in prompts]
    experience = experience_of([[TokenSequence(prompt_ids=[3, 4], episode=main), *others]] * 2)
    expected = [-1, 0, 1, 2, 3, 4, 5, *prompts.values()]
    assert experience.previous_tokens().tolist() == expected + [each + 13 * (each >= 0) for each in expected]


def test_all_roles_of_an_episode_are_truncated_or_none_and_a_failed_episode_trains_nothing():
    cut = Episode(ids=[5, 6], truncated=True)
    sequences = tuple(TokenSequence(prompt_ids=[3], episode=cut, role=role) for role in "ab")
    score = Score(total=1.0, by_role={"b": 2.0})
    group = [
        Trajectory(sequences=sequences, score=score, truncated=True),
        Trajectory(sequences=sequences, score=score),  # It went on after calls that were cut.
        Trajectory(sequences=sequences, score=Score(by_role={"b": 2.0}), has_failed=True),
    ]
    experience = Experience.from_trajectories([group])
    assert experience.groups.tolist() == [0, 0, 1, 1, 1]
    assert experience.truncated.tolist() == [True, False, True, False, False]
    assert experience.scores.nan_to_num(-1).tolist() == [1, 1, 2, 2, -1]
    assert experience.mask.tolist() == [True] * 8 + [False]


def test_a_role_without_a_score_costs_no_pass():
    sequences = tuple(TokenSequence(prompt_ids=[3], episode=Episode(ids=[ord(role)]), role=role) for role in "ab")
    scores = [Score(total=1.0, by_role={"a": score, "b": math.nan}) for score in (1.0, math.nan)]
    experience = Experience.from_trajectories([[Trajectory(sequences=sequences, score=score)] for score in scores])
    assert list(map(chr, experience.ids)) == ["a", "a", "b"]


def test_a_stale_rounds_kl_is_logged_for_whole_episodes_though_they_are_divided():
    class WithLogprobs(PlaysAgent):
        def _replace(self, *arguments):
            sample = super()._replace(*arguments)
            *earlier, last = (
                replace(each, episode=replace(each.episode, logprobs=[-3.0] * len(each.episode.ids)))
                for each in sample.trajectory.sequences
            )
            return replace(sample, episode=last.episode, earlier_sequences=tuple(earlier))

    def logged(objective):  # gspo keeps episodes whole. With a learning rate of 0, it changes nothing else.
        reference = make_model(vocab_size=16, seed=1)
        module = make_module(objective=objective, reference=reference, lr=0.0, micro_batch_tokens=16)
        run = fit(module, make_data(rounds_ahead=1, prompts_per_round=1), callbacks=[WithLogprobs()], max_epochs=2)
        assert run.rounds[1].old_logprobs is None
        return run.metrics[1]["kl/reference"]

    assert logged("ppo") == pytest.approx(logged("gspo"), rel=1e-5)


def test_the_prompts_of_a_group_need_no_token_in_common():
    group = [[TokenSequence(prompt_ids=[token, 4], episode=Episode(ids=[5, 6]))] for token in (3, 7)]
    assert experience_of(group).by_sequence().prompts == [[3, 4], [7, 4]]


def run_with_roles(policy, strategy="single", algorithm="grpo", *, callbacks=(), **options):
    module = {"reward": [never_ties, second_reward], "optimizer": sgd, "micro_batch_tokens": 48}
    return train(policy, strategy, algorithm, module=module, callbacks=[PlaysAgent(roles=True), *callbacks], **options)


def test_a_round_with_branches_and_roles_resumes_exactly(base, tmp_path):
    whole = run_with_roles(base, callbacks=[SaveEachStep(tmp_path)])
    assert largest_difference(run_with_roles(base, ckpt_path=tmp_path / "step-1.ckpt", weights_only=True), whole) == 0


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one(base):
    assert largest_difference(launch_shared(run_with_roles, base, "ddp"), run_with_roles(base)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_sharded_recurrent_layers_give_the_weights_of_one_rank(tmp_path, strategy):
    """Backward runs such a layer again for each part of a tree, and the ranks' trees differ."""
    policy = save_family(tmp_path, "lfm2", vocab_size=16)
    sharded = launch_shared(run_with_roles, policy, strategy, "ppo", max_epochs=1)
    assert sharded["fast"][0]
    assert largest_difference(sharded, run_with_roles(policy, "single", "ppo", max_epochs=1)) < 1e-5


def test_a_stored_round_keeps_every_sequence_and_role():
    agent = PlaysAgent(roles=True)
    fit(make_module(), callbacks=[agent])
    again = load_round(dump_round(agent.round), ["never_ties", "second_reward"])
    assert [sample.trajectory for sample in again.groups[0]] == [sample.trajectory for sample in agent.round.groups[0]]
