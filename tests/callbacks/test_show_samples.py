from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import PPO, LoRA, UsageError
from lit_rlhf.callbacks import ShowSamples, show_samples
from tests.runs import fit, make_data, make_module
from tests.tiny import make_model


@pytest.fixture
def tables(monkeypatch):
    seen = []
    monkeypatch.setattr(show_samples, "log_table", lambda trainer, key, rows, step: seen.append(rows))
    return seen


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture(scope="module")
def start():
    return untrained_replies()


def untrained_replies(**options):
    with mock.patch.object(show_samples, "log_table") as log_table:
        fit(make_module(lr=0.0, kl_coef=0.0, **options), callbacks=[ShowSamples(1)])
    return column(log_table.call_args.args[2], "Policy")


@pytest.mark.parametrize("options", [{"algorithm": PPO}, {"kl_coef": 0.0}, {"lora": LoRA(r=2)}])
def test_the_reference_stays_while_the_policy_moves(tables, start, options):
    fit(make_module(lr=0.05, **options), callbacks=[ShowSamples(2)], max_epochs=5)
    assert [column(rows, "Reference") for rows in tables] == [start, start]
    assert column(tables[-1], "Policy") != start


def test_a_reference_of_another_architecture_speaks_for_itself(tables):
    expected = untrained_replies(policy=make_model("gpt2", vocab_size=16, seed=5))
    fit(make_module(reference=make_model("gpt2", vocab_size=16, seed=5)), callbacks=[ShowSamples(1)])
    assert column(tables[0], "Reference") == expected


@pytest.mark.parametrize(
    ("options", "from_the_start"), [({}, False), ({"lora": LoRA(r=2)}, False), ({"kl_coef": 0.0}, True)]
)
def test_a_resumed_run_shows_the_same_reference(tables, start, tmp_path, options, from_the_start):
    callbacks = [ModelCheckpoint(tmp_path, save_last=True), *[ShowSamples(9)] * from_the_start]
    fit(make_module(lr=0.05, **options), callbacks=callbacks, enable_checkpointing=True, max_epochs=3)
    callbacks = [ModelCheckpoint(tmp_path, save_last=True), ShowSamples(1)]
    resume = {"ckpt_path": tmp_path / "last.ckpt", "enable_checkpointing": True, "max_epochs": 4}
    fit(make_module(lr=0.05, **options), callbacks=callbacks, **resume)
    assert column(tables[0], "Reference") == start != column(tables[0], "Policy")


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
def test_training_is_the_same_with_it(lora):
    plain, shown = (fit(make_module(lora=lora), callbacks=extra, max_epochs=2) for extra in ([], [ShowSamples(1)]))
    assert all(torch.equal(a.ids, b.ids) for a, b in zip(plain.rounds, shown.rounds, strict=True))
    torch.testing.assert_close(plain.gradients, shown.gradients, rtol=0, atol=0)


def test_it_prints_the_ground_truth_and_obeys_no_markup(capsys):
    rows = [{"question": "[red]a\x1b[2J", "answer": "#### 42"}]
    fit(make_module(), make_data(val_prompts=rows), callbacks=[ShowSamples(1)], limit_val_batches=0)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Reference", "Policy", "Ground truth", "42", r"[red]a\x1b[2J"))
    assert "\x1b[2J" not in printed


def test_given_prompts_are_shown(tables):
    fit(make_module(), callbacks=[ShowSamples(1, prompts=["ccc", "dd", "e"], shown=2)])
    assert column(tables[0], "Prompt") == ["ccc", "dd"]
    assert list(tables[0][0]) == ["Prompt", "Reference", "Policy"]


@pytest.mark.parametrize("options", [{"every_n_rounds": 0}, {"shown": 0}, {"prompts": "one"}, {"prompts": []}])
def test_bad_settings_are_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        ShowSamples(**options)
