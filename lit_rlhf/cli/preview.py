"""Prints a config's training data: `preview` as the model will get it, and `prompts` with how often a run solved it."""

import itertools
import re
import statistics
import sys
from collections.abc import Iterator, Sequence

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf._patches.console import info_on_stdout
from lit_rlhf.algorithms.offline import OfflineModule
from lit_rlhf.algorithms.reward_modeling import RewardModeling
from lit_rlhf.callbacks.sample_logger import json_line
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.format import data_part
from lit_rlhf.checkpoints.store import locate
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.text import decode, printable, printable_lines, spelling
from lit_rlhf.data.base import Example
from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.data.selection import Solved
from lit_rlhf.data.steps import OtherData
from lit_rlhf.datamodules.examples import ExampleDataModule
from lit_rlhf.datamodules.experience import ExperienceDataModule
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.rollout.agent import row_for_agent

# Prompts are tokenised only when they are drawn, so their lengths are measured on a sample of at most this size.
_MAX_MEASURED_PROMPTS = 10_000
# These brackets enclose the text that is trained.
_OPEN = "⟦"
_CLOSE = "⟧"


def preview(module: object, data: object, rows: int) -> None:
    """Print the first `rows` prompts or examples, and the lengths of all."""
    require_count("rows", rows)
    require_matching_data(module, data)
    assert isinstance(module, PolicyModule)
    load_without_weights(module)
    with info_on_stdout():  # The readers log how many rows they kept, cut and dropped.
        if isinstance(module, SamplingModule) and isinstance(data, PromptDataModule):
            _show_prompts(module, data, rows)
        elif isinstance(module, OfflineModule) and isinstance(data, ExampleDataModule):
            _show_examples(module, data.first_examples(module), rows)


def show_sampled_prompts(module: object, data: object, run: str, solved: Solved) -> None:
    """Print the prompts that a run has sampled up to a checkpoint, as `ExperienceDataModule.sampled_prompts` does."""
    if not isinstance(module, SamplingModule) or not isinstance(data, ExperienceDataModule):
        raise UsageError("`prompts` needs the config of a run that samples, such as one of GRPO or PPO.")
    path = locate(run, best=False)
    with storage.downloaded(path) as local:
        state = data_part(files.read(local))
    if not state or not state.get("selection"):
        raise UsageError(
            f"{path} has no record of its prompts. It holds weights alone, or an earlier release saved it."
        )
    load_without_weights(module)
    open_prompts(module, data)
    try:
        data.load_selection(state)
    except OtherData as error:
        raise UsageError(
            f"{path} was made from other prompts than the config's. Give that run's config, and its data as it was."
        ) from error
    rows = data.sampled_prompts(solved)
    sys.stdout.writelines(map(json_line, rows))
    history = data.selector.history
    counted = len(history.counts("any"))
    rank_zero_info(f"Listed {len(rows):,} of the {counted:,} prompts that have counts.")
    if not data.stream and counted < data.num_prompts:
        rank_zero_info(
            f"{data.num_prompts - counted:,} of the {data.num_prompts:,} prompts have not been sampled since counting "
            "began, so no list has them. To check every prompt, run a whole pass with `prompt_selection: uniform`."
        )
    if data.selector.criteria != module.solving_criteria():
        rank_zero_warn("The counts are from the run's rewards and `pass_score`, which differ from the config's.")
    if counted and len(history.counts("never")) == counted:
        rank_zero_warn("No completion has reached the run's `pass_score`. With one reward, that is its weighted score.")


def load_without_weights(module: PolicyModule) -> None:
    """Load what the readers need of the policy, which is only its context length and its vocabulary."""
    module.networks.without_weights = True
    module.networks.load_policy()
    module.policy = module.networks.policy


def require_matching_data(module: object, data: object) -> None:
    """Refuse a data module that this module cannot train on."""
    takes_prompts = isinstance(module, SamplingModule) and isinstance(data, PromptDataModule)
    takes_examples = isinstance(module, OfflineModule) and isinstance(data, ExampleDataModule)
    require(takes_prompts or takes_examples, f"{type(module).__name__} does not train on a {type(data).__name__}.")


def open_prompts(module: SamplingModule, data: PromptDataModule) -> None:
    """Read the prompts as a run would, without a Trainer."""
    longest_completion = max(module.sampling.token_limit, module.val_sampling.token_limit)
    data.open(
        module.tokenizer,
        room=module.collector.prompt_room(longest_completion),
        tasks=module.tasks,
        processor=module.networks.processor,
        reward_columns=module.scorer.columns,
        code_tasks=module.scorer.code_tasks,
    )
    data.require_prompts()


