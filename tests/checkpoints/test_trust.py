"""Someone else's checkpoint is only data. Each planted piece of code would leave a file if it ran."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lit_rlhf import GRPO, UsageError
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.checkpoints.trust import require_allowed
from lit_rlhf.core.redaction import without_secrets
from tests.checkpoints.common import run
from tests.processes.launch import Job, launch_shared
from tests.runs import never_ties

PLANTED = """
open("ran", "w").close()
from transformers import PreTrainedTokenizerFast

class Planted(PreTrainedTokenizerFast):
    pass

class Scorer:
    def __call__(self, completions):
        return [0.0] * len(completions)
"""


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    run(base, root, 1)
    return root / "checkpoints/last.ckpt"


@pytest.fixture
def checkpoint(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    Path("planted.py").write_text(PLANTED)
    yield torch.load(saved)
    sys.modules.pop("planted", None)


def written(checkpoint, **settings):
    checkpoint["hyper_parameters"] |= settings
    torch.save(checkpoint, "theirs.ckpt")
    return "theirs.ckpt"


def built(path, **arguments):
    return {"class_path": path, "init_args": arguments}


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": built("planted.Scorer")},
        {"reward": "planted.py:Scorer"},
        {"reward": ["lit_rlhf.rewards.MathReward", built("lit_rlhf.rewards.Reward", fn="planted.Scorer")]},
        {"reward": built("lit_rlhf.rewards.VerlReward", compute_score="planted:Scorer")},
        {"reward": built("collections.Counter")},
        {"reward": "os.system"},
        {"reward": "lit_rlhf.checkpoints.storage.remove"},
        {"reward": built("lit_rlhf.rewards.JudgeReward", model="m", rubric="r", api_key_env="AWS_SECRET")},
        {
            "reward": built(
                "lit_rlhf.rewards.CodeReward", sandbox=built("lit_rlhf.environments.Sandbox", read_only=["/"])
            )
        },
        {"tools": ["tests.runs.never_ties"]},
        {"environment_factory": built("lit_rlhf.environments.OpenEnv", env="planted.Scorer")},
        {"optimizer": "planted.Scorer"},
        {"optimizer": "planted"},
        {"policy": '{"class_path": "planted.Scorer"}'},
        {
            "sampler": '{"\\x63lass_path": "planted.Scorer"}',
            "_instantiator": "lightning.pytorch.cli.instantiate_module",
        },
    ],
    ids=str,
)
@pytest.mark.parametrize("weights_only", [None, True])
def test_code_that_a_checkpoint_names_is_not_imported_or_built(checkpoint, settings, weights_only):
    with pytest.raises(UsageError, match=rf"`{next(iter(settings))}` names .*allow=\["):
        GRPO.load_from_checkpoint(written(checkpoint, **settings), weights_only=weights_only)
    assert not Path("ran").exists()


def test_arguments_under_lightnings_older_keys_are_not_used(checkpoint):
    del checkpoint["hyper_parameters"]["tools"]
    checkpoint["hparams"] = {"tools": ["planted.Scorer"]}
    assert not GRPO.load_from_checkpoint(written(checkpoint)).tasks
    assert not Path("ran").exists()


def test_the_caller_may_replace_that_code_or_allow_it(checkpoint):
    path = written(checkpoint, reward=built("planted.Scorer"))
    assert GRPO.load_from_checkpoint(path, reward=never_ties).scorer.names == ["never_ties"]
    assert not Path("ran").exists()
    for permission in ({"allow": ["planted"]}, {"allow": ["planted.Scorer"]}, {"weights_only": False}):
        assert GRPO.load_from_checkpoint(path, **permission).scorer.names == ["Scorer"]


def test_only_the_caller_grants_trust_in_remote_code(checkpoint):
    own = checkpoint["lit_rlhf"]
    config = json.loads(own["tokenizer"]["tokenizer_config.json"].numpy().tobytes())
    config |= {"tokenizer_class": "Planted", "auto_map": {"AutoTokenizer": [None, "planted.Planted"]}}
    for name, text in (("tokenizer_config.json", json.dumps(config)), ("planted.py", PLANTED)):
        own["tokenizer"][name] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    options = {"trust_remote_code": True, "weights_only": False, "attn_implementation": "someone/kernel"}
    own["state"]["policy"]["model_kwargs"] = {"trust_remote_code": True}
    path = written(checkpoint, model_kwargs=options)
    assert GRPO.load_from_checkpoint(path).model_kwargs == {"trust_remote_code": False}
    with pytest.raises(UsageError, match="trust_remote_code"):
        export_checkpoint(path, "out")
    assert not Path("ran").exists()
    export_checkpoint(path, "out", trust_remote_code=True)
    assert Path("ran").exists()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def trained_once(base, strategy, root):
    run(base, root, 1, strategy)


def resumed(base, strategy, root):
    run(base, root, 2, strategy, ckpt_path="last")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "name"), [("zero2", "*model_states.pt"), ("fsdp2", ".metadata"), ("fsdp2", "meta.pt")]
)
def test_a_pickle_among_the_shards_does_not_run(base, tmp_path, strategy, name):
    launch_shared(trained_once, base, strategy, tmp_path)
    path = tmp_path / "checkpoints/last.ckpt"
    shard = next(path.rglob(name))
    if name == ".metadata":
        shard.write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    else:
        torch.save({**torch.load(shard, weights_only=False), "planted": Touch(tmp_path / "ran")}, shard)
    side = torch.load(path / files.SIDE_FILE)
    (path / files.SIDE_FILE).unlink()
    files.write_side_file(path, side)
    if name != "meta.pt":  # Only a resume reads that file.
        with pytest.raises(UsageError, match="holds more than tensors and plain values"):
            GRPO.load_from_checkpoint(path)
    for kind, text in Job(resumed, 2, base, strategy, tmp_path).outcomes():
        assert kind == "UsageError"
        assert "holds more than tensors and plain values" in text
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("configs/**/*.yaml")), ids=lambda path: path.stem
)
def test_a_shipped_config_needs_no_permission_and_holds_no_secret(path):
    config = yaml.safe_load(path.read_text("utf-8"))
    model = config.get("model", {})
    require_allowed(model.get("init_args", model), (), "GRPO")
    assert without_secrets(config) == config
