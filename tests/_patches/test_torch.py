"""The private parts of torch."""

import gc
import weakref
from functools import partial
from types import MethodType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

from lit_rlhf._patches.torch import (
    COMPILED_PREFIX,
    SKIP,
    collectives_begun,
    count_of_writes,
    is_dropout,
    linear,
    replica,
    shared_store,
    trace,
    uncompiled,
    view,
    with_parameters,
)
from tests.processes.launch import launch

INPUTS = torch.arange(6.0).view(2, 3)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.scale = 1.0

    def forward(self, inputs):
        return self.linear(inputs) * self.scale


def doubled(model):
    """Return a view in which each `Scaled` doubles its output."""
    return view(model, lambda module: {"scale": 2.0} if isinstance(module, Scaled) else None)


def copied(model):
    """Return a view in which every module is an unchanged copy."""
    return view(model, lambda module: {})


def test_only_changed_modules_and_their_parents_are_copied():
    model = nn.Sequential(Scaled(), nn.Identity())
    copy = doubled(model)
    assert torch.equal(copy(INPUTS), 2 * model(INPUTS))
    assert [a is b for a, b in zip(copy.modules(), model.modules(), strict=True)] == [False, False, True, True]
    assert view(model, lambda module: None) is model
    assert view(model, lambda module: SKIP if module is model[0] else {})[0] is model[0]


def test_a_module_that_stands_in_two_places_is_copied_once():
    shared = Scaled()
    copy = doubled(nn.Sequential(shared, shared))
    assert copy[0] is copy[1] is not shared


def test_a_view_follows_parameters_that_are_swapped_as_fsdp2_does():
    model = Scaled()
    copy = copied(model)
    model.linear.weight = nn.Parameter(torch.ones(3, 3))
    assert copy.linear.weight is model.linear.weight


def test_what_is_done_to_a_view_stays_there():
    model = nn.Sequential(nn.BatchNorm1d(3))
    seen = []
    copy = copied(model).eval()
    copy[0].running_mean = torch.ones(3)
    copy[0].register_forward_pre_hook(lambda *_: seen.append("before"))
    copy[0].register_forward_hook(lambda *_: seen.append("after"))
    copy.append(nn.Identity())
    assert model[0].training
    assert not model[0].running_mean.any()
    assert len(model) == 1
    model(INPUTS)
    assert not seen


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward", "backward"])
def test_hooks_get_the_original_module_until_they_are_removed(kind):
    model = Scaled()
    seen = []
    handle = getattr(model, f"register_{kind}_hook")(lambda module, *_: seen.append(module))
    output = doubled(model)(INPUTS.clone().requires_grad_())
    gc.collect()
    output.sum().backward()
    copy = doubled(model)
    handle.remove()
    copy(INPUTS.clone().requires_grad_()).sum().backward()
    assert seen == [model]


def test_hooks_may_replace_keywords():
    model = Scaled()
    model.register_forward_pre_hook(lambda _, args, kwargs: ((), {"inputs": 0 * kwargs["inputs"]}), with_kwargs=True)
    assert torch.equal(doubled(model)(inputs=INPUTS)[0], 2 * model.linear.bias)


def test_a_weight_that_a_hook_computes_is_current():
    model = prune.identity(nn.Linear(3, 3), "weight")
    model.weight_orig.data += 1
    assert torch.equal(copied(model)(INPUTS), model(INPUTS))


def closure(module):
    inner = module.forward
    module.forward = lambda inputs: inner(inputs)


