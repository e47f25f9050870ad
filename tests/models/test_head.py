"""The chunked head: autograd's numbers, in bounded memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_rlhf.models import head
from lit_rlhf.models.head import Distribution, LogitRule, Target, chunked_statistics
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import awkward_batch, proven
from tests.tiny import make_model

TOKENS, HIDDEN, VOCABULARY = 23, 8, 31


def budget_for(rows, vocabulary):
    return rows * vocabulary * 4 * head._CHUNKS_IN_BUDGET


def random_distribution(seed, rule):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(TOKENS, HIDDEN), (VOCABULARY, HIDDEN), (VOCABULARY,)]
    return Distribution(*(torch.randn(shape, generator=generator).requires_grad_() for shape in shapes), rule)


def table(distribution):
    inputs, weight, bias, rule = distribution
    logits = (inputs @ weight.T + bias) * rule.scale
    logits = rule.soft_cap * torch.tanh(logits / rule.soft_cap) if rule.soft_cap else logits
    return (logits / rule.temperature).log_softmax(-1)


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.5, None, 0.5), LogitRule(0.7, 2.0, 1.3)], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 64], ids=["recomputed", "partly kept", "one chunk"])
@pytest.mark.parametrize("used", [[0], [1], [2], [0, 1, 2]], ids=["logprobs", "entropy", "kl", "all"])
def test_values_and_gradients_are_autograds(monkeypatch, rule, rows, used):
    monkeypatch.setattr(head, "_CPU_CACHE_BYTES", 3 * 4 * VOCABULARY)  # strips of three rows
    own, other = random_distribution(0, rule), random_distribution(1, rule)
    targets, logprobs = torch.arange(TOKENS) * 5 % VOCABULARY, table(own)
    expected = (
        logprobs[range(TOKENS), targets],
        -(logprobs.exp() * logprobs).sum(-1),
        (logprobs.exp() * (logprobs - table(other).detach())).sum(-1),
    )
    found = chunked_statistics(own, targets, other, budget_for(rows, VOCABULARY))
    torch.testing.assert_close(found, expected)

    def gradients(outputs):
        loss = sum(outputs[index] @ (torch.arange(TOKENS) + index).cos() for index in used)
        return dict(zip(("inputs", "weight", "bias"), torch.autograd.grad(loss, own[:3]), strict=True))

    assert_same_tensors(gradients(found), gradients(expected), tolerance=1e-5)


@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.7, 2.0, 1.3)], ids=str)
@pytest.mark.parametrize(
    ("used", "beta"),
    [([0], 1), ([1], 1), ([2], 1), ([2], 0), ([2], 0.3)],
    ids=["logprobs", "entropy", "kl", "forward", "jsd"],
)
def test_in_16_bits_each_row_of_the_weights_gradient_is_written_once(rule, used, beta):
    own, other = (random_distribution(seed, rule) for seed in (0, 1))
    targets, found = torch.arange(TOKENS) * 5 % VOCABULARY, []
    for rows in (64, 9):
        with torch.autocast("cpu", torch.float16):
            target = Target(head.in_working_dtype(other), beta)
            outputs = chunked_statistics(own, targets, target, budget_for(rows, VOCABULARY))
        with WidestTensors(VOCABULARY) as seen:
            found.append(torch.autograd.grad(outputs[used[0]] @ torch.arange(TOKENS).cos(), own[:3]))
    node = outputs[0].grad_fn
    assert [[each.stop - each.start for each in cut] for cut in (node.chunks, node.slabs)] == [[8, 8, 7], [8, 8, 8, 7]]
    assert seen.projected == 0
    for whole, by_slabs in zip(*found, strict=True):
        assert (whole - by_slabs).abs().max() < 2e-3 * whole.abs().max()  # two roundings of fp16


class WidestTensors(TorchDispatchMode):
    """Notes the rows of every tensor that an operation makes with one column for each token of the vocabulary."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows, self.projected = vocabulary, [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and self.vocabulary in tensor.shape:
                self.rows.append(tensor.numel() // self.vocabulary)
                self.projected += self.rows[-1] * (operation is torch.ops.aten.mm.default)
        return result


def test_no_tensor_is_larger_than_a_chunk_and_prompts_never_reach_the_head():
    batch, chunk, vocabulary = awkward_batch(), 10, 997
    model = make_model(vocab_size=vocabulary, hidden_size=8)  # the head's own weight is smaller than a chunk
    policy = proven(Policy(model, head_bytes=budget_for(chunk, vocabulary)))
    with WidestTensors(vocabulary) as seen:
        output = policy(batch)
        assert seen.projected == len(batch.ids) > 7 * chunk
        kept = output.logprobs.grad_fn.kept
        assert 0 < sum(logits.nbytes for logits in kept.values()) <= policy.head_bytes / 2
        (output.logprobs + output.entropy).sum().backward()
    assert max(seen.rows) == chunk
    assert not kept


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_teachers_logits_are_made_in_chunks_too(beta):
    batch, chunk, vocabulary = awkward_batch(), 10, 997
    models = (make_model(vocab_size=vocabulary, hidden_size=8, seed=seed) for seed in (0, 1))
    policy, teacher = (proven(Policy(model, head_bytes=budget_for(chunk, vocabulary))) for model in models)
    with WidestTensors(vocabulary) as seen:
        policy(batch, kl_to=Target(teacher.distribution(batch), beta)).kl.sum().backward()
    assert max(seen.rows) == chunk


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("other_fast", [True, False])
def test_the_full_kl_works_between_any_two_paths(fast, other_fast):
    policy, other = (proven(Policy(make_model("gemma2", seed=seed), temperature=0.7)) for seed in (0, 1))
    batch = awkward_batch()
    own, fixed = (network.distribution(batch).logprobs(slice(None)) for network in (policy, other))
    policy.fast, other.fast = fast, other_fast
    expected = (own.exp() * (own - fixed)).sum(-1)
    torch.testing.assert_close(policy(batch, kl_to=other.distribution(batch)).kl, expected)


def test_a_users_module_may_forbid_tokens_with_minus_infinity():
    class Forbidding(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).masked_fill(torch.arange(104) == 103, -torch.inf)

    policy, batch = Policy(Forbidding(104, 104), temperature=0.5), awkward_batch()
    output = policy(batch, kl_to=policy.distribution(batch))
    loss = (output.logprobs + output.entropy + output.kl).sum()
    loss.backward()
    assert loss.isfinite() and policy.model.weight.grad.isfinite().all()
