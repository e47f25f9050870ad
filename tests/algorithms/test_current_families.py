"""Each current family through PPO and GRPO, whole and with the default adapter. docs/models.md has its table."""

import json
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from lit_rlhf import GRPO, PPO, LoRA
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.cli.check import left_alone
from tests.algorithms.common import adapted, check_against_plain, stock_twin, weights_of
from tests.checkpoints.common import logits
from tests.families import FAMILIES, PROCESSOR, load_as_named, make_family, save_family, tensor_names
from tests.processes.jobs import SaveEachStep
from tests.runs import fit, make_data, make_module

pytestmark = pytest.mark.lengthy

DOCS = Path(__file__).parents[2] / "docs" / "models.md"
RUNS = {"ppo": (PPO, None), "grpo": (GRPO, None), "lora": (GRPO, LoRA())}
TOWERS = ("visual", "vision", "projector")
LEFT_ALONE = (*TOWERS, ".router.", ".gate.", "shared_expert_gate", ".experts.", "mamba.out_proj", "mixer.out_proj")


def table_row(family, module, exported):
    paths = ["fast" if module.policy.fast else "fallback", "fallback" if module.sampler.loop else "engine"]
    cells = [FAMILIES[family].title, f"`{type(exported).__name__}`", FAMILIES[family].kinds, *paths]
    return f"| {' | '.join(cells)} | {left_alone(module.policy.model) or '-'} |"


@pytest.mark.parametrize(("algorithm", "lora"), RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_its_own_forward_would_resumes_and_exports(family, algorithm, lora, tmp_path):
    policy = make_family(family)
    if lora:
        policy = adapted(policy)
    module, run, _ = check_against_plain(algorithm, policy, stock=stock_twin(policy), lr=0.002, entropy_coef=0.1)
    assert module.policy.fast and module.reference.fast and module.sampler.loop is None
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5
    assert ("experts/max_load" in run.metrics[0]) == ("experts" in FAMILIES[family].kinds)

    base = save_family(tmp_path / "base", family)
    new_module = partial(make_module, algorithm, base, lora=lora)
    whole = new_module()
    resumed = new_module()
    fit(whole, make_data(updates_per_round=2), callbacks=[SaveEachStep(tmp_path)], max_epochs=2)
    fit(resumed, make_data(updates_per_round=2), ckpt_path=tmp_path / "step-1.ckpt", max_epochs=2)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    trained = [name for name, parameter in whole.named_parameters() if parameter.requires_grad]
    untrained_parts = LEFT_ALONE if lora else TOWERS
    assert not [name for name in trained if any(part in name for part in untrained_parts)]

    start = load_as_named(base)
    expected = logits(whole.policy.model)
    assert (logits(start) - expected).abs().max() > 1e-2
    whole.export(tmp_path / "python")
    export_checkpoint(str(tmp_path / "end-4.ckpt"), str(tmp_path / "command"))
    for folder in (tmp_path / "python", tmp_path / "command"):
        exported = load_as_named(folder)
        assert type(exported) is type(start) and tensor_names(folder) == tensor_names(base)
        assert exported.config.to_dict() == start.config.to_dict() | {"_name_or_path": str(folder)}
        torch.testing.assert_close(logits(exported), expected, rtol=0, atol=1e-4)
        if FAMILIES[family].multimodal_config:
            towers = {name: value for name, value in start.state_dict().items() if any(t in name for t in TOWERS)}
            assert towers and all(torch.equal(exported.state_dict()[name], value) for name, value in towers.items())
            assert json.loads((folder / "preprocessor_config.json").read_text()) == PROCESSOR
    assert table_row(family, whole, exported) in DOCS.read_text("utf-8").splitlines()
    if lora:
        export_checkpoint(str(tmp_path / "end-4.ckpt"), str(tmp_path / "adapter"), adapter=True)
        with warnings.catch_warnings(action="error", category=UserWarning):  # as of keys that it misses
            loaded = PeftModel.from_pretrained(load_as_named(base), tmp_path / "adapter")
        assert sum("lora_" in name for name, _ in loaded.named_parameters()) == len(trained)
        torch.testing.assert_close(logits(loaded), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_paths_and_starts_at_its_reference_in_bf16_mixed(family, tmp_path):
    # With routing replay, the policy would take the sampler's experts, and the reference its own.
    module = make_module(PPO, save_family(tmp_path, family), lr=0.0, gradient_checkpointing=True, routing_replay=False)
    metrics = fit(module, make_data(epochs_per_round=2), precision="bf16-mixed").metrics[0]
    assert module.policy.fast and module.reference.fast and module.sampler.loop is None
    assert metrics["kl/reference"] == pytest.approx(0, abs=1e-6) and metrics["optimizer/grad_norm"] > 0
    assert metrics["policy/sampler_gap"] < 0.02
