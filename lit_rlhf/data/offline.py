"""The data module of SFT, reward modelling, DPO and KTO."""

import hashlib
import inspect
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal, Protocol, cast, runtime_checkable

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lit_rlhf.chat.template import template_text
from lit_rlhf.core.errors import require, require_choice, require_count, require_number
from lit_rlhf.core.images import Placed, renewed
from lit_rlhf.core.options import with_options
from lit_rlhf.core.seeds import derive_seed, permutation
from lit_rlhf.data.micro_batches import TokenBudget
from lit_rlhf.data.prompts import Data, was_raw_format
from lit_rlhf.data.steps import Loader, OtherData, Workload, step_batches, warn_of_unchecked_data
from lit_rlhf.data.streamed import Streamed
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.formats.sources import as_sources, labels_of
from lit_rlhf.reading.examples import ExampleReader
from lit_rlhf.reading.records import training_stream
from lit_rlhf.reading.schemas import Columns

_READER_OPTIONS = inspect.signature(ExampleReader).parameters.keys() - {"tokenizer", "report", "processor"}


@dataclass(frozen=True, slots=True)
class Example:
    """A demonstration, a labelled text, or a pair with the chosen reply first."""

    prompts: list[list[int]]  # one, unless a pair has no start in common
    completions: list[list[list[int]]]  # of each prompt
    family: object  # examples of one family are never divided between training and validation
    fields: dict[str, list[Any]] = field(default_factory=dict)  # a value for each token, or for each completion
    is_chat: bool = False  # whether a chat template wrote it
    source: str = ""  # the label of its source, where a stage is held out from several
    images: tuple[Placed, ...] = ()  # for each completion, in its prompt and itself

    @property
    def tokens(self) -> int:
        return sum(map(len, self.prompts)) + sum(len(ids) for group in self.completions for ids in group)


@runtime_checkable
class Learner(Protocol):
    """What the data module asks of a module."""

    seed: int

    @property
    def raw_templates(self) -> bool: ...

    def read_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]: ...

    @property
    def token_budget(self) -> TokenBudget: ...

    def verify_fast_paths(self) -> None: ...

    def loss_weights(self, step: Experience) -> Tensor: ...


