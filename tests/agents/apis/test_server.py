"""The server's keys, limits and connections."""

import asyncio
import http.client
import json
import logging
import os
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlparse

import aiohttp
import httpx
import psutil
import pytest

from lit_rlhf._patches import open_files
from lit_rlhf.agents import server as server_module
from lit_rlhf.agents.apis.exchange import EpisodeMemory, Fields
from lit_rlhf.agents.apis.openai_responses import Response
from lit_rlhf.agents.calls import Reply
from lit_rlhf.agents.server import MAX_REQUEST_BYTES, AgentServer
from lit_rlhf.core.redaction import without_secrets
from tests.agents.apis.scripted import QUESTION, Script, running_server, said, wait_until

BODY = {"model": "tiny", "messages": [QUESTION]}


def connect(server):
    return closing(http.client.HTTPConnection(urlparse(server.base_url).netloc, timeout=30))


def send(connection, script, **headers):
    connection.request("POST", "/v1/chat/completions", json.dumps(BODY), {"x-api-key": script.key, **headers})


def content_of(connection):
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]


def test_it_listens_on_loopback_only_and_until_it_is_closed():
    def listening(port):
        sockets = psutil.Process().net_connections()
        return [each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port]

    with running_server() as server:
        port = urlparse(server.base_url).port
        assert listening(port) == ["127.0.0.1"]
    assert listening(port) == []


def test_only_the_key_of_a_live_episode_is_answered(server):
    with Script(server) as ended:
        pass
    with Script(server, said("first")) as first, Script(server, said("second")) as second:

        def answer_to(headers):
            response = httpx.post(f"{server.base_url}/chat/completions", json=BODY, headers=headers, verify=False)
            return response.status_code == 200 and response.json()["choices"][0]["message"]["content"]

        assert answer_to({"Authorization": f"bearer {first.key}"}) == "first"
        assert answer_to({"x-api-key": second.key, "Authorization": "Bearer another"}) == "second"
        for key in (ended.key, first.key[:-1], first.key.upper()):
            assert not answer_to({"Authorization": f"Bearer {key}", "x-api-key": key})
        assert not answer_to({})
        assert httpx.get(f"{server.base_url}/models", verify=False).status_code == 401
    assert (len(first.calls), len(second.calls), len(ended.calls)) == (1, 1, 0)


def test_the_key_reaches_no_call_and_no_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    with Script(server) as script, connect(server) as connection:
        script.http.post("responses", json={"input": f"OPENAI_API_KEY={script.key}"})
        send(connection, script, **{"x-long": script.key * 1000})
        assert connection.getresponse().status == 400
    assert script.calls[0].conversation[0]["content"] == "OPENAI_API_KEY=<secret>"
    assert script.key[:20] not in caplog.text
    assert without_secrets(f"It was {script.key}.") == "It was <secret>."


def test_a_request_that_is_too_large_is_refused_before_it_is_read(server):
    with Script(server) as script, connect(server) as connection:
        send(connection, script, **{"Content-Length": str(MAX_REQUEST_BYTES + 1)})
        assert connection.getresponse().status == 413
    assert script.refusals == ["The request has over 33,554,432 bytes."]


