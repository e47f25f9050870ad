"""Scores completions that the user has written, as `lit-rlhf rescore FILE` does.

They take the policy's place in a real rollout, so the tools, the environment or the agent answer them as in a run.
"""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from lit_rlhf.callbacks.sample_logger import as_record, json_line
from lit_rlhf.chat.conversation import prompt_for_display, shown
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.core.text import cell_text, decode, encode, printable, printable_lines
from lit_rlhf.data.prompts import PromptDataModule, end_of_turn
from lit_rlhf.formats.files import FileOptions, read_file
from lit_rlhf.formats.rows import Location, ReadStats, describe, error_at, listing, normalize_name
from lit_rlhf.generation.backends import AgentRequest, Backend, SamplingJob
from lit_rlhf.generation.sequence import LiveSequence
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.round import Group
from lit_rlhf.types import Episode, Prompt, Sample

_COLUMN = "completion"
_KEY = "scripted"
_CHARACTERS_OF_CONTEXT = 300


@dataclass
class _Script:
    """The turns of one completion, and where it stands in the user's file."""

    location: Location
    turns: list[str]
    taken: int = 0
    missing: str = ""  # If the episode asked for a further turn, this is the end of what the policy had read by then.


@dataclass
class _Group:
    """The scripts that answer one prompt."""

    prompt: Prompt
    scripts: list[_Script] = field(default_factory=list)


def score_own_completions(file: str, module: SamplingModule, data: PromptDataModule, output: str | None) -> None:
    """Print each completion in a file with its scores and its rank among those of the same prompt."""
    groups: dict[str, _Group] = {}
    for row, script in _read_scripts(Path(file).expanduser()):
        prompt = _prompt_of(row, script.location, module, data)
        groups.setdefault(_group_key(prompt, module), _Group(prompt)).scripts.append(script)
    require(groups, f"{file} has no completions.")

    module.networks.end_of_turn = end_of_turn(data.format_settings(), module.tokenizer)
    collector = Collector(module.networks, module.scorer, sampling=module.sampling, group_size=1, tasks=module.tasks)
    scored = []
    try:
        for place, group in enumerate(groups.values()):
            scored.append(_play(collector, (module.seed, _KEY), place, group.prompt, group.scripts))
            print(_describe_group(scored[-1], group.scripts))
    finally:
        collector.close()
    if output:
        records = [{"group": place, **as_record(each)} for place, group in enumerate(scored) for each in group]
        with storage.writing(storage.as_path(output)):
            storage.as_path(output).write_bytes("".join(map(json_line, records)).encode())


# Reading the file


def _read_scripts(path: Path) -> Iterator[tuple[dict[str, object], _Script]]:
    """Yield the row of each line, which is all but its completion, with that completion."""
    require(path.is_file(), f"There is no file {path}.")
    for location, cells in read_file(path, ReadStats(), FileOptions(names=(_COLUMN,), by_position=False)):
        if isinstance(cells, str):
            cells = {_COLUMN: cells}
        if not isinstance(cells, Mapping):
            raise error_at(location, f"a row must have named columns, one of them `{_COLUMN}`.")
        name = next((name for name in cells if normalize_name(name) == _COLUMN), None)
        if name is None:
            raise error_at(location, f"there is no column `{_COLUMN}`, only {listing(cells)}.")
        row = {key: value for key, value in cells.items() if key != name}
        yield row, _Script(location, _turns_of(cells[name], location))


def _group_key(prompt: Prompt, module: SamplingModule) -> str:
    """Return all of a prompt that the policy or a reward may read. A column of notes then splits no group."""
    columns = prompt.columns
    may_read_any = module.tasks or any(reward.keywords.takes_all for reward in module.scorer.by_name.values())
    if not may_read_any:
        columns = {name: value for name, value in columns.items() if name in module.scorer.columns}
    images = [placed.image.digest for placed in prompt.images]
    return ascii((prompt.ids, images, sorted(columns.items(), key=str)))


def _turns_of(cell: object, location: Location) -> list[str]:
    turns = cell if isinstance(cell, list) else [cell]
    if not turns or any(isinstance(turn, list | Mapping) for turn in turns):
        raise error_at(location, f"`{_COLUMN}` must be a text, or a list with the text of each of the policy's turns.")
    return [cell_text(turn) for turn in turns]


def _prompt_of(row: dict[str, object], location: Location, module: SamplingModule, data: PromptDataModule) -> Prompt:
    """Format a row as the training data is. Completions without a row answer the first training prompt."""
    if not any(cell_text(value) for value in row.values()):
        return data.first_prompts(1)[0]
    room = module.collector.prompt_room(module.sampling.token_limit)
    try:
        (prompt,) = data.render([row], module.tokenizer, room=room, tasks=module.tasks)
    except UsageError as error:
        raise error_at(location, str(error).partition("index 0: ")[2] or error) from None
    return prompt


