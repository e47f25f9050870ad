"""The defaults that shape what a run learns. A checkpoint stores them, so a resumed run keeps those it began with.

docs/defaults.md has the measurement behind each value.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_BETA = 0.1  # Every preference loss uses it, except SimPO's.
GRPO_KL_COEF = 0.04
MAX_NEW_TOKENS = 1024
_MAX_NEW_TOKENS_WITH_TURNS = 4096
_MAX_NEW_TOKENS_WITH_AN_AGENT = 16_384
_CONTEXTS_OF_AN_AGENT = 4
_FREE_TOKENS_OF_AN_AGENT = 4096
_MAX_NEW_TOKENS_IN_A_SHORT_CONTEXT = 512
_SHORT_CONTEXT = 4096
_MIN_PROMPT_TOKENS = 128


@dataclass
class Defaults:
    """The default values of one run. A module and its parts share one instance, which `restore` changes in place.

    Attributes:
        adapter_lr_factor: Adapters train at this many times the module's default rate for full fine-tuning.
        head_lr: The learning rate of a new value head or score head. A head with over 1,000 inputs gets less.
        simpo_beta: The `beta` of SimPO's loss.
        max_new_tokens: A fixed length limit. None derives the limit from the model's context and the tools.
        mixed_precision: Whether the command picks a mixed precision on a GPU.
        overridden_by_optimizer: Values of `lr` and `weight_decay` that have no effect beside an `optimizer`.
        critic_in_policy_group: Whether a `critic_lr` that equals `lr` leaves the critic in the policy's group.
        raw_templates: Whether a `template` switches the chat template off, unless `chat` is set.
        routing_replay: Whether a mixture of experts replays the sampler's routing, unless the option is set.
        rule_based_kl_coef: GRPO's `kl_coef` if all its rewards are rule-based, and no KL option is set.
        adaptive_selection: Whether GRPO selects its prompts adaptively, unless `prompt_selection` is set.
    """

    adapter_lr_factor: float = 10.0
    head_lr: float = 1e-3
    simpo_beta: float = 2.0
    max_new_tokens: int | None = None
    mixed_precision: bool = True
    overridden_by_optimizer: dict[str, float] = field(default_factory=dict)
    critic_in_policy_group: bool = False
    raw_templates: bool = False
    routing_replay: bool = True
    rule_based_kl_coef: float = 0.0
    adaptive_selection: bool = True

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take on the values that a checkpoint stored."""
        vars(self).update(saved)


def default_max_new_tokens(context: int | None, *, has_turns: bool) -> int:
    """Return the length limit for a model with this context length. Prompts keep about half of the context or more."""
    limit = _MAX_NEW_TOKENS_WITH_TURNS if has_turns else MAX_NEW_TOKENS
    if context is None:
        return limit
    if context < _MAX_NEW_TOKENS_IN_A_SHORT_CONTEXT + _MIN_PROMPT_TOKENS:
        return max(1, context // 2)
    if context < _SHORT_CONTEXT and not has_turns:
        return _MAX_NEW_TOKENS_IN_A_SHORT_CONTEXT
    return max(_MAX_NEW_TOKENS_IN_A_SHORT_CONTEXT, min(limit, context // 2))


def default_agent_tokens(context: int | None) -> int:
    """Return the limit on an agent's episode. An agent that summarises may fill the context several times."""
    if context is None:
        return _MAX_NEW_TOKENS_WITH_AN_AGENT
    return min(_MAX_NEW_TOKENS_WITH_AN_AGENT, _CONTEXTS_OF_AN_AGENT * context)


def free_opening_tokens(prompt_tokens: int, context: int | None) -> int:
    """Return how much of an agent's opening request counts as the prompt, with the agent's instructions and tools."""
    tokens = prompt_tokens + _FREE_TOKENS_OF_AN_AGENT
    return min(tokens, context or tokens)


def longest_branch(max_new_tokens: int, prompt_tokens: int, context: int | None) -> int:
    """Return the most tokens in one conversation of an agent."""
    tokens = free_opening_tokens(prompt_tokens, context) + max_new_tokens
    return min(tokens, context or tokens)


def largest_episode(max_new_tokens: int, prompt_tokens: int, context: int | None) -> int:
    """Return the most tokens in an agent's episode. The reply that passes `max_new_tokens` is not cut short there."""
    longest_reply = min(max_new_tokens, context or max_new_tokens)
    return free_opening_tokens(prompt_tokens, context) + max_new_tokens + longest_reply
