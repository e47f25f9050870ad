"""The prompt of an episode with turns, which its environment may still add to."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from lit_rlhf.errors import require
from lit_rlhf.images import renewed
from lit_rlhf.reading.conversation import Conversation
from lit_rlhf.reading.escaping import as_written
from lit_rlhf.reading.marks import Images
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import TASK_COLUMN, has_prompt
from lit_rlhf.reading.turns import TurnFormat
from lit_rlhf.types import Prompt


@dataclass(frozen=True, kw_only=True)
class TaskPrompt(Prompt):
    """Its `content` is the conversation as the chat template got it, with the tools on offer."""

    record: Record = field(repr=False, compare=False)
    turn_format: TurnFormat = field(repr=False, compare=False)
    format: Callable[[Record], Prompt | None] = field(repr=False, compare=False)  # within the limit on its length

    @property
    def task(self) -> str:
        return self.record.task or ""

    @property
    def conversation(self) -> Conversation:
        assert isinstance(self.content, Conversation)
        return self.content

    @property
    def row(self) -> dict[str, Any]:
        """What `reset` may ask for."""
        own = {key: self.columns[key] for key in (*self.record.columns, "ground_truth") if key in self.columns}
        named = {key: value for key, value in own.items() if isinstance(key, str)}
        return {key: value for key, value in named.items() if key != TASK_COLUMN or not self.task} | {
            "prompt": own.get("prompt", self.content)
        }

    def opened(self, opening: str, separator: str, images: Images) -> Prompt:
        """With the environment's text at the end of the user's last turn."""
        turns, prompt = Conversation.of(self.record.prompt), self
        if opening:
            asked = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
            turns.append(
                {"role": "user", "content": asked + separator * bool(asked) + self.turn_format.escape(opening)}
            )
            prompt = self.format(replace(self.record, prompt=turns, images={**self.record.images, **images}))  # type: ignore[assignment]
            require(prompt, "with its text, the prompt is too long.")
        require(has_prompt(turns), "it returned no text, and the row has no prompt.")
        content = prompt.conversation.with_turns(t | {"content": as_written(t["content"])} for t in prompt.conversation)
        plain: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(Prompt)}
        plain["images"] = renewed(prompt.images)
        return replace(Prompt(**plain), ids=prompt.ids, text=prompt.text, prefill=prompt.prefill, content=content)
