"""A guessing game with "higher" and "lower", small enough for a new model to learn."""

import functools
import random
from typing import Any

from lit_rlhf.core.errors import require_choice, require_count, require_number
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.tasks.rows import SPLITS, Rows, Split, split_of

_RANGE_SIZE = 10
_MAX_GUESSES = 4  # That is just enough for halving the range to win every game.
_RANGE_STARTS = range(1000, 10_000, _RANGE_SIZE)


class GuessingGame(Environment):
    """Four guesses at one of ten numbers. A win scores 1. Without a row, the seed picks a task of the train split."""

    def reset(self, seed: int, low: int | None = None, secret: int | None = None) -> str:
        if low is None or secret is None:
            task = random.Random(seed).choice(_tasks("train"))
            low = task["low"]
            secret = task["secret"]
        self.low = low
        self.secret = secret
        self.guesses = 0
        return f"Guess {low} to {low + _RANGE_SIZE - 1}."

    def step(self, message: str) -> Step:
        self.guesses += 1
        if message == str(self.secret):
            return Step("right", reward=1.0, done=True)
        is_number = message.isdecimal() and len(message) < 10
        if not is_number:
            hint = "a number"
        elif int(message) < self.secret:
            hint = "higher"
        else:
            hint = "lower"
        return Step(hint, done=self.guesses == _MAX_GUESSES)


class GuessingTasks(Rows[dict[str, int]]):
    """Every task of a split, as rows for `GuessingGame`.

    Args:
        split: train, validation or test. No two share a range.
    """

    def __init__(self, split: Split = "validation") -> None:
        self._rows = _tasks(split)


class GuessingDialogues(Rows[dict[str, Any]]):
    """Games of a careless player, for SFT. It picks at random among the numbers that the hints have left.

    Args:
        size: The number of games. They are played on tasks of the train split.
        careless: The fraction of guesses that ignore the hints.
        seed: Chooses the games.
    """

    def __init__(self, *, size: int = 20_000, careless: float = 0.6, seed: int = 0) -> None:
        require_count("size", size)
        require_number("careless", careless, at_most=1)
        rng = random.Random(derive_seed(seed, "guessing"))
        self._rows = [{"messages": _play_game(rng, careless)} for _ in range(size)]


@functools.cache
def _tasks(split: Split) -> list[dict[str, int]]:
    """Return every task of a split. Each range belongs to one split, with all its secrets."""
    require_choice("split", split, SPLITS)
    tasks = []
    for low in _RANGE_STARTS:
        if split_of(derive_seed(low), one_in=20) == split:
            tasks += [{"low": low, "secret": secret} for secret in range(low, low + _RANGE_SIZE)]
    return tasks


def _play_game(rng: random.Random, careless: float) -> list[dict[str, str]]:
    """Return the messages of one game of the careless player."""
    game = GuessingGame()
    step = Step(game.reset(rng.getrandbits(31)))
    all_numbers = list(range(game.low, game.low + _RANGE_SIZE))
    still_possible = all_numbers
    messages = []
    while not step.done:
        ignores_hints = rng.random() < careless
        guess = rng.choice(all_numbers if ignores_hints else still_possible)
        messages.append({"role": "user", "content": step.reply})
        messages.append({"role": "assistant", "content": str(guess)})
        step = game.step(str(guess))
        if step.reply == "higher":
            still_possible = [number for number in still_possible if number > guess]
        else:
            still_possible = [number for number in still_possible if number < guess]
    return messages
