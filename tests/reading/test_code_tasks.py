"""The rows of a `CodeReward` reach a chat model in its template, and broken tests are refused with their line."""

import threading

import pytest
import torch

from lit_rlhf import GRPO, ExperienceDataModule, Sampling, UsageError
from lit_rlhf.checkpoints.format import lit_rlhf_part
from lit_rlhf.environments import ProgramResult
from lit_rlhf.reading import code_tasks
from lit_rlhf.rewards import CodeReward, Reward, code
from lit_rlhf.rewards.scorer import Scorer
from tests.reading.common import TOKENIZER, json_lines, write
from tests.runs import fit, make_data, make_trainer
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer

TESTS = ["assert f(1) == 1"]
STDIO = {"input": ["1"], "output": ["1"]}
STUB = 'def f(x):\n    """Return x."""\n'
HUMANEVAL = {"prompt": STUB, "entry_point": "f", "test": "def check(candidate): assert candidate(1) == 1"}
BASE = make_tokenizer(chat=False)
BASE_WITH_A_TEMPLATE = make_tokenizer()  # As with Qwen's base models, a turn does not end with the end of a text.
BASE_WITH_A_TEMPLATE.chat_template = CHAT_TEMPLATE.replace("eos_token", "unk_token")


class PrintsOne:
    def run(self, program, stdin=""):
        return ProgramResult(exit_code=0, stdout="1")


def own_reward(completions, tests):
    return [float(len(text)) for text in completions]


def opened(prompts, *, reward=None, tokenizer=TOKENIZER, **options):
    data = ExperienceDataModule(prompts, **options)
    data.open(tokenizer, room=None, code_tasks=Scorer(reward or CodeReward()).code_tasks)
    return data


def in_chat(text, end="</s>"):
    return f"<s><user>{text}{end}<assistant>"


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"prompt": "Do.", "tests": TESTS}, {}, in_chat("Do.")),
        ({"text": "Do.", "test_list": TESTS}, {"template": "{text} {test_list}"}, in_chat(f"Do. {TESTS[0]}")),
        ({"description": "Do.", "public_tests": STDIO}, {"prompt_column": "description"}, in_chat("Do.")),
        ({"prompt": "Do.", "checks": TESTS}, {"reward": CodeReward(column="checks")}, in_chat("Do.")),
        (HUMANEVAL, {}, in_chat(STUB)),
        (HUMANEVAL, {"chat": False}, STUB),
        (HUMANEVAL, {"tokenizer": BASE}, STUB),
        ({"prompt": "Do.", "tests": TESTS}, {"tokenizer": BASE}, "Do."),
        ({"prompt": "Do.", "tests": TESTS}, {"tokenizer": BASE_WITH_A_TEMPLATE}, in_chat("Do.", "<unk>")),
        (HUMANEVAL, {"tokenizer": BASE_WITH_A_TEMPLATE, "chat": False}, STUB),
        (HUMANEVAL, {"tokenizer": BASE_WITH_A_TEMPLATE, "chat": True}, in_chat(STUB, "<unk>")),
        ({"prompt": in_chat("Do."), "tests": TESTS}, {}, in_chat("Do.")),
        ({"prompt": "Do.", "tests": TESTS}, {"template": in_chat("{prompt}")}, in_chat("Do.")),
        ({"prompt": "Remove <s> tags.", "tests": TESTS}, {}, in_chat("Remove <s> tags.")),
        ({"prompt": "Do."}, {}, "Do."),
        ({"prompt": "Do.", "tests": TESTS}, {"reward": own_reward}, "Do."),
    ],
)
def test_a_code_task_is_formatted_as_a_question_is(row, options, text):
    (prompt,) = opened([row], **options).held_out("predict")
    assert prompt.text == TOKENIZER.decode(prompt.ids) == text


@pytest.mark.parametrize("prompt", [STUB, "def f(x):", "Write f.\n```python\n"])
def test_code_to_be_continued_is_refused_if_the_policy_may_be_a_base_model(prompt):
    with pytest.raises(UsageError, match=r"index 0: the prompt is code to be continued.*Set `chat`"):
        opened([{"prompt": prompt, "tests": TESTS}], tokenizer=BASE_WITH_A_TEMPLATE)


