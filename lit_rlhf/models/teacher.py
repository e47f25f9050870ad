"""The frozen model that a policy is distilled from."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.head import Distribution
from lit_rlhf.models.loading import ModelSource, stop_ids
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.reference import FrozenPolicy
from lit_rlhf.models.sources import vocabulary_size
from lit_rlhf.types import Tokenizer


class Teacher(FrozenPolicy):
    """The larger models of a family often pad their heads with more rows, which stand for no token.

    Attributes:
        stop_ids: The tokens with which the teacher ends a text. What follows one is nothing to learn from.
    """

    def __init__(self, model: nn.Module, *, like: Policy, tokenizer: Any = None) -> None:
        super().__init__(model, like=like)
        own, self._tokens = vocabulary_size(model), vocabulary_size(like.model)
        if own and self._tokens:
            require(own >= self._tokens, f"`teacher` has {own:,} tokens, but the policy can write {self._tokens:,}.")
        declared = stop_ids(model, tokenizer)
        self.stop_ids = frozenset(token for token in declared if not self._tokens or token < self._tokens)

    def distribution(self, batch: Experience, *, adapter: str | None = lora.TRAINED) -> Distribution:
        return super().distribution(batch, adapter=adapter).of_tokens(slice(self._tokens))


def teachers_tokenizer(source: ModelSource, tokenizer: Tokenizer, model_kwargs: Mapping[str, Any]) -> Any:
    """Return it, if it has the policy's tokens. A module that was loaded without one gives None, and is trusted."""
    is_named = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", None)
    if not name or not hasattr(tokenizer, "get_vocab"):
        return None
    try:
        own = lora.tokenizer_of(name, model_kwargs)
    except UsageError as error:
        cause = str(error).removeprefix("`tokenizer`: ").removesuffix("; pass `tokenizer`.")
        require(not is_named, f"`teacher` needs its tokenizer, to be compared with the policy's: {cause}")
        return None
    ours = tokenizer.get_vocab()
    theirs = own.get_vocab()
    if differing := sorted(token for token in {*ours, *theirs} if ours.get(token) != theirs.get(token)):
        token = differing[0]
        raise UsageError(
            f"`teacher` has another tokenizer than the policy: {len(differing):,} tokens differ, such as {token!r}, "
            f"whose id is {theirs.get(token)} there and {ours.get(token)} here. Choose a teacher of the policy's "
            "family, or train on the teacher's completions with SFT."
        )
    return own
