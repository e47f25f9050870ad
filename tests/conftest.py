import gc
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

# Tiny models gain nothing from threads, and test workers and ranks would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

NO_SANDBOX = "they need a sandbox."


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave a million objects that live to the end, and each full garbage collection would visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """The other folders import libraries that a GPU's image may lack."""
    if config.option.markexpr == "cuda" and collection_path.parent == Path(__file__).parent:
        return collection_path.name != "cuda" or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker runs the tests that start processes, and keeps the shared ranks, while the other runs the rest."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.xdist_group("slow"))


def pytest_collection_finish():
    if "lightning" in sys.modules:
        from tests import shortcuts

        shortcuts.take()


@pytest.fixture(scope="module", autouse=True)
def _frozen_garbage():
    """Later collections need not visit what the earlier test files imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def kernels():
    """Where they can be built they must be, or a compile error would pass as the fallback."""
    from lit_rlhf.kernels import build

    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")
    assert build.library() is not None


@pytest.fixture(scope="session")
def sandbox():
    """In CI the sandbox must work. Elsewhere its tests are skipped, with the reason."""
    from lit_rlhf import UsageError
    from lit_rlhf.environments import Sandbox

    try:
        Sandbox().check()
    except UsageError as error:
        if os.environ.get("LIT_RLHF_NEEDS_SANDBOX"):
            raise
        pytest.skip(f"{NO_SANDBOX} {error}")
    return Sandbox()


def pytest_terminal_summary(terminalreporter):
    reasons = [str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", ())]
    reasons = [reason for reason in reasons if NO_SANDBOX in reason]
    if reasons:
        terminalreporter.write_line(f"{len(reasons)} tests: {reasons[0]}", yellow=True)


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr("lit_rlhf.kernels.build.library", lambda: None)


@pytest.fixture(params=["kernels", "no_kernels"])
def with_and_without_kernels(request):
    request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama with tied embeddings, in a folder. One layer, because ZeRO-3 makes a collective for each module."""
    from tests.tiny import LETTERS, make_tokenizer, save_model

    options = {"tokenizer": make_tokenizer(LETTERS), "tie_word_embeddings": True, "num_hidden_layers": 1}
    return save_model(tmp_path_factory.mktemp("base"), **options)


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """A tiny model that often calls a tool, in a folder."""
    from tests.environments.common import save_caller

    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def over():
    """An event on which hanging calls wait, and which is set when the test ends."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    """wandb reads its folders once per process, so a later test's run would land in this one's."""
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb.teardown()
    yield wandb
    wandb.teardown()


@pytest.fixture
def logged(monkeypatch):
    """The lines that the data layer logs."""
    lines = []
    monkeypatch.setattr("lit_rlhf.data.prompts.rank_zero_info", lines.append)
    return lines
