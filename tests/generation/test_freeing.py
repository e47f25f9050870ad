"""The KV cache and the sampler's weights are freed when sampling ends, without the garbage collector's help."""

import gc
import weakref
from functools import partial
from types import MethodType
from unittest.mock import patch

import pytest

from lit_rlhf import LoRA, Sampling
from lit_rlhf.generation import builtin
from lit_rlhf.generation.engine import Engine
from lit_rlhf.models import network
from tests.agents.episodes import RESEARCH
from tests.environments.common import look_up
from tests.families import make_family
from tests.images.common import ROWS, save_vlm
from tests.processes.jobs import make_strategy
from tests.processes.launch import launch_shared
from tests.runs import PROMPTS, fit, make_data, make_module
from tests.tiny import make_model


def run_of(kind, request):
    """Return a policy, its prompts, and its module's options."""
    if kind == "multimodal":
        return save_vlm(request.getfixturevalue("tmp_path"), "qwen3_vl"), ROWS, {}
    if kind == "trained tower":
        return save_vlm(request.getfixturevalue("tmp_path"), "gemma3"), ROWS, {"vision": {"train": True}}
    if kind == "tools":
        return request.getfixturevalue("caller"), PROMPTS, {"tools": [look_up], "sampling": Sampling(max_new_tokens=80)}
    if kind == "agent":
        return request.getfixturevalue("caller"), PROMPTS, RESEARCH
    if kind == "lora":
        return make_model(vocab_size=16), PROMPTS, {"lora": LoRA(r=2)}
    if kind == "patched":  # Hub kernels and accelerate's hooks set a `forward` on a module in these two ways.
        model = make_model(vocab_size=16)
        for module, bind in ((model, MethodType), (model.lm_head, partial), (model.model.layers[0].mlp, MethodType)):
            module.forward = bind(type(module).forward, module)
        return model, PROMPTS, {}
    if kind == "dense":
        return make_model(vocab_size=16), PROMPTS, {}
    return make_family({"hybrid": "qwen3_5", "experts": "gpt_oss"}[kind]), PROMPTS, {}


def left_after_sampling(policy, prompts, options, **trainer_options):
    """Run a round. Return the kinds of object that sampling made, and those of them that are alive for the reward."""
    watched = []
    alive = []

    def watch(kind, objects):
        watched.extend((kind, weakref.ref(each)) for each in objects)

    def watching_weights(kind, make_copy):
        def watched_copy(model, **settings):
            copy = make_copy(model, **settings)
            watch(kind, copy.parameters())
            return copy

        return watched_copy

    def watched_step(engine, step=Engine.step):
        stopped = step(engine)
        watch("cache", [engine.cache, engine.states, *(tensor for layer in engine.cache.layers for tensor in layer)])
        return stopped

    def reward(completions):
        alive.append({kind for kind, reference in watched if reference() is not None})
        return list(range(len(completions)))

    module = make_module(policy=policy, reward=reward, **{"sampling": Sampling(max_new_tokens=4)} | options)
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with (
            patch.object(builtin, "for_decoding", watching_weights("weights", builtin.for_decoding)),
            patch.object(network, "replicate", watching_weights("gathered weights", network.replicate)),
            patch.object(Engine, "step", watched_step),
        ):
            fit(module, make_data(prompts), **trainer_options)
    finally:
        if was_collecting:
            gc.enable()
    return {kind for kind, _ in watched}, alive[0]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "kind", ["dense", "lora", "hybrid", "experts", "multimodal", "trained tower", "tools", "agent", "patched"]
)
def test_the_cache_and_the_samplers_weights_are_freed_before_scoring(kind, request):
    assert left_after_sampling(*run_of(kind, request)) == ({"cache", "weights"}, set())


def on_sharded_ranks(policy, strategy, options):
    return left_after_sampling(policy, PROMPTS, options, strategy=make_strategy(strategy), devices=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "options"),
    [("zero3", {}), ("zero3", {"lockstep": True}), ("fsdp2", {}), ("fsdp2", {"fast_path": False})],
)
def test_so_is_the_gathered_copy_of_a_sharded_policy(base, strategy, options):
    made, alive = launch_shared(on_sharded_ranks, base, strategy, options)
    assert ("cache" if "lockstep" in options else "gathered weights") in made
    assert not alive


@pytest.mark.slow
@pytest.mark.parametrize("fast_path", [True, False])
def test_an_agents_episodes_do_not_keep_that_copy(caller, fast_path):
    options = RESEARCH | {"fast_path": fast_path, "importance_cap": 2.0}
    made, alive = launch_shared(on_sharded_ranks, caller, "fsdp2", options)
    assert "gathered weights" in made
    assert not alive
