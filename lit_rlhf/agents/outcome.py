"""What an agent's result means for the score: it may be the score, hold one for each role, or be missing at a limit."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import fmean
from typing import Any, TypedDict

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.text import without_addresses
from lit_rlhf.environments.command import AgentCommand
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.types import Sample

_LARGEST_SCORE = 1e30
_ROLE_TERM = "score of the role"  # Beside the rewards, gdpo standardises this as one more term.
_RESULT_CHARACTERS = 2000  # Logs keep this much of a result that is no text.
_READS_TEXT = {"completions", "completion_texts", "completion_answers", "completion_reasonings"}


@dataclass(frozen=True, kw_only=True)
class AgentOutcome:
    """How an agent's episode ended.

    Attributes:
        result: What the agent returned, or None if it did not.
        is_output: Whether the result is a command's output, whose last line may be a score.
        roles: The roles that its calls named.
        is_at_limit: Whether the policy ran into a limit, or made the agent's framework give up.
    """

    result: object
    is_output: bool
    roles: set[str]
    branches: int
    is_at_limit: bool

    def own_score(self) -> float | None:
        """Return the score of a run without a reward. For scores by role, it is their mean."""
        by_role = self._by_role()
        if by_role:
            return _mean(by_role)
        if self._lacks_score_at_limit():
            return 0.0  # `_with_missing_report` may lower it, once the other episodes' scores are known.
        if self.is_output:
            return self._as_score(AgentCommand.score_in(str(self.result)))
        return self._as_score(self.result)

    def added_to(self, sample: Sample, scorer: Scorer) -> Sample:
        """Return a scored sample with each role's total: the rewards' total plus the role's own score."""
        score = sample.score
        total = score.total
        if total is None:
            return sample
        assert sample.turns is not None
        require(
            score.per_token is None or not sample.earlier_sequences,
            "A reward gave a score for each token, but the agent's episode has several branches or roles. Return one "
            "number for each episode.",
        )
        by_role = self._by_role()
        reported = [own for own in by_role.values() if not math.isnan(own)]
        if scorer.agent_term:
            reported.append(total)
            score = replace(score, by_role=by_role)
        elif by_role:
            totals = {role: total + own for role, own in by_role.items()}
            score = replace(score, total=total + (_mean(by_role) or 0.0), by_role=totals)
        if self.roles and (by_role or self._lacks_score_at_limit()):
            name = scorer.agent_term or _ROLE_TERM
            unnamed = _mean(by_role) or 0.0
            terms = {role: {name: by_role.get(role, unnamed)} for role in ["", *sorted(self.roles)]}
            score = replace(score, terms_by_role=terms)
        turns = replace(
            sample.turns, lowest_score=min(reported, default=None), lacks_score=self._lacks_score_at_limit()
        )
        return replace(sample, score=score, turns=turns)

    def require_one_completion(self, scorer: Scorer) -> None:
        """Refuse a reward that reads only the completion, if nothing says which branch holds the answer."""
        if self.branches < 2 or isinstance(self.result, str) or self.is_at_limit or self._by_role():
            return
        for name, reward in scorer.weighted.items():
            require(
                not _reads_only_the_text(reward),
                f"The reward `{name}` reads the completion, but an episode has {self.branches} branches, and the agent "
                "did not return which reply is its answer. Return the answer as text, or have the reward read "
                "`agent_results`.",
            )

    def _reported(self) -> object:
        """Return the part of the result that may be a score."""
        if not self.is_output:
            return self.result
        with suppress(UsageError):
            return AgentCommand.score_in(str(self.result))
        return None

    def _lacks_score_at_limit(self) -> bool:
        return self.is_at_limit and not self._by_role() and not _is_number(self._reported())

    def _by_role(self) -> dict[str, float]:
        """Return the result if it maps the roles that have played to numbers, with NaN for None."""
        reported = self._reported()
        if not isinstance(reported, Mapping) or self.roles.isdisjoint(reported):
            return {}
        if not all(reported[role] is None or _is_number(reported[role]) for role in self.roles.intersection(reported)):
            return {}
        missing = sorted(self.roles.difference(reported))
        require(
            not missing,
            f"The agent returned scores by role, but none for {', '.join(missing)}, which called the model too. Give "
            "every role a score, or None if it is not to be trained.",
        )
        scores = {}
        for role, value in reported.items():
            require(isinstance(role, str), f"The agent returned scores by role, but {role!r:.80} names no role.")
            score = self._as_score(value)
            scores[role] = math.nan if score is None else score
        return scores

    def _as_score(self, value: Any) -> float | None:
        if value is None:
            return None
        require(
            not isinstance(value, Mapping) or self.roles,
            f"The agent returned {described(value):.200}, but no call named a role. Name one as in "
            '`model=f"{model}:judge"`. Or return a number, or give a `reward` that reads `agent_results`.',
        )
        require(
            _is_number(value),
            f"The agent returned {described(self._reported()):.200}, which is no score. Return a number, or give a "
            "`reward` that reads `agent_results`. Scores by role are a mapping that holds only numbers, and the calls "
            'of a role name it, as in `model=f"{model}:judge"`.',
        )
        score = float(value)
        require(not abs(score) > _LARGEST_SCORE, f"The agent returned the score {score}. Return a finite one, or None.")
        return score


