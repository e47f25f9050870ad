"""Recurrent layers, sinks and chunks in the engine, through every way that a sequence can pause and go on."""

import functools

import pytest
import torch

from lit_rlhf import Request, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation import cache
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.graphs import TracedSteps
from lit_rlhf.models import parts
from lit_rlhf.models.parts import is_recurrent_layer
from tests.families import make_family, of_kind
from tests.generation.common import (
    assert_the_stock_model_agrees,
    make_engine,
    run_episodes,
)

pytestmark = pytest.mark.usefixtures("without_gradients")

REQUESTS = [
    Request(prompt_ids=ids, seeds=[10 * len(ids) + ids[0], ids[0]]) for ids in ([3, 4, 6, 7, 8, 10, 11], [4], [6])
]


@functools.cache
def model_of(family):
    """Return a model with strong states. As initialised, Mamba's are too faint to show when one is lost."""
    settings = {}
    if family == "rwkv":
        settings["num_hidden_layers"] = 2
    model = make_family(family, **settings).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("dt_bias", "dt_proj.bias", "A_log")):
            parameter.data.zero_()
        if name.endswith(("x_proj.weight", "conv1d.weight")):
            parameter.data.mul_(3)
    return model


@pytest.mark.lengthy
@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("family", [*of_kind("hybrid", "recurrent"), "gpt_oss", "llama4_text"])
def test_turns_have_the_log_probs_of_one_stock_forward(family):
    model = model_of(family)
    assert_the_stock_model_agrees(
        model, run_episodes(make_engine(model), REQUESTS, eagerness=0.3, add_late=True), REQUESTS
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "options",
    [{"cache_tokens": 64}, {"max_rows": 2}, {"steps_per_read": 4}, {"graphs": TracedSteps(), "steps_per_read": 3}],
    ids=["preempted", "few rows", "drawn past a stop", "traced beside paused rows"],
)
def test_a_state_is_never_lost_or_advanced_twice(options):
    model = model_of("qwen3_5")
    engine = make_engine(model, **options)
    assert_the_stock_model_agrees(model, run_episodes(engine, REQUESTS, eagerness=0.3), REQUESTS)
    assert engine.graphed_step.failure is None


@pytest.mark.parametrize("family", ["lfm2", "rwkv"])
def test_a_prompt_is_read_once_and_all_rows_decode_together(family):
    model = make_family(family).eval()
    shapes = []
    mixer = next(filter(is_recurrent_layer, model.modules()))
    layer = next(child for child in mixer.children() if type(child) is torch.nn.Linear)
    layer.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    make_engine(model, Sampling(max_new_tokens=3), frozenset()).finish(REQUESTS)
    assert shapes == [(1, 7), (2, 1), (6, 1), (6, 1)]


def test_a_model_whose_state_is_not_resumed_stays_out_of_the_engine(monkeypatch):
    convolving = parts._run_cached_layer

    def forgetful(module, stock, name, hidden, state):
        is_reading_a_reply = state and hidden.shape[1] > 1
        if is_reading_a_reply:
            state = None
        return convolving(module, stock, name, hidden, state)

    monkeypatch.setattr(parts, "_run_cached_layer", forgetful)
    sampler = LocalSampler(None)
    sampler.choose_loop(model_of("qwen3_next"), [[3, 4, 5], [6]], Ranks(), try_engine=True)
    assert sampler.path == "fallback"


def test_states_take_a_share_of_memory(monkeypatch):
    monkeypatch.setattr(cache, "total_bytes", lambda device: 64 * 2**30)
    rows = [cache.rows_for(torch.device("cpu"), size, 512) for size in (0, 2**20, 48 * 2**20, 2**40)]
    assert rows == [512, 512, 64, 1]