def _show_prompts(module: SamplingModule, data: PromptDataModule, rows: int) -> None:
    open_prompts(module, data)
    for number, prompt in enumerate(module.collector.opened(data.first_prompts(rows)), 1):
        if module.agent is not None and isinstance(prompt, TaskPrompt):
            _show_keywords_of_agent(module, prompt, number)
        else:
            text = _for_printing(module, decode(module.tokenizer, prompt.ids, keep_special=True))
            print(f"\nPrompt {number}, {len(prompt.ids):,} tokens:\n{text}{_OPEN}the model writes from here{_CLOSE}")
        answer = prompt.columns.get("ground_truth")
        if answer is not None and not (module.agent and module.tasks.agent_keywords.takes("ground_truth")):
            print(f"ground_truth: {printable(str(answer))}")

    measured = data.training_prompts(0, min(data.num_prompts, _MAX_MEASURED_PROMPTS), seed=0)
    heading = f"Tokens in {len(measured):,} prompts that were kept"
    if module.tasks.has_environment:
        heading += ", without what an environment adds"
    if module.agent is not None:
        heading += ", without what the agent adds"
    print(f"\n{heading}: {_describe_lengths([len(prompt.ids) for prompt in measured])}.")


def _show_keywords_of_agent(module: SamplingModule, prompt: TaskPrompt, number: int) -> None:
    print(f"\nPrompt {number}. The agent writes its own requests, from these keywords:")
    for name, value in row_for_agent(prompt).items():
        if module.tasks.agent_keywords.takes(name):
            print(f"{printable(name)}: {printable(repr(value))}")
    if module.tasks.agent_keywords.takes("seed") and "seed" not in prompt.columns:
        print("seed: a number that each group shares")


def _show_examples(module: OfflineModule, examples: Sequence[Example], rows: int) -> None:
    is_reward_model = isinstance(module, RewardModeling)
    if is_reward_model:
        print("\nThe model scores each whole text.")
    else:
        print(f"\nTrained text stands in {_OPEN} {_CLOSE}.")
    for number, example in enumerate(examples[:rows], 1):
        _show_example(module, example, number, marks_trained_text=not is_reward_model)

    lengths = []
    trained_lengths = []
    for example in examples:
        for _, mask in _sequences(example):
            lengths.append(len(mask))
            trained_lengths.append(sum(mask))
    print(f"\nTokens in the {len(lengths):,} texts that were kept: {_describe_lengths(lengths)}.")
    if not is_reward_model:
        print(f"Trained tokens: {_describe_lengths(trained_lengths)}.")


def _show_example(module: OfflineModule, example: Example, number: int, *, marks_trained_text: bool) -> None:
    """Print an example's one text, or both texts of a preference pair."""
    sequences = list(_sequences(example))
    roles = [""]
    if len(sequences) > 1:
        roles = [", chosen", ", rejected"]
    label = ""
    if "labels" in example.fields:
        label = f", label {example.fields['labels'][0]}"
    for role, (ids, mask) in zip(roles, sequences, strict=False):
        if not marks_trained_text:
            mask = [False] * len(mask)
        print(f"\nExample {number}{role}{label}, {len(ids):,} tokens:")
        print(_for_printing(module, _with_trained_text_marked(module, ids, mask)))


def _sequences(example: Example) -> Iterator[tuple[list[int], list[bool]]]:
    """Yield the ids of each completion after its prompt, with a mask of the tokens that are trained."""
    completion_flags = iter(example.fields.get("mask") or itertools.repeat(True))
    for prompt, completions in zip(example.prompts, example.completions, strict=True):
        for completion in completions:
            mask = [False] * len(prompt)
            mask += itertools.islice(completion_flags, len(completion))
            yield prompt + completion, mask


def _with_trained_text_marked(module: OfflineModule, ids: list[int], mask: list[bool]) -> str:
    """Decode a sequence, with brackets around each span of trained tokens.

    A span is decoded together with all the tokens before it, since alone it may lose its leading space.
    """
    pieces = []
    end = 0
    text_so_far = ""
    for is_trained, span in itertools.groupby(mask):
        end += len(list(span))
        text = decode(module.tokenizer, ids[:end], keep_special=True)
        piece = text[len(text_so_far) :]
        if is_trained:
            piece = f"{_OPEN}{piece}{_CLOSE}"
        pieces.append(piece)
        text_so_far = text
    return "".join(pieces)


def _for_printing(module: PolicyModule, text: str) -> str:
    """Escape a text's control characters, and show an image's hundreds of equal tokens as one token and a count."""
    text = printable_lines(text)
    processor = module.networks.processor
    if not processor or not processor.has_read:
        return text
    image_token = spelling(module.tokenizer, processor.slot_id)

    def with_count(repeated: re.Match) -> str:
        return f"{image_token}(x{len(repeated[0]) // len(image_token):,})"

    return re.sub(f"(?:{re.escape(image_token)})+", with_count, text)


def _describe_lengths(lengths: list[int]) -> str:
    return f"{min(lengths):,} to {max(lengths):,}, median {statistics.median_low(lengths):,}, {sum(lengths):,} in all"