def _reads_only_the_text(reward: Reward) -> bool:
    named = set(reward.keywords.named)
    return "agent_results" not in named and not named.isdisjoint(_READS_TEXT)


class Reports(TypedDict):
    """What a run's agent has reported so far. It decides the score of an episode that was stopped before its report."""

    lowest: float  # The lowest score, or 0 if there was none below that.
    has_finished: bool  # Whether any episode has got as far as its report.
    is_role_scored: dict[str, bool]  # It is false for a role that has only ever got None.
    worst_terms: dict[str, float]  # The worst score that each reward of the text has given to an answer.


def no_reports() -> Reports:
    return Reports(lowest=0.0, has_finished=False, is_role_scored={}, worst_terms={})


def with_stopped_episodes_scored(
    groups: list[list[Sample]], scorer: Scorer, earlier: Reports
) -> tuple[list[list[Sample]], Reports]:
    """Return the groups with scores by which running into a limit does not pay, and the agent's reports until now."""
    samples = list(chain.from_iterable(groups))
    own_worst = _worst_terms(_terms_of_answers(samples), scorer)
    reports = _with_reports_of(samples, earlier)
    reports["worst_terms"] = _worst_terms([earlier["worst_terms"], own_worst], scorer)
    worst_of_round = reports["worst_terms"] | own_worst
    scored = []
    for group in groups:
        worst = worst_of_round | _worst_terms(_terms_of_answers(group), scorer)
        capped = [_no_better_than(worst, sample, scorer) for sample in group]
        scored.append([_with_missing_report(sample, reports, scorer.agent_term) for sample in capped])
    return scored, reports


def scored_together(
    parts: list[list[list[Sample]]], scorer: Scorer, earlier: Reports
) -> tuple[list[list[list[Sample]]], Reports]:
    """Call `with_stopped_episodes_scored` once for several lists of groups, such as the batches of a validation."""
    scored, reports = with_stopped_episodes_scored(list(chain.from_iterable(parts)), scorer, earlier)
    remaining = iter(scored)
    return [list(islice(remaining, len(part))) for part in parts], reports


def with_held_out_scores(
    batches: list[list[list[Sample]]], scorer: Scorer, earlier: Reports
) -> list[list[list[Sample]]]:
    """Return all the batches of a validation or a test, with scores for the stopped episodes.

    Where neither they nor the run have an answer that bounds such a score, it is minus infinity. Any number might be
    above what answers get later, and this checkpoint would then be taken for the best.
    """
    batches, reports = scored_together(batches, scorer, earlier)
    unbounded = {}
    for name, reward in scorer.weighted.items():
        fails_empty_text = reward.weight > 0 and getattr(reward.fn, "fails_empty_text", False)
        if _reads_only_the_text(reward) and name not in reports["worst_terms"] and not fails_empty_text:
            unbounded[name] = -math.copysign(math.inf, reward.weight)

    def below_any_answer(sample: Sample) -> Sample:
        sample = _no_better_than(unbounded, sample, scorer)
        may_lack_scores_by_role = sample.score.terms_by_role and _lacks_answer(sample)
        if reports["has_finished"] or not (scorer.agent_term or may_lack_scores_by_role):
            return sample
        return _with_missing_report(sample, reports | {"lowest": -math.inf}, scorer.agent_term)

    return [[list(map(below_any_answer, group)) for group in groups] for groups in batches]


