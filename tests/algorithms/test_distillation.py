import re
import warnings

import pytest
import torch
from transformers import GenerationConfig

from lit_rlhf import Distillation, Episode, LoRA, UsageError
from lit_rlhf.callbacks import BeforeAfter, SampleObserver
from lit_rlhf.cli.comparison import Comparison
from lit_rlhf.rewards import Reward
from tests.algorithms.common import OwnModel, Scripted, _rows, check_against_plain
from tests.algorithms.plain import PlainDistillation
from tests.runs import PROMPTS, fit, make_data, make_module, make_trainer, never_ties
from tests.tiny import EOS, LETTERS, make_model, make_tokenizer, save_model

DIVERGENCES = [{}, {"divergence": "forward_kl"}, {"divergence": "jsd", "jsd_beta": 0.3}]


def teacher(family="llama", **options):
    return make_model(family, **{"vocab_size": 16, "seed": 1, "hidden_size": 48, "initializer_range": 0.2, **options})


def check(policy=None, reward=None, **settings):
    settings.setdefault("teacher", teacher())
    return check_against_plain(Distillation, policy, reward=reward, plain_kind=PlainDistillation, **settings)


@pytest.mark.parametrize("extra", [{"head_bytes": 8 * 4 * 16 * 3}, {"fast_path": False}], ids=["chunks", "fallback"])
@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_the_gradient_of_each_divergence(divergence, extra):
    module, run, _ = check(extra=extra, **divergence)
    assert module.policy.fast == module.teacher.fast == ("head_bytes" in extra)
    assert not [name for name in run.metrics[0] if name.startswith("reward/")]


@pytest.mark.parametrize("divergence", DIVERGENCES[1:], ids=str)
def test_soft_caps_on_both_sides_and_a_teacher_whose_head_is_padded(divergence):
    check(make_model("gemma2", vocab_size=16), teacher=teacher("gemma2", vocab_size=24), **divergence)


def test_a_teacher_may_be_a_module_of_ones_own():
    module, _, _ = check(teacher=OwnModel())
    assert module.policy.fast and not module.teacher.fast


def test_a_reward_adds_grpos_loss_and_an_unscored_completion_still_learns_from_the_teacher():
    def partly(completion_ids):
        scores = zip(never_ties(completion_ids), completion_ids, strict=True)
        return [score if ids[0] % 3 else None for score, ids in scores]

    _, run, plain = check(reward=partly, reward_coef=0.6, clip=0.05, rounds=2)
    assert 0 < run.metrics[0]["reward/unscored"] < 1 and plain.bites["clip_high"]


def test_with_asynchronous_rollouts_only_the_rewards_loss_is_weighted():
    check(reward=never_ties, ahead=1, rounds=2, epochs=1)


def test_a_tools_tokens_are_read_and_not_learnt():
    episode = Episode(ids=[9, 3, 4, 5, EOS], chosen=[True, False, False, True, True])
    check(extra={"sampler": Scripted(episode, [6, 7, EOS], [8, 8])})


def test_rewards_that_are_only_logged_change_nothing_and_raise_no_alarm():
    modules = [
        make_module(Distillation, reward=reward, teacher=teacher(), group_size=1, **options)
        for reward, options in ((None, {}), (Reward(never_ties, weight=0.0), {}), (never_ties, {"reward_coef": 0.0}))
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Over the last")
        runs = [fit(module, max_epochs=5) for module in modules]
    for module, run in zip(modules[1:], runs[1:], strict=True):
        torch.testing.assert_close(module.state_dict(), modules[0].state_dict(), rtol=0, atol=0)
        assert "reward/never_ties" in run.metrics[0]


def test_the_teacher_reads_a_prompt_once_and_each_token_once():
    module = make_module(Distillation, reward=None, teacher=teacher())
    read = []

    class Count(SampleObserver):
        def on_samples(self, trainer, module, stage, groups):  # The start-up checks are over.
            embeddings = module.teacher.model.get_input_embeddings()
            embeddings.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))

    (experience,) = fit(module, callbacks=[Count()]).rounds
    assert read == [sum(map(len, experience.prompts)) + len(experience.ids) - len(experience)]


