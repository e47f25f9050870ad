"""Any checkpoint becomes a folder that transformers loads alone, and a module again."""

import functools
import time
from unittest import mock

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from lit_rlhf import GRPO, PPO, LoRA, Sampling, UsageError
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.checkpoints.common import IDS, logits
from tests.processes.jobs import LORA, SaveEachStep, set_up, train
from tests.processes.launch import launch_shared, shared_ranks
from tests.runs import never_ties, sgd
from tests.tiny import CHAT_TEMPLATE, LETTERS, make_model, make_tokenizer, save_model

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}m"


def trained_here(policy, algorithm="ppo", data=None, **module):
    trainer, model, data, _ = set_up(policy, algorithm=algorithm, module={"optimizer": sgd, **module}, data=data)
    trainer.fit(model, datamodule=data)
    return trainer, model


@functools.cache
def trained_logits(base, with_lora):
    return logits(trained_here(base, lora=LORA if with_lora else None)[1].policy.model)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    "strategy",
    ["single", *(pytest.param(s, marks=pytest.mark.slow) for s in ("zero1", "zero2+offload", "zero3", "fsdp2"))],
)
def test_exports_give_the_trained_policys_logits(base, tmp_path, strategy, lora):
    expected = trained_logits(base, with_lora=bool(lora))
    assert (expected - logits(base)).abs().max() > 1e-2
    options = {
        "module": {"optimizer": sgd, "lora": lora},
        "callbacks": [SaveEachStep(tmp_path)],
        "export": tmp_path / "live",
    }
    if strategy == "single":
        train(base, strategy, "ppo", **options)
    else:
        launch_shared(train, base, strategy, "ppo", **options)
    checkpoint = tmp_path / "end-4.ckpt"
    export_checkpoint(checkpoint, tmp_path / "saved")
    for folder in (tmp_path / "live", tmp_path / "saved"):
        torch.testing.assert_close(logits(folder), expected, atol=1e-4, rtol=0)
        assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE
        assert not (folder / "adapter_config.json").exists()
    torch.testing.assert_close(logits(PPO.load_from_checkpoint(checkpoint).policy.model), expected, atol=1e-4, rtol=0)
    if lora:
        export_checkpoint(checkpoint, tmp_path / "adapter", adapter=True)
        torch.testing.assert_close(logits(tmp_path / "adapter"), expected, atol=1e-4, rtol=0)


def export_on_rank_zero_alone(base, strategy, folder):
    trainer, model, data, _ = set_up(base, strategy, max_epochs=1)
    trainer.fit(model, datamodule=data)
    model.export(folder / "live")
    trainer.save_checkpoint(folder / "last.ckpt")
    if trainer.is_global_zero:
        export_checkpoint(folder / "last.ckpt", folder / "saved")


@pytest.mark.slow
def test_one_rank_can_read_an_fsdp2_folder_without_the_others(base, tmp_path):
    launch_shared(export_on_rank_zero_alone, base, "fsdp2", tmp_path)
    assert torch.equal(logits(tmp_path / "saved"), logits(tmp_path / "live"))