@pytest.mark.parametrize(
    "replace",
    [
        lambda module: setattr(module, "forward", MethodType(Scaled.forward, module)),
        lambda module: setattr(module, "forward", partial(Scaled.forward, module)),
        lambda module: setattr(module, "forward", lambda inputs, inner=module.forward: inner(inputs)),
        lambda module: setattr(module, "forward", torch.autocast("cpu", enabled=False)(module.forward)),
        closure,
        lambda module: module.compile(backend="eager"),
    ],
    ids=["method", "partial", "default", "decorator", "closure", "compiled"],
)
def test_a_forward_that_is_bound_to_the_original_is_bound_to_the_copy(replace):
    model = Scaled()
    expected = model(INPUTS)
    replace(model)
    assert torch.equal(doubled(model)(INPUTS), 2 * expected)
    assert torch.equal(model(INPUTS), expected)


def test_a_replica_has_its_own_parameters_and_keeps_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    seen = []
    model[1].weight = model[0].weight
    model.register_forward_hook(lambda *_: seen.append("hook"))
    for keep_hooks in (True, False):
        copy = replica(model, lambda parameter: nn.Parameter(0 * parameter), keep_hooks=keep_hooks)
        assert copy[0].weight is copy[1].weight
        assert not copy(INPUTS).any()
        assert not copy[0].training
    assert seen == ["hook"]
    assert model[0].weight.all()
    assert model[0].training


def test_copies_are_freed_without_the_garbage_collector(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    model = nn.Sequential(Scaled())
    model[0].register_forward_hook(lambda *_: None)
    copy = doubled(replica(model, lambda parameter: nn.Parameter(parameter.clone()), keep_hooks=True))
    parts = [weakref.ref(part) for part in (*copy.modules(), *copy.parameters())]
    del copy
    assert not any(part() is not None for part in parts)


def test_every_kind_of_dropout_is_known():
    kinds = [getattr(nn, name) for name in dir(nn) if "Dropout" in name]
    assert all(is_dropout(kind()) for kind in kinds)
    assert not is_dropout(nn.Identity())


def test_other_parameters_hold_for_the_copy_alone():
    layer = nn.Linear(3, 3)
    before = layer(INPUTS)
    copy = with_parameters(layer, {"weight": torch.eye(3)})
    assert torch.equal(copy.forward(INPUTS), INPUTS + layer.bias)
    assert torch.equal(layer(INPUTS), before)


def test_the_module_inside_a_compiled_one_and_the_prefix_of_its_weights():
    layer = torch.nn.Linear(2, 2)
    compiled = torch.compile(layer, backend="eager")
    assert uncompiled(compiled) is layer
    assert uncompiled(layer) is layer
    assert next(iter(compiled.state_dict())) == f"{COMPILED_PREFIX}weight"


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
        given = torch.arange(6.0).view(2, 3)
        calls = []
        with trace(calls):
            output = BLOCKS[name](given)
        given.copy_(given.cos())
        for call in calls:
            call()
        torch.testing.assert_close(output, BLOCKS[name](given))


@MODES
def test_views_and_empty_tensors_need_no_call(mode):
    with mode():
        given = torch.ones(2, 3)
        calls = []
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


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_update_is_counted_and_a_backward_pass_is_not(options):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([weight], **options)
    counts = []
    for _ in range(2):
        for phase in (weight.sum().backward, optimizer.step):
            counts.append(count_of_writes([optimizer]))
            phase()
    counts.append(count_of_writes([optimizer]))
    assert counts[0] == counts[1] < counts[2] == counts[3] < counts[4]


def count_one_collective():
    dist.init_process_group("gloo")
    (before,) = collectives_begun()
    dist.all_reduce(torch.ones(1))
    shared_store().set(f"rank {dist.get_rank()}", "here")
    return collectives_begun()[0] - before, shared_store().get("rank 1"), dist.barrier()


@pytest.mark.slow
def test_collectives_are_counted_and_the_store_is_shared():
    assert launch(count_one_collective, 2)[:2] == (1, b"here")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_private_operator_is_a_linear_layer_on_any_strides():
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(*shape, generator=generator) for shape in ((7, 5), (7, 9), (9,)))
    torch.testing.assert_close(linear(inputs.T, weight.T, bias), inputs.T @ weight + bias)
