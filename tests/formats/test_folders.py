"""These tests check which of a folder's files are read. Each file holds its own name as its prompt."""

import pytest

from lit_rlhf import Source, UsageError
from tests.reading.common import contents, json_lines, opened, write


def folder_of(tmp_path, names):
    """Return a folder with a file for each of the names, which are separated by spaces."""
    for name in names.split():
        write(tmp_path / "data" / name, json_lines([{"prompt": name}]))
    return tmp_path / "data"


def trained_on(source):
    """Return the text of every training prompt, in the order of the files."""
    data = opened(source, shuffle=False)
    return contents(data.training_prompts(0, data.num_prompts, seed=0))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.jsonl b.jsonl", "a.jsonl b.jsonl"),
        ("train.jsonl eval.jsonl", "train.jsonl"),
        ("trainSet.jsonl devset.jsonl held-out.jsonl test.xlsx", "trainSet.jsonl"),
        ("train-0-of-2.jsonl train-1-of-2.jsonl test-0-of-1.jsonl", "train-0-of-2.jsonl train-1-of-2.jsonl"),
        ("train/a.jsonl train/b.jsonl test/a.jsonl notes.md", "train/a.jsonl train/b.jsonl"),
        ("contest.jsonl latest.jsonl", "contest.jsonl latest.jsonl"),
    ],
)
def test_a_clear_folder_gives_its_training_files_and_lists_them(tmp_path, logged, names, expected):
    assert trained_on(folder_of(tmp_path, names)) == expected.split()
    assert all(repr(name.rpartition("/")[2]) in logged[0] for name in expected.split())


@pytest.mark.parametrize(
    ("names", "named"),
    [
        ("problems.jsonl test.jsonl", "'problems.jsonl' is for training"),
        ("train.jsonl extra.jsonl test.jsonl", "'extra.jsonl' is for training"),
        ("train_test.jsonl", "'train_test.jsonl' is for training"),
        ("test.jsonl", "no file is named for the split 'train': 'test.jsonl'"),
        ("train_sft.jsonl train_gen.jsonl", "several data sets .*'train_gen.jsonl', 'train_sft.jsonl'"),
        ("main/train.jsonl socratic/train.jsonl", "several data sets"),
        ("a.jsonl b.xlsx", "'b.xlsx', which cannot be read"),
        ("a.jsonl b.jsonl.zst", "'b.jsonl.zst', which cannot be read"),
    ],
)
def test_an_unclear_folder_is_refused_with_its_files_and_the_way_out(tmp_path, names, named):
    with pytest.raises(UsageError, match=f"{named}.*list"):
        opened(folder_of(tmp_path, names))


def test_a_training_file_is_never_the_validation_data_of_a_folder(tmp_path):
    with pytest.raises(UsageError, match="no file is named for the split 'validation': 'train.jsonl'"):
        opened(["a"], val_prompts=folder_of(tmp_path, "train.jsonl"))
    folder = folder_of(tmp_path, "eval.jsonl test.jsonl")
    assert contents(opened(["a"], val_prompts=folder).held_out("validate")) == ["eval.jsonl"]


def test_a_glob_may_not_mix_splits(tmp_path):
    folder = folder_of(tmp_path, "problems.jsonl test-1.jsonl test-2.jsonl")
    with pytest.raises(UsageError, match="files of different splits"):
        opened(f"{folder}/*.jsonl")
    assert trained_on(f"{folder}/test-*.jsonl") == ["test-1.jsonl", "test-2.jsonl"]


def test_a_split_settles_it(tmp_path):
    folder = folder_of(tmp_path, "train.jsonl train_sft.jsonl extra.jsonl")
    for split in ("train", "train_sft", "extra"):
        assert trained_on(Source(folder, split=split)) == [f"{split}.jsonl"]
    assert len(trained_on(Source(folder, split="all"))) == 3
