"""The interface that a user implements for a dialogue or a game."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn of the policy.

    Args:
        reply: The user's next turn: a text, or messages with the role `user`. For a policy that can see, it may also be
            an image, or a list of texts and images.
        reward: The reward for the turn that this step answers. An episode's score is the sum over its steps.
        done: Whether the episode ends here. If so, the policy does not read this reply.
    """

    reply: Any = ""
    reward: float = 0.0
    done: bool = False


class Environment:
    """A dialogue with the policy. Each episode gets its own instance, and any method may be async.

    `reset(self, seed, **row)` starts the episode. It gets the keywords that it takes, out of the row's columns,
    `prompt` and `seed`. The episodes of a group share the seed. Any text that `reset` returns is added to the prompt,
    or is the prompt if the row has none.

    `step(self, message)` gets the text of each turn that calls no tool, without its reasoning, and returns a `Step`.
    """

    reset: Callable = lambda self: None
    step: Callable

    def close(self) -> None:
        """Release resources. This runs after the episode has been scored, and after an environment error."""
