"""Sampler, learner and reference all see softmax(logits / temperature), and nothing else."""

import json
import warnings

import pytest
import torch
import transformers

from lit_rlhf import GRPO, PPO, LoRA, Sampling
from tests.algorithms.common import Scripted, assert_same_tensors, completions_of, weights_of
from tests.runs import fit, make_data, make_module
from tests.tiny import EOS, LETTERS, make_model, make_tokenizer, save_model


def assert_ratio_is_one(metrics):
    assert metrics["policy/ratio"] == pytest.approx(1, abs=1e-5)
    assert metrics["policy/sampler_gap"] < 1e-5
    assert metrics["kl/old_policy"] < 1e-10
    assert metrics["policy/clip_fraction"] == 0
    assert abs(metrics["kl/reference"]) < 1e-4


@pytest.mark.parametrize(
    ("sampling", "fast_path"),
    [
        *[(each, True) for each in ({}, {"temperature": 0.5}, {"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5})],
        ({"temperature": 0.5, "min_p": 0.5}, False),
    ],
    ids=str,
)
def test_every_logprob_agrees_before_an_update(sampling, fast_path):
    module = make_module(sampling=Sampling(max_new_tokens=8, **sampling), lr=0.0, fast_path=fast_path)
    run = fit(module, make_data(epochs_per_round=2))
    experience = run.rounds[0]
    assert_ratio_is_one(run.metrics[0])
    for logprobs in (experience.old_logprobs, experience.reference_logprobs, module.policy(experience).logprobs):
        torch.testing.assert_close(logprobs, experience.sampler_logprobs, rtol=0, atol=1e-5)


def test_values_do_not_depend_on_temperature():
    def values(temperature):
        sampling = Sampling(max_new_tokens=8, temperature=temperature)
        module = make_module(PPO, sampling=sampling, sampler=Scripted([3, 4, EOS]), value_init="orthogonal")
        return fit(module).rounds[0].old_values

    cold = values(0.5)
    assert cold.any() and torch.equal(cold, values(1.5))


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_models_generation_config_neither_reaches_the_sampler_nor_changes(tmp_path, fast_path):
    folder = save_model(tmp_path / "model", "gpt2")
    transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0, eos_token_id=EOS).save_pretrained(
        folder
    )
    module = make_module(GRPO, folder, sampling=Sampling(max_new_tokens=1), fast_path=fast_path)
    prompt = "".join(map(chr, range(97, 117)))
    rendered = make_data().render([prompt], module.tokenizer, room=None)
    samples = module.roll_out(rendered, key=("test",), group_size=3000, scored=False).groups[0]
    counts = torch.tensor([sample.episode.ids[0] for sample in samples]).bincount(minlength=103)
    expected = 3000 * module.policy.model(torch.tensor([rendered[0].ids])).logits[0, -1].softmax(-1)
    assert counts.count_nonzero() > 90
    assert ((counts - expected) ** 2 / expected).sum() < 160  # chi-squared, 4 deviations above its mean of 102

    module.export(tmp_path / "export")
    for name in ("generation_config.json", "config.json"):
        before, after = (json.loads((tmp_path / place / name).read_text()) for place in ("model", "export"))
        assert after == before


@pytest.mark.parametrize(
    ("family", "dropout", "settings"),
    [
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}, {}),
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}, {"fast_path": False}),
        ("llama", {"attention_dropout": 0.5}, {"lora": LoRA(r=2, lora_dropout=0.5)}),
        ("falcon", {"attention_dropout": 0.5, "hidden_dropout": 0.5}, {}),  # which reads them from its config
    ],
)
def test_dropout_never_moves_the_ratio_even_after_validation(family, dropout, settings):
    policy = make_model(family, vocab_size=16, **dropout)
    module = make_module(GRPO, policy, lr=0.0, **settings)
    for name, parameter in module.policy.named_parameters():
        if "lora_B" in name:  # a zero adapter would hide its dropout
            parameter.data.fill_(0.05)
    run = fit(module, make_data(epochs_per_round=2, val_prompts=["ab"]), max_epochs=2, num_sanity_val_steps=1)
    for metrics in run.metrics:
        if "lora" in settings:
            metrics = metrics | {"kl/reference": 0}
        assert_ratio_is_one(metrics)
    assert {name: getattr(policy.config, name) for name in dropout} == dropout


@pytest.mark.parametrize("fast_path", [True, False])
def test_gradient_checkpointing_recomputes_layers_and_leaves_the_cache_alone(fast_path):
    def run(checkpointing):
        module = make_module(kl_coef=0.0, fast_path=fast_path, gradient_checkpointing=checkpointing)
        calls = []
        layer = module.policy.model.model.layers[0]
        layer.input_layernorm.register_forward_pre_hook(lambda _, x: calls.append((torch.is_grad_enabled(), x[0])))
        record = fit(module, make_data(val_prompts=["ab"]), max_epochs=2)
        passes = sum(learning for learning, _ in calls)
        calls.clear()
        text = module.generate(["cdefg"], sampling=Sampling(max_new_tokens=6, temperature=0))
        return record, passes, text, [inputs.shape[1] for _, inputs in calls]

    (on, twice, text, widths) = run(True)
    (off, once, plain_text, _) = run(False)
    assert (once, twice) == (2, 4)
    assert len(widths) > 1 and widths == [5] + [1] * (len(widths) - 1)
    assert text == plain_text
    assert list(map(completions_of, on.rounds)) == list(map(completions_of, off.rounds))
    assert_same_tensors(on.gradients[0], off.gradients[0])


def test_top_k_sampling_with_kl_in_the_reward_gives_a_warning():
    with pytest.warns(UserWarning, match="`top_k`.*KL in the reward"):
        make_module(PPO, sampling=Sampling(top_k=5))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make_module(PPO)
        make_module(GRPO, sampling=Sampling(top_k=5))


def test_small_updates_move_a_bf16_checkpoint_as_far_as_an_fp32_one(tmp_path):
    def movement(policy):
        module = make_module(GRPO, policy, lr=1e-6, kl_coef=0.0)
        module.configure_model()
        start = weights_of(module.policy)
        fit(module, make_data(epochs_per_round=20))
        moves = [(now - start[name]).flatten() for name, now in weights_of(module.policy).items()]
        return float(torch.cat(moves).abs().mean())

    def rounded():
        return make_model(vocab_size=16).bfloat16()

    rounded().save_pretrained(tmp_path)
    make_tokenizer(LETTERS).save_pretrained(tmp_path)
    expected = movement(rounded().float())
    assert expected > 1e-5
    assert movement(str(tmp_path)) == pytest.approx(expected, rel=0.01)
    assert movement(rounded()) == pytest.approx(expected, rel=0.01)
