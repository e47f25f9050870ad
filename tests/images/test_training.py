"""Runs with images: what is encoded when, strategies, resuming and the export."""

import functools
import gc
import os

import pytest
import torch
import transformers

from lit_rlhf import (
    DPO,
    GRPO,
    KTO,
    PPO,
    SFT,
    Distillation,
    ExampleDataModule,
    LoRA,
    OnlineDPO,
    Source,
    UsageError,
    Vision,
)
from lit_rlhf.models import encoding
from tests.cli.common import export
from tests.images.common import MESSAGES, ROWS, load_processor, load_stock, picture, stock_inputs, stock_logprobs
from tests.processes.jobs import SaveEachStep, largest_difference, make_strategy
from tests.processes.launch import launch_shared
from tests.runs import fit, full_tensor, make_data, make_module, make_trainer, sgd

LORA, TOWER = {"lora": LoRA(r=2)}, {"vision": Vision(train=True)}
PAIRS = [
    {"prompt": messages, "chosen": "ab", "rejected": "cde"[number:] + "f"} for number, messages in enumerate(MESSAGES)
]
METHODS = {
    "grpo": (GRPO, {}),
    "grpo tower": (GRPO, TOWER | {"reference_refresh": 1}),
    "grpo lora tower": (GRPO, LORA | TOWER),
    "ppo lora": (PPO, LORA),
    "ppo critic": (PPO, {"critic": None}),
    "sft tower": (SFT, TOWER),
    "dpo lora": (DPO, LORA),
    "mpo": (DPO, {"loss": {"sigmoid": 0.8, "bco_pair": 0.2}, "sft_coef": 1.0}),
    "kto": (KTO, {}),
    "online dpo": (OnlineDPO, {}),
    "distillation": (Distillation, {"teacher": None}),
}


def run(folders, method, strategy="single", *, accumulate=1, save_in=None, ckpt_path=None, ahead=0, **more):
    """Each step has two prompts, so that with two ranks one of them has the row without an image, alone."""
    (policy, other), (kind, options) = folders, METHODS[method]
    options = {name: other if value is None else value for name, value in options.items()} | more
    if kind in (SFT, DPO, KTO):
        module = kind(policy, seed=0, optimizer=sgd, **options)
        data = ExampleDataModule(PAIRS, examples_per_step=2, shuffle=False)
    else:
        module = make_module(kind, policy, optimizer=sgd, **options)
        data = make_data(ROWS, prompts_per_round=2, epochs_per_round=2, shuffle=False, rounds_ahead=ahead)
    trainer = make_trainer(
        max_epochs=2,
        strategy=make_strategy(strategy),
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        accumulate_grad_batches=accumulate,
        callbacks=[SaveEachStep(save_in)] if save_in else [],
    )
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    if save_in:
        module.export(save_in / "export")
    assert module.policy.fast
    return {"weights": {name: full_tensor(p).float() for name, p in module.named_parameters() if p.requires_grad}}


alone = functools.cache(run)


@pytest.fixture
def folders(vlm):
    return vlm("qwen3_vl"), vlm("qwen3_vl", seed=1)


@pytest.fixture
def encoded(monkeypatch):
    """Collect the sizes of the images that any vision tower reads, except in the start-up check."""
    sizes, encode = [], encoding.encode

    def counted(model, processor, images):
        sizes.extend(image.size for image in images if image != processor.probe_image)
        return encode(model, processor, images)

    monkeypatch.setattr(encoding, "encode", counted)
    return sizes


@pytest.mark.parametrize(("kind", "options"), [(GRPO, {}), (PPO, LORA), (PPO, {"critic": "the same"})])
@pytest.mark.lengthy
def test_a_frozen_tower_reads_each_image_once_in_a_round_and_its_features_go_with_the_round(
    vlm, encoded, kind, options
):
    options = options | ({"critic": vlm("gemma3")} if "critic" in options else {})
    module, data = (
        make_module(kind, vlm("gemma3"), **options),
        make_data(ROWS, prompts_per_round=4, updates_per_round=2),
    )
    make_trainer(accumulate_grad_batches=3).fit(module, datamodule=data)
    assert len(encoded) == 5  # of six: one stands in two prompts
    data.experience = module.trainer = None
    gc.collect()
    assert list(module.policy.encoder._known[False]) == [module.networks.processor.probe_image]


