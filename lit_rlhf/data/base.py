"""What the data modules of prompts and of examples share: their options for reading, streams and fingerprints."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypedDict, Unpack

from lightning.pytorch import LightningDataModule
from torch.utils.data import Dataset

from lit_rlhf.chat.template import template_text
from lit_rlhf.core.errors import require, require_number
from lit_rlhf.core.images import Placed
from lit_rlhf.core.options import Default, option_group, with_options
from lit_rlhf.data.streamed import Item, Streamed
from lit_rlhf.formats.sources import Source
from lit_rlhf.reading.columns import require_placeholder
from lit_rlhf.reading.formatting import PromptFormat
from lit_rlhf.reading.records import training_stream

# The `dict` is plain because, under `dict[str, Any]`, jsonargparse would read a row's "007" again, as a number.
# `Path` stops it from loading a data file as a nested config, and comes last because it would print anything.
Data = str | Source | list[Source] | list[str | dict | list[dict]] | Dataset | Path


@option_group
class DataOptions(TypedDict, total=False):
    """The options of every data module.

    Data options:
        shuffle: Draw each pass over the training data in a new order.
        prompt_column: The prompt's column, by name or by position from 0, if it is not recognised.
        answer_column: The answer's column, if it is not recognised. For prompts, rewards get its final answer as
            `ground_truth`. For examples, it holds the reply to imitate, or the label.
        ignore: Columns, fields of messages and types of parts that the model is not meant to see.

    Format options:
        template: Text in which {prompt} stands for the prompt, and any column's name in braces for its value.
        system_prompt: Opens every prompt that has no system message of its own.
        chat: Whether to apply the chat template. By default it applies to messages, questions, problems,
            instructions and the tasks of a `CodeReward`, and wherever there is a system prompt or a `chat_template`.
            Set it to false if `template` is a raw format, such as "### Human: {prompt}".
        chat_template: A Jinja template to use in place of the tokenizer's: its text, a `.jinja` file, or
            `chatml_tools` for ours. An export keeps it.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.

    Length options:
        overlong: What to do with a prompt or an example that is too long: stop with an error, drop it, or cut the
            prompt from the left.

    Validation options:
        val_share: The share of the training data to hold out for validation, in place of separate validation data.
    """

    shuffle: Annotated[bool, Default(True)]
    prompt_column: Annotated[int | str | None, Default(None)]
    answer_column: Annotated[int | str | None, Default(None)]
    ignore: Annotated[list[str] | None, Default(None)]
    # No text is `str | None`: jsonargparse reads "### Human: ..." as a YAML comment, and would pass None.
    template: Annotated[str, Default("")]
    system_prompt: Annotated[str, Default("")]
    chat: Annotated[bool | None, Default(None)]
    chat_template: Annotated[str, Default("")]
    chat_template_kwargs: Annotated[dict[str, Any] | None, Default(None)]
    overlong: Annotated[Literal["error", "drop", "cut"], Default("error")]
    val_share: Annotated[float, Default(0.0)]


@with_options
class SourceDataModule(LightningDataModule):
    """The base of the data modules, which read rows from sources and format their prompts."""

    _format_options: ClassVar[tuple[str, ...]]  # Checkpoints store these options, in this order.

    def __init__(self, **given: Unpack[DataOptions]) -> None:
        options = DataOptions(**given)
        super().__init__()
        require_number("val_share", options["val_share"], at_most=1)
        require_placeholder(options["template"])
        self.shuffle = options["shuffle"]
        self.prompt_column = options["prompt_column"]
        self.answer_column = options["answer_column"]
        self.ignore = options["ignore"]
        self.template = options["template"] or ""
        self.system_prompt = options["system_prompt"] or ""
        self.chat = options["chat"]
        self.chat_template = template_text(options["chat_template"])
        self.chat_template_kwargs = options["chat_template_kwargs"]
        self.overlong = options["overlong"]
        self.val_share = options["val_share"]

    def format_settings(self) -> dict[str, Any]:
        """Return the arguments of a `PromptDataModule` that formats a new prompt as the training data was.

        A model must be asked the way it was trained, even by a bare string. So these include what the data decided.
        """
        settings = {name: getattr(self, name) for name in self._format_options}
        if self._is_all_chat():
            settings["chat"] = True
        templates = {source.template for source in self._formatted_sources()}
        if len(templates) == 1:
            settings["template"] = templates.pop() or self.template
        return settings

    def _is_all_chat(self) -> bool:
        """Return whether data has been read, and the chat template applied to all of it."""
        raise NotImplementedError

    def _formatted_sources(self) -> list[Source]:
        """Return the sources whose own `template`, if they agree on one, a new prompt should get."""
        raise NotImplementedError

    def _prompt_format(self) -> PromptFormat:
        """Return the format that the options describe now. A subclass may change them until the data is read."""
        return PromptFormat.of(vars(self))

    def _open_stream(self, data: Data | None, convert: Callable[[Source], Sequence[Item]]) -> Streamed[Item] | None:
        """Return the training data as a stream, with its first block read, or None if it is not a stream."""
        if data is None:
            return None
        source = training_stream(data, self._prompt_format().columns())
        if source is None:
            return None
        require(not self.val_share, "A stream cannot be split by `val_share`: give the held-out data apart.")
        return Streamed(source, convert, shuffle=self.shuffle)


def digest_of(texts: Iterable[str], size: int = 16) -> str:
    """Return a digest of `size` bytes, in hex. Checkpoints hold such digests, to notice when their data has changed."""
    digest = hashlib.blake2b(digest_size=size)
    for text in texts:
        digest.update(text.encode())
    return digest.hexdigest()


@dataclass(frozen=True, slots=True)
class Example:
    """A demonstration, a labelled text, or a pair with the chosen reply first.

    Attributes:
        prompts: The ids of its prompt. A pair whose sides have no start in common has two prompts.
        completions: For each prompt, the ids of each of its completions.
        split_key: Examples with the same key are never divided between training and validation.
        fields: Further fields of the batch, each with a value for every token or for every completion.
        is_chat: Whether a chat template formatted it.
        source: The label of its source, if held-out examples come from several sources.
        images: For each completion, the images in its prompt and in itself.
    """

    prompts: list[list[int]]
    completions: list[list[list[int]]]
    split_key: object
    fields: dict[str, list[Any]] = field(default_factory=dict)
    is_chat: bool = False
    source: str = ""
    images: tuple[Placed, ...] = ()

    @property
    def tokens(self) -> int:
        """The number of its tokens, in which each prompt counts once."""
        return sum(map(len, self.prompts)) + self.completion_tokens

    @property
    def completion_tokens(self) -> int:
        return sum(map(len, chain.from_iterable(self.completions)))
