import pytest
import torch

from lit_rlhf.runtime.patches import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_private_operator_is_a_linear_layer_on_any_strides():
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(*shape, generator=generator) for shape in ((7, 5), (7, 9), (9,)))
    torch.testing.assert_close(onednn.linear(inputs.T, weight.T, bias), inputs.T @ weight + bias)
