"""QLoRA, compared with stock models whose weights bitsandbytes has quantised and dequantised."""

import copy
import sys
from functools import partial

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf import GRPO, PPO, LoRA, UsageError
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.algorithms.common import adapted, check_against_plain, stock_twin, weights_of
from tests.algorithms.offline.common import STAGES, make_examples, make_stage, train
from tests.checkpoints.common import logits
from tests.families import FAMILIES, load_as_named, make_family, save_family
from tests.processes.jobs import SaveEachStep, make_strategy
from tests.runs import fit, loaded_module, make_data, make_module, make_trainer
from tests.tiny import LETTERS, make_model, make_tokenizer, save_model

QLORA = {"lora": LoRA(r=2), "quantization": "nf4"}


def round_trip(weight):
    """Return the values that NF4 keeps of a weight."""
    packed, scales = quantize_4bit(weight.contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4")
    return dequantize_4bit(packed, scales)


def rounded(model):
    """Return a stock copy of an adapted model, whose adapted layers and experts hold the values that NF4 keeps."""
    twin = stock_twin(model)
    for name, layer in twin.named_modules():
        if name.endswith("base_layer") and type(layer) is Conv1D:
            layer.weight.data = round_trip(layer.weight.T).T
        elif name.endswith("base_layer"):
            layer.weight.data = round_trip(layer.weight)
        elif name.endswith(".experts"):
            for weight in layer.parameters():
                if weight.ndim == 3:
                    weight.data = round_trip(weight)
    return twin


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5", "gpt_oss", "falcon_h1"])
def test_gradients_are_those_of_the_stock_model_on_the_rounded_weights(family):
    policy = adapted(make_family(family) if family in FAMILIES else make_model(family, vocab_size=16))
    twin = rounded(policy)
    before = logits(policy.eval())
    assert (logits(twin.eval()) - before).abs().max() > 1e-2
    extra = {"quantization": "nf4"}
    module, run, _ = check_against_plain(GRPO, policy, stock=twin, lr=0.002, extra=extra, compare_frozen=False)
    assert module.policy.fast
    assert module.sampler.loop is None
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.lengthy
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("algorithm", "family"), [(PPO, "gpt2"), (GRPO, "qwen3_5_moe")])
def test_it_starts_at_its_reference_resumes_exactly_and_exports(algorithm, family, precision, tmp_path):
    if family in FAMILIES:
        base = save_family(tmp_path / "base", family)
    else:
        base = save_model(tmp_path / "base", family, tokenizer=make_tokenizer(LETTERS))
    module = make_module(algorithm, base, **QLORA)
    resumed = make_module(algorithm, base, **QLORA)
    run = partial(fit, max_epochs=2, precision=precision)
    first = run(module, make_data(updates_per_round=2), callbacks=[SaveEachStep(tmp_path)])
    assert module.policy.fast
    assert module.sampler.loop is None
    assert module.reference.is_bare
    start = first
    if module.policy.routers:  # The policy then takes the sampler's experts, and the reference its own.
        without_replay = make_module(algorithm, base, routing_replay=False, **QLORA)
        start = run(without_replay, make_data(updates_per_round=2), max_epochs=1)
    assert start.metrics[0]["kl/reference"] == pytest.approx(0, abs=1e-5)
    assert (first.rounds[1].old_logprobs - first.rounds[1].reference_logprobs).abs().mean() > 1e-3
    run(resumed, make_data(updates_per_round=2), ckpt_path=tmp_path / "step-1.ckpt")
    torch.testing.assert_close(weights_of(resumed), weights_of(module), rtol=0, atol=0)

    expected = logits(module.policy.model)
    module.export(tmp_path / "python")
    export_checkpoint(str(tmp_path / "end-4.ckpt"), str(tmp_path / "command"))
    module.export(tmp_path / "adapter", adapter=True)
    on_base = rounded(PeftModel.from_pretrained(load_as_named(base), tmp_path / "adapter").get_base_model())
    for model in (
        load_as_named(tmp_path / "python"),
        load_as_named(tmp_path / "command"),
        on_base,
        module.policy.model,
    ):
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)