def test_dpo_encodes_a_pairs_image_once_in_a_step_and_keeps_no_features(vlm, encoded):
    module = DPO(vlm("gemma3"))
    fit(module, ExampleDataModule(PAIRS, examples_per_step=1, shuffle=False))
    gc.collect()
    assert len(encoded) in (5, 6) and len(module.policy.encoder._known[False]) <= 4


@pytest.mark.lengthy
@pytest.mark.parametrize("method", METHODS)
def test_accumulation_changes_nothing_and_resume_is_exact(folders, method, tmp_path):
    whole = run(folders, method, accumulate=3, save_in=tmp_path)
    assert largest_difference(whole, alone(folders, method)) < 1e-5
    assert largest_difference(whole, run(folders, method, accumulate=3, ckpt_path=tmp_path / "step-1.ckpt")) == 0
    assert any(".visual." in name for name in whole["weights"]) == ("tower" in method)


def test_a_refreshed_reference_sees_with_the_trained_tower(vlm):
    module = make_module(GRPO, vlm("qwen3_vl"), reference_refresh=1, **TOWER)
    later = fit(module, make_data(ROWS), max_epochs=2).rounds[1]
    torch.testing.assert_close(later.reference_logprobs, later.sampler_logprobs, rtol=0, atol=2e-5)


def test_asynchronous_rollouts_resume_with_their_images(folders, tmp_path):
    whole = run(folders, "grpo", save_in=tmp_path, ahead=1)
    assert largest_difference(whole, run(folders, "grpo", ckpt_path=tmp_path / "step-1.ckpt", ahead=1)) == 0


def test_a_round_cannot_resume_with_another_processor(vlm, tmp_path):
    def train(vision, **options):
        data = make_data(ROWS, epochs_per_round=2)
        fit(make_module(GRPO, vlm("idefics3"), vision=vision), data, callbacks=[SaveEachStep(tmp_path)], **options)

    train(Vision(processor_kwargs={"do_image_splitting": False}))
    with pytest.raises(UsageError, match="Resume with the checkpoint's `vision`"):
        train(None, ckpt_path=tmp_path / "step-1.ckpt")


def test_a_run_on_other_images_cannot_resume(vlm, tmp_path):
    def train(seed, **options):
        data = ExampleDataModule([{"prompt": "a", "completion": "b", "image": picture(seed)}])
        fit(SFT(vlm("gemma3")), data, callbacks=[SaveEachStep(tmp_path)], **options)

    train(0)
    with pytest.raises(UsageError, match="had other `examples`"):
        train(1, ckpt_path=tmp_path / "end-1.ckpt", max_epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "method"),
    [
        *[(each, method) for each in ("ddp", "zero3", "fsdp2") for method in ("grpo", "grpo tower", "dpo lora")],
        *[("zero2", "ppo critic"), ("zero1", "sft tower"), ("zero3", "ppo lora"), ("zero3", "grpo lora tower")],
    ],
)
def test_two_ranks_of_which_one_has_no_image_give_the_weights_of_one(folders, strategy, method):
    assert largest_difference(launch_shared(run, folders, method, strategy), alone(folders, method)) < 1e-5


@pytest.mark.slow
def test_sharded_ranks_sample_in_lockstep_and_resume_exactly(folders, tmp_path):
    whole = launch_shared(run, folders, "grpo", "zero3", save_in=tmp_path, lockstep=True)
    assert largest_difference(whole, alone(folders, "grpo")) < 1e-5
    resumed = launch_shared(run, folders, "grpo", "zero3", ckpt_path=tmp_path / "step-1.ckpt", lockstep=True)
    assert largest_difference(whole, resumed) == 0


@pytest.mark.parametrize("options", [{}, TOWER, LORA | TOWER])
def test_the_export_loads_with_transformers_alone_and_sees_as_the_run_did(vlm, tmp_path, options):
    vision = Vision(train="vision" in options, processor_kwargs={"do_image_splitting": False})
    module = make_module(GRPO, vlm("idefics3"), **options | {"vision": vision})
    fit(module, make_data(ROWS), callbacks=[SaveEachStep(tmp_path)])
    module.export(tmp_path / "direct")
    export(tmp_path / "end-1.ckpt", tmp_path / "saved")
    prompts = make_data().render(ROWS[2:3], module.tokenizer, room=None, processor=module.networks.processor)
    (sample,) = module.roll_out(prompts, key=(), group_size=1).groups[0]
    for folder in (tmp_path / "direct", tmp_path / "saved"):
        inputs = stock_inputs(transformers.AutoProcessor.from_pretrained(folder), MESSAGES[2])
        assert inputs["input_ids"][0].tolist() == sample.prompt.ids and inputs["pixel_values"].shape[1] == 2
        found = stock_logprobs(load_stock(folder), inputs, sample.episode.ids)
        torch.testing.assert_close(found, torch.tensor(sample.episode.logprobs), rtol=0, atol=1e-4)


