"""TextArena's games: an environment for those with one player, and an agent that plays those with two by self-play."""

import random
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lit_rlhf.core.errors import UsageError, extra, require
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.randomness import global_seed
from lit_rlhf.types import Message

if TYPE_CHECKING:
    import aiohttp

SEATS = (0, 1)
_WIN = 1.0
_LOSS = -1.0  # TextArena gives this for an invalid move too.
_LIST_OF_MOVES = re.compile(r"(?:available|valid) (?:moves|actions)(?: are)?:(.*)", re.IGNORECASE)
_MOVE = re.compile(r"\[[^\[\]]+\]")
_LIMIT_CODES = ("context_length_exceeded", "episode_limit")
_HOW_TO_PLAY = (
    "Give a game for one player as `environment_factory=functools.partial(TextArena, game)`, and a game for two as "
    "`agent=TextArena(game)`."
)


class Outcome(dict[str, float]):
    """The score of each seat at which the policy moved, by its role: `player_0` or `player_1`.

    Attributes:
        invalid_moves: How many of the policy's moves the game rejected.
    """

    def __init__(self, scores: Mapping[str, float], invalid_moves: int) -> None:
        super().__init__(scores)
        self.invalid_moves = invalid_moves


class TextArena(Environment):
    """A game of TextArena. With one player it is an environment, and with two an instance is an `agent`.

    As an environment, its outcome is the reward of the last step. As an agent, it has the policy play both seats, each
    with its own conversation, role and score. If a row has the column `random_seat`, a random player takes that seat.

    Args:
        game: The game's id, such as GuessTheNumber-v0 or TicTacToe-v0.
        options: Keywords for `textarena.make`.
    """

    steps_use_global_generators = True  # Every game draws from `random`, so training must not go on beside it.

    def __init__(self, game: str, options: dict[str, Any] | None = None) -> None:
        extra("textarena", "textarena")
        self._game_id = game
        self._options = options or {}

    def reset(self, seed: int) -> str:
        self._match = Match(self._game_id, self._options, players=1, seed=seed)
        self.game = self._match.game
        return self._match.observe()

    def step(self, message: str) -> Step:
        match = self._match
        match.move(message)
        if match.scores is None:
            return Step(match.observe())
        return Step(match.reason, match.scores[0], done=True)

    async def __call__(
        self, base_url: str, api_key: str, model: str, seed: int, random_seat: int | None = None
    ) -> Outcome:
        """Play one game of two players. If a limit on the episode ends it early, every seat of the policy loses."""
        import aiohttp

        require(random_seat in (None, *SEATS), f"`random_seat` must be 0 or 1, or be left out, not {random_seat!r}.")
        match = Match(self._game_id, self._options, players=len(SEATS), seed=seed)
        conversations: dict[int, list[Message]] = {}
        headers = {"Authorization": f"Bearer {api_key}"}
        no_timeout = aiohttp.ClientTimeout()  # The episode has a deadline of its own.
        async with aiohttp.ClientSession(headers=headers, timeout=no_timeout) as session:
            while match.scores is None:
                seat = match.seat
                observation = match.observe()
                if seat == random_seat:
                    match.move_at_random()
                    continue
                messages = conversations.setdefault(seat, [])
                messages.append({"role": "user", "content": observation})
                move = await _ask(session, base_url, f"{model}:{_role(seat)}", messages)
                if move is None:
                    break
                messages.append({"role": "assistant", "content": move})
                match.move(move)
        # A draw for an unfinished game would reward a losing player for using up the episode's tokens.
        scores = match.scores or dict.fromkeys(SEATS, _LOSS)
        return Outcome({_role(seat): float(scores[seat]) for seat in sorted(conversations)}, match.invalid_moves)


def _role(seat: int) -> str:
    return f"player_{seat}"


async def _ask(session: "aiohttp.ClientSession", base_url: str, model: str, messages: list[Message]) -> str | None:
    """Return the model's reply, or None if the conversation or the episode has reached a limit."""
    async with session.post(f"{base_url}/chat/completions", json={"model": model, "messages": messages}) as response:
        body = await response.json()
    if response.ok:
        return body["choices"][0]["message"]["content"] or ""
    if body["error"].get("code") in _LIMIT_CODES:
        return None
    raise RuntimeError(f"The request for a move was refused: {body['error']['message']}")


