"""Chatty messages with two numbers, of which one is asked for, and rewards for an agent that takes notes."""

import random
import re
from collections.abc import Mapping, Sequence

from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.tasks.rows import Rows, Split, draw_items

_NUMBER_PAIRS = [(room, bus) for room in range(10, 100) for bus in range(10, 100) if room != bus]
_ROOM_FACTS = ("We meet in room {}.", "Come to room {}.", "I booked room {}.")
_BUS_FACTS = ("Take bus {}.", "Bus {} stops here.", "You need bus {}.")
_SMALL_TALK_PER_MESSAGE = 3
_SMALL_TALK = {
    "train": (
        "The weather is lovely today.",
        "I hope you are well.",
        "My train was late again.",
        "Thanks for the flowers.",
        "The kids say hello.",
        "I started a new book.",
        "Our cat is asleep.",
        "It rained all night.",
        "Anna baked a cake.",
        "Work has been busy.",
        "I miss the summer.",
        "Sorry for the slow reply.",
    ),
    "validation": (
        "The garden looks great.",
        "Tom has a cold.",
        "I lost my umbrella.",
        "What a long week!",
        "We painted the kitchen.",
        "The coffee here is awful.",
    ),
    "test": (
        "My sister got married.",
        "The film was too long.",
        "I finally fixed my bike.",
        "It is getting dark early.",
        "Good luck with the exam!",
        "Our neighbours have a puppy.",
    ),
}


class ChattyMessages(Rows[dict[str, str]]):
    """A `message` that gives a room and a bus amid small talk, a `question` for the room, and its `answer`.

    Args:
        split: train, validation or test. No two share a pair of numbers, or a sentence of small talk.
        size: The number of rows.
        seed: Chooses the rows.
    """

    def __init__(self, split: Split = "train", *, size: int | None = None, seed: int = 0) -> None:
        items = draw_items(len(_NUMBER_PAIRS), split, size, seed, _NUMBER_PAIRS.__getitem__)
        rng = random.Random(derive_seed(seed, split, "messages"))
        self._rows = []
        for item in items:
            room, bus = _NUMBER_PAIRS[item]
            sentences = rng.sample(_SMALL_TALK[split], _SMALL_TALK_PER_MESSAGE)
            sentences.append(rng.choice(_ROOM_FACTS).format(room))
            sentences.append(rng.choice(_BUS_FACTS).format(bus))
            rng.shuffle(sentences)
            self._rows.append({"message": " ".join(sentences), "question": "Which room is it?", "answer": str(room)})


def right_number(agent_results: Sequence[Mapping[str, str] | None], answer: Sequence[str]) -> list[float]:
    """Score 1 if the agent's `answer` holds the right number and no other, so that listing both earns nothing."""
    return [float(_numbers(result, "answer") == {right}) for result, right in zip(agent_results, answer, strict=True)]


def number_in_note(agent_results: Sequence[Mapping[str, str] | None], answer: Sequence[str]) -> list[float]:
    """Score 1 if the agent's `note` holds the number that is then asked for."""
    return [float(right in _numbers(result, "note")) for result, right in zip(agent_results, answer, strict=True)]


def _numbers(result: Mapping[str, str] | None, key: str) -> set[str]:
    if result is None:  # The agent ran into a limit, and returned nothing.
        return set()
    return set(re.findall(r"\d+", result[key]))
