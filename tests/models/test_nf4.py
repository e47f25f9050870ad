"""QLoRA, against bitsandbytes' own round trip of each weight."""

import copy
from functools import partial

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf import GRPO, PPO, LoRA, UsageError
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.models import nf4
from lit_rlhf.models.networks import Networks
from tests.algorithms.common import check_against_plain, weights_of
from tests.algorithms.offline.common import STAGES, make_examples, make_stage, train
from tests.algorithms.test_current_families import adapted, stock_twin
from tests.checkpoints.common import logits
from tests.families import FAMILIES, load_as_named, make_family, save_family
from tests.processes.jobs import SaveEachStep, make_strategy
from tests.runs import fit, make_data, make_module, make_trainer
from tests.tiny import LETTERS, make_model, make_tokenizer, save_model

QLORA = {"lora": LoRA(r=2), "quantization": "nf4"}


def round_trip(weight):
    return dequantize_4bit(
        *quantize_4bit(weight.contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4")
    )


def rounded(model):
    """A stock copy of an adapted model, whose adapted layers and experts hold what NF4 makes of their weights."""
    twin = stock_twin(model)
    for name, layer in twin.named_modules():
        if name.endswith("base_layer"):
            layer.weight.data = round_trip(layer.weight.T).T if type(layer) is Conv1D else round_trip(layer.weight)
        if name.endswith(".experts"):
            for weight in (weight for weight in layer.parameters() if weight.ndim == 3):
                weight.data = round_trip(weight)
    return twin


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5", "gpt_oss", "falcon_h1"])
def test_gradients_are_those_of_the_stock_model_on_the_rounded_weights(family):
    policy = adapted(make_family(family) if family in FAMILIES else make_model(family, vocab_size=16))
    twin, before = rounded(policy), logits(policy.eval())
    assert (logits(twin.eval()) - before).abs().max() > 1e-2
    extra = {"quantization": "nf4"}
    module, run, _ = check_against_plain(GRPO, policy, stock=twin, lr=0.002, extra=extra, compare_frozen=False)
    assert module.policy.fast and module.sampler.loop is None and run.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.lengthy
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("algorithm", "family"), [(PPO, "gpt2"), (GRPO, "qwen3_5_moe")])
def test_it_starts_at_its_reference_resumes_exactly_and_exports(algorithm, family, precision, tmp_path):
    save = save_family if family in FAMILIES else partial(save_model, tokenizer=make_tokenizer(LETTERS))
    base = save(tmp_path / "base", family)
    whole, resumed = (make_module(algorithm, base, **QLORA) for _ in range(2))
    run = partial(fit, max_epochs=2, precision=precision)
    first = run(whole, make_data(updates_per_round=2), callbacks=[SaveEachStep(tmp_path)])
    metrics, rounds = first.metrics, first.rounds
    assert whole.policy.fast and whole.sampler.loop is None and whole.reference.is_bare
    assert metrics[0]["kl/reference"] == pytest.approx(0, abs=1e-5)
    assert (rounds[1].old_logprobs - rounds[1].reference_logprobs).abs().mean() > 1e-3
    run(resumed, make_data(updates_per_round=2), ckpt_path=tmp_path / "step-1.ckpt")
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)

    expected = logits(whole.policy.model)
    whole.export(tmp_path / "python")
    export_checkpoint(str(tmp_path / "end-4.ckpt"), str(tmp_path / "command"))
    whole.export(tmp_path / "adapter", adapter=True)
    on_base = rounded(PeftModel.from_pretrained(load_as_named(base), tmp_path / "adapter").get_base_model())
    for model in (load_as_named(tmp_path / "python"), load_as_named(tmp_path / "command"), on_base, whole.policy.model):
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)


def test_an_exported_adapter_goes_on_as_it_was_and_a_checkpoint_keeps_its_quantization(tmp_path):
    base = save_family(tmp_path / "base", "gemma3")
    load_as_named(base).bfloat16().save_pretrained(base)
    fit(first := make_module(policy=base, **QLORA), callbacks=[SaveEachStep(tmp_path)])
    first.export(tmp_path / "adapter", adapter=True)
    (second := make_module(policy=str(tmp_path / "adapter"), quantization="nf4")).build()
    torch.testing.assert_close(logits(second.policy.model), logits(first.policy.model), rtol=0, atol=0)
    with pytest.raises(UsageError, match="made with `quantization` nf4"):
        fit(make_module(policy=base, lora=QLORA["lora"]), ckpt_path=tmp_path / "end-1.ckpt", max_epochs=2)


