"""An environment for TextArena's single-player games."""

from typing import Any

from lit_rlhf.core.errors import extra
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.randomness import global_seed

_INVALID_MOVE_REWARD = -1.0  # This is TextArena's own default.


class TextArena(Environment):
    """A single-player game, whose outcome is the reward of the last step.

    Args:
        game: The game's id, such as GuessTheNumber-v0.
        options: Keywords for `textarena.make`.
    """

    steps_use_global_generators = True  # Every game draws from `random`, so training must not go on beside it.

    def __init__(self, game: str, options: dict[str, Any] | None = None) -> None:
        self._library = extra("textarena", "textarena")
        self._game_id = game
        self._options = options or {}

    def reset(self, seed: int) -> str:
        self._seed = seed
        self._steps = 0
        with global_seed(seed):  # Every game draws from `random`.
            self.game = self._library.make(self._game_id, **self._options)
            self.game.reset(num_players=1, seed=seed)
        return self._new_observations()

    def step(self, message: str) -> Step:
        self._steps += 1
        try:
            with global_seed(derive_seed(self._seed, self._steps)):
                done, _ = self.game.step(message)
        except (ValueError, IndexError, KeyError, ArithmeticError) as error:  # Some games parse a move unchecked.
            return Step(f"Invalid Move: {type(error).__name__}: {error}", _INVALID_MOVE_REWARD, done=True)
        if not done:
            return Step(self._new_observations())
        return self._final_step()

    def _final_step(self) -> Step:
        """Close the game, and return its outcome."""
        rewards, players = self.game.close()
        reward = rewards[0]
        player = players[0]
        if player.get("invalid_move") and isinstance(reward, str):  # Some games swap the reason and the reward.
            return Step(f"Invalid Move: {reward}", 0.0, done=True)
        return Step(player.get("reason") or "", reward, done=True)

    def _new_observations(self) -> str:
        """Return what the game has said since the player's last move.

        This reads the game's state, because TextArena's own observations repeat the history that the episode holds.
        """
        player_action = self._library.ObservationType.PLAYER_ACTION
        texts = []
        for _, text, observation_type in self.game.state.get_current_player_observation():
            # Some games log the player's move with its arguments swapped, so that a number stands for the text.
            if observation_type != player_action and isinstance(text, str):
                texts.append(text)
        return "\n".join(texts)
