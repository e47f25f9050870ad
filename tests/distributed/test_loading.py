"""Under ZeRO-3 and FSDP2, a rank loads only its share of each network, and the shares make one process's weights."""

import pytest
import torch

from lit_rlhf import GRPO, PPO, Distillation, ExampleDataModule, LoRA, RewardModeling
from lit_rlhf.core.errors import UsageError
from tests.families import make_family
from tests.models.test_opening import LiveBytes, WithTrainedHead, save_twice
from tests.processes.jobs import largest_difference, make_strategy, set_up, train
from tests.processes.launch import launch_shared
from tests.runs import full_tensor, make_data, make_module, make_trainer, sgd
from tests.tiny import make_model

pytestmark = pytest.mark.slow

LORA = LoRA(r=1)
MODULES = {
    "critic and reference": lambda base: make_module(PPO, base, critic=base, value_init="orthogonal"),
    "teacher and adapter": lambda base: make_module(Distillation, base, teacher=base, lora=LORA),
    "adapter on experts": lambda base: make_module(
        GRPO, base, kl_coef=0.1, reference_refresh=1, lora=LoRA(r=1, target_parameters=["experts.down_proj"])
    ),
    "new head": lambda base: RewardModeling(base, lora=LORA, seed=0),
}


class Loaded(Exception):
    pass


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A bf16 file with tied embeddings, and with 15 experts in a layer, which two ranks cannot share evenly."""
    sizes = {"num_hidden_layers": 6, "hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 15}
    model = make_family("qwen3_moe", **sizes, layer_types=None, tie_word_embeddings=True)
    return save_twice(tmp_path_factory.mktemp("experts"), model)[0]


def describe(module):
    weights = {name: full_tensor(weight) for name, weight in module.named_parameters()}
    return weights, dict(module.named_buffers()), module.networks.fingerprints


def load(base, strategy, name, precision):
    """Return what a module holds when its optimizer is about to be built, and the peak of the bytes until then."""
    module = MODULES[name](base)
    data = make_data()
    if name == "new head":
        data = ExampleDataModule([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 8)

    def stop():
        raise Loaded

    module.configure_optimizers = stop
    trainer = make_trainer(devices=2, strategy=make_strategy(strategy), precision=precision)
    with LiveBytes() as memory, pytest.raises(Loaded):
        trainer.fit(module, datamodule=data)
    return describe(module), memory.peak


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(("strategy", "precision"), [("zero3", "bf16-mixed"), ("fsdp2", "32-true")])
def test_a_rank_never_holds_a_whole_network_and_the_weights_are_those_of_one_process(
    experts, strategy, precision, name
):
    (weights, *others), peak = launch_shared(load, experts, strategy, name, precision)
    alone = MODULES[name](experts)
    alone.configure_model()
    expected_weights, *expected_others = describe(alone)
    expected_weights = {key: weight.to(weights[key].dtype) for key, weight in expected_weights.items()}
    torch.testing.assert_close((weights, *others), (expected_weights, *expected_others), rtol=0, atol=0)
    for key, weight in alone.named_parameters():
        if weight.requires_grad and strategy == "fsdp2":
            assert weights[key].dtype == torch.float32
        elif key.endswith("embed_tokens.weight"):
            assert weights[key].dtype == torch.bfloat16
    # Beside its half, a rank holds one layer's experts twice while they are stacked.
    assert peak < 0.75 * sum(weight.nbytes for weight in weights.values())


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_an_fp32_run_on_a_sharded_bf16_base_is_that_of_one_process_on_an_fp32_file(tmp_path, strategy):
    in_16_bits, in_fp32 = save_twice(tmp_path, make_model(vocab_size=16))
    options = {"module": {"optimizer": sgd, "lora": LoRA(r=2), "kl_coef": 0.1}}
    found = launch_shared(train, in_16_bits, strategy, **options)
    expected = train(in_fp32, **options)
    assert found["rounds"] == expected["rounds"]
    assert found["fast"] == (True, True)
    assert largest_difference(found, expected) < 1e-5


def test_a_weight_that_is_unfrozen_after_fsdp2_has_sharded_it_trains_in_fp32(tmp_path):
    options = {"module": {"lora": LoRA(r=2), "kl_coef": 0}, "precision": "bf16-mixed", "max_epochs": 1}
    folders = save_twice(tmp_path, make_model(vocab_size=16))
    found, expected = (launch_shared(train, folder, "fsdp2", WithTrainedHead, **options) for folder in folders)
    assert "policy.model.lm_head.weight" in found["trained"]
    assert largest_difference(found, expected) == 0


class NeverSharded(GRPO):
    def configure_model(self):
        pass


def fit_without_sharding(base, strategy):
    trainer, module, data, _ = set_up(base, strategy, NeverSharded)
    with pytest.raises(UsageError, match="`configure_model` must call its parent's"):
        trainer.fit(module, datamodule=data)


def test_weights_that_were_never_cast_to_fp32_do_not_train(experts):
    launch_shared(fit_without_sharding, experts, "fsdp2")
