"""What the on-policy data module reads for a test."""

import pytest

from lit_rlhf import Source
from tests.reading.common import json_lines
from tests.runs import make_data, make_module, make_trainer, never_ties

TEST_PROMPTS = [{"prompt": "ab"}, {"prompt": "ba"}]


def of_training_rows(completions, level, ground_truth):
    return [None if answer is None else each for each, answer in zip(level, ground_truth, strict=True)]


@pytest.mark.filterwarnings("ignore:.*pass_reward")
def test_a_test_needs_no_training_data_and_rewards_get_none_for_its_columns(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json_lines([{"prompt": "abc", "level": 2, "ground_truth": "1"}]))

    def parts():
        data = make_data(str(rows), val_prompts=str(rows), test_prompts=TEST_PROMPTS)
        return {"model": make_module(reward=[never_ties, of_training_rows]), "datamodule": data}

    trainer = make_trainer()
    trained = parts()
    trainer.fit(**trained)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    rows.unlink()
    (expected,) = trainer.test(**trained)
    assert expected["test/reward/of_training_rows/unscored"] == 1
    assert make_trainer().test(**parts(), ckpt_path=tmp_path / "run.ckpt") == [expected]


def test_a_fit_after_a_test_reads_its_prompts_and_a_later_test_keeps_their_format(tmp_path):
    module = make_module()
    data = make_data(Source(["a", "b", "c"], template="c{prompt}"), test_prompts=TEST_PROMPTS)
    make_trainer().test(module, datamodule=data)
    trainer = make_trainer()
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    assert [row["prompt"] for row in data.sampled_prompts()] == ["a", "b", "c"]
    for tested, ckpt_path in [(module, None), (make_module(), tmp_path / "run.ckpt")]:
        make_trainer().test(tested, datamodule=make_data(test_prompts=TEST_PROMPTS), ckpt_path=ckpt_path)
        assert tested.prompt_format["template"] == "c{prompt}"
