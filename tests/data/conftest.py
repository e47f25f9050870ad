import pytest


@pytest.fixture
def logged(monkeypatch):
    """The lines that the data layer logs."""
    lines = []
    for module in ("prompt_module", "examples"):
        monkeypatch.setattr(f"lit_rlhf.data.{module}.rank_zero_info", lines.append)
    return lines
