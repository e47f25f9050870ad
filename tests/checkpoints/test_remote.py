"""A run under an fsspec URL: in memory, and on an S3 server on the loopback interface."""

import json
import os
import secrets
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO, UsageError
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.cli import main
from tests.checkpoints.common import Scored, keeps_last, logits, run
from tests.processes.launch import Job, launch

pytestmark = pytest.mark.filterwarnings("ignore:The dirpath has changed", "ignore:Checkpoint directory")


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    name = f"bucket-{secrets.token_hex(4)}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.lengthy)])
def root(request, tmp_path, monkeypatch):
    """Nothing may be written to the working folder, as it would be by code that takes a URL for a path."""
    working = tmp_path / "working"
    working.mkdir()
    monkeypatch.chdir(working)
    if request.param == "s3":
        yield request.getfixturevalue("bucket") + "/run"
    else:
        yield f"memory://{tmp_path.name}/run"
    assert not list(working.iterdir())


def checkpoints(root):
    return sorted(str(path).removeprefix(root) for path in storage.search(storage.as_path(root), "**/*.ckpt*"))


def test_a_remote_run_resumes_keeps_its_best_and_is_exported(base, tmp_path, root):
    def launch_at(folder, steps):
        best = ModelCheckpoint(filename="best", monitor="score", mode="max")
        callbacks = [Scored(), keeps_last(), best, ExportCallback()]
        return run(base, folder, steps, callbacks=callbacks, logger=CSVLogger(folder), ckpt_path="last")

    at_best = logits(launch_at(root, 2).policy.model)
    resumed = launch_at(root, 3)
    expected = logits(launch_at(tmp_path / "unbroken", 3).policy.model)
    assert len(resumed.run_metadata.lineage) == 3
    assert torch.equal(logits(resumed.policy.model), expected)
    assert checkpoints(root) == [
        "/lightning_logs/version_0/checkpoints/best.ckpt",
        "/lightning_logs/version_1/checkpoints/last.ckpt",
    ]
    for path in (root, root + checkpoints(root)[-1]):
        assert torch.equal(logits(GRPO.load_from_checkpoint(path).policy.model), expected)
    export_checkpoint(root, tmp_path / "best", best=True)
    assert torch.equal(logits(tmp_path / "best"), at_best)
    for folder, wanted in (("export", expected), (f"earlier/{resumed.run_metadata.run}-step2/export", at_best)):
        with storage.downloaded(storage.as_path(root) / folder) as local:
            assert torch.equal(logits(local), wanted)


def test_a_new_run_overwrites_no_remote_checkpoint(base, root):
    first = run(base, root, 2).run_metadata
    run(base, root, 1)
    assert checkpoints(root) == [f"/checkpoints/earlier/{first.run}-step2/last.ckpt", "/checkpoints/last.ckpt"]


def test_the_command_writes_its_config_and_predictions_there(base, tmp_path, root, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    model = {"policy": base, "reward": "tests.runs.never_ties", "sampling": {"max_new_tokens": 2}}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {
            "class_path": "lit_rlhf.ExperienceDataModule",
            "init_args": {"prompts": ["a"], "prompts_per_round": 1},
        },
        "trainer": {"max_epochs": 1, "default_root_dir": root, "enable_progress_bar": False},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    arguments = ["--config", str(tmp_path / "run.yaml"), "--ckpt_path", "last"]
    main(["fit", *arguments])
    main(["predict", *arguments, "--output", f"{root}/out.jsonl"])
    folder = storage.as_path(root)
    assert json.loads((folder / "out.jsonl").read_text())["prompt"] == "a"
    assert "never_ties" in (folder / "lightning_logs/version_0/config.yaml").read_text()


@pytest.mark.parametrize("method", ["ls", "_open"])
def test_a_storage_that_cannot_be_read_does_not_start_the_run_again(base, monkeypatch, method):
    def denied(*arguments, **options):
        raise PermissionError("The token has expired.")

    root = f"memory://denied{method}"
    run(base, root, 1, callbacks=[])
    (storage.as_path(root) / "runs.jsonl").unlink()
    monkeypatch.setattr(type(fsspec.filesystem("memory")), method, denied)
    with pytest.raises(UsageError, match="Cannot read memory://.*expired"):
        run(base, root, 2, callbacks=[], ckpt_path="last")


def test_a_checkpoint_loads_from_a_web_server(base, tmp_path):
    model = run(base, tmp_path, 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/checkpoints/last.ckpt"
        try:
            resumed = run(base, tmp_path / "other", 2, ckpt_path=url)
        finally:
            server.shutdown()
    assert resumed.run_metadata.continues(model.run_metadata)


def on_an_empty_disk(base, root, disk, environment, killed_in_upload=None):
    import s3fs

    os.environ.update(environment, TMPDIR=str(disk))
    Path(disk).mkdir()
    os.chdir(disk)
    uploads = []
    commit = s3fs.S3File.commit

    def commit_or_die(file):
        if ".ckpt" in file.path:
            uploads.append(file.path)
        if len(uploads) == killed_in_upload:
            os.kill(os.getpid(), signal.SIGKILL)
        commit(file)

    s3fs.S3File.commit = commit_or_die
    options = {"module": {"optimizer": torch.optim.Adam, "lr": 0.01}, "logger": CSVLogger(root), "ckpt_path": "last"}
    model = run(base, root, 4, **options)
    return logits(model.policy.model), [step for _, step in model.run_metadata.lineage]


@pytest.mark.slow
def test_a_run_that_is_killed_during_an_upload_resumes_exactly_from_an_empty_disk(base, tmp_path, bucket, s3_server):
    killed = Job(on_an_empty_disk, 1, base, bucket, tmp_path / "first", s3_server, killed_in_upload=3).outcomes()
    assert killed == [("died", "exit code -9")]
    resumed, steps = launch(on_an_empty_disk, 1, base, bucket, tmp_path / "second", s3_server)
    unbroken, _ = launch(on_an_empty_disk, 1, base, tmp_path / "local", tmp_path / "third", s3_server)
    assert steps == [0, 2, 4]
    assert torch.equal(resumed, unbroken)
    assert checkpoints(bucket) == ["/lightning_logs/version_1/checkpoints/last.ckpt"]


@pytest.mark.slow
def test_shards_are_refused_there_at_the_start(base):
    ((kind, text),) = Job(run, 1, base, "memory://shards", 1, "zero2").outcomes()
    assert kind == "UsageError"
    assert "cannot be written to memory://shards" in text
