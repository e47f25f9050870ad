"""The manual's remote sandbox, against a mock of its server, which runs nothing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lit_rlhf.rewards import CodeReward
from tests.manual.pages import definition


def finished(status, code, stdout):
    return {
        "status": "Success",
        "run_result": {"status": status, "return_code": code, "stdout": stdout, "stderr": None},
    }


ANSWERS = {
    "print(6)": finished("Finished", 0, "6\n"),
    "1/0": finished("Finished", 1, None),
    "while True: pass": finished("TimeLimitExceeded", None, None),
    "pass": {"status": "SandboxError", "message": "out of disk", "run_result": None},
}


class Sandbox(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.path == "/run_code" else 404)
        self.end_headers()
        self.wfile.write(json.dumps(ANSWERS[asked["code"]]).encode())


def test_a_program_is_scored_and_the_servers_own_failure_is_not():
    with ThreadingHTTPServer(("127.0.0.1", 0), Sandbox) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = definition("docs/sandbox.md", "SandboxFusion")(f"http://127.0.0.1:{server.server_port}")
        scores = CodeReward(remote)(completions=list(ANSWERS), tests=[[("2 3", "6")]] * 4)
        server.shutdown()
    assert scores == [1.0, 0.0, 0.0, None]
