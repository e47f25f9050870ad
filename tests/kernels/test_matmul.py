"""oneDNN can take MKL's place for matmuls. These tests use it on any processor and for any size."""

from unittest.mock import patch

import pytest
import torch
import transformers

from lit_rlhf import GRPO, LoRA
from lit_rlhf._patches import torch as torch_patches
from lit_rlhf.kernels import ops
from lit_rlhf.rewards import RewardModel
from tests.algorithms.common import check_against_plain
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import launch_shared
from tests.runs import sgd
from tests.tiny import make_model, make_tokenizer

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN"),
]


def onednn_everywhere():
    return patch.multiple(ops, prefers_onednn=lambda: True, FEWEST_WEIGHTS=1, _FEWEST_ROWS=1)


@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients_equal_those_in_fp64(transposed):
    generator = torch.Generator().manual_seed(0)
    weight_shape = (70, 33) if transposed else (33, 70)
    shapes = [(2, 19, 70), weight_shape, (33,), (2, 19, 33)]
    *tensors, d_output = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    inputs, weight, bias = exact
    if not transposed:
        weight = weight.T
    expected = inputs @ weight + bias
    with onednn_everywhere():
        result = ops.large_linear(*tensors, transposed=transposed)
    assert type(result.grad_fn).__name__ == "_LinearBackward"
    gradients = torch.autograd.grad(result, tensors, d_output)
    exact_gradients = torch.autograd.grad(expected, exact, d_output.double())
    torch.testing.assert_close([result, *gradients], [expected, *exact_gradients], check_dtype=False, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {"gradient_checkpointing": True})])
def test_a_run_gives_the_plain_gradient(family, options):
    with onednn_everywhere(), patch.object(torch_patches, "linear", wraps=torch_patches.linear) as linear:
        module, *_ = check_against_plain(GRPO, make_model(family, vocab_size=16), extra=options)
    assert module.policy.fast and linear.call_count > 100


def test_a_reward_model_gives_the_scores_that_it_gives_without_onednn():
    model = make_model("llama", kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    reward = RewardModel(model, tokenizer=make_tokenizer())
    texts = {"prompts": ["a", "b c"], "completions": ["d e f", "g"]}
    with onednn_everywhere(), patch.object(torch_patches, "linear", wraps=torch_patches.linear) as linear:
        scores = reward(**texts)
    assert linear.called and type(model.score) is torch.nn.Linear
    with patch.object(ops, "prefers_onednn", lambda: False):
        assert scores == pytest.approx(reward(**texts), abs=1e-6)


def train_with_onednn(*arguments, **options):
    with onednn_everywhere():
        return train(*arguments, **options)


def test_an_adapter_trains_as_without_onednn(base):
    module = {"optimizer": sgd, "lora": LoRA(r=2)}
    result = train_with_onednn(base, module=module)
    assert result["fast"] == (True, True) and largest_difference(result, train(base, module=module)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_sharded_weights_train_as_without_onednn(base, strategy):
    result = launch_shared(train_with_onednn, base, strategy, module={"optimizer": sgd})
    assert result["fast"] == (True, True) and largest_difference(result, train(base, module={"optimizer": sgd})) < 1e-5
