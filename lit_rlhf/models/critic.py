"""PPO's value function: a linear head on the policy's trunk, or on a trunk of its own."""

import math

import torch
from torch import Tensor, nn

from lit_rlhf.experience import Experience
from lit_rlhf.functional.losses import owners, sequence_sum
from lit_rlhf.models.network import Network, packed_hidden
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import main_output, run_model


class Trunk(Network):
    """A causal model without a head. It returns the hidden states (T, H) that predict the completions' tokens."""

    def forward(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        model = self.noiseless_model()
        inputs = self.prepare_inputs(model, batch, packing)
        if isinstance(inputs, Packing):
            return packed_hidden(model, inputs)
        output = run_model(model, inputs.ids, inputs.attention_mask, inputs.splice)
        return main_output(output, "last_hidden_state")[inputs.predicts]

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        """Return a fixed projection of each hidden state, so that the start-up check has one number per token."""
        hidden = self(batch, packing).float()
        return hidden @ torch.arange(hidden.shape[1], device=hidden.device).cos()


class Critic(nn.Module):
    """A value head, with or without a trunk of its own.

    Args:
        hidden_size: The width of the hidden states that the head reads.
        trunk: The critic's own model, or None to read the policy's hidden states.
        pooled: Give all tokens of a completion one value, that of its mean hidden state.
        orthogonal: Initialise the head's weight orthogonally, and not with zeros.

    Attributes:
        has_new_head: False once a reward model's head has been copied in.
    """

    def __init__(self, hidden_size: int, trunk: Trunk | None, *, pooled: bool, orthogonal: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self.pooled = pooled
        self.has_new_head = True
        self.head = nn.Linear(hidden_size, 1)
        nn.init.zeros_(self.head.bias)
        if orthogonal:
            nn.init.orthogonal_(self.head.weight, gain=math.sqrt(2))
        else:
            # A trained model's hidden states are large, so random values would drown the first rewards.
            nn.init.zeros_(self.head.weight)

    def forward(self, batch: Experience, policy_hidden: Tensor | None = None) -> Tensor:
        """Return the (T,) fp32 value of the state before each completion token."""
        hidden = policy_hidden
        if self.trunk is not None:
            hidden = self.trunk(batch)
        assert hidden is not None
        with torch.autocast(hidden.device.type, enabled=False):
            values = self.head(hidden.to(self.head.weight.dtype))[:, 0].float()
        if not self.pooled:
            return values
        # The head is linear, so the mean of the values is the value of the mean hidden state.
        means = sequence_sum(values, batch.lengths) / batch.lengths
        return means[owners(batch.lengths, len(values))]
