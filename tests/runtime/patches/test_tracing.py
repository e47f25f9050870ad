"""What a trace relies on in torch's dispatcher."""

import pytest
import torch

from lit_rlhf.runtime.patches.tracing import trace

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
BLOCKS = {
    "with out": lambda x: torch.cat([x + 1, -x]),
    "in place": lambda x: x.exp().mul_(2),
    "composite": lambda x: torch.nn.functional.linear(x, x),
    "several results": lambda x: torch.cat(torch.var_mean(x, 0)),
    "indexed": lambda x: x[x.argmax(0)],
}


@MODES
@pytest.mark.parametrize("name", BLOCKS)
def test_the_calls_repeat_the_block_on_new_values_in_the_same_memory(name, mode):
    with mode():
        given, calls = torch.arange(6.0).view(2, 3), []
        with trace(calls):
            output = BLOCKS[name](given)
        given.copy_(given.cos())
        for call in calls:
            call()
        torch.testing.assert_close(output, BLOCKS[name](given))


@MODES
def test_views_and_empty_tensors_need_no_call(mode):
    with mode():
        given, calls = torch.ones(2, 3), []
        with trace(calls):
            given.T[1:].unsqueeze(0), given.new_empty(4)
    assert calls == []


@MODES
@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.nonzero, bool])
def test_reading_values_is_refused_inside_the_block_only(read, mode):
    with mode():
        with pytest.raises(RuntimeError, match="depend on its values"), trace([]):
            read(torch.ones(1))
        read(torch.ones(1))
