"""The policy's mistakes are scored, the environment's errors are not, and nobody's bug goes unnoticed."""

import logging
import signal
import sqlite3

import numpy as np
import pytest

from lit_rlhf import Environment, Step, UsageError
from lit_rlhf.callbacks import HealthCheck
from lit_rlhf.rewards import Reward
from tests.environments.common import Echo, add, call, make_agent, play, replies, roll_out, says
from tests.runs import fit, make_data

pytestmark = pytest.mark.filterwarnings("ignore:An episode gets no score")


def broken_tools():
    connection = sqlite3.connect(":memory:")

    def query() -> str:
        """Asks a database of another thread."""
        return str(connection.execute("select 1").fetchone())

    def timed() -> str:
        """Sets an alarm."""
        signal.signal(signal.SIGALRM, print)

    return {"query": query, "timed": timed}


@pytest.mark.parametrize(("name", "cause"), [("query", "ProgrammingError"), ("timed", "ValueError")])
def test_a_tool_that_always_raises_is_printed_once_and_stops_the_run(name, cause, caplog):
    module = make_agent(says(call(name), call("no_such_tool"), "Oh."), tools=[broken_tools()[name]])
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(UsageError, match=f"Every tool call of 3 .* {cause} at .*thread"),
    ):
        fit(module, make_data(["Go."], prompts_per_round=1), max_epochs=5)
    assert module.trainer.global_step == 2
    assert caplog.text.count("Traceback") == 1 and f"in {name}" in caplog.text


def test_the_run_goes_on_if_any_call_works_or_the_user_says_so():
    tools, data = [broken_tools()["query"], add], make_data(["Go."], prompts_per_round=1)
    assert (
        len(fit(make_agent(says(call("query"), call("add", a=1), "Oh."), tools=tools), data, max_epochs=3).metrics) == 3
    )
    options = {"max_epochs": 3, "callbacks": [HealthCheck(ignore=["tools_down"])]}
    assert len(fit(make_agent(says(call("query"), "Oh."), tools=tools), make_data(["Go."]), **options).metrics) == 3


def test_an_exception_that_is_its_own_cause_is_an_error_reply():
    def fails() -> str:
        """Fails."""
        error = ValueError("no")
        raise error from error

    assert replies(play(says(call("fails"), "Oh."), tools=[fails])) == ["Error: fails: ValueError: no"]


@pytest.mark.parametrize("reward", [1e39, 10**400, np.array([1.0, 2.0]), float("nan"), "1"])
def test_a_reward_that_is_no_fp32_number_is_the_environments_error(reward):
    environment = type("Odd", (Environment,), {"step": lambda self, message: Step(reward=reward, done=True)})
    sample = play(says("a"), reward=None, environment_factory=environment)
    assert sample.score.total is None and "no finite number" in sample.fault


def answering(reply):
    return type("Talker", (Environment,), {"step": lambda self, message: Step(reply)})


def test_a_step_may_reply_with_the_users_messages():
    messages = [{"role": "user", "content": "One."}, {"role": "user", "content": [{"type": "text", "text": "Two."}]}]
    assert replies(play(says("a"), environment_factory=answering(messages), max_turns=2)) == ["One.\n\nTwo."]


@pytest.mark.parametrize("reply", [[{"role": "system", "content": "S"}], {"board": [1]}, object()])
def test_no_python_repr_enters_the_prompt(reply):
    sample = play(says("a"), environment_factory=answering(reply), max_turns=2)
    assert sample.fault.startswith("step returned") and not replies(sample)


def test_a_reward_gets_a_tools_list_as_a_list_and_the_policy_reads_its_text():
    def rows() -> list:
        """Looks up."""
        return [("Oslo", 3)]

    def reads(completions):
        seen.extend(message["content"] for message in completions[0] if message["role"] == "tool")
        return [0.0]

    seen = []
    sample = play(says(call("add", a=1) + call("rows"), "Oh."), reward=reads, tools=[add, rows])
    assert seen == ["2", [("Oslo", 3)]] and replies(sample) == ["2", "[('Oslo', 3)]"]


class Notes:
    def reset(self, **row):
        self.store = {"connection": sqlite3.connect(":memory:")}
        self.store["connection"].execute("create table notes (text)")

    def note(self, text: str) -> str:
        """Keeps a note."""
        self.store["connection"].execute("insert into notes values (?)", (text,))
        return "Kept."


def count_notes(environment):
    return float(environment.store["connection"].execute("select count(*) from notes").fetchone()[0])


def forgiving(environments):
    try:
        return list(map(count_notes, environments))
    except sqlite3.Error:
        return [0.0] * len(environments)


@pytest.mark.parametrize(
    "reward",
    [
        forgiving,
        lambda **keywords: list(map(count_notes, keywords["environments"])),
        Reward(forgiving, max_concurrency=2),
    ],
)
def test_a_reward_can_read_an_environments_sqlite_connection(reward):
    module = make_agent(
        says(call("note", text="a") + call("note", text="b"), "Done."), reward, environment_factory=Notes
    )
    assert [sample.score.total for sample in roll_out(module, group_size=3)[0]] == [2, 2, 2]


def test_a_reward_of_ordinary_environments_still_gets_them_in_one_call():
    def size(environments):
        return [float(len(environments))] * len(environments)

    module = make_agent(says("a"), size, environment_factory=Echo)
    assert [sample.score.terms["size"] for sample in roll_out(module, group_size=3)[0]] == [3, 3, 3]


@pytest.mark.parametrize("is_async", [False, True])
def test_generate_inside_the_modules_own_step_is_refused(is_async):
    def step(self, message):
        return Step(module.generate(["Again."])[0])

    async def async_step(self, message):
        return step(self, message)

    module = make_agent(
        says("a"), environment_factory=type("Mirror", (Environment,), {"step": async_step if is_async else step})
    )
    with pytest.raises(UsageError, match="`generate` was called inside this module's own tool or environment"):
        module.generate(["Go."])


def test_tools_without_a_reward_can_generate_and_cannot_train():
    module = make_agent(says(call("add", a=1), "Two."), None, tools=[add])
    assert module.generate(["Go."]) == ["Two."]
    with pytest.raises(UsageError, match="Give a `reward`"):
        fit(module, make_data(["Go."]))
