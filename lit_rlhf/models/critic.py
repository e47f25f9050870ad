"""PPO's value function: a head on the policy's trunk, or on a trunk of its own."""

import math

import torch
from torch import Tensor, nn

from lit_rlhf.experience import Experience
from lit_rlhf.functional.sequences import owners, sequence_sum
from lit_rlhf.models.network import Network, packed_hidden
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import main_output, run_model


class Trunk(Network):
    """A causal model without a head."""

    def forward(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        model = self.noiseless_model()
        rows = self.lay_out(model, batch, packing)
        if isinstance(rows, Packing):
            return packed_hidden(model, rows)
        output = run_model(model, rows.ids, rows.attention_mask, rows.splice)
        return main_output(output, "last_hidden_state")[rows.predicts]

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        hidden = self(batch, packing).float()  # (T, H)
        return hidden @ torch.arange(hidden.shape[1], device=hidden.device).cos()


class Critic(nn.Module):
    def __init__(self, hidden_size: int, trunk: Trunk | None, *, pooled: bool, orthogonal: bool) -> None:
        super().__init__()
        self.trunk, self.pooled = trunk, pooled
        self.has_new_head = True  # it is False once a reward model's head has been copied in
        self.head = nn.Linear(hidden_size, 1)
        nn.init.zeros_(self.head.bias)
        if orthogonal:
            nn.init.orthogonal_(self.head.weight, gain=math.sqrt(2))
        else:  # a trained model's hidden states are large, and random values would drown the first rewards
            nn.init.zeros_(self.head.weight)

    def forward(self, batch: Experience, policy_hidden: Tensor | None = None) -> Tensor:
        """(T,) fp32: the value before each token is chosen; when pooled, its completion's one value."""
        hidden = policy_hidden if self.trunk is None else self.trunk(batch)
        assert hidden is not None
        with torch.autocast(hidden.device.type, enabled=False):
            values = self.head(hidden.to(self.head.weight.dtype))[:, 0].float()
        if self.pooled:  # the head is linear, so this is the value of the mean hidden state
            values = (sequence_sum(values, batch.lengths) / batch.lengths)[owners(batch.lengths, len(values))]
        return values
