"""An export is whole or absent, destroys nothing, and holds what was trained."""

import json
import os
import shutil

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lit_rlhf import GRPO, LoRA, UsageError
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints.card import model_card
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.rewards import RewardModel
from tests.checkpoints.common import contents, keeps_last, logits, messages, on_strategy, prepared, run
from tests.processes.jobs import LORA
from tests.tiny import LETTERS, make_model, make_tokenizer, save_model


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    return run(base, root, 2), root / "checkpoints/last.ckpt"


@pytest.mark.parametrize("source", ["policy", "reference", "reward"])
def test_a_model_that_the_run_loads_is_never_replaced(base, tmp_path, source):
    folders = {name: str(shutil.copytree(base, tmp_path / name)) for name in ("policy", "reference")}
    make_model(vocab_size=16, kind=AutoModelForSequenceClassification, num_labels=1).save_pretrained(
        tmp_path / "reward"
    )
    reward = RewardModel(str(tmp_path / "reward"), tokenizer=make_tokenizer(LETTERS), template="{prompt}{response}")
    options = {"module": {"reference": folders["reference"], "kl_coef": 0.1, "reward": reward}}
    model = run(folders["policy"], tmp_path / "run", 1, **options)
    before = contents(tmp_path / source)
    link = tmp_path / "link"
    link.symlink_to(tmp_path / source)
    for export in (
        lambda: model.export(link),
        lambda: export_checkpoint(tmp_path / "run", link),
        lambda: run(folders["policy"], tmp_path / "other", 1, callbacks=[ExportCallback(str(link))], **options),
    ):
        with pytest.raises(UsageError, match="the run loads that folder"):
            export()
    assert contents(tmp_path / source) == before
    assert not list((tmp_path / "other").rglob("*.ckpt"))


def test_the_subfolder_that_a_run_loads_is_refused_too(base, tmp_path):
    source = shutil.copytree(base, tmp_path / "models/first")
    moved = shutil.copytree(base, tmp_path / "moved/first")
    model = run(str(source.parent), tmp_path / "run", 1, module={"model_kwargs": {"subfolder": "first"}})
    for export in (
        lambda: model.export(source),
        lambda: export_checkpoint(tmp_path / "run", source),
        lambda: export_checkpoint(tmp_path / "run", moved, policy=str(moved.parent)),
    ):
        with pytest.raises(UsageError, match="the run loads that folder"):
            export()


def test_another_model_is_backed_up_and_other_files_stay(tmp_path):
    plain = save_model(tmp_path / "plain", tokenizer=make_tokenizer(LETTERS, chat=False), num_hidden_layers=1)
    out = tmp_path / "out"
    save_model(out, "gpt2")
    other = contents(out)
    own = {"notes.txt": b"mine", "README.md": b"# My notes", "plots/a.png": b"png"}
    for name, content in own.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    model = run(plain, tmp_path / "run", 1)
    with messages() as said:
        model.export(out)
    assert "chat_template.jinja" in other
    assert AutoTokenizer.from_pretrained(out).chat_template is None
    assert torch.equal(logits(out), logits(model.policy.model))
    assert own.items() <= contents(out).items()
    assert contents(tmp_path / "earlier/unknown/out") == other
    assert str(tmp_path / "earlier/unknown/out") in said[0]
    assert (out / "model_card.md").exists()


def test_an_export_replaces_its_own_state_unless_a_file_was_edited(trained, tmp_path):
    model, checkpoint = trained
    model.export(tmp_path / "out")
    export_checkpoint(checkpoint, tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]
    (tmp_path / "out/README.md").write_text("My own card")
    model.export(tmp_path / "out")
    assert (tmp_path / f"earlier/{model.run_metadata.run}-step2/out/README.md").read_text() == "My own card"


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_leaves_each_model_whole_or_absent(base, trained, tmp_path, monkeypatch):
    model = trained[0]
    old = logits(base)
    new = logits(trained[0].policy.model)

    def loadable(root):
        found = [path.parent for path in root.rglob("config.json") if ".partial" not in str(path)]
        assert all(AutoTokenizer.from_pretrained(folder).encode("ab") for folder in found)
        return [logits(folder) for folder in found]

    def dying(function, countdown):
        def call(*arguments, **options):
            if str(tmp_path) in str(arguments[0]) and not next(countdown, 0):
                raise Killed
            return function(*arguments, **options)

        return call

    for survived in range(100):
        out = shutil.copytree(base, tmp_path / str(survived) / "out")
        try:
            with monkeypatch.context() as patch:
                countdown = iter([1] * survived)
                for name in ("rename", "replace", "unlink"):
                    patch.setattr(os, name, dying(getattr(os, name), countdown))
                model.export(out)
            break
        except Killed:
            left = loadable(out.parent)
            assert any(torch.equal(loaded, old) for loaded in left)
            assert all(torch.equal(loaded, old) or torch.equal(loaded, new) for loaded in left)
            model.export(out)
            assert torch.equal(logits(out), new)
    assert 10 < survived < 99


def lose_the_export(base, strategy, root):
    def launch():
        return run(base, root, 1, strategy, callbacks=[keeps_last(), ExportCallback()], ckpt_path="last").trainer

    trainer = launch()
    if trainer.is_global_zero:
        shutil.copytree(root / "export", root / "expected")
        (root / "export/model.safetensors").unlink()
    trainer.strategy.barrier()
    launch()
    if trainer.is_global_zero:
        (root / "export/generation_config.json").write_text("{}")  # a user's edit stays
    written = (root / "export/model.safetensors").stat().st_mtime_ns
    launch()
    assert (root / "export/model.safetensors").stat().st_mtime_ns == written


