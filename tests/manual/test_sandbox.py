"""The tutorial's tool, against a mock of the sandbox's server, which runs nothing."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.environments.common import call, play, replies, says
from tests.manual.pages import definition

ANSWERS = {
    "print(6)": {"status": "Success", "run_result": {"stdout": "6\n", "stderr": ""}},
    "1/0": {"status": "Failed", "run_result": {"stdout": None, "stderr": "ZeroDivisionError"}},
    "pass": {"status": "SandboxError", "message": "out of disk", "run_result": None},
}


class Sandbox(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if self.path == "/run_code" else 404)
        self.end_headers()
        self.wfile.write(json.dumps(ANSWERS[asked["code"]]).encode())


def test_the_programs_output_is_the_reply_and_the_sandboxs_failure_is_an_environment_error():
    with ThreadingHTTPServer(("127.0.0.1", 0), Sandbox) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        tool = partial(
            definition("docs/tutorials/agent.md", "run_python"), url=f"http://127.0.0.1:{server.server_port}"
        )
        try:
            sample = play(says(*(call("run_python", code=code) for code in ANSWERS)), tools=[tool])
        finally:
            server.shutdown()
    assert replies(sample) == ["6\n", "ZeroDivisionError"]
    assert "out of disk" in sample.fault and sample.score.total is None
