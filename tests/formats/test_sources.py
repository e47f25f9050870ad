"""Datasets, data frames, hub ids, folders and globs can all be given as prompts."""

import itertools

import datasets
import pytest
import torch

from lit_rlhf import Source, UsageError
from tests.reading.common import Squares, answered, contents, json_lines, opened, read, write


def test_a_torch_dataset_keeps_its_python_objects():
    prompts = read(Squares())
    assert answered(prompts) == [("0^2=", "0"), ("1^2=", "1"), ("2^2=", "4")]
    assert prompts[2].columns["check"]("4")


def test_hugging_face_datasets_and_data_frames_are_read(tmp_path):
    train = datasets.Dataset.from_dict({"question": ["a"], "answer": ["007"]})
    test = datasets.Dataset.from_dict({"question": ["b"], "answer": ["007"]})
    both = datasets.DatasetDict(train=train, test=test)
    both.save_to_disk(tmp_path)
    assert answered(read(train)) == answered(read(train.to_pandas())) == [("a", "007")]
    for source in (both, tmp_path):
        data = opened(source, val_prompts=source)
        assert contents(data.training_prompts(0, 1, seed=0) + data.held_out("validate")) == ["a", "b"]
    with pytest.raises(UsageError, match="no split 'dev'.*'train', 'test'"):
        read(Source(both, split="dev"))


def test_a_hub_id_is_loaded_with_its_config_and_split(tmp_path, monkeypatch):
    card = "---\nconfigs:\n"
    for config in ("main", "socratic"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "test"):
            write(tmp_path / f"repository/{config}/{split}.jsonl", json_lines([{"question": f"{config} {split}"}]))
            card += f"  - split: {split}\n    path: {config}/{split}.jsonl\n"
    write(tmp_path / "repository/README.md", card + "---\n")
    load = datasets.load_dataset

    def load_stand_in(path, *args, **kwargs):
        if path != "someone/sums":
            raise FileNotFoundError("not on the hub")
        return load(str(tmp_path / "repository"), *args, cache_dir=str(tmp_path / "cache"), **kwargs)

    monkeypatch.setattr(datasets, "load_dataset", load_stand_in)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert contents(read(Source("someone/sums", config="socratic", split="test"))) == ["socratic test"]
    source = Source("someone/sums", config="main")
    data = opened(source, val_prompts=source)
    assert contents(data.training_prompts(0, 1, seed=0) + data.held_out("validate")) == ["main train", "main test"]
    with pytest.raises(UsageError, match="someone/typo: .*no such file or folder.*not on the hub"):
        read([Source(["fine"], weight=1), Source("someone/typo", weight=1)])


def test_folders_globs_and_lists_of_files_are_read_in_name_order(tmp_path):
    write(tmp_path / "b.csv", "prompt\nsecond\n")
    write(tmp_path / "a.jsonl", json_lines(["first"]))
    write(tmp_path / "more/c.txt", "third")
    for name in ("README.txt", ".ipynb_checkpoints/a.jsonl", "notes.md"):
        write(tmp_path / name, "not data")
    assert contents(read(tmp_path)) == ["first", "second", "third"]
    assert contents(read(f"{tmp_path}/*")) == ["first", "second"]
    assert contents(read([f"{tmp_path}/b.csv", f"{tmp_path}/a.jsonl"])) == ["second", "first"]


def test_a_folder_s_test_file_is_not_trained_on(tmp_path):
    for name in ("train-0", "train-1", "dev", "test"):
        write(tmp_path / f"quiz_{name}.txt", name)
    data = opened(tmp_path, val_prompts=tmp_path, test_prompts=tmp_path, shuffle=False)
    assert contents(data.training_prompts(0, 3, seed=0)) == ["train-0", "train-1", "train-0"]
    assert contents(data.held_out("validate") + data.held_out("test")) == ["dev", "test"]
    assert contents(read(Source(tmp_path, split="test"))) == ["test"]


def test_a_file_that_changes_after_it_was_read_changes_no_prompt(tmp_path):
    data = opened(write(tmp_path / "a.txt", "before"))
    write(tmp_path / "a.txt", "after")
    assert contents(data.held_out("predict")) == ["before"]


@pytest.mark.parametrize(
    ("prompts", "advice"),
    [
        (torch.utils.data.DataLoader(["a"]), r"Pass `loader.dataset`"),
        (itertools.repeat("a"), "an `IterableDataset`"),
        ({"prompt": ["a"]}, "list of strings or dicts"),
        ("missing.jsonl", "No data file matches 'missing.jsonl'"),
        ("What is 2 + 2?", "Prompts themselves go in a list"),
        ([], "No prompts in the list"),
        ([Source(["a"], weight=1), Source(["b"])], "every source of a mixture a `weight`"),
    ],
)
def test_what_cannot_be_read_is_refused_with_what_to_pass(prompts, advice):
    with pytest.raises(UsageError, match=advice):
        read(prompts)
