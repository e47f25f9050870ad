"""A huge text costs what its limit does. The tokenizer's work is counted, not timed."""

import pytest

from lit_rlhf import ExperienceDataModule, UsageError
from lit_rlhf.data.examples import ExampleReader
from tests.reading.common import dropped
from tests.tiny import make_tokenizer

HUGE = "lorem ipsum " * 100_000 + "the end"
DIALOGUE = [{"role": "user", "content": HUGE}, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]


@pytest.fixture
def tokenizer(monkeypatch):
    tokenizer = make_tokenizer()
    encode = type(tokenizer).encode
    tokenizer.characters = 0

    def counted(self, text, **options):
        self.characters += len(text)
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", counted)
    yield tokenizer
    assert 0 < tokenizer.characters < len(HUGE) / 3


def prompts(tokenizer, row, overlong):
    data = ExperienceDataModule([row, "short"], overlong=overlong, shuffle=False)
    data.open(tokenizer, room=100)
    return data.training_prompts(0, data.num_prompts, seed=0)


@pytest.mark.parametrize("row", [HUGE, DIALOGUE[:1]], ids=["text", "messages"])
def test_a_huge_prompt_is_dropped_or_refused(tokenizer, row):
    assert [each.text for each in prompts(tokenizer, row, "drop")] == ["short"]
    with pytest.raises(UsageError, match=r"the prompt has 1,200,\d+ characters, but .* allows 100 tokens"):
        prompts(tokenizer, row, "error")


def test_a_huge_prompt_is_cut_to_its_end(tokenizer):
    assert prompts(tokenizer, HUGE, "cut")[0].text == HUGE[-100:]
    assert prompts(tokenizer, DIALOGUE, "cut")[0].content == DIALOGUE[2:]


def test_huge_examples_are_cut_or_dropped(tokenizer):
    rows = [{"text": HUGE}, {"prompt": HUGE, "completion": "ok"}, {"prompt": "a", "completion": HUGE}]
    logged = []
    reader = ExampleReader(tokenizer, max_tokens=100, overlong="cut", report=logged.append)
    found = [tokenizer.decode(each.ids) for each in reader.demonstrations(rows)]
    assert found == [HUGE[:100], HUGE[-97:] + "ok</s>"] and dropped(logged[0]) == 1
