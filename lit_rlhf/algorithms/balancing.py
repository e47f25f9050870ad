"""The load of a policy's experts, and the auxiliary loss that evens it out."""

from torch import Tensor

from lit_rlhf.algorithms.base import PolicyModule
from lit_rlhf.errors import require
from lit_rlhf.experience import Batch
from lit_rlhf.models.policy import Policy, PolicyOutput, RoutedOutput


def require_routers(policy: Policy, coefficient: float) -> None:
    require(
        policy.has_experts or not coefficient,
        f"`router_aux_loss_coef` is for a mixture of experts, but {type(policy.model).__name__} has no router.",
    )


def track_routing(module: PolicyModule, batch: Batch, output: PolicyOutput) -> None:
    if isinstance(output, RoutedOutput) and module.attached_trainer and module.trainer.training:
        module.track("loss/router_aux", output.routing.balance_loss, batch.mask)
        module.meters[True].count_routed(output.routing.counts)


def router_loss(output: PolicyOutput, coefficient: float) -> Tensor | float:
    """(T,)."""
    return coefficient * output.routing.balance_loss if coefficient and isinstance(output, RoutedOutput) else 0.0
