"""Runs a reward function that was written for verl."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lit_rlhf.core.concurrency import wait_for
from lit_rlhf.core.errors import require
from lit_rlhf.rewards.calling import Content, name_of, text_of
from lit_rlhf.rewards.importing import CallableSpec, resolve


class VerlReward:
    """Adapts verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`.

    The function may return a number, or a dict with a `score`, whose other entries are logged.

    Args:
        compute_score: The function, plain or async, or its import path.
        reward_kwargs: Further keywords for each call.
    """

    def __init__(self, compute_score: CallableSpec, *, reward_kwargs: dict[str, Any] | None = None) -> None:
        self._fn = resolve(compute_score)
        self._kwargs = reward_kwargs or {}
        self.__name__ = name_of(self._fn)
        self._accepted_keywords = _accepted_keywords(self._fn)

    def __call__(
        self,
        *,
        completions: Sequence[Content],
        ground_truth: Sequence[Any] | None = None,
        reward_model: Sequence[Any] | None = None,
        data_source: Sequence[Any] | None = None,
        extra_info: Sequence[Any] | None = None,
        log_metric: Callable | None = None,
        log_extra: Callable | None = None,
        **_: object,
    ) -> list[Any]:
        results = []
        for row, completion in enumerate(completions):
            # verl's own column comes first: it may hold a dict or a list of tests, which answer extraction would lose.
            verl_cell = _cell(reward_model, row) or {}
            result = self._compute_score(
                data_source=_cell(data_source, row),
                solution_str=text_of(completion),
                ground_truth=verl_cell.get("ground_truth", _cell(ground_truth, row)),
                extra_info=dict(_cell(extra_info, row) or {}),
            )
            results.append(result)
        if any(inspect.isawaitable(result) for result in results):
            results = wait_for(_gather(results))

        reports = [self._as_report(result) for result in results]
        self._log_other_entries(reports, log_metric, log_extra)
        return [report["score"] for report in reports]

    def _compute_score(self, **keywords: object) -> Any:
        """Call the function with those keywords that it takes."""
        if self._accepted_keywords is not None:
            keywords = {name: value for name, value in keywords.items() if name in self._accepted_keywords}
        return self._fn(**keywords, **self._kwargs)

    def _as_report(self, result: object) -> Mapping[str, Any]:
        """Return what the function returned as a dict with a `score`."""
        if not isinstance(result, Mapping):
            return {"score": result}
        require("score" in result, f"`{self.__name__}` returned a dict without a `score`: {list(result)}.")
        return result

    def _log_other_entries(
        self, reports: list[Mapping[str, Any]], log_metric: Callable | None, log_extra: Callable | None
    ) -> None:
        """Log each entry beside `score` as a column of the samples, and its numbers as a metric too."""
        keys: list[str] = []
        for report in reports:
            keys += [key for key in report if key != "score" and key not in keys]
        for key in keys:
            values = [report.get(key) for report in reports]
            if log_extra:
                log_extra(key, values)
            for value in values:
                if log_metric and isinstance(value, int | float):
                    log_metric(f"reward/{self.__name__}/{key}", value)


def _accepted_keywords(function: Callable) -> set[str] | None:
    """Return the names of a function's parameters, or None if it takes any keyword."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return set(parameters)


def _cell(column: Sequence[Any] | None, row: int) -> Any:
    """Return a row's value in a column that the data may lack."""
    return None if column is None else column[row]


async def _gather(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*results)
