"""The auxiliary loss, the load of the experts, near ties, and adapters on stacked experts."""

import copy

import pytest
import torch
from peft import PeftModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from lit_rlhf import DPO, GRPO, SFT, ExampleDataModule, Experience, LoRA, UsageError
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.models.parts import routers
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.checkpoints.common import logits
from tests.families import load_as_named, make_family, of_kind, save_family
from tests.models.common import awkward_batch, eager, gradients, row_by_row_logprobs, verified
from tests.processes.jobs import SaveEachStep
from tests.runs import Recorder, fit, make_module, make_trainer, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer


def router_logits(output, family):
    """Return the logits in the output of one family's router."""
    if "llama4" in family:
        return output[1]
    if family == "gemma4":
        return output[0].log()
    if output[0].is_floating_point():
        return output[0]
    return output[-1]  # in transformers 5.17, Granite's router returns its logits last


def stock_routing(model, batch, family="qwen3_moe"):
    """Return transformers' own loss (N,) for each completion alone, and the counts (layers, experts)."""
    losses = []
    counts = 0
    outputs = []
    hooks = [router.register_forward_hook(lambda _, __, output: outputs.append(output)) for router in routers(model)]
    for group, ids in zip(batch.groups, batch.ids.split(batch.lengths.tolist()), strict=True):
        outputs.clear()
        model(torch.tensor([batch.prompts[group] + ids[:-1].tolist()]))
        layers = [router_logits(output, family)[-len(ids) :] for output in outputs]
        losses.append(sum(load_balancing_loss_func((layer,), layer.shape[1], 2) for layer in layers) / len(layers))
        counts += torch.stack([layer.topk(2).indices.flatten().bincount(minlength=layer.shape[1]) for layer in layers])
    for hook in hooks:
        hook.remove()
    return torch.stack(losses), counts


def assert_adds_gradient(run_with, run_without, loss, model):
    """Check that the first steps of two runs differ by the gradient of `loss`."""
    expected = {f"policy.model.{name}": gradient for name, gradient in gradients(loss, model).items()}
    difference = {name: run_with.gradients[0][name] - run_without.gradients[0][name] for name in expected}
    assert_same_tensors(difference, expected)


@pytest.mark.lengthy
@pytest.mark.parametrize("fast", [True, False], ids=["fast", "fallback"])
@pytest.mark.parametrize("family", of_kind("experts"))
def test_the_auxiliary_loss_and_its_gradient_are_transformers_for_each_layer_and_completion(family, fast):
    model = make_family(family)
    batch = awkward_batch(16)
    expected, counts = stock_routing(model, batch, family)
    policy = verified(Policy(copy.deepcopy(model), gradient_checkpointing=True))
    policy.fast = fast
    routing = policy.routed(batch).routing
    actual = torch.stack([loss.mean() for loss in routing.balance_loss.split(batch.lengths.tolist())])
    torch.testing.assert_close(actual, expected)
    assert routing.counts.tolist() == counts.tolist()
    assert_same_tensors(gradients(actual.sum(), policy.model), gradients(expected.sum(), model))


def test_the_load_leaves_out_the_tokens_that_do_not_train():
    model = make_family("olmoe")
    prompts = [[3, 4, 5]]
    batch = Experience.from_ids(prompts, [[[6, 7, 8, 9], [10, 11, 12]]])
    masked = batch.replace(mask=torch.tensor([1, 1, 0, 0, 1, 1, 0]).bool())
    expected = stock_routing(model, Experience.from_ids(prompts, [[[6, 7], [10, 11]]]))[1]
    assert verified(Policy(model)).routed(masked).routing.counts.tolist() == expected.tolist()


def test_the_option_adds_that_gradient_and_the_load_is_the_rounds_whatever_the_micro_batches():
    without = fit(make_module(GRPO, make_family("qwen3_moe"), router_aux_loss_coef=0), accumulate_grad_batches=1)
    with_loss = fit(make_module(GRPO, make_family("qwen3_moe"), router_aux_loss_coef=0.5), accumulate_grad_batches=3)
    model = make_family("qwen3_moe")
    batch = without.rounds[0]
    losses, counts = stock_routing(model, batch)
    mean = (losses * batch.lengths).sum() / batch.lengths.sum()
    assert_adds_gradient(with_loss, without, 0.5 * mean, model)
    for run in (without, with_loss):
        assert run.metrics[0]["loss/router_aux"] == pytest.approx(mean.item())
        assert run.metrics[0]["experts/max_load"] == pytest.approx(float((counts.amax(1) / counts.sum(1)).mean() * 5))


