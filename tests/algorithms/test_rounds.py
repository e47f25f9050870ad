"""What a round is made of, and what must not change it."""

import copy

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, PPO, Sampling
from tests.algorithms.common import Witness, assert_same_tensors, completions_of
from tests.runs import fit, make_data, make_module, never_ties, sgd
from tests.tiny import make_model


@pytest.mark.parametrize(
    ("algorithm", "aggregation"), [(GRPO, "token"), (GRPO, "sequence"), (GRPO, "constant"), (PPO, "token")]
)
@pytest.mark.lengthy
def test_accumulation_changes_neither_completions_nor_gradients(algorithm, aggregation):
    def run(accumulate):  # a step has 6 completions, so 8 slots need fillers
        policy = make_model(vocab_size=16, num_hidden_layers=1)
        module = make_module(algorithm, policy, optimizer=sgd, aggregation=aggregation, entropy_coef=0.1)
        return fit(module, make_data(updates_per_round=2), max_epochs=2, accumulate_grad_batches=accumulate)

    whole = run(1)
    assert len(set(whole.rounds[0].lengths.tolist())) > 2
    for split in (run(3), run(8)):
        assert list(map(completions_of, split.rounds)) == list(map(completions_of, whole.rounds))
        for found, expected in zip(split.gradients, whole.gradients, strict=True):
            assert_same_tensors(found, expected)
        for name in ("loss/total", "loss/policy", "policy/entropy", "kl/reference"):
            assert split.metrics[1][name] == pytest.approx(whole.metrics[1][name], abs=1e-5)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_each_round_is_sampled_from_the_weights_of_its_first_step(accumulate):
    models = []

    class Snapshots(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 0:
                models.append(copy.deepcopy(module.policy.model))

    data = make_data(updates_per_round=2)
    run = fit(make_module(), data, callbacks=[Snapshots()], max_epochs=3, accumulate_grad_batches=accumulate)
    assert data.rounds == 3
    for model, experience in zip(models, run.rounds, strict=True):
        expected = []
        for group, ids in zip(experience.groups, completions_of(experience), strict=True):
            logits = model(torch.tensor([experience.prompts[group] + ids])).logits[0, -len(ids) - 1 : -1]
            expected += logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        assert experience.sampler_logprobs.tolist() == pytest.approx(expected, abs=1e-5)


def test_each_pass_of_a_round_uses_every_completion_once():
    witness = Witness()
    data = make_data(updates_per_round=5, epochs_per_round=2)
    experience = fit(make_module(), data, callbacks=[witness], accumulate_grad_batches=2).rounds[0]
    everything = sorted(zip(experience.groups.tolist(), completions_of(experience), strict=True))
    for steps in (range(5), range(5, 10)):
        assert sorted(row for step in steps for row in witness.steps[step]) == everything
        assert {len(witness.steps[step]) for step in steps} == {2, 3}


def test_the_seed_alone_decides_the_samples():
    def samples(seed, **data):
        torch.manual_seed(len(data))
        run = fit(make_module(seed=seed), make_data(["ab"], **data), max_epochs=2)
        return list(map(completions_of, run.rounds))

    first = samples(0)
    assert first[0][:4] != first[0][4:8]  # the same prompt in two slots
    assert samples(0, val_prompts=["cd"]) == first
    assert samples(1)[0] != first[0]


def ties_on_short_prompts(prompts, completion_ids):
    return [0.35 if len(p) < 3 else s for p, s in zip(prompts, never_ties(completion_ids), strict=True)]


@pytest.mark.parametrize("aggregation", ["token", "sequence", "constant"])
def test_skipping_zero_variance_groups_leaves_the_gradient_unchanged(aggregation):
    class ForwardsAll(GRPO):
        """A subclass that does not declare `allows_shortcuts`."""

    def run(algorithm):
        module = make_module(algorithm, reward=ties_on_short_prompts, kl_coef=0.0, aggregation=aggregation)
        witness = Witness()
        gradient = fit(module, make_data(["ab", "cdefg", "h"]), callbacks=[witness], accumulate_grad_batches=2)
        assert module.reference is None
        return gradient.gradients[0], len(witness.steps[0])

    (skipping, few) = run(GRPO)
    (forwarding, every) = run(ForwardsAll)
    assert (few, every) == (4, 12)
    assert_same_tensors(skipping, forwarding)


@pytest.mark.parametrize("advantage", ["grpo", "dr_grpo", "rloo"])
def test_a_round_of_zero_variance_groups_has_no_gradient(advantage):
    module = make_module(reward=lambda completions: [0.1] * len(completions), kl_coef=0.0, advantage=advantage)
    run = fit(module)
    assert not any(gradient.any() for gradient in run.gradients[0].values())
    assert run.metrics[0]["completion/tied"] == 1


def test_refilling_keeps_a_lone_win_and_replaces_a_constant_group():
    def one_win(prompts):
        return [0.5 if prompt == "ab" else float(index % 4 == 0) for index, prompt in enumerate(prompts)]

    data = make_data(["ab", "cd", "ef", "gh"], prompts_per_round=2, shuffle=False)
    run = fit(make_module(reward=one_win, refill_tries=3), data)
    assert run.rounds[0].prompts == [[5, 6], [7, 8]]
    assert run.rounds[0].scores.tolist() == [1, 0, 0, 0] * 2
    assert run.metrics[0]["reward/mean"] == pytest.approx((0.5 + 0.25 + 0.25) / 3)  # the dropped group too
    assert data.cursor == 3


def test_refilling_gives_up_on_a_constant_reward():
    data = make_data()
    with pytest.warns(UserWarning, match="After 2 `refill_tries`, only 0 of 3"):
        run = fit(make_module(reward=lambda completions: [0.5] * len(completions), refill_tries=2), data)
    assert data.cursor == 9
    assert len(run.rounds[0]) == 12


def test_best_of_n_returns_the_candidate_with_the_highest_reward():
    seen = []

    def length(completions):
        seen.extend(completions)
        return [None if len(text) == 8 else len(text) for text in completions]

    module = make_module(reward=length, val_sampling=Sampling(max_new_tokens=8, temperature=0))
    best = module.generate(["ab", "cde"], best_of=8)
    assert len(seen) == 16 and len(set(seen)) > 8  # though validation is greedy
    assert best == [max((text for text in group if len(text) < 8), key=len) for group in (seen[:8], seen[8:])]


def test_greedy_generation_is_the_models_own():
    model = make_model(vocab_size=16)
    module = make_module(policy=model, val_sampling=Sampling(max_new_tokens=8, temperature=0))
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, do_sample=False)[0, 3:]
    assert module.generate(["a", "cde"])[1] == module.tokenizer.decode(expected, skip_special_tokens=True)


def test_validation_scores_the_held_out_prompts():
    module = make_module(reward=lambda prompts: [len(prompt) for prompt in prompts], val_group_size=2, pass_score=2)
    metrics = fit(module, make_data(val_prompts=["a", "bcde"])).metrics[0]
    assert metrics["val/reward/mean"] == 2.5
    assert metrics["val/pass@2"] == 0.5
