"""OpenAssistant's message trees, flat or nested, as one row for each turn of the prompter."""

from collections import defaultdict
from collections.abc import Mapping

from lit_rlhf.formats.rows import MAX_NESTING, Location, ReadStats, Row, Rows, error_at, too_deep
from lit_rlhf.types import Message

_Node = tuple[Location, Row]


def is_oasst(row: object) -> bool:
    return isinstance(row, Mapping) and (_is_tree(row) or {"message_id", "role", "text"} <= row.keys())


def _is_tree(row: Mapping[str, object]) -> bool:
    return "message_tree_id" in row and isinstance(row.get("prompt"), Mapping)


def prompter_turns(rows: Rows, stats: ReadStats) -> Rows:
    """Each prompter's message with its own columns, its history as `messages`, and `ranked_replies`, best first."""
    replies: dict[str | None, list[_Node]] = defaultdict(list)
    for location, row in rows:
        if isinstance(row, Mapping) and _is_tree(row):
            _flatten(
                row["prompt"], {"message_tree_id": row["message_tree_id"], "parent_id": None}, location, replies, 0
            )
        else:
            _flatten(row, {}, location, replies, 0)
    for root in replies.pop(None, []):
        yield from _walk(root, [], replies, stats)
    for orphans in replies.values():
        for location, _ in orphans:
            stats.add("messages dropped because one before them is missing or deleted", location)


def _flatten(
    message: object, inherited: Row, location: Location, replies: dict[str | None, list[_Node]], depth: int
) -> None:
    if depth > MAX_NESTING:
        raise too_deep(location)
    fields = ("message_id", "role", "text")
    if not isinstance(message, Mapping) or not all(isinstance(message.get(name), str) for name in fields):
        raise error_at(location, "an OpenAssistant message needs `message_id`, `role` and `text`, each as text.")
    if message["role"] not in ("prompter", "assistant"):
        raise error_at(location, f"the role is {message['role']!r}; OpenAssistant's are prompter and assistant.")
    row = {name: value for name, value in message.items() if name != "replies"} | inherited
    replies[str(row["parent_id"]) if row.get("parent_id") else None].append((location, row))
    link = {"message_tree_id": row.get("message_tree_id"), "parent_id": row["message_id"]}
    for reply in message.get("replies") or ():
        _flatten(reply, link, location, replies, depth + 1)


def _walk(node: _Node, history: list[Message], replies: dict[str | None, list[_Node]], stats: ReadStats) -> Rows:
    location, row = node
    if _is_removed(row):
        stats.add("messages dropped as deleted or rejected in review", location)
        return
    if len(history) > MAX_NESTING:
        raise too_deep(location)
    history = [*history, {"role": "user" if row["role"] == "prompter" else "assistant", "content": row["text"]}]
    children = replies.pop(row["message_id"], [])
    if row["role"] == "prompter":
        answers = [
            {"text": reply["text"], "rank": _rank(at, reply)} for at, reply in children if not _is_removed(reply)
        ]
        answers.sort(key=lambda answer: (answer["rank"] is None, answer["rank"]))
        yield location, {**row, "messages": history, "ranked_replies": answers}
    for child in children:
        yield from _walk(child, history, replies, stats)


def _is_removed(row: Row) -> bool:
    # As text, since a table's cells are.
    return str(row.get("deleted")).lower() == "true" or str(row.get("review_result")).lower() == "false"


def _rank(location: Location, row: Row) -> int | None:
    try:
        return None if row.get("rank") in (None, "") else int(float(row["rank"]))
    except (TypeError, ValueError, OverflowError):
        raise error_at(location, f"`rank` is {row['rank']!r}, not a number.") from None
