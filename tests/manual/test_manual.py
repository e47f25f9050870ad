"""Each page's examples run in order, in a folder where the models and files that they name are tiny."""

import ast
import importlib
import json
import os
import re
import string
from pathlib import Path

import lightning as L
import pytest
import transformers

import lit_rlhf
from lit_rlhf import Sampling
from tests.environments.common import chatml_tokenizer
from tests.images.common import make_processor, picture, save_vlm
from tests.manual.pages import ROOT, examples
from tests.rewards.judge_server import serving
from tests.runs import never_ties
from tests.tiny import make_model, make_tokenizer, save_model

ALL_PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md")),
]
PAGES = [page for page in ALL_PAGES if examples(page) and page != "docs/rewards.md"]  # which has tests of its own
CLASSIFIERS = re.compile(r"sst-2|deberta|reward", re.IGNORECASE)
LANGUAGE_MODELS = re.compile(r"gpt|smollm|qwen|llama|pythia|rwkv", re.IGNORECASE)
ROWS = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f" {n}", "rejected": " No."} for n in range(20)]


def make_stand_ins(code):
    """A hub id is a relative path too, and a folder of that name comes first."""
    for name in set(re.findall(r'"([\w.-]+/[\w.-]+|[\w/.-]+\.jsonl)"', code)):
        if name.endswith(".png"):
            Path(name).parent.mkdir(exist_ok=True)
            picture(0).save(name)
        elif "VLM" in name:
            save_vlm(name, "idefics3", processor=make_processor("idefics3", string.printable))
        elif name.endswith(".jsonl"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            rows = PAIRS if re.search("pair|preference", name) else ROWS
            rows = [row | {"image": "pictures/0001.png"} for row in rows] if "pictures" in name else rows
            Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif re.match(r"(val|test|reward|runs)/", name):  # a metric or an output
            continue
        elif CLASSIFIERS.search(name):
            labels = dict(enumerate(["NEGATIVE", "POSITIVE"] if "sst-2" in name else ["reward"]))
            save_model(name, kind=transformers.AutoModelForSequenceClassification, id2label=labels, pad_token_id=0)
        elif LANGUAGE_MODELS.search(name):
            tokenizer = chatml_tokenizer() if re.search("tools=|agent=", code) else make_tokenizer()
            save_model(name, tokenizer=tokenizer, max_position_embeddings=1024)


def readers_own_objects():
    """What a page leaves to its reader."""
    models = {"my_model": make_model(), "my_frozen_model": make_model()}
    return {**models, "my_tokenizer": make_tokenizer(), "reward": never_ties}


@pytest.fixture
def trainers(monkeypatch):
    """Every Trainer that the examples make, cut to one short round on one CPU."""
    made, make, check = [], L.Trainer.__init__, Sampling.__post_init__

    def small_trainer(self, **options):
        short = {"max_epochs": 1, "max_steps": -1, "check_val_every_n_epoch": 1, "enable_progress_bar": False}
        make(self, **options | short | {"accelerator": "cpu", "devices": 1, "strategy": "auto", "precision": 32})
        made.append(self)

    def short_sampling(self):
        check(self)
        object.__setattr__(self, "max_new_tokens", min(self.token_limit, 4))

    monkeypatch.setattr(L.Trainer, "__init__", small_trainer)
    monkeypatch.setattr(Sampling, "__post_init__", short_sampling)
    return made


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.lengthy
def test_the_examples_run(page, trainers, tmp_path, monkeypatch, request):
    if re.search(r"CodeReward\(\)|Sandbox\(", "".join(examples(page))):
        request.getfixturevalue("sandbox")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(os, "environ", {**os.environ, "HF_HUB_OFFLINE": "1"})
    code = "\n".join(examples(page))
    make_stand_ins(code)
    with serving() as judge:
        code = code.replace("http://127.0.0.1:8001/v1", judge.url)
        exec(compile(code, page, "exec"), {"__name__": "manual", **readers_own_objects()})
    assert any(trainer.global_step for trainer in trainers) == (".fit(" in code)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_use_public_names_only(page):
    for node in ast.walk(ast.parse("\n".join(examples(page)))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_rlhf"):
            module = importlib.import_module(node.module)
            public = dir(module) if node.module == "lit_rlhf" else getattr(module, "__all__", ())
            assert {alias.name for alias in node.names} <= set(public)
        assert not (isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)), node.attr


@pytest.mark.parametrize("page", ALL_PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", (ROOT / page).read_text("utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []


def test_the_api_reference_has_every_public_name():
    documented = re.findall(r"(?m)^::: (\S+)", "".join(page.read_text() for page in ROOT.glob("docs/api/*.md")))
    packages = [name for name in dir(lit_rlhf) if name not in lit_rlhf.__all__]
    within = {name for package in packages for name in getattr(lit_rlhf, package).__all__}
    assert {f"lit_rlhf.{name}" for name in {*dir(lit_rlhf), "data.examples"} - within} <= set(documented)


def test_the_package_the_changelog_and_the_citation_have_one_version():
    latest = re.search(r"(?m)^## (.+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    cited = re.search(r"(?m)^version: (.+)", (ROOT / "CITATION.cff").read_text("utf-8"))[1]
    assert lit_rlhf.__version__ == latest == cited


def test_the_messages_that_troubleshooting_quotes_are_the_packages_own():
    nodes = [
        node for file in (ROOT / "lit_rlhf").rglob("*.py") for node in ast.walk(ast.parse(file.read_text("utf-8")))
    ]
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    first_cells = re.findall(r"(?m)^\| ([^|]*)", (ROOT / "docs/troubleshooting.md").read_text("utf-8"))
    quotes = re.findall(r'"([^"]+)"', "".join(first_cells))
    pieces = [piece.strip(" `") for quote in quotes for piece in quote.split("…")]
    assert len(quotes) > 20
    assert [piece for piece in pieces if piece not in texts] == []
