"""The one form that every row is read into."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_rlhf.core.images import LazyImage
from lit_rlhf.types import Message


@dataclass(slots=True)
class Record:
    """What one row says, before any tokenizer sees it."""

    schema: str
    prompt: str | list[Message]
    columns: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None  # a template that has only `{prompt}` left to fill
    filled_template: str = ""  # a template that names columns, and so has been filled in to make the prompt
    system: str = ""  # the row's own, beside a prompt that is a plain string
    is_request: bool = False  # put to an assistant, as opposed to a text to continue
    prefill: str = ""
    ground_truth: Any = None
    answer_key: Any = None  # stands for it in the digest of the prompts
    label: Any = None
    label_index: int | None = None  # where `label` is the name of a `ClassLabel`
    tools: Sequence[dict] = ()
    reply: list[Message] | None = None  # the turns to imitate, which end with the assistant's
    imitate_history: bool = False  # whether the assistant's earlier turns are worth imitating too
    pairs: tuple[tuple[list[Message], list[Message]], ...] = ()  # (chosen, rejected) replies
    split_key: str | None = None  # rows that share one are never divided between training and validation
    unread: tuple[Hashable, ...] = ()  # the columns that have no part in any of this
    remarks: tuple[str, ...] = ()  # on what else was left out
    task: str | None = None  # None for a single turn; empty in a run that has turns and mixes no tasks
    needs_prompt: bool = True  # False where an environment may write it
    images: Mapping[str, LazyImage] = field(default_factory=dict)  # by the marks that stand for them in its texts
