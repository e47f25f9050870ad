"""The chunked head gives the values and gradients of plain autograd, in bounded memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_rlhf.models import head
from lit_rlhf.models.head import Distribution, LogitRule, Target, chunked_statistics
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import awkward_batch, verified
from tests.tiny import make_model

TOKENS = 23
HIDDEN = 8
VOCABULARY = 31
TARGETS = torch.arange(TOKENS) * 5 % VOCABULARY


def budget_for(rows, vocabulary):
    """Return the byte budget that gives chunks of this many rows."""
    return rows * vocabulary * 4 * head._CHUNKS_IN_BUDGET


def random_distribution(seed, rule):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(TOKENS, HIDDEN), (VOCABULARY, HIDDEN), (VOCABULARY,)]
    return Distribution(*(torch.randn(shape, generator=generator).requires_grad_() for shape in shapes), rule)


def plain_logprobs(distribution):
    """Return all the log-probs (T, V) of a distribution, with plain PyTorch."""
    inputs, weight, bias, rule = distribution
    logits = (inputs @ weight.T + bias) * rule.scale
    if rule.soft_cap:
        logits = rule.soft_cap * torch.tanh(logits / rule.soft_cap)
    return (logits / rule.temperature).log_softmax(-1)


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.5, None, 0.5), LogitRule(0.7, 2.0, 1.3)], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 64], ids=["recomputed", "partly kept", "one chunk"])
@pytest.mark.parametrize("used", [[0], [1], [2], [0, 1, 2]], ids=["logprobs", "entropy", "kl", "all"])
def test_values_and_gradients_are_autograds(monkeypatch, rule, rows, used):
    monkeypatch.setattr(head, "_CPU_CACHE_BYTES", 3 * 4 * VOCABULARY)  # strips of three rows
    policy = random_distribution(0, rule)
    other = random_distribution(1, rule)
    logprobs = plain_logprobs(policy)
    expected = (
        logprobs[range(TOKENS), TARGETS],
        -(logprobs.exp() * logprobs).sum(-1),
        (logprobs.exp() * (logprobs - plain_logprobs(other).detach())).sum(-1),
    )
    actual = chunked_statistics(policy, TARGETS, other, budget_for(rows, VOCABULARY))
    torch.testing.assert_close(actual, expected)

    def gradients(outputs):
        loss = sum(outputs[index] @ (torch.arange(TOKENS) + index).cos() for index in used)
        return dict(zip(("inputs", "weight", "bias"), torch.autograd.grad(loss, policy[:3]), strict=True))

    assert_same_tensors(gradients(actual), gradients(expected), tolerance=1e-5)


@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.7, 2.0, 1.3)], ids=str)
@pytest.mark.parametrize(
    ("used", "beta"),
    [([0], 1), ([1], 1), ([2], 1), ([2], 0), ([2], 0.3)],
    ids=["logprobs", "entropy", "kl", "forward", "jsd"],
)
def test_in_16_bits_each_row_of_the_weights_gradient_is_written_once(rule, used, beta):
    policy = random_distribution(0, rule)
    other = random_distribution(1, rule)
    gradients = []
    for rows in (64, 9):  # one chunk, and then several, for which backward goes by slabs
        with torch.autocast("cpu", torch.float16):
            target = Target(head.in_working_dtype(other), beta)
            outputs = chunked_statistics(policy, TARGETS, target, budget_for(rows, VOCABULARY))
        with VocabularyWideTensors(VOCABULARY) as seen:
            gradients.append(torch.autograd.grad(outputs[used[0]] @ torch.arange(TOKENS).cos(), policy[:3]))
    node = outputs[0].grad_fn
    assert [chunk.stop - chunk.start for chunk in node.chunks] == [8, 8, 7]
    assert [slab.stop - slab.start for slab in node.slabs] == [8, 8, 8, 7]
    assert seen.projected == 0
    for by_chunk, by_slabs in zip(*gradients, strict=True):
        assert (by_chunk - by_slabs).abs().max() < 2e-3 * by_chunk.abs().max()  # two roundings of fp16


class VocabularyWideTensors(TorchDispatchMode):
    """Watches every new tensor that has one column for each token of the vocabulary.

    Attributes:
        rows: The number of rows of each such tensor.
        projected: The total number of rows that matmuls made.
    """

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary = vocabulary
        self.rows = []
        self.projected = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and self.vocabulary in tensor.shape:
                self.rows.append(tensor.numel() // self.vocabulary)
                if operation is torch.ops.aten.mm.default:
                    self.projected += self.rows[-1]
        return result


def test_no_tensor_is_larger_than_a_chunk_and_prompts_never_reach_the_head():
    batch = awkward_batch()
    chunk = 10
    vocabulary = 997
    model = make_model(vocab_size=vocabulary, hidden_size=8)  # the head's own weight is smaller than a chunk
    policy = verified(Policy(model, head_bytes=budget_for(chunk, vocabulary)))
    with VocabularyWideTensors(vocabulary) as seen:
        output = policy(batch)
        assert seen.projected == len(batch.ids) > 7 * chunk
        kept = output.logprobs.grad_fn.kept
        assert 0 < sum(logits.nbytes for logits in kept.values()) <= policy.head_bytes / 2
        (output.logprobs + output.entropy).sum().backward()
    assert max(seen.rows) == chunk
    assert not kept


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_teachers_logits_are_made_in_chunks_too(beta):
    batch = awkward_batch()
    chunk = 10
    vocabulary = 997
    models = (make_model(vocab_size=vocabulary, hidden_size=8, seed=seed) for seed in (0, 1))
    policy, teacher = (verified(Policy(model, head_bytes=budget_for(chunk, vocabulary))) for model in models)
    with VocabularyWideTensors(vocabulary) as seen:
        policy(batch, kl_to=Target(teacher.distribution(batch), beta)).kl.sum().backward()
    assert max(seen.rows) == chunk


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("other_fast", [True, False])
def test_the_full_kl_works_between_any_two_paths(fast, other_fast):
    policy, other = (verified(Policy(make_model("gemma2", seed=seed), temperature=0.7)) for seed in (0, 1))
    batch = awkward_batch()
    logprobs = policy.distribution(batch).logprobs(slice(None))
    other_logprobs = other.distribution(batch).logprobs(slice(None))
    expected = (logprobs.exp() * (logprobs - other_logprobs)).sum(-1)
    policy.fast = fast
    other.fast = other_fast
    torch.testing.assert_close(policy(batch, kl_to=other.distribution(batch)).kl, expected)


def test_a_users_module_may_forbid_tokens_with_minus_infinity():
    class Forbidding(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).masked_fill(torch.arange(104) == 103, -torch.inf)

    policy = Policy(Forbidding(104, 104), temperature=0.5)
    batch = awkward_batch()
    output = policy(batch, kl_to=policy.distribution(batch))
    loss = (output.logprobs + output.entropy + output.kl).sum()
    loss.backward()
    assert loss.isfinite()
    assert policy.model.weight.grad.isfinite().all()
