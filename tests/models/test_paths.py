"""The fast path, the fallback and the stock model agree, and the start-up check notices when they would not."""

import logging

import pytest
import torch
import transformers

from lit_rlhf import UsageError
from lit_rlhf.models.critic import Critic, Trunk
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import SCALED_HEADS, SMALL, awkward_batch, eager, gradients, row_by_row, verified, with_biases
from tests.tiny import FAST_FAMILIES, make_model

# These may take either path, but must be right on it: each has something that a few tokens could hide.
SUBTLE = {
    "cohere2": {**SMALL, "sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3_text": {**SMALL, "head_dim": 8, "sliding_window": 10},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 10},
    "llama4_text": {**SMALL, "head_dim": 8, "intermediate_size_mlp": 48, "attention_chunk_size": 10, "moe_layers": []},
    "mixtral": {**SMALL, "sliding_window": 10, "num_local_experts": 3, "router_jitter_noise": 0.1},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "phi3": {**SMALL, "sliding_window": 10},
    "phimoe": {**SMALL, "sliding_window": 10, "num_local_experts": 3},
    "starcoder2": {**SMALL, "sliding_window": 10},
}


def assert_matches_stock(policy, stock, batch):
    """Check a policy's log-probs, entropy and gradients against those of the stock model on each row alone."""
    weights = torch.arange(len(batch.ids)).cos()
    all_logprobs = (row_by_row(stock, batch) / policy.temperature).log_softmax(-1)
    logprobs = all_logprobs[range(len(batch.ids)), batch.ids]
    entropy = -(all_logprobs.exp() * all_logprobs).sum(-1)
    output = policy(batch)
    torch.testing.assert_close(output.logprobs, logprobs, rtol=0, atol=2e-5)
    torch.testing.assert_close(output.entropy, entropy, rtol=0, atol=2e-5)
    actual = gradients(weights @ (output.logprobs + output.entropy), policy.model)
    assert_same_tensors(actual, gradients(weights @ (logprobs + entropy), stock))


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", [*FAST_FAMILIES, *SCALED_HEADS])
@pytest.mark.lengthy
def test_both_paths_give_the_stock_models_logprobs_and_gradients(family):
    model = with_biases(make_model(family, **SCALED_HEADS.get(family, {})))
    stock = eager(model)
    policy = verified(Policy(model, temperature=0.7, head_bytes=2**15))
    assert policy.fast
    assert_matches_stock(policy, stock, awkward_batch())
    policy.fast = False
    assert_matches_stock(policy, stock, awkward_batch())


@pytest.mark.parametrize("family", SUBTLE)
def test_whichever_path_the_start_up_check_picks_is_right_on_long_sequences(family):
    model = make_model(family, **SUBTLE[family])
    stock = eager(model)
    assert_matches_stock(verified(Policy(model)), stock, awkward_batch())


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_paths_agree_under_autocast(family):
    policy = verified(Policy(make_model(family)))
    batch = awkward_batch()

    def logprobs_and_gradient(*, fast):
        policy.fast = fast
        with torch.autocast("cpu", torch.bfloat16):
            logprobs = policy(batch).logprobs
        assert logprobs.dtype == torch.float32
        return logprobs, torch.cat([gradient.flatten() for gradient in gradients(logprobs.sum(), policy).values()])

    fast_logprobs, fast_gradient = logprobs_and_gradient(fast=True)
    fallback_logprobs, fallback_gradient = logprobs_and_gradient(fast=False)
    assert (fast_logprobs - fallback_logprobs).abs().max() < 0.05
    assert (fast_gradient - fallback_gradient).norm() < 0.03 * fallback_gradient.norm()


@pytest.mark.parametrize("fast", [True, False])
def test_a_rows_logprobs_and_values_do_not_depend_on_its_neighbours(fast):
    policy = verified(Policy(make_model("gpt2")))  # learned positions show a shift, where rotary ones would hide it
    trunk = verified(Trunk(make_model("gpt2", seed=1, kind=transformers.AutoModel)))
    critic = Critic(32, trunk, pooled=False, orthogonal=True)
    batch = awkward_batch()
    assert trunk.fast
    policy.fast = trunk.fast = fast
    expected = critic.head(row_by_row(trunk.model, batch, "last_hidden_state"))[:, 0]
    torch.testing.assert_close(critic(batch), expected)
    for rows in map(torch.tensor, ([8], [11], [3, 6, 1])):  # the last splits a group around another
        part = batch.select(rows)
        tokens = batch.token_index(rows)
        torch.testing.assert_close(policy(part).logprobs, policy(batch).logprobs[tokens])
        torch.testing.assert_close(critic(part), expected[tokens])


def test_a_groups_prompt_is_read_once_and_nothing_is_padded():
    policy = verified(Policy(make_model()))
    batch = awkward_batch()
    shapes = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    policy(batch)
    assert shapes == [(1, sum(map(len, batch.prompts)) + len(batch.ids) - len(batch))]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_checkpointed_layers_are_recomputed_through_the_packed_attention(family):
    model = make_model(family)
    stock = eager(model)
    policy = verified(Policy(model, gradient_checkpointing=True))
    assert policy.fast
    assert_matches_stock(policy, stock, awkward_batch())


def test_a_head_that_the_fast_path_does_not_know_fails_the_start_up_check_in_one_line(caplog):
    class Sharpened(transformers.LlamaForCausalLM):
        def forward(self, *arguments, **options):
            output = super().forward(*arguments, **options)
            output.logits = output.logits * 1.05
            return output

    model = make_model()
    model.__class__ = Sharpened
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    try:
        stock = eager(model)
        policy = verified(Policy(model))
    finally:
        logger.removeHandler(caplog.handler)
    (line,) = set(caplog.messages)
    assert "uses the fallback" in line
    assert "differs from the standard forward pass" in line
    assert not policy.fast
    assert_matches_stock(policy, stock, awkward_batch())


def test_broken_weights_are_refused():
    model = make_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UsageError, match="NaN or infinity"):
        verified(Policy(model))


def test_rwkv_keeps_its_weights_across_modes_even_if_it_came_rescaled():
    model = make_model("rwkv", num_hidden_layers=8, hidden_size=8, intermediate_size=8, attention_hidden_size=8)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    batch = awkward_batch()
    model.eval()(torch.tensor([[3, 4]]))
    assert any(not torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    policy = Policy(model)
    for mode in (True, False):
        policy.train(mode)(batch.select(torch.tensor([11])))
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
