"""Passes without gradients over a whole round or step."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lit_rlhf.data.steps import step_batches
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.modules.base import PolicyModule

Passes = Callable[[Batch], Mapping[str, Tensor]]
# A packed pass that keeps no activations has room for this many budgets, and so repeats fewer prompts.
_BUDGETS_WITHOUT_GRADIENTS = 2


def measure(module: PolicyModule, experience: Experience, passes: Passes) -> Experience:
    """Return the experience with the (T,) results of `passes` added. The ranks share the micro-batches."""
    ranks = module.heartbeat.ranks
    budget = module.token_budget
    if budget.layout != "padded":
        budget = replace(budget, tokens=_BUDGETS_WITHOUT_GRADIENTS * budget.tokens)
    tokens = len(experience.ids)
    placed = experience.replace(places=torch.arange(tokens))
    (own_part,) = step_batches(placed, torch.zeros(tokens), torch.arange(len(experience)), budget, ranks)
    totals: dict[str, Tensor] = {}
    for batch in own_part.micro_batches():
        module.heartbeat.sync()
        with torch.no_grad(), module.autocast():
            results = passes(batch.to(module.device))
        for name, values in results.items():
            total = totals.setdefault(name, torch.zeros(tokens))
            if not batch.filler:
                total[batch.places] = values.float().cpu()
    return experience.replace(**{name: ranks.sum(total) for name, total in totals.items()})
