"""A chat-completions server on the loopback interface. By default, it scores a completion by its length."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def by_length(data, longest=1):
    """Return the judge's answer as JSON. A ranking lists the completions in reverse, so their ids must be read."""

    def verdict(text):
        return {"reason": f"{len(text)} long", "score": len(text) / longest}

    if "completion" in data:
        return json.dumps(verdict(data["completion"]))
    scores = [{"id": entry["id"], **verdict(entry["completion"])} for entry in reversed(data["completions"])]
    return json.dumps({"scores": scores})


class Judge(ThreadingHTTPServer):
    """A judge that records its requests.

    Args:
        answer: Gets the JSON in the user's message, and returns the judge's text.
        seconds: How long a successful request takes.
        errors: Maps a request's number, from 0, to the status and the headers to answer it with.
        alter: Gets the bodies of a request and its reply. It may change the reply, or return another status and body.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer=by_length, *, seconds=0.0, errors=None, alter=lambda request, reply: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer = answer
        self.seconds = seconds
        self.errors = errors or {}
        self.alter = alter
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.lock = threading.Lock()
        self.requests = []
        self.in_flight = 0
        self.most_in_flight = 0

    def handle_error(self, request, client_address):
        """Ignore the error, because a client may hang up."""


def user_data(body):
    """Return the JSON in a request's last message. The request that only tests the key has none."""
    content = body["messages"][-1]["content"]
    if not isinstance(content, str):
        content = content[0]["text"]
    if content.startswith("{"):
        return json.loads(content)
    return {"completion": ""}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"]
        data = user_data(body)
        with server.lock:
            status, headers = server.errors.get(len(server.requests), (200, {}))
            server.requests.append({**body, "data": data, "key": key, "time": time.monotonic(), "status": status})
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        if status == 200:
            time.sleep(server.seconds)
            choice = {"message": {"role": "assistant", "content": server.answer(data)}}
            reply = {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 7}}
            replacement = server.alter(body, reply)
            if replacement:
                status, reply = replacement
        else:
            reply = {"error": {"message": f"No, to {key}."}}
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
    """Run a `Judge` on a thread, and yield it."""
    with Judge(*arguments, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
