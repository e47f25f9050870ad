"""Resets a rollout's environments, so that each task follows from its seed, and as many as possible run together.

A `reset` may draw from the global random generators. It then runs alone, with those generators seeded. The Trainer's
thread waits meanwhile, and the generators are put back afterwards, so the training run's own draws do not change.
"""

from collections.abc import Sequence

from lit_rlhf.core.concurrency import run_together
from lit_rlhf.core.errors import require
from lit_rlhf.environments.randomness import seeded_globals
from lit_rlhf.rollout.episode import MultiTurnRunner


async def reset_environments(runners: Sequence[MultiTurnRunner]) -> None:
    by_task: dict[str, list[MultiTurnRunner]] = {}
    for runner in runners:
        if runner.session.task.factory:
            by_task.setdefault(runner.session.task.name, []).append(runner)

    remaining: list[MultiTurnRunner] = []
    for runners_of_task in by_task.values():
        remaining += await _reset_until_safe(runners_of_task)
    if remaining:
        await _reset_together(remaining)

    environments = [runner.session.environment for runner in runners if runner.session.environment is not None]
    require(
        len(set(map(id, environments))) == len(environments),
        "`environment_factory` must make a new instance each time it is called.",
    )


async def _reset_until_safe(runners: list[MultiTurnRunner]) -> list[MultiTurnRunner]:
    """Reset one at a time, until a `reset` shows that it needs only its `seed`. Return the runners that are left."""
    needs_globals = not runners[0].session.task.takes_seed
    for index, runner in enumerate(runners):
        needs_globals |= await _reset_alone(runner)
        is_safe = runner.was_reset and not needs_globals
        if is_safe or runner.session.has_timed_out:  # If they all hang, they had better hang at the same time.
            return runners[index + 1 :]
    return []


async def _reset_together(runners: list[MultiTurnRunner]) -> None:
    with seeded_globals(runners[0].task_seed) as were_used:
        await run_together(runner.reset() for runner in runners)
        have_raced = were_used()
    if have_raced:  # Their tasks may depend on which of them drew first.
        await run_together(runner.session.close() for runner in runners)
        for runner in runners:
            await _reset_alone(runner)


async def _reset_alone(runner: MultiTurnRunner) -> bool:
    """Return whether the `reset` drew from a global generator."""
    with seeded_globals(runner.task_seed) as were_used:
        await runner.reset()
        return were_used()
