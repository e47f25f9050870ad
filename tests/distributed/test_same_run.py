"""The strategy and the device count change nothing but memory and time."""

import functools
import math

import pytest
import torch

from tests.distributed.common import STRATEGIES, assert_same_run, on_one_process, options
from tests.processes.jobs import largest_difference, set_up, train
from tests.processes.launch import Job, launch, launch_shared
from tests.runs import sgd

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("setting", ["grpo", "ppo", "grpo lora", "ppo lora critic"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_give_the_completions_and_weights_of_one(base, strategy, setting):
    found = launch_shared(train, base, strategy, **options(base, setting))
    assert found["fast"] == (True, True)
    assert_same_run(found, on_one_process(base, setting), base)


@pytest.mark.parametrize("setting", ["grpo full kl", "ppo fallback"])
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_sharded_weights_serve_the_full_kl_and_the_fallback(base, strategy, setting):
    assert_same_run(launch_shared(train, base, strategy, **options(base, setting)), on_one_process(base, setting), base)


@pytest.mark.parametrize("setting", ["grpo", "ppo fallback"])
def test_sampling_in_lockstep_gives_the_same_run(base, setting):
    found = launch_shared(train, base, "zero3", **options(base, setting, lockstep=True))
    assert_same_run(found, on_one_process(base, setting), base)


@pytest.mark.parametrize("strategy", ["stock zero1", "stock zero2", "stock zero3"])
def test_lightnings_own_deepspeed_strategy_does_not_scale_the_loss_twice(base, strategy):
    assert_same_run(launch_shared(train, base, strategy, **options(base, "grpo")), on_one_process(base, "grpo"), base)


@pytest.mark.parametrize(
    ("stage", "setting"), [(1, "grpo"), (2, "ppo"), (2, "grpo lora"), (3, "grpo"), (3, "ppo lora critic")]
)
def test_offloaded_adam_matches_adam_on_the_device(base, stage, setting):
    # A larger eps than the default keeps Adam from blowing a gradient's rounding error up to a whole step.
    adam = options(base, setting, optimizer=functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-4, weight_decay=0.1))
    offloaded, plain = (launch_shared(train, base, f"stock zero{stage}{suffix}", **adam) for suffix in ("+offload", ""))
    assert (offloaded["optimizer"][0], plain["optimizer"][0]) == ("DeepSpeedCPUAdam", "AdamW")
    assert offloaded["rounds"] == plain["rounds"]
    assert largest_difference(offloaded, plain) < 1e-5


def batch_dtypes(*arguments, **options):
    trainer, model, data, recorder = set_up(*arguments, **options)
    seen = set()
    step = model.training_step

    def training_step(batch, batch_idx):
        seen.update(getattr(batch, name).dtype for name in ("old_logprobs", "advantages", "weights"))
        return step(batch, batch_idx)

    model.training_step = training_step
    trainer.fit(model, datamodule=data)
    optimizer = getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0])
    frequencies = {buffer.dtype for name, buffer in model.named_buffers() if "inv_freq" in name}
    return seen | frequencies, model.policy.fast, optimizer, recorder.metrics


def in_bf16(*arguments, **options):
    dtypes, fast, optimizer, metrics = batch_dtypes(
        *arguments, precision="bf16-mixed", gradient_clip_val=1.0, **options
    )
    return dtypes, fast, type(optimizer).__name__, optimizer.defaults.get("fused"), metrics


@pytest.mark.parametrize(
    ("strategy", "setting"),
    [
        ("ddp", "grpo"),
        ("ddp", "ppo lora critic"),
        ("stock zero1", "ppo"),
        ("stock zero1", "grpo lora"),
        ("stock zero2+offload", "grpo"),
        ("stock zero2", "ppo lora critic"),
        ("stock zero3", "ppo"),
        ("stock zero3+offload", "grpo lora"),
        ("fsdp2", "ppo"),
        ("fsdp2", "grpo lora"),
    ],
)
def test_bf16_trains_on_the_fast_path_with_an_fp32_batch(base, strategy, setting):
    model_kwargs = {}
    if "lora" in setting:
        model_kwargs["dtype"] = "bfloat16"
    settings = options(base, setting, optimizer=None, lr=1e-3, model_kwargs=model_kwargs)
    dtypes, fast, optimizer, fused, metrics = launch_shared(in_bf16, base, strategy, **settings)
    assert dtypes == {torch.float32}
    assert fast
    if "offload" in strategy:
        assert (optimizer, fused) == ("DeepSpeedCPUAdam", None)
    else:
        assert (optimizer, fused) == ("AdamW", True)
    assert all(m["optimizer/skipped"] == 0 and 0 < m["optimizer/grad_norm"] < math.inf for m in metrics)
    assert all(m["policy/sampler_gap"] < 0.05 for m in metrics)
    assert metrics[-1]["kl/old_policy"] > 0  # The weights moved.


def loaded_sizes(base):
    trainer, model, data, _ = set_up(base, "zero3", "ppo", module={"critic": base}, max_epochs=1)
    sizes = {}
    build = model.build

    def build_and_look():
        build()
        if not sizes:  # The first call loads the models.
            sizes.update({name: p.numel() for name, p in model.named_parameters() if "critic.head" not in name})

    model.build = build_and_look
    trainer.fit(model, datamodule=data)
    return sizes


def test_under_zero3_every_model_is_sharded_as_it_loads(base):
    sizes = launch(loaded_sizes, 2, base)
    assert {name.split(".")[0] for name in sizes} == {"policy", "reference", "critic"}
    assert set(sizes.values()) == {0}


def seeded_by_lightning(base, seed, **options):
    import lightning as L

    L.seed_everything(seed)
    module = {"seed": None, "value_init": "orthogonal", "group_size": 1}
    return train(base, "ddp", "ppo", module=module, data={"prompts": ["ab"], "prompts_per_round": 4, **options})


def test_ranks_share_one_seed_but_no_two_slots_share_samples(base):
    first, second = Job(seeded_by_lightning, 2, base, 1).results()
    assert first["rounds"] == second["rounds"]
    assert largest_difference(first, second) == 0
    _, ids, lengths = first["rounds"][0]
    assert len({tuple(row.tolist()) for row in torch.tensor(ids).split(lengths)}) == 4
    validated = launch(seeded_by_lightning, 2, base, 1, val_prompts=["cd", "e", "f"])
    assert validated["rounds"] == first["rounds"]
    assert "val/reward/mean" in validated["metrics"][0]
    assert launch(seeded_by_lightning, 2, base, 2)["rounds"] != first["rounds"]


def evaluate_around_fit(base, strategy, **module):
    trainer, model, data, recorder = set_up(
        base, strategy, module={"optimizer": sgd, **module}, data={"val_prompts": list("abc")}
    )
    before = trainer.validate(model, datamodule=data, verbose=False)[0]["val/reward/mean"]
    trainer.fit(model, datamodule=data)
    after = trainer.validate(model, datamodule=data, verbose=False)[0]["val/reward/mean"]
    return (
        before,
        [metrics["val/reward/mean"] for metrics in recorder.metrics],
        after,
        model.generate(["ab", "c"], best_of=2),
    )


@functools.cache
def evaluated_on_one_process(base):
    return evaluate_around_fit(base, "single")


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp2"])
def test_validation_and_generate_agree_with_one_process_before_during_and_after_fit(base, strategy):
    assert launch_shared(evaluate_around_fit, base, strategy) == evaluated_on_one_process(base)
