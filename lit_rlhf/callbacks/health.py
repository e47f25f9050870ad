"""Says so, once, when a run is going wrong, and stops one whose reward or tools are down."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm, experience_data, on_policy
from lit_rlhf.core.errors import UsageError, require_choice, require_count
from lit_rlhf.core.text import printable
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.types import Sample

Symptom = Literal["tied", "truncated", "kl", "entropy", "sampler_gap", "unscored", "reward_down", "tools_down"]

_NEARLY_ALL = 0.9
_KL_PER_COMPLETION, _KL_PER_TOKEN = 30.0, 0.5  # nats; it has run away when it is past both
_ENTROPY_LEFT = 0.1  # as a share of the first round's
_SAMPLER_GAP = 0.1  # nats per token
_ROUNDS_WITHOUT_A_REWARD = 3
_LEAST_FAILED_CALLS = 4  # fewer may all be the policy's mistakes
_WATCHED = (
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

    When a reward times out or fails on every completion of three rounds in a row, it saves and stops the run. So
    it does when every tool call fails, for one cause, in three rounds in a row.

    Args:
        rounds: A symptom must show in the mean of this many rounds.
        ignore: Symptoms not to warn of.
    """

    def __init__(self, *, rounds: int = 5, ignore: list[Symptom] | None = None) -> None:
        require_count("rounds", rounds)
        for symptom in ignore or ():
            require_choice("ignore", symptom, get_args(Symptom))
        self.rounds, self.ignore = rounds, list(ignore or ())
        self._recent: list[dict[str, float]] = []
        self._warned: set[str] = set()
        self._first_entropy: float | None = None
        self._must_end = False
        self._down: dict[str, list[str]] = {}  # by reward, a cause for each of the latest batches that it failed whole
        self._batches = 0
        self._tool_failures: list[list[str]] = []  # the exceptions of the latest rounds in which no call succeeded

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._down, self._batches = {}, 0
        self._tool_failures = []

    def state_dict(self) -> dict[str, Any]:
        return {"first_entropy": self._first_entropy}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_entropy = state_dict["first_entropy"]

    def on_samples(self, trainer: Trainer, module: OnPolicyAlgorithm, stage: str, groups: list[list[Sample]]) -> None:
        """A reply or an answer must end. A continuation of plain text is meant to run to the limit."""
        if stage == "train" or trainer.state.fn != "fit":
            self._note_failures(module, [sample for group in groups for sample in group if not sample.fault])
        if stage == "train":
            rounds = (planned_steps(trainer) or math.inf) / experience_data(trainer).steps_per_epoch()
            self._stop_if_a_reward_is_down(trainer, min(_ROUNDS_WITHOUT_A_REWARD, rounds))
            self._stop_if_tools_are_down(trainer, groups, min(_ROUNDS_WITHOUT_A_REWARD, rounds))
            prompts = [group[0].prompt for group in groups]
            asked = any(isinstance(p.content, list) or p.columns.get("ground_truth") is not None for p in prompts)
            settings = (module.collector.sampling.stop, module.mask_truncated, module.shaper.missing_eos_penalty)
            self._must_end = bool(asked or module.prompt_format.get("chat") or any(settings))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._stop_if_a_reward_is_down(trainer, self._batches)

    on_test_end = on_validation_end

    def _note_failures(self, module: OnPolicyAlgorithm, samples: list[Sample]) -> None:
        weighted = getattr(module.collector.scorer, "weighted", ())
        down = [name for name in weighted if samples and all(name in sample.score.failures for sample in samples)]
        self._down = {name: [*self._down.get(name, ()), samples[-1].score.failures[name]] for name in down}
        self._batches += 1

    def _stop_if_a_reward_is_down(self, trainer: Trainer, batches: float) -> None:
        """Every rank has all the samples, so all stop together."""
        for name, causes in self._down.items():
            if len(causes) >= batches and "reward_down" not in self.ignore:
                span = f" of {len(causes)} round(s) in a row" if trainer.training else ""
                raise UsageError(
                    f"The reward `{name}` failed on every completion{span}, so the run stops. The last cause: "
                    f"{causes[-1].strip().splitlines()[-1]}. To go on regardless, give the Trainer a `HealthCheck` "
                    "with `ignore: [reward_down]`."
                )

    def _stop_if_tools_are_down(self, trainer: Trainer, groups: list[list[Sample]], rounds: float) -> None:
        """A call that the policy wrote wrongly never ran, and says nothing about the tools."""
        episodes = [sample.turns for group in groups for sample in group if sample.turns]
        if exceptions := [exception for episode in episodes for exception in episode.exceptions]:
            self._tool_failures.append(exceptions)
        failures = [exception.partition("\n") for exceptions in self._tool_failures for exception in exceptions]
        if any(episode.calls > episode.errors for episode in episodes) or len({cause for cause, _, _ in failures}) > 1:
            self._tool_failures = []
        is_down = len(self._tool_failures) >= rounds and len(failures) >= _LEAST_FAILED_CALLS
        if is_down and "tools_down" not in self.ignore:
            cause, _, message = failures[-1]
            raise UsageError(
                f"Every tool call of {len(self._tool_failures)} round(s) in a row failed with {cause}, so the run "
                f"stops. The last one: {printable(message)}\nTools run on threads of their own, where `signal` and a "
                "SQLite connection from another thread do not work. If these errors are the policy's own mistakes, "
                "give the Trainer a `HealthCheck` with `ignore: [tools_down]`."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        latest = {name: float(metrics[name]) for name in _WATCHED if name in metrics}
        self._first_entropy = self._first_entropy or latest.get("policy/entropy")
        self._recent = [*self._recent, latest][-self.rounds :]
        if len(self._recent) < self.rounds:
            return
        means = {name: statistics.fmean(each[name] for each in self._recent if name in each) for name in latest}
        for symptom, message in self._symptoms(on_policy(pl_module), means):
            if symptom not in self._warned and symptom not in self.ignore:
                self._warned.add(symptom)
                rank_zero_warn(f"Over the last {self.rounds} rounds, {message}")

    def _symptoms(self, module: OnPolicyAlgorithm, means: Mapping[str, float]) -> Iterator[tuple[Symptom, str]]:
        unscored, tied, truncated, length, kl, entropy, gap = (means.get(name, float("nan")) for name in _WATCHED)
        if unscored > _NEARLY_ALL and module.needs_reward:
            yield (
                "unscored",
                f"{unscored:.0%} of the completions got no score from any reward, and those teach nothing. Check what "
                "the reward returns, and the ground truth.",
            )
        elif tied > _NEARLY_ALL and module.needs_reward and not module.collector.refill_tries:  # or the collector warns
            yield (
                "tied",
                f"{tied:.0%} of the groups had equal scores, and those teach little. Check the reward and the prompts' "
                "difficulty, or raise `group_size`, `sampling.temperature` or `refill_tries`.",
            )
        if truncated > _NEARLY_ALL and self._must_end:
            yield (
                "truncated",
                f"{truncated:.0%} of the completions ran out of tokens. Raise `sampling.max_new_tokens` (now "
                f"{module.collector.sampling.max_new_tokens}), or end them with `sampling.stop`.",
            )
        if abs(kl) > max(_KL_PER_COMPLETION, _KL_PER_TOKEN * length):
            hold = f"`kl_coef` (now {module.kl_coef:.3g}), set `kl_target`" if module.kl_coef else "`beta`"
            yield (
                "kl",
                f"KL to the reference ran away, to {kl:.0f} nats per completion. Raise {hold}, or lower `lr`.",
            )
        if self._first_entropy and entropy < _ENTROPY_LEFT * self._first_entropy:
            yield (
                "entropy",
                f"entropy collapsed, to {entropy:.2f} nats per token from {self._first_entropy:.2f} at the start, so "
                "the policy has stopped exploring. Lower `lr`, or raise `kl_coef` or `entropy_coef`.",
            )
        if gap > _SAMPLER_GAP and not module.importance_cap:
            yield (
                "sampler_gap",
                f"the sampler's and the learner's log-probs were {gap:.2f} nats per token apart, so training is "
                "off-policy. Set `importance_cap`, raise the Trainer's `precision`, or check the `sampler`.",
            )
