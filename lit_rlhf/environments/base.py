"""What a user writes for a dialogue or a game."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """An environment's answer to a turn.

    Args:
        reply: The user's next turn: a text, or messages with the role `user`. For a policy that can see, it may also be
            an image, or a list of texts and images.
        reward: For the turn that it answers. An episode's score is the sum.
        done: Ends the episode. The policy does not read this reply.
    """

    reply: Any = ""
    reward: float = 0.0
    done: bool = False


class Environment:
    """A dialogue with the policy. Each episode gets its own instance, and any method may be async.

    `reset(self, seed, **row)` starts the episode. It gets those that it takes of the row's columns, `prompt`
    and `seed`, which a group's episodes share. Any text that it returns is added to the prompt, or is the prompt.

    `step(self, message)` gets the text of each turn that calls no tool, without its reasoning, and returns a `Step`.
    """

    reset: Callable = lambda self: None
    step: Callable

    def close(self) -> None:
        """Runs after the episode has been scored, and after a fault."""
