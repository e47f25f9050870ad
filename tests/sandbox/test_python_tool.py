"""`PythonTool` in whole episodes."""

import json
import os
import pickle
import signal
import threading
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import GRPO, UsageError
from lit_rlhf.environments import ProgramResult, PythonTool, Sandbox
from lit_rlhf.environments.tools import schema_of
from lit_rlhf.sandbox import pool
from tests.cli.common import run
from tests.environments import common
from tests.environments.common import call, make_agent, play, replies, roll_out, says
from tests.runs import fit, make_data
from tests.sandbox.test_sandbox import daemon_named, new_marker, processes_with, wait_until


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
    sampler = says(python("x = 1"), python("print('so far')\nwhile True: pass"), python("x"), "Done.")
    sample = play(sampler, tools=[PythonTool(timeout=0.3)], tool_timeout=0.01, context=8192)
    first, second, third = replies(sample)
    assert first == "(no output)"
    assert second == "Error: the interpreter exceeded the limit on time. Its variables and files are lost.\nso far"
    assert third.endswith("NameError: name 'x' is not defined")
    assert (sample.turns.ended, sample.turns.timeouts) == ("answer", 1)


def test_a_direct_call_shows_what_the_policy_would_read(sandbox):
    assert PythonTool()("```python\nimport os\nos.write(1, b'\\xff\\n')\nobject()\n```") == "\ufffd\n<object object>"


def test_a_stop_ends_the_cells_that_are_running(sandbox, tmp_path):
    marker = new_marker()
    sampler = says(python(daemon_named(marker) + "time.sleep(99)"), "Done.")
    module = make_agent(sampler, tools=[PythonTool(Sandbox(timeout=99))], group_size=4)

    def stop():
        wait_until(lambda: processes_with(marker))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop).start()
    with pytest.raises(SystemExit):
        fit(module, make_data(["Go."]), enable_checkpointing=True, callbacks=[ModelCheckpoint(tmp_path)])
    wait_until(lambda: not sandboxes() and not processes_with(marker))


def test_a_config_gives_the_tool_its_sandbox_and_a_checkpoint_keeps_that(sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    monkeypatch.setattr(common, "LOOK_UP", python("6 * 7"))
    limited = {"class_path": "lit_rlhf.environments.Sandbox", "init_args": {"timeout": 5}}
    model = {
        "policy": common.save_caller(tmp_path / "policy"),
        "reward": "tests.environments.common.turn_count",
        "tools": [{"class_path": "lit_rlhf.environments.PythonTool", "init_args": {"sandbox": limited}}],
        "group_size": 2,
        "max_turns": 2,
        "sampling": {"max_new_tokens": 100},
    }
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": {"prompts": ["Go."]}},
        "trainer": {"max_epochs": 1, "default_root_dir": "run", "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("run.yaml").write_text(json.dumps(config))
    assert run("fit", "--config", "run.yaml", "--data.prompts_per_round=1") is None
    (task,) = GRPO.load_from_checkpoint("run").tasks.by_name.values()
    tool = pickle.loads(pickle.dumps(task.tools["python"].function))
    assert (tool.pool.sandbox, tool("6 * 7")) == (Sandbox(timeout=5), "42")


def test_a_rank_runs_as_many_programs_as_its_part_of_a_containers_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(pool, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for quota, programs in (("max 100000", 64), ("800000 100000", 4), ("50000 100000", 1)):
        (tmp_path / "cpu.max").write_text(quota)
        assert pool._cores_of_this_rank() == programs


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


def test_a_sandbox_that_returns_something_else_is_refused():
    class ReturnsText(Remote):
        def run(self, code):
            return "42"

    with pytest.raises(UsageError, match="must return a `ProgramResult`, and not '42'"):
        play(says(python("6 * 7"), "Done."), tools=[PythonTool(ReturnsText())])


def test_the_sandbox_is_checked_before_anything_is_sampled():
    class NotPermitted(Remote):
        def check(self):
            raise UsageError("It is not permitted.")

    sampler = says("Done.")
    with pytest.raises(UsageError, match="not permitted"):
        play(sampler, tools=[PythonTool(NotPermitted())])
    assert not sampler.asked


def test_a_traceback_outlasts_the_cut_of_a_long_output(sandbox):
    sample = play(says(python("print('x' * 50_000); 1 / 0"), "Done."), tools=[PythonTool()], max_reply_chars=300)
    assert "ZeroDivisionError" in replies(sample)[0]
