"""`ExampleReader` gives demonstrations, pairs and labelled texts, with masks and within a length limit."""

from itertools import groupby

import pytest

from lit_rlhf import Source, UsageError
from lit_rlhf.data.examples import ExampleReader
from tests.reading.common import HISTORY, TOKENIZER, TRANSCRIPT, Bytes, dropped, message, read, turns, write
from tests.tiny import BOS, CHAT_TEMPLATE, make_tokenizer


def text(ids):
    return TOKENIZER.decode(ids)


def marked(demonstration):
    """Return the demonstration's text, with what is learnt in brackets."""
    runs = groupby(zip(demonstration.mask, demonstration.ids, strict=True), key=lambda pair: pair[0])
    return "".join(("[{}]" if learnt else "{}").format(text([token for _, token in run])) for learnt, run in runs)


LINE_BREAKS = CHAT_TEMPLATE.replace("{{ eos_token }}", "{{ eos_token + '\\n' }}")
OPENS_THINK = CHAT_TEMPLATE.replace("<assistant>", "<assistant><think>")


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (turns(*"abcd"), {}, ["<s><user>a</s><assistant>[b</s>]<user>c</s><assistant>[d</s>]"]),
        (
            turns(*"abcd"),
            {"chat_template": LINE_BREAKS},
            ["<s><user>a</s>\n<assistant>[b</s>]\n<user>c</s>\n<assistant>[d</s>]"],
        ),
        (
            turns(*"abcd"),
            {"chat_template": OPENS_THINK},
            [
                "<s><user>a</s><assistant><think>[</think>\n\nb</s>]",
                "<s><user>a</s><assistant>b</s><user>c</s><assistant><think>[</think>\n\nd</s>]",
            ],
        ),
        (
            {"prompt": turns(*"abc"), "completion": [{"role": "assistant", "content": "d"}]},
            {},
            ["<s><user>a</s><assistant>b</s><user>c</s><assistant>[d</s>]"],
        ),
        ({"prompt": "2+2=", "completion": "4"}, {}, ["2+2=[4</s>]"]),
        (
            {"question": "a", "answer": "so\n#### 4"},
            {"template": "Q: {prompt} A:", "chat": False},
            ["Q: a A:[ so\n#### 4</s>]"],
        ),
        ({"instruction": "a", "output": "{{b}}"}, {}, ["<s><user>a</s><assistant>[{{b}}</s>]"]),
        ({"x": "a", "y": "b"}, {"prompt_column": "x", "answer_column": "y"}, ["a[b</s>]"]),
        ({"text": "abc"}, {}, ["a[bc</s>]"]),
    ],
)
def test_only_the_assistant_s_turns_and_their_stop_tokens_are_learnt(row, options, expected):
    assert [marked(found) for found in ExampleReader(TOKENIZER, **options).demonstrations([row])] == expected


def test_demonstrations_have_one_bos_and_work_with_a_user_s_tokenizer():
    rows = [{"prompt": "a", "completion": "b"}, turns(*"abcd")]
    found = ExampleReader(make_tokenizer(adds_bos=True)).demonstrations(rows)
    assert [demonstration.ids.count(BOS) for demonstration in found] == [1, 1]
    (own,) = ExampleReader(Bytes()).demonstrations(rows[:1])
    assert (own.ids, own.mask) == (list(b"ab\0"), [False, True, True])


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": TRANSCRIPT + "yes", "rejected": TRANSCRIPT + "no"},
        {"chosen": turns("hi", "hello", "why?", "yes"), "rejected": turns("hi", "hello", "why?", "no")},
        {"prompt": HISTORY, "chosen": "yes", "rejected": "no"},
    ],
)
def test_a_pair_shares_the_prompt_that_the_policy_samples_from(row):
    (pair,) = ExampleReader(TOKENIZER).pairs([row])
    assert pair.prompt_ids == read([row])[0].ids
    assert (pair.prompt, pair.chosen, pair.rejected) == (HISTORY, "yes", "no")
    assert (text(pair.chosen_ids), text(pair.rejected_ids)) == ("yes</s>", "no</s>")


def test_ranked_replies_give_every_pair_and_the_best_demonstration():
    ranks = {"c": 2, "a": 0, "unranked": None, "b": 1}
    rows = [message("q", None, "prompter"), *(message(name, "q", "assistant", rank=n) for name, n in ranks.items())]
    reader = ExampleReader(TOKENIZER)
    assert [pair.chosen + pair.rejected for pair in reader.pairs(rows)] == ["ab", "ac", "bc"]
    assert [marked(found) for found in reader.demonstrations(rows)] == ["<s><user>q</s><assistant>[a</s>]"]


def test_rows_that_give_no_example_are_counted():
    rows = [{"chosen": turns("q", "a"), "rejected": turns(*other)} for other in ("qb", "qa", "xb")]
    logged = []
    reader = ExampleReader(TOKENIZER, report=logged.append)
    assert len(reader.pairs(rows)) == 1
    assert "2 dropped for lack of differing" in logged[0]
    with pytest.raises(UsageError, match="0 demonstrations .* 1 dropped for lack of a reply"):
        reader.demonstrations([{"question": "a"}])
    with pytest.raises(UsageError, match="`weight` mixes prompts only"):
        reader.pairs([Source(rows, weight=2)])


def test_a_template_that_would_replace_every_prompt_is_refused():
    rows = [{"question": "a", "answer": "b"}]
    with pytest.raises(UsageError, match="must hold {prompt}"):
        ExampleReader(TOKENIZER, template="Answer:").demonstrations(rows)
    for load in (read, ExampleReader(TOKENIZER).demonstrations):
        with pytest.raises(UsageError, match="must hold {prompt}"):
            load(Source(rows, template="Answer:"))


def test_the_summary_goes_to_stderr_by_default(capsys):
    ExampleReader(TOKENIZER).demonstrations([{"prompt": "a", "completion": "b"}])
    assert capsys.readouterr() == ("", "1 demonstrations from the list, schema prompt/completion.\n")


def test_overlong_examples_are_refused_dropped_or_lose_prompt_but_never_reply():
    rows = [{"prompt": prompt, "completion": reply} for prompt, reply in (("a", "b"), ("abcd", "ef"), ("a", "bcdef"))]
    with pytest.raises(UsageError, match="index 1: the example has 7 tokens, but `max_tokens` allows 5"):
        ExampleReader(TOKENIZER, max_tokens=5).demonstrations(rows)
    for overlong, kept in (("drop", ["a[b</s>]"]), ("cut", ["a[b</s>]", "cd[ef</s>]"])):
        logged = []
        reader = ExampleReader(TOKENIZER, max_tokens=5, overlong=overlong, report=logged.append)
        assert [marked(found) for found in reader.demonstrations(rows)] == kept
        assert dropped(logged[0]) == 3 - len(kept)


def test_labelled_texts_keep_their_label_and_reply(tmp_path):
    def labelled(data, **options):
        return [(row.prompt, row.reply, row.label) for row in ExampleReader(TOKENIZER, **options).labelled(data)]

    file = write(tmp_path / "a.tsv", "good\t1\nbad\t0\n")
    assert labelled(file, prompt_column=0, answer_column=1) == [("good", None, "1"), ("bad", None, "0")]
    assert labelled([{"text": "bad", "label": 0}, {"text": "unknown", "label": None}]) == [("bad", None, 0)]
    assert labelled([{"prompt": "a", "response": "b", "stars": 4}], answer_column="stars") == [("a", "b", 4)]
