"""Connects a module that has an input format of its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lit_rlhf.core.errors import require


class ModuleAdapter(nn.Module):
    """Lets a module that does not take plain token ids serve as `policy`, `reference` or `critic`.

    Args:
        module: A causal model. It returns logits (batch, tokens, vocabulary), alone or as `logits` in a dict or an
            object. PPO's value head also needs `last_hidden_state` there. Its weights are exported under its own names.
        inputs: A function that turns ids (batch, tokens) into the module's one argument, such as a dict of typed
            segments. Rows are padded on the right, so a causal model needs no mask.
    """

    def __init__(self, module: nn.Module, inputs: Callable[[Tensor], Any]) -> None:
        super().__init__()
        require(isinstance(module, nn.Module), f"`module` must be a torch module, not {module!r}.")
        require(callable(inputs), f"`inputs` must be a function of the token ids, not {inputs!r}.")
        self.module = module
        self.inputs = inputs

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the module takes, if it declares one."""
        return getattr(self.module, "context_length", None)

    def forward(self, ids: Tensor) -> Any:
        return self.module(self.inputs(ids))
