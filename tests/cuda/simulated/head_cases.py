"""The fused head on a simulated GPU: its start-up check, and the work that it saves."""

import logging
import sys

import pytest
import torch

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.kernels import triton_head
from lit_rlhf.models import head
from lit_rlhf.models.fused_head import FusedHead, verify_fused_head
from lit_rlhf.models.head import Distribution, LogitRule, chunked_statistics
from lit_rlhf.models.policy import Policy
from tests.cuda.simulated import cuda
from tests.cuda.simulated.device import DEVICE, NAME, state
from tests.models.common import awkward_batch, verified
from tests.models.test_head import VocabularyWideTensors
from tests.tiny import make_model

cuda.install()


@pytest.fixture(autouse=True)
def nothing_verified(monkeypatch):
    monkeypatch.setattr(head, "FUSED", {})


def verify(policy, dtype=None):
    with torch.inference_mode(), torch.autocast(NAME, dtype, enabled=dtype is not None):
        verify_fused_head([policy], DEVICE, Ranks(device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_check_allows_the_fused_head_in_the_runs_dtypes(dtype):
    verify(Policy(make_model()).to(DEVICE), dtype)
    assert {(DEVICE, torch.float32), (DEVICE, dtype)} == set(head.FUSED)


def test_a_policy_with_the_fused_head_gives_the_cpus_results_and_gradients():
    batch = awkward_batch()
    on_cpu, on_device = (verified(Policy(make_model("gemma2"), temperature=0.7, head_bytes=2**14)) for _ in range(2))
    verify(on_device.to(DEVICE))
    results = []
    for policy, device in ((on_cpu, "cpu"), (on_device, DEVICE)):
        output = policy(batch.to(device))
        (output.logprobs + 0.5 * output.entropy).mean().backward()
        tensors = [output.logprobs, output.entropy, *(weight.grad for weight in policy.parameters())]
        results.append([tensor.cpu() for tensor in tensors])
    assert output.logprobs.grad_fn.name() == "FusedHeadBackward"
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def without_temperature(logits, targets, rule, out, statistics=triton_head.statistics):
    statistics(logits, targets, rule._replace(temperature=1.0), out)


def without_entropy(*arguments, to_gradient_=triton_head.to_gradient_):
    to_gradient_(*arguments[:-1], torch.zeros_like(arguments[-1]))


def without_slabs(logits, first_token, *arguments, to_gradient_=triton_head.to_gradient_):
    to_gradient_(logits, 0, *arguments)


@pytest.mark.parametrize(
    ("name", "broken", "reason"),
    [
        ("statistics", without_temperature, "in the log-probs"),
        ("to_gradient_", without_entropy, "in the inputs' gradient"),
        ("to_gradient_", without_slabs, "in torch.bfloat16"),
        (None, None, "ModuleNotFoundError"),
    ],
)
def test_a_wrong_or_missing_kernel_is_not_used(monkeypatch, caplog, name, broken, reason):
    if name:
        monkeypatch.setattr(triton_head, name, broken)
    else:
        monkeypatch.setitem(sys.modules, triton_head.__name__, None)
    head.FUSED[DEVICE, torch.bfloat16] = FusedHead.apply  # An earlier run's result does not count.
    with caplog.at_level(logging.INFO):
        verify(Policy(make_model(), temperature=0.7).to(DEVICE, torch.bfloat16))
    assert not head.FUSED
    assert "The output head runs without its Triton kernels" in caplog.text and reason in caplog.text


class Logits(VocabularyWideTensors):
    """Also notes the operations that write a tensor of logits, with its dtype."""

    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.writers = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        seen = len(self.rows)
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if len(self.rows) > seen and not operation.is_view and operation.overloadpacket.__name__ != "set_":
            self.writers.append((operation.overloadpacket.__name__, result.dtype))
        return result


def test_only_matmuls_and_the_kernels_touch_the_logits_and_the_host_does_not_wait(monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *_, **__: None)
    head.FUSED[DEVICE, torch.bfloat16] = FusedHead.apply
    inputs = torch.ones(24, 4, device=DEVICE, requires_grad=True)
    distribution = Distribution(inputs, torch.ones(97, 4, device=DEVICE).bfloat16(), None, LogitRule(0.5, 9.0, 0.7))
    targets = torch.arange(24, device=DEVICE)
    stalls = len(state.stalls)
    with Logits(97) as seen, torch.autocast(NAME, torch.bfloat16):
        logprobs, entropy, _ = chunked_statistics(distribution, targets, None, 2 * 8 * 97 * 2)
        (logprobs + entropy).sum().backward()
    assert seen.writers == [("mm", torch.bfloat16)] * 5  # Of three chunks, one is kept.
    assert len(state.stalls) == stalls
