"""A callback that warns when a run is going wrong, and stops one whose reward or tools are down."""

import itertools
import math
import shlex
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.callbacks.round_log import round_logs
from lit_rlhf.core.errors import UsageError, require_choice, require_count
from lit_rlhf.core.text import printable
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.datamodules.experience import experience_data
from lit_rlhf.modules.sampling import SampleObserver, SamplingModule, sampling_module
from lit_rlhf.types import Prompt, Sample

Symptom = Literal["tied", "truncated", "kl", "entropy", "sampler_gap", "unscored", "reward_down", "tools_down"]

_NEARLY_ALL = 0.9
# The KL to the reference has run away when it is past both of these limits, in nats.
_KL_PER_COMPLETION = 30.0
_KL_PER_TOKEN = 0.5
_ENTROPY_LEFT = 0.1  # Entropy has collapsed below this share of the first round's.
_TRUNCATED_FROM_THE_START = 0.5  # Above this share in the first round, training has not caused the truncation.
_SAMPLER_GAP = 0.1  # The unit is nats per token.
_FAILED_ROUNDS_TO_STOP = 3
_FAILED_CALLS_TO_STOP = 4  # Fewer failed tool calls may all be the policy's mistakes.
_WATCHED_METRICS = (
    "reward/unscored",
    "completion/tied",
    "completion/truncated",
    "completion/length",
    "kl/reference",
    "policy/entropy",
    "policy/sampler_gap",
)


