"""Checkpoints that a71feed saved, beside the weights that a71feed reached when it was not stopped."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lit_rlhf
from tests.compatibility.record import EXTENDED, LAST_STEP, RUNS, SAVED_AT, train, train_extended

each_run = pytest.mark.parametrize("run", RUNS)


@pytest.fixture(autouse=True)
def in_the_record(monkeypatch):
    monkeypatch.chdir(Path(__file__).with_name("a71feed"))


@each_run
def test_it_resumes_to_the_same_weights(run):
    module, _ = train(run, LAST_STEP, f"{run}.ckpt")
    expected = load_file(f"{run}.safetensors")
    saved = torch.load(f"{run}.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(dict(module.state_dict()), expected, rtol=0, atol=1e-5)
    assert max((expected[name] - saved[name]).abs().max() for name in expected) > 1e-2


@each_run
def test_it_loads_from_its_own_settings(run):
    module = getattr(lit_rlhf, run.partition("-")[0]).load_from_checkpoint(f"{run}.ckpt")
    saved = torch.load(f"{run}.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(module.state_dict(), saved, rtol=0, atol=0)


@each_run
def test_the_same_run_from_the_start_saves_the_same_weights_under_the_same_keys(run, tmp_path):
    train(run, SAVED_AT)[1].save_checkpoint(tmp_path / "new.ckpt")
    old, new = (torch.load(path, weights_only=True) for path in (f"{run}.ckpt", tmp_path / "new.ckpt"))
    torch.testing.assert_close(new["state_dict"], old["state_dict"], rtol=0, atol=1e-5)
    ours = [key for key in old if key in ("lit_rlhf", "callbacks", "hyper_parameters") or key.endswith("DataModule")]
    assert set(_keys({key: old[key] for key in ours})) - set(_keys(new)) == set()


@pytest.mark.parametrize("name", EXTENDED)
def test_users_own_algorithms_samplers_and_callbacks_reach_the_same_weights(name):
    found = dict(train_extended(name).state_dict())
    torch.testing.assert_close(found, load_file(f"{name}.safetensors"), rtol=0, atol=1e-5)


def _keys(tree, path=()):
    if not isinstance(tree, dict):
        return
    for key, value in tree.items():
        yield (*path, key)
        yield from _keys(value, (*path, key))
