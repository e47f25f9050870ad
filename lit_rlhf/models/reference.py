"""The reference: the frozen policy that KL is measured against. Its two classes have the same methods."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import assign, full_shape, full_tensor
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.encoding import Encode, Encoder
from lit_rlhf.models.head import Distribution
from lit_rlhf.models.network import sampling_model
from lit_rlhf.models.policy import Policy, PolicyOutput


class FrozenPolicy(Policy):
    """A frozen model of its own, with the temperature and the memory budget of the policy `like`."""

    def __init__(self, model: nn.Module, *, like: Policy) -> None:
        super().__init__(model.requires_grad_(False), temperature=like.temperature, head_bytes=like.head_bytes)

    def own_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that belong to the reference alone, which here are all of them."""
        return list(self.parameters())

    def refresh(self, policy: Policy) -> None:
        """Copy the policy's current weights into the reference."""
        for frozen, trained in zip(self.parameters(), policy.parameters(), strict=True):
            assign(frozen, full_tensor(trained))
        if self.encoder and self.encoder is not policy.encoder:  # it still has the old vision tower
            self.encoder = Encoder(self.model, self.encoder.processor)


class AdapterReference:
    """The reference of a LoRA run: the policy's own base, either bare or with a frozen copy of the adapter.

    It is not a module, and costs no second model.
    """

    def __init__(self, policy: Policy, *, copy_adapter: bool) -> None:
        self._policy = policy
        self._adapter: str | None = None
        if copy_adapter:
            self._adapter = lora.FROZEN
            lora.add_frozen_adapter(policy.model)
        _require_switchable_adapter(policy.model)

    def __call__(self, batch: Experience) -> PolicyOutput:
        with torch.no_grad():
            return self._policy(batch, adapter=self._adapter)

    def distribution(self, batch: Experience) -> Distribution:
        return self._policy.distribution(batch, adapter=self._adapter)

    def sampling_model(self, *, gather: bool) -> AbstractContextManager[nn.Module]:
        return sampling_model(lora.with_adapter(self._policy.model, self._adapter), gather=gather)

    def encoder_for(self, model: nn.Module) -> Encode | None:
        return self._policy.encoder_for(model)

    @property
    def fast(self) -> bool:
        return self._policy.fast

    @property
    def is_bare(self) -> bool:
        """Whether the reference is the base without any adapter."""
        return self._adapter is None

    def own_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that belong to the reference alone: those of the frozen adapter, if there is one."""
        return [frozen for frozen, _ in lora.adapter_pairs(self._policy.model)]

    def refresh(self, policy: Policy) -> None:
        """Copy the trained adapter's current weights into the frozen adapter."""
        for frozen, trained in lora.adapter_pairs(policy.model):
            assign(frozen, full_tensor(trained))

    def return_to_base(self) -> None:
        """Make the frozen adapter, if there is one, change nothing."""
        for frozen in self.own_parameters():
            assign(frozen, torch.zeros(full_shape(frozen), device=frozen.device))
        for frozen, original in lora.saved_module_pairs(self._policy.model):
            assign(frozen, full_tensor(original))


Reference = FrozenPolicy | AdapterReference


def _require_switchable_adapter(model: nn.Module) -> None:
    """Refuse a `forward` that was set on an instance, if a view cannot bind it to the copied module.

    It would run the trained adapter in the reference's passes too, and the KL would silently be 0.
    """
    for (name, module), copy in zip(model.named_modules(), lora.with_adapter(model, None).modules(), strict=True):
        if copy is not module and "forward" in vars(module):
            require(
                copy.forward is not module.forward,
                f"The `forward` that was set on {name or 'the policy'} hides its module, so the reference cannot "
                "switch the adapter off. Set it with `types.MethodType`, or pass a `reference`.",
            )
