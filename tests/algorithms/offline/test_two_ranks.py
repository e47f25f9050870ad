"""Run as a script, this file is the program that torchrun starts."""

import sys
from pathlib import Path

import pytest
from torch.distributed import run as torchrun

from lit_rlhf.strategies import DeepSpeedStrategy
from tests.algorithms.offline.common import STAGES, assert_same_weights, make_examples, make_stage, saving, train
from tests.processes.launch import Job
from tests.tiny import save_model

RUNS = {"sft": 1, "dpo": 2, "pairs": 3}  # with the stage of ZeRO


def run_on_ranks(folder):
    def run(name, target, **options):
        module = make_stage(name, str(folder / "base"))
        strategy = DeepSpeedStrategy(stage=RUNS[name])
        if RUNS[name] == 3:
            strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        data = make_examples(name, val_examples=STAGES[name][3])
        train(module, data, strategy=strategy, devices=2, accumulate_grad_batches=2, **options)
        module.export(folder / target)

    run("sft", "sft")
    run("dpo", "dpo", **saving(folder))
    run("dpo", "resumed", ckpt_path=folder / "step=2.ckpt")
    run("pairs", "pairs")


@pytest.mark.slow
def test_two_zero_ranks_match_one_process_and_resume(tmp_path):
    base = save_model(tmp_path / "base")
    # torchrun forks its workers from a process that has the libraries loaded, and raises if either fails.
    arguments = ["--standalone", "--nproc-per-node=2", "--start-method=fork", "--run-path", __file__, str(tmp_path)]
    Job(torchrun.main, 1, arguments).results(deadline=400)
    for name in RUNS:
        module = make_stage(name, base)
        train(module, make_examples(name))
        load = type(module.policy.model).from_pretrained
        assert_same_weights(module.policy.model, load(tmp_path / name), atol=2e-6)
        if name == "dpo":
            assert_same_weights(load(tmp_path / "dpo"), load(tmp_path / "resumed"))


if __name__ == "__main__":
    run_on_ranks(Path(sys.argv[1]))