def test_a_module_that_an_earlier_run_quantised_resumes(tmp_path):
    model = make_model(vocab_size=16)
    fit(whole := make_module(policy=model, **QLORA), callbacks=[SaveEachStep(tmp_path)], max_epochs=2)
    expected = copy.deepcopy(whole.state_dict())
    fit(again := make_module(policy=model, **QLORA), ckpt_path=tmp_path / "end-1.ckpt", max_epochs=2)
    torch.testing.assert_close({name: again.state_dict()[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_the_offline_stages_train_on_it(stage):
    module = make_stage(stage, **QLORA)
    train(module, make_examples(stage), max_steps=2)
    layers = [layer.base_layer for layer in module.modules() if hasattr(layer, "base_layer")]
    assert layers and all(layer.weight.dtype == torch.uint8 for layer in layers)
    assert all(parameter.any() for name, parameter in module.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("family", ["lfm2", "olmoe"])
def test_the_base_takes_a_fraction_of_its_bytes(family, tmp_path):
    base = save_family(tmp_path, family, hidden_size=96, head_dim=48, intermediate_size=192, vocab_size=256)
    (networks := Networks(base, **QLORA)).load_policy()
    model = networks.policy.model
    scales = [each.scales for layer in model.modules() for each in vars(layer).get("unpack", {}).values()]
    held = [p for p in model.parameters() if not p.requires_grad]
    held += [tensor for each in scales for tensor in (each.absmax, each.code, each.state2.absmax, each.state2.code)]
    assert sum(each.nbytes for each in held) <= 0.35 * 4 * load_as_named(base).num_parameters()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("gemma4", "32-true"),
        ("gemma3", "bf16-mixed"),
        ("llama4", "32-true"),
        ("lfm2", "bf16-mixed"),
        ("mamba", "32-true"),
    ],
)
def test_embeddings_and_towers_keep_the_16_bits_of_their_file_and_change_no_logit(family, precision, tmp_path):
    base = save_family(tmp_path / "base", family)
    load_as_named(base).bfloat16().save_pretrained(base)
    kept, wide = (
        make_module(PPO, base, critic=base, model_kwargs=more, **QLORA) for more in ({}, {"dtype": "float32"})
    )
    runs = [fit(kept, precision=precision, callbacks=[SaveEachStep(tmp_path / "kept")]), fit(wide, precision=precision)]
    assert kept.policy.fast and kept.sampler.path == wide.sampler.path != "general"
    assert torch.equal(runs[0].rounds[0].sampler_logprobs, runs[1].rounds[0].sampler_logprobs)
    named = [(name, weight) for name, weight in kept.policy.named_parameters() if "embedding_norm" not in name]
    large = [weight for name, weight in named if "embed" in name or "vision" in name]
    assert {weight.itemsize for weight in large} - {1} == {4 if family == "mamba" else 2}
    if precision == "32-true":
        kept.export(tmp_path / "python")
        export_checkpoint(str(tmp_path / "kept" / "end-1.ckpt"), str(tmp_path / "command"))
        for name in ("python", "command"):
            found = logits(load_as_named(tmp_path / name))
            torch.testing.assert_close(found, logits(kept.policy.model), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "nf4"}, "needs `lora`"),
        ({**QLORA, "quantization": "int8"}, "`quantization`.*nf4"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        fit(make_module(**options))


def test_without_bitsandbytes_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(nf4, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"lit_rlhf\[qlora\]"):
        make_module(**QLORA)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_a_strategy_that_shards_weights_is_refused_before_anything_loads(strategy):
    module = make_module(policy="no such model", **QLORA)
    module.trainer = make_trainer(strategy=make_strategy(strategy))
    with pytest.raises(UsageError, match="cannot shard the 4-bit weights"):
        module.attach()
