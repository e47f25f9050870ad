"""MLPs in tiles, and layer inputs on the host, against plain autograd on the stock model."""

import copy
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModel

from lit_rlhf import GRPO, PPO, Distillation, Experience, LoRA, Sampling
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models import tiles
from lit_rlhf.models.critic import Trunk
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import Scripted
from tests.algorithms.offline.common import PAIRS, make_examples, make_stage
from tests.families import FAMILIES, make_family
from tests.memory.counting import TensorBytes
from tests.models.common import awkward_batch, eager, gradients, row_by_row, row_by_row_logprobs, verified
from tests.runs import fit, make_data, make_module, make_trainer
from tests.tiny import EOS, FAST_FAMILIES, LETTERS, make_model, make_tokenizer, save_model

BATCH = awkward_batch(16)
WEIGHTS = torch.arange(len(BATCH.ids)).cos()
TILE = 40
# These have no module that is an MLP with the hidden states as its only input.
WITHOUT_MLPS = {"mamba", "mamba2", "rwkv"}


@pytest.fixture
def tile_sizes(monkeypatch):
    """A list that gets the number of tokens in each call of an MLP that works in tiles."""
    sizes = []
    run = tiles._Tiles.run

    def record(self, mlp, inputs):
        sizes.append(inputs[0].shape[:-1].numel())
        return run(self, mlp, inputs)

    monkeypatch.setattr(tiles._Tiles, "run", record)
    return sizes


def make(family):
    return make_family(family) if family in FAMILIES else make_model(family, vocab_size=16)


def one_sequence(tokens):
    return Experience.from_ids([[3]], [[[index % 16 for index in range(tokens)]]])


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        torch.testing.assert_close(found[name], gradient, atol=1e-4, rtol=1e-3, msg=name)


def assert_as_plain_autograd(policy, plain):
    with policy.checkpointing(TILE, offloading_above=0):
        logprobs = policy(BATCH).logprobs
        found = gradients(logprobs @ WEIGHTS, policy.model)
    expected = row_by_row_logprobs(plain, BATCH)
    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=1e-4)
    assert_close(found, gradients(expected @ WEIGHTS, plain))


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "fallback"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_logprobs_and_gradients_are_those_of_plain_autograd(family, fast, tile_sizes):
    policy = Policy(make(family))
    policy.fast = fast
    assert_as_plain_autograd(policy, eager(policy.model))
    assert 2 < max(tile_sizes) <= TILE


@pytest.mark.lengthy
def test_every_family_has_its_mlps_in_tiles_and_the_gradients_that_it_has_without(tile_sizes):
    for family in [*FAST_FAMILIES, *FAMILIES]:
        policy = Policy(make(family))
        policy.fast = True
        assert bool(tiles.tileable_mlps(policy.model)) == (family not in WITHOUT_MLPS), family
        if family in WITHOUT_MLPS:
            continue
        expected = gradients(policy(BATCH).logprobs @ WEIGHTS, policy.model)
        tile_sizes.clear()
        with policy.checkpointing(TILE, offloading_above=0):
            assert_close(gradients(policy(BATCH).logprobs @ WEIGHTS, policy.model), expected)
        assert 2 < max(tile_sizes) <= TILE, family


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"lora": LoRA(r=2)}),
        ("qwen3_moe", {"lora": LoRA(r=2, target_parameters=["experts.gate_up_proj", "experts.down_proj"])}),
        ("qwen3_next", {"lora": LoRA(r=2), "quantization": "nf4"}),
    ],
)
def test_adapters_get_their_gradients_and_the_reference_runs_without_them(family, options, tile_sizes):
    networks = Networks(make(family), make_tokenizer(LETTERS), **options)
    networks.load_policy()
    networks.verify_fast_paths(Ranks())
    policy = networks.policy
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    with torch.no_grad():
        base = policy(BATCH).logprobs
        for weight in trained:
            weight.copy_(torch.arange(weight.numel()).sin().view_as(weight) / 20)
    plain = row_by_row_logprobs(policy.model, BATCH)
    expected = torch.autograd.grad(plain @ WEIGHTS, trained)
    assert (plain - base).abs().max() > 1e-2

    with policy.checkpointing(TILE):
        found = torch.autograd.grad(policy(BATCH).logprobs @ WEIGHTS, trained)
        torch.testing.assert_close(
            policy.distribution(BATCH, adapter=None).logprobs(slice(None)).gather(1, BATCH.ids[:, None])[:, 0], base
        )
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))
    assert 2 < max(tile_sizes) <= TILE


def test_a_critics_trunk_works_in_tiles(tile_sizes):
    trunk = verified(Trunk(make_model(kind=AutoModel)))
    with trunk.checkpointing(TILE):
        found = gradients(trunk(BATCH)[:, 0] @ WEIGHTS, trunk.model)
    expected = row_by_row(trunk.model, BATCH, "last_hidden_state")[:, 0]
    assert_close(found, gradients(expected @ WEIGHTS, trunk.model))
    assert tile_sizes


