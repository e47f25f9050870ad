import asyncio
import copy
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from lit_rlhf.core.errors import UsageError
from lit_rlhf.environments import AgentCommand, Verifiers
from lit_rlhf.environments import command as command_module
from lit_rlhf.environments.command import MAX_OUTPUT_BYTES, CommandFailed
from tests.agents.apis.scripted import wait_until
from tests.cli import common as cli
from tests.environments.common import chatml_tokenizer, make_agent, roll_out, save_caller, says

SERVER = {"base_url": "http://127.0.0.1:9/v1", "api_key": "sk-episode", "model": "tiny"}  # No test here calls it.
ECHO = "import json, sys; print(json.dumps([sys.argv[1:], sys.stdin.read()]))"


def python(code, *arguments, **options):
    return AgentCommand([sys.executable, "-I", "-S", "-c", code, *arguments], **options)


def test_a_scripts_own_option_may_look_like_that_of_its_interpreter():
    assert AgentCommand(["python", "agent.py", "-c", "{config}"]).command[-1] == "{config}"


def run(command, **columns):
    return asyncio.run(asyncio.wait_for(command(**SERVER, **columns), 60))


def test_it_names_the_keywords_that_it_needs_and_can_be_copied():
    command = AgentCommand(["agent", "--task={prompt}", '{"a": 1} {{literal}}', "{seed}"], stdin="{notes}")
    for each in (command, copy.deepcopy(command), pickle.loads(pickle.dumps(command))):
        assert list(inspect.signature(each).parameters) == ["base_url", "api_key", "model", "prompt", "seed", "notes"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("agent --task {prompt}", "list of strings"),
        ([], "list of strings"),
        (["agent", 3], "list of strings"),
        (["{program}"], "cannot be a placeholder"),
        (["bash", "-lc", "agent {prompt}"], "would run as code"),
        (["python3.12", "-u", "-c", "solve('{prompt}')"], "would run as code"),
        (["python", "-c{prompt}"], "would run as code"),
        (["node", "--eval={prompt}"], "would run as code"),
        (["bash", "-cx", "agent {prompt}"], "would run as code"),
        (["python", "-W", "ignore", "-c", "solve('{prompt}')"], "would run as code"),
        (["node", "-e", "solve('{prompt}')"], "would run as code"),
        (["docker", "run", "image", "/bin/sh", "-c", "agent '{prompt}'"], "would run as code"),
        (["agent", "{class}"], "Rename the column"),
    ],
)
def test_a_bad_command_is_refused(command, cause):
    with pytest.raises(UsageError, match=cause):
        AgentCommand(command)


@pytest.mark.slow
def test_a_rows_text_arrives_as_it_is(tmp_path):
    text = f"a 'b' \"c\" $(touch {tmp_path}/x); * {{seed}} {{}} \\1 ☃\n"
    command = python(ECHO, "{text}", "--n={seed}", "{seed}", "{{text}}", '{"a": {seed}}', "{items}", stdin="<{text}>")
    arguments, stdin = json.loads(run(command, text=text, seed=-3, items=[1, "b"]))
    assert arguments == [text, "--n=-3", "-3", "{text}", '{"a": -3}', '[1, "b"]']
    assert stdin == f"<{text}>"
    assert list(tmp_path.iterdir()) == []
    assert run(AgentCommand(["sh", "-c", 'printf %s "$1"', "sh", "{text}"]), text=text) == text.strip()


@pytest.mark.slow
def test_a_prompt_of_one_message_is_its_text_and_a_longer_one_is_json():
    question = {"role": "user", "content": "Hi"}
    command = AgentCommand(["printf", "%s", "{prompt}"])
    assert run(command, prompt=[question]) == "Hi"
    assert json.loads(run(command, prompt=[question, question])) == [question, question]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [("--force", "could take for an option"), ("a\0b", "NUL"), ("a" * 3_000_000, "3,000,000 bytes")],
    ids=["dash", "nul", "long"],
)
def test_text_that_no_argument_can_carry_is_refused_and_stdin_carries_it(text, cause):
    with pytest.raises(UsageError, match=f"{cause}.*`stdin`"):
        run(python(ECHO, "{text}"), text=text)
    assert run(AgentCommand(["wc", "-c"], stdin="{text}"), text=text) == str(len(text))


