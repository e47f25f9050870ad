"""OpenEnv's environments, on a server or in this process."""

import inspect
import json
import re
from collections.abc import Callable, Collection
from typing import Any, get_type_hints
from urllib.request import urlopen

from lit_rlhf._patches.openenv import connection_of
from lit_rlhf.core.concurrency import wait_for
from lit_rlhf.core.errors import extra, require
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.rewards.calling import Keywords
from lit_rlhf.rewards.importing import resolve, resolve_factory

_NOT_SHOWN = {"done", "reward", "metadata"}


class OpenEnv(Environment):
    """Each turn is an action, and each observation a reply.

    Args:
        env: A server's URL, which must allow a session for each episode. Or what makes a client or an environment.
        action: The field of the action that takes the policy's text. Or a function from the text to the action, whose
            `ValueError` is told to the policy; in a config, its import path.
        observation: The field of the observation that the policy reads. By default, all of them as JSON.
    """

    def __init__(self, env: str | Callable, action: str | Callable = "message", observation: str = "") -> None:
        self._url = ""
        if isinstance(env, str) and "://" in env:
            self._url = env
            no_deadlines = {"message_timeout_s": None, "websocket_ping_timeout_s": None}  # `tool_timeout` holds.
            self.env = extra("openenv.core", "openenv").GenericEnvClient(base_url=env, **no_deadlines)
        else:
            self.env = resolve_factory(env, "OpenEnv environment")()
        self._action = action
        if not (isinstance(action, str) and action.isidentifier()):
            self._action = resolve(action, "action")
        self._field = observation
        self._connection: object = None

    def reset(self, seed: int) -> str:
        reset = self._method("reset")
        keywords = Keywords(reset)
        arguments = {}
        if "seed" in keywords.named or keywords.takes_all:
            arguments["seed"] = seed
        result = _awaited(reset(**arguments))
        self._connection = connection_of(self.env)
        return self._read(result).reply

    def step(self, message: str) -> Step:
        try:
            action = self._make_action(message)
        except ValueError as error:  # pydantic's errors are among these.
            return Step(f"Error: {error}")
        try:
            return self._read(self._step(action))
        except RuntimeError as error:  # A client raises this for any error of the server.
            if "VALIDATION_ERROR" not in str(error):
                raise
        if self._url and isinstance(self._action, str):
            with urlopen(f"{re.sub('^ws', 'http', self._url).rstrip('/')}/schema", timeout=30) as schemas:
                self._require_field(json.load(schemas)["action"].get("properties", ()))
        return Step("Error: that is no valid action.")

    def close(self) -> None:
        self.env.close()

    def _method(self, name: str) -> Callable:
        """Return the async form of a method where the environment has written one, as OpenEnv's server does."""
        owner = next((kind for kind in type(self.env).__mro__ if f"{name}_async" in vars(kind)), None)
        if owner is not None and not owner.__module__.endswith("env_server.interfaces"):
            name += "_async"
        return getattr(self.env, name)

    def _step(self, action: object) -> Any:
        try:
            return _awaited(self._method("step")(action))
        finally:
            if connection_of(self.env) is not self._connection:
                raise ConnectionError("the connection to the OpenEnv server was lost, and the episode's state with it.")

    def _make_action(self, message: str) -> object:
        if not isinstance(self._action, str):
            return self._action(message)
        if hasattr(self.env, "connect"):  # It is a client.
            return {self._action: message}
        kind = get_type_hints(self._method("step")).get("action") or get_type_hints(self.env.step).get("action")
        self._require_field(getattr(kind, "model_fields", ()))
        return kind(**{self._action: message})  # type: ignore[misc]

    def _require_field(self, fields: Collection[str]) -> None:
        """Refuse an `action` that names no field. Otherwise every turn would pass for the policy's mistake."""
        if self._action not in fields:
            raise TypeError(f"`action` is {self._action!r}, but the fields of the step's action are {[*fields]}.")

    def _read(self, result: Any) -> Step:
        """Return the step that an observation stands for. A client wraps the observation in a result."""
        observation = getattr(result, "observation", result)
        fields = observation if isinstance(observation, dict) else observation.model_dump(mode="json")
        shown = {name: value for name, value in fields.items() if name not in _NOT_SHOWN}
        require(not self._field or self._field in shown, f"`observation` is {self._field!r}, not one of {[*shown]}.")
        reply = shown.get(self._field, shown)
        if not isinstance(reply, str):
            reply = json.dumps(reply, ensure_ascii=False)
        return Step(reply, result.reward or 0.0, result.done)


def _awaited(result: Any) -> Any:
    if inspect.isawaitable(result):
        return wait_for(result)
    return result
