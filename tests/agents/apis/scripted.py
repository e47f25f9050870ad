"""A server whose episodes are answered from a script, and the real clients that call it."""

import asyncio
import threading
import time
from contextlib import contextmanager

import httpx

from lit_rlhf.agents.calls import Reply
from lit_rlhf.agents.server import AgentServer
from lit_rlhf.core import concurrency

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks up the weather.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
QUESTION = {"role": "user", "content": "How warm is it?"}


def tool_call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


TWO_CALLS = [tool_call("call_a", city="Oslo"), tool_call("call_b", city='Zürich "☃"\n')]
CALLING = said("I will look.", reasoning_content="Two cities.", tool_calls=TWO_CALLS)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def on_loop(coroutine):
    return concurrency.start(coroutine).result(timeout=120)


@contextmanager
def running_server(**options):
    server = AgentServer(**options)
    on_loop(server.start())
    try:
        yield server
    finally:
        on_loop(server.close())


class Script:
    """Answers an episode's calls with the given messages in turn, or raises them. The last one is repeated."""

    def __init__(self, server, *messages, **reply_fields):
        self.server = server
        self.messages = messages or [said("Warm.")]
        self.reply_fields = reply_fields
        self.calls = []
        self.refusals = []
        self.may_answer = threading.Event()
        self.may_answer.set()
        self._episode = server.episode(self.answer, self.refusals.append)

    async def answer(self, call):
        number = len(self.calls)
        self.calls.append(call)
        while not self.may_answer.is_set():
            await asyncio.sleep(0.005)
        message = self.messages[min(number, len(self.messages) - 1)]
        if isinstance(message, Exception):
            raise message
        fields = {"ids": [5, 6, 7], "logprobs": [-0.5, -1.0, -1.5], "prompt_tokens": 20, "cached_tokens": 8}
        fields |= {"reasoning_tokens": 2, "finish": "tool_calls" if "tool_calls" in message else "stop"}
        return Reply(id=f"r{number}", message=message, **fields | self.reply_fields)

    def __enter__(self):
        async def enter():
            return self._episode.__enter__()

        self.key = on_loop(enter())
        self.http = httpx.Client(
            base_url=self.server.base_url, headers={"Authorization": f"Bearer {self.key}"}, verify=False, timeout=60
        )
        return self

    def __exit__(self, *error):
        self.end()
        self.http.close()

    def end(self):
        async def leave():
            self._episode.__exit__(None, None, None)

        on_loop(leave())

    def openai(self, **options):
        import openai

        http_client = openai.DefaultHttpxClient(verify=False)  # Loading the certificates takes longer than a test.
        return openai.OpenAI(base_url=self.server.base_url, api_key=self.key, http_client=http_client, **options)

    def anthropic(self, **options):
        import anthropic

        http_client = anthropic.DefaultHttpxClient(verify=False)
        return anthropic.Anthropic(base_url=self.server.base_url, api_key=self.key, http_client=http_client, **options)
