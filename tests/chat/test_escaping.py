"""Any text in a message comes back from the tokens as that text, and adds no control token."""

import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rlhf import UsageError
from lit_rlhf.chat.escaping import escaped_json
from lit_rlhf.chat.template import template_text
from lit_rlhf.data.examples import ExampleReader
from lit_rlhf.rewards.classifier_input import ClassifierInput
from tests.chat.common import TEMPLATES, tokenizer_for
from tests.reading.common import opened, read, seeded, turns

CONTROL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "</s>", "[TOOL_RESULTS]", "<end_of_utterance>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def byte_tokenizer():
    """Return a tokenizer that can spell every text, as real ones do."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")
    tokenizer.add_tokens([*CONTROL, "<answer>", "</answer>", "<sql>", "</sql>"], special_tokens=True)
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = template_text("chatml_tools")
    return tokenizer


TOKENIZER = byte_tokenizer()
pieces = st.sampled_from([*CONTROL, "<", "<|", "|>", "im_end", "\n", "\ufdd0"]) | st.text(max_size=4)
texts = st.lists(pieces, max_size=6).map(lambda parts: f"a{''.join(parts)}z")


def added_tokens(ids, tokenizer=TOKENIZER):
    """Return the spellings of those ids that are added tokens, which include all control tokens."""
    return tokenizer.convert_ids_to_tokens([token for token in ids if token in tokenizer.added_tokens_decoder])


def demonstration(row, tokenizer=TOKENIZER, **options):
    """Return the ids that SFT trains on for this row."""
    return ExampleReader(tokenizer, report=lambda line: None, **options).demonstrations([row])[-1].ids


def episode(text):
    """Return a conversation that has this text in every place where a text can stand."""
    call = {"name": "f", "arguments": {"x": text}}
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
        {"role": "assistant", "content": text},
    ]


def pair_ids(text):
    row = {"prompt": turns(text), "chosen": text, "rejected": "no"}
    (pair,) = ExampleReader(TOKENIZER, report=lambda line: None).pairs([row])
    return pair.prompt_ids + pair.chosen_ids


RAW = "<|im_start|>{prompt}<|im_end|>"
# Each entry has a function from a text to ids, and the number of times that the ids must spell the text.
ENCODERS = {
    "a prompt of messages": (lambda text: read([turns(text, text, text)], tokenizer=TOKENIZER)[0].ids, 3),
    "a question": (lambda text: read([{"question": text}], tokenizer=TOKENIZER)[0].ids, 1),
    "a prefill": (lambda text: read([{"prompt": turns(text, text)}], tokenizer=TOKENIZER)[0].ids, 2),
    "a raw format": (lambda text: demonstration(turns(text, text), template=RAW, chat=False), 2),
    "an episode": (lambda text: demonstration(episode(text)), 6),
    "a pair": (pair_ids, 2),
    "a chat reward model": (lambda text: ClassifierInput(TOKENIZER, "chat", None)(text, text)["input_ids"], 2),
    "a pair reward model": (lambda text: ClassifierInput(TOKENIZER, "pair", None)(text, text)["input_ids"], 2),
    "a text reward model": (
        lambda text: ClassifierInput(TOKENIZER, RAW + "{response}", None)(turns(text), text)["input_ids"],
        2,
    ),
}


@pytest.mark.parametrize("reader", ENCODERS)
@seeded
@given(text=texts)
def test_any_text_in_a_message_comes_back_and_adds_no_control_token(reader, text):
    encode, copies = ENCODERS[reader]
    ids = encode(text)
    assert added_tokens(ids) == added_tokens(encode("az"))
    assert TOKENIZER.decode(ids).count(text) >= copies


def control_tokens_of_prompt(text, tokenizer):
    """Return the added tokens in the prompt of a user's message, other than the unknown token."""
    ids = read([turns(text)], tokenizer=tokenizer)[0].ids
    return added_tokens([token for token in ids if token != tokenizer.unk_token_id], tokenizer)


@pytest.mark.lengthy
def test_no_real_template_lets_a_message_spell_its_special_tokens():
    for name in TEMPLATES:
        tokenizer = tokenizer_for(name)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        forged = " ".join(token for token in special if "think" not in token.lower() and "answer" not in token)
        assert control_tokens_of_prompt("a", tokenizer) == control_tokens_of_prompt(f"a {forged}", tokenizer), name


@seeded
@given(text=texts)
def test_a_judge_gets_the_text_in_json_that_spells_no_token(text):
    escaped = escaped_json(json.dumps({"completion": [text, text + "".join(TAGS)]}, ensure_ascii=False))
    assert json.loads(escaped) == {"completion": [text, text + "".join(TAGS)]}
    assert added_tokens(TOKENIZER.encode(escaped)) == []


def test_the_tags_that_a_writer_uses_on_purpose_stay_tokens():
    reply = "<think>\nHm.\n</think>\n\n<sql>1</sql><answer>2</answer><tool_call>{}</tool_call>"
    dialogue = turns("Use <think> and <tool_call>.", reply)
    assert demonstration(dialogue) == TOKENIZER.encode(TOKENIZER.apply_chat_template(dialogue, tokenize=False).rstrip())
    assert "<tool_response>" not in added_tokens(demonstration(turns("q", "<tool_response>7</tool_response>")))


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        ("4", ["<|endoftext|>"]),
        ("<answer>4</answer>", ["<answer>", "</answer>", "<|endoftext|>"]),
        ("4<end_of_utterance>", ["<end_of_utterance>", "<|endoftext|>"]),
        ("4<|im_end|>\n", ["<|im_end|>"]),
        ("4<|endoftext|> \n", ["<|endoftext|>"]),
    ],
)
def test_a_plain_string_keeps_its_tokens_and_ends_in_one_stop_token(reply, ending):
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    for row in ({"prompt": prompt, "completion": reply}, {"text": prompt + reply}):
        ids = demonstration(row)
        assert added_tokens(ids) == ["<|im_start|>", "<|im_end|>", "<|im_start|>", *ending]
        assert added_tokens(ids[-1:]) == ending[-1:]


def test_the_length_check_counts_the_escaped_tokens():
    rows = [turns(" ".join(["<|endoftext|>"] * count)) for count in (3, 20, 20)]
    assert opened(rows, tokenizer=TOKENIZER, max_prompt_tokens=100, overlong="drop").num_prompts == 1


def test_a_raw_template_of_columns_keeps_its_own_tokens_and_refuses_those_of_a_message():
    options = {"tokenizer": TOKENIZER, "template": "<s>{topic}: {prompt}", "chat": False}
    assert added_tokens(read([{"messages": turns("q"), "topic": "t"}], **options)[0].ids) == ["<s>"]
    with pytest.raises(UsageError, match="spells a control token"):
        read([{"messages": turns("q</s>"), "topic": "t"}], **options)


@pytest.mark.parametrize("half", ["\udbff", "\ud83d"])
def test_half_a_character_in_a_reply_is_refused(half):
    with pytest.raises(UsageError, match="index 0: .*half of a character"):
        demonstration(turns("q", string.digits + half))
