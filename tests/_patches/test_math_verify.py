import warnings

from lit_rlhf._patches.math_verify import silenced


def test_a_check_without_timeouts_logs_nothing_and_warns_of_nothing(caplog, monkeypatch):
    from math_verify import grader, parse, parser, verify

    for module in (parser, grader):
        monkeypatch.setattr(module, "TIMEOUT_WARNING_SHOWN", False)
    with warnings.catch_warnings(record=True, action="always") as caught, silenced():
        one = parse("1", parsing_timeout=None)
        assert verify(one, one, timeout_seconds=None)
        warnings.warn("as SymPy does", DeprecationWarning, stacklevel=1)
    assert parser.TIMEOUT_WARNING_SHOWN
    assert grader.TIMEOUT_WARNING_SHOWN
    assert (caplog.records, caught) == ([], [])
