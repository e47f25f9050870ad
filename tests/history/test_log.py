"""The round log's file: what it holds, its size, and what a kill, damage or a newer format does to it."""

import json
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import Sampling, UsageError, rewind
from lit_rlhf.callbacks import RoundLog
from lit_rlhf.checkpoints.log_file import LogReader, pack_state, unpack_state
from lit_rlhf.history.branches import Run, parse_rounds
from lit_rlhf.rewards import Reward
from tests.history.common import train
from tests.runs import Recorder, letter_share, make_data, make_module, make_trainer, never_ties
from tests.tiny import save_model


@pytest.fixture(scope="module")
def logged(base, tmp_path_factory):
    """A log of three rounds, with each round's experience."""
    folder = tmp_path_factory.mktemp("logged")
    recorder = Recorder()
    train(base, "single", folder, module={"reward": [never_ties, letter_share]}, callbacks=[recorder])
    (path,) = folder.rglob("*.rounds")
    return path, recorder


def test_the_log_holds_what_was_trained_on_and_what_samples_jsonl_shows(logged):
    path, recorder = logged
    lines = [json.loads(line) for line in (path.parents[1] / "samples.jsonl").read_text().splitlines()]
    log = LogReader(path)
    for number, experience in enumerate(recorder.rounds, 1):
        round_ = log.round(number)
        samples = [sample for group in round_.samples.round().groups for sample in group]
        assert [token for sample in samples for token in sample.episode.ids] == experience.ids.tolist()
        assert [each for sample in samples for each in sample.episode.logprobs] == experience.sampler_logprobs.tolist()
        shown = [(line["completion"], line["rewards"]) for line in lines if line["round"] == number]
        assert [(sample.text, sample.score.terms) for sample in samples] == shown
        advantages = experience.advantages[experience.lengths.cumsum(0) - 1]
        assert torch.allclose(torch.tensor(round_.record.advantages)[:, 0], advantages, rtol=0.01)
        assert log.metrics[number - 1].values["loss/total"] == pytest.approx(recorder.metrics[number - 1]["loss/total"])


@pytest.mark.lengthy
def test_a_log_that_a_kill_has_cut_at_any_byte_gives_its_whole_rounds(logged, tmp_path):
    path, _ = logged
    content = path.read_bytes()
    whole = LogReader(path)
    counts = []
    for size in range(len(content) + 1):
        (tmp_path / "cut.rounds").write_bytes(content[:size])
        log = LogReader(tmp_path / "cut.rounds")
        if not counts or len(log.first_steps) > counts[-1]:
            for number in log.first_steps:
                assert log.round(number).samples.round() == whole.round(number).samples.round()
        counts.append(len(log.first_steps))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.filterwarnings("error:.*is damaged")
def test_a_flipped_bit_is_reported_and_never_gives_other_samples(logged, tmp_path):
    path, _ = logged
    content = path.read_bytes()
    expected = [LogReader(path).round(number).samples.round() for number in (1, 2, 3)]
    reported = 0
    places = range(0, len(content), 29)
    for place in places:
        (tmp_path / "x.rounds").write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        try:
            log = LogReader(tmp_path / "x.rounds")
            assert len(log.metrics) == 3
            assert [log.round(number).samples.round() for number in (1, 2, 3)] == expected
        except (UsageError, UserWarning) as error:
            reported += "is damaged" in str(error) or "is not a round log" in str(error)
    assert reported >= 0.95 * len(places)  # A deflate stream has a few bits that mean nothing.


def test_a_newer_format_asks_for_an_upgrade(logged, tmp_path):
    path, _ = logged
    (tmp_path / "x.rounds").write_bytes(path.read_bytes().replace(b"format 1\n", b"format 2\n", 1))
    with pytest.raises(UsageError, match="has format version 2, and this lit_rlhf reads up to 1"):
        Run(tmp_path)


def test_a_log_of_format_1_keeps_opening():
    run = Run(Path(__file__).parent / "format_1")
    branch = run.branch()
    assert run.describe_branches() == "Branch 1 has rounds 1 to 2."
    logged = branch.logs_by_round[2].round(2)
    samples = [sample for group in logged.samples.round().groups for sample in group]
    assert [sample.score.total for sample in samples] == never_ties([sample.episode.ids for sample in samples])
    assert branch.metrics_by_round[2]["reward/mean"] == pytest.approx(sum(each.score.total for each in samples) / 12)


class Hostile:
    def __reduce__(self):
        return os.system, ("echo",)


def test_a_state_in_the_log_is_read_as_data_only():
    assert unpack_state(pack_state({"a": torch.ones(1)}), None) == {"a": 1}
    with pytest.raises(UsageError, match="not plain data"):
        unpack_state(pack_state(Hostile()), None)


