"""The frozen policy that KL is measured against."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.sharding import assign, full_shape, full_tensor
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.encoding import Encode, Encoder
from lit_rlhf.models.head import Distribution
from lit_rlhf.models.network import sampling_model
from lit_rlhf.models.policy import Policy, PolicyOutput


class FrozenPolicy(Policy):
    """A model of its own."""

    def __init__(self, model: nn.Module, *, like: Policy) -> None:
        super().__init__(model.requires_grad_(False), temperature=like.temperature, head_bytes=like.head_bytes)

    def own_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def refresh(self, policy: Policy) -> None:
        for frozen, trained in zip(self.parameters(), policy.parameters(), strict=True):
            assign(frozen, full_tensor(trained))
        if self.encoder and self.encoder is not policy.encoder:  # its tower has changed
            self.encoder = Encoder(self.model, self.encoder.processor)


class AdapterReference:
    """The policy's own base, bare or with a frozen copy of the adapter. It is no module, and costs no second model."""

    def __init__(self, policy: Policy, *, copy_adapter: bool) -> None:
        self._policy = policy
        self._adapter = lora.FROZEN if copy_adapter else None
        if copy_adapter:
            lora.add_frozen_adapter(policy.model)
        _require_switchable(policy.model)

    @property
    def fast(self) -> bool:
        return self._policy.fast

    @property
    def is_bare(self) -> bool:
        return self._adapter is None

    def return_to_base(self) -> None:
        """Make the frozen adapter, if there is one, change nothing."""
        for frozen in self.own_parameters():
            assign(frozen, torch.zeros(full_shape(frozen), device=frozen.device))
        for frozen, original in lora.base_values(self._policy.model):
            assign(frozen, full_tensor(original))

    def sampling_model(self, *, gather: bool) -> AbstractContextManager[nn.Module]:
        return sampling_model(lora.with_adapter(self._policy.model, self._adapter), gather=gather)

    def encoder_for(self, model: nn.Module) -> Encode | None:
        return self._policy.encoder_for(model)

    def __call__(self, batch: Experience) -> PolicyOutput:
        with torch.no_grad():
            return self._policy(batch, adapter=self._adapter)

    def distribution(self, batch: Experience) -> Distribution:
        return self._policy.distribution(batch, adapter=self._adapter)

    def own_parameters(self) -> list[nn.Parameter]:
        return [frozen for frozen, _ in lora.adapter_pairs(self._policy.model)]

    def refresh(self, policy: Policy) -> None:
        for frozen, trained in lora.adapter_pairs(policy.model):
            assign(frozen, full_tensor(trained))


def _require_switchable(model: nn.Module) -> None:
    """A `forward` that a view cannot rebind would run the trained adapter, and the KL would silently read 0."""
    for (name, module), copy in zip(model.named_modules(), lora.with_adapter(model, None).modules(), strict=True):
        require(
            copy is module or "forward" not in vars(module) or copy.forward is not module.forward,
            f"The `forward` that was set on {name or 'the policy'} hides its module, so the reference cannot switch "
            "the adapter off. Set it with `types.MethodType`, or pass a `reference`.",
        )


Reference = FrozenPolicy | AdapterReference
