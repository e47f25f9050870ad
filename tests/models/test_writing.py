"""Weights that are written one at a time are what transformers and peft would write from the whole model."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_rlhf import UsageError
from lit_rlhf.models import lora, tensor_files
from lit_rlhf.models.tensor_files import write_tensors
from lit_rlhf.models.writing import stored_tensors, write_folder
from tests.families import FAMILIES, load_as_named, make_family
from tests.tiny import make_model


def write(model, folder, **options):
    folder.mkdir()
    with stored_tensors(model, **options) as tensors:
        write_folder(tensors, folder)
    return folder


def assert_same_files(found, expected):
    assert {file.name for file in found.iterdir()} == {file.name for file in expected.iterdir()}
    weights = [load_file(folder / "model.safetensors") for folder in (found, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def adapted(model, **settings):
    """Return peft's wrapper of the model, with an adapter that changes it."""
    torch.manual_seed(0)
    wrapper = get_peft_model(model, LoraConfig(r=2, **settings))
    for weight in wrapper.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return wrapper


@pytest.mark.parametrize(
    "family", [name if name == "qwen3_moe" else pytest.param(name, marks=pytest.mark.lengthy) for name in FAMILIES]
)
def test_each_family_is_stored_as_transformers_stores_it(family, tmp_path):
    model = make_family(family)
    for origin in ("built", "loaded"):
        model.save_pretrained(tmp_path / origin)
        found = write(model, tmp_path / f"{origin}-ours")
        assert_same_files(found, tmp_path / origin)
        model = load_as_named(found)


def test_each_of_three_readers_gets_its_own_tensors_also_of_those_that_are_converted():
    model = make_family("qwen3_moe")
    with stored_tensors(model) as tensors:
        expected = dict(tensors)
    for reader in range(3):
        names = list(expected)[reader::3]
        with stored_tensors(model) as tensors:
            found = dict(tensors.only(set(names)))
        torch.testing.assert_close(found, {name: expected[name] for name in names}, rtol=0, atol=0)


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "dora": ("llama", {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "biases": ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
    "tied head": ("gpt2", {"target_modules": ["lm_head"]}),
    "tied embeddings": ("gpt2", {"target_modules": ["wte"]}),
    "whole head": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "modules_to_save": ["lm_head"]}),
    "experts": ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_merged_in_fp32_as_peft_merges_it_and_the_model_stays_as_it_was(case, tmp_path):
    family, settings = ADAPTERS[case]
    model = make_family(family) if family in FAMILIES else make_model(family)
    wrapper = adapted(model.bfloat16(), **settings)
    before = copy.deepcopy(wrapper.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        found = write(lora.unwrap(wrapper), tmp_path / "ours")
    torch.testing.assert_close(wrapper.state_dict(), before, rtol=0, atol=0)

    alone = write(lora.unwrap(wrapper), tmp_path / "adapter", adapter=True)
    wrapper.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    adapters = [load_file(folder / "adapter_model.safetensors") for folder in (alone, tmp_path / "peft")]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)

    if case.startswith("tied"):  # peft would merge into the one weight that both layers use.
        head = model.lm_head.get_base_layer() if case == "tied head" else model.lm_head
        head.weight = torch.nn.Parameter(head.weight.clone())
    wrapper.float().merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_files(found, tmp_path / "merged")
    is_tied = json.loads((found / "config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (case == "transposed")


def test_weights_are_rounded_after_the_merge_and_buffers_are_not(tmp_path):
    wrapper = adapted(make_family("glm4_moe"), target_modules=["q_proj"])
    found = load_file(write(lora.unwrap(wrapper), tmp_path / "ours", dtype="bfloat16") / "model.safetensors")
    wrapper.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = load_file(tmp_path / "merged/model.safetensors")
    buffer = "model.layers.1.mlp.gate.e_score_correction_bias"
    rounded = {name: weight.bfloat16() for name, weight in expected.items()} | {buffer: expected[buffer]}
    torch.testing.assert_close(found, rounded, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "error", "message"), [(torch.nan, FloatingPointError, "NaN"), (1e6, UsageError, "too large for float16")]
)
def test_a_weight_that_is_not_finite_leaves_no_file(tmp_path, value, error, message):
    model = make_model()
    model.model.norm.weight.data[3] = value
    with pytest.raises(error, match=message):
        write(model, tmp_path / "out", dtype="float16")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_large_model_is_split_into_shards_that_transformers_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "MAX_FILE_SIZE", 30_000)
    model = make_family("qwen3_moe")
    folder = write(model, tmp_path / "out")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_file_has_the_bytes_that_safetensors_writes_whatever_the_order_of_the_stream(tmp_path):
    tensors = {
        "a": torch.arange(3.0).bfloat16(),
        "b": torch.arange(6.0).view(2, 3).T,
        "empty": torch.zeros(0, 2),
        "flag": torch.tensor([True]),
        "scalar": torch.tensor(7),
        "strided": torch.arange(2, dtype=torch.int16)[::2],  # With one element, it counts as contiguous.
    }
    write_tensors(reversed(tensors.items()), tensors, tmp_path / "ours")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("stream", [[], [("a", torch.ones(3))], [("b", torch.ones(2))], 2 * [("a", torch.ones(2))]])
def test_a_stream_that_differs_from_its_layout_leaves_no_file(tmp_path, stream):
    with pytest.raises(RuntimeError, match=r"no place|never written"):
        write_tensors(stream, {"a": torch.ones(2)}, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())
