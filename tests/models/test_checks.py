"""What the start-up checks have in common."""

import logging

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models.checks import check_on_all_ranks


def test_the_exception_behind_a_fallback_is_logged_with_its_traceback(caplog):
    def broken_kernel():
        raise ValueError("no such kernel\nfor this card")

    with caplog.at_level(logging.DEBUG, logger="lit_rlhf"):
        reason = check_on_all_ranks(broken_kernel, Ranks())
    assert reason == "ValueError: no such kernel"
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("lit_rlhf", logging.DEBUG)
    assert "in broken_kernel" in caplog.text and "for this card" in caplog.text
