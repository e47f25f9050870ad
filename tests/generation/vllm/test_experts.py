"""Routing replay with the experts that a server reports."""

import pytest

from lit_rlhf import Sampling
from tests.agents.episodes import RESEARCH, letters
from tests.environments.common import Dice, chatml_tokenizer
from tests.families import make_family
from tests.generation.vllm.common import make_client
from tests.models.common import assert_a_round_has_the_stock_experts
from tests.runs import fit, make_data, make_module


@pytest.fixture
def model(tmp_path):
    """A mixture of experts whose first layer is dense, saved in `tmp_path`."""
    tokenizer = chatml_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "num_hidden_layers": 3}
    model = make_family("qwen3_moe", mlp_only_layers=[0], **sizes)
    model.generation_config.eos_token_id = list(range(0, len(tokenizer), 8))
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return model


def served(stand_in, tmp_path, **flags):
    server = stand_in(str(tmp_path / "model"), **flags)
    server.ignores.add("reload_weights")  # The stand-in cannot stack the experts of a file, and one round needs none.
    return server


@pytest.mark.parametrize("environment", [None, Dice], ids=["one turn", "several turns"])
def test_a_round_has_the_experts_that_the_server_chose(stand_in, tmp_path, model, environment):
    # The server also stops at tokens where we do not, and goes on past our fifth stop string.
    server = served(stand_in, tmp_path, enable_return_routed_experts=True, stop_token_ids=list(range(1, 100, 4)))
    sampling = Sampling(max_new_tokens=200, stop=["11", "22", "33", "44", *"abcdefghijklm"])
    options = {"environment_factory": environment, "max_turns": 3} if environment else {}
    run = fit(make_client(server, sampling=sampling, **options))
    assert run.rounds[0].experts.shape[1:] == (2, 2)
    assert_a_round_has_the_stock_experts(model, run.rounds[0])
    assert any(body["routed_experts_prompt_start"] for body in server.samples)


@pytest.mark.usefixtures("model")
def test_in_16_bits_the_user_is_told_how_to_make_a_server_report_them(stand_in, tmp_path):
    with pytest.warns(UserWarning, match="--enable-return-routed-experts"):
        run = fit(make_client(served(stand_in, tmp_path)), precision="bf16-mixed")
    assert run.rounds[0].experts is None


@pytest.mark.lengthy
@pytest.mark.parametrize("has_server", [False, True], ids=["engine", "server"])
def test_every_branch_of_an_agent_has_the_experts_that_sampled_it(stand_in, tmp_path, model, has_server):
    options = RESEARCH | {"reward": letters, "routing_replay": True}
    if has_server:
        module = make_client(served(stand_in, tmp_path, enable_return_routed_experts=True), **options)
    else:
        module = make_module(policy=str(tmp_path / "model"), **options)
    run = fit(module, make_data(prompts_per_round=1))
    assert_a_round_has_the_stock_experts(model, run.rounds[0].by_sequence())
    assert run.metrics[0]["policy/sampler_gap"] < 1e-4