def test_a_module_and_its_processor_as_objects(vlm, tmp_path):
    model, processor = load_stock(vlm("gemma3")), load_processor(vlm("gemma3"))
    model.name_or_path = ""
    with pytest.raises(UsageError, match=r"pass `vision\.processor`"):
        fit(make_module(GRPO, model, tokenizer=processor.tokenizer), make_data(ROWS))
    module = make_module(GRPO, model, tokenizer=processor.tokenizer, vision=Vision(processor=processor))
    fit(module, make_data(ROWS))
    module.export(tmp_path)
    assert transformers.AutoProcessor.from_pretrained(tmp_path).image_seq_length == 9


@pytest.mark.parametrize("options", [{}, LORA | TOWER])
def test_in_bf16(vlm, options):
    module = make_module(GRPO, vlm("qwen2_5_vl"), **options)
    (metrics,) = fit(module, make_data(ROWS), precision="bf16-mixed").metrics
    assert module.policy.fast and metrics["policy/sampler_gap"] < 0.02 and abs(metrics["kl/reference"]) < 0.1


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [{}, TOWER])
def test_on_a_four_bit_base(vlm, tmp_path, options):
    load_stock(vlm("gemma3")).bfloat16().save_pretrained(tmp_path)
    load_processor(vlm("gemma3")).save_pretrained(tmp_path)
    module = make_module(GRPO, str(tmp_path), quantization="nf4", **LORA | options)
    assert fit(module, make_data(ROWS)).metrics[0]["policy/sampler_gap"] < 1e-3


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [{}, LORA, LORA | TOWER], ids=["reference", "base", "base of a trained tower"])
def test_a_bf16_file_gives_the_run_of_an_fp32_file(vlm, tmp_path, options):
    runs = []
    for dtype in (torch.bfloat16, torch.float32):
        folder = tmp_path / str(dtype.itemsize)
        load_stock(vlm("gemma3")).bfloat16().to(dtype).save_pretrained(folder)
        load_processor(vlm("gemma3")).save_pretrained(folder)
        module = make_module(GRPO, str(folder), kl_coef=0.1, **options)
        runs.append(fit(module, make_data(ROWS, updates_per_round=2)).gradients)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [GRPO, SFT])
def test_a_stream_whose_first_image_comes_late(vlm, encoded, monkeypatch, kind):
    class Late(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from [PAIRS[1], PAIRS[1], PAIRS[0], PAIRS[0]]

    monkeypatch.setattr("lit_rlhf.formats.streams.BLOCK_ROWS", 2)
    if kind is GRPO:
        fit(make_module(GRPO, vlm("gemma3")), make_data(Source(Late()), prompts_per_round=2), max_epochs=2)
    else:
        fit(SFT(vlm("gemma3")), ExampleDataModule(Late(), examples_per_step=2, stream_steps=2))
    assert encoded == [(24, 16)]


def test_what_cannot_take_images_is_named(vlm, base, tmp_path):
    make_module(GRPO, vlm("gemma3"), **LORA).export(tmp_path, adapter=True)
    with pytest.raises(UsageError, match="no weight of the tower can train"):
        make_module(GRPO, str(tmp_path), **TOWER).build()
    with pytest.raises(UsageError, match="`vision` has no use: LlamaForCausalLM"):
        make_module(GRPO, base, **TOWER).build()
    with pytest.raises(UsageError, match="no setting 'image_spliting'"):
        fit(make_module(GRPO, vlm("gemma3"), vision={"processor_kwargs": {"image_spliting": 0}}), make_data(ROWS))
    with pytest.raises(UsageError, match="The critic takes no images"):
        text = load_stock(vlm("gemma3")).model.language_model
        fit(make_module(PPO, vlm("gemma3"), critic=text), make_data(ROWS))
    with pytest.raises(UsageError, match="`lockstep` cannot"):
        make_module(GRPO, vlm("gemma3"), lockstep=True, **TOWER)