class Match:
    """One game in progress. Its chance events follow from `seed`, and leave the global generators as they were.

    Attributes:
        game: TextArena's own environment.
        scores: Each seat's score, or None until the game has ended.
        reason: Why the game ended.
        invalid_moves: How many moves the game has rejected.
    """

    def __init__(self, game: str, options: Mapping[str, Any], *, players: int, seed: int) -> None:
        self._library = extra("textarena", "textarena")
        self._game_id = game
        self._players = players
        self._seed = seed
        self._moves = 0
        self._listed_moves: list[str] = []
        self.scores: Mapping[int, float] | None = None
        self.reason = ""
        self.invalid_moves = 0
        with global_seed(seed):
            self.game = self._library.make(game, **options)
            try:
                self.game.reset(num_players=players, seed=seed)
            except (AssertionError, ValueError) as error:
                if "player" not in str(error).lower():
                    raise
                raise UsageError(f"{game} cannot be played by {players}: {error}. {_HOW_TO_PLAY}") from None
        require(self.game.state.num_players == players, f"{game} cannot be played by {players}. {_HOW_TO_PLAY}")

    @property
    def seat(self) -> int:
        """The seat whose turn it is."""
        return self.game.state.current_player_id

    def observe(self) -> str:
        """Return what the seat whose turn it is has been told since its last move.

        This reads the game's state, because TextArena's own observations repeat the history that the episode holds.
        """
        kinds = self._library.ObservationType
        texts = []
        self._listed_moves = []
        for sender, text, kind in self.game.state.get_current_player_observation():
            if not isinstance(text, str):  # Some games log a move with its arguments swapped.
                continue
            if kind != kinds.PLAYER_ACTION:
                texts.append(text)
                if kind != kinds.PROMPT and sender == self._library.GAME_ID:
                    for listing in _LIST_OF_MOVES.findall(text):
                        self._listed_moves = _MOVE.findall(listing)
            elif self._players > 1 and sender != self.seat and self._shows_opponents_text():
                texts.append(f"[Player {sender}] {text}")
        return "\n".join(texts)

    def _shows_opponents_text(self) -> bool:
        """Return whether a player reads what the other wrote. A board game's `-train` version hides that."""
        wrappers = self._library.wrappers
        hiding = (
            wrappers.GameBoardObservationWrapper,
            wrappers.GameMessagesObservationWrapper,
            wrappers.GameMessagesAndCurrentBoardObservationWrapper,
        )
        return not (isinstance(self.game, self._library.Wrapper) and self.game.is_wrapped_with(hiding))

    def move(self, text: str) -> None:
        """Play `text` for the seat whose turn it is. A move that the game cannot parse loses it."""
        seat = self.seat
        self._moves += 1
        try:
            with global_seed(derive_seed(self._seed, self._moves)):
                is_over, _ = self.game.step(text)
        except (ValueError, IndexError, KeyError, ArithmeticError) as error:  # Some games parse a move unchecked.
            self.invalid_moves += 1
            self.scores = dict.fromkeys(range(self._players), _WIN) | {seat: _LOSS}
            self.reason = f"Invalid Move: {type(error).__name__}: {error}"
            return
        if is_over:
            self._close(seat)
        elif getattr(self.game.state, "error_count", 0):  # The game rejected the move, and allows another try.
            self.invalid_moves += 1

    def _close(self, last_seat: int) -> None:
        scores, players = self.game.close()
        require(scores, f"{self._game_id} ended without a score.")
        self.scores = scores
        self.reason = players[last_seat].get("reason") or ""
        if players[last_seat].get("invalid_move"):
            self.invalid_moves += 1
            if isinstance(scores[last_seat], str):  # Some games swap the reason and the score.
                self.reason = f"Invalid Move: {scores[last_seat]}"
                self.scores = scores | {last_seat: 0.0}

    def move_at_random(self) -> str:
        """Play one of the moves that the game listed in the last observation, each as likely, and return it."""
        advice = "A random player needs a game that lists the legal moves in each turn, as TicTacToe-v0 does."
        require(self._listed_moves, f"{self._game_id} lists no moves. {advice}")
        move = random.Random(derive_seed(self._seed, self._moves, "random player")).choice(self._listed_moves)
        invalid_before = self.invalid_moves
        self.move(move)
        require(self.invalid_moves == invalid_before, f"{self._game_id} listed {move}, and then rejected it. {advice}")
        return move
