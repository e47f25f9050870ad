import csv
import json
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from lit_rlhf.callbacks import SampleLogger, SampleObserver
from lit_rlhf.callbacks.sample_logger import json_line
from lit_rlhf.distributed import ranks
from tests.checkpoints.common import messages
from tests.runs import fit, letter_share, make_data, make_module, make_trainer, never_ties

HOSTILE = "<script>x</script>\n# *a* \x1b[2J\x9b\u2028é"


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_the_file_holds_every_sample_with_each_reward(tmp_path):
    data = make_data(val_prompts=[{"question": "ab", "answer": "#### 7"}])
    module = make_module(reward=[letter_share, never_ties])
    recorder = fit(module, data, logger=CSVLogger(tmp_path, "", ""), max_epochs=2, log_every_n_steps=1)
    records = read_lines(tmp_path / "samples.jsonl")
    expected = [("train", 1)] * 12 + [("val", 1)] + [("train", 2)] * 12 + [("val", 2)]
    assert [(record["stage"], record["round"]) for record in records] == expected
    assert [record["reward"] for record in records[:12]] == pytest.approx(recorder.rounds[0].scores.tolist())
    for record in records:
        assert record["rewards"]["letter_share"] == record["completion"].count("a") / 6
        assert record["reward"] == pytest.approx(sum(record["rewards"].values()))
    assert (records[-1]["prompt"], records[-1]["ground_truth"]) == ("ab", "7")
    with (tmp_path / "metrics.csv").open() as file:
        logged = [float(row["reward/mean"]) for row in csv.DictReader(file) if row["reward/mean"]]
    assert logged == pytest.approx([float(experience.scores.mean()) for experience in recorder.rounds])


def test_the_console_and_both_logs_number_the_rounds_alike_over_a_resume_and_a_test(tmp_path):
    def call(method, rounds, **options):
        logger = CSVLogger(tmp_path, "", f"{method}{rounds}")
        trainer = make_trainer(logger=logger, max_epochs=rounds, log_every_n_steps=1)
        data = make_data(test_prompts=["ab"], updates_per_round=2)
        getattr(trainer, method)(make_module(), datamodule=data, **options)
        return trainer, {record["round"] for record in read_lines(Path(logger.log_dir, "samples.jsonl"))}

    call("fit", 2)[0].save_checkpoint(saved := tmp_path / "2.ckpt")
    with messages() as said:
        assert call("fit", 4, ckpt_path=saved)[1] == {3, 4}
    assert [line.split()[1] for line in said if line.startswith("round ")] == ["3/4", "4/4"]
    with (tmp_path / "fit4" / "metrics.csv").open() as file:
        assert [float(row["round"]) for row in csv.DictReader(file) if row["reward/mean"]] == [3, 4]
    assert call("test", 1, ckpt_path=saved)[1] == {2}
    assert call("test", 2)[1] == {0}


def test_a_users_own_sample_logger_takes_the_place_of_ours(tmp_path):
    options = {"logger": CSVLogger(tmp_path, "", ""), "max_epochs": 3, "log_every_n_steps": 1}
    fit(make_module(), callbacks=[SampleLogger(every_n_rounds=2)], **options)
    assert [record["round"] for record in read_lines(tmp_path / "samples.jsonl")] == [1] * 12 + [3] * 12


@pytest.mark.parametrize("options", [{}, {"logger": True, "fast_dev_run": True}])
def test_nothing_is_written_without_a_logger(tmp_path, options):
    fit(make_module(), default_root_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_line_is_strict_json_and_safe_in_a_terminal():
    line = json_line({"text": HOSTILE + "\ud800", "nan": float("nan"), "array": np.arange(2), "other": {1: range(2)}})
    assert line[:-1].isprintable()
    assert "é" in line
    assert json.loads(line) == {"text": HOSTILE + "\ud800", "nan": None, "array": [0, 1], "other": {"1": "range(0, 2)"}}


def test_tensorboard_gets_curves_and_literal_text(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    fit(make_module(), make_data([HOSTILE]), logger=TensorBoardLogger(tmp_path, "", ""), log_every_n_steps=1)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("reward/mean")) == 1
    page = markdown_to_safe_html(events.Tensors("samples/train/text_summary")[0].tensor_proto.string_val[0])
    assert "&lt;script&gt;x&lt;/script&gt;" in page
    assert "<h1>" not in page
    assert "<em>" not in page


@pytest.mark.slow
def test_wandb_gets_curves_and_a_table_and_a_resumed_run_goes_on_in_the_same_run(tmp_path, offline_wandb):
    def run(rounds, ckpt_path=None, **settings):
        logger = WandbLogger(save_dir=tmp_path, project="toy", **settings)
        callbacks = [ModelCheckpoint(tmp_path / "saved", save_last=True)]
        options = {"logger": logger, "enable_checkpointing": True, "log_every_n_steps": 1, "max_epochs": rounds}
        try:
            recorder = fit(make_module(), callbacks=callbacks, ckpt_path=ckpt_path, **options)
            assert logger.experiment.summary["reward/mean"] == pytest.approx(recorder.metrics[-1]["reward/mean"])
            return logger.version
        finally:
            offline_wandb.finish()

    first = run(1)
    assert run(2, tmp_path / "saved/last.ckpt") == first
    assert {path.name for path in tmp_path.rglob("*.wandb")} == {f"run-{first}.wandb"}  # No other run was started.
    assert run(3, tmp_path / "saved/last.ckpt", id="fork") == "fork"
    table = json.loads(next(tmp_path.glob("wandb/offline-run-*/files/media/table/samples/train*.json")).read_text())
    assert table["columns"] == ["prompt", "completion", "reward", "reward/never_ties"]
    records = read_lines(tmp_path / "toy" / first / "samples.jsonl")
    assert [row[1] for row in table["data"]] == [record["completion"] for record in records[:12]]
    assert {record["round"] for record in records} == {1, 2}


def test_sampling_has_a_bar_under_tqdm(monkeypatch, capsys):
    monkeypatch.setattr(ranks, "_SECONDS_BETWEEN_SYNCS", 0)
    fit(make_module(), callbacks=[TQDMProgressBar()], enable_progress_bar=True)
    frames = [frame for frame in capsys.readouterr().out.split("\r") if frame.startswith("Sampling")]
    assert len({frame.split("/12")[0] for frame in frames}) > 1


def test_sampling_has_a_bar_under_rich_that_goes_when_it_ends(monkeypatch):
    monkeypatch.setattr(ranks, "_SECONDS_BETWEEN_SYNCS", 0)
    bar = RichProgressBar()
    during = []
    after = []

    def visible():
        return [(task.completed, task.total) for task in bar.progress.tasks if task.visible and task.total == 12]

    class Watcher(SampleObserver):
        def on_sampling_progress(self, trainer, module, finished, total):
            during.extend(visible())

        def on_train_batch_end(self, *args):
            after.extend(visible())

    fit(make_module(), callbacks=[bar, Watcher()], enable_progress_bar=True, max_epochs=2)
    assert len(set(during)) > 1
    assert not after


def test_no_bar_is_shown_when_the_trainer_has_none(monkeypatch, capsys):
    monkeypatch.setattr(ranks, "_SECONDS_BETWEEN_SYNCS", 0)
    fit(make_module())
    assert capsys.readouterr().out == ""
