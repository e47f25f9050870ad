"""New weights reach the server whole, and a server that lacks them is found out."""

import copy
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from lit_rlhf import LoRA, Sampling, UsageError
from lit_rlhf.generation.vllm import transfer
from lit_rlhf.generation.weight_sync import Weights
from tests.generation.vllm.common import ADAPTER, LONG, largest_gap, make_client, on, roll_out, take_a_large_step
from tests.generation.vllm.served import save_served
from tests.runs import fit, make_data

FORMS = {
    "whole": {},
    "adapter": {"lora": ADAPTER},
    "modules_to_save": {"lora": LoRA(r=4, target_modules=["q_proj"], modules_to_save=["norm", "down_proj"])},
    "qlora": {"lora": ADAPTER, "quantization": "nf4"},
}


@pytest.mark.parametrize("form", FORMS)
def test_after_a_large_step_a_cached_prompt_gives_the_new_logprobs(client, form):
    module = client(**FORMS[form])
    for step in range(2):
        assert largest_gap(module.policy.model, roll_out(module, [LONG])) < 1e-4
        before = copy.deepcopy(module.policy.model)
        take_a_large_step(module, step)
    samples = roll_out(module, [LONG])
    assert largest_gap(module.policy.model, samples) < 1e-4 and largest_gap(before, samples) > 0.01


@pytest.mark.parametrize(("form", "merge"), [("whole", False), ("adapter", False), ("adapter", True), ("qlora", False)])
def test_the_server_gets_every_name_that_it_has_or_the_adapter_alone(stand_in, tmp_path, form, merge):
    server = stand_in()
    module = make_client(server, on(server, merge_lora=merge), **FORMS[form])
    for step in range(3):
        take_a_large_step(module, step)
        roll_out(module), roll_out(module)
    assert len(server.loaded) == 3 and len(list(tmp_path.glob("vllm-weights-*/*/"))) == 1
    if form == "adapter" and not merge:
        assert len(server.loaded[-1]) == 2 * 7 and all("lora_" in name for name in server.loaded[-1])
        assert len(server.adapters) == 1 and server.label == "default"
    else:
        assert server.loaded[-1].keys() == dict(server.model.named_parameters()).keys()
    module.collector.close()
    assert not server.adapters and not list(tmp_path.iterdir())


@pytest.mark.lengthy
@pytest.mark.parametrize("merge", [False, True])
def test_a_hundred_syncs_leave_a_bf16_base_as_it_was_loaded(stand_in, merge):
    server = stand_in(dtype="bfloat16")
    module = make_client(server, on(server, merge_lora=merge), lora=ADAPTER, model_kwargs={"dtype": "bfloat16"})
    frozen = {name: p.clone() for name, p in module.named_parameters() if not p.requires_grad}
    start = {name: p.clone() for name, p in module.named_parameters() if p.requires_grad}
    with closing(module.collector):
        for step in range(100):
            module.load_state_dict(start)
            take_a_large_step(module, step)
            roll_out(module, group_size=1, sampling=Sampling(max_new_tokens=1))
    assert len(server.loaded) == 100 and {p.dtype for p in frozen.values()} == {torch.bfloat16}
    assert all(torch.equal(module.get_parameter(name), value) for name, value in frozen.items())


def test_whole_weights_travel_in_the_servers_dtype(stand_in):
    module = make_client(server := stand_in(dtype="bfloat16"))
    with closing(module.collector):
        roll_out(module)
    assert {tensor.dtype for tensor in server.loaded[0].values()} == {torch.bfloat16}
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}


def test_an_adapter_on_another_base_stops_the_run(client, tmp_path):
    with pytest.raises(UsageError, match="is not the policy's base"):
        roll_out(client(policy=save_served(tmp_path / "other", seed=1), lora=ADAPTER))


