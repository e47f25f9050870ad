"""Real data sets are read whole. These tests need the folder that LIT_RLHF_TEST_DATA names."""

import pytest

from lit_rlhf.data.examples import ExampleReader
from tests.reading.common import TOKENIZER, contents, dropped, ground_truths, opened, real

FILES = {
    "gsm8k_train.jsonl": (7473, "question/answer"),
    "gsm8k_test.jsonl": (1319, "question/answer"),
    "gsm8k_model_solutions.jsonl": (300, "question/ground_truth"),
    "math500.jsonl": (500, "problem/answer"),
    "verl_gsm8k.parquet": (1319, "verl"),
    "hh_rlhf_helpful.jsonl": (398, "hh-rlhf"),
    "oasst1_messages.jsonl": (198, "OpenAssistant"),
    "oasst1_trees.jsonl": (230, "OpenAssistant"),
    "sst2_train.tsv": (6759, "column_0"),
    "alpaca.json": (91, "Alpaca"),
    "sharegpt.json": (50, "ShareGPT"),
    "prompts.csv": (196, "prompt"),
}


class Words:
    """A tokenizer with one token for each word, which is quick enough to render whole files."""

    eos_token_id = 0

    def encode(self, text):
        return [1] * len(text.split())

    def apply_chat_template(self, messages, **_):
        return " ".join(message["content"] for message in messages)


def prompts_of(name):
    return opened(real(name), tokenizer=Words()).held_out("predict")


@pytest.mark.parametrize("name", FILES)
def test_every_real_file_is_read_whole(logged, name):
    data = opened(real(name), prompt_column=0 if name.endswith(".tsv") else None)
    count, schema = FILES[name]
    failed_review = 4 if name == "oasst1_messages.jsonl" else 0
    assert (data.num_prompts, dropped(logged[0])) == (count, failed_review)
    assert f"schema {schema}" in logged[0]
    assert all(prompt.ids for prompt in data.training_prompts(0, 8, seed=0))


def test_gsm8k_gives_the_same_ground_truths_in_every_form():
    names = ("gsm8k_test.jsonl", "verl_gsm8k.parquet", "gsm8k_model_solutions.jsonl")
    plain, verl, solutions = ([prompt.columns["ground_truth"] for prompt in prompts_of(name)] for name in names)
    assert plain == verl
    assert plain[:300] == ground_truths(solutions)  # a `ground_truth` stays as written


def test_hh_rlhf_keeps_its_history():
    assert sum(len(messages) > 1 for messages in contents(prompts_of("hh_rlhf_helpful.jsonl"))) == 258


def test_no_conversation_tree_is_divided_between_training_and_validation():
    data = opened(real("oasst1_messages.jsonl"), tokenizer=Words(), val_share=0.2)
    sides = data.held_out("validate"), data.training_prompts(0, data.num_prompts, seed=0)
    held, trained = ({prompt.columns["message_tree_id"] for prompt in side} for side in sides)
    assert held and trained and not held & trained


def test_real_files_give_demonstrations_pairs_and_labels():
    assert len(ExampleReader(TOKENIZER).demonstrations(real("sharegpt.json"))) == 50
    assert len(ExampleReader(TOKENIZER, prompt_column=0, answer_column=1).labelled(real("sst2_train.tsv"))) == 6759
