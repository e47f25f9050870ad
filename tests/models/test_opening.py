"""A file in 16 bits gives the run that an fp32 file of the same values gives, and takes no fp32 copy to load."""

import copy
import weakref

import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_rlhf import GRPO, PPO, LoRA, RewardModeling
from lit_rlhf.checkpoints.format import same_weights
from lit_rlhf.generation.builtin import for_decoding
from lit_rlhf.models.layers import Linear16Bit, onednn_class
from tests.families import make_family
from tests.runs import fit, loaded_module, make_module, never_ties, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer

IDS = torch.tensor([[3, 4, 5]])


def save_twice(folder, model, dtype=torch.bfloat16):
    """Return a folder that holds the model in `dtype`, and one that holds the same values in fp32."""
    folders = [str(folder / "16"), str(folder / "32")]
    for path, saved_dtype in zip(folders, (dtype, torch.float32), strict=True):
        model.to(saved_dtype).save_pretrained(path)
        make_tokenizer(LETTERS).save_pretrained(path)
    return folders


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_twice(tmp_path_factory.mktemp("stored"), make_model(vocab_size=16))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def frozen_matrix_dtypes(module):
    return {weight.dtype for weight in module.parameters() if weight.ndim > 1 and not weight.requires_grad}


class LiveBytes(TorchDispatchMode):
    """Finds the most bytes that the block's operations had allocated at one time. A mapped file does not count."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # A sharded tensor then calls the operation on its shard.
        result = operation(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def storages(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    return {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}


def test_a_base_for_lora_takes_little_more_than_its_file_as_it_loads(folders):
    with LiveBytes() as in_16_bits:
        base = loaded_module(folders[0], lora=LoRA(r=1)).policy.model
    with LiveBytes() as trained:
        loaded_module(folders[0])
    file_bytes = sum(weight.nbytes for weight in load_file(f"{folders[0]}/model.safetensors").values())
    assert frozen_matrix_dtypes(base) == {torch.bfloat16}
    assert file_bytes <= in_16_bits.peak < 1.3 * file_bytes
    assert 2 * file_bytes <= trained.peak < 2.3 * file_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_loaded_model_does_not_change_when_its_file_is_overwritten(tmp_path, name, dtype):
    model = make_family("glm4_moe").to(dtype)  # Its routers have a stored buffer.
    model.save_pretrained(tmp_path)
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / name)
    loaded = loaded_module(str(tmp_path), tokenizer=make_tokenizer(LETTERS), lora=LoRA(r=1)).policy.model
    before = copy.deepcopy(loaded.state_dict())
    (tmp_path / name).write_bytes(b"?" * (tmp_path / name).stat().st_size)  # as `cp` writes, in place
    assert_equal(loaded.state_dict(), before)


@pytest.mark.parametrize(
    ("dtype", "precision", "options"),
    [
        (torch.bfloat16, "32-true", {"lora": LoRA(r=2)}),
        pytest.param(torch.bfloat16, "32-true", {"fast_path": False}, marks=pytest.mark.lengthy),
        pytest.param(torch.bfloat16, "32-true", {"reference_refresh": 1}, marks=pytest.mark.lengthy),
        pytest.param(torch.bfloat16, "bf16-mixed", {"lora": LoRA(r=2), "critic": True}, marks=pytest.mark.lengthy),
        pytest.param(torch.float16, "bf16-mixed", {"lora": LoRA(r=2)}, marks=pytest.mark.lengthy),
    ],
)
def test_the_run_and_its_export_are_those_of_the_fp32_file(tmp_path, monkeypatch, dtype, precision, options):
    monkeypatch.setattr("lit_rlhf.callbacks.runtime._SPARE_BELOW", 0)  # The layers then cast in each pass.
    results = []
    for folder in save_twice(tmp_path, make_model("gemma2", vocab_size=16), dtype):
        settings = options | {"algorithm": PPO, "critic": folder} if "critic" in options else options
        module = make_module(policy=folder, optimizer=sgd, kl_coef=0.1, **settings)
        run = fit(module, max_epochs=2, precision=precision)
        module.export(f"{folder}-export")
        export = load_file(f"{folder}-export/model.safetensors")
        results.append((run.gradients, run.metrics[-1]["kl/reference"], module.networks.fingerprints, export))
        if folder.endswith("16") and "reference_refresh" not in options:
            assert torch.float32 not in frozen_matrix_dtypes(module)
    assert_equal(*results)


@pytest.mark.lengthy
def test_an_fp32_run_with_memory_to_spare_casts_its_layers_once_and_gives_the_same_result(folders, monkeypatch):
    def run():
        module = make_module(policy=folders[0], lora=LoRA(r=2), optimizer=sgd, kl_coef=0.1)
        dtypes = []
        note = LambdaCallback(on_after_backward=lambda *_: dtypes.append(module.policy.model.lm_head.weight.dtype))
        gradients = fit(module, max_epochs=2, callbacks=[note]).gradients
        assert frozen_matrix_dtypes(module) == {torch.bfloat16}
        return set(dtypes), gradients

    dtypes, gradients = run()
    monkeypatch.setattr("lit_rlhf.callbacks.runtime._SPARE_BELOW", 0)
    tight_dtypes, tight_gradients = run()
    assert (dtypes, tight_dtypes) == ({torch.float32}, {torch.bfloat16})
    assert_equal(gradients, tight_gradients)


class WithTrainedHead(GRPO):
    def configure_model(self):
        super().configure_model()
        self.policy.model.lm_head.requires_grad_()


@pytest.mark.lengthy
def test_a_weight_that_configure_model_unfreezes_trains_and_loads_in_fp32(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("lit_rlhf.callbacks.runtime._SPARE_BELOW", 0)
    modules = [make_module(WithTrainedHead, folder, lora=LoRA(r=2), kl_coef=0) for folder in folders]
    for module in modules:
        fit(module)
    assert_equal(modules[0].state_dict(), modules[1].state_dict())
    modules[0].trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = WithTrainedHead.load_from_checkpoint(tmp_path / "last.ckpt", reward=never_ties)
    assert_equal(loaded.state_dict(), modules[1].state_dict())


def test_a_16_bit_reference_takes_the_policys_state_dict_unrounded(folders):
    module = make_module(policy=folders[0], kl_coef=0.1)
    module.configure_model()
    state = {name: weight + 1e-4 for name, weight in module.policy.state_dict().items()}
    module.reference.load_state_dict(state)
    assert_equal(module.reference.state_dict(), state)


def test_weights_are_not_rounded_to_the_dtype_that_the_config_or_other_weights_have(tmp_path):
    folder, _ = save_twice(tmp_path, make_model(vocab_size=16))
    weights = load_file(f"{folder}/model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].float() + 1e-4
    save_file(weights, f"{folder}/model.safetensors", metadata={"format": "pt"})
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        assert_equal(loaded_module(folder, lora=LoRA(r=2)).policy.model(IDS).logits, stock(IDS).logits)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "fields",
    [
        {"modules_to_save": ["lm_head"]},
        {"use_dora": True},
        {"init_lora_weights": "olora"},
        {"target_modules": [], "target_parameters": ["up_proj.weight"]},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_a_saved_adapter_loads_as_on_an_fp32_base(folders, tmp_path, fields):
    def stock_base():
        return transformers.AutoModelForCausalLM.from_pretrained(folders[0], dtype=torch.float32)

    adapted = peft.get_peft_model(stock_base(), peft.LoraConfig(**{"r": 2, "target_modules": ["v_proj"], **fields}))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.01)
        adapted.save_pretrained(tmp_path)
        expected = peft.PeftModel.from_pretrained(stock_base(), tmp_path)(IDS).logits
        assert_equal(loaded_module(str(tmp_path)).policy.model(IDS).logits, expected)


@pytest.mark.parametrize(
    "fields", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}]
)
def test_an_adapter_on_one_of_two_tied_layers_leaves_the_other_computing_in_fp32(tmp_path, fields):
    folders = save_twice(tmp_path, make_model(vocab_size=16, tie_word_embeddings=True))
    assert_equal(*(loaded_module(folder, lora=LoRA(r=2, **fields)).policy.model(IDS).logits for folder in folders))


def test_an_adapter_may_bring_the_tied_embeddings(tmp_path):
    folder, _ = save_twice(tmp_path, make_model(vocab_size=16, tie_word_embeddings=True))
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    base.lm_head.weight.data += 1e-4
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_equal(loaded_module(str(tmp_path / "adapter")).policy.model.lm_head.weight, base.lm_head.weight)


def test_a_reward_models_new_head_and_adapter_are_drawn_as_for_an_fp32_file(folders):
    modules = [RewardModeling(folder, lora=LoRA(r=2), seed=0) for folder in folders]
    assert_equal(modules[0].state_dict(), modules[1].state_dict())
    assert torch.bfloat16 in frozen_matrix_dtypes(modules[0])


@pytest.mark.lengthy
def test_a_loaded_base_may_be_resized_and_partly_unfrozen(folders):
    module = make_module(policy=folders[0], lora=LoRA(r=2), fast_path=False)
    module.configure_model()
    module.policy.model.resize_token_embeddings(18, mean_resizing=False)
    module.policy.model.lm_head.requires_grad_(False)
    unfrozen = module.policy.model.model.layers[0].mlp.up_proj.base_layer.weight.requires_grad_()
    run = fit(module)
    assert unfrozen.dtype == torch.float32
    assert run.gradients[0]["policy.model.model.layers.0.mlp.up_proj.base_layer.weight"].any()


@pytest.mark.lengthy
def test_a_checkpoints_fp32_snapshot_is_not_rounded_by_a_16_bit_reference(folders, tmp_path):
    first = make_module(policy=folders[1], kl_coef=0.1, reference_refresh=1)
    fit(first, max_epochs=2)
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    second = GRPO.load_from_checkpoint(
        tmp_path / "last.ckpt", policy=folders[0], reward=never_ties, reference_refresh=None
    )
    assert_equal(dict(second.reference.named_parameters()), dict(first.reference.named_parameters()))


def test_a_fingerprint_matches_one_in_which_only_some_weights_were_rounded():
    exact = torch.tensor([0.1, 0.2, 0.3])
    partly_rounded = torch.cat([exact[:2].bfloat16().float(), exact[2:]])
    assert same_weights(exact, partly_rounded)
    assert same_weights(partly_rounded, exact)
    assert not same_weights(exact + torch.tensor([0, 0, 1e-6]), partly_rounded)


@pytest.mark.parametrize("with_onednn", [False, True])
def test_a_16_bit_layer_gives_the_fp32_layers_gradient_and_keeps_no_fp32_weight_for_it(with_onednn):
    def results(dtype, layer_class):
        torch.manual_seed(0)
        layer = torch.nn.Linear(256, 320).requires_grad_(False)
        layer.weight.data = layer.weight.bfloat16().to(dtype)
        layer.__class__ = layer_class
        if with_onednn:
            layer.__class__ = onednn_class(layer)
        inputs = torch.randn(1, 20, 256, requires_grad=True)
        with LiveBytes() as memory:
            output = layer(inputs)
        assert memory.live == output.nbytes
        return output, torch.autograd.grad(output.square().sum(), inputs)

    assert_equal(results(torch.bfloat16, Linear16Bit), results(torch.float32, torch.nn.Linear))


@pytest.mark.parametrize("fits", [True, False])
def test_sampling_in_fp32_casts_the_layers_once_if_they_fit(folders, monkeypatch, fits):
    module = make_module(policy=folders[0], kl_coef=0.1)
    module.configure_model()
    if not fits:
        monkeypatch.setattr("lit_rlhf.generation.builtin.MOST_CAST", 0)
    replica = for_decoding(module.reference.model)
    assert replica.lm_head.weight.dtype == torch.float32
    assert (replica.model.layers[0].mlp.up_proj.weight.dtype == torch.float32) == fits
