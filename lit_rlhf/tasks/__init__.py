"""Built-in prompts, rewards, tools and environments. Only `RatedReviews` needs a download."""

from lit_rlhf.tasks.arithmetic import Arithmetic
from lit_rlhf.tasks.dates import Dates, exact_match
from lit_rlhf.tasks.guessing import GuessingDialogues, GuessingGame, GuessingTasks
from lit_rlhf.tasks.list_functions import ListFunctions
from lit_rlhf.tasks.notes import ChattyMessages, number_in_note, right_number
from lit_rlhf.tasks.products import CalculatorDialogues, calculator
from lit_rlhf.tasks.reviews import RatedReviews, ReviewOpenings
from lit_rlhf.tasks.scratch import new_model
from lit_rlhf.tasks.self_play import AgainstRandom, RandomGames, games_won, invalid_moves
from lit_rlhf.tasks.shapes import Shapes
from lit_rlhf.tasks.words import word_reward

__all__ = [
    "AgainstRandom",
    "Arithmetic",
    "CalculatorDialogues",
    "ChattyMessages",
    "Dates",
    "GuessingDialogues",
    "GuessingGame",
    "GuessingTasks",
    "ListFunctions",
    "RandomGames",
    "RatedReviews",
    "ReviewOpenings",
    "Shapes",
    "calculator",
    "exact_match",
    "games_won",
    "invalid_moves",
    "new_model",
    "number_in_note",
    "right_number",
    "word_reward",
]