@pytest.mark.lengthy
def test_the_log_takes_at_most_12_bytes_per_sampled_token(tmp_path):
    recorder = Recorder()
    module = {"tokenizer": None, "group_size": 8, "sampling": Sampling(max_new_tokens=24), "kl_coef": 0}
    data = {"prompts": [f"What is {number} + {number * 7}?" for number in range(100)], "prompts_per_round": 4}
    train(save_model(tmp_path / "model"), "single", tmp_path, module=module, data=data, callbacks=[recorder])
    (path,) = tmp_path.rglob("*.rounds")
    assert path.stat().st_size / sum(len(experience.ids) for experience in recorder.rounds) <= 12


def test_secrets_and_long_columns_stay_out_of_the_log(base, tmp_path):
    key = "sk-" + "a1" * 15

    def fails(completions):
        raise ValueError(f"The key {key} was refused.")

    rows = [{"prompt": "ab", "api_key": "hunter2hunter2", "notes": "x" * 1990 + f" {key} " * 999, "blob": b"1234"}]
    module = {"reward": [never_ties, Reward(fails, weight=0.0, on_error="skip")]}
    train(base, "single", tmp_path, module=module, data={"prompts": rows}, max_epochs=1)
    sample = Run(tmp_path / "run").branch().logs_by_round[1].round(1).samples.group(0)[0]
    assert sample.score.failures == {"fails": "ValueError: The key <secret> was refused."}
    assert sample.prompt.columns["api_key"] == "<secret>"
    assert sample.prompt.columns["notes"] == "x" * 1990 + " <secret>  [the log leaves out the rest]"
    assert sample.prompt.columns["blob"] == "<4 bytes>"


def test_the_log_lies_in_the_runs_own_folder_and_a_run_that_stores_nothing_has_none(base, tmp_path):
    def logs_of(name, **options):
        trainer = make_trainer(default_root_dir=tmp_path / name, **options)
        trainer.fit(make_module(policy=base), datamodule=make_data())
        return [path.parent.relative_to(tmp_path / name).as_posix() for path in (tmp_path / name).rglob("*.rounds")]

    assert logs_of("nothing") == []
    assert logs_of("off", logger=CSVLogger(tmp_path / "off"), callbacks=[RoundLog(enabled=False)]) == []
    assert logs_of("csv", logger=CSVLogger(tmp_path / "csv")) == ["lightning_logs/version_0/rounds"]
    assert logs_of("no logger", enable_checkpointing=True) == ["rounds"]
    assert logs_of("outside", logger=CSVLogger(tmp_path / "elsewhere")) == ["rounds"]


def test_rounds_that_a_kill_lost_and_a_restart_repeated_are_no_branch(base, tmp_path):
    train(base, "single", tmp_path, max_epochs=3)
    train(base, "single", tmp_path, ckpt_path=tmp_path / "saved/1", max_epochs=4)
    (branch,) = Run(tmp_path / "run").branches
    assert list(branch.restarts()) == [(2, [])]
    assert [log.path.parts[-3] for log in branch.logs_by_round.values()] == ["version_0", *["version_1"] * 3]

    train(base, "single", tmp_path, max_epochs=1)  # This is another run in the same folder.
    assert "holds 2 runs" in Run(tmp_path / "run").notice()
    assert Run(tmp_path / "run").describe_branches() == "Branch 1 has rounds 1 to 1."
    assert Run(tmp_path / "run/lightning_logs/version_1").describe_branches() == "Branch 1 has rounds 1 to 4."


def test_a_loggers_folder_finds_the_runs_other_versions_whatever_their_names(base, tmp_path):
    train(base, "single", tmp_path, max_epochs=1, logger=CSVLogger(tmp_path / "run", version="abc"))
    train(base, "single", tmp_path, ckpt_path=tmp_path / "saved/1", logger=CSVLogger(tmp_path / "run", version="xyz"))
    assert Run(tmp_path / "run/lightning_logs/xyz").describe_branches() == "Branch 1 has rounds 1 to 3."


def test_mistakes_get_a_message(logged, tmp_path):
    run = logged[0].parents[3]
    for arguments, message in [
        ({"round": 0}, "Round 0 is the untrained `policy`"),
        ({"round": 4}, "has no round 4.\nBranch 1 has rounds 1 to 3"),
        ({"branch": 2}, "There is no branch 2"),
        ({"output": tmp_path}, "Give a name that ends in .ckpt"),
        ({"run": tmp_path}, "holds no run"),
        ({"run": tmp_path / "nowhere"}, "There is no run at"),
        ({"run": Path(__file__).parents[1] / "compatibility/71a96b9"}, "has no round log"),
    ]:
        with pytest.raises(UsageError, match=message):
            rewind(**{"run": run, "round": 1, "output": tmp_path / "x.ckpt"} | arguments)


@pytest.mark.parametrize(
    ("text", "rounds"), [("3", [3]), ("2-4", [2, 3, 4]), ("1, 8-", [1, 8, 9]), ("all", list(range(1, 10)))]
)
def test_rounds_are_chosen_by_text(text, rounds):
    assert parse_rounds(text, range(1, 10)) == rounds
