"""Streams as prompts and as examples."""

import gc
import itertools
import tracemalloc

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset

from lit_rlhf import ExampleDataModule, Source, UsageError
from lit_rlhf.callbacks import ShowSamples
from lit_rlhf.formats import streams
from tests.algorithms.offline.common import assert_same_weights, make_stage, train
from tests.processes import jobs
from tests.processes.launch import launch_shared
from tests.reading.common import json_lines, opened
from tests.runs import full_tensor, sgd

WORDS = ["".join(letters) for letters in itertools.product("abcd", repeat=3)][:23]
ROWS = [{"prompt": word, "completion": word[::-1]} for word in WORDS]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_ROWS", 5)


class Plain(IterableDataset):
    """A stream that counts the rows that are read from it."""

    def __init__(self, rows=ROWS):
        self.rows = rows
        self.read = 0

    def __iter__(self):
        for row in self.rows:
            self.read += 1
            yield row


class Stateful(Plain):
    """A stream that can save and restore its place."""

    at = 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            self.read += 1
            yield self.rows[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def make(kind, folder):
    if kind == "file":
        (folder / "rows.jsonl").write_text(json_lines(ROWS))
        return Source(folder / "rows.jsonl", streaming=True)
    if kind == "plain":
        return Plain()
    if kind == "stateful":
        return Stateful()
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=0, buffer_size=6) if kind == "shuffled" else stream


KINDS = ["plain", "stateful", "hugging face", "shuffled", "file"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_has_every_row_once_and_any_place_is_found_again(tmp_path, kind):
    data = opened(make(kind, tmp_path))
    prompts = [prompt.text for prompt in data.training_prompts(0, 69, seed=1)]
    assert [sorted(prompts[at : at + 23]) for at in (0, 23, 46)] == [WORDS] * 3 and prompts[:23] != WORDS
    for position in range(0, 60, 4):
        again = opened(make(kind, tmp_path))
        again.stream.load_state_dict(data.stream.state_dict(position))
        assert [prompt.text for prompt in again.training_prompts(position, 69 - position, seed=1)] == prompts[position:]


def test_a_resume_goes_by_the_streams_own_state_and_notices_other_rows():
    rows = [f"row {number}" for number in range(500)]
    first = opened(Stateful(rows))
    first.training_prompts(400, 1, seed=0)
    state = first.stream.state_dict(400)
    stream = Stateful(rows)
    opened(stream).stream.load_state_dict(state)
    assert stream.read == 10
    with pytest.raises(UsageError, match="From row 400 on, the Stateful gives other rows"):
        opened(Stateful(rows[:100] + rows[101:])).stream.load_state_dict(state)


def test_the_first_prompts_of_a_stream_are_given_without_reading_or_moving_it():
    rows = [{"prompt": ""}] * 5 + [{"prompt": "a"}, {"prompt": "b", "answer": "1", "level": 2}] + ROWS
    first = opened(Plain(rows), shuffle=False)
    drawn = first.training_prompts(0, 20, seed=0)
    assert drawn[0].columns == {"prompt": "a", "answer": None, "level": None, "ground_truth": None, "completion": None}

    stream = Plain(rows)
    resumed = opened(stream, shuffle=False)
    resumed.stream.load_state_dict(first.stream.state_dict(15))
    rows_read = stream.read
    assert first.first_prompts(3) == resumed.first_prompts(3) == drawn[:3]
    assert resumed.training_prompts(15, 5, seed=0) == drawn[15:] and stream.read == rows_read


def test_show_samples_reads_no_more_of_a_resumed_stream(base, tmp_path):
    rows = [f"{first}{second}" for first in WORDS for second in WORDS]

    def rows_read(folder, *callbacks, ckpt_path=None):
        stream = Stateful(rows)
        data = {"prompts": stream, "prompts_per_round": 12}
        callbacks = [jobs.SaveEachStep(folder), *callbacks]
        jobs.train(base, "single", data=data, callbacks=callbacks, max_epochs=4, ckpt_path=ckpt_path)
        return stream.read

    from_the_start = rows_read(tmp_path)
    plain = rows_read(tmp_path / "plain", ckpt_path=tmp_path / "end-6.ckpt")
    shown = rows_read(tmp_path / "shown", ShowSamples(1), ckpt_path=tmp_path / "end-6.ckpt")
    assert shown == plain < from_the_start


def grpo(base, strategy, folder, ckpt_path=None):
    streams.BLOCK_ROWS = 5  # in the ranks' processes too
    options = {"data": {"prompts": Stateful(), "prompts_per_round": 7}, "module": {"optimizer": sgd}, "max_epochs": 4}
    try:
        return jobs.train(base, strategy, callbacks=[jobs.SaveEachStep(folder)], ckpt_path=ckpt_path, **options)
    finally:
        streams.BLOCK_ROWS = 256


def test_grpo_resumes_exactly(base, tmp_path):
    straight = grpo(base, "single", tmp_path)
    for name in ("step-3", "end-6"):
        assert jobs.largest_difference(straight, grpo(base, "single", tmp_path / name, tmp_path / f"{name}.ckpt")) == 0


def sft(base, strategy, folder, ckpt_path=None):
    streams.BLOCK_ROWS = 5
    trainer, *_ = jobs.set_up(base, strategy, callbacks=[jobs.SaveEachStep(folder)], max_steps=9)
    module = make_stage("sft", str(base))
    data = ExampleDataModule(Stateful(), examples_per_step=3, stream_steps=5)
    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, jobs.Recorder)]
    try:
        trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    finally:
        streams.BLOCK_ROWS = 256
    return {"weights": {name: full_tensor(parameter) for name, parameter in module.named_parameters()}}


