"""A minimal client, and small agents, for the tests of episodes. They use no SDK, whose clients are slow to make."""

import asyncio
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from lit_rlhf import Sampling
from tests.environments.common import make_agent, roll_out

LOOK_UP_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": "Looks up.", "parameters": {"type": "object", "properties": {}}},
}


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error.get("code")


class Client:
    def __init__(self, base_url, api_key, model="policy"):
        self.address, self.api_key, self.model = urlsplit(base_url).netloc, api_key, model

    def post(self, path, **body):
        connection = http.client.HTTPConnection(self.address)
        try:
            headers = {"authorization": f"Bearer {self.api_key}"}
            connection.request("POST", path, json.dumps({"model": self.model, **body}), headers)
            response = json.loads(connection.getresponse().read())
        finally:
            connection.close()
        if "error" in response:
            raise Refused(response["error"])
        return response

    def choice(self, messages, **options):
        return self.post("/v1/chat/completions", messages=messages, **options)["choices"][0]

    def chat(self, messages, **options):
        return self.choice(messages, **options)["message"]

    def ask(self, text, **options):
        return self.chat([user(text)], **options)["content"]

    async def ask_async(self, text, **options):
        return await asyncio.to_thread(self.ask, text, **options)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def with_client(play):
    """Return an agent that calls `play(client)`."""
    return lambda base_url, api_key, model: play(Client(base_url, api_key, model))


def zero(agent_results):
    return [0.0] * len(agent_results)


def play_agent(play, sampler, reward=zero, **options):
    """Return the sample of one episode of `play(client)`."""
    return roll_out(make_agent(sampler, reward, agent=with_client(play), **options))[0][0]


def researcher(base_url, api_key, model, prompt):
    """It has a tool loop, a retry, three parallel sub-agents whose order no seed fixes, and a summary."""
    client = Client(base_url, api_key, model)
    history = [user(prompt)]
    client.chat(history, tools=[LOOK_UP_TOOL], max_tokens=6)
    for _ in range(2):
        reply = client.chat(history, tools=[LOOK_UP_TOOL], max_tokens=6)
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Nothing."} for call in reply.get("tool_calls", ())
        ]
        history += [reply, *(results or [user("Go on.")])]

    def sub_agent(topic):
        messages = []
        for text in (topic, "More."):
            time.sleep(random.SystemRandom().random() / 50)
            messages.append(user(text))
            messages.append(client.chat(messages, max_tokens=4))
        return messages[-1]["content"]

    with ThreadPoolExecutor(3) as pool:
        notes = list(pool.map(sub_agent, ["x", "y", "z"]))
    return client.ask(f"Summary: {notes}", max_tokens=5)


def letters(completions):
    return [text.count("a") + 0.1 * len(text) for text in completions]


RESEARCH = {"agent": researcher, "group_size": 2, "sampling": Sampling(max_new_tokens=2000), "seed": 0}


def rivals(base_url, api_key, model, prompt):
    """Two roles speak at once, and then each answers the other. Their scores have very different means."""

    def say(role, text):
        time.sleep(random.SystemRandom().random() / 100)
        return Client(base_url, api_key, f"{model}:{role}").ask(text, max_tokens=4)

    roles = ["left", "right"]
    with ThreadPoolExecutor(2) as pool:
        openings = list(pool.map(say, roles, [prompt, prompt]))
        left, right = letters(pool.map(say, roles, [f"{prompt}: {text}" for text in reversed(openings)]))
    return {"left": left / 10, "right": 10 - right / 10}
