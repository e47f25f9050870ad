import os
import sys

import torch

from lit_rlhf.cli import main
from tests.manual.pages import examples
from tests.tiny import save_model


def test_the_one_file_of_the_docs_runs_from_the_command(tmp_path, monkeypatch, request):
    code = examples("docs/extending.md")[0]
    assert len(code.splitlines()) <= 30
    (tmp_path / "regret.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    request.addfinalizer(lambda: sys.modules.pop("regret", None))
    tiny = [f"--model.policy={save_model('model')}", "--model.reward=tests.runs.never_ties", "--model.val_group_size=1"]
    short = ["--model.sampling.max_new_tokens=4", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    main(["fit", "--config", "quickstart", "--model", "regret.Regret", "--model.clip", "0.1", *tiny, *short])
    (folder,) = tmp_path.glob("runs/quickstart/lightning_logs/*")
    assert "reward/regret" in (folder / "metrics.csv").read_text()
    settings = torch.load(folder / "checkpoints" / "last.ckpt")["hyper_parameters"]
    assert (settings["_class_path"], settings["clip"], settings["kl_coef"]) == ("regret.Regret", 0.1, 0.1)
