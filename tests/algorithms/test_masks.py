"""Which tokens are read, and which are trained on."""

import pytest
import torch
import transformers

from lit_rlhf import GRPO, PPO, Episode, Sampling, UsageError
from lit_rlhf.rewards import RewardModel
from tests.algorithms.common import (
    OwnTokenizer,
    Scripted,
    Witness,
    assert_same_tensors,
    check_against_plain,
    completions_of,
)
from tests.runs import fit, make_data, make_module
from tests.tiny import BOS, EOS, LETTERS, make_model, make_tokenizer


class FixedAdvantages(GRPO):
    def prepare(self, experience):
        return experience.replace(advantages=experience.ids / 10 - 0.6)


def scores_of(*scores):
    return lambda completions: list(scores)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_pad_id_means_nothing_even_when_it_is_eos(fast_path):
    def run(pad_token, prompt="a</s>b"):
        tokenizer = make_tokenizer(LETTERS, pad_token=pad_token)
        policy = make_model(vocab_size=16)
        policy.config.pad_token_id = tokenizer.pad_token_id
        sampler = Scripted([4, EOS], [5, 2, 6, 7, EOS])
        module = make_module(policy=policy, tokenizer=tokenizer, sampler=sampler, group_size=2, fast_path=fast_path)
        return fit(module, make_data([prompt], prompts_per_round=1))

    same = run("</s>")
    other = run("<unk>")
    assert same.rounds[0].prompts == [[3, EOS, 4]]
    assert same.rounds[0].mask.tolist() == [True] * 7
    assert_same_tensors(same.gradients[0], other.gradients[0], tolerance=0)
    # EOS is read in the prompt alone, so its embedding has a gradient only if it was attended to there.
    assert same.gradients[0]["policy.model.model.embed_tokens.weight"][EOS].any()


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_short_completion_without_eos_counts_its_own_tokens_only(fast_path):
    extra = {"sampler": Scripted([3, 4, 5], [6, 7, 8, 9, 10, 11, 12, EOS]), "group_size": 2, "fast_path": fast_path}
    _, run, _ = check_against_plain(PPO, epochs=1, extra=extra)  # which pads with another id
    experience = run.rounds[0]
    assert [int(mask.sum()) for mask in experience.mask.split(experience.lengths.tolist())] == [3, 8] * 3


@pytest.mark.parametrize("fast_path", [True, False])
def test_every_stop_id_of_the_model_ends_a_completion(fast_path):
    policy = make_model("phi", vocab_size=16)
    policy.generation_config.eos_token_id = [EOS, 9]
    policy.lm_head.bias.data[9] = 50.0
    module = make_module(PPO, policy, scores_of(*[1.0] * 12), missing_eos_penalty=5.0, fast_path=fast_path)
    run = fit(module)
    assert completions_of(run.rounds[0]) == [[9]] * 12
    assert run.rounds[0].scores.tolist() == [1.0] * 12
    assert run.metrics[0]["completion/truncated"] == 0


@pytest.mark.parametrize("prompt", ["hello", [{"role": "user", "content": "hello"}]], ids=["plain", "chat"])
def test_sampler_learner_and_reward_model_each_read_one_bos(prompt):
    tokenizer = make_tokenizer(adds_bos=True)
    sampler = Scripted([20, EOS], [21, EOS])
    read = {}
    policy = make_model()
    scorer = make_model(kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    for name, model in (("learner", policy), ("reward", scorer)):
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids, name=name: read.update({name: ids[0]}))
    reward = RewardModel(scorer, tokenizer=tokenizer)
    module = make_module(GRPO, policy, reward, tokenizer=tokenizer, sampler=sampler, group_size=2, kl_coef=0.0)
    fit(module, make_data([prompt], prompts_per_round=1))
    for ids in (*sampler.prompts, *read["learner"].tolist(), *read["reward"].tolist()):
        assert ids[0] == BOS and ids.count(BOS) == 1


