"""The frozen model that a policy is distilled from."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.head import Distribution
from lit_rlhf.models.loading import ModelSource
from lit_rlhf.models.network import eos_ids
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.reference import FrozenPolicy
from lit_rlhf.models.sources import declared_stop_ids, name_of, vocabulary_size
from lit_rlhf.types import Tokenizer


class Teacher(FrozenPolicy):
    """A frozen model whose distribution is cut to the policy's vocabulary.

    The larger models of a family often pad their heads with more rows, which stand for no token.

    Attributes:
        stop_ids: The tokens with which the teacher ends a text. There is nothing to learn from what follows one.
    """

    def __init__(self, model: nn.Module, *, like: Policy, tokenizer: Any = None) -> None:
        super().__init__(model, like=like)
        size = vocabulary_size(model)
        policy_size = vocabulary_size(like.model)
        if size and policy_size:
            require(size >= policy_size, f"`teacher` has {size:,} tokens, but the policy can write {policy_size:,}.")
        self._policy_size = policy_size
        self.stop_ids = declared_stop_ids(model).union(eos_ids(tokenizer))
        if policy_size:
            self.stop_ids = frozenset(token for token in self.stop_ids if token < policy_size)

    def distribution(self, batch: Experience, *, adapter: str | None = lora.TRAINED) -> Distribution:
        return super().distribution(batch, adapter=adapter).of_tokens(slice(self._policy_size))


def load_teacher_tokenizer(source: ModelSource, policy_tokenizer: Tokenizer, model_kwargs: Mapping[str, Any]) -> Any:
    """Return the teacher's tokenizer, and refuse one whose tokens differ from the policy's.

    This returns None where the two cannot be compared, as for a module that came without a tokenizer. Such a teacher
    is trusted.
    """
    name = name_of(source)
    if not name or not hasattr(policy_tokenizer, "get_vocab"):
        return None
    try:
        tokenizer = lora.tokenizer_of(name, model_kwargs)
    except UsageError as error:
        if not isinstance(source, str | os.PathLike):
            return None
        cause = str(error).removeprefix("`tokenizer`: ").removesuffix("; pass `tokenizer`.")
        raise UsageError(f"`teacher` needs its tokenizer, to be compared with the policy's: {cause}") from error
    _require_same_tokens(tokenizer.get_vocab(), policy_tokenizer.get_vocab())
    return tokenizer


def _require_same_tokens(teacher_ids: Mapping[str, int], policy_ids: Mapping[str, int]) -> None:
    differing = [token for token in {*teacher_ids, *policy_ids} if teacher_ids.get(token) != policy_ids.get(token)]
    if differing:
        token = min(differing)
        raise UsageError(
            f"`teacher` has another tokenizer than the policy: {len(differing):,} tokens differ, such as {token!r}, "
            f"whose id is {teacher_ids.get(token)} there and {policy_ids.get(token)} here. Choose a teacher of the "
            "policy's family, or train on the teacher's completions with SFT."
        )
