"""The limit on open files goes up and comes back, and a fork waits while a subprocess is started."""

import os
import resource
import threading

import pytest

from lit_rlhf._patches.open_files import many_open_files, without_forks


def test_the_limit_stays_raised_until_the_last_context_ends():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, hard))
    try:
        with many_open_files():
            with many_open_files():
                pass
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1000, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
def test_another_threads_fork_waits_and_its_child_can_start_subprocesses():
    statuses = []

    def fork():
        child = os.fork()
        if not child:
            with without_forks():
                os._exit(0)
        statuses.append(os.waitpid(child, 0)[1])

    thread = threading.Thread(target=fork)
    with without_forks():
        thread.start()
        thread.join(0.3)
        assert not statuses
    thread.join()
    assert statuses == [0]
