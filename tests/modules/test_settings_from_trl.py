"""Objects and files that a TRL script already has are taken as they are."""

import peft
import pytest
import torch

from lit_rlhf import GRPO, ExperienceDataModule, LoRA, UsageError
from lit_rlhf.checkpoints.format import lit_rlhf_part
from tests.runs import fit, make_data, make_module, make_trainer
from tests.tiny import CHAT_TEMPLATE, make_model


def adapter_shapes(model):
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    "fields",
    [{}, {"r": 2, "target_modules": ["v_proj", "up_proj"], "task_type": "CAUSAL_LM"}, {"target_modules": "all-linear"}],
)
def test_a_lora_config_adapts_the_layers_that_peft_would(fields):
    module = make_module(lora=peft.LoraConfig(**fields))
    fit(module)
    expected = peft.inject_adapter_in_model(peft.LoraConfig(**fields), make_model(vocab_size=16))
    assert adapter_shapes(module.policy.model) == adapter_shapes(expected)
    assert module.lora.lora_alpha == peft.LoraConfig().lora_alpha


def test_a_checkpoint_stores_a_lora_config(base, tmp_path):
    trainer = make_trainer()
    trainer.fit(make_module(policy=base, lora=peft.LoraConfig(r=2)), datamodule=make_data())
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    loaded = GRPO.load_from_checkpoint(tmp_path / "run.ckpt", allow="tests")
    assert loaded.lora == LoRA(r=2, lora_alpha=8, target_modules=None)


def test_a_lora_config_with_a_field_that_would_be_lost_is_refused_and_its_advice_works():
    config = peft.LoraConfig(use_dora=True, rank_pattern={"q_proj": 2})
    with pytest.raises(UsageError, match=r"rank_pattern, use_dora.*get_peft_model"):
        make_module(lora=config)
    trained = fit(make_module(policy=peft.get_peft_model(make_model(vocab_size=16), config))).gradients[0]
    assert any("lora_magnitude_vector" in name for name in trained)


@pytest.mark.parametrize("as_setting", [str, lambda path: path])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_chat_template_is_read_from_its_file(tmp_path, as_setting, encoding, newline):
    template = f"é\n{CHAT_TEMPLATE}"
    path = tmp_path / "mine.jinja"
    path.write_text(template, encoding, newline=newline)
    assert ExperienceDataModule(["ab"], chat_template=as_setting(path)).format_settings()["chat_template"] == template


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"\xe9{{ x }}", "as UTF-8 text"), (b"", "must be the text of")]
)
def test_a_chat_templates_file_that_cannot_be_used_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        ExperienceDataModule(["ab"], chat_template=tmp_path / "mine.jinja")


def test_a_checkpoint_holds_its_templates_text_and_cannot_name_a_file_to_read(base, tmp_path):
    (tmp_path / "mine.jinja").write_text(CHAT_TEMPLATE)
    trainer = make_trainer()
    trainer.fit(make_module(policy=base), datamodule=make_data(chat_template=tmp_path / "mine.jinja"))
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    loaded = GRPO.load_from_checkpoint(tmp_path / "run.ckpt", allow="tests")
    assert loaded.prompt_format["chat_template"] == CHAT_TEMPLATE

    checkpoint = torch.load(tmp_path / "run.ckpt")
    lit_rlhf_part(checkpoint)["state"]["prompt_format"]["chat_template"] = str(tmp_path / "mine.jinja")
    torch.save(checkpoint, tmp_path / "edited.ckpt")
    with pytest.raises(UsageError, match="names the file"):
        GRPO.load_from_checkpoint(tmp_path / "edited.ckpt", allow="tests")
    with pytest.raises(UsageError, match="names the file"):
        fit(make_module(policy=base), ckpt_path=tmp_path / "edited.ckpt", max_epochs=2)
