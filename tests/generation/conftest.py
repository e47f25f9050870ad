import pytest


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """So that a few tokens span pages, outgrow their claims and get preempted."""
    monkeypatch.setattr("lit_rlhf.generation.cache.PAGE_TOKENS", 4)
    monkeypatch.setattr("lit_rlhf.generation.scheduler._LEAST_CLAIM", 4)
