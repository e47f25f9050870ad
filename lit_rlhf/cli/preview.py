"""`lit-rlhf preview`: a config's training data, as the model will get it."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from lit_rlhf._patches.console import info_on_stdout
from lit_rlhf.algorithms.offline import OfflineModule
from lit_rlhf.algorithms.reward_modeling import RewardModeling
from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.text import decode, printable, printable_lines, spelling
from lit_rlhf.data.offline import Example, ExampleDataModule
from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.sampling import SamplingModule

_MEASURED = 10_000  # prompts are tokenised when they are drawn, so the lengths are those of a sample
_OPEN, _CLOSE = "⟦", "⟧"


def preview(module: object, data: object, rows: int) -> None:
    require_count("rows", rows)
    require_matching_data(module, data)
    assert isinstance(module, PolicyModule)
    module.networks.without_weights = True  # the readers need only the model's context and vocabulary
    module.networks.load_policy()
    module.policy = module.networks.policy
    with info_on_stdout():  # the readers' own lines count what was kept, cut and dropped
        if isinstance(module, SamplingModule) and isinstance(data, PromptDataModule):
            _show_prompts(module, data, rows)
        elif isinstance(module, OfflineModule) and isinstance(data, ExampleDataModule):
            _show_examples(module, data.first_examples(module), rows)


def require_matching_data(module: object, data: object) -> None:
    takes_prompts = isinstance(module, SamplingModule) and isinstance(data, PromptDataModule)
    takes_examples = isinstance(module, OfflineModule) and isinstance(data, ExampleDataModule)
    require(takes_prompts or takes_examples, f"{type(module).__name__} does not train on a {type(data).__name__}.")


def open_prompts(module: SamplingModule, data: PromptDataModule) -> None:
    """Read the prompts as a run would, without a Trainer."""
    room = module.networks.prompt_room(max(module.sampling.token_limit, module.val_sampling.token_limit))
    processor = module.networks.processor
    data.open(
        module.tokenizer, room=room, tasks=module.tasks, processor=processor, reward_columns=module.scorer.columns
    )
    data.require_prompts()


def _show_prompts(module: SamplingModule, data: PromptDataModule, rows: int) -> None:
    open_prompts(module, data)
    for number, prompt in enumerate(module.collector.opened(data.first_prompts(rows)), 1):
        text = _folded(module, printable_lines(decode(module.tokenizer, prompt.ids, keep_special=True)))
        print(f"\nPrompt {number}, {len(prompt.ids):,} tokens:\n{text}{_OPEN}the model writes from here{_CLOSE}")
        if (answer := prompt.columns.get("ground_truth")) is not None:
            print(f"ground_truth: {printable(str(answer))}")
    sample, _ = data.take(min(data.num_prompts, _MEASURED), cursor=0, seed=0)
    kept = "that were kept" + ", without what an environment adds" * module.tasks.has_environment
    print(f"\nTokens in {len(sample):,} prompts {kept}: {_spread([len(prompt.ids) for prompt in sample])}.")


def _show_examples(module: OfflineModule, examples: Sequence[Example], rows: int) -> None:
    scores = isinstance(module, RewardModeling)
    print("\nThe model scores each whole text." if scores else f"\nTrained text stands in {_OPEN} {_CLOSE}.")
    for number, example in enumerate(examples[:rows], 1):
        sequences = list(_sequences(example))
        for name, (ids, mask) in zip(
            ["", ""] if len(sequences) == 1 else [", chosen", ", rejected"], sequences, strict=False
        ):
            label = f", label {example.fields['labels'][0]}" if "labels" in example.fields else ""
            print(f"\nExample {number}{name}{label}, {len(ids):,} tokens:")
            print(_folded(module, printable_lines(_marked(module, ids, [flag and not scores for flag in mask]))))
    masks = [mask for example in examples for _, mask in _sequences(example)]
    print(f"\nTokens in the {len(masks):,} texts that were kept: {_spread([len(mask) for mask in masks])}.")
    if not scores:
        print(f"Trained tokens: {_spread([sum(mask) for mask in masks])}.")


def _sequences(example: Example) -> Iterator[tuple[list[int], list[bool]]]:
    flags = iter(example.fields.get("mask") or itertools.repeat(True))
    for prompt, completions in zip(example.prompts, example.completions, strict=True):
        for ids in completions:
            yield prompt + ids, [False] * len(prompt) + list(itertools.islice(flags, len(ids)))


def _marked(module: OfflineModule, ids: list[int], mask: list[bool]) -> str:
    """Each run is decoded after all before it, since alone it may lose its opening space."""
    pieces, end, before = [], 0, ""
    for trained, run in itertools.groupby(mask):
        end += len(list(run))
        text = decode(module.tokenizer, ids[:end], keep_special=True)
        pieces.append(f"{_OPEN}{text[len(before) :]}{_CLOSE}" if trained else text[len(before) :])
        before = text
    return "".join(pieces)


def _folded(module: PolicyModule, text: str) -> str:
    """An image's hundreds of equal tokens, as one and their count."""
    if not (processor := module.networks.processor) or not processor.has_read:
        return text
    slot = spelling(module.tokenizer, processor.slot_id)
    return re.sub(f"(?:{re.escape(slot)})+", lambda run: f"{slot}(x{len(run[0]) // len(slot):,})", text)


def _spread(lengths: list[int]) -> str:
    return f"{min(lengths):,} to {max(lengths):,}, median {statistics.median_low(lengths):,}, {sum(lengths):,} in all"