@pytest.mark.parametrize("strategy", ["single", *(pytest.param(s, marks=pytest.mark.slow) for s in ("zero3", "fsdp2"))])
def test_a_finished_run_makes_up_its_export_once(base, tmp_path, strategy):
    on_strategy(strategy, lose_the_export, base, tmp_path)
    assert torch.equal(logits(tmp_path / "export"), logits(tmp_path / "expected"))


@pytest.mark.parametrize(
    ("folder", "adapter", "cause"), [("file/out", False, "file/out: Not a directory"), ("out", True, "with `lora`")]
)
def test_an_export_that_would_fail_is_refused_before_training(base, tmp_path, folder, adapter, cause):
    (tmp_path / "file").touch()
    trainer, model, data = prepared(
        base, tmp_path, 1, callbacks=[ExportCallback(str(tmp_path / folder), adapter=adapter)]
    )
    with pytest.raises(UsageError, match=cause):
        trainer.fit(model, datamodule=data)
    assert trainer.global_step == 0


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_generation_config_that_transformers_would_not_save_is_kept(base, tmp_path, lora):
    odd = shutil.copytree(base, tmp_path / "odd")
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [1, 2]}
    (odd / "generation_config.json").write_text(json.dumps(settings))
    run(str(odd), tmp_path / "run", 1, module={"lora": lora}).export(tmp_path / "live")
    export_checkpoint(tmp_path / "run", tmp_path / "saved")
    for name in ("live", "saved"):
        found = AutoModelForCausalLM.from_pretrained(tmp_path / name).generation_config
        assert {key: getattr(found, key) for key in settings} == settings
        assert not found.do_sample


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "lora", [None, LORA, LoRA(r=2, modules_to_save=["embed_tokens", "lm_head"])], ids=["full", "lora", "lora and ends"]
)
def test_added_tokens_reach_every_export(tmp_path, lora, tied):
    base = save_model(
        tmp_path / "base", tokenizer=make_tokenizer(LETTERS), num_hidden_layers=1, tie_word_embeddings=tied
    )
    policy = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>", "<done>"])
    policy.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = run(
        policy, tmp_path / "run", 2, module={"lora": lora, "tokenizer": tokenizer}, data={"prompts": ["a<tool>"]}
    )
    ids = torch.tensor([tokenizer.encode("a<tool>b<done>")])
    expected = model.policy.model(ids).logits

    def check(loaded, folder):
        assert AutoTokenizer.from_pretrained(folder).encode("a<tool>b<done>") == ids[0].tolist()
        torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-5, rtol=0)

    export_checkpoint(tmp_path / "run", tmp_path / "whole")
    check(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), tmp_path / "whole")
    if not lora:
        return
    model.export(tmp_path / "live", adapter=True)
    export_checkpoint(tmp_path / "run", tmp_path / "saved", adapter=True)
    for folder in (tmp_path / "live", tmp_path / "saved"):
        fresh = AutoModelForCausalLM.from_pretrained(base)
        fresh.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        check(PeftModel.from_pretrained(fresh, folder), folder)
        onward = GRPO(str(folder), "tests.runs.never_ties")
        onward.configure_model()
        check(onward.policy.model, folder)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_bf16_is_the_fp32_export_rounded_once(base, tmp_path, lora):
    model = run(base, tmp_path / "run", 1, module={"lora": lora})
    model.export(tmp_path / "full")
    model.export(tmp_path / "live", dtype=torch.bfloat16)
    export_checkpoint(tmp_path / "run", tmp_path / "saved", dtype="bfloat16")
    expected = {name: value.bfloat16() for name, value in load_file(tmp_path / "full/model.safetensors").items()}
    for folder in (tmp_path / "live", tmp_path / "saved"):
        torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, atol=0, rtol=0)
        assert AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype == torch.bfloat16
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def blocks(card):
    """Return the YAML blocks of a card."""
    return [
        yaml.safe_load(token.content) for token in MarkdownIt().parse(ModelCard(card).text) if token.type == "fence"
    ]


def test_the_card_names_the_base_the_algorithm_the_settings_and_the_metrics(base, trained, tmp_path):
    model, checkpoint = trained
    model.export(tmp_path / "live")
    export_checkpoint(checkpoint, tmp_path / "saved")
    card = (tmp_path / "live/README.md").read_text()
    training, metrics, settings = blocks(card)
    assert card == (tmp_path / "saved/README.md").read_text()
    assert training == {"base_model": base, "algorithm": "GRPO", "steps": 2, "run": model.run_metadata.run}
    assert metrics["reward/mean"] == pytest.approx(float(model.trainer.callback_metrics["reward/mean"]), rel=1e-5)
    assert settings["group_size"] == 4
    assert settings["sampling"]["max_new_tokens"] == 3


def test_a_card_keeps_text_as_text_and_leaves_out_secrets():
    text = "```\n<script>\n````\n# é"
    judge = {"rubric": text, "api_key": "hidden", "url": "https://me:hidden@judge.test/v1", "max_tokens": 5}
    card = model_card(RunMetadata(), base="org/model", settings={"reward": [judge]}, adapter=True)
    assert "hidden" not in card
    assert ModelCard(card).data.base_model == "org/model"
    assert blocks(card)[-1]["reward"] == [judge | {"api_key": "<secret>", "url": "https://<secret>@judge.test/v1"}]