@pytest.mark.slow
def test_text_may_begin_with_a_dash_where_it_cannot_be_an_option():
    arguments, _ = json.loads(run(python(ECHO, "--task={text}", "--", "{text}"), text="-x"))
    assert arguments == ["--task=-x", "--", "-x"]
    with pytest.raises(UsageError, match="could take for an option"):  # This "--" is meant for `env`.
        run(AgentCommand(["env", "--", "echo", "{text}"]), text="-x")


@pytest.mark.parametrize("row", [{"prompt": "- Go.", "file": "a"}, {"prompt": "Go.", "file": "-a"}])
def test_a_row_that_cannot_be_passed_is_refused_when_the_data_is_read(row):
    module = make_agent(says("abc"), None, agent=AgentCommand(["echo", "{prompt}", "{file}", "{seed}"]))
    with pytest.raises(UsageError, match="index 1.*could take for an option"):
        roll_out(module, [{"prompt": "Go.", "file": "a"}, row])


def test_a_missing_program_or_column_is_named():
    with pytest.raises(UsageError, match="'no-such-agent' is not found"):
        run(AgentCommand(["no-such-agent"]))
    with pytest.raises(UsageError, match="has {question}, but the row has no such column"):
        run(python(ECHO, "{question}"))


@pytest.mark.slow
def test_clients_find_our_server_and_not_the_users_keys_or_proxy(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_API_BASE", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_PROXY"):
        monkeypatch.setenv(name, "the user's own")
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", "intranet")
    monkeypatch.setenv("AGENT_SETTING", "kept")
    seen = json.loads(run(python("import json, os; print(json.dumps(dict(os.environ)))")))
    assert "the user's own" not in seen.values()
    assert seen["OPENAI_BASE_URL"] == seen["ANTHROPIC_BASE_URL"] + "/v1" == SERVER["base_url"]
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"] == "<secret>"  # The key is taken out of the result.
    assert seen["OPENAI_MODEL"] == seen["ANTHROPIC_MODEL"] == "tiny"
    assert seen["no_proxy"] == seen["NO_PROXY"] == "intranet,127.0.0.1"
    assert (seen["AGENT_SETTING"], seen["OPENAI_AGENTS_DISABLE_TRACING"]) == ("kept", "1")


@pytest.mark.slow
def test_only_the_end_of_a_long_output_is_kept():
    code = "import os\nfor _ in range(50): os.write(1, b'\\xff' * 65536); os.write(2, b'e' * 65536)\nprint('\\n0.5')"
    output = run(python(code))
    assert len(output) == MAX_OUTPUT_BYTES - 1
    assert output.endswith("\ufffd\n0.5")


@pytest.mark.slow
def test_an_exit_status_other_than_0_is_a_crash_with_the_end_of_stderr():
    code = "import os; raise SystemExit('x' * 9000 + os.environ['OPENAI_API_KEY'] + ' is wrong')"
    with pytest.raises(CommandFailed, match=r"status 1\. It wrote:\nx{3000,4000}<secret> is wrong$"):
        run(python(code))
    with pytest.raises(CommandFailed, match="status 137"):
        run(python("import os; os.kill(os.getpid(), 9)"))


@pytest.mark.slow
def test_no_more_than_max_processes_run_at_once_and_none_takes_a_thread(tmp_path):
    script = 'echo 1 >> "$1"; until [ "$(wc -l < "$1")" -ge 3 ]; do sleep 0.01; done; sleep 0.1; echo -1 >> "$1"'
    command = AgentCommand(["sh", "-c", script, "sh", "{log}"], max_processes=3)
    threads = set(threading.enumerate())

    async def run_all():
        episodes = asyncio.gather(*(command(**SERVER, log=tmp_path / "log") for _ in range(8)))
        while not episodes.done():
            assert set(threading.enumerate()) <= threads
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(run_all(), 60))
    changes = [int(line) for line in (tmp_path / "log").read_text().split()]
    assert len(changes) == 16
    assert max(sum(changes[:end]) for end in range(17)) == 3


