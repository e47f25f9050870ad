"""`lit-rlhf preview`, on a model whose folder has no weights."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.common import run
from tests.families import save_family
from tests.reading.common import turns

pytestmark = pytest.mark.usefixtures("folder_with_config")


@pytest.fixture
def previewed(model, capsys):
    shutil.copytree(model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))

    def preview(kind, options, data_kind, data):
        config = {"model": {"class_path": kind, "init_args": {"policy": "bare", **options}}}
        config |= {
            "data": {"class_path": data_kind, "init_args": data},
            "trainer": {"accelerator": "gpu", "devices": 8},
        }
        Path("preview.yaml").write_text(json.dumps(config))
        assert run("preview", "--config=preview.yaml", "--rows=1") is None
        return capsys.readouterr().out

    return preview


def test_prompts(previewed):
    rows = [
        {"question": "a\x1b", "answer": "#### 4"},
        {"question": "bb"},
        {"question": "c" * 90},
        {"question": "d" * 99},
    ]
    data = {"prompts": rows, "max_prompt_tokens": 40, "overlong": "drop"}
    output = previewed("GRPO", {"reward": "tests.runs.never_ties", "lora": {"r": 2}}, "ExperienceDataModule", data)
    assert "Prompt 1, 21 tokens:\n<s><user>a<unk></s><assistant>⟦the model writes from here⟧\nground_truth: 4" in output
    assert "2 dropped as over 40 tokens (first: the list, index 2), of 90 to 99 characters" in output
    assert "Prompt 2" not in output
    assert "Tokens in 2 prompts that were kept: 21 to 21" in output


def test_demonstrations(previewed):
    rows = [{"messages": turns(*"abcd")}, {"messages": turns("x" * 80, "y")}]
    output = previewed("SFT", {}, "ExampleDataModule", {"examples": rows, "max_tokens": 50, "overlong": "cut"})
    assert "<s><user>a</s><assistant>⟦b</s>⟧<user>c</s><assistant>⟦d</s>⟧" in output
    assert "1 cut to 50 tokens (first: the list, index 1)" in output
    assert "kept: 43 to 50" in output
    assert "Trained tokens: 2 to 4" in output


@pytest.mark.parametrize(("kind", "chosen"), [("DPO", "q⟦good</s>⟧"), ("RewardModeling", "<assistant>good</s>")])
def test_pairs(previewed, kind, chosen):
    output = previewed(
        kind, {}, "ExampleDataModule", {"examples": [{"prompt": "q", "chosen": "good", "rejected": "bad"}]}
    )
    assert chosen in output.partition(", chosen")[2].partition(", rejected")[0]
    assert "bad" in output


def test_a_multimodal_models_limit_is_its_text_models(previewed, tmp_path):
    multimodal = save_family(tmp_path / "multimodal", "mistral3", max_position_embeddings=20)
    options = {"policy": multimodal, "reward": "tests.runs.never_ties", "sampling": {"max_new_tokens": 10}}
    data = {"prompts": ["ab", "abcdefghijkl"], "overlong": "drop", "chat": False}
    assert "1 dropped as over 10 tokens" in previewed("GRPO", options, "ExperienceDataModule", data)