def test_the_routers_auxiliary_loss_is_unchanged(tile_sizes):
    policy = verified(Policy(make_family("qwen3_moe")))
    expected = policy.routed(BATCH).routing
    with policy.checkpointing(TILE):
        found = policy.routed(BATCH).routing
        found_gradients = gradients(found.balance_loss @ WEIGHTS, policy.model)
    torch.testing.assert_close(found, expected)
    assert_close(found_gradients, gradients(expected.balance_loss @ WEIGHTS, policy.model))
    assert any("experts" in name for name in found_gradients) and tile_sizes


def test_backward_runs_each_tile_once_more_and_not_twice(tile_sizes):
    policy = verified(Policy(make_model(num_hidden_layers=1)))
    with policy.checkpointing(tile_tokens=50):
        policy(one_sequence(200)).logprobs.sum().backward()
    assert tile_sizes.count(50) == 4 + 4


def test_a_weights_hook_sees_its_whole_gradient_once():
    policy = verified(Policy(make_model()))
    weight = policy.model.model.layers[0].mlp.up_proj.weight
    seen = []
    weight.register_hook(seen.append)
    with policy.checkpointing(TILE):
        policy(BATCH).logprobs.sum().backward()
    assert len(seen) == 1 and torch.equal(seen[0], weight.grad)


def test_an_mlp_with_a_hook_inside_stays_whole():
    policy = verified(Policy(make_model()))
    lengths = set()
    layer = policy.model.model.layers[0].mlp.up_proj
    layer.register_forward_pre_hook(lambda _, inputs: lengths.add(inputs[0].shape[1]))
    with policy.checkpointing(TILE):
        policy(one_sequence(100)).logprobs.sum().backward()
    assert lengths == {100}


def test_16_bit_weights_sum_their_gradient_over_the_tiles_in_fp32():
    """All 512 tiles have the same gradient. A sum in bf16, which has 8 bits, would stop growing at about half."""
    model = make_model(num_hidden_layers=1).bfloat16()
    hidden = torch.arange(32).sin().bfloat16().expand(1, 512, 32)
    sums = []
    for each in (copy.deepcopy(model).float(), tiles.with_tiles(model, 1, fused=False)):
        mlp = each.model.layers[0].mlp
        mlp(hidden.to(each.dtype)).sum().backward()
        sums.append(mlp.down_proj.weight.grad.float().norm().item())
    assert sums[1] == pytest.approx(sums[0], rel=0.02)


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_width_of_an_mlp_adds_nothing_to_a_tokens_memory(family, with_gradients):
    def bytes_per_token(width, tile_tokens):
        sizes = {"intermediate_size": width, "moe_intermediate_size": width, "num_hidden_layers": 1}
        policy = Policy(make_family(family, **sizes) if family in FAMILIES else make_model(family, **sizes))
        policy.fast = True
        peaks = []
        for tokens in (64, 128):
            policy.zero_grad()
            with policy.checkpointing(tile_tokens), torch.set_grad_enabled(with_gradients), TensorBytes() as memory:
                hidden = policy.hidden(one_sequence(tokens))
                if with_gradients:
                    hidden.sum().backward()
            peaks.append(memory.peak)
        return (peaks[1] - peaks[0]) / 64

    assert bytes_per_token(1024, 64) < 4 * 1024 < bytes_per_token(1024, None) / 2


def test_checkpointing_that_was_on_before_stays_on_without_the_tiles(tile_sizes):
    policy = verified(Policy(make_model(), gradient_checkpointing=True))
    with policy.checkpointing(TILE, offloading_above=0):
        pass
    policy(BATCH).logprobs.sum().backward()
    assert policy.model.is_gradient_checkpointing and not tile_sizes


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "distillation", "validation"])
def test_every_pass_over_a_long_sequence_works_in_tiles(algorithm, tmp_path):
    """These are the passes of the policy, and those without gradients of the reference, the critic and the teacher."""
    folder = save_model(tmp_path, tokenizer=make_tokenizer(LETTERS))
    long = {"micro_batch_tokens": 3, "sampler": Scripted([3, 4, 5, 6, 7, EOS], [5, 5, 6, 7, 8, 9, EOS])}
    module = {
        "grpo": lambda: make_module(GRPO, folder, kl_coef=0.1, **long),
        "ppo": lambda: make_module(PPO, folder, critic=folder, **long),
        "distillation": lambda: Distillation(folder, teacher=folder, sampling=Sampling(max_new_tokens=8), **long),
        "validation": lambda: make_stage("dpo", micro_batch_tokens=3),
    }[algorithm]()
    widths = []

    def note(layer, inputs, forward=torch.nn.Linear.forward):
        if layer.out_features == 48 and module._are_paths_verified:
            widths.append(inputs.shape[1])
        return forward(layer, inputs)

    with patch.object(torch.nn.Linear, "forward", note):
        if algorithm == "validation":
            make_trainer().validate(module, datamodule=make_examples("dpo", val_examples=PAIRS))
        else:
            fit(module, make_data(prompts_per_round=1, updates_per_round=2))
    assert max(widths) == 3
