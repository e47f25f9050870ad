import os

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
