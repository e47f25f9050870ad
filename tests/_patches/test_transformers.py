"""What we rely on in transformers beyond its public API."""

from functools import partial

import peft
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lit_rlhf._patches import transformers as patches
from lit_rlhf._patches.transformers import attention_name, keep_soft_cap
from tests.families import FAMILIES, make_family
from tests.tiny import make_config, make_model

IDS = torch.tensor([[3, 4, 5]])


def test_quietly_hides_bars_and_warnings_and_then_restores_them(capsys):
    logging = transformers.logging
    before = logging.get_verbosity()
    with patches.quietly():
        assert logging.get_verbosity() == logging.ERROR
        list(logging.tqdm(range(2)))
    assert not capsys.readouterr().err
    assert logging.get_verbosity() == before


def test_a_copied_config_routes_attention_with_our_keywords_and_no_mask():
    model = make_model(num_hidden_layers=1)
    calls = []

    def attention(module, query, key, value, attention_mask, *, ours, **options):
        calls.append((attention_mask, ours))
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    stock = model.config
    routed = patches.with_attention(model.config, "for_a_test", attention)
    assert (patches.attention_name(stock), patches.attention_name(routed)) == ("sdpa", "for_a_test")
    model.model.config = model.model.layers[0].self_attn.config = routed
    model(IDS, attention_mask=torch.tensor([[0, 1, 1]]), ours=7)
    assert calls == [(None, 7)]


def test_models_declare_whether_they_take_an_attention_function():
    assert patches.takes_attention_function(make_model())
    assert not patches.takes_attention_function(make_model("bloom"))


def test_each_layer_goes_through_our_checkpoint_function():
    model = make_model()
    calls = []
    patches.checkpoint_layers_with(model, lambda layer, *arguments: calls.append(layer) or layer(*arguments))
    model.train()(IDS, use_cache=False)
    assert len(calls) == 2


def test_a_marked_model_installs_no_hooks_to_capture_outputs():
    model = make_model(kind=transformers.AutoModel)
    vars(model).update(patches.NO_OUTPUT_CAPTURE)
    model(IDS, output_hidden_states=True)
    assert not any(module._forward_hooks for module in model.modules())


def test_rwkv_gets_its_weights_back_and_keeps_them():
    model = make_model("rwkv", hidden_size=8, intermediate_size=8, attention_hidden_size=8, rescale_every=1)
    weight = model.rwkv.blocks[1].attention.output.weight
    before = torch.nn.init.ones_(weight).clone()
    model.eval()(IDS)
    assert not torch.equal(weight, before)
    patches.stop_rescaling(model)
    model.eval()(IDS)
    assert torch.equal(weight, before)


def test_a_model_that_forgot_its_adapters_is_saved_whole(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(make_config(num_hidden_layers=1))
    model.add_adapter(peft.LoraConfig(r=1, target_modules=["q_proj"]))
    patches.forget_adapters(model)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").exists()
    assert not (tmp_path / "adapter_config.json").exists()


def test_a_soft_cap_that_sdpa_would_ignore_is_kept():
    model = make_model("gemma2")
    model.config._attn_implementation = "sdpa"  # transformers 5.17 leaves it so.
    keep_soft_cap(model)
    assert attention_name(model.config) == "eager"


def test_a_recurrent_layer_goes_on_in_the_tensors_that_it_is_given():
    mixer = make_model("mamba", state_size=4).backbone.layers[1].mixer
    hidden = torch.eye(5, 32)[None]
    with torch.no_grad():
        cache = patches.cache_holding({}, 1, 1)
        mixer(hidden[:, :3], cache)
        state = patches.states_in(cache)
        steps = [mixer(hidden[:, index : index + 1], patches.cache_holding(state, 1, 1)) for index in (3, 4)]
        torch.testing.assert_close(torch.cat(steps, 1), mixer(hidden)[:, 3:])


@pytest.mark.parametrize("family", FAMILIES)
def test_recomputed_buffers_are_as_if_loaded_in_fp32_and_no_weight_changes(family, tmp_path):
    options = {}
    if family == "falcon_h1":
        options["ssm_multipliers"] = [0.3] * 5
    model = make_family(family, **options)
    model.bfloat16().save_pretrained(tmp_path)
    load = partial(type(model).from_pretrained, tmp_path)
    model = load(dtype="auto")
    expected = load(dtype=torch.float32)
    patches.cast_buffers_to_fp32(model)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(model.float().state_dict(), expected.state_dict(), rtol=0, atol=0)
