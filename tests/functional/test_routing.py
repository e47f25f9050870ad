"""The load-balancing loss of a mixture of experts, and the metrics of its load."""

import pytest
import torch

from lit_rlhf.functional.statistics import balance_loss, expert_load


def test_the_balance_loss_takes_shares_within_each_completion():
    probabilities = torch.tensor([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9], [0.5, 0.5], [0.3, 0.7]])
    chosen = torch.tensor([[1.0, 0], [1, 0], [0, 1], [1, 0], [0, 1]])
    mask = torch.tensor([True, True, False, True, True])
    # The shares are (1, 0) in the first completion, whose masked token does not count, and (1/2, 1/2) in the second.
    loss = balance_loss(probabilities, chosen, torch.tensor([3, 2]), mask)
    assert loss.tolist() == pytest.approx([1.6, 1.2, 0.2, 1, 1])


def test_load_is_a_multiple_of_an_even_share():
    load = expert_load(torch.tensor([[6.0, 2, 0, 0], [2, 2, 2, 2]]))
    assert load == {"max_load": (3 + 1) / 2, "min_load": (0 + 1) / 2, "unused": 2 / 8}
