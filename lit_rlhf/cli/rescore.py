"""`lit-rlhf rescore` scores a run's logged samples with a config's rewards. It loads no policy and samples nothing."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NoReturn

import numpy as np
from lightning.pytorch import Trainer

from lit_rlhf._patches.console import without_trainer_messages
from lit_rlhf.agents.outcome import AgentOutcome, no_reports, with_stopped_episodes_scored
from lit_rlhf.callbacks.round_log import chosen_keys
from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.log_file import FitRecord, LoggedRound, is_incomplete
from lit_rlhf.cli.preview import load_without_weights, open_prompts
from lit_rlhf.cli.score_changes import RescoredRound, describe_changes, write_changes
from lit_rlhf.cli.scripted import score_own_completions
from lit_rlhf.core.concurrency import CallingThread
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.datamodules.experience import ExperienceDataModule
from lit_rlhf.environments.command import AgentCommand
from lit_rlhf.formats.files import SUFFIXES, suffix_of
from lit_rlhf.history.branches import Branch, Run, parse_rounds
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.scorer import EpisodeContext
from lit_rlhf.rollout.round import Group, TrainerState
from lit_rlhf.types import Prompt, Sample, Score

# A judge may charge for each call, so by default only some evenly spaced rounds are scored.
_DEFAULT_ROUNDS = 10
_DEFAULT_SAMPLES = 2_000
_ENVIRONMENTS_ARE_GONE = (
    "The run's environments are gone. To try a reward that reads them, give `rescore` a file of scripted turns."
)
_LOGGED_COLUMNS = "Some rows are not in the config's data as they were, so they keep their logged columns."


def rescore(
    source: str,
    module: object,
    data: object,
    trainer: Trainer,
    *,
    rounds: str | None,
    branch: int | None,
    output: str | None,
) -> None:
    """Print how a config's rewards score a run's samples, or the completions in a file of the user's own."""
    if not isinstance(module, SamplingModule) or not isinstance(data, ExperienceDataModule):
        raise UsageError("`rescore` needs the config of a run that samples, such as one of GRPO or PPO.")
    require(module.scorer.names, "The config has no `reward`.")
    is_own_file = suffix_of(source) in SUFFIXES and not storage.as_path(source).is_dir()
    require(not is_own_file or (rounds is None and branch is None), "`rounds` and `branch` are for a run, not a file.")
    run = None if is_own_file else Run(source)
    if output:
        with storage.writing(storage.as_path(output)):
            storage.require_writable(storage.as_path(output).parent)
        require(storage.located(output) != storage.located(source), f"`output` would overwrite {source}.")

    load_without_weights(module)
    with without_trainer_messages():
        open_prompts(module, data)
    module.scorer.setup(trainer.strategy.root_device)
    try:
        if run is None:
            score_own_completions(source, module, data, output)
        else:
            _rescore_run(run, run.branch(branch), rounds, _Rescorer(module, data), output)
    finally:
        module.scorer.close()


def _rescore_run(run: Run, branch: Branch, rounds: str | None, rescorer: "_Rescorer", output: str | None) -> None:
    logs = branch.logs_by_round
    require(logs, f"Branch {branch.number} has no round yet.")
    numbers = _default_rounds(branch) if rounds is None else parse_rounds(str(rounds), sorted(logs))
    rescored = [rescorer.score(logs[number].fit, logs[number].round(number)) for number in numbers]

    count = sum(len(group) for each in rescored for group in each.logged)
    heading = f"Scored {count:,} samples again, from {len(numbers):,} of the {len(logs):,} rounds"
    if len(run.branches) > 1:
        heading += f" of branch {branch.number}"
    heading += "."
    if rounds is None and len(numbers) < len(logs):
        heading += " To choose others, give --rounds, as in 5-12 or all."
    print(*filter(None, [run.notice(), heading, *rescorer.notes]), sep="\n")
    print(describe_changes(rescored))
    if output:
        write_changes(rescored, storage.as_path(output))
        print(f"\nEach sample with its logged and its new scores: {output}")


