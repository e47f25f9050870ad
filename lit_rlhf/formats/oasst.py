"""Reads OpenAssistant's message trees, flat or nested, as one row for each turn of the prompter."""

from collections import defaultdict
from collections.abc import Mapping

from lit_rlhf.formats.rows import MAX_NESTING, Location, ReadStats, Row, Rows, error_at, too_deep
from lit_rlhf.types import Message

_REQUIRED_FIELDS = {"message_id", "role", "text"}
_ROLES = {"prompter": "user", "assistant": "assistant"}

_Node = tuple[Location, Row]
_Children = dict[str | None, list[_Node]]  # It maps a message's id to its replies, and None to the trees' roots.


def is_oasst(row: object) -> bool:
    """Return whether a row is one of OpenAssistant's message trees, or one of its messages."""
    return isinstance(row, Mapping) and (_is_tree(row) or row.keys() >= _REQUIRED_FIELDS)


def prompter_turns(rows: Rows, stats: ReadStats) -> Rows:
    """Yield a row for each message of the prompter.

    The row has the message's own columns, the dialogue up to it as `messages`, and `ranked_replies`, best first.
    """
    children: _Children = defaultdict(list)
    for location, row in rows:
        if isinstance(row, Mapping) and _is_tree(row):
            link = {"message_tree_id": row["message_tree_id"], "parent_id": None}
            _add_message(row["prompt"], link, location, children, depth=0)
        else:
            _add_message(row, {}, location, children, depth=0)
    for root in children.pop(None, []):
        yield from _walk(root, [], children, stats)
    for orphans in children.values():
        for location, _ in orphans:
            stats.add("messages dropped because one before them is missing or deleted", location)


def _is_tree(row: Mapping[str, object]) -> bool:
    return "message_tree_id" in row and isinstance(row.get("prompt"), Mapping)


def _add_message(message: object, link: Row, location: Location, children: _Children, depth: int) -> None:
    """Add a message and the replies nested in it to `children`. `link` has the ids of its tree and its parent."""
    if depth > MAX_NESTING:
        raise too_deep(location)
    if not isinstance(message, Mapping) or not all(isinstance(message.get(name), str) for name in _REQUIRED_FIELDS):
        raise error_at(location, "an OpenAssistant message needs `message_id`, `role` and `text`, each as text.")
    if message["role"] not in _ROLES:
        raise error_at(location, f"the role is {message['role']!r}; OpenAssistant's are prompter and assistant.")
    row = {name: value for name, value in message.items() if name != "replies"} | link
    parent_id = None
    if row.get("parent_id"):
        parent_id = str(row["parent_id"])
    children[parent_id].append((location, row))
    link_to_this = {"message_tree_id": row.get("message_tree_id"), "parent_id": row["message_id"]}
    for reply in message.get("replies") or ():
        _add_message(reply, link_to_this, location, children, depth + 1)


def _walk(node: _Node, history: list[Message], children: _Children, stats: ReadStats) -> Rows:
    """Yield the prompter's turns at and below this message, and take the messages that it visits out of `children`."""
    location, row = node
    if _is_removed(row):
        stats.add("messages dropped as deleted or rejected in review", location)
        return
    if len(history) > MAX_NESTING:
        raise too_deep(location)
    history = [*history, {"role": _ROLES[row["role"]], "content": row["text"]}]
    replies = children.pop(row["message_id"], [])
    if row["role"] == "prompter":
        yield location, {**row, "messages": history, "ranked_replies": _ranked(replies)}
    for reply in replies:
        yield from _walk(reply, history, children, stats)


def _ranked(replies: list[_Node]) -> list[Row]:
    """Return the text and rank of each reply, best first. Replies without a rank come last."""
    ranked = [{"text": row["text"], "rank": _rank(location, row)} for location, row in replies if not _is_removed(row)]
    return sorted(ranked, key=lambda reply: (reply["rank"] is None, reply["rank"]))


def _is_removed(row: Row) -> bool:
    """Return whether a message was deleted or rejected. The flags are compared as text, as a CSV file holds them."""
    return str(row.get("deleted")).lower() == "true" or str(row.get("review_result")).lower() == "false"


def _rank(location: Location, row: Row) -> int | None:
    try:
        if row.get("rank") in (None, ""):
            return None
        return int(float(row["rank"]))
    except (TypeError, ValueError, OverflowError):
        raise error_at(location, f"`rank` is {row['rank']!r}, not a number.") from None