def test_a_reward_models_score_does_not_depend_on_the_rest_of_the_round():
    tokenizer = make_tokenizer()
    witness = Witness()
    scorer = make_model("gpt2", kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    reward = RewardModel(scorer, tokenizer=tokenizer)
    sampler = Scripted([20, EOS], [21] * 8)
    module = make_module(GRPO, make_model("gpt2"), reward, tokenizer=tokenizer, sampler=sampler, group_size=2)
    run = fit(module, make_data(["a", "b" * 40], prompts_per_round=2), callbacks=[witness])
    alone = [reward(prompts=[s.prompt.content], completions=[s.text])[0] for group in witness.rounds[0] for s in group]
    assert run.rounds[0].scores.tolist() == pytest.approx(alone, abs=1e-5)


def test_an_overlong_chat_is_dropped_whole_and_the_rest_keep_their_header():
    tokenizer = make_tokenizer()
    sampler = Scripted([20, EOS], [21, EOS])
    chats = [[{"role": "user", "content": text}] for text in ("hi", "x" * 50, "there")]
    module = make_module(policy=make_model(), tokenizer=tokenizer, sampler=sampler)
    with pytest.raises(UsageError, match="`max_prompt_tokens`"):
        fit(module, make_data(chats, max_prompt_tokens=30))
    data = make_data(chats, max_prompt_tokens=30, overlong="drop", prompts_per_round=2, shuffle=False)
    experience = fit(module, data).rounds[0]
    assert data.num_prompts == len(chats) - 1
    assert experience.prompts == sampler.prompts
    assert tokenizer.batch_decode(sampler.prompts) == [f"<s><user>{text}</s><assistant>" for text in ("hi", "there")]


def test_sampled_ids_are_never_tokenised_again():
    tokenizer = OwnTokenizer()
    witness = Witness()
    split = [3, 4, EOS]
    two_turns = Episode(ids=[3, 4, 5, 3, 4, EOS], chosen=[True, True, False, True, True, True])
    assert tokenizer.encode(tokenizer.decode(split)) == [1]
    module = make_module(tokenizer=tokenizer, sampler=Scripted(split, two_turns), group_size=2)
    fit(module, make_data(["c"], prompts_per_round=1), callbacks=[witness])
    assert witness.steps[0] == [(0, split), (0, two_turns.ids)]
    assert [sample.text for sample in witness.rounds[0][0]] == ["ab", "abcab"]


@pytest.mark.parametrize("aggregation", ["token", "sequence", "constant"])
def test_a_masked_truncated_completion_leaves_the_gradient_unchanged(aggregation):
    def run(*completions):
        settings = {"group_size": len(completions), "aggregation": aggregation, "entropy_coef": 0.1}
        module = make_module(FixedAdvantages, sampler=Scripted(*completions), mask_truncated=True, **settings)
        return fit(module, make_data(prompts_per_round=1))

    finished = ([3, 4, 5, EOS], [9, EOS])
    truncated = [7] * 8
    alone = run(*finished)
    beside = run(*finished, truncated)
    assert_same_tensors(beside.gradients[0], alone.gradients[0])
    assert completions_of(beside.rounds[0])[-1] == truncated
    assert beside.metrics[0]["completion/length"] == pytest.approx(14 / 3)
    assert beside.metrics[0]["completion/truncated"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
@pytest.mark.parametrize("cause", ["truncated", "unscored"])
def test_a_round_with_nothing_to_count_stays_finite(algorithm, cause):
    reward = scores_of(*[None if cause == "unscored" else float(index) for index in range(12)])
    sampler = Scripted([3] * 8) if cause == "truncated" else None
    run = fit(make_module(algorithm, reward=reward, sampler=sampler, mask_truncated=True))
    assert not any(gradient.any() for gradient in run.gradients[0].values())
    assert run.metrics[0]["loss/total"] == 0
    assert torch.tensor(list(run.metrics[0].values())).isfinite().all()


@pytest.mark.parametrize("completions", [([3, EOS], [9, 10, EOS], [5, EOS]), ([3], [9], [5])], ids=["long", "single"])
def test_an_unscored_completion_is_no_part_of_the_baseline_or_the_gradient(completions):
    def run(completions, *scores):
        settings = {"advantage": "dr_grpo", "group_size": len(scores), "entropy_coef": 0.1}
        module = make_module(reward=scores_of(*scores), sampler=Scripted(*completions), **settings)
        return fit(module, make_data(prompts_per_round=1))

    with_gap = run(completions, 1.0, None, 3.0)
    without = run(completions[::2], 1.0, 3.0)
    experience = with_gap.rounds[0]
    assert torch.equal(experience.advantages, experience.per_token(torch.tensor([-1.0, 0.0, 1.0])))
    assert experience.scores[1].isnan()
    assert with_gap.metrics[0]["reward/mean"] == 2
    assert_same_tensors(with_gap.gradients[0], without.gradients[0])


def test_undiscounted_returns_equal_the_score_and_the_first_value_ignores_the_completion():
    settings = {"kl_coef": 0.0, "gae_lambda": 1.0, "value_init": "orthogonal"}
    experience = fit(make_module(PPO, **settings)).rounds[0]
    torch.testing.assert_close(experience.returns, experience.per_token(experience.scores), rtol=0, atol=1e-5)
    starts = (experience.lengths.cumsum(0) - experience.lengths).view(3, 4)
    first_values = experience.old_values[starts]
    assert experience.ids[starts].float().std(1).min() > 0
    assert first_values.std(1).max() < 1e-6 and first_values.std(0).min() > 0.01


def test_a_stop_string_ends_a_completion_without_truncating_it():
    witness = Witness()
    fit(make_module(sampling=Sampling(max_new_tokens=8, stop=["a", "c"])), callbacks=[witness])
    stopped = [sample for group in witness.rounds[0] for sample in group if set(sample.text) & set("ac")]
    assert stopped
    assert not any(sample.episode.truncated or set(sample.text[:-1]) & set("ac") for sample in stopped)


@pytest.mark.parametrize(("algorithm", "settings"), [(PPO, {"gamma": 0.9, "gae_lambda": 0.7}), (GRPO, {})])
@pytest.mark.parametrize("aggregation", ["token", "sequence"])
def test_credit_and_the_losss_weights_are_the_same_across_replies_of_any_length(algorithm, settings, aggregation):
    def by_token(ids):
        """Huge at a reply's token, 15."""
        return torch.where(ids == 15, 1e3, ids / 10)

    def prepared(*spans):
        turns = [[3, 4], [5], [6, 7]], [[8], [9, 10], [11]]
        rows = [[token for turn, n in zip(each, spans, strict=True) for token in turn + [15] * n] for each in turns]
        sampler = Scripted(*(Episode(ids=ids, chosen=[token != 15 for token in ids]) for ids in rows))
        options = {"sampler": sampler, "group_size": 2, "kl_in": "reward", "kl_coef": 0.5, "aggregation": aggregation}
        module = make_module(algorithm, reward=scores_of(1.0, -2.0), **options, **settings)
        batches = []
        module.measure = lambda x, _: x.replace(
            old_values=-by_token(x.ids), old_logprobs=-x.ids / 10, reference_logprobs=-by_token(x.ids) / 2
        )
        module.on_train_batch_start = lambda batch, _: batches.append(batch)
        fit(module, make_data(["a"], prompts_per_round=1))
        (batch,) = batches
        assert not batch.weights[~batch.mask].any()
        return torch.stack([batch.advantages[batch.mask], batch.weights[batch.mask]])

    without = prepared(0, 0, 0)
    assert without[0].unique().numel() > 1
    torch.testing.assert_close(prepared(1, 0, 1), without)
    torch.testing.assert_close(prepared(7, 2, 5), without)
