"""Whatever goes wrong with the compiler or its cache, training goes on."""

import logging
from pathlib import Path

import pytest
import torch

from lit_rlhf import GRPO, PPO
from lit_rlhf.kernels import build
from tests.runs import fit, make_module, sgd

pytestmark = pytest.mark.usefixtures("kernels")
fresh_library = build.library.__wrapped__


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Replace the kernels' sources by one file that compiles quickly."""
    (tmp_path / "one.cpp").write_text('extern "C" int answer() { return 1; }')
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "a cache"))
    return tmp_path


def test_a_build_is_kept_until_the_source_or_the_compiler_changes(sources, monkeypatch):
    def built():
        return {path: path.stat().st_mtime_ns for path in (sources / "a cache" / "lit_rlhf").iterdir()}

    assert fresh_library().answer() == 1
    first = built()
    assert fresh_library().answer() == 1 and built() == first
    (sources / "one.cpp").write_text('extern "C" int answer() { return 2; }')
    assert fresh_library().answer() == 2
    monkeypatch.setenv("CXX", "g++ -DOTHER")
    assert fresh_library().answer() == 2 and len(built()) == 3


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(4096) + data[4096:]])
def test_a_damaged_library_is_built_again(sources, monkeypatch, damage):
    monkeypatch.setattr(build.ctypes, "CDLL", Path)  # Loading a truncated library would kill this process.
    library = fresh_library()
    intact = library.read_bytes()
    library.write_bytes(damage(intact))
    assert fresh_library() == library and library.read_bytes() == intact


def test_a_cache_that_cannot_be_written_is_not_needed(sources):
    (sources / "a cache").write_text("a file")
    assert fresh_library().answer() == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "g++ --no-such-option", "g++ -D__clang__", "g++ 'open"])
def test_a_compiler_that_fails_is_named_in_one_line(sources, monkeypatch, caplog, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    with caplog.at_level(logging.INFO):
        assert fresh_library() is None
    (message,) = set(caplog.messages)
    assert "need g++" in message
    assert "\n" not in message


def test_the_kernels_can_be_switched_off(sources, monkeypatch):
    monkeypatch.setenv("LIT_RLHF_KERNELS", "0")
    assert fresh_library() is None and not (sources / "a cache").exists()


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_run_without_the_kernels_is_the_same_run(algorithm, request):
    def run():
        module = make_module(algorithm, optimizer=sgd)
        rounds = fit(module, max_epochs=2, accumulate_grad_batches=2).rounds
        assert module.policy.fast and module.sampler.loop is None
        return [experience.ids.tolist() for experience in rounds], dict(module.named_parameters())

    ids, weights = run()
    request.getfixturevalue("no_kernels")
    other_ids, other_weights = run()
    assert ids == other_ids
    torch.testing.assert_close(weights, other_weights, atol=1e-6, rtol=0)
