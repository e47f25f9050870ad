"""An export is its base's own files, with what training changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import constants
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lit_rlhf import LoRA, UsageError
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.checkpoints.common import logits
from tests.environments.call_formats import FORMATS, TOOL, format_of, written
from tests.environments.common import END, add, call, make_agent, says
from tests.runs import fit, loaded_module, make_data, make_module
from tests.tiny import LETTERS, make_model, make_tokenizer, save_model

MTP = {"mtp.fc.weight": torch.arange(6.0).view(2, 3), "model.layers.2.eh_proj.weight": torch.ones(2, 2)}


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, without=(), **changes):
    path.write_text(json.dumps({key: value for key, value in read(path).items() if key not in without} | changes))


@pytest.fixture
def old_base(tmp_path):
    """Return a model's folder as transformers 4 saved it, with tensors that no version loads."""
    folder = Path(save_model(tmp_path / "base", tokenizer=make_tokenizer(LETTERS), tie_word_embeddings=True))
    settings = {"rope_theta": 123.0, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.45.0"}
    edit(folder / "config.json", ("rope_parameters", "dtype"), num_nextn_predict_layers=1, **settings)
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=template)
    (folder / "tokenizer.model").write_bytes(b"SentencePiece")
    weights = load_file(folder / "model.safetensors")
    stale_head = {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    save_file(weights | stale_head | MTP, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(params=["from Python", "from a checkpoint"])
def export(request, tmp_path):
    def exported(module, **options):
        if request.param == "from Python":
            module.export(tmp_path / "out", **options)
        else:
            module.trainer.save_checkpoint(tmp_path / "a.ckpt")
            export_checkpoint(tmp_path / "a.ckpt", tmp_path / "out", **options)
        return tmp_path / "out"

    return exported


def trained(policy, data=None, trainer=None, **options):
    if isinstance(policy, Path):
        policy = str(policy)
    module = make_module(policy=policy, **options)
    fit(module, data, **trainer or {})
    return module


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
def test_what_training_left_alone_is_the_bases_own(old_base, export, lora):
    module = trained(old_base, lora=lora)
    out = export(module)
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        assert read(out / name) == read(old_base / name), name
    assert (out / "tokenizer.model").read_bytes() == b"SentencePiece"
    weights = load_file(out / "model.safetensors")
    assert all(torch.equal(weights[name], tensor) for name, tensor in MTP.items())
    assert "lm_head.weight" not in weights
    torch.testing.assert_close(logits(out), logits(module.policy.model))
    assert not torch.allclose(logits(out), logits(old_base), atol=1e-4)


def test_what_the_run_changed_is_written_in_the_bases_own_terms(old_base, export):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 77.0}
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = AutoTokenizer.from_pretrained(old_base, eos_token="<unk>")
    module = trained(
        old_base, make_data(chat_template=template), tokenizer=tokenizer, model_kwargs={"rope_parameters": rope}
    )
    out = export(module, dtype="bfloat16")
    changes = {"rope_theta": 77.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "torch_dtype": "bfloat16"}
    assert read(out / "config.json") == read(old_base / "config.json") | changes
    changes = {"chat_template": template, "eos_token": "<unk>"}
    assert read(out / "tokenizer_config.json") == read(old_base / "tokenizer_config.json") | changes
    assert AutoTokenizer.from_pretrained(out).chat_template == template


def test_an_adapter_on_a_longer_context_is_exported_with_that_context(old_base, export):
    longer = {
        "max_position_embeddings": 999,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 7},
    }
    module = trained(old_base, lora=LoRA(r=2), model_kwargs=longer)
    out = export(module)
    assert read(out / "config.json")["max_position_embeddings"] == 999
    torch.testing.assert_close(logits(out), logits(module.policy.model))
    assert "## Load the base" not in (out / "README.md").read_text()

    shutil.rmtree(out)
    card = (export(module, adapter=True) / "README.md").read_text()
    assert yaml.safe_load(card.split("## Load the base")[1].split("```")[1].removeprefix("yaml")) == longer


def test_a_misspelt_option_of_the_model_is_named(old_base):
    with pytest.raises(UsageError, match="with these `model_kwargs`: max_position_embedings"):
        trained(old_base, model_kwargs={"max_position_embedings": 999})