def test_a_body_of_unknown_length_is_refused_as_it_passes_the_limit(server, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_REQUEST_BYTES", 1000)
    with Script(server) as script, connect(server) as connection:
        connection.putrequest("POST", "/v1/messages")
        connection.putheader("x-api-key", script.key)
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"3e9\r\n" + b" " * 1001 + b"\r\n")  # The body never ends.
        assert json.load(connection.getresponse())["error"]["type"] == "request_too_large"


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b"{", "as JSON"), (b"[]", "must be an object"), (b"\xff", "not UTF-8"), (b"[" * 100_000, "as JSON")],
    ids=["cut", "list", "bytes", "deep"],
)
def test_a_damaged_body_is_refused(server, body, cause):
    with Script(server) as script:
        response = script.http.post("chat/completions", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_another_route_is_refused_and_reported(server):
    with Script(server) as script:
        assert script.http.post("embeddings", json={}).status_code == 404
    assert "'/v1/embeddings' is not served" in script.refusals[0]


def test_equal_requests_are_calls_of_their_own(server):
    with Script(server, said("a"), said("b"), said("c"), said("d")) as script:
        script.may_answer.clear()
        with connect(server) as first, connect(server) as second:
            send(first, script)
            send(second, script)
            wait_until(lambda: len(script.calls) == 2)
            script.may_answer.set()
            assert {content_of(first), content_of(second)} == {"a", "b"}
        for expected in "cd":
            with connect(server) as connection:
                send(connection, script)
                assert content_of(connection) == expected


def server_has_closed(port):
    """Return whether the server has noticed that the client with this port has gone."""
    return not any(each.raddr and each.raddr.port == port for each in psutil.Process().net_connections())


@pytest.mark.parametrize("is_answered_meanwhile", [False, True])
def test_a_client_that_gives_up_and_asks_again_gets_the_reply_that_it_missed(server, is_answered_meanwhile):
    with Script(server, said("a"), said("b")) as script:
        script.may_answer.clear()
        with connect(server) as connection:
            send(connection, script)
            port = connection.sock.getsockname()[1]
            wait_until(lambda: script.calls)
        wait_until(lambda: server_has_closed(port))
        if is_answered_meanwhile:
            script.may_answer.set()
            time.sleep(0.05)
        with connect(server) as connection:
            send(connection, script)
            script.may_answer.set()
            assert content_of(connection) == "a"
            send(connection, script)
            assert content_of(connection) == "b"


def test_an_sdks_retry_gets_the_reply_that_was_sent_as_it_gave_up(server):
    with Script(server, said("a"), said("b")) as script:
        with connect(server) as connection:
            send(connection, script)
            port = connection.sock.getsockname()[1]
            assert connection.sock.recv(1, socket.MSG_PEEK)
        wait_until(lambda: server_has_closed(port))
        with connect(server) as connection:
            send(connection, script, **{"x-stainless-retry-count": "1"})
            assert content_of(connection) == "a"


def test_the_openai_clients_retries_after_timeouts_make_one_call(server):
    sent = []

    def on_request(request):
        sent.append(request.headers["x-stainless-retry-count"])
        if script.calls:
            script.may_answer.set()

    with Script(server, said("a"), said("b")) as script:
        script.may_answer.clear()
        client = script.openai(timeout=0.2, max_retries=9)
        client._client.event_hooks["request"].append(on_request)
        assert client.chat.completions.create(**BODY).choices[0].message.content == "a"
    assert sent[:2] == ["0", "1"]
    assert len(script.calls) == 1


def test_the_end_of_an_episode_ends_its_waiting_calls(server):
    with Script(server) as script, ThreadPoolExecutor(1) as pool:
        script.may_answer.clear()
        waiting = pool.submit(script.http.post, "chat/completions", json=BODY)
        wait_until(lambda: script.calls)
        script.end()
        response = waiting.result(30)
    assert (response.status_code, response.headers["x-should-retry"]) == (401, "false")


def test_512_episodes_wait_at_once_on_one_thread_under_the_usual_limit_of_open_files(monkeypatch):
    episodes = 512
    threads_at_the_peak = set()

    async def run():
        all_waiting = asyncio.Barrier(episodes)

        async def answer(call):
            await all_waiting.wait()
            threads_at_the_peak.update(threading.enumerate())
            return Reply(id="r", message=said(call.model), finish="stop", ids=[1], logprobs=None, prompt_tokens=1)

        async def agent(session, number):
            with server.episode(answer, print) as key:
                url = f"{server.base_url}/chat/completions"
                response = await session.post(url, json=BODY | {"model": str(number)}, headers={"x-api-key": key})
                return (await response.json())["choices"][0]["message"]["content"]

        server = AgentServer()
        await server.start()
        try:
            async with asyncio.timeout(60), aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                return await asyncio.gather(*(agent(session, number) for number in range(episodes)))
        finally:
            await server.close()

    threads_before = set(threading.enumerate())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(server_module, "_process_settings", server_module._ProcessSettings())
    monkeypatch.setattr(open_files, "_users", [])  # The server of this file's other tests may still be open.
    monkeypatch.setattr(open_files, "_undo", ExitStack())
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert asyncio.run(run()) == [str(number) for number in range(episodes)]
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert threads_at_the_peak <= threads_before


def test_a_proxy_is_bypassed_while_a_server_is_open(server, monkeypatch):
    monkeypatch.setattr(server_module, "_process_settings", server_module._ProcessSettings())
    monkeypatch.setenv("http_proxy", server.base_url.removesuffix("/v1"))  # This server refuses the other's keys.
    monkeypatch.setenv("no_proxy", "intranet")
    monkeypatch.delenv("NO_PROXY", raising=False)
    with running_server() as other, Script(other) as script:
        assert script.openai().chat.completions.create(**BODY).choices[0].message.content == "Warm."
        assert os.environ["no_proxy"] == "intranet,127.0.0.1"
    assert (os.environ["no_proxy"], os.environ.get("NO_PROXY")) == ("intranet", None)


def test_stored_responses_share_the_history_that_each_request_repeats():
    memory = EpisodeMemory()
    history = []
    for number in range(20):
        history.append({"role": "user", "content": f"Step {number}."})
        exchange = Response(Fields(json.loads(json.dumps({"input": history}))), memory)
        reply = Reply(id=str(number), message=said("Yes."), finish="stop", ids=[1], logprobs=None, prompt_tokens=1)
        history += exchange.response(reply)["output"]
    assert len({id(item) for items in memory.histories.values() for item in items}) == 40
