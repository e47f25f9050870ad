"""Each stage trains on conversations with tools, and a base model learns where its turn ends."""

import logging

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_rlhf import DPO, SFT, Episode, ExampleDataModule, RewardModeling, UsageError
from lit_rlhf.chat.template import template_text
from tests.algorithms.offline.common import classifier, make_examples, make_stage, train
from tests.cli.common import export
from tests.reading.common import turns
from tests.reading.tool_calls import CALLS, EPISODE, TOKENIZER, TOOLS, WRITTEN
from tests.runs import fit, make_data, make_module, make_trainer
from tests.tiny import make_model, make_tokenizer, save_model

END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
SIZES = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 1024}


def test_a_base_models_export_keeps_the_template_and_stops_at_its_end_of_turn(tmp_path):
    base = save_model(tmp_path / "base", tokenizer=TOKENIZER, num_hidden_layers=1)
    module = SFT(base, lr=2e-2, seed=0)
    trainer = train(module, ExampleDataModule([turns("q", "yes")], chat_template="chatml_tools"), max_epochs=40)
    assert module.generate(["q"], sampling={"temperature": 0, "max_new_tokens": 20}) == ["yes"]
    module.export(tmp_path / "live")
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    export(tmp_path / "last.ckpt", tmp_path / "saved")
    for folder in (tmp_path / "live", tmp_path / "saved"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        asked = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True, return_tensors="pt")
        ids = AutoModelForCausalLM.from_pretrained(folder).generate(**asked, max_new_tokens=20)
        assert tokenizer.decode(ids[0, asked["input_ids"].shape[1] :]) == "yes<|im_end|>"
        assert tokenizer.chat_template == template_text("chatml_tools")


@pytest.mark.parametrize(("template", "stops"), [("chatml_tools", {0, END}), ("", {0})])
def test_grpo_stops_at_the_end_of_turn_of_the_template_in_use(template, stops):
    class Sampler:
        def sample(self, policy, requests, sampling):
            self.stop_ids = policy.stop_ids
            return [Episode(ids=[0]) for request in requests for _ in request.seeds]

    sampler = Sampler()
    fit(
        make_module(policy=make_model(**SIZES, eos_token_id=0), tokenizer=TOKENIZER, sampler=sampler),
        make_data(chat_template=template),
    )
    assert sampler.stop_ids == stops


def test_dpo_counts_the_assistants_tokens_of_an_episode_alone():
    policy = make_model(**SIZES)
    reference = make_model(**SIZES, seed=1)
    rows = [
        {"chosen": EPISODE, "rejected": turns("q", "No.")},
        {"chosen": turns("q", "a"), "rejected": turns("q", "b")},
    ]
    asked = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    result = f"{WRITTEN}<|im_end|>\n" + asked.replace("q", "<tool_response>\n2\n</tool_response>")

    @torch.no_grad()
    def log_ratio(context, reply):
        ids = torch.tensor([TOKENIZER.encode(f"{context}{reply}<|im_end|>")])
        count = len(TOKENIZER.encode(reply)) + 1
        each = [
            model.eval()(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            for model in (policy, reference)
        ]
        return float((each[0] - each[1])[-count:].sum())

    expected = (log_ratio(asked, WRITTEN) + log_ratio(asked + result, "Two.") + log_ratio(asked, "a")) / 2
    module = DPO(policy, reference=reference, tokenizer=TOKENIZER, beta=1.0)
    data = ExampleDataModule(val_examples=rows, chat_template="chatml_tools")
    assert make_trainer().validate(module, data, verbose=False)[0]["val/reward/chosen"] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("template", ["own tools", "no tools", "{prompt}|{response}"])
def test_a_reward_model_reads_a_call_in_any_template(template):
    tokenizer = make_tokenizer()
    if template == "own tools":
        tokenizer.chat_template = template_text("chatml_tools")
    module = RewardModeling(
        classifier(max_position_embeddings=1024),
        tokenizer=tokenizer,
        template="chat" if "tools" in template else template,
    )
    row = {"prompt": turns("q"), "chosen": [CALLS], "rejected": EPISODE[3:], "tools": TOOLS}
    ignore = []
    if template != "own tools":
        ignore = ["tools"]
        with pytest.raises(UsageError, match="would not see the rows' `tools`"):
            ExampleDataModule([row]).first_examples(module)
    (example,) = ExampleDataModule([row], ignore=ignore).first_examples(module)
    chosen = tokenizer.decode(example.prompts[0] + example.completions[0][0])
    assert WRITTEN in chosen and ("Adds." in chosen) == (template == "own tools")


@pytest.mark.parametrize("labels", [(False, True), ("false", "TRUE")])
def test_boolean_labels_are_the_first_and_second_class(labels):
    module = RewardModeling(classifier(2), tokenizer=make_tokenizer(), labels=["no", "yes"])
    examples = ExampleDataModule([{"text": "a", "label": label} for label in labels]).first_examples(module)
    assert [example.fields["labels"] for example in examples] == [[0], [1]]


def test_a_checkpoint_that_read_the_dialogues_in_another_way_resumes_with_a_warning(tmp_path):
    path = tmp_path / "last.ckpt"
    train(make_stage("sft"), make_examples("sft")).save_checkpoint(path)
    checkpoint = torch.load(path)
    checkpoint["ExampleDataModule"]["examples"] = "another digest"
    del checkpoint["ExampleDataModule"]["may_be_misread"]  # as the releases up to 71a96b9 saved it
    torch.save(checkpoint, path)
    with pytest.warns(UserWarning, match="do not give the tokens that they gave"):
        assert train(make_stage("sft"), make_examples("sft"), path, max_epochs=2).global_step == 6


def test_a_pair_that_is_cut_until_its_replies_are_equal_is_dropped_and_counted(caplog):
    rows = [{"prompt": "q", "chosen": f"{start}good", "rejected": f"{start}bad"} for start in ("", "a" * 60)]
    module = RewardModeling(classifier(), tokenizer=make_tokenizer(), template="{prompt}{response}")
    module.build()
    with caplog.at_level(logging.INFO):
        found = ExampleDataModule(rows, max_tokens=20, overlong="cut").first_examples(module)
    assert len(found) == 1 and "1 of 2 examples" in caplog.text


@pytest.mark.parametrize(("names", "expected"), [(["good", "bad"], [1, 0]), (["neg", "pos"], [0, 1])])
def test_a_class_label_counts_by_its_name_if_that_is_one_of_the_labels(names, expected):
    rows = datasets.Dataset.from_list([{"text": "a", "label": index} for index in (0, 1)])
    module = RewardModeling(classifier(2), tokenizer=make_tokenizer(), labels=["bad", "good"])
    module.build()
    found = ExampleDataModule(rows.cast_column("label", datasets.ClassLabel(names=names))).first_examples(module)
    assert [each.fields["labels"][0] for each in found] == expected
