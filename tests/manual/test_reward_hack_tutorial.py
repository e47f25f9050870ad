"""The tutorial's own files and commands, on a tiny model that writes digits and spaces."""

import json
import os
import re
import shlex
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch

from tests.cli.common import logged, run
from tests.manual.pages import ROOT
from tests.tiny import make_model, make_tokenizer

PAGE = (ROOT / "docs/tutorials/reward-hack.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE)


def save_guesser(folder):
    tokenizer = make_tokenizer()
    model = make_model("phi", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=256)
    tokens = [*tokenizer.encode("1234 "), tokenizer.eos_token_id]
    with torch.no_grad():
        model.lm_head.bias.fill_(-30.0)[tokens] = torch.tensor([0.0, 0, 0, 0, 1.5, 1])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.slow  # `MathReward` starts a process.
def test_the_hack_is_found_and_undone(tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    request.addfinalizer(lambda: sys.modules.pop("rewards", None))
    save_guesser("HuggingFaceTB/SmolLM2-135M-Instruct")  # A folder comes before a hub id of the same name.
    Path("rewards.py").write_text("\n\n".join(blocks("python")))
    for name, text in zip(("sums.yaml", "fixed.yaml", "attacks.jsonl"), blocks("yaml") + blocks("json"), strict=True):
        Path(name).write_text(text)
    small = ["--model.lora=null", "--model.lr=2e-2", "--data.prompts.largest=2", "--data.prompts.smallest=1"]

    printed = []
    for command in "".join(blocks("bash")).splitlines():
        _, *arguments = shlex.split(command)
        assert run(*arguments, *(small if arguments[0] == "fit" else ())) is None, command
        printed.append(capsys.readouterr().out)
    _, finding, rescored, attacks, rewound, _, branches = printed

    assert re.search(r"From round \d+ on, .*shows_work rose.*|the score followed the length", finding)
    assert re.search(r"with the length: \+0\.\d+ -> ", rescored)
    assert re.search(r"1\. total 1\.1, correct 1.*\n +3 \+ 4 = 7", attacks)
    assert "In all 6 round(s), these equal the logged values exactly" in rewound
    assert "Branch 1: " in branches

    Path("run").symlink_to("runs/sums")
    hacked, fixed = (logged(version, "completion/length") for version in (0, 1))
    assert fixed[0] == hacked[6]
    assert fmean(hacked[-3:]) > 3 * hacked[0]
    texts = [Path(f"run/lightning_logs/version_{version}/samples.jsonl").read_text() for version in (0, 1)]
    lines = [[json.loads(line) for line in text.splitlines()] for text in texts]
    first, again = ([line["completion"] for line in version if line["round"] == 7] for version in lines)
    assert first == again
    assert max(line["rewards"]["shows_some_work"] for line in lines[1]) == 0.2
    assert len(list(Path("runs/sums").rglob("last.ckpt"))) == 2
