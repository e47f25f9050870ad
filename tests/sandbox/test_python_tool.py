"""`PythonTool` in whole episodes."""

import psutil
import pytest

from lit_rlhf import UsageError
from lit_rlhf.environments import ProgramResult, PythonTool, Sandbox
from lit_rlhf.environments.tools import schema_of
from tests.environments.common import call, make_agent, play, replies, roll_out, says


def python(code):
    return call("python", code=code)


def sandboxes():
    return [child for child in psutil.Process().children() if child.name() == "bwrap"]


def test_the_policy_sees_one_argument():
    function = schema_of(PythonTool(name="run"))["function"]
    assert (function["name"], list(function["parameters"]["properties"])) == ("run", ["code"])
    assert function["description"].startswith("Run Python code")


@pytest.mark.parametrize("options", [{}, {"tool_workers": 1}])
def test_variables_and_files_last_for_one_episode(sandbox, options):
    count = "import os\nn = globals().get('n', 0) + 1\nos.mkdir(str(n))\nn, len(os.listdir())"
    sampler = says(python(f"import time; time.sleep(0.1)\n{count}") + python(count), python(count), "Done.")
    module = make_agent(sampler, tools=[PythonTool()], **options)
    for _ in range(2):
        (group,) = roll_out(module, group_size=3)
        assert [replies(sample) for sample in group] == [["(1, 1)", "(2, 2)", "(3, 3)"]] * 3
        assert not sandboxes()


def test_after_a_timeout_the_policy_is_told_and_gets_a_new_interpreter(sandbox):
    sampler = says(python("x = 1"), python("print('so far', flush=True)\nwhile True: pass"), python("x"), "Done.")
    sample = play(sampler, tools=[PythonTool(Sandbox(timeout=0.3))], tool_timeout=0.01, context=8192)
    first, second, third = replies(sample)
    assert first == "(no output)"
    assert second == "Error: the interpreter passed the limit on time. Its variables and files are lost.\nso far"
    assert third.endswith("NameError: name 'x' is not defined")
    assert (sample.turns.ended, sample.turns.timeouts) == ("answer", 1)


def test_a_direct_call_shows_what_the_policy_would_read(sandbox):
    assert PythonTool()("```python\nimport os\nos.write(1, b'\\xff\\n')\nobject()\n```") == "\ufffd\n<object object>"


class Remote:
    def __init__(self):
        self.closed = 0

    async def interpreter(self):
        return self

    async def run(self, code):
        if code == "offline":
            raise TimeoutError("No answer.")
        return ProgramResult(stdout=code.upper())

    async def close(self):
        self.closed += 1


def test_a_users_own_sandbox_is_used_and_its_failure_leaves_the_episode_unscored():
    remote = Remote()
    sample = play(says(python("ok"), python("offline"), "Done."), tools=[PythonTool(remote)])
    assert replies(sample) == ["OK"]
    assert (sample.turns.ended, sample.score.total, remote.closed) == ("fault", None, 1)
    assert "TimeoutError: No answer." in sample.fault


def test_the_sandbox_is_checked_before_anything_is_sampled():
    class NotPermitted(Remote):
        def check(self):
            raise UsageError("It is not permitted.")

    sampler = says("Done.")
    with pytest.raises(UsageError, match="not permitted"):
        play(sampler, tools=[PythonTool(NotPermitted())])
    assert not sampler.asked