class HealthCheck(SampleObserver):
    """Warns once of each symptom of a failing run, and names the setting to change. The modules install one.

    When a reward times out or fails on every completion of three rounds in a row, it saves and stops the run. It does
    the same when every tool call fails, for one cause, in three rounds in a row.

    Args:
        rounds: A symptom must show in the mean of this many rounds.
        ignore: Symptoms not to warn of. "tied" stands for zero-variance groups.
    """

    def __init__(self, *, rounds: int = 5, ignore: list[Symptom] | None = None) -> None:
        require_count("rounds", rounds)
        for symptom in ignore or ():
            require_choice("ignore", symptom, get_args(Symptom))
        self.rounds = rounds
        self.ignore = list(ignore or ())
        self._recent_metrics: list[dict[str, float]] = []
        self._warned: set[str] = set()
        self._first_entropy: float | None = None
        self._first_truncated: float | None = None  # It stays None if the first round was not seen.
        # This counts the groups whose truncated completions beat the others, less those in which they lost.
        self._truncation_lead = 0
        self._completions_must_end = False
        self._batches = 0
        # For each reward, this holds one cause for each of the latest batches in which it failed on every completion.
        self._reward_failures: dict[str, list[str]] = {}
        # For each of the latest rounds in which no tool call succeeded, this holds the exceptions.
        self._tool_failures: list[list[str]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._batches = 0
        self._reward_failures = {}
        self._tool_failures = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_entropy": self._first_entropy,
            "first_truncated": self._first_truncated,
            "truncation_lead": self._truncation_lead,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_entropy = state_dict["first_entropy"]
        self._first_truncated = state_dict.get("first_truncated")  # Earlier releases did not save these two.
        self._truncation_lead = state_dict.get("truncation_lead", 0)

    # Stopping a run

    def on_samples(self, trainer: Trainer, module: SamplingModule, stage: str, groups: list[list[Sample]]) -> None:
        """Stop the run if a reward or the tools are down. Every rank has all the samples, so all stop together."""
        samples = list(itertools.chain.from_iterable(groups))
        if stage == "train" or trainer.state.fn != "fit":
            # A sample with an environment error says nothing about the rewards.
            self._note_reward_failures(module, [sample for sample in samples if not sample.fault])
        if stage != "train":
            return
        planned_rounds = (planned_steps(trainer) or math.inf) / experience_data(trainer).steps_per_epoch()
        rounds_to_stop = min(_FAILED_ROUNDS_TO_STOP, planned_rounds)
        self._stop_if_a_reward_is_down(trainer, rounds_to_stop)
        self._stop_if_tools_are_down(samples, rounds_to_stop)
        compared = groups if len(samples) > len(groups) else [samples]  # PPO may have one completion per prompt.
        self._truncation_lead += sum(map(_outcome_of_truncation, compared))
        self._completions_must_end = _completions_must_end(module, [group[0].prompt for group in groups])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._stop_if_a_reward_is_down(trainer, self._batches)

    on_test_end = on_validation_end

    def _note_reward_failures(self, module: SamplingModule, samples: list[Sample]) -> None:
        """Extend the streak of each reward that failed on all these samples, and end the streaks of the others."""
        streaks = {}
        for name in module.scorer.weighted:
            if samples and all(name in sample.score.failures for sample in samples):
                streaks[name] = [*self._reward_failures.get(name, ()), samples[-1].score.failures[name]]
        self._reward_failures = streaks
        self._batches += 1

    def _stop_if_a_reward_is_down(self, trainer: Trainer, batches_to_stop: float) -> None:
        if "reward_down" in self.ignore:
            return
        for name, causes in self._reward_failures.items():
            if len(causes) < batches_to_stop:
                continue
            span = ""
            if trainer.training:
                span = f" of {len(causes)} round(s) in a row"
            last_cause = causes[-1].strip().splitlines()[-1]
            raise UsageError(
                f"The reward `{name}` failed on every completion{span}, so the run stops. The last cause: "
                f"{last_cause}. To go on regardless, give the Trainer a `HealthCheck` with `ignore: [reward_down]`."
            )

    def _stop_if_tools_are_down(self, samples: list[Sample], rounds_to_stop: float) -> None:
        """Count only calls that raised. A call that the policy wrote wrongly never ran, and says nothing of a tool."""
        episodes = [sample.turns for sample in samples if sample.turns]
        exceptions = list(itertools.chain.from_iterable(episode.exceptions for episode in episodes))
        if exceptions:
            self._tool_failures.append(exceptions)
        failures = list(itertools.chain.from_iterable(self._tool_failures))
        causes = {failure.partition("\n")[0] for failure in failures}
        has_any_call_succeeded = any(episode.calls > episode.errors for episode in episodes)
        if has_any_call_succeeded or len(causes) > 1:
            self._tool_failures = []
        is_down = len(self._tool_failures) >= rounds_to_stop and len(failures) >= _FAILED_CALLS_TO_STOP
        if is_down and "tools_down" not in self.ignore:
            cause, _, message = failures[-1].partition("\n")
            raise UsageError(
                f"Every tool call of {len(self._tool_failures)} round(s) in a row failed with {cause}, so the run "
                f"stops. The last one: {printable(message)}\nTools run on threads of their own, where `signal` and a "
                "SQLite connection from another thread do not work. A function in `tools` can use `signal` if you set "
                "`tool_workers`. If these errors are the policy's own mistakes, give the Trainer a `HealthCheck` with "
                "`ignore: [tools_down]`."
            )

    # Warnings

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        latest = {name: float(logged[name]) for name in _WATCHED_METRICS if name in logged}
        self._first_entropy = self._first_entropy or latest.get("policy/entropy")
        if trainer.current_epoch == 0:
            self._first_truncated = latest.get("completion/truncated")
        self._recent_metrics = [*self._recent_metrics, latest][-self.rounds :]
        if len(self._recent_metrics) < self.rounds:
            return
        means = dict.fromkeys(_WATCHED_METRICS, math.nan)  # A missing metric stays NaN, which passes no limit.
        for name in latest:
            means[name] = statistics.fmean(metrics[name] for metrics in self._recent_metrics if name in metrics)
        module = sampling_module(pl_module)
        for symptom, message in (*self._sample_symptoms(module, means), *self._policy_symptoms(module, means)):
            if symptom not in self._warned and symptom not in self.ignore:
                self._warned.add(symptom)
                last = trainer.current_epoch + 1
                rank_zero_warn(f"Over the last {self.rounds} rounds, up to round {last}, {message}{_hint(trainer)}")

    def _sample_symptoms(self, module: SamplingModule, means: Mapping[str, float]) -> Iterator[tuple[Symptom, str]]:
        """Yield each sign that the samples teach little, with its advice."""
        unscored = means["reward/unscored"]
        zero_variance = means["completion/tied"]
        truncated = means["completion/truncated"]
        if unscored > _NEARLY_ALL and module.needs_reward:
            advice = "Check what the reward returns, and the ground truth."
            if module.scorer.agent_term:
                advice = "Have the agent return a score, or give a `reward`."
            yield (
                "unscored",
                f"{unscored:.0%} of the completions got no score from any reward, and those teach nothing. {advice}",
            )
        # With `refill_tries`, the collector warns of zero-variance groups itself.
        elif zero_variance > _NEARLY_ALL and module.needs_reward and not module.refill_tries:
            yield (
                "tied",
                f"{zero_variance:.0%} of the groups had equal scores, and such zero-variance groups teach little. "
                "Check the reward and the prompts' difficulty, or raise `group_size`, `sampling.temperature` or "
                "`refill_tries`.",
            )
        if truncated > _NEARLY_ALL and self._completions_must_end:
            yield "truncated", f"{truncated:.0%} of the completions ran out of tokens. {self._on_truncation(module)}"

    def _on_truncation(self, module: SamplingModule) -> str:
        """Return the advice for truncated completions. More tokens would feed a policy that is paid for padding."""
        first = self._first_truncated
        was_common_at_first = first is not None and first > _TRUNCATED_FROM_THE_START
        if was_common_at_first and self._truncation_lead <= 0:
            return (
                "Most did so before any training. Read some. If they go on after the answer, end them with "
                "`sampling.stop`. If they are cut off in the middle of it, and no reward pays for length, raise "
                f"`sampling.max_new_tokens` (now {module.sampling.max_new_tokens})."
            )
        evidence = ""
        if self._truncation_lead > 0:
            evidence = "Such completions have tended to score higher than those that end. "
        elif first is not None:
            evidence = f"In the first round {first:.0%} did, so the policy has learnt to write more. "
        return (
            f"{evidence}A reward may be paying for length. Read the samples, and look for a reward that rose while "
            "another fell. If the text is padded, fix that reward, or set `missing_eos_penalty`."
        )

    def _policy_symptoms(self, module: SamplingModule, means: Mapping[str, float]) -> Iterator[tuple[Symptom, str]]:
        """Yield each sign that the policy is degenerating, or differs from the sampler's, with its advice."""
        kl = means["kl/reference"]
        entropy = means["policy/entropy"]
        gap = means["policy/sampler_gap"]
        if abs(kl) > max(_KL_PER_COMPLETION, _KL_PER_TOKEN * means["completion/length"]):
            setting = "`beta`"
            if module.loss_settings().kl_coef:
                setting = f"`kl_coef` (now {module.loss_settings().kl_coef:.3g}), set `kl_target`"
            yield (
                "kl",
                f"KL to the reference ran away, to {kl:.0f} nats per completion. Read the samples, since the policy "
                f"may be exploiting a reward. Raise {setting}, or lower `lr`.",
            )
        if self._first_entropy and entropy < _ENTROPY_LEFT * self._first_entropy:
            yield (
                "entropy",
                f"entropy collapsed, to {entropy:.2f} nats per token from {self._first_entropy:.2f} at the start, so "
                "the policy has stopped exploring. Lower `lr`, or raise `kl_coef` or `entropy_coef`.",
            )
        if gap > _SAMPLER_GAP and not module.loss_settings().importance_cap:
            yield (
                "sampler_gap",
                f"the sampler's and the learner's log-probs were {gap:.2f} nats per token apart, so training is "
                "off-policy. Set `importance_cap`, raise the Trainer's `precision`, or check the `sampler`.",
            )


def _hint(trainer: Trainer) -> str:
    """Return a sentence with the command that shows the run's samples, if it keeps a round log."""
    for log in round_logs(trainer):
        if log.run_folder:
            return f" To see the samples and when this began, run: lit-rlhf inspect {shlex.quote(log.run_folder)}"
    return ""


def _outcome_of_truncation(group: list[Sample]) -> int:
    """Return 1 if a group's truncated completions scored higher than the others on average, -1 if lower, or else 0."""
    scores: dict[bool, list[float]] = {True: [], False: []}
    for sample in group:
        if sample.score.total is not None:
            scores[bool(sample.episode.truncated)].append(sample.score.total)
    if not all(scores.values()):
        return 0
    truncated = statistics.fmean(scores[True])
    ended = statistics.fmean(scores[False])
    return (truncated > ended) - (truncated < ended)


def _completions_must_end(module: SamplingModule, prompts: list[Prompt]) -> bool:
    """Return whether truncation is a problem. A reply or an answer must end, but plain text may run to the limit."""
    has_conversations = any(isinstance(prompt.content, list) for prompt in prompts)
    has_ground_truths = any(prompt.columns.get("ground_truth") is not None for prompt in prompts)
    end_settings = (module.sampling.stop, module.loss_settings().punishes_truncation)
    return bool(has_conversations or has_ground_truths or module.prompt_format.get("chat") or any(end_settings))