def _lacks_answer(sample: Sample) -> bool:
    """Return whether a limit has left the rewards an empty text."""
    return sample.turns is not None and sample.turns.lacks_score and not sample.text


def _terms_of_answers(samples: list[Sample]) -> list[dict[str, float | None]]:
    return [sample.score.terms for sample in samples if not _lacks_answer(sample)]


def _worst_terms(answers: Sequence[Mapping[str, float | None]], scorer: Scorer) -> dict[str, float]:
    """Return the worst score that each reward of the text has given to these answers."""
    worst = {}
    for name, reward in scorer.weighted.items():
        terms = [term for answer in answers if (term := answer.get(name)) is not None]
        if terms and _reads_only_the_text(reward):
            worst[name] = min(terms) if reward.weight > 0 else max(terms)
    return worst


def _no_better_than(worst: Mapping[str, float], sample: Sample, scorer: Scorer) -> Sample:
    """Cap the terms of an episode without an answer, since a reward model may rate an empty text above a poor one."""
    total = sample.score.total
    if total is None or not _lacks_answer(sample):
        return sample
    terms = dict(sample.score.terms)
    for name, cap in worst.items():
        own = terms[name]
        if own is None:
            continue
        gain = scorer.by_name[name].weight * (own - cap)
        if gain > 0:
            total -= gain
            terms[name] = cap
    return replace(sample, score=replace(sample.score, total=total, terms=terms))


def _with_reports_of(samples: list[Sample], earlier: Reports) -> Reports:
    """Return the earlier reports together with those of these episodes."""
    lowest = earlier["lowest"]
    has_finished = earlier["has_finished"]
    is_role_scored = dict(earlier["is_role_scored"])
    for sample in samples:
        assert sample.turns is not None
        lowest = min(lowest, sample.turns.lowest_score or 0.0)
        if sample.score.total is not None and not sample.turns.lacks_score:
            has_finished = True
        for role, score in sample.score.by_role.items():
            is_role_scored[role] = is_role_scored.get(role, False) or not math.isnan(score)
    return earlier | {"lowest": lowest, "has_finished": has_finished, "is_role_scored": is_role_scored}


def _with_missing_report(sample: Sample, reports: Reports, own_term: str | None) -> Sample:
    """Give an episode that was stopped before the agent's report the lowest score, except in roles that get none.

    With a score of 0, a policy that is about to get a negative score would gain by running into a limit.
    """
    score = sample.score
    if score.total is None or not (sample.turns and sample.turns.lacks_score):
        return sample
    lowest = reports["lowest"]
    terms = score.terms
    if own_term is not None:
        terms = terms | {own_term: lowest}
    terms_by_role = {role: dict.fromkeys(own, lowest) for role, own in score.terms_by_role.items()}
    total = score.total - (sample.turns.lowest_score or 0.0) + lowest  # This replaces what an earlier call gave it.
    by_role = {}
    for role, is_scored in reports["is_role_scored"].items():
        if not is_scored:
            by_role[role] = math.nan
        elif role and role in terms_by_role:  # It has played in this episode.
            by_role[role] = total
    score = replace(score, total=total, terms=terms, by_role=by_role, terms_by_role=terms_by_role)
    return replace(sample, score=score, turns=replace(sample.turns, lowest_score=lowest))


def described(result: object) -> str:
    """Return a result for the logs, without secrets, and without the addresses of objects, which vary."""
    with suppress(Exception):
        text = without_secrets(repr(result)[:_RESULT_CHARACTERS])
        return without_addresses(text).encode(errors="replace").decode()
    return type(result).__name__


def _is_number(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # An array or a huge integer raises these.
        return hasattr(value, "__float__") and isinstance(float(value), float)
    return False


def _mean(scores: Mapping[str, float]) -> float | None:
    numbers = [score for score in scores.values() if not math.isnan(score)]
    if not numbers:
        return None
    return fmean(numbers)
