"""A guessing game with "higher" and "lower", small enough for a new model to learn."""

import functools
import random
from typing import Any

from lit_rlhf.core.errors import require_choice, require_count, require_number
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.tasks.rows import SPLITS, Rows, Split

_NUMBERS, _GUESSES = 10, 4  # so that halving the range always wins
_LOWS = range(1000, 10_000, _NUMBERS)


@functools.cache
def _tasks(split: Split) -> list[dict[str, int]]:
    """Each range belongs to one split, with all its secrets."""
    require_choice("split", split, SPLITS)
    lows = [low for low in _LOWS if {0: "validation", 1: "test"}.get(derive_seed(low) % 20, "train") == split]
    return [{"low": low, "secret": secret} for low in lows for secret in range(low, low + _NUMBERS)]


class GuessingGame(Environment):
    """Four guesses at one of ten numbers. A win scores 1. Without a row, the seed picks a task of the train split."""

    def reset(self, seed: int, low: int | None = None, secret: int | None = None) -> str:
        if low is None or secret is None:
            low, secret = random.Random(seed).choice(_tasks("train")).values()
        self.low, self.secret, self.guesses = low, secret, 0
        return f"Guess {low} to {low + _NUMBERS - 1}."

    def step(self, message: str) -> Step:
        self.guesses += 1
        if message == str(self.secret):
            return Step("right", reward=1.0, done=True)
        is_number = message.isdecimal() and len(message) < 10
        hint = "a number" if not is_number else "higher" if int(message) < self.secret else "lower"
        return Step(hint, done=self.guesses == _GUESSES)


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
        size: Games, on tasks of the train split.
        careless: The share of guesses that ignore the hints.
        seed: Chooses the games.
    """

    def __init__(self, *, size: int = 20_000, careless: float = 0.6, seed: int = 0) -> None:
        require_count("size", size)
        require_number("careless", careless, at_most=1)
        chance = random.Random(derive_seed(seed, "guessing"))
        self._rows = [{"messages": _played(chance, careless)} for _ in range(size)]


def _played(chance: random.Random, careless: float) -> list[dict[str, str]]:
    game, turns = GuessingGame(), []
    step = Step(game.reset(chance.getrandbits(31)))
    left = whole = list(range(game.low, game.low + _NUMBERS))
    while not step.done:
        guess = chance.choice(whole if chance.random() < careless else left)
        turns += [{"role": "user", "content": step.reply}, {"role": "assistant", "content": str(guess)}]
        step = game.step(str(guess))
        left = [number for number in left if (number > guess if step.reply == "higher" else number < guess)]
    return turns