def test_the_held_out_divergence_is_the_plain_one_and_training_lowers_it():
    class Keep(SampleObserver):
        def on_samples(self, trainer, module, stage, groups):
            self.groups = groups

    module = make_module(Distillation, reward=None, teacher=teacher(), val_group_size=4)
    kept = Keep()
    data = make_data(val_prompts=PROMPTS)
    (before,) = make_trainer(callbacks=[kept]).validate(module, datamodule=data, verbose=False)
    plain = PlainDistillation(policy=make_model(vocab_size=16), teacher=teacher())
    expected = torch.cat(list(plain.divergences(_rows(kept.groups)))).mean().item()
    assert before["val/loss/divergence"] == pytest.approx(expected, rel=1e-4)
    run = fit(module, data, max_epochs=20, check_val_every_n_epoch=20)
    assert run.metrics[-1]["val/loss/divergence"] < 0.8 * expected


@pytest.fixture
def folders(tmp_path):
    letters = {"policy": LETTERS, "teacher": LETTERS, "swapped": LETTERS[::-1]}
    return {
        name: save_model(tmp_path / name, tokenizer=make_tokenizer(each), seed=seed)
        for seed, (name, each) in enumerate(letters.items())
    }


def test_a_teacher_with_another_tokenizer_is_refused_before_anything_is_sampled(folders):
    loaded = type(teacher()).from_pretrained(folders["swapped"])
    for source in (folders["swapped"], loaded):
        sampler = Scripted([EOS])
        module = make_module(Distillation, folders["policy"], teacher=source, sampler=sampler)
        with pytest.raises(UsageError, match="another tokenizer than the policy: 12 tokens differ, such as 'a'"):
            fit(module)
        assert not sampler.prompts


def test_other_teachers_that_cannot_teach(tmp_path):
    teacher().save_pretrained(tmp_path)
    policy = make_model(vocab_size=16)
    for source, named in (
        (teacher(vocab_size=12), "has 12 tokens"),
        (policy, "pass a copy"),
        (tmp_path, "needs its tok"),
    ):
        with pytest.raises(UsageError, match=named):
            fit(make_module(Distillation, policy, teacher=source))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"divergence": "kl"}, "choose one of reverse_kl"),
        ({"divergence": "jsd", "jsd_beta": 1.0}, "between 0 and 1"),
        ({"jsd_beta": 0.9}, "no effect"),
        ({"reward": never_ties, "group_size": 1}, "at least 2"),
        ({"best_of": 2}, "need a `reward`"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(UsageError, match=named):
        Distillation("policy", "teacher", **options)


def test_a_checkpoint_holds_no_teacher_and_refuses_another(folders, tmp_path):
    module = make_module(Distillation, folders["policy"], None, teacher=folders["teacher"], lora=LoRA(r=2))
    fit(module)
    path = tmp_path / "run.ckpt"
    module.trainer.save_checkpoint(path)
    assert all("lora_" in name for name in torch.load(path, weights_only=True)["state_dict"])
    assert Distillation.load_from_checkpoint(path).generate(PROMPTS) == module.generate(PROMPTS)
    with pytest.raises(UsageError, match="teacher"):
        other = make_module(Distillation, folders["policy"], None, teacher=folders["policy"], lora=LoRA(r=2))
        fit(other, ckpt_path=path, max_epochs=2)


def test_a_run_without_a_reward_shows_its_divergence_and_its_samples(capsys):
    module = make_module(Distillation, reward=None, teacher=teacher())
    fit(module, make_data(val_prompts=PROMPTS), callbacks=[BeforeAfter()], enable_progress_bar=True)
    printed = capsys.readouterr().out
    assert re.search(r"round 1/1 \| divergence [\d.]+ \| length .* val divergence", printed)
    assert "Before" in printed and not re.search("no score|nan|reward", printed)
    groups = module.roll_out(module.trainer.datamodule.held_out("validate"), key=("val",)).groups
    assert "completion/length" in Comparison(["a", "b"], [groups, groups], module.held_out_metrics).as_html()


def test_the_teachers_stop_token_ends_a_sample_and_the_export_stops_there_too(tmp_path):
    module = make_module(Distillation, reward=None, teacher=teacher(eos_token_id=5), sampling={"max_new_tokens": 40})
    step = fit(module).rounds[0]
    completions = [ids.tolist() for ids in step.ids.split(step.lengths.tolist())]
    assert {ids[-1] for ids in completions} >= {EOS, 5} and not any(5 in ids[:-1] for ids in completions)
    module.export(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [EOS, 5]
