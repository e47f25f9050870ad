import os
import shutil
import sys

import pytest

# Tiny models gain nothing from threads, and test workers and ranks would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker runs the multi-process tests, one at a time, while the other runs the rest."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if item.nodeid.startswith("tests/distributed"):
                item.add_marker(pytest.mark.xdist_group("distributed"))


@pytest.fixture
def kernels():
    """Where they can be built they must be, or a compile error would pass as the fallback."""
    from lit_rlhf.kernels import build

    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")
    assert build.library() is not None


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr("lit_rlhf.kernels.build.library", lambda: None)


@pytest.fixture(params=["kernels", "no_kernels"])
def with_and_without_kernels(request):
    request.getfixturevalue(request.param)
