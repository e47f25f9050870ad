"""Two ranks show and log what one does, and only once."""

import json

import pytest
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf.callbacks import ShowSamples, show_samples
from tests.processes.jobs import LORA, train
from tests.processes.launch import shared_ranks
from tests.tiny import LETTERS, make_tokenizer, save_model


def watch(policy, strategy, folder, module):
    tables = []
    log_table = show_samples.log_table
    show_samples.log_table = lambda trainer, key, rows, step: tables.append(rows)
    try:
        options = {"callbacks": [ShowSamples(1, shown=3)], "logger": CSVLogger(folder, "", ""), "log_every_n_steps": 1}
        train(policy, strategy, module={"lr": 1e-3, **module}, **options)
    finally:
        show_samples.log_table = log_table
    return tables


def completions(folder):
    return [json.loads(line)["completion"] for line in (folder / "samples.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "module"), [("fsdp2", {"lora": LORA}), ("zero3", {"lockstep": True})])
def test_two_ranks_show_and_log_what_one_does(tmp_path, strategy, module):
    policy = save_model(tmp_path / "policy", tokenizer=make_tokenizer(LETTERS))
    both = shared_ranks(strategy).run(watch, policy, strategy, tmp_path / "two", module)
    alone = watch(policy, "single", tmp_path / "one", {"lora": module.get("lora")})
    assert both == [alone, alone]
    assert len(alone) == 2
    assert completions(tmp_path / "two") == completions(tmp_path / "one")
