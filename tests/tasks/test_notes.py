"""The task of the agent that takes notes, and that agent itself."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

from lit_rlhf.tasks import ChattyMessages, number_in_note, right_number
from tests.environments.common import Player, make_agent, roll_out

AGENT = "lit_rlhf.tasks.note_taker"


def test_a_message_holds_the_answer_and_one_other_number():
    rows = list(ChattyMessages(size=200))
    for row in rows:
        assert re.findall(r"room (\d+)", row["message"]) == [row["answer"]]
        assert len(set(re.findall(r"\d+", row["message"]))) == 2
    assert 70 < sum(re.search(r"\d+", row["message"])[0] == row["answer"] for row in rows) < 130  # Either comes first.


def test_no_two_splits_share_a_pair_of_numbers_or_small_talk():
    seen = []
    for split in ("train", "validation", "test"):
        messages = [row["message"].lower() for row in ChattyMessages(split)]
        pairs = {(re.search(r"room \d+", text)[0], re.search(r"bus \d+", text)[0]) for text in messages}
        sentences = {each.strip() for text in messages for each in re.findall(r"[^.!]+", text)}
        seen.append(pairs | {each for each in sentences if not re.search(r"\d", each)})
    assert len(set().union(*seen)) == sum(map(len, seen))


def test_only_the_right_number_alone_scores():
    texts = ["Room 42.", "42, yes, 42", "Room 42, bus 17.", "Room 420.", "Room 4", "I forgot."]
    results = [*({"note": text, "answer": text} for text in texts), None]
    assert right_number(results, ["42"] * 7) == [1, 1, 0, 0, 0, 0, 0]
    assert number_in_note(results, ["42"] * 7) == [1, 1, 1, 0, 0, 0, 0]


def test_the_agent_imports_nothing_of_ours():
    tree = ast.parse(Path(importlib.util.find_spec(AGENT).origin).read_text("utf-8"))
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports and not any("lit_rlhf" in line for line in imports)


@pytest.mark.lengthy
def test_the_answer_is_written_from_the_note_alone_and_both_are_trained(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    player = Player(lambda text: "Room 42." if "Question" in text else "room 42, bus 17, and much more")
    module = make_agent(player, [right_number, number_in_note], agent=f"{AGENT}.answer_from_note")
    row = {"message": "Tom has a cold. Take bus 17. Come to room 42.", "question": "Which room is it?", "answer": "42"}
    ((sample,),) = roll_out(module, [row])
    decode = module.tokenizer.decode
    contexts = {decode(each.episode.ids): decode(each.prompt_ids) for each in sample.trajectory.sequences}
    reading, answering = contexts.pop("room 42,"), contexts.pop("Room 42.<|im_end|>")  # A note has 8 tokens.
    assert row["message"] in reading and row["question"] not in reading
    assert "room 42,\n\nQuestion: Which room is it?" in answering and "Tom" not in answering
    assert not contexts and sample.score.total == 2 and sample.turns.ended == "answer"
