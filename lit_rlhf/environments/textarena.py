"""TextArena's single-player games."""

from typing import Any

from lit_rlhf.core.errors import extra
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.randomness import global_seed

_INVALID_MOVE = -1.0  # TextArena's own default


class TextArena(Environment):
    """A single-player game, whose outcome is the reward of the last step.

    Args:
        game: Its id, such as GuessTheNumber-v0.
        options: For `textarena.make`.
    """

    def __init__(self, game: str, options: dict[str, Any] | None = None) -> None:
        self._library = extra("textarena", "textarena")
        self._id, self._options = game, options or {}

    def reset(self, seed: int) -> str:
        self._seed, self._steps = seed, 0
        with global_seed(seed):  # every game draws from `random`
            self.game = self._library.make(self._id, **self._options)
            self.game.reset(num_players=1, seed=seed)
        return self._news()

    def step(self, message: str) -> Step:
        self._steps += 1
        try:
            with global_seed(derive_seed(self._seed, self._steps)):
                done, _ = self.game.step(message)
        except (ValueError, IndexError, KeyError, ArithmeticError) as error:  # some games parse a move unchecked
            return Step(f"Invalid Move: {type(error).__name__}: {error}", _INVALID_MOVE, done=True)
        if not done:
            return Step(self._news())
        rewards, players = self.game.close()
        if players[0].get("invalid_move") and isinstance(rewards[0], str):  # some games swap the reason and the reward
            return Step(f"Invalid Move: {rewards[0]}", 0.0, done=True)
        return Step(players[0].get("reason") or "", rewards[0], done=True)

    def _news(self) -> str:
        """From the state: the game's wrappers would repeat the history, which the episode already holds."""
        own = self._library.ObservationType.PLAYER_ACTION
        news = self.game.state.get_current_player_observation()
        # Some games log the player's move with its arguments swapped, so that a number stands for the text.
        return "\n".join(text for _, text, kind in news if kind != own and isinstance(text, str))
