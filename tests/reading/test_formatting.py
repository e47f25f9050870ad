"""Prompts are formatted as the settings say, and kept within their length limit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from lit_rlhf import ExperienceDataModule, Source, UsageError
from tests.reading.common import TOKENIZER, Bytes, contents, dropped, opened, read, seeded, turns
from tests.tiny import BOS, CHAT_TEMPLATE, make_tokenizer

PLAIN_TEMPLATE = "### Human: {prompt}\n### Assistant:"
BRIEF = {"role": "system", "content": "Brief."}


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ("a", {}, "a"),
        ("a", {"chat": True}, "<s><user>a</s><assistant>"),
        ({"question": "a"}, {}, "<s><user>a</s><assistant>"),
        ({"question": "a"}, {"chat": False}, "a"),
        ({"question": "a"}, {"tokenizer": make_tokenizer(chat=False), "system_prompt": "S"}, "S\n\na"),
        ({"question": "a"}, {"template": "Q: {question}\nA:", "chat": False}, "Q: a\nA:"),
        ({"question": "a"}, {"template": "{prompt} Think."}, "<s><user>a Think.</s><assistant>"),
        ({"question": "a", "b": "c"}, {"template": "{b} {question}"}, "<s><user>c a</s><assistant>"),
        (turns("a", "b", "c"), {"template": "{prompt}!"}, "<s><user>a</s><assistant>b</s><user>c!</s><assistant>"),
        ({"prompt": "a", "system": "S"}, {}, "<s><system>S</s><user>a</s><assistant>"),
        ({"question": "a"}, {"template": "Solve {prompt}", "chat": True}, "<s><user>Solve a</s><assistant>"),
        ("a", {"system_prompt": "S"}, "<s><system>S</s><user>a</s><assistant>"),
        ([BRIEF, *turns("a")], {"system_prompt": "S"}, "<s><system>Brief.</s><user>a</s><assistant>"),
        (
            turns("a", "b", "c"),
            {"template": PLAIN_TEMPLATE, "chat": False},
            "### Human: a\n### Assistant: b\n### Human: c\n### Assistant:",
        ),
        ("a", {"chat_template": "{{ messages[0].content }}{{ end }}", "chat_template_kwargs": {"end": "!"}}, "a!"),
        ("a", {"template": r'{prompt} \boxed{} {{x}} {"k": {"n": 1}}'}, r'a \boxed{} {x} {"k": {"n": 1}}'),
    ],
)
def test_the_policy_reads_the_prompt_as_the_settings_format_it(row, options, text):
    (prompt,) = read([row], **options)
    assert prompt.text == TOKENIZER.decode(prompt.ids) == text


def test_rewards_get_messages_for_chat_data_and_strings_otherwise():
    prompts = read([{"question": "a"}, turns("b")], system_prompt="Brief.", template=PLAIN_TEMPLATE)
    assert contents(prompts) == ["a", [BRIEF, *turns("b")]]


@pytest.mark.parametrize(
    "options", [{"template": PLAIN_TEMPLATE}, {"chat": True}, {"template": "{question}{x}", "chat": True}]
)
def test_template_syntax_in_users_text_stays_as_typed(options):
    typed = r"{{name}} {prompt} {x} {0} {% raw %} %s \1 \g<0> ${y} }{"
    assert typed in read([{"question": typed, "x": "!"}], **options)[0].text


def test_the_prefill_ends_the_prompt_once():
    opens_think = CHAT_TEMPLATE.replace("<assistant>", "<assistant><think>")
    prompts = [
        *read([turns("a")], prefill="<think>"),
        *read([turns("a")], prefill="<think>", chat_template=opens_think),
        *read([{"prompt": turns("a", "<think>")}]),
    ]
    assert [(p.text, p.prefill) for p in prompts] == [("<s><user>a</s><assistant><think>", "<think>")] * 3


@pytest.mark.parametrize("row", ["plain", "<s>plain", turns("chat"), {"question": "wrapped"}])
@pytest.mark.parametrize("limit", [None, 21])
def test_chat_and_plain_prompts_have_exactly_one_bos(row, limit):
    (prompt,) = read([row], tokenizer=make_tokenizer(adds_bos=True), room=limit, overlong="cut")
    assert (prompt.ids[0], prompt.ids.count(BOS)) == (BOS, 1)


def test_an_overlong_prompt_stops_the_run_before_training_and_names_the_settings():
    rows = ["fits"] * 50 + ["x" * 11]
    with pytest.raises(
        UsageError, match="index 50: .*11 tokens.*`max_new_tokens` allows 10.*`overlong`.*prompt_tokens"
    ):
        opened(rows, room=10)
    with pytest.raises(UsageError, match="`max_prompt_tokens` allows 10"):
        opened(["fits"], val_prompts=rows, room=99, max_prompt_tokens=10)


def test_overlong_chat_prompts_are_dropped_and_counted_and_the_rest_end_with_the_generation_prompt(logged):
    data = opened([turns("a" * size) for size in range(1, 7)], room=23, overlong="drop", shuffle=False)
    assert (data.num_prompts, dropped(logged[0])) == (4, 2)
    prompts = data.training_prompts(0, 5, seed=0)
    texts = [TOKENIZER.decode(prompt.ids) for prompt in prompts]
    assert texts == [f"<s><user>{'a' * size}</s><assistant>" for size in (1, 2, 3, 4, 1)]


@pytest.mark.parametrize(
    ("room", "kept"),
    [(64, turns("one", "two", "three")), (63, turns("three")), (39, turns("three")), (37, turns("ree"))],
)
def test_cutting_drops_the_oldest_text_but_not_the_system_or_generation_prompt(room, kept):
    (prompt,) = read([turns("one", "two", "three")], system_prompt="Brief.", room=room, overlong="cut")
    assert prompt.content == [BRIEF, *kept]
    assert prompt.text.startswith("<s><system>Brief.</s><user>") and prompt.text.endswith("</s><assistant>")
    assert len(prompt.ids) <= room


def test_cutting_keeps_both_ends_of_a_text_template_and_the_prefill():
    (prompt,) = read(["abcdef"], template=PLAIN_TEMPLATE, prefill=" So", max_prompt_tokens=32, overlong="cut")
    assert prompt.text == "### Human: def\n### Assistant: So"
    with pytest.raises(UsageError, match="cannot be cut to 20 tokens"):
        opened(["fits nowhere"], template=PLAIN_TEMPLATE, room=20, overlong="cut")


def test_messages_need_a_template_of_some_kind():
    with pytest.raises(UsageError, match="no chat template. Set `chat_template`, .* a plain `template`"):
        opened([turns("a")], tokenizer=make_tokenizer(chat=False))
    with pytest.raises(UsageError, match="index 1: the chat template failed: one turn only"):
        template = "{{ raise_exception('one turn only') if messages[1:] else messages[0].content }}"
        opened([turns("a"), turns("a", "b", "c")], chat_template=template)


def test_a_user_s_own_tokenizer_is_called_only_for_prompts_that_are_drawn_or_long():
    tokenizer = Bytes()
    data = opened([{"question": f"n{n}"} for n in range(2000)], tokenizer=tokenizer, room=64, shuffle=False)
    assert [prompt.ids for prompt in data.training_prompts(0, 2, seed=0)] == [list(b"n0"), list(b"n1")]
    assert tokenizer.calls < 10


WORDS = ["the", "cat", "cathedral", "12345", "é", "日本語", "\n", " ", " ", " ", ",", "'s"]


@pytest.fixture(scope="module")
def bpe():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([" ".join(WORDS[:4])] * 2, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@seeded
@given(
    texts=st.lists(st.lists(st.sampled_from(WORDS), max_size=40).map(lambda words: "a" + "".join(words)), max_size=12),
    options=st.sampled_from([{}, {"chat": True}, {"template": "{prompt} Again: {prompt}"}]),
    room=st.integers(25, 70),
)
def test_the_quick_length_check_drops_exactly_what_tokenising_everything_would(bpe, texts, options, room):
    rows = ["a", *texts, *texts]
    fitting = [prompt for prompt in read(rows, tokenizer=bpe, **options) if len(prompt.ids) <= room]
    assert read(rows, tokenizer=bpe, room=room, overlong="drop", **options) == fitting


@pytest.mark.parametrize(
    "options", [{}, {"template": PLAIN_TEMPLATE, "prefill": " So"}, {"system_prompt": "S", "overlong": "cut"}]
)
def test_a_bare_string_is_rendered_as_the_training_prompts_were(options):
    data = opened([{"question": "Why?", "answer": "4"}], **options)
    expected = [data.training_prompts(0, 1, seed=0)[0].ids] * 3
    for module in (data, ExperienceDataModule(**data.format_settings())):
        prompts = module.render(["Why?", turns("Why?"), {"question": "Why?"}], TOKENIZER, room=None)
        assert [prompt.ids for prompt in prompts] == expected


def test_a_bare_string_fills_the_only_column_of_a_source_s_own_template():
    settings = opened(Source([{"task": "a"}], template="Do {task}:")).format_settings()
    assert ExperienceDataModule(**settings).render(["b"], TOKENIZER, room=None)[0].text == "Do b:"


def test_rendering_never_drops_a_row():
    with pytest.raises(UsageError, match="index 1: the prompt has 4 tokens"):
        ExperienceDataModule(overlong="drop").render(["a", "long"], TOKENIZER, room=2)
