"""OpenAssistant's message trees, flat or nested, as one row for each turn of the prompter."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lit_rlhf.reading.rows import MAX_NESTING, Place, Row, Rows, Tally, error_at, too_deep
from lit_rlhf.types import Message

_Node = tuple[Place, Row]


def is_oasst(row: Any) -> bool:
    return isinstance(row, Mapping) and (_is_tree(row) or {"message_id", "role", "text"} <= row.keys())


def _is_tree(row: Mapping[str, Any]) -> bool:
    return "message_tree_id" in row and isinstance(row.get("prompt"), Mapping)


def prompter_turns(rows: Rows, tally: Tally) -> Rows:
    """Each prompter's message with its own columns, its history as `messages`, and `ranked_replies`, best first."""
    replies: dict[Any, list[_Node]] = defaultdict(list)
    for place, row in rows:
        if isinstance(row, Mapping) and _is_tree(row):
            _flatten(row["prompt"], {"message_tree_id": row["message_tree_id"], "parent_id": None}, place, replies, 0)
        else:
            _flatten(row, {}, place, replies, 0)
    for root in replies.pop(None, []):
        yield from _walk(root, [], replies, tally)
    for stranded in replies.values():
        for place, _ in stranded:
            tally.add("messages dropped because one before them is missing or deleted", place)


def _flatten(message: Any, inherited: Row, place: Place, replies: dict[Any, list[_Node]], depth: int) -> None:
    if depth > MAX_NESTING:
        raise too_deep(place)
    fields = ("message_id", "role", "text")
    if not isinstance(message, Mapping) or not all(isinstance(message.get(name), str) for name in fields):
        raise error_at(place, "an OpenAssistant message needs `message_id`, `role` and `text`, each as text.")
    if message["role"] not in ("prompter", "assistant"):
        raise error_at(place, f"the role is {message['role']!r}; OpenAssistant's are prompter and assistant.")
    row = {name: value for name, value in message.items() if name != "replies"} | inherited
    replies[str(row["parent_id"]) if row.get("parent_id") else None].append((place, row))
    link = {"message_tree_id": row.get("message_tree_id"), "parent_id": row["message_id"]}
    for reply in message.get("replies") or ():
        _flatten(reply, link, place, replies, depth + 1)


def _walk(node: _Node, history: list[Message], replies: dict[Any, list[_Node]], tally: Tally) -> Rows:
    place, row = node
    if _withdrawn(row):
        tally.add("messages dropped as deleted or rejected in review", place)
        return
    if len(history) > MAX_NESTING:
        raise too_deep(place)
    history = [*history, {"role": "user" if row["role"] == "prompter" else "assistant", "content": row["text"]}]
    children = replies.pop(row["message_id"], [])
    if row["role"] == "prompter":
        answers = [{"text": reply["text"], "rank": _rank(at, reply)} for at, reply in children if not _withdrawn(reply)]
        answers.sort(key=lambda answer: (answer["rank"] is None, answer["rank"]))
        yield place, {**row, "messages": history, "ranked_replies": answers}
    for child in children:
        yield from _walk(child, history, replies, tally)


def _withdrawn(row: Row) -> bool:
    # As text, since a table's cells are.
    return str(row.get("deleted")).lower() == "true" or str(row.get("review_result")).lower() == "false"


def _rank(place: Place, row: Row) -> int | None:
    try:
        return None if row.get("rank") in (None, "") else int(float(row["rank"]))
    except (TypeError, ValueError, OverflowError):
        raise error_at(place, f"`rank` is {row['rank']!r}, not a number.") from None
