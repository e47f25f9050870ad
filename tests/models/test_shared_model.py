"""No pass edits the user's model or its config, so other threads may use them, and passes may run side by side."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import transformers

from lit_rlhf import LoRA, Request, Sampling, UsageError
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler, PolicyView
from lit_rlhf.models import lora
from lit_rlhf.models.critic import Trunk
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.reference import AdapterReference, FrozenPolicy
from lit_rlhf.models.scoring import ScoringNetwork
from tests.models.common import awkward_batch, eager, gradients, row_by_row_logprobs, verified
from tests.tiny import make_model

IDS = torch.tensor([[3, 4, 5, 6]])
BATCH = awkward_batch()
both_paths = pytest.mark.parametrize("fast", [True, False], ids=["fast", "fallback"])


def state_of(model):
    """Return every attribute of every module and of the config, with the contents of their dicts and lists."""

    def contents(value):
        if isinstance(value, dict):
            return [(key, id(item)) for key, item in value.items()]
        if isinstance(value, list):
            return list(value)
        return id(value)

    return [{name: contents(value) for name, value in vars(part).items()} for part in (model.config, *model.modules())]


def stock_output(model):
    with torch.no_grad():
        return model(IDS)[0]


@contextmanager
def watched(model):
    """Check from another thread that the model is unchanged, whenever the block calls one of its modules."""
    main_thread = threading.current_thread()
    findings = []

    def is_stock():
        return state_of(model) == state and torch.equal(stock_output(model), expected)

    def look(module, inputs):
        if threading.current_thread() is main_thread:
            findings.append(other_thread.submit(is_stock).result())

    names = ("embed_tokens", "layers.1.input_layernorm", "lm_head", "score")
    hooks = [module.register_forward_pre_hook(look) for name, module in model.named_modules() if name.endswith(names)]
    with ThreadPoolExecutor(1) as other_thread:
        expected = other_thread.submit(stock_output, model).result()
        state = state_of(model)
        yield findings
    assert findings
    assert all(findings)
    assert state_of(model) == state
    for hook in hooks:
        hook.remove()


def on_path(network, fast):
    """Put a network that passes the start-up check on the fast path or on the fallback."""
    assert verified(network).fast
    network.fast = fast
    return network


def move_adapter(model):
    for name, parameter in model.named_parameters():
        if "lora_B.default" in name or "modules_to_save.default" in name:
            parameter.data += torch.arange(parameter.numel()).cos().view_as(parameter) / 10


def adapted(fast=True, *, copy_adapter=False, **options):
    """Return a policy whose adapter has moved away from its reference, and that reference."""
    model = make_model()
    lora.add_adapter(model, LoRA(r=2, lora_dropout=0.5, modules_to_save=["model.norm"]))
    policy = Policy(model, **options)
    reference = AdapterReference(policy, copy_adapter=copy_adapter)
    move_adapter(policy.model)
    return on_path(policy, fast), reference


def sample(network):
    sampler = LocalSampler(1024)
    requests = [Request(prompt_ids=[3, 4], seeds=[0, 1])]
    with network.sampling_model(gather=True) as model:
        assert not any(module.training for module in model.modules())
        sampler.choose_loop(model, [[3, 4]], Ranks(), try_engine=network.fast)
        assert (sampler.loop is None) == network.fast
        return sampler.sample(PolicyView(model, None, frozenset()), requests, Sampling(max_new_tokens=3))


@both_paths
@pytest.mark.parametrize(
    ("network_class", "model_class"),
    [
        (Policy, transformers.AutoModelForCausalLM),
        (Trunk, transformers.AutoModel),
        (ScoringNetwork, transformers.AutoModelForSequenceClassification),
    ],
)
def test_forward_and_its_recomputation_in_backward_leave_the_model_as_stock(network_class, model_class, fast):
    network = on_path(network_class(make_model(kind=model_class), gradient_checkpointing=True), fast)
    with watched(network.model) as findings:
        loss = network.probe(BATCH).sum()
        in_forward = len(findings)
        loss.backward()
        assert len(findings) > in_forward


@both_paths
@pytest.mark.parametrize("kind", ["frozen", "bare base", "frozen adapter"])
def test_a_references_passes_and_sampling_leave_the_model_as_stock(kind, fast):
    policy, reference = adapted(fast, copy_adapter=kind == "frozen adapter")
    model = policy.model
    base = on_path(Policy(make_model()), fast)
    if kind == "frozen":
        model = make_model()
        reference = on_path(FrozenPolicy(model, like=policy), fast)
    with watched(model):
        logprobs = reference(BATCH).logprobs
        all_logprobs = reference.distribution(BATCH).logprobs(slice(None))
        episodes = sample(reference)
    assert torch.equal(logprobs, base(BATCH).logprobs)
    assert not torch.equal(logprobs, policy(BATCH).logprobs)
    assert torch.equal(all_logprobs, base.distribution(BATCH).logprobs(slice(None)))
    assert episodes == sample(base) != sample(policy)


@both_paths
def test_sampling_leaves_the_model_as_stock_and_in_train_mode(fast):
    policy = on_path(Policy(make_model()), fast)
    expected = eager(policy.model).generate(IDS, max_new_tokens=3, do_sample=False)
    with watched(policy.model):
        sample(policy)
        with policy.sampling_model(gather=True) as model:  # as a user's sampler may
            assert torch.equal(model.generate(IDS, max_new_tokens=3, do_sample=False), expected)
    assert policy.model.training


def test_a_noisy_model_runs_in_eval_mode_without_being_switched():
    policy = verified(Policy(make_model("falcon", hidden_dropout=0.5)))  # it reads that from its config
    expected = policy(BATCH).logprobs
    modes = []
    policy.model.train()  # as Lightning does after validation
    policy.model.lm_head.register_forward_pre_hook(lambda *_: modes.append(policy.model.training))
    assert policy.needs_eval_mode
    assert torch.equal(policy(BATCH).logprobs, expected)
    assert modes == [True]


def test_a_config_that_asks_for_hidden_states_gains_no_hooks_with_each_pass():
    policy = verified(Policy(make_model("xglm", ffn_dim=32, output_hidden_states=True)))
    state = state_of(policy.model)
    policy(BATCH)
    assert state_of(policy.model) == state


@both_paths
def test_the_policy_its_reference_and_the_stock_model_run_in_threads_at_once(fast):
    policy, reference = adapted(fast, gradient_checkpointing=True)

    def update():
        logprobs = policy(BATCH).logprobs
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        return logprobs, *torch.autograd.grad(logprobs.sum(), trained)

    jobs = [update, lambda: reference(BATCH).logprobs, partial(stock_output, policy.model)]
    expected = [job() for job in jobs]
    layers = policy.model.model.layers
    barrier = threading.Barrier(len(jobs), timeout=60)
    waits = threading.local()

    def meet(module, inputs):
        """Keep all jobs in the same layer of their forward pass. The recomputation in backward runs alone."""
        waits.count = getattr(waits, "count", 0) + 1
        if waits.count <= len(layers):
            barrier.wait()

    for layer in layers:
        layer.mlp.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(len(jobs)) as pool:
        actual = list(pool.map(lambda job: job(), jobs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copied_network_follows_its_own_model(clone):
    policy = verified(Policy(make_model(), gradient_checkpointing=True))
    before = policy(BATCH).logprobs
    twin = clone(policy).double()
    twin.model.model.layers[0].mlp = make_model(seed=1).double().model.layers[0].mlp
    actual = twin(BATCH).logprobs
    expected = row_by_row_logprobs(eager(twin.model), BATCH)
    torch.testing.assert_close(actual, expected.float())
    assert len(gradients(actual.sum(), twin)) == len(list(policy.parameters()))
    assert torch.equal(policy(BATCH).logprobs, before)


def test_a_wrapped_forward_keeps_the_fast_path_and_the_reference():
    policy, reference = adapted()
    expected = reference(BATCH).logprobs
    for layer in policy.model.model.layers:
        layer.forward = torch.autocast("cpu", enabled=False)(layer.forward)
    assert verified(policy).fast
    assert torch.equal(reference(BATCH).logprobs, expected)


def test_a_forward_that_hides_its_module_is_refused_by_the_adapter_reference():
    policy, _ = adapted()
    layer = policy.model.model.layers[1]
    hidden = [layer.forward]
    layer.forward = lambda *arguments, **options: hidden[0](*arguments, **options)
    with pytest.raises(UsageError, match="model.layers.1 hides its module.*`reference`"):
        AdapterReference(policy, copy_adapter=False)
    assert not verified(policy).fast


@pytest.mark.lengthy
def test_a_compiled_module_is_compiled_once_and_not_for_each_view():
    torch.compiler.reset()  # Earlier tests may have used up the recompilations that torch allows this layer.
    policy = verified(Policy(make_model(num_hidden_layers=1)))
    expected = policy(BATCH).logprobs
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    policy.model.model.layers[0].compile(backend=backend)
    torch.testing.assert_close(policy(BATCH).logprobs, expected)
    compiled = len(graphs)
    policy(BATCH)
    assert 0 < compiled == len(graphs)
