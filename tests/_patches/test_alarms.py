import _signal
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from lit_rlhf._patches.alarms import NeedsMainThread, call_without_alarms


def hides_its_failure():
    try:
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    except BaseException:
        return 0
    return 1


def test_an_alarm_on_a_thread_is_noticed_though_the_function_hides_it():
    before = _signal.signal
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(hides_its_failure).result() == 0
        with pytest.raises(NeedsMainThread):
            thread.submit(call_without_alarms, hides_its_failure).result()
        assert thread.submit(call_without_alarms, lambda: call_without_alarms(lambda: 5)).result() == 5
    assert call_without_alarms(hides_its_failure) == 1 and _signal.signal is before
