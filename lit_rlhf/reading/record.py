"""The `Record`, which is the one form that every row is read into."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_rlhf.core.images import LazyImage
from lit_rlhf.types import Message


@dataclass(slots=True)
class Record:
    """The contents of one row, before any tokenizer sees them.

    Attributes:
        schema: The name of the layout that the row was recognised as, such as "Alpaca".
        prompt: A plain string, or a list of messages.
        columns: The row's columns, as rewards get them.
        template: A template that has only `{prompt}` left to fill.
        filled_template: A template that names columns, and so has already been filled in to make `prompt`.
        system: The row's own system prompt, if `prompt` is a plain string and so cannot hold it.
        is_request: Whether the prompt is put to an assistant, as opposed to a text to continue.
        is_code_task: Whether it is a request only because a code reward runs the row's tests.
        prefill: The start of the reply, if the row gives one.
        ground_truth: The answer that rewards get.
        answer_key: The value that stands for `ground_truth` in the digest of the prompts.
        label: The class, score or verdict of a labelled row.
        label_index: The index of `label`, if that is the name of a `ClassLabel`.
        tools: The JSON schemas of the tools on offer.
        reply: The turns to imitate. The last one is the assistant's.
        imitate_history: Whether the assistant's turns inside `prompt` are imitated too.
        pairs: Preference pairs, each as (chosen turns, rejected turns).
        split_key: Rows that share this key are never divided between training and validation.
        unread: The columns that none of these fields was read from.
        remarks: Notes for the log on what else was left out.
        task: The name of the row's task. It is None in a run without tools or environments, and empty in a run that
            has them but mixes no tasks.
        needs_prompt: This is false if an environment may write the prompt.
        images: The row's images, by the marks that stand for them in its texts.
    """

    schema: str
    prompt: str | list[Message]
    columns: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    filled_template: str = ""
    system: str = ""
    is_request: bool = False
    is_code_task: bool = False
    prefill: str = ""
    ground_truth: Any = None
    answer_key: Any = None
    label: Any = None
    label_index: int | None = None
    tools: Sequence[dict] = ()
    reply: list[Message] | None = None
    imitate_history: bool = False
    pairs: tuple[tuple[list[Message], list[Message]], ...] = ()
    split_key: str | None = None
    unread: tuple[Hashable, ...] = ()
    remarks: tuple[str, ...] = ()
    task: str | None = None
    needs_prompt: bool = True
    images: Mapping[str, LazyImage] = field(default_factory=dict)
