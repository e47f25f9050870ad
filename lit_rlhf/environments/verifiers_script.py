"""Lists the tasks of a `verifiers` environment, or plays one. It runs in the Python that has `verifiers`.

    python verifiers_script.py CONFIG list ROWS.json
    python verifiers_script.py CONFIG play < TASK.json

That Python does not have lit_rlhf, so nothing of it is imported here.
"""

import asyncio
import json
import os
import sys
import tomllib
from pathlib import Path
from statistics import fmean
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig, TrainClientConfig
from verifiers.v1.configs.select import SelectCLIConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

Table = dict[str, Any]


def list_tasks(config: Table, output: Path) -> None:
    """Write a row for each selected task. The config is checked here too, so that a mistake shows before training."""
    _context(config, base_url="", model="")
    env_config = resolve_env_config(config.get("env"))
    _agents_of_the_policy(env_config)
    taskset = load_environment(env_config).taskset.select(SelectCLIConfig(**config.get("select", {})))
    if not taskset.bounded:
        sys.exit("The taskset has no end. Set `limit` in the config's [select] table.")
    excluded = [name for name, field in taskset.task_type().data_type().model_fields.items() if field.exclude]
    if excluded:
        sys.exit(f"A task is rebuilt from its JSON, but its data leaves out {', '.join(excluded)}. Remove `exclude`.")
    rows = []
    for task in taskset:
        prompt = task.data.prompt_text or task.data.name or f"Task {task.data.idx}"
        rows.append({"prompt": prompt, "verifiers_task": task.data.model_dump_json()})
    output.write_text(json.dumps(rows), "utf-8")


async def play(config: Table, task_json: str) -> float | dict[str, float | None]:
    """Play one episode, and return its reward. If the policy plays several agents, return the reward of each."""
    model = os.environ["OPENAI_MODEL"]
    env_config = resolve_env_config(config.get("env"))
    agents = _agents_of_the_policy(env_config)
    if len(agents) > 1:
        for name, agent in agents.items():
            agent.model = f"{model}:{name}"
    env = load_environment(env_config)
    task_class = env.taskset.task_type()
    task = task_class(task_class.data_type().model_validate_json(task_json), env_config.taskset.task)
    async with env.serving():
        [slot] = env.slots(task)
        episode = await env.run_slot(slot, _context(config, os.environ["OPENAI_BASE_URL"], model))
    if not env.complete(episode):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        sys.exit("\n".join(f"{error.type}: {error.message}" for error in errors) or "The episode failed.")

    scores: dict[str, float | None] = {}
    for name in agents:
        rewards = [trace.reward for trace in episode.by_agent.get(name, ()) if trace.agent.trainable and trace.ok]
        scores[name] = fmean(rewards) if rewards else None
    if len(scores) > 1:
        return scores
    [score] = scores.values()
    if score is None:
        sys.exit("The episode has no trainable trace of the policy.")
    return score


def _agents_of_the_policy(env_config: vf.EnvConfig) -> dict[str, vf.AgentConfig]:
    """Return the environment's agents that call our server. The others have a client of their own."""
    agents = {name: agent for name, agent in agent_config_fields(env_config).items() if agent.client is None}
    for name, agent in agents.items():
        if agent.model is not None:
            sys.exit(
                f"The agent `{name}` names the model {agent.model}, so it needs a `client` that serves that model."
            )
    if not agents:
        sys.exit("Every agent of the environment has a `client` of its own, so the policy plays none.")
    return agents


def _context(config: Table, base_url: str, model: str) -> vf.ModelContext:
    """Return the config's client and sampling settings, with our server as the endpoint."""
    settings = config.get("client", {}) | {"base_url": base_url, "api_key_var": "OPENAI_API_KEY"}
    if settings.get("type") != "train":
        client = EvalClientConfig(**settings)
    elif "renderer_model_name" in settings:
        client = TrainClientConfig(**settings)
    else:
        sys.exit(
            "A client of type `train` needs `renderer_model_name`: the name or the folder of the policy's tokenizer."
        )
    return vf.ModelContext(client=client, model=model, sampling=vf.SamplingConfig(**config.get("sampling", {})))


if __name__ == "__main__":
    given = tomllib.loads(Path(sys.argv[1]).read_text("utf-8"))
    if sys.argv[2] == "list":
        list_tasks(given, Path(sys.argv[3]))
    else:
        print("\n" + json.dumps(asyncio.run(play(given, sys.stdin.buffer.read().decode()))))
