"""SFT and DPO write text as they were trained to, and report each held-out source."""

import pytest
import torch

from lit_rlhf import SFT, Sampling, Source
from tests.algorithms.offline.common import DIALOGUES, PAIRS, make_examples, make_stage, train
from tests.runs import make_trainer
from tests.tiny import save_model

GREEDY = Sampling(max_new_tokens=6, temperature=0)


def continuation(module, text):
    ids = torch.tensor([module.tokenizer.encode(text, add_special_tokens=False)])
    found = module.policy.model.generate(ids, do_sample=False, max_new_tokens=6, pad_token_id=0)
    return module.tokenizer.decode(found[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stage", "data"), [("sft", {}), ("sft", {"system_prompt": "Be brief."}), ("dpo", {"template": "Q: {prompt} A:"})]
)
def test_generate_is_transformers_greedy_text_after_the_prompt_as_trained(stage, data):
    module = make_stage(stage, optimizer=None, lr=1e-5)
    examples = make_examples(stage, **data)
    train(module, examples)
    messages = [{"role": "user", "content": "sea"}]
    if "system_prompt" in data:
        messages.insert(0, {"role": "system", "content": "Be brief."})
    chat = module.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    expected = continuation(module, chat if stage == "sft" else "Q: sea A:")
    assert module.generate(["sea"], sampling=GREEDY) == [expected] and expected != continuation(module, "sea")


def test_a_loaded_checkpoint_generates_the_same_and_a_seed_changes_it(tmp_path):
    module = make_stage("sft", save_model(tmp_path / "base"))
    train(module, make_examples("sft")).save_checkpoint(tmp_path / "last.ckpt")
    loaded = SFT.load_from_checkpoint(tmp_path / "last.ckpt")
    options = {"sampling": {"max_new_tokens": 8}}
    assert (
        loaded.generate(["a"], **options)
        == module.generate(["a"], **options)
        != module.generate(["a"], seed=1, **options)
    )


@pytest.mark.parametrize(("stage", "rows"), [("sft", DIALOGUES), ("dpo", PAIRS), ("pairs", PAIRS)])
def test_each_validation_source_has_the_figures_that_it_would_have_alone(stage, rows):
    module = make_stage(stage)
    train(module, make_examples(stage))

    def validated(held_out):
        return make_trainer().validate(module, make_examples(stage, val_examples=held_out), verbose=False)[0]

    both = validated([Source(rows[:2], label="few"), Source(rows[2:], label="many")])
    for prefix, alone in (("val/", rows), ("val/few/", rows[:2]), ("val/many/", rows[2:])):
        expected = {name.replace("val/", prefix): value for name, value in validated(alone).items()}
        assert {name: both[name] for name in expected} == pytest.approx(expected, abs=1e-5)