def test_with_added_tokens_nothing_of_the_old_vocabulary_is_left(old_base, export):
    model = AutoModelForCausalLM.from_pretrained(old_base)
    tokenizer = AutoTokenizer.from_pretrained(old_base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<new>"]})
    model.resize_token_embeddings(17)
    out = export(trained(model, tokenizer=tokenizer))
    config = read(out / "config.json")
    loaded = AutoTokenizer.from_pretrained(out)
    assert (config["vocab_size"], config["rope_theta"], config["num_nextn_predict_layers"]) == (17, 123, 0)
    assert loaded.encode("a<new>") == [3, 16]
    assert "<new>" in loaded.all_special_tokens
    assert read(out / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert not (out / "tokenizer.model").exists()
    assert MTP.keys().isdisjoint(load_file(out / "model.safetensors"))


def test_a_model_whose_base_has_moved_is_still_exported_and_declares_no_missing_layer(old_base, export):
    module = trained(old_base)
    old_base.rename(old_base.with_name("moved"))
    out = export(module)
    assert AutoConfig.from_pretrained(out).num_nextn_predict_layers == 0
    torch.testing.assert_close(logits(out), logits(module.policy.model))


def test_an_adapter_that_trained_in_mixed_precision_is_merged_into_the_bases_exact_weights(old_base, export):
    module = trained(old_base, lora=LoRA(r=2), lr=1e-5, trainer={"precision": "bf16-mixed"})
    layer = module.policy.model.model.layers[0].mlp.up_proj
    name = "model.layers.0.mlp.up_proj.weight"
    update = layer.get_delta_weight("default").detach()
    merged, base = (load_file(folder / "model.safetensors")[name] for folder in (export(module), old_base))
    assert layer.base_layer.weight.dtype == torch.bfloat16
    assert update.abs().max() > 1e-6
    torch.testing.assert_close(merged, base + update, rtol=0, atol=1e-7)


@pytest.mark.lengthy
@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
def test_a_compiled_policy_gives_an_ordinary_export(old_base, export, lora):
    model = AutoModelForCausalLM.from_pretrained(old_base)
    out = export(trained(torch.compile(model, backend="eager"), lora=lora))
    torch.testing.assert_close(logits(out), logits(model))
    assert not (out / "weights.pt").exists()
    assert not torch.allclose(logits(out), logits(old_base), atol=1e-4)


def prompting_of(folder):
    """Return the first YAML block of an export's card."""
    tokens = MarkdownIt().parse((folder / "README.md").read_text())
    return next(yaml.safe_load(token.content) for token in tokens if token.type == "fence")


def test_the_card_shows_how_the_model_was_prompted(tmp_path, export):
    settings = {"system_prompt": "Be brief.", "template": "{prompt} Think first.", "prefill": "<think>"}
    out = export(trained(save_model(tmp_path / "base"), make_data(**settings)))
    whole = "<s><system>Be brief.</s><user>{prompt} Think first.</s><assistant><think>"
    assert prompting_of(out) == settings | {"apply_chat_template": True, "whole_prompt": whole}


def test_an_agents_export_lists_its_tools_and_parses_its_calls(export):
    module = make_agent(says(call("add", a=1), "Two."), tools=[add])
    fit(module, make_data(["Go."]))
    out = export(module)
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Go."}], add_generation_prompt=True, tokenize=False
    )
    parsed = tokenizer.parse_response(f"Adding.\n{call('add', a=1)}{END}", prefix=prompt)
    assert parsed["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    assert parsed["content"] == "Adding."
    assert tokenizer.parse_response(f"It is 2.{END}", prefix=prompt)["content"] == "It is 2."
    assert [tool["function"]["name"] for tool in prompting_of(out)["tools"]] == ["add"]


@pytest.mark.parametrize("name", FORMATS)
def test_the_exported_response_template_reads_each_format(name):
    _, _, prompt, turn_format = format_of(name)
    tokenizer = turn_format.tokenizer
    template = turn_format.responses.exported_template()
    for stop in ("", tokenizer.decode(max(turn_format.stop_ids))):
        text = written(name, {"text": "hi", "count": 3}) + stop
        parsed = tokenizer.parse_response(text, template, prefix=prompt, tools=[TOOL.schema])
        assert [tool_call["function"] for tool_call in parsed["tool_calls"]] == [
            {"name": "write", "arguments": {"text": "hi", "count": 3}}
        ]


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Return a function that gives the folder of a repository's revision, in a cache that is used offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(name, revision):
        repository = tmp_path / f"cache/models--me--{name}"
        commit = revision.encode().hex().ljust(40, "0")
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    return snapshot


@pytest.mark.parametrize("subfolder", ["", "step-9"])
def test_an_adapter_and_its_base_each_come_from_their_own_revision(hub_cache, export, subfolder):
    for seed, revision in enumerate(("main", "v2")):
        save_model(hub_cache("base", revision), tokenizer=make_tokenizer(LETTERS), seed=seed)
    module = trained("me/base", lora=LoRA(r=2), model_kwargs={"revision": "v2"})
    out = export(module, adapter=True)
    assert read(out / "adapter_config.json")["revision"] == "v2"
    assert prompting_of(out)["base_revision"] == "v2"
    loaded = loaded_module(str(out))
    torch.testing.assert_close(logits(loaded.policy.model), logits(module.policy.model))

    published = hub_cache("adapter", "best") / subfolder
    published.mkdir(parents=True)
    for file in out.glob("adapter_*"):
        file.rename(published / file.name)
    loaded = loaded_module("me/adapter", model_kwargs={"revision": "best", "subfolder": subfolder})
    torch.testing.assert_close(logits(loaded.policy.model), logits(module.policy.model))
    assert len(loaded.tokenizer) == 16


def test_a_policy_that_was_never_loaded_is_exported_as_transformers_writes_it(export):
    module = trained(make_model(vocab_size=16))
    torch.testing.assert_close(logits(export(module)), logits(module.policy.model))
