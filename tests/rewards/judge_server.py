"""A chat-completions server on the loopback interface. By default, it scores a completion by its length."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def by_length(data, longest=1):
    def verdict(text):
        return {"reason": f"{len(text)} long", "score": len(text) / longest}

    if "completion" in data:
        return json.dumps(verdict(data["completion"]))
    return json.dumps({"scores": [{"id": e["id"], **verdict(e["completion"])} for e in data["completions"][::-1]]})


class Judge(ThreadingHTTPServer):
    """`answer` gets the user's JSON. `faults` maps a request's number, from 0, to a status and its headers.

    `alter` gets the bodies of a request and its reply. It may change the reply, or return another status and body.
    """

    daemon_threads, request_queue_size = True, 128

    def __init__(self, answer=by_length, *, seconds=0.0, faults=None, alter=lambda request, reply: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.seconds, self.faults = answer, seconds, faults or {}
        self.alter = alter
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}/v1", threading.Lock()
        self.requests, self.in_flight, self.most_in_flight = [], 0, 0

    def handle_error(self, request, client_address):
        """A client may hang up."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked, key = body["messages"][-1]["content"], self.headers["Authorization"]
        text = asked if isinstance(asked, str) else asked[0]["text"]
        data = json.loads(text) if text.startswith("{") else {"completion": ""}
        with server.lock:
            status, headers = server.faults.get(len(server.requests), (200, {}))
            server.requests.append({**body, "data": data, "key": key, "at": time.monotonic(), "status": status})
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.seconds * (status == 200))
        reply = {"error": {"message": f"No, to {key}."}}
        if status == 200:
            choice = {"message": {"role": "assistant", "content": server.answer(data)}}
            reply = {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 7}}
            status, reply = server.alter(body, reply) or (status, reply)
        with server.lock:
            server.in_flight -= 1
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(*arguments, **options):
    with Judge(*arguments, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