# Playing the scripts


def _play(collector: Collector, key: tuple[int, str], place: int, prompt: Prompt, scripts: list[_Script]) -> Group:
    by_seed = {derive_seed(*key, place, index): script for index, script in enumerate(scripts)}

    @contextmanager
    def open_backend(job: SamplingJob) -> Iterator[Backend]:
        yield _ScriptedBackend(collector, job, by_seed)

    with patch.object(collector.backends, "open", open_backend):
        (group,) = collector.roll_out([prompt], key=key, first=place, group_size=len(scripts)).groups
    for script in scripts:
        if script.missing:
            cause = (
                f"the episode goes on after its {len(script.turns)} turn(s). Add one that answers {script.missing!r}"
            )
            raise error_at(script.location, cause)
    return group


class _ScriptedBackend(Backend):
    """Answers each episode with the next turn of its script, and stops that turn where a sampler would."""

    def __init__(self, collector: Collector, job: SamplingJob, scripts: Mapping[int, _Script]) -> None:
        networks = collector.networks
        super().__init__(networks.stop_ids | job.end_of_turn)
        self._tokenizer = networks.tokenizer
        self._sampling = job.sampling
        self._scripts = scripts
        self._end = sorted(job.end_of_turn or networks.end_of_turn or networks.stop_ids)[:1]

    async def generate(self, sequence: LiveSequence) -> Episode:
        prefill = "" if sequence.turns else sequence.prompt.prefill
        return self._next_turn(sequence.seed, sequence.request().prompt_ids, sequence.room, prefill=prefill)

    async def complete(self, request: AgentRequest) -> Episode:
        room = min(request.max_tokens, self._sampling.token_limit)
        return self._next_turn(request.episode, request.prompt_ids, room, stop=request.stop)

    def _next_turn(
        self, seed: int, context: list[int], room: int, *, prefill: str = "", stop: tuple[str, ...] = ()
    ) -> Episode:
        script = self._scripts[seed]
        if script.taken == len(script.turns):
            script.missing = script.missing or decode(self._tokenizer, context)[-_CHARACTERS_OF_CONTEXT:]
            return Episode(ids=context[-1:], logprobs=[0.0], truncated=True)  # It ends the episode, which is not shown.
        text = script.turns[script.taken].removeprefix(prefill)
        script.taken += 1
        ends = [text.index(string) + len(string) for string in (*self._sampling.stop, *stop) if string in text]
        if ends:
            ids = encode(self._tokenizer, text[: min(ends)])
        else:
            ids = encode(self._tokenizer, text) + self._end
        require(ids, "A completion is empty, and the policy has no stop token that could stand for it.")
        return Episode(ids=ids[:room], logprobs=[0.0] * min(room, len(ids)), truncated=len(ids) > room)


# Printing


def _describe_group(group: Group, scripts: list[_Script]) -> str:
    lines = ["", printable_lines(prompt_for_display(group[0]).rstrip("\n"))]
    answer = group[0].prompt.columns.get("ground_truth")
    if answer is not None:
        lines.append(printable(f"ground_truth: {answer}"))
    totals = Counter(sample.score.rank_key for sample in group)
    for sample, script in sorted(zip(group, scripts, strict=True), key=lambda pair: -pair[0].score.rank_key):
        rank = 1 + sum(count for total, count in totals.items() if total > sample.score.rank_key)
        lines += ["", printable(f"  {rank}. {_describe_scores(sample)} [{describe(script.location)}]")]
        notes = [f"`{name}` gave no score: {cause}" for name, cause in sample.score.failures.items()]
        notes += [f"{name}: {value}" for name, value in sample.score.extras.items()]
        if sample.episode.truncated:
            notes.append("It ran out of tokens, as `sampling.max_new_tokens` would have it in a run.")
        if script.taken < len(script.turns):
            notes.append(f"The episode ended after {script.taken} of its {len(script.turns)} turns.")
        text = "\n".join([shown(sample), *(f"({note})" for note in notes)])
        lines.append(textwrap.indent(printable_lines(text), " " * 5))
    return "\n".join(lines)


def _describe_scores(sample: Sample) -> str:
    parts = []
    for name, score in [("total", sample.score.total), *sample.score.terms.items()]:
        parts.append(f"{name} has no score" if score is None else f"{name} {score:.4g}")
    return ", ".join(parts)
