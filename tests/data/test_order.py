"""The order of the prompts, their validation split and their fingerprint are reproducible."""

import os
import pickle
from collections import Counter

import pytest

from lit_rlhf import ExperienceDataModule, Source, UsageError
from lit_rlhf.reading.pools import ValidationSplit
from tests.reading.common import TOKENIZER, contents, json_lines, opened, turns, write

ROWS = [f"p{number}" for number in range(20)]
MIXTURE = [Source(["a1", "a2"], weight=0.7), Source([f"b{number}" for number in range(30)], weight=0.3)]


def drawn(data, count, cursor=0, seed=0):
    return contents(data.training_prompts(cursor, count, seed=seed))


def test_each_pass_holds_every_prompt_once_in_an_order_that_the_seed_sets():
    data = opened(ROWS)
    first = drawn(data, 20)
    second = drawn(data, 20, cursor=20)
    assert sorted(first) == sorted(second) == sorted(ROWS)
    assert len({tuple(order) for order in (ROWS, first, second, drawn(data, 20, seed=1))}) == 4
    assert drawn(data, 20) == first
    assert drawn(opened(ROWS, shuffle=False), 25) == ROWS + ROWS[:5]


@pytest.mark.parametrize("prompts", [ROWS, MIXTURE])
def test_resuming_at_every_step_neither_replays_nor_skips_a_prompt(prompts):
    cursor = 0
    resumed = []
    while cursor < 50:  # two and a half passes, with a step on the boundary
        resumed += contents(opened(prompts).training_prompts(cursor, 5, seed=3))
        cursor += 5
    assert resumed == drawn(opened(prompts), 50, seed=3)


def test_weights_mix_every_round_and_truncate_no_source():
    data = opened(MIXTURE)
    for cursor in range(0, 100, 10):
        assert Counter(text[0] for text in drawn(data, 10, cursor)) == {"a": 7, "b": 3}
    assert len(set(drawn(data, 100))) == data.num_prompts == 32
    three = opened([Source([name], weight=weight) for name, weight in zip("abc", (1, 2, 5), strict=True)])
    assert Counter(drawn(three, 80)) == {"a": 10, "b": 20, "c": 50}


def test_sources_without_weights_are_joined_and_keep_their_own_settings():
    data = opened([Source([{"x": "a"}], prompt_column="x"), Source(["b", "c"], template="{prompt}!")], shuffle=False)
    assert [prompt.text for prompt in data.training_prompts(0, 4, seed=0)] == ["a", "b!", "c!", "a"]


def test_the_held_out_share_is_never_trained_on_whatever_the_order_or_copies_of_the_rows():
    data = opened(ROWS, val_share=0.25)
    held = contents(data.held_out("validate"))
    assert (len(held), data.num_prompts) == (5, 15)
    assert sorted(held + drawn(data, 15, seed=9)) == sorted(ROWS)
    copied = opened(ROWS[::-1] * 2, val_share=0.25)
    assert set(contents(copied.held_out("validate"))) == set(held)
    assert not set(drawn(copied, 30)) & set(held)


@pytest.mark.parametrize(("exact", "held_out"), [(True, [0, 1, 2, 6, 10]), (False, [2, 7, 11, 13, 15])])
def test_a_split_holds_out_the_rows_that_earlier_releases_did(exact, held_out):
    split = ValidationSplit(0.25, exact=exact)
    for row in ROWS:
        split.add(row)
    assert split.indices()[1].tolist() == held_out


def test_the_first_prompts_have_the_columns_of_drawn_ones():
    data = opened([Source([{"prompt": "a"}, "b"]), Source([{"prompt": "c", "answer": "1"}])], shuffle=False)
    assert data.first_prompts(2) == data.training_prompts(0, 3, seed=0)
    assert contents(data.first_prompts(1)) == ["a", "c"]


def test_held_out_stages_fall_back_and_validation_is_capped():
    assert opened(ROWS).held_out("validate") == opened(ROWS).held_out("test") == []
    assert contents(opened(["a"], val_prompts=["b"]).held_out("predict")) == ["b"]
    assert contents(opened(["a"], val_prompts=["b"], test_prompts=["c"]).held_out("predict")) == ["c"]
    first, second = (contents(opened(val_prompts=ROWS, max_val_prompts=4).held_out("validate")) for _ in range(2))
    assert first == second != ROWS[:4] and len(set(first)) == 4
    with pytest.raises(UsageError, match="nothing to train on"):
        drawn(opened(val_prompts=ROWS), 1)


def test_the_fingerprint_follows_the_prompts_and_not_their_place(tmp_path):
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": turns("b"), "answer": "2"}]
    fingerprint = opened(rows).fingerprint()
    # Checkpoints hold it, so it may not differ between processes or releases.
    assert fingerprint == "675ca59db59569f89e8441b6b987e8f1"
    assert opened(write(tmp_path / "a.jsonl", json_lines(rows)), val_prompts=["c"]).fingerprint() == fingerprint
    others = [opened(rows[::-1]), opened([rows[0] | {"answer": "3"}, rows[1]]), opened(rows, prefill="x")]
    others += [opened([Source(rows[:1], weight=weight), Source(rows[1:], weight=1)]) for weight in (1, 2)]
    assert len({fingerprint, *(data.fingerprint() for data in others)}) == 6


def test_the_fingerprint_leaves_out_a_tools_address_and_the_order_of_a_set():
    def new_tool():
        def search(): ...

        return search

    def fingerprint(variable):
        return opened(["a"], chat_template_kwargs={"variable": variable}).fingerprint()

    first_tool = new_tool()
    assert fingerprint([first_tool]) == fingerprint([new_tool()]) != fingerprint([new_tool])
    assert fingerprint({0, 8}) == fingerprint({8, 0}) != fingerprint({0})  # These two collide in a set's table.


def test_opening_again_reads_nothing_unless_the_prompts_were_replaced(tmp_path, logged):
    data = ExperienceDataModule()
    data.prompts = write(tmp_path / "a.txt", "a")  # as a subclass does in `setup`
    data.open(TOKENIZER, room=9)
    os.remove(data.prompts)
    data.open(TOKENIZER, room=9)
    assert (drawn(data, 1), len(logged)) == (["a"], 1)
    data.prompts = ["b"]
    data.open(TOKENIZER, room=9)
    assert drawn(data, 1) == ["b"]


def test_an_opened_module_can_be_sent_to_another_process(tmp_path):
    copy = pickle.loads(pickle.dumps(opened(write(tmp_path / "a.txt", "a"))))
    copy.open(TOKENIZER, room=None)
    assert drawn(copy, 1) == ["a"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"val_share": 1}, "`val_share` must be below 1"),
        ({"val_share": 0.9}, "no prompt to train on"),
        ({"val_share": 0.5, "val_prompts": ["b"]}, "not both"),
        ({"overlong": "truncate"}, "choose one of error, drop, cut"),
        ({"max_prompt_tokens": 0}, "`max_prompt_tokens` must be"),
        ({"template": "Answer:"}, "must hold {prompt}"),
        ({"chat_template": "chatml"}, "Jinja"),
        ({"room": 0}, "`max_new_tokens` leaves no room"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        opened(["a"], **options)
