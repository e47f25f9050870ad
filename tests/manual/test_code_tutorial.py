"""The code tutorial's config, with each of its templates, on rows in the published sets' forms."""

import json
import re

import pytest
import yaml

from lit_rlhf import ExperienceDataModule
from lit_rlhf.rewards import CodeReward
from lit_rlhf.rewards.scorer import Scorer
from tests.environments.common import chatml_tokenizer
from tests.manual.pages import ROOT

PAGE = (ROOT / "docs/tutorials/code.md").read_text("utf-8")
TEST = "assert double('HIDDEN')"
CASES = '{"inputs": ["1"], "outputs": ["HIDDEN"]}'
# A row of each set, and the parts of it that the model must see.
ROWS = {
    "MBPP": (
        {"task_id": 1, "text": "Double it.", "code": "SOLUTION", "test_list": ["assert double(2) == 4"]},
        ["Double it.", "assert double(2) == 4"],
    ),
    "HumanEval": (
        {"prompt": "def double(x):\n", "entry_point": "double", "canonical_solution": "SOLUTION", "test": TEST},
        ["def double(x):"],
    ),
    "APPS": (
        {"question": "Double it.", "solutions": "SOLUTION", "input_output": CASES, "starter_code": "def double(x):"},
        ["Double it.", "def double(x):"],
    ),
    "Your own": ({"prompt": "Write double(x).", "tests": [TEST]}, ["Write double(x)."]),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_model_gets_the_task_in_its_chat_template_and_no_solution(name):
    row, shown = ROWS[name]
    settings = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])["data"]["init_args"]
    template = json.loads(re.search(rf'(?m)^\| {name}[^|]*\| `(".*?")`', PAGE)[1])
    data = ExperienceDataModule(**settings | {"template": template, "prompts": [row], "val_share": 0})
    scorer = Scorer(CodeReward())
    data.open(chatml_tokenizer(), room=None, reward_columns=scorer.columns, code_tasks=scorer.code_tasks)
    (prompt,) = data.first_prompts(1)
    assert prompt.text.endswith("<|im_start|>assistant\n") and all(part in prompt.text for part in shown)
    assert "SOLUTION" not in prompt.text and "HIDDEN" not in prompt.text
