"""Runs a reward function that was written for verl."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lit_rlhf.core.errors import require
from lit_rlhf.rewards.calling import name_of, wait_for
from lit_rlhf.rewards.importing import CallableSpec, resolve
from lit_rlhf.rewards.messages import Content, text_of


class VerlReward:
    """Adapts verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`.

    It may return a number, or a dict with a `score`, whose other entries are logged.

    Args:
        compute_score: The function, plain or async, or its import path.
        reward_kwargs: Further keywords for each call.
    """

    def __init__(self, compute_score: CallableSpec, *, reward_kwargs: dict[str, Any] | None = None) -> None:
        self._fn = resolve(compute_score)
        self._kwargs = reward_kwargs or {}
        self.__name__ = name_of(self._fn)
        parameters = inspect.signature(self._fn).parameters
        self._takes = None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else set(parameters)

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
        def entry(column: Sequence[Any] | None, index: int) -> Any:
            return None if column is None else column[index]

        results = []
        for index, completion in enumerate(completions):
            keywords = {
                "data_source": entry(data_source, index),
                "solution_str": text_of(completion),
                # verl's own column comes first: it may hold a dict or a list of tests, which no extraction keeps.
                "ground_truth": (entry(reward_model, index) or {}).get("ground_truth", entry(ground_truth, index)),
                "extra_info": dict(entry(extra_info, index) or {}),
            }
            taken = {key: value for key, value in keywords.items() if self._takes is None or key in self._takes}
            results.append(self._fn(**taken, **self._kwargs))
        if any(map(inspect.isawaitable, results)):
            results = wait_for(_gather(results))

        reports = [result if isinstance(result, Mapping) else {"score": result} for result in results]
        for report in reports:
            require("score" in report, f"`{self.__name__}` returned a dict without a `score`: {list(report)}.")
        for key in dict.fromkeys(key for report in reports for key in report if key != "score"):
            values = [report.get(key) for report in reports]
            if log_extra:
                log_extra(key, values)
            for value in values:
                if log_metric and isinstance(value, int | float):
                    log_metric(f"reward/{self.__name__}/{key}", value)
        return [report["score"] for report in reports]


async def _gather(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*results)