@with_options
class ExampleDataModule(LightningDataModule):
    """Serves demonstrations, preference pairs or labelled texts, whichever the module trains on.

    Args:
        examples: A file, folder, glob or hub id; a list of rows; a dataset or stream; a `Source`; or a list of sources.
        val_examples: Examples to validate on, in any of the same forms.
        test_examples: Examples to test on, in any of the same forms.
        val_share: The share of `examples` to hold out for validation, in place of `val_examples`.
        examples_per_step: Demonstrations, pairs or texts in one optimizer step, over all devices.
        shuffle: Draw each epoch in a new order.
        stream_steps: A stream has no length, and starts again when it runs out. This many steps count as its epoch.
        resume_with_new_data: Let a resumed run go on with other examples, templates or `examples_per_step` than its
            checkpoint's.
        prompt_column: The prompt's column, by name or by position from 0, if it is not recognised.
        answer_column: The column of the reply to imitate, or of the label, if it is not recognised.
        template: Text in which {prompt} stands for the prompt, and any column's name in braces for its value.
        system_prompt: Opens every prompt that has no system message of its own.
        chat: Whether to apply the chat template. The default is that of `ExperienceDataModule`.
        chat_template: A Jinja template to use in place of the tokenizer's, or `chatml_tools` for ours. An export keeps
            it.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.
        max_tokens: The longest prompt and reply together. The model's context sets a limit as well.
        overlong: What to do with a longer example: stop with an error, drop it, or cut its prompt from the left.
        ignore: Columns, fields of messages and types of parts that the model is not meant to see.
    """

    def __init__(
        self,
        examples: Data | None = None,
        *,
        val_examples: Data | None = None,
        test_examples: Data | None = None,
        val_share: float = 0.0,
        examples_per_step: int = 16,
        shuffle: bool = True,
        stream_steps: int = 100,
        resume_with_new_data: bool = False,
        prompt_column: int | str | None = None,
        answer_column: int | str | None = None,
        template: str = "",
        system_prompt: str = "",
        chat: bool | None = None,
        chat_template: str = "",
        chat_template_kwargs: dict[str, Any] | None = None,
        max_tokens: int | None = None,
        overlong: Literal["error", "drop", "cut"] = "error",
        ignore: list[str] | None = None,
    ) -> None:
        super().__init__()
        chat_template = template_text(chat_template)
        require_number("val_share", val_share, at_most=1)
        require(not val_share or val_examples is None, "Set `val_share` or `val_examples`, not both.")
        require_count("examples_per_step", examples_per_step)
        require_count("stream_steps", stream_steps)
        require_choice("overlong", overlong, ("error", "drop", "cut"))
        if max_tokens is not None:
            require_count("max_tokens", max_tokens)
        self.examples, self.val_examples, self.test_examples = examples, val_examples, test_examples
        self.val_share, self.examples_per_step, self.shuffle = val_share, examples_per_step, shuffle
        self._reading = {name: value for name, value in locals().items() if name in _READER_OPTIONS}
        self._read: dict[str, list[Example]] = {}
        self._fingerprint, self.stream_steps = "", stream_steps
        self._stream: Streamed[Example] | None = None
        self.resume_with_new_data = resume_with_new_data
        self._first_step = 0  # at which the run took up this data
        self._first_epoch = 0
        self._val_digest = ""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stream": None}  # an open iterator does not travel

    @property
    def _trainer(self) -> Trainer:
        require(self.trainer, "Give the Trainer this data module, not its loaders: `fit(model, datamodule=data)`.")
        assert self.trainer is not None
        return self.trainer

    def attach(self, module: Learner) -> None:
        name = type(module).__name__
        require(isinstance(module, Learner), f"{name} trains on prompts: use `ExperienceDataModule`.")
        task = self._trainer.state.fn
        require(task != "predict", f"{name} predicts nothing; export it, and load the folder.")
        if module.raw_templates and was_raw_format(self.examples, self._reading):
            self._reading["chat"] = False

        def read(data: Data | None, stage: str) -> list[Example]:
            if data is None:
                return []
            sources = as_sources(data)
            if len(sources) == 1 or (stage == "train" and not self.val_share):
                return module.read_examples(data, stage, self._reading)
            parts = zip(sources, labels_of(sources), strict=True)
            return [
                replace(each, source=label)
                for part, label in parts
                for each in module.read_examples(part, stage, self._reading)
            ]

        if task == "test":
            self._read = {"test": read(self.test_examples, "test")}
            return
        self._read = {"train": [], "validate": read(self.val_examples, "validate")}
        self._stream = self._open_stream(module) if task == "fit" else None
        if self._stream:
            rank_zero_info(f"The examples are a stream, of which {self.stream_steps} `stream_steps` count as an epoch.")
        unsplit = (
            self._stream.head
            if self._stream
            else read(self.examples, "train")
            if task == "fit" or self.val_share
            else ()
        )
        for example in unsplit:
            held_out = derive_seed(str(example.family), "validation") < self.val_share * 2**63
            self._read["validate" if held_out else "train"].append(example)
        require(
            task != "fit" or self._read["train"],
            "There is nothing to train on: set `examples`, or a lower `val_share`.",
        )
        require(not self.val_share or self._read["validate"], "`val_share` holds out no example; raise it.")
        self._fingerprint = _digest(self._read["train"])
        self._val_digest = _digest(self._read["validate"])
        if task == "fit" and self._trainer.global_step == 0:  # a new run, or one whose checkpoint is still to come
            self._first_step = self._first_epoch = 0

    def _open_stream(self, module: Learner) -> Streamed[Example] | None:
        columns = Columns(
            self._reading["prompt_column"], self._reading["answer_column"], self._reading["template"] or None
        )
        source = None if self.examples is None else training_stream(self.examples, columns, val_share=self.val_share)
        read = partial(module.read_examples, stage="train", settings=self._reading)
        return Streamed(source, read, shuffle=self.shuffle) if source else None

    def first_examples(self, module: Learner) -> Sequence[Example]:
        """All of `examples` in their own order, or a stream's first block. It needs no Trainer."""
        require(self.examples is not None, "There is nothing to train on: set `examples`.")
        stream = self._open_stream(module)
        return stream.head if stream else module.read_examples(self.examples, "train", self._reading)

    def format_settings(self) -> dict[str, Any]:
        """Arguments for a `PromptDataModule` that formats a prompt as the examples' were."""
        names = (
            "prompt_column",
            "template",
            "system_prompt",
            "chat",
            "chat_template",
            "chat_template_kwargs",
            "ignore",
        )
        settings = {name: self._reading[name] for name in names}
        examples = [
            example for each in self._read.values() for example in each if len(example.prompts[0]) > 1
        ]  # no bare text
        if examples and all(example.is_chat for example in examples):
            settings["chat"] = True  # a model must be asked the way it was trained, even by a bare string
        if self.examples is not None and len(own := {source.template for source in as_sources(self.examples)}) == 1:
            settings["template"] = own.pop() or settings["template"]
        return settings

    def workload(self, module: Learner) -> Workload:
        """Return the sizes of the examples. If no Trainer has read them yet, this does."""
        examples = next(filter(None, self._read.values()), ()) if self._read else self.first_examples(module)
        sizes = sorted(example.tokens for example in examples) or [1]
        return Workload(
            longest_sequence=sizes[-1],
            step_tokens=sizes[-1] + (self.examples_per_step - 1) * round(statistics.fmean(sizes)),
        )

    def steps_per_epoch(self) -> int:
        return self.stream_steps if self._stream else self._steps(self._read["train"])

    def _steps(self, examples: Sequence[Example]) -> int:
        return -(-len(examples) // self.examples_per_step)

    def has_validation(self) -> bool:
        return self.val_examples is not None or self.val_share > 0

    def position(self, global_step: int) -> tuple[int, int]:
        epochs, taken = divmod(global_step - self._first_step, self.steps_per_epoch())
        return self._first_epoch + epochs, taken

    def steps_until(self, epoch: int) -> int:
        return self._first_step + (epoch - self._first_epoch) * self.steps_per_epoch()

    def train_dataloader(self) -> Loader:
        return Loader(self._rest_of_epoch, lambda: self.steps_per_epoch() * self._trainer.accumulate_grad_batches)

    def _rest_of_epoch(self) -> Iterator[Batch]:
        module = cast(Learner, self._trainer.lightning_module)
        epoch, taken = self.position(self._trainer.global_step)
        if self._stream:
            return self._streamed(self._stream, self.stream_steps - taken, module.seed)
        examples = self._read["train"]
        if self.shuffle:
            examples = [examples[index] for index in permutation(len(examples), module.seed, "examples", epoch)]
        return self._batches(examples[taken * self.examples_per_step :])

    def _streamed(self, stream: Streamed[Example], steps: int, seed: int) -> Iterator[Batch]:
        first = self._trainer.global_step - self._first_step
        size = self.examples_per_step
        for step in range(first, first + steps):
            stream.release(step * size)
            yield from self._batches(stream.take(step * size, size, seed))

    def val_dataloader(self) -> Loader:
        return self._held_out_loader("validate", "`val_examples` or `val_share`")

    def test_dataloader(self) -> Loader:
        return self._held_out_loader("test", "`test_examples`")

    def _held_out_loader(self, stage: str, settings: str) -> Loader:
        require(self._read[stage], f"There are no examples to {stage} on: set {settings}.")
        by_source = [(label, list(part)) for label, part in groupby(self._read[stage], lambda each: each.source)]
        length = sum(self._steps(part) for _, part in by_source) * self._trainer.accumulate_grad_batches

        def batches() -> Iterator[Batch]:
            for label, part in by_source:
                for batch in self._batches(part):
                    batch.source = label
                    yield batch

        return Loader(batches, lambda: length)

    def _batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        trainer = self._trainer
        module = cast(Learner, trainer.lightning_module)
        for start in range(0, len(examples), self.examples_per_step):
            chosen = examples[start : start + self.examples_per_step]
            module.verify_fast_paths()  # again, if a stream has just brought its first image
            step = getattr(module, "prepare_step", lambda step: step)(_collate(chosen))
            weights, rows, count = module.loss_weights(step), torch.arange(len(step)), trainer.accumulate_grad_batches
            together = len(step) // len(chosen)
            yield from step_batches(
                step, weights, rows, module.token_budget, Ranks.of(trainer), count, together=together
            )

    def state_dict(self) -> dict[str, Any]:
        step = self._trainer.global_step
        return {
            "stepped_data": "examples",
            "examples": self._fingerprint,
            "may_be_misread": False,
            "examples_per_step": self.examples_per_step,
            "step": step,
            "epoch": self.position(step)[0],
            "start": [self._first_step, self._first_epoch],
            "steps_per_epoch": self.steps_per_epoch(),
            "stream": self._stream and self._stream.state_dict((step - self._first_step) * self.examples_per_step),
            "settings": self.settings(),
        }

    def settings(self) -> dict[str, Any]:
        return {
            "shuffle": self.shuffle,
            "examples_per_step": self.examples_per_step,
            "examples": f"{len(self._read.get('train', ()))} with the digest {self._fingerprint[:8]}",
            "val_examples": f"{len(self._read.get('validate', ()))} with the digest {self._val_digest[:8]}",
        }

    def preview_state(self, state: Mapping[str, Any]) -> None:
        if state["stepped_data"] != "examples":
            return
        self._first_step, self._first_epoch = state["start"]
        if not (self._stream and state["stream"] and state["examples"] == self._fingerprint):  # it would have to seek
            with warnings.catch_warnings(action="ignore"):  # loading the checkpoint gives them
                self.load_state_dict(dict(state))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn != "fit":
            return
        require(state_dict["stepped_data"] == "examples", "The checkpoint's run sampled rounds, and had no `examples`.")
        self._first_step, self._first_epoch = state_dict["start"]
        try:
            self._require_same_examples(state_dict)
            if self._stream:
                self._stream.load_state_dict(state_dict["stream"])
        except OtherData:
            if not self.resume_with_new_data:
                raise
            self._start_new_data(state_dict)

    def _require_same_examples(self, state: Mapping[str, Any]) -> None:
        has_other_examples = state["examples"] != self._fingerprint
        is_chat = any(example.is_chat for example in self._read["train"])
        if has_other_examples and state["may_be_misread"] and is_chat:
            warn_of_unchecked_data("examples")
        elif has_other_examples:
            raise OtherData("The checkpoint's run had other `examples`, or another template.")
        if state["examples_per_step"] != self.examples_per_step:
            raise OtherData("The checkpoint's run had other `examples_per_step`, so its step marks another place.")
        if bool(state["stream"]) != bool(self._stream):
            raise OtherData("Only one of the two runs streams its `examples`.")

    def _start_new_data(self, state: Mapping[str, Any]) -> None:
        """An epoch of the same length goes on from its place. Otherwise the epoch starts again, on the new data."""
        is_alike = (
            state["steps_per_epoch"] == self.steps_per_epoch() and state["examples_per_step"] == self.examples_per_step
        )
        if self._stream:
            self._stream.restart()
        if self._stream or state["stream"] or not is_alike:
            self._first_epoch = state["epoch"]
            self._first_step = state["step"]


def _digest(examples: Sequence[Example]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for example in examples:
        digest.update(repr((example.prompts, example.completions, example.fields)).encode())
        digest.update("".join(each.image.digest for images in example.images for each in images).encode())
    return digest.hexdigest()


def _field(example: Example, name: str) -> list[Any]:
    """Without a mask, every token counts."""
    if name == "mask" and name not in example.fields:
        return [True] * sum(len(ids) for group in example.completions for ids in group)
    return example.fields[name]


def _collate(examples: Sequence[Example]) -> Experience:
    prompts = [prompt for each in examples for prompt in each.prompts]
    images = [renewed(own) for each in examples for own in each.images or [()] * sum(map(len, each.completions))]
    step = Experience.from_ids(prompts, [group for each in examples for group in each.completions], images)
    names = dict.fromkeys(name for each in examples for name in each.fields)
    fields = {name: [value for each in examples for value in _field(each, name)] for name in names}
    return step.replace(**{name: torch.tensor(values) for name, values in fields.items()})