def test_an_exported_adapter_goes_on_as_it_was_and_a_checkpoint_keeps_its_quantization(tmp_path):
    base = save_family(tmp_path / "base", "gemma3")
    load_as_named(base).bfloat16().save_pretrained(base)
    first = make_module(policy=base, **QLORA)
    fit(first, callbacks=[SaveEachStep(tmp_path)])
    first.export(tmp_path / "adapter", adapter=True)
    second = make_module(policy=str(tmp_path / "adapter"), quantization="nf4")
    second.build()
    torch.testing.assert_close(logits(second.policy.model), logits(first.policy.model), rtol=0, atol=0)
    with pytest.raises(UsageError, match="made with `quantization` nf4"):
        fit(make_module(policy=base, lora=QLORA["lora"]), ckpt_path=tmp_path / "end-1.ckpt", max_epochs=2)


def test_a_module_that_an_earlier_run_quantised_resumes(tmp_path):
    model = make_model(vocab_size=16)
    module = make_module(policy=model, **QLORA)
    fit(module, callbacks=[SaveEachStep(tmp_path)], max_epochs=2)
    expected = copy.deepcopy(module.state_dict())
    again = make_module(policy=model, **QLORA)
    fit(again, ckpt_path=tmp_path / "end-1.ckpt", max_epochs=2)
    torch.testing.assert_close({name: again.state_dict()[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_the_offline_stages_train_on_it(stage):
    module = make_stage(stage, **QLORA)
    train(module, make_examples(stage), max_steps=2)
    layers = [layer.base_layer for layer in module.modules() if hasattr(layer, "base_layer")]
    assert layers
    assert all(layer.weight.dtype == torch.uint8 for layer in layers)
    assert all(parameter.any() for name, parameter in module.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("family", ["lfm2", "olmoe"])
def test_the_base_takes_a_fraction_of_its_bytes(family, tmp_path):
    base = save_family(tmp_path, family, hidden_size=96, head_dim=48, intermediate_size=192, vocab_size=256)
    model = loaded_module(base, **QLORA).policy.model
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    for layer in model.modules():
        for unpacker in vars(layer).get("unpack", {}).values():
            scales = unpacker.scales
            frozen += [scales.absmax, scales.code, scales.state2.absmax, scales.state2.code]
    assert sum(tensor.nbytes for tensor in frozen) <= 0.35 * 4 * load_as_named(base).num_parameters()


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
    kept = make_module(PPO, base, critic=base, model_kwargs={}, **QLORA)
    in_fp32 = make_module(PPO, base, critic=base, model_kwargs={"dtype": "float32"}, **QLORA)
    run = fit(kept, precision=precision, callbacks=[SaveEachStep(tmp_path / "kept")])
    fp32_run = fit(in_fp32, precision=precision)
    assert kept.policy.fast
    assert kept.sampler.path == in_fp32.sampler.path != "fallback"
    assert torch.equal(run.rounds[0].sampler_logprobs, fp32_run.rounds[0].sampler_logprobs)
    named = [(name, weight) for name, weight in kept.policy.named_parameters() if "embedding_norm" not in name]
    large = [weight for name, weight in named if "embed" in name or "vision" in name]
    expected_bytes = 4 if family == "mamba" else 2  # Mamba computes in its head's dtype, so that stays fp32
    assert {weight.itemsize for weight in large} - {1} == {expected_bytes}
    if precision == "32-true":
        kept.export(tmp_path / "python")
        export_checkpoint(str(tmp_path / "kept" / "end-1.ckpt"), str(tmp_path / "command"))
        for name in ("python", "command"):
            exported = logits(load_as_named(tmp_path / name))
            torch.testing.assert_close(exported, logits(kept.policy.model), rtol=0, atol=1e-4)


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
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UsageError, match=r"lit_rlhf\[qlora\]"):
        make_module(**QLORA)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_a_strategy_that_shards_weights_is_refused_before_anything_loads(strategy):
    module = make_module(policy="no such model", **QLORA)
    module.trainer = make_trainer(strategy=make_strategy(strategy))
    with pytest.raises(UsageError, match="cannot shard the 4-bit weights"):
        module.attach()
