import pytest
import torch


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """Shrink the pages, so that a few tokens span several, outgrow their claims and get preempted."""
    monkeypatch.setattr("lit_rlhf.generation.cache.PAGE_TOKENS", 4)
    monkeypatch.setattr("lit_rlhf.generation.scheduler._MIN_CLAIM_TOKENS", 4)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