@pytest.mark.slow
@pytest.mark.parametrize(("run", "strategy"), [(grpo, "ddp"), (grpo, "fsdp2"), (sft, "ddp"), (sft, "zero2")])
def test_two_ranks_make_the_same_run_and_resume_it(base, tmp_path, run, strategy):
    alone = run(base, "single", tmp_path / "alone")
    both = launch_shared(run, base, strategy, tmp_path)
    resumed = launch_shared(run, base, strategy, tmp_path / "again", tmp_path / "step-7.ckpt")
    assert alone.get("rounds") == both.get("rounds") and jobs.largest_difference(alone, both) < 1e-5
    assert jobs.largest_difference(both, resumed) == 0


def test_sft_takes_a_stream_as_it_would_the_list_and_resumes_exactly(tmp_path):
    def trained(examples, ckpt_path=None, steps=12, **options):
        module = make_stage("sft")
        data = ExampleDataModule(examples, examples_per_step=3, stream_steps=5, **options)
        callbacks = [] if ckpt_path else [jobs.SaveEachStep(tmp_path)]
        train(module, data, ckpt_path, max_steps=steps, accumulate_grad_batches=2, callbacks=callbacks)
        return module

    assert_same_weights(trained(Plain(), steps=7, shuffle=False), trained(ROWS, steps=7, shuffle=False))
    straight = trained(Stateful())
    for name in ("inside-3", "end-5", "step-9"):
        assert torch.load(tmp_path / f"{name}.ckpt", weights_only=True)["ExampleDataModule"]["stream"]
        assert_same_weights(straight, trained(Stateful(), tmp_path / f"{name}.ckpt"))


def test_memory_is_flat_in_the_length_of_an_endless_stream():
    data = opened(Plain(f"row {number} " * 10 for number in itertools.count()))

    def memory_after(cursors):
        for cursor in cursors:
            data.training_prompts(cursor, 10, seed=0)
            data.stream.release(cursor + 10)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early = memory_after(range(0, 100, 10))
        late = memory_after(range(100, 600, 10))
    finally:
        tracemalloc.stop()
    assert late - early < 50_000  # 500 prompts would hold ten times that


def test_a_cause_for_dropping_is_told_once_and_a_bad_row_has_its_place(logged):
    data = opened(Plain(["a"] * 7 + [""] * 20 + ["b"] * 3 + [7] + ["c"]), shuffle=False)
    assert [prompt.text for prompt in data.training_prompts(0, 10, seed=0)] == ["a"] * 7 + ["b"] * 3
    assert ["dropped for an empty prompt (first: the Plain, index 7)" in line for line in logged] == [False, True]
    with pytest.raises(UsageError, match="the Plain, index 30: a row must be"):
        data.training_prompts(10, 1, seed=0)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (Plain([]), {}, "gave no rows"),
        (Plain([""]), {}, "has no usable row"),
        (Plain(), {"val_share": 0.1}, "cannot be split"),
        ([Source(Plain()), Source(WORDS)], {}, "must be the only source"),
        (WORDS, {"val_prompts": Plain(itertools.repeat("a"))}, "at most 100,000 rows"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(prompts, options, message):
    with pytest.raises(UsageError, match=message):
        opened(prompts, **options)


def test_a_finite_stream_can_be_held_out():
    assert [prompt.text for prompt in opened(WORDS, val_prompts=Plain()).held_out("validate")] == WORDS