@pytest.mark.parametrize(
    ("algorithm", "replies"),
    [(SFT, {"completion": "cdefg"}), (DPO, {"chosen": "cde", "rejected": "fgh"})],
    ids=["SFT", "DPO"],
)
def test_the_offline_stages_take_the_option(algorithm, replies):
    def step(coefficient):
        module = algorithm(make_family("olmoe"), tokenizer=make_tokenizer(LETTERS), router_aux_loss_coef=coefficient)
        data = ExampleDataModule([{"prompt": "ab", **replies}], examples_per_step=1, chat=False)
        run = Recorder()
        run.on_train_batch_start = lambda trainer, module, batch, index: run.rounds.append(batch)
        make_trainer(callbacks=[run]).fit(module, datamodule=data)
        return run

    without = step(0)
    with_loss = step(2)
    model = make_family("olmoe")
    loss = 2 * stock_routing(model, without.rounds[0])[0].mean()
    assert_adds_gradient(with_loss, without, loss, model)
    assert with_loss.metrics[0]["experts/max_load"] >= 1


def test_the_option_is_refused_without_a_router():
    with pytest.raises(UsageError, match="LlamaForCausalLM has no router"):
        fit(make_module(router_aux_loss_coef=0.01))


def nearly_tied(seed):
    """Return a model whose experts differ greatly, but whose router logits agree except for rounding."""
    model = make_family("qwen3_moe", seed=seed)
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.data
        weight.copy_(weight[0] * (1 + 1e-7 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))))
        layer.mlp.experts.down_proj.data.mul_(30)
    return model


def paths_of(model):
    """Run the start-up checks, and return whether training is fast, and the sampler's path."""
    module = make_module(policy=model, kl_coef=0)
    try:
        module.verify_fast_paths()
    except UsageError:
        return "taken for not causal"
    return module.policy.fast, module.sampler.path


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("seed", range(3))
def test_near_ties_fail_no_start_up_check(seed, monkeypatch):
    assert paths_of(nearly_tied(seed)) == (True, "fast with graphs")
    monkeypatch.setattr("lit_rlhf.models.checks.with_fixed_routing", lambda root, model: root)
    assert paths_of(nearly_tied(seed)) != (True, "fast with graphs")


def test_fixed_routing_hides_no_other_error(monkeypatch):
    monkeypatch.setattr(
        "lit_rlhf.models.packing.Packing.run_recurrent", lambda self, layer, hidden: layer(hidden, None)
    )
    assert paths_of(make_family("qwen3_next")) == (False, "fallback")


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_stacked_experts_take_an_adapter_when_they_are_named(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    lora = LoRA(r=2, target_parameters=["experts.down_proj"])
    module = make_module(GRPO, base, lora=lora, optimizer=sgd)
    run = fit(module, callbacks=[SaveEachStep(tmp_path)], max_epochs=2)
    assert module.policy.fast
    assert run.metrics[1]["policy/sampler_gap"] < 1e-5
    assert any(".experts.lora_A" in name and gradient.any() for name, gradient in run.gradients[1].items())
    for adapter in (False, True):
        folder = str(tmp_path / str(adapter))
        export_checkpoint(str(tmp_path / "end-2.ckpt"), folder, adapter=adapter)
        loaded = PeftModel.from_pretrained(load_as_named(base), folder) if adapter else load_as_named(folder)
        torch.testing.assert_close(logits(loaded), logits(module.policy.model))


def test_a_router_loses_its_noise_and_keeps_what_its_jitter_does_in_eval_mode():
    small = {"num_key_value_heads": 2, "intermediate_size": 8, "num_local_experts": 4}
    model = make_model("phimoe", router_jitter_noise=0.2, input_jitter_noise=0.1, **small)
    batch = awkward_batch()
    expected = row_by_row_logprobs(eager(model), batch)
    policy = verified(Policy(model))
    assert policy.fast
    assert not policy.needs_eval_mode
    torch.testing.assert_close(policy(batch).logprobs, expected)