def _default_rounds(branch: Branch) -> list[int]:
    numbers = sorted(branch.logs_by_round)
    last = branch.logs_by_round[numbers[-1]].round(numbers[-1], with_tokens=False)
    count = min(len(numbers), _DEFAULT_ROUNDS, max(2, _DEFAULT_SAMPLES // sum(last.samples.group_sizes)))
    return [numbers[index] for index in np.linspace(0, len(numbers) - 1, count).round().astype(int)]


class _Rescorer:
    """Gives logged samples to the config's rewards, with the keywords and the seeds that they had in the run.

    A group that `refill_tries` added gets other seeds, since the log does not say in which try it was sampled.

    Attributes:
        notes: What the user should know of how the scores came about. It is an ordered set.
    """

    def __init__(self, module: SamplingModule, data: ExperienceDataModule) -> None:
        self._module = module
        self._scorer = module.scorer
        self._data = data
        self._agent_reports = no_reports()
        self.notes: dict[str, None] = {}
        if self._scorer.has_state:
            self.notes["A reward that keeps a state starts afresh, and sees only these rounds."] = None

    def score(self, fit: FitRecord, logged: LoggedRound) -> RescoredRound:
        round_ = logged.samples.round()
        groups = self._with_whole_rows(fit, logged, round_.sampled)
        samples = list(chain.from_iterable(groups))
        places = [(place, index) for place, group in enumerate(groups) for index in range(len(group))]
        scored = [number for number, sample in enumerate(samples) if not sample.fault]
        whole = [samples[number] for number in scored]  # No reward sees an episode whose environment failed.
        outcomes = self._agent_outcomes(whole)
        self._keep_scores_of_environments(fit)

        seeds = [derive_seed(fit.module["seed"], "round", logged.number - 1, 0, *places[number]) for number in scored]
        self._scorer.fix_date(fit.module["date"])
        thread = CallingThread()
        scoring = self._scorer.score(
            whole,
            tokenizer=self._module.tokenizer,
            seeds=[derive_seed(seed, "reward") for seed in seeds],
            trainer_state=TrainerState(round_.version, fit.trainer["planned_steps"], logged.number - 1),
            thread=thread,
            groups=[places[number][0] for number in scored],
            contexts=_contexts_of(whole, has_environment=self._module.tasks.has_environment),
            more_columns=self._further_columns(whole, outcomes),
        )
        scores, _ = thread.result_of(scoring)

        new = [replace(sample, score=Score(terms=dict.fromkeys(self._scorer.names))) for sample in samples]
        for position, number in enumerate(scored):
            new[number] = replace(samples[number], score=scores[position])
            if outcomes:
                new[number] = outcomes[position].added_to(new[number], self._scorer)
        remaining = iter(new)
        new_groups = [list(islice(remaining, len(group))) for group in groups]
        if outcomes:
            new_groups, self._agent_reports = with_stopped_episodes_scored(
                new_groups, self._scorer, self._agent_reports
            )
        return RescoredRound(logged.number, round_.sampled, new_groups)

    # The rows

    def _with_whole_rows(self, fit: FitRecord, logged: LoggedRound, groups: list[Group]) -> list[Group]:
        """Give the samples the columns of the config's data, which may have been corrected, and else the log's."""
        keys = dict(enumerate(chosen_keys(logged.record.conditions)))
        with_rows = []
        for place, group in enumerate(groups):
            row = self._row_in_data(fit, keys.get(place), group[0].prompt)
            if row is None:
                self._require_complete(group[0].prompt)
                self.notes[_LOGGED_COLUMNS] = None
                row = group[0].prompt
            columns = dict.fromkeys(self._data.column_names()) | dict(row.columns)
            with_rows.append([replace(sample, prompt=_for_rewards(sample, columns)) for sample in group])
        return with_rows

    def _row_in_data(self, fit: FitRecord, key: int | None, logged: Prompt) -> Prompt | None:
        """Return the row of the config's data from which a logged prompt was made, if that can be told."""
        data = self._data
        state = fit.data["state"]
        if key is None or data.stream or fit.conditions["stream"] or data.num_prompts != state["num_prompts"]:
            return None
        ((_, row),) = data.prompts_by_key([key], 0)
        has_same_prompt = row.content == logged.content and row.images == logged.images
        if has_same_prompt or data.fingerprint() == state["prompts"]:
            return row
        return None

    def _require_complete(self, prompt: Prompt) -> None:
        for name, value in prompt.columns.items():
            require(
                not (name in self._scorer.columns and is_incomplete(value)),
                f"A reward reads the column `{name}`, which the log does not hold in full, since it is long or may be "
                "a secret. It is taken from the config's data only if that has the run's rows in the same order, and "
                "is no stream.",
            )

    # What was alive during the run

    def _agent_outcomes(self, samples: Sequence[Sample]) -> list[AgentOutcome]:
        """Return how each of an agent's episodes ended. Without an agent, the list is empty."""
        outcomes = []
        for sample in samples:
            turns = sample.turns
            if turns is None or turns.branches is None:
                return []
            outcome = AgentOutcome(
                result=self._agent_result(sample),
                is_output=isinstance(self._module.agent, AgentCommand),
                roles={sequence.role for sequence in sample.trajectory.sequences} - {""},
                branches=len(turns.branches),
                is_at_limit=turns.ended in ("max_turns", "max_tokens", "done"),
            )
            outcomes.append(outcome)
        return outcomes

    def _agent_result(self, sample: Sample) -> object:
        """Return what the agent returned. The log has a text as it is, and any other result as its `repr`."""
        assert sample.turns is not None
        if sample.turns.returned_text:
            return sample.text
        try:
            return ast.literal_eval(sample.turns.result or "None")
        except (ValueError, SyntaxError):
            is_needed = sample.score.by_role or {"agent_results", "agent_scores"} & self._scorer.columns
            require(
                not is_needed,
                f"The agent returned {sample.turns.result:.80}, and the log holds only that text. Results can be "
                "scored again if they are short, and made of texts, numbers, lists and dicts.",
            )
            return sample.turns.result

    def _further_columns(self, samples: Sequence[Sample], outcomes: Sequence[AgentOutcome]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        if "logged_scores" in self._scorer.columns:
            columns["logged_scores"] = [sample.score.terms for sample in samples]
        if outcomes:
            columns["agent_results"] = [outcome.result for outcome in outcomes]
            if self._scorer.agent_term:
                columns["agent_scores"] = [outcome.own_score() for outcome in outcomes]
        return columns

    def _keep_scores_of_environments(self, fit: FitRecord) -> None:
        """Have each reward that names `environments` return its logged scores. Its new weight still counts."""
        for name, reward in self._scorer.by_name.items():
            if "environments" in reward.keywords.named:
                require(
                    name in fit.reward_weights, f"The reward `{name}` reads `environments`. {_ENVIRONMENTS_ARE_GONE}"
                )
                self._scorer.by_name[name] = Reward(_logged_score, name, reward.weight)
                self.notes[f"`{name}` keeps its logged scores. {_ENVIRONMENTS_ARE_GONE}"] = None


class _GoneEnvironment:
    """Stands in for an episode's environment, for a reward that finds it among its `**kwargs`."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(f"A reward has asked an environment for `{name}`. {_ENVIRONMENTS_ARE_GONE}")


def _logged_score(logged_scores: list[dict[str, float | None]], logged_as: str) -> list[float | None]:
    return [terms.get(logged_as) for terms in logged_scores]


def _for_rewards(sample: Sample, columns: dict[str, Any]) -> Prompt:
    """Return a logged prompt with these columns. Its messages become a conversation again, with any tools."""
    content = sample.prompt.content
    if not isinstance(content, str):
        content = Conversation(content, sample.turns.tools if sample.turns else ())
    return replace(sample.prompt, content=content, columns=columns)


def _contexts_of(samples: Sequence[Sample], *, has_environment: bool) -> list[EpisodeContext]:
    """Return the messages of episodes with tools or an environment. Other samples need no context."""
    episodes = [sample.turns for sample in samples if sample.turns and sample.branches is None]
    return [EpisodeContext(turns.messages, _GoneEnvironment() if has_environment else None) for turns in episodes]
