"""The data module of SFT, reward modelling, DPO and KTO."""

import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Unpack, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.images import renewed
from lit_rlhf.core.options import with_options
from lit_rlhf.core.seeds import permutation
from lit_rlhf.data.base import Data, DataOptions, Example, SourceDataModule, digest_of
from lit_rlhf.data.prompts import was_raw_format
from lit_rlhf.data.steps import Loader, OtherData, SteppedData, Workload, step_batches, warn_of_unchecked_data
from lit_rlhf.data.streamed import Streamed
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.formats.sources import Source, as_sources, labels_of
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.reading.formatting import require_length_options
from lit_rlhf.reading.pools import ValidationSplit


@with_options
class ExampleDataModule(SourceDataModule, SteppedData):
    """Serves demonstrations, preference pairs or labelled texts, whichever the module trains on.

    Data options:
        examples: A file, folder, glob or hub id; a list of rows; a dataset or stream; a `Source`; or a list of sources.
        examples_per_step: Demonstrations, pairs or texts in one optimizer step, over all devices.
        stream_steps: A stream has no length, and starts again when it runs out. This many steps count as its epoch.
        resume_with_new_data: Let a resumed run go on with other examples, templates or `examples_per_step` than its
            checkpoint's.

    Length options:
        max_tokens: The longest prompt and reply together. The model's context sets a limit as well.

    Validation options:
        val_examples: Examples to validate on, in any of the forms of `examples`.
        test_examples: Examples to test on, in any of the same forms.
    """

    _format_options = (
        "prompt_column",
        "template",
        "system_prompt",
        "chat",
        "chat_template",
        "chat_template_kwargs",
        "ignore",
    )

    def __init__(
        self,
        examples: Data | None = None,
        *,
        val_examples: Data | None = None,
        test_examples: Data | None = None,
        examples_per_step: int = 16,
        stream_steps: int = 100,
        resume_with_new_data: bool = False,
        max_tokens: int | None = None,
        **given: Unpack[DataOptions],
    ) -> None:
        options = DataOptions(**given)
        super().__init__(**options)
        require(not self.val_share or val_examples is None, "Set `val_share` or `val_examples`, not both.")
        require_count("examples_per_step", examples_per_step)
        require_count("stream_steps", stream_steps)
        require_length_options("max_tokens", max_tokens, self.overlong)
        self.examples = examples
        self.val_examples = val_examples
        self.test_examples = test_examples
        self.examples_per_step = examples_per_step
        self.stream_steps = stream_steps
        self.resume_with_new_data = resume_with_new_data
        self.max_tokens = max_tokens
        self._by_stage: dict[str, list[Example]] = {}  # For a stream, "train" holds its first usable block.
        self._stream: Streamed[Example] | None = None
        self._fingerprint = ""
        self._val_digest = ""
        # The run took up this data at this step and epoch. Both are 0, unless it resumed with new data.
        self._first_step = 0
        self._first_epoch = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stream": None}  # An open iterator cannot be sent to another process.

    def attach(self, module: PolicyModule) -> None:
        """Read the examples that the Trainer's current call needs, with this module's tokenizer."""
        name = type(module).__name__
        require(not isinstance(module, SamplingModule), f"{name} trains on prompts: use `ExperienceDataModule`.")
        call = self._trainer.state.fn
        require(call != "predict", f"{name} predicts nothing; export it, and load the folder.")
        if module.raw_templates and was_raw_format(self.examples, vars(self)):
            self.chat = False
        if call == "test":
            self._by_stage = {"test": self._read(module, self.test_examples, "test")}
            return
        self._read_train_and_validation(module, is_fitting=call == "fit")
        self._fingerprint = digest_of(_digested_texts(self._by_stage["train"]))
        self._val_digest = digest_of(_digested_texts(self._by_stage["validate"]))
        if call == "fit" and self._trainer.global_step == 0:  # The run is new, or its checkpoint is still to be loaded.
            self._first_step = 0
            self._first_epoch = 0

    def first_examples(self, module: PolicyModule) -> Sequence[Example]:
        """Return all of `examples` in their own order, or a stream's first block. This needs no Trainer."""
        require(self.examples is not None, "There is nothing to train on: set `examples`.")
        stream = self._open_example_stream(module)
        if stream:
            return stream.first_items
        return module.read_examples(self.examples, "train", self._reader_options())

    def workload(self, module: PolicyModule) -> Workload:
        """Return the sizes of the examples. If no Trainer has read them yet, this does."""
        if self._by_stage:
            examples: Sequence[Example] = next(filter(None, self._by_stage.values()), ())
        else:
            examples = self.first_examples(module)
        sizes = [example.tokens for example in examples] or [1]
        longest = max(sizes)
        step_tokens = longest + (self.examples_per_step - 1) * round(statistics.fmean(sizes))
        return Workload(longest_sequence=longest, step_tokens=step_tokens)

    def has_validation(self) -> bool:
        return self.val_examples is not None or self.val_share > 0

    def steps_per_epoch(self) -> int:
        if self._stream:
            return self.stream_steps
        return self._count_steps(self._by_stage["train"])

    def steps_until(self, epoch: int) -> int:
        """Return how many optimizer steps the run has taken when this epoch begins."""
        return self._first_step + (epoch - self._first_epoch) * self.steps_per_epoch()

    def position(self, global_step: int) -> tuple[int, int]:
        """Return the number of epochs that are over, and the optimizer steps taken in the next one."""
        epochs, steps_taken = divmod(global_step - self._first_step, self.steps_per_epoch())
        return self._first_epoch + epochs, steps_taken

    def train_dataloader(self) -> Loader:
        return Loader(self._rest_of_epoch, lambda: self.steps_per_epoch() * self._trainer.accumulate_grad_batches)

    def val_dataloader(self) -> Loader:
        return self._held_out_loader("validate", "`val_examples` or `val_share`")

    def test_dataloader(self) -> Loader:
        return self._held_out_loader("test", "`test_examples`")

    def settings(self) -> dict[str, Any]:
        """Return the settings that a resumed run reports if they have changed."""
        train = self._by_stage.get("train", ())
        validate = self._by_stage.get("validate", ())
        return {
            "shuffle": self.shuffle,
            "examples_per_step": self.examples_per_step,
            "examples": f"{len(train)} with the digest {self._fingerprint[:8]}",
            "val_examples": f"{len(validate)} with the digest {self._val_digest[:8]}",
        }

    def state_dict(self) -> dict[str, Any]:
        step = self._trainer.global_step
        epoch, _ = self.position(step)
        stream_state = None
        if self._stream:
            stream_state = self._stream.state_dict((step - self._first_step) * self.examples_per_step)
        return {
            "stepped_data": "examples",
            "examples": self._fingerprint,
            "may_be_misread": False,
            "examples_per_step": self.examples_per_step,
            "step": step,
            "epoch": epoch,
            "start": [self._first_step, self._first_epoch],
            "steps_per_epoch": self.steps_per_epoch(),
            "stream": stream_state,
            "settings": self.settings(),
        }

    def preview_state(self, state: Mapping[str, Any]) -> None:
        """Take from a checkpoint what `steps_until` needs, before the Trainer loads that checkpoint."""
        if state["stepped_data"] != "examples":
            return
        self._first_step, self._first_epoch = state["start"]
        if self._stream and state["stream"] and state["examples"] == self._fingerprint:
            return  # Loading the state would make the stream seek.
        with warnings.catch_warnings(action="ignore"):  # They are given when the checkpoint is loaded.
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

    @property
    def _trainer(self) -> Trainer:
        require(self.trainer, "Give the Trainer this data module, not its loaders: `fit(model, datamodule=data)`.")
        assert self.trainer is not None
        return self.trainer

    # These methods read the examples.

    def _read_train_and_validation(self, module: PolicyModule, *, is_fitting: bool) -> None:
        """Read `val_examples`, and read and split `examples` if they are trained on or `val_share` needs them."""
        validate = list(self._read(module, self.val_examples, "validate"))
        self._stream = None
        if is_fitting:
            self._stream = self._open_example_stream(module)
        examples: Sequence[Example] = ()
        if self._stream:
            rank_zero_info(f"The examples are a stream, of which {self.stream_steps} `stream_steps` count as an epoch.")
            examples = self._stream.first_items
        elif is_fitting or self.val_share:
            examples = self._read(module, self.examples, "train")
        split = ValidationSplit(self.val_share, exact=False)
        for example in examples:
            split.add(str(example.split_key))
        kept, held_out = split.indices()
        train = [examples[index] for index in kept]
        validate += [examples[index] for index in held_out]
        require(train or not is_fitting, "There is nothing to train on: set `examples`, or a lower `val_share`.")
        require(validate or not self.val_share, "`val_share` holds out no example; raise it.")
        self._by_stage = {"train": train, "validate": validate}

    def _read(self, module: PolicyModule, data: Data | None, stage: str) -> list[Example]:
        """Return the examples of the data. If they may be held out, each gets its source's label, for the metrics."""
        if data is None:
            return []
        options = self._reader_options()
        sources = as_sources(data)
        if len(sources) == 1 or (stage == "train" and not self.val_share):
            return module.read_examples(data, stage, options)
        examples = []
        for source, label in zip(sources, labels_of(sources), strict=True):
            examples += [replace(example, source=label) for example in module.read_examples(source, stage, options)]
        return examples

    def _open_example_stream(self, module: PolicyModule) -> Streamed[Example] | None:
        read_block = partial(module.read_examples, stage="train", settings=self._reader_options())
        return self._open_stream(self.examples, read_block)

    def _reader_options(self) -> dict[str, Any]:
        """Return the options for the `ExampleReader` that the module makes."""
        names = (*self._format_options, "answer_column", "max_tokens", "overlong")
        return {name: getattr(self, name) for name in names}

    def _is_all_chat(self) -> bool:
        # A bare text has only its first token as a prompt, and says nothing on how to ask the model.
        prompted = [example for example in chain(*self._by_stage.values()) if len(example.prompts[0]) > 1]
        return bool(prompted) and all(example.is_chat for example in prompted)

    def _formatted_sources(self) -> list[Source]:
        if self.examples is None:
            return []
        return as_sources(self.examples)

    # These methods serve the examples as batches.

    def _count_steps(self, examples: Sequence[Example]) -> int:
        return math.ceil(len(examples) / self.examples_per_step)

    def _rest_of_epoch(self) -> Iterator[Batch]:
        """Return the batches from the Trainer's current step to the end of its epoch."""
        module = cast(PolicyModule, self._trainer.lightning_module)
        epoch, steps_taken = self.position(self._trainer.global_step)
        if self._stream:
            return self._stream_batches(self._stream, self.stream_steps - steps_taken, module.seed)
        examples = self._by_stage["train"]
        if self.shuffle:
            examples = [examples[index] for index in permutation(len(examples), module.seed, "examples", epoch)]
        return self._batches(examples[steps_taken * self.examples_per_step :])

    def _stream_batches(self, stream: Streamed[Example], steps: int, seed: int) -> Iterator[Batch]:
        """Yield the batches of the stream's next `steps` optimizer steps."""
        first = self._trainer.global_step - self._first_step
        for step in range(first, first + steps):
            position = step * self.examples_per_step
            stream.release(position)
            yield from self._batches(stream.take(position, self.examples_per_step, seed))

    def _held_out_loader(self, stage: str, options: str) -> Loader:
        """Return a loader in which each batch has examples of only one source. `options` is for the error message."""
        require(self._by_stage[stage], f"There are no examples to {stage} on: set {options}.")
        groups = groupby(self._by_stage[stage], lambda example: example.source)
        by_source = [(label, list(examples)) for label, examples in groups]
        steps = sum(self._count_steps(examples) for _, examples in by_source)
        length = steps * self._trainer.accumulate_grad_batches

        def batches() -> Iterator[Batch]:
            for label, examples in by_source:
                for batch in self._batches(examples):
                    batch.source = label
                    yield batch

        return Loader(batches, lambda: length)

    def _batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        """Yield this rank's batches, for one optimizer step after another."""
        trainer = self._trainer
        module = cast(PolicyModule, trainer.lightning_module)
        for start in range(0, len(examples), self.examples_per_step):
            step_examples = examples[start : start + self.examples_per_step]
            module.verify_fast_paths()  # The check runs again if a stream has just brought its first image.
            step = module.prepare_step(_collate(step_examples))
            yield from step_batches(
                step,
                module.loss_weights(step),
                torch.arange(len(step)),
                module.token_budget,
                Ranks.of(trainer),
                trainer.accumulate_grad_batches,
                together=len(step) // len(step_examples),
            )

    # These methods resume from a checkpoint.

    def _require_same_examples(self, state: Mapping[str, Any]) -> None:
        """Raise `OtherData` if the checkpoint's step does not mark the same place in the same examples."""
        if state["examples"] != self._fingerprint:
            is_chat = any(example.is_chat for example in self._by_stage["train"])
            if not (state["may_be_misread"] and is_chat):
                raise OtherData("The checkpoint's run had other `examples`, or another template.")
            warn_of_unchecked_data("examples")
        if state["examples_per_step"] != self.examples_per_step:
            raise OtherData("The checkpoint's run had other `examples_per_step`, so its step marks another place.")
        if bool(state["stream"]) != bool(self._stream):
            raise OtherData("Only one of the two runs streams its `examples`.")

    def _start_new_data(self, state: Mapping[str, Any]) -> None:
        """Start the checkpoint's epoch again on the new data. An epoch of the same length goes on from its place."""
        has_same_length = (
            state["steps_per_epoch"] == self.steps_per_epoch() and state["examples_per_step"] == self.examples_per_step
        )
        if self._stream:
            self._stream.restart()
        if self._stream or state["stream"] or not has_same_length:
            self._first_epoch = state["epoch"]
            self._first_step = state["step"]


def _digested_texts(examples: Sequence[Example]) -> Iterator[str]:
    """Yield the texts that stand for the examples in their digest."""
    for example in examples:
        yield repr((example.prompts, example.completions, example.fields))
        for placed_image in chain.from_iterable(example.images):
            yield placed_image.image.digest


def _collate(examples: Sequence[Example]) -> Experience:
    """Return the examples of one optimizer step as an `Experience`."""
    prompts = []
    completions = []
    images = []
    names: dict[str, None] = {}
    for example in examples:
        prompts += example.prompts
        completions += example.completions
        no_images = [()] * sum(map(len, example.completions))
        images += [renewed(placed) for placed in example.images or no_images]
        names |= dict.fromkeys(example.fields)
    fields = {name: torch.tensor(_field_values(examples, name)) for name in names}
    return Experience.from_ids(prompts, completions, images).replace(**fields)


def _field_values(examples: Sequence[Example], name: str) -> list[Any]:
    """Return the values of one field, over all the examples. In an example without a mask, every token counts."""
    values: list[Any] = []
    for example in examples:
        if name == "mask" and name not in example.fields:
            values += [True] * example.completion_tokens
        else:
            values += example.fields[name]
    return values