# It starts a child, and an orphan in a session of its own. None ends on SIGTERM. Their ids go into a file.
FAMILY = """
import os, signal, sys, time
def clean_up(*_):
    time.sleep(0.1)
    print("Cleaning up.", flush=True)
    open(sys.argv[1] + ".asked", "w")
signal.signal(signal.SIGTERM, clean_up)
reader, writer = os.pipe()
child = os.fork()
if child == 0:
    if os.fork() == 0:
        os.setsid()
        if os.fork() != 0:
            os._exit(0)
        os.write(writer, str(os.getpid()).encode())
    time.sleep(60)
    os._exit(0)
with open(sys.argv[1] + ".part", "w") as file:
    print(os.getpid(), child, os.read(reader, 20).decode(), file=file)
os.rename(sys.argv[1] + ".part", sys.argv[1])
time.sleep(float(sys.argv[2]))
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")


def survivors(file):
    pids = [int(pid) for pid in file.read_text().split()]
    assert len(pids) == 3
    return [pid for pid in pids if psutil.pid_exists(pid)]


@pytest.mark.slow
@needs_linux
def test_what_the_command_leaves_behind_is_killed_when_it_exits(tmp_path):
    started = time.monotonic()
    run(python(FAMILY, "{file}", "0"), file=tmp_path / "pids")
    assert survivors(tmp_path / "pids") == []
    assert time.monotonic() - started < 50  # They did not just sleep to their end.


@pytest.mark.slow
@needs_linux
def test_a_cancelled_command_is_asked_to_end_and_then_killed_with_all_that_it_started(tmp_path):
    file = tmp_path / "pids"

    async def cancel():
        task = asyncio.create_task(python(FAMILY, "{file}", "60")(**SERVER, file=file))
        await asyncio.to_thread(wait_until, file.exists)
        assert len(survivors(file)) == 3
        task.cancel()
        await asyncio.wait([task], timeout=30)
        assert task.cancelled()

    asyncio.run(cancel())
    assert survivors(file) == []
    assert file.with_suffix(".asked").exists()


@pytest.mark.slow
@needs_linux
def test_nothing_is_left_when_the_trainers_process_is_killed(tmp_path):
    """A shell stands in for the trainer, which takes seconds to import."""
    file = tmp_path / "pids"
    command = [sys.executable, "-I", "-S", "-c", FAMILY, str(file), "60"]
    script = 'python="$1"; supervisor="$2"; shift 2; "$python" -I -S "$supervisor" $$ "$@" & wait'
    trainer = subprocess.Popen(["sh", "-c", script, "sh", sys.executable, command_module._SUPERVISOR, *command])
    wait_until(file.exists)
    assert len(survivors(file)) == 3
    os.kill(trainer.pid, signal.SIGKILL)
    trainer.wait()
    wait_until(lambda: not survivors(file))


# It asks once, by the environment variables alone, and prints a line of chatter and then its score.
ASKER = """
import http.client, json, os, sys
model = os.environ["OPENAI_MODEL"]
connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
def ask(model):
    body = dict(model=model, messages=[dict(role="user", content=sys.argv[1])], max_tokens=6)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": os.environ["OPENAI_API_KEY"]})
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]
print("Starting.")
"""


@pytest.mark.slow
def test_a_command_from_a_config_trains_on_the_score_that_it_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    (tmp_path / "agent.py").write_text(ASKER + "print(100 * len(sys.argv[1]) + ask(model).count('b'))")
    command = [sys.executable, "-I", "-S", "agent.py", "{prompt}"]
    agent = {"class_path": "lit_rlhf.environments.AgentCommand", "init_args": {"command": command}}
    model = {"policy": save_caller(tmp_path / "policy"), "agent": agent, "group_size": 6, "seed": 0}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {
            "class_path": "lit_rlhf.ExperienceDataModule",
            "init_args": {"prompts": ["abc"], "prompts_per_round": 1},
        },
        "trainer": {"max_epochs": 1, "default_root_dir": "run", "accelerator": "cpu", "enable_progress_bar": False},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert cli.run(*cli.FIT) is None
    [reward] = cli.logged(0, "reward/mean")
    assert 300 < reward < 306
    assert cli.logged(0, "ended/fault") == [0]


@pytest.mark.slow
def test_a_command_prints_scores_by_role_or_the_text_that_a_reward_reads():
    roles = "print(json.dumps(dict(writer=len(ask(model + ':writer')), critic=-len(ask(model + ':critic')))))"
    [[sample]] = roll_out(make_agent(says("abc"), None, agent=python(ASKER + roles, "{prompt}")))
    assert sample.score.by_role == {"writer": 3, "critic": -3}

    def reward(agent_results):
        return [float(result == "Starting.\nabc") for result in agent_results]

    [[sample]] = roll_out(make_agent(says("abc"), reward, agent=python(ASKER + "print(ask(model))", "{prompt}")))
    assert sample.score.total == 1
    with pytest.raises(UsageError, match="must be its score.*'abc'"):
        roll_out(make_agent(says("abc"), None, agent=python(ASKER + "print(ask(model))", "{prompt}")))


@pytest.mark.slow
def test_a_command_that_hangs_is_killed_at_the_deadline_and_its_episode_is_not_scored(tmp_path, caplog):
    script = 'echo $$ > "$1"; echo "$2 with $OPENAI_API_KEY" >&2; [ "$2" = hang ] && sleep 60; echo 1'
    agent = AgentCommand(["sh", "-c", script, "sh", "{file}", "{prompt}"])
    asker = python(ASKER + "ask(model); os.execvp('sh', sys.argv[2:])", "{prompt}", *agent.command)
    rows = [{"prompt": prompt, "file": str(tmp_path / prompt)} for prompt in ("hang", "end")]
    [hung], [ended] = roll_out(make_agent(says("abc"), None, agent=asker, tool_timeout=2), rows)
    assert (hung.score.total, hung.turns.ended, ended.score.total) == (None, "fault", 1)
    assert not psutil.pid_exists(int((tmp_path / "hang").read_text()))
    assert caplog.text.count("is still running. It wrote:\nhang with <secret>") == 1
    assert not command_module._open_runs


@pytest.mark.slow
def test_the_wait_for_a_process_does_not_count_when_a_function_calls_the_command():
    code = "import time\nask(model)\nif sys.argv[1] == 'hang': time.sleep(0.5); ask(model); time.sleep(60)"
    command = python(ASKER + code, "{prompt}", max_processes=1)

    async def agent(base_url, api_key, model, prompt):
        await command(base_url=base_url, api_key=api_key, model=model, prompt=prompt)
        return 1.0

    groups = roll_out(make_agent(says("abc"), None, agent=agent, tool_timeout=2), ["hang", "end"])
    assert [sample.turns.ended for [sample] in groups] == ["fault", "answer"]


def test_verifiers_needs_its_config_and_its_python(tmp_path):
    config = tmp_path / "env.toml"
    with pytest.raises(UsageError, match="there is no file"):
        Verifiers(str(config), python=sys.executable)
    config.touch()
    with pytest.raises(UsageError, match="no-such-python is not found"):
        Verifiers(str(config), python="no-such-python")


TASKSET = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    word: str

class Task(vf.Task[Data]):
    @vf.reward(weight=1.0)
    async def reward(self, trace):
        return float(self.data.word == trace.last_reply)

class Words(vf.Taskset[Task, vf.TasksetConfig]):
    def load(self):
        return [Task(Data(prompt=f"Say {word}.", word=word), self.config.task) for word in ("abc", "x", "y")]

__all__ = ["Words"]
"""
VERIFIERS_CONFIG = """
select.limit = 2
env.taskset.id = "words"
env.agent = {{ harness.id = "null", runtime.type = "subprocess" }}
client = {{ type = "train", renderer_model_name = "{tokenizer}" }}
"""


@pytest.mark.slow
@pytest.mark.skipif("VERIFIERS_PYTHON" not in os.environ, reason="Set VERIFIERS_PYTHON to a Python that has verifiers.")
def test_a_verifiers_environment_is_played_on_the_token_route_and_scored(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    tokenizer = chatml_tokenizer()
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "words.py").write_text(TASKSET)
    (tmp_path / "env.toml").write_text(VERIFIERS_CONFIG.format(tokenizer=tmp_path / "tokenizer"))
    agent = Verifiers(str(tmp_path / "env.toml"), python=os.environ["VERIFIERS_PYTHON"])
    sampler = says("abc")
    sampler.end = tokenizer.eos_token
    groups = roll_out(make_agent(sampler, None, agent=agent, tool_timeout=300), agent.rows())
    assert [sample.score.total for [sample] in groups] == [1, 0]
    assert groups[0][0].turns.branches[0]["messages"][0]["role"] == "tokens"
