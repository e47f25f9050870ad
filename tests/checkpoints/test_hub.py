"""Pushing an export, through the real client, to a stand-in for the hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from lit_rlhf import UsageError
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.checkpoints.common import keeps_last, logits, prepared, run

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one repository, whose files all travel inside the commit."""

    def do_GET(self):
        if "/tree/" not in self.path:
            return self.answer({"error": "Not found"}, 404)
        self.answer([{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in self.server.files])

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] == "Bearer hf_reader":
            exists = {"error": "You already created this model repo", "url": f"{constants.ENDPOINT}/me/tuned"}
            if self.path.endswith("/repos/create"):
                return self.answer(exists, 409)
            return self.answer({"error": "Use a write token"}, 403)
        if self.headers["Authorization"] != "Bearer hf_good":
            return self.answer({"error": "Invalid token"}, 401)
        if self.path.endswith("/repos/create"):
            hub.created.append(json.loads(body))
            return self.answer({"url": f"{constants.ENDPOINT}/me/tuned"})
        if "/preupload/" in self.path:
            modes = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self.answer({"files": modes})
        if "/commit/" not in self.path:
            return self.answer({})  # the card's metadata is valid
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                hub.files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del hub.files[change["value"]["path"]]
        hub.commits += 1
        self.answer({"commitUrl": f"{constants.ENDPOINT}/me/tuned/commit/{COMMIT}", "commitOid": COMMIT})

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        server.created = []
        server.commits = 0
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or it caches an answer in the user's home
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_one_commit_holds_the_model_and_nothing_else_of_the_folder(base, tmp_path, hub):
    hub.files = {"adapter_config.json": b"an earlier model's", "LICENSE": b"stays"}
    (tmp_path / "export").mkdir()
    (tmp_path / "export/notes.txt").write_text("private")
    model = run(base, tmp_path, 1, callbacks=[keeps_last(), ExportCallback(push_to_hub="me/tuned")])
    assert hub.commits == 1
    assert hub.created[0]["name"] == "tuned"
    assert "private" in json.dumps(hub.created[0])
    assert {"README.md", "LICENSE"} < hub.files.keys()
    assert not {"notes.txt", "adapter_config.json"} & hub.files.keys()
    (tmp_path / "fetched").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "fetched" / name).write_bytes(content)
    assert torch.equal(logits(tmp_path / "fetched"), logits(model.policy.model))
    assert not any(b"hf_good" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_bad_token_stops_a_run_at_its_start_and_leaves_an_export_whole(base, tmp_path, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_bad")
    trainer, model, data = prepared(base, tmp_path, 1, callbacks=[ExportCallback(push_to_hub="me/tuned")])
    with pytest.raises(UsageError, match="Cannot push to me/tuned: .*401"):
        trainer.fit(model, datamodule=data)
    assert trainer.global_step == 0
    model = run(base, tmp_path, 1)
    with pytest.raises(UsageError, match="Cannot push to me/tuned"):
        export_checkpoint(tmp_path, tmp_path / "out", push_to_hub="me/tuned")
    with pytest.raises(UsageError, match="is whole, but it was not pushed to me/tuned"):
        model.export(tmp_path / "out", push_to_hub="me/tuned")
    assert torch.equal(logits(tmp_path / "out"), logits(model.policy.model))
    assert not hub.commits


def test_a_token_that_can_only_read_stops_a_run_at_its_start(base, tmp_path, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    trainer, model, data = prepared(base, tmp_path, 1, callbacks=[ExportCallback(push_to_hub="me/tuned")])
    with pytest.raises(UsageError, match="Cannot push to me/tuned: .*403"):
        trainer.fit(model, datamodule=data)
    assert trainer.global_step == 0
