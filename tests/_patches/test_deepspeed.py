"""Tests each correction on a module that has none of our other code, beside the behaviour that it corrects."""

import math
import os
import shutil

import lightning as L
import pytest
import torch
import transformers

from lit_rlhf._patches import deepspeed as patches
from tests.processes.jobs import make_strategy
from tests.processes.launch import launch, launch_shared
from tests.runs import full_tensor, make_trainer


class Slope(L.LightningModule):
    """Each step has a gradient of 1, and so moves the weight by 0.5."""

    def __init__(self, corrected=True, skipped=None, poisoned=None, base=None):
        super().__init__()
        self.corrected = corrected
        self.skipped = skipped
        self.poisoned = poisoned
        self.base = base
        self.layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.layer.weight)

    def setup(self, stage):
        self.trainer.strategy.config["train_micro_batch_size_per_gpu"] = 1
        if self.base:
            model = transformers.AutoModel.from_pretrained(self.base)
            model._keep_in_fp32_modules_strict = ["input_layernorm"]
            whole = model.norm.weight.detach().clone()
            partitioner = patches.Partitioner(self.trainer.strategy)
            partitioner.partition(model.norm.weight, torch.bfloat16)
            assert torch.equal(full_tensor(model.norm.weight), whole.bfloat16())
            assert partitioner.kept_in_fp32(model) == {layer.input_layernorm.weight for layer in model.layers}
            raise StopIteration([model.norm.weight.numel(), model.layers[0].input_layernorm.weight.numel()])

    def on_fit_start(self):
        if self.corrected:
            patches.correct_engine(self.trainer.model)

    def training_step(self, batch, batch_idx):
        if batch_idx == self.skipped:
            patches.skip_next_step(self.trainer.model)
        loss = self.layer(batch).sum()
        if batch_idx == self.poisoned:
            return loss * math.nan
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def trained(strategy="zero2", precision="32-true", **options):
    module = Slope(**options)
    trainer = make_trainer(strategy=make_strategy(strategy), devices=1, accumulate_grad_batches=2, precision=precision)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(4, 1)))
    return module.layer.weight.item()


def engines(base):
    from deepspeed.comm import comm
    from deepspeed.ops import __compatible_ops__

    compatible_ops = dict(__compatible_ops__)
    weights = [trained(corrected=False), trained(), trained(skipped=1), trained(poisoned=1)]
    try:
        trained("zero3", "bf16-mixed", base=base)
    except StopIteration as stop:
        assert __compatible_ops__ == compatible_ops
        return weights, stop.value, comm.cdb.shm_comm_op is not None


@pytest.mark.slow
def test_the_engine_divides_the_loss_once_skips_a_step_and_a_weight_is_sharded_by_itself(base):
    (stock, corrected, skipping, poisoned), sizes, shared_memory = launch(engines, 1, base)
    assert stock == -0.5  # If this changes, the correction has to go.
    assert (corrected, skipping, poisoned) == (-1.0, -0.5, -0.5)
    assert sizes == [0, 32]
    assert not shared_memory


def adam_runs():
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def run(interrupted_at):
        weight = torch.nn.Parameter(torch.zeros(64))
        adam = DeepSpeedCPUAdam([weight])
        for step in range(60):
            if step == interrupted_at:
                state = adam.state_dict()
                adam = DeepSpeedCPUAdam([weight])
                adam.load_state_dict(state)
                patches.advance_cpu_adam(adam)
            weight.grad = (torch.arange(64.0) + step).sin()
            adam.step()
        return weight.detach()

    return run(None), run(50)


@pytest.mark.slow
def test_cpu_adam_goes_on_exactly():
    assert torch.equal(*launch(adam_runs, 1))


def test_ninja_is_found_outside_an_active_environment(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    assert shutil.which("ninja") is None
    with patches.expose_ninja():
        assert shutil.which("ninja")
    assert os.environ["PATH"] == os.devnull


class Reader(torch.nn.Module):
    """Calls one part as often as it is told, and only reads the other's weight."""

    def __init__(self):
        super().__init__()
        self.called = torch.nn.Linear(1, 1, bias=False)
        self.read = torch.nn.Linear(1, 1, bias=False)

    def forward(self, hidden_states, calls):
        return sum(self.called(hidden_states) for _ in range(calls)) + hidden_states * self.read.weight


class Uneven(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(1, 1, bias=False)
        self.reader = Reader()
        self.held = []
        for parameter in self.parameters():
            torch.nn.init.ones_(parameter)

    def setup(self, stage):
        self.trainer.strategy.config.update(train_micro_batch_size_per_gpu=1)
        self.trainer.strategy.config["zero_optimization"].update(stage3_max_reuse_distance=0)

    def on_train_start(self):
        patches.gather_as_one(self.reader)

    def training_step(self, batch, batch_idx):
        inputs = self.first(batch.requires_grad_())
        batch.register_hook(lambda _: self.held.append(self.reader.read.weight.numel()))
        return self.reader(hidden_states=inputs, calls=1 + 2 * self.global_rank).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


def uneven_step(_, strategy):
    trainer = make_trainer(strategy=make_strategy(strategy), devices=2)
    module = Uneven()
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(2, 1)))
    return [full_tensor(parameter).item() for parameter in module.parameters()], module.held


@pytest.mark.slow
def test_a_module_is_gathered_and_freed_as_one_whatever_it_does_with_its_parts():
    assert launch_shared(uneven_step, None, "zero3") == ([0.25, 0.5, 0.75], [0])
