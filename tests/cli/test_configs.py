"""Every shipped config parses as it is, and then takes a step with its models and data swapped for tiny ones."""

import json
import string
from pathlib import Path

import pytest
import transformers
import yaml
from jsonargparse import Namespace

from lit_rlhf import Source
from lit_rlhf.cli import CLI
from lit_rlhf.rewards import LengthReward
from tests.environments.common import save_caller
from tests.images.common import make_processor, save_vlm
from tests.rewards.judge_server import by_length, serving
from tests.tiny import save_model

CONFIGS = Path(__file__).parents[2] / "configs"
BASES = {"variants": "grpo_arithmetic.yaml", "strategies": "quickstart.yaml"}
ROW = {"chosen": "Yes.", "rejected": "No.", "response": "Yes.", "answer": "#### 4", "helpfulness": 3}


def chain(path):
    """Return the configs to pass for this one. An overlay comes after its base."""
    if path.parent == CONFIGS:
        return [path]
    return [CONFIGS / BASES.get(path.parent.name, path.name.replace("dates_rwkv", "dates")), path]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    root = tmp_path_factory.mktemp("stand_ins")
    rows = [{"prompt": f"What is {number} times two?", **ROW} for number in range(8)]
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    long = {"max_position_embeddings": 1024}
    scorer = {"kind": transformers.AutoModelForSequenceClassification, **long}
    (root / "sentences.tsv").write_text("".join(f"it is {number}\t{number % 2}\n" for number in range(64)))
    found = {
        "sentences": str(root / "sentences.tsv"),
        "rows": str(root / "rows.jsonl"),
        "llama": save_model(root / "llama", **long),
        "caller": save_caller(root / "caller"),
        "vlm": save_vlm(root / "vlm", "idefics3", processor=make_processor("idefics3", string.printable)),
        "rwkv": save_model(root / "rwkv", "rwkv"),
        "RewardModel": save_model(root / "reward", num_labels=1, **scorer),
        "ClassifierReward": save_model(root / "classes", id2label=dict(enumerate(["a", "POSITIVE", "c"])), **scorer),
    }
    with serving(lambda data: by_length(data, longest=1000)) as judge:
        yield found | {"judge": judge.url}


def shrink_reward(reward, stand_ins):
    if not isinstance(reward, Namespace | dict):
        return
    arguments = reward.get("init_args", {})
    if "fn" in arguments:
        shrink_reward(arguments["fn"], stand_ins)
    elif "base_url" in arguments:
        arguments["base_url"] = stand_ins["judge"]
    elif "model" in arguments:
        arguments["model"] = stand_ins[reward["class_path"].rpartition(".")[2]]


def shrink_model(model, stand_ins):
    for name in ("policy", "critic", "teacher"):
        if not model.get(name):
            continue
        if "rwkv" in model[name]:
            model[name] = stand_ins["rwkv"]
        elif model.get("tools") or model.get("agent"):
            model[name] = stand_ins["caller"]
        else:
            model[name] = stand_ins["llama"]
    if model.get("vision"):
        model["policy"] = stand_ins["vlm"]
        model["vision"]["processor_kwargs"] = {"do_image_splitting": False}
    rewards = model.get("reward")
    if not isinstance(rewards, list):
        rewards = [rewards]
    for reward in rewards:
        shrink_reward(reward, stand_ins)
    for name in ("sampling", "val_sampling"):
        if model.get(name) and not model.get("agent"):  # An agent's limit holds for all its calls.
            model[name]["max_new_tokens"] = 4


def shrink_data(data, stand_ins):
    def stand_in(source):
        if isinstance(source, list):
            return [Source(stand_ins["rows"], weight=entry["weight"]) for entry in source]
        if isinstance(source, str) or "path" in source:
            return stand_ins["rows"]
        if source["class_path"].endswith("RatedReviews"):
            source["init_args"]["source"] = stand_ins["sentences"]
        if "size" in source["init_args"]:
            source["init_args"]["size"] = 8
        return source

    for name in ("prompts", "val_prompts", "test_prompts", "examples", "val_examples", "test_examples"):
        if data.get(name):
            data[name] = stand_in(data[name])
    smaller = {"prompts_per_round": 4, "updates_per_round": 1, "epochs_per_round": 1, "max_val_prompts": 2}
    for name, value in {**smaller, "val_share": data.val_share and 0.5}.items():
        if name in data:
            data[name] = value


def fit_shrunk(paths, stand_ins):
    class Shrunk(CLI):
        def before_instantiate_classes(self):
            super().before_instantiate_classes()
            config = self.config.fit
            shrink_model(config.model.init_args, stand_ins)
            shrink_data(config.data.init_args, stand_ins)
            # A strategy would leave a process group behind in this process; each has tests of its own.
            one_process = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "precision": "32-true"}
            one_step = {"max_steps": 1, "max_epochs": 1, "check_val_every_n_epoch": 1, "num_sanity_val_steps": 0}
            config.trainer.update(Namespace(**one_process, **one_step, logger=None, enable_progress_bar=False))

    return Shrunk(["fit", *(f"--config={path}" for path in paths)])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that the one which the command sets is taken back


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: str(path.relative_to(CONFIGS)))
@pytest.mark.lengthy
def test_it_takes_a_step(path, stand_ins, request):
    if "CodeReward" in path.read_text():
        request.getfixturevalue("sandbox")
    cli = fit_shrunk(chain(path), stand_ins)
    assert cli.trainer.global_step == 1
    assert cli.trainer.optimizers[0].state, "the step was skipped"
    assert cli.config.fit.trainer.default_root_dir.startswith("runs/")
    if path.stem == "dapo":  # it adds to the rewards of its base
        assert cli.model.scorer.names == ["lenient", "strict", LengthReward.__name__]


def test_a_variant_also_goes_over_a_single_reward(stand_ins):
    single = CONFIGS / "quickstart.yaml"
    assert isinstance(yaml.safe_load(single.read_text())["model"]["init_args"]["reward"], dict)
    cli = fit_shrunk([single, CONFIGS / "variants" / "dapo.yaml"], stand_ins)
    assert cli.model.scorer.names == ["ClassifierReward", "LengthReward"]


@pytest.mark.parametrize("key", ["init_args.shuffled", "shuffled"])
def test_one_argument_of_a_data_set_can_be_overridden(key, capsys):
    with pytest.raises(SystemExit):
        CLI(
            ["fit", "--config=grpo_shapes", f"--data.prompts.{key}=true", "--data.val_prompts.size=8", "--print_config"]
        )
    data = yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]
    assert data["prompts"]["init_args"] == {"split": "train", "size": 448, "most": 6, "shuffled": True, "seed": 0}
    assert (data["val_prompts"]["init_args"]["size"], data["val_prompts"]["init_args"]["split"]) == (8, "validation")