def test_the_fingerprint_changes_only_where_the_format_does():
    def is_the_same(row, **options):
        with_own_reward = opened([row], reward=own_reward, **options)
        return opened([row], **options).fingerprint() == with_own_reward.fingerprint()

    assert not is_the_same(HUMANEVAL)
    assert is_the_same(HUMANEVAL, chat=True)
    assert is_the_same(HUMANEVAL, tokenizer=BASE)
    assert is_the_same({"question": "Do.", "tests": TESTS})


@pytest.mark.lengthy
def test_a_run_uses_the_chat_template_unless_a_release_began_it_without(tmp_path):
    def module_with(reward):
        sampling = Sampling(max_new_tokens=2)
        return GRPO(make_model(), Reward(reward, "code"), tokenizer=TOKENIZER, sampling=sampling, group_size=2, seed=0)

    def data():
        return make_data([{"prompt": "Do.", "tests": STDIO}], prompts_per_round=1)

    new = module_with(CodeReward(PrintsOne()))
    fit(new, data())
    assert new.trainer.datamodule.first_prompts(1)[0].text == in_chat("Do.")
    assert new.prompt_format["chat"] is True  # So `generate` and the export prompt the model in the same way.

    path = tmp_path / "old.ckpt"
    trainer = make_trainer()
    trainer.fit(module_with(own_reward), datamodule=data())
    trainer.save_checkpoint(path)
    checkpoint = torch.load(path, weights_only=False)
    del lit_rlhf_part(checkpoint)["state"]["defaults"]  # The releases saved none.
    torch.save(checkpoint, path)
    resumed = module_with(CodeReward(PrintsOne()))
    assert len(fit(resumed, data(), ckpt_path=path, max_epochs=2).rounds) == 1
    assert resumed.trainer.datamodule.first_prompts(1)[0].text == "Do."


def broken_file(folder):
    rows = [{"prompt": "Do it now.", "tests": tests} for tests in (TESTS, ["assert f(1) =="], TESTS)]
    rows[-1]["prompt"] += " It is the longest."
    return str(write(folder / "tasks.jsonl", json_lines(rows)))


def test_broken_tests_are_refused_with_their_line_unless_such_rows_are_skipped(tmp_path):
    with pytest.raises(UsageError, match=r"tasks\.jsonl, line 2: .*not valid Python"):
        opened(broken_file(tmp_path))
    assert len(opened(broken_file(tmp_path), reward=Reward(CodeReward(), on_error="skip")).held_out("predict")) == 3


def test_the_later_rows_of_a_large_source_are_checked_when_they_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(code_tasks, "_CHARACTERS_CHECKED_AT_ONCE", 1)
    data = opened(broken_file(tmp_path), shuffle=False)
    assert len(data.training_prompts(0, 1, seed=0)) == 1
    with pytest.raises(UsageError, match=r"tasks\.jsonl, line 2: .*not valid Python"):
        data.training_prompts(1, 1, seed=0)


def test_the_header_of_the_tests_may_be_in_any_case(tmp_path):
    path = write(tmp_path / "tasks.csv", "Prompt,Tests\nDo.,\"[['1', '1']]\"\nRedo.,\"[['1', '2']]\"\n")
    prompts = opened(str(path)).held_out("predict")
    assert prompts[0].text == in_chat("Do.")
    columns = {name: [prompt.columns[name] for prompt in prompts] for name in ("Prompt", "Tests")}
    assert CodeReward(PrintsOne())(completions=["print(1)"] * 2, **columns) == [1.0, 0.0]


def test_tests_are_not_prepared_on_the_event_loop(monkeypatch):
    threads = {}

    def tests_of(*arguments):
        threads["preparing"] = threading.current_thread()

    async def on_the_loop(completions):
        threads["loop"] = threading.current_thread()
        return [0.0]

    monkeypatch.setattr(code, "tests_of", tests_of)
    CodeReward(PrintsOne())(completions=["print(1)"], tests=[STDIO])
    Reward(on_the_loop)(completions=[""])
    assert threads["preparing"] is not threads["loop"]