def test_an_adapter_on_a_base_that_an_earlier_run_replaced_stops_the_run(client):
    roll_out(client())
    with pytest.raises(UsageError, match="Restart the server"):
        roll_out(client(lora=ADAPTER))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"hidden_size": 128}, r"shape \(111, 64\), and the policy's \(111, 128\)"),
        ({"num_hidden_layers": 2}, "must serve the policy's model"),
    ],
)
def test_a_model_of_other_sizes_stops_the_run_and_the_server_keeps_its_weights(client, tmp_path, sizes, message):
    with pytest.raises(UsageError, match=message):
        roll_out(client(policy=save_served(tmp_path / "other", **sizes)))
    assert roll_out(client(lora=ADAPTER))


def test_a_folder_that_the_server_cannot_see_stops_the_run_and_not_the_server(client):
    for lora in (None, ADAPTER):
        with (
            patch.object(Weights, "save"),
            patch.object(transfer, "write_file"),
            pytest.raises(UsageError, match="see `folder` at the same path"),
        ):
            roll_out(client(lora=lora))
    assert roll_out(client(lora=ADAPTER))


def test_a_model_that_differs_in_its_config_alone_stops_the_run(client, tmp_path):
    with pytest.raises(UsageError, match="is another model than the policy"):
        roll_out(client(policy=save_served(tmp_path / "other", hidden_act="relu")))


def test_untied_embeddings_are_refused_because_a_server_keeps_them_tied(client):
    with pytest.raises(UsageError, match="keeps them tied"):
        roll_out(client(lora=LoRA(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])))


def test_a_server_whose_context_is_too_short_names_the_flag(stand_in):
    module = make_client(stand_in(max_model_len=64))
    with closing(module.collector), pytest.raises(UsageError, match="Raise its --max-model-len"):
        roll_out(module, [LONG])


@pytest.mark.parametrize(
    ("ignored", "lr", "message"),
    [
        ("reload_weights", 1e-2, "is stale"),
        ("reload_weights", 1e-4, "is stale"),
        ("/reset_prefix_cache", 0.1, "cache"),
    ],
)
def test_weights_or_a_cache_that_stay_stop_the_run_at_the_first_sync(stand_in, ignored, lr, message):
    server = stand_in()
    server.ignores.add(ignored)
    module = make_client(server, lr=lr)
    with pytest.raises(UsageError, match=message):
        fit(module, max_epochs=3)
    assert module.trainer.global_step == 1


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"logprobs_mode": "raw_logprobs"}, {"sampling": Sampling(temperature=0.7)}, "mode processed_logprobs"),
        ({}, {"sampling": Sampling(top_p=0.9), "importance_cap": 2.0}, "mode raw_logprobs"),
        ({"max_lora_rank": 0}, {"lora": ADAPTER}, "--enable-lora"),
        ({"max_lora_rank": 2}, {"lora": ADAPTER}, "--max-lora-rank 8,"),  # vLLM would refuse the adapter's own 4.
        ({"lora_updating": False}, {"lora": ADAPTER}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.*--api-server-count 1"),
        ({"api_key": "secret"}, {}, "VLLM_API_KEY"),
    ],
    ids=str,
)
def test_a_missing_flag_stops_the_run_and_is_named(stand_in, tmp_path, flags, options, message):
    server = stand_in(**flags)
    with pytest.raises(UsageError, match=message):
        fit(make_client(server, **options))
    assert not server.samples and not list(tmp_path.iterdir())


def test_a_key_comes_from_the_environment(stand_in, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert fit(make_client(stand_in(api_key="secret")), make_data()).metrics[0]["sampler/servers"] == 1


def test_a_folder_that_cannot_be_written_is_named(server, client):
    Path("file").touch()
    with pytest.raises(UsageError, match="cannot write weights to its `folder`"):
        roll_out(client(sampler=on(server, folder="file")))


@pytest.mark.parametrize("lora", [None, ADAPTER])
def test_a_second_run_is_refused_while_the_first_goes_on(server, client, lora):
    first, second = client(lora=lora), make_client(server)
    before = roll_out(first)
    with pytest.raises(UsageError, match=r"Another run is using.*sampler=None"):
        second.generate(["a"])
    assert roll_out(first)[0].episode.ids == before[0].episode.ids
    first.collector.close()
    assert second.generate(["a"])
