"""For self-play in TextArena: games against a random player, their metrics, and random games for a warm start."""

import statistics
from collections.abc import Sequence
from typing import Any

from lit_rlhf.core.errors import require_choice, require_count
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.textarena import SEATS, Match, Outcome
from lit_rlhf.tasks.rows import SPLITS, Rows, Split
from lit_rlhf.types import Message

_SEEDS = 2**31  # Some games pass their seed to NumPy.


class AgainstRandom(Rows[dict[str, int]]):
    """Rows for `agent=TextArena(...)`, in which a random player takes each of the two seats in turn.

    Args:
        split: train, validation or test. Each has its own seeds for the game and the random player.
        size: The number of games.
    """

    def __init__(self, split: Split = "validation", *, size: int = 256) -> None:
        require_choice("split", split, SPLITS)
        require_count("size", size)
        self._rows = [
            {"random_seat": index % len(SEATS), "seed": derive_seed(split, index) % _SEEDS} for index in range(size)
        ]


def games_won(agent_results: Sequence[Outcome | None]) -> list[float]:
    """Score the share of the policy's seats that won. Against a random player, that is 1 or 0. A stopped game is 0."""
    return [statistics.fmean(score > 0 for score in outcome.values()) if outcome else 0.0 for outcome in agent_results]


def invalid_moves(agent_results: Sequence[Outcome | None]) -> list[float | None]:
    """Count the policy's moves that the game rejected. A game that was stopped has no count."""
    return [None if outcome is None else float(outcome.invalid_moves) for outcome in agent_results]


class RandomGames(Rows[dict[str, Any]]):
    """Games between two random players, for SFT. They teach a model the legal moves, and no strategy.

    Args:
        game: The id of a TextArena game for two, which lists the legal moves in each turn.
        options: Keywords for `textarena.make`.
        size: The number of rows. Each is the conversation of one seat.
        seed: Chooses the games.
    """

    def __init__(
        self, game: str = "TicTacToe-v0", options: dict[str, Any] | None = None, *, size: int = 4096, seed: int = 0
    ) -> None:
        require_count("size", size)
        self._rows = []
        while len(self._rows) < size:
            game_seed = derive_seed(seed, "random games", len(self._rows)) % _SEEDS
            match = Match(game, options or {}, players=len(SEATS), seed=game_seed)
            conversations: dict[int, list[Message]] = {}
            while match.scores is None:
                messages = conversations.setdefault(match.seat, [])
                messages.append({"role": "user", "content": match.observe()})
                messages.append({"role": "assistant", "content": match.move_at_random()})
            self._rows += [{"messages": messages} for messages in conversations.values()]
        del self._rows[size:]
