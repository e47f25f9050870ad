"""`lit-rlhf check`."""

import pytest

from tests.cli.common import run
from tests.families import make_family
from tests.tiny import make_model

pytestmark = pytest.mark.usefixtures("folder_with_config")


@pytest.fixture
def checked(capsys, tmp_path):
    def check(built, *options):
        built.save_pretrained(tmp_path / "model")  # without a tokenizer, which the start-up checks do not need
        assert run("check", str(tmp_path / "model"), "--accelerator=cpu", *options) is None
        return capsys.readouterr().out

    return check


@pytest.mark.parametrize("options", [[], ["--precision=bf16-mixed", "--quantization=nf4"]], ids=["whole", "qlora"])
def test_it_names_the_parts_and_the_paths(checked, options):
    output = checked(make_family("qwen3_5_moe"), *options)
    assert "a Qwen3_5MoeForConditionalGeneration" in output
    assert "Layers with experts: 2." in output
    assert "Recurrent layers: 1 (Qwen3_5MoeGatedDeltaNet)" in output
    assert "with the model: model.visual." in output
    assert "leaves alone: mlp.shared_expert_gate, routers, stacked experts." in output
    assert "Training: fast" in output
    assert "Sampling: fast" in output
    assert "self_attn.q_proj" in output


def test_it_gives_the_reason_for_a_fallback(checked):
    output = checked(make_model("bloom"))
    assert "BloomForCausalLM does not take another attention function" in output
    assert "Training: fallback" in output
    assert "Sampling: fallback, prompts of equal length together" in output


def test_a_model_that_does_not_load_is_one_message():
    assert "cannot load './nowhere'" in run("check", "./nowhere")


def test_it_says_whether_routing_is_replayed(checked):
    assert "Routing replay: on." in checked(make_family("olmoe"), "--precision=bf16-mixed")
    phi = make_model("phimoe", num_key_value_heads=2, intermediate_size=8, num_local_experts=4)
    assert "Routing replay: off, because its routers" in checked(phi, "--precision=bf16-mixed")
