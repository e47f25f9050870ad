"""Views and replicas, and what they rely on in torch's `Module`."""

import gc
import weakref
from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lit_rlhf.runtime.patches.modules import (
    COMPILED_PREFIX,
    SKIP,
    is_dropout,
    replica,
    uncompiled,
    view,
    with_parameters,
)

INPUTS = torch.arange(6.0).view(2, 3)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(3, 3), 1.0

    def forward(self, inputs):
        return self.linear(inputs) * self.scale


def doubled(model):
    return view(model, lambda module: {"scale": 2.0} if isinstance(module, Scaled) else None)


def copied(model):
    return view(model, lambda module: {})


def test_only_changed_modules_and_their_parents_are_copied():
    model = nn.Sequential(Scaled(), nn.Identity())
    found = doubled(model)
    assert torch.equal(found(INPUTS), 2 * model(INPUTS))
    assert [a is b for a, b in zip(found.modules(), model.modules(), strict=True)] == [False, False, True, True]
    assert view(model, lambda module: None) is model
    assert view(model, lambda module: SKIP if module is model[0] else {})[0] is model[0]


def test_a_module_that_stands_in_two_places_is_copied_once():
    found = doubled(nn.Sequential(shared := Scaled(), shared))
    assert found[0] is found[1] is not shared


def test_a_view_follows_parameters_that_are_swapped_as_fsdp2_does():
    model = Scaled()
    found = copied(model)
    model.linear.weight = nn.Parameter(torch.ones(3, 3))
    assert found.linear.weight is model.linear.weight


def test_what_is_done_to_a_view_stays_there():
    model, seen = nn.Sequential(nn.BatchNorm1d(3)), []
    found = copied(model).eval()
    found[0].running_mean = torch.ones(3)
    found[0].register_forward_pre_hook(lambda *_: seen.append("before"))
    found[0].register_forward_hook(lambda *_: seen.append("after"))
    found.append(nn.Identity())
    assert model[0].training and not model[0].running_mean.any() and len(model) == 1
    model(INPUTS)
    assert not seen


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward", "backward"])
def test_hooks_get_the_original_module_until_they_are_removed(kind):
    model, seen = Scaled(), []
    handle = getattr(model, f"register_{kind}_hook")(lambda module, *_: seen.append(module))
    output = doubled(model)(INPUTS.clone().requires_grad_())
    gc.collect()
    output.sum().backward()
    found = doubled(model)
    handle.remove()
    found(INPUTS.clone().requires_grad_()).sum().backward()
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
    assert torch.equal(doubled(model)(INPUTS), 2 * expected) and torch.equal(model(INPUTS), expected)


def test_a_replica_has_its_own_parameters_and_keeps_ties():
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), []
    model[1].weight = model[0].weight
    model.register_forward_hook(lambda *_: seen.append("hook"))
    for keep_hooks in (True, False):
        found = replica(model, lambda parameter: nn.Parameter(0 * parameter), keep_hooks=keep_hooks)
        assert found[0].weight is found[1].weight and not found(INPUTS).any() and not found[0].training
    assert seen == ["hook"] and model[0].weight.all() and model[0].training


def test_copies_are_freed_without_the_garbage_collector(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    model = nn.Sequential(Scaled())
    model[0].register_forward_hook(lambda *_: None)
    found = doubled(replica(model, lambda parameter: nn.Parameter(parameter.clone()), keep_hooks=True))
    parts = [weakref.ref(part) for part in (*found.modules(), *found.parameters())]
    del found
    assert not any(part() is not None for part in parts)


def test_every_kind_of_dropout_is_known():
    kinds = [getattr(nn, name) for name in dir(nn) if "Dropout" in name]
    assert all(is_dropout(kind()) for kind in kinds) and not is_dropout(nn.Identity())


def test_other_parameters_hold_for_the_copy_alone():
    layer = nn.Linear(3, 3)
    before, copy = layer(INPUTS), with_parameters(layer, {"weight": torch.eye(3)})
    assert torch.equal(copy.forward(INPUTS), INPUTS + layer.bias) and torch.equal(layer(INPUTS), before)


def test_the_module_inside_a_compiled_one_and_the_prefix_of_its_weights():
    layer = torch.nn.Linear(2, 2)
    compiled = torch.compile(layer, backend="eager")
    assert uncompiled(compiled) is layer and uncompiled(layer) is layer
    assert next(iter(compiled.state_dict())) == f"{COMPILED_PREFIX}weight"