def exported_slowly(base, strategy, folder, by_callback):
    """Return whether the folder is complete when this rank goes on, though rank 0 is slow to write."""
    save = PreTrainedModel.save_pretrained

    def save_late(*arguments, **options):
        time.sleep(0.5)
        save(*arguments, **options)

    callbacks = [ExportCallback(str(folder))] if by_callback else []
    trainer, model, data, _ = set_up(base, strategy, max_steps=1, callbacks=callbacks)
    with mock.patch.object(PreTrainedModel, "save_pretrained", save_late):
        trainer.fit(model, datamodule=data)
        if not by_callback:
            model.export(folder)
    return (folder / "model.safetensors").exists() and (folder / "tokenizer.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "by_callback"), [("ddp", True), ("zero3", False), ("fsdp2", False)])
def test_no_rank_goes_on_before_the_export_is_whole(base, tmp_path, strategy, by_callback):
    assert shared_ranks(strategy).run(exported_slowly, base, strategy, tmp_path, by_callback) == [True, True]


def exported_where_needed(base, strategy, folder):
    """Export on the ranks that must take part, and return any error. Only sharded weights need every rank."""
    trainer, model, data, _ = set_up(base, strategy, max_steps=1)
    trainer.fit(model, datamodule=data)
    try:
        if trainer.is_global_zero or strategy != "ddp":
            model.export(folder)
    except UsageError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_folder_that_rank_zero_refuses_keeps_no_rank_waiting(base, tmp_path, strategy):
    (tmp_path / "file").touch()
    first, second = shared_ranks(strategy).run(exported_where_needed, base, strategy, tmp_path / "file")
    assert "it is a file" in first
    assert second is None


def test_export_carries_the_datas_chat_template_and_leaves_training_as_it_was(base, tmp_path):
    trainer, model = trained_here(base, lora=LORA, data={"chat_template": TEMPLATE})
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    model.export(tmp_path / "live")
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    export_checkpoint(tmp_path / "last.ckpt", tmp_path / "saved")
    assert {AutoTokenizer.from_pretrained(tmp_path / name).chat_template for name in ("live", "saved")} == {TEMPLATE}
    assert all(torch.equal(parameter, before.pop(name)) for name, parameter in model.named_parameters())
    assert not before
    torch.testing.assert_close(logits(model.policy.model), logits(tmp_path / "live"), atol=1e-5, rtol=0)
    with pytest.raises(UsageError, match="already holds a whole model"):
        model.export(tmp_path / "live", adapter=True)


def test_objects_that_a_checkpoint_cannot_store_are_asked_for(tmp_path):
    trainer, model = trained_here(
        make_model(vocab_size=16), "grpo", reward=lambda completion_ids: never_ties(completion_ids)
    )
    path = tmp_path / "last.ckpt"
    trainer.save_checkpoint(path)
    with pytest.raises(
        UsageError, match=r"GRPO.load_from_checkpoint\(path, policy=\.\.\., reward=\.\.\., tokenizer=\.\.\.\)"
    ):
        GRPO.load_from_checkpoint(path)
    tokenizer = make_tokenizer(LETTERS)
    loaded = GRPO.load_from_checkpoint(
        path, policy=make_model(vocab_size=16, seed=3), reward=never_ties, tokenizer=tokenizer
    )
    assert loaded.generate(["ab", "c"]) == model.generate(["ab", "c"])
    assert loaded.sampling == model.sampling

    checkpoint = torch.load(path)
    del checkpoint["lit_rlhf"]["tokenizer"]  # as for a tokenizer that is not from transformers
    torch.save(checkpoint, path)
    with pytest.raises(UsageError, match="pass `--tokenizer`"):
        export_checkpoint(path, tmp_path / "out")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    export_checkpoint(path, tmp_path / "out", tokenizer=tmp_path / "tokenizer")
    torch.testing.assert_close(logits(tmp_path / "out"), logits(model.policy.model), atol=0, rtol=0)


class TestLoRA:
    @pytest.fixture
    def adapter(self, base, tmp_path):
        trained_here(base, lora=LORA)[1].export(tmp_path / "adapter", adapter=True)
        return str(tmp_path / "adapter")

    def test_checkpoints_hold_only_what_trains(self, base, tmp_path):
        trainer, model = trained_here(base, lora=LORA, critic=base)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        checkpoint = torch.load(tmp_path / "last.ckpt", weights_only=True)
        assert all("lora_" in name or name.startswith("critic.head") for name in checkpoint["state_dict"])
        assert len(checkpoint["state_dict"]) == 2 * 2 * 2 + 2
        assert not checkpoint["lit_rlhf"]["snapshots"]
        assert not any(name.startswith("reference") for name, _ in model.named_parameters())

    @pytest.mark.parametrize("given_as", ["folder", "module"])
    def test_an_existing_adapter_is_the_reference_and_never_moves(self, base, adapter, given_as):
        start = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter, is_trainable=True)
        at_start = logits(start).log_softmax(-1)[0, :-1].gather(1, IDS[0, 1:, None])[:, 0]
        trainer, model, data, recorder = set_up(adapter if given_as == "folder" else start, max_epochs=3)
        trainer.fit(model, datamodule=data)
        assert abs(recorder.metrics[0]["kl/reference"]) < 1e-5 < 1e-3 < recorder.metrics[-1]["kl/reference"]
        batch = type(data.experience).from_ids([IDS[0, :1].tolist()], [[IDS[0, 1:].tolist()]])
        torch.testing.assert_close(model.reference(batch).logprobs, at_start, atol=1e-5, rtol=0)
        assert model.policy.fast
        assert (model.policy(batch).logprobs - at_start).abs().max() > 1e-2

    @pytest.mark.parametrize(("whole", "tied"), [(None, True), (["lm_head"], False)])
    def test_merging_into_gpt2_keeps_the_logits_and_says_whether_the_head_is_tied(self, tmp_path, whole, tied):
        gpt2 = save_model(tmp_path / "gpt2", "gpt2", tokenizer=make_tokenizer(LETTERS), num_hidden_layers=1)
        _, model = trained_here(gpt2, "grpo", lora=LoRA(r=2, modules_to_save=whole))
        model.export(tmp_path / "out")
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(logits(merged), logits(model.policy.model), atol=1e-5, rtol=0)
        assert merged.config.tie_word_embeddings == tied
        assert (logits(merged) - logits(gpt2)).abs().max() > 1e-2

    def test_merging_into_experts_keeps_the_logits_and_the_model_that_trains(self, tmp_path):
        sizes = {"num_local_experts": 3, "intermediate_size": 48, "num_key_value_heads": 2, "num_hidden_layers": 1}
        mixtral = save_model(tmp_path / "mixtral", "mixtral", tokenizer=make_tokenizer(LETTERS), **sizes)
        _, model = trained_here(mixtral, "grpo", lora=LoRA(r=2))
        expected = logits(model.policy.model)
        model.export(tmp_path / "out")
        torch.testing.assert_close(logits(tmp_path / "out"), expected, atol=1e-5, rtol=0)
        assert torch.equal(logits(model.policy.model), expected)
        assert (expected - logits(mixtral)).abs().max() > 1e-2

    def test_an_adapter_that_an_earlier_run_trained_in_place_is_the_reference(self):
        policy = make_model(vocab_size=16)
        train(policy, module={"lora": LORA, "kl_coef": 0})
        assert abs(train(policy, module={"lora": LORA, "kl_coef": 0.1})["metrics"][0]["kl/reference"]) < 1e-5

    def test_resuming_with_the_module_that_was_trained_keeps_the_base_as_reference(self, tmp_path):
        policy = make_model(vocab_size=16)
        module = {"lora": LoRA(r=2, target_modules=["v_proj"], modules_to_save=["model.norm"]), "kl_coef": 0.1}
        expected = train(policy, module=module, callbacks=[SaveEachStep(tmp_path)])
        found = train(policy, module=module, ckpt_path=tmp_path / "end-2.ckpt")
        assert found["metrics"][-1]["kl/reference"] == expected["metrics"][-1]["kl/reference"] > 1e-3
        assert all(torch.equal(found["weights"][name], expected["weights"][name]) for name in expected["trained"])

    @pytest.mark.lengthy
    def test_a_bf16_base_is_bit_identical_after_100_rounds_and_the_sampler_follows_the_adapter(self, base):
        module = {
            "lora": LORA,
            "model_kwargs": {"dtype": "bfloat16"},
            "sampling": Sampling(max_new_tokens=2),
            "kl_coef": 0,
        }
        data = {"prompts_per_round": 1, "updates_per_round": 1}
        trainer, model, data, recorder = set_up(
            base, module=module, data=data, max_epochs=100, accumulate_grad_batches=1
        )
        trainer.fit(model, datamodule=data)
        start = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        frozen = {
            n.replace(".base_layer", ""): p for n, p in model.policy.model.named_parameters() if not p.requires_grad
        }
        assert all(p.dtype == torch.bfloat16 and torch.equal(p, frozen[name]) for name, p in start.named_parameters())
        assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
        assert (logits(model.policy.model) - logits(start)).abs().max() > 0.5
        assert model.policy.fast
        assert max(metrics.get("policy/sampler_gap", 0) for metrics in recorder.metrics) < 0.02
