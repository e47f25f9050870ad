"""MathReward: which answers count as right, and how it copes with hard input."""

import logging
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_rlhf import UsageError
from lit_rlhf.rewards import MathReward, Reward, maths
from lit_rlhf.rewards.answers import final_answers, is_unfinished_sum, plain_number, reference_answer
from tests.reading.common import ground_truths, opened
from tests.rewards.samples import real_rows, sample, score, totals

PROSE = " That took 3 steps, and we checked it 2 times with care." * 20

MARKED_RIGHT = [
    (r"\boxed{42}", "42"),
    (r"So $x = \boxed{42.0}$.", "42"),
    ("6 * 7\n#### 42", "42"),
    ("#### $1,000.", "1000"),
    ("#### 42 apples", 42),
    ("<answer> 42 </answer>", "42"),
    ("<answer>There are 42 apples.</answer>", "42"),
    (r"<answer>\boxed{42}</answer>", "42"),
    (r"\boxed{42}" + PROSE, "42"),
    ("#### 42" + PROSE, "42"),
    ("#### 42." + PROSE, "42"),
    ("#### 42\n" + PROSE, "42"),
    ("<answer>42</answer>" + PROSE, "42"),
    (r"<think>\boxed{41}?</think> \boxed{42}", "42"),
    (r"\boxed{41}. Wait, that is wrong: \boxed{42}", "42"),
    (r"Put it in \boxed{}. \boxed{42}", "42"),
    ("#### Step 1\nAdd.\n#### 2. Check it\n\\boxed{42}", "42"),
    (r"\boxed{120} minutes, or 2 hours", "120"),
    (r"\boxed{\frac{1}{2}} or 0.5", "1/2"),
    (r"\boxed{0.5}", r"\frac{1}{2}"),
    (r"$AB = 1\frac{1}{4}$, or $\boxed{1.25}$.", "1.25"),
    (r"So $2x = 84$, or $\boxed{42}$.", "42"),
    (r"\boxed{12 + 30 = 42}", "42"),
    (r"\boxed{2^{10}}", "1024"),
    (r"\boxed{42 \text{ apples}}", "42"),
    (r"\boxed{1 + x^2}", "$x^2+1$"),
    (r"\boxed{\{1, 2\}}", "2, 1"),
    (r"\boxed{-2} and \boxed{3}", "3, -2"),
    ("<answer>(3, 4)</answer>", r"\left(3,4\right)"),
    ("#### east", r"\text{east}"),
    (r"\boxed{B}", r"\text{(B)}"),
    (r"\boxed{7}", "007"),
    (r"\boxed{0.0000001}", 1e-7),
    (r"\boxed{18}", "9 * 2 = 18 in all.\n#### 18"),
    (r"\boxed{18}", "9 * 2 = 18 in all.\nA: 18"),
    (r"\boxed{18}", ["17", "18"]),
    (r"Find \boxed{\phantom{1}}. So \boxed{12}.", "12"),
    (r"Use \boxed{answer}. \boxed{12}", "12"),
    (r"\boxed{9}", "9 (apples)"),
    (r"\boxed{9 (apples)}", "9 (apples)"),
    (r"\boxed{7}", "7 (m)"),
    (r"\boxed{\textbf{(B) }7}", "B"),
    (r"\boxed{\textbf{(B) }7}", "7"),
    (r"\boxed{42}. Actually, let me check. Yes, the answer is 42.", "42"),
    (r"\boxed{\sqrt{8} - 2\sqrt{2}}", "0"),
    (r"\boxed{12}", r"\textbf{(C) } 12"),
    (r"\boxed{C}", r"\textbf{(C) } 12"),
    (r"\boxed{\text{(C)}\ 12.0}", r"\textbf{(C) } 12"),
    (r"\boxed{1 \le x < 3}", "[1,3)"),
    (r"\boxed{x \geq \frac{1}{2}}", r"[0.5, \infty)"),
    (r"\boxed{3^{-50}}", r"\frac{1}{3^{50}}"),
    (r"\boxed{4 \text{ million}}", "4000000"),
    (r"\boxed{5, 2}", r"\boxed{2} and \boxed{5}"),
    (r"\boxed{5}", r"First $\boxed{2}$. Adding 3 gives $\boxed{5}$."),
]
UNMARKED_RIGHT = [
    ("42", "42"),
    ("42.0", "42"),
    ("1,000", "1000"),
    ("1000", "1,000"),
    ("It drops to −42.", "-42"),
    ("He loses -$42", "-42"),
    ("12 + 30 = 42", "42"),
    ("The sum of 12 and 30 is **42**.", "42"),
    ("It was $5 and now it is $42.", "42"),
    ("The answer is 42." + PROSE, "42"),
    ("The answer is 42 because it is 6 times 7.", "42"),
    ("The answer is 12 + 30 = 42.", "42"),
    ("**Answer:** 42\n" + PROSE, "42"),
    ("Answer: 3 boxes of 14 make 42.", "42"),
    ("That is 2 hours or 120 minutes.", "120"),
    ("So $2x = 84$, or $x = 42.$", "42"),
    ("There are $42$ values of $x$.", "42"),
    ("So it rose by 42%.", "42"),
    ("She ate 1/2 of it.", "0.5"),
    (r"It comes to $\frac{\sqrt{8}}{2}$ in the end.", r"\sqrt2"),
    ("The answer is x + 1.", "1+x"),
    ("The answer is 1.5 million dollars.", "1,500,000"),
    ("It costs 2,74 in all.", "2.74"),
    ("It weighs 0,125 in all.", "0.125"),
    ("The answer is 3.75.", "3,75"),
    ("So each gets 0.625", "0,625"),
    ("He has $200 + $255 = $455. The final answer is $10,455$. I hope so.", "10455"),
    ("The answer is 3 boxes of 14.\nA: 42", "42"),
    (r"It is $ \begin{pmatrix} 1 \\ 2 \end{pmatrix} $.", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    ("The roots are -2 and 3.", "-2, 3"),
]
NOT_42 = [
    "",
    "142",
    "420",
    "4.2",
    "0.42",
    "-42",
    "1/42",
    "1e42",
    r"\sqrt{42}",
    "42,000",
    "42, then 7 more",
    "It is not 42.",
    "41 or 42",
    "42 or 41",
    "x = 41 or x = 42",
    "$x = 41$ or $x = 42$",
    "The answer is x = 41 or x = 42.",
    "41 apples or 42 apples",
    "Either $41$ or $42$.",
    "41, or maybe 42",
    "It could be 41. It could also be 42.",
    "40, 41, 42",
    "40 41 42",
    "40\n41\n42",
    "between 41 and 42",
    "41-42",
    "The answer is $42$ million.",
    "It is **42** million.",
    "The answer is √42.",
    "The answer is 42π.",
    r"\boxed{42}. Wait, that is wrong. The answer is 43.",
    r"\boxed{42}. Alternatively, the answer is 43.",
    "41,42",
    "40,41,42",
    "42.00001",
    "The answer is 42 or 43.",
    "The answer is 42 (or maybe 43).",
    "The answer is 42, 43, 44.",
    "The answer is 41. The answer is 42.",
    "Answer: 42 or 43",
    r"\boxed{41} or \boxed{42}",
    r"\boxed{42} \boxed{41}",
    r"$41$ or $\boxed{42}$",
    r"\boxed{42}, or maybe 43.",
    r"\boxed{41, 42}",
    r"\boxed{42 \text{ or } 41}",
    r"\boxed{42 \text{ or 41}}",
    r"\boxed{41} although 42 is close",
    r"\boxed{40 2}",
    "#### 42 or 41",
    "#### 41\n#### 42",
    "<answer>41 or 42</answer>",
    "<answer>41</answer><answer>42</answer>",
    "<think>42</think> I do not know.",
    "12 + 30",
    r"\boxed{6 \times 7}",
    r"\boxed{\frac{}{}}",
]


@pytest.fixture(scope="module")
def graders():
    """Yield a function that returns a text's scores in the lenient mode and in the strict one."""
    rewards = [MathReward(timeout=30), MathReward("strict", timeout=30)]
    yield lambda text, truth: tuple(reward(completions=[text], ground_truth=[truth])[0] for reward in rewards)
    for reward in rewards:
        reward.close()


@pytest.fixture(scope="module")
def default_reward():
    reward = MathReward()
    yield reward
    reward.close()


def short_id(value):
    return str(value)[:40]


@pytest.mark.parametrize(("text", "truth"), MARKED_RIGHT, ids=short_id)
@pytest.mark.lengthy
def test_a_marked_right_answer_passes_in_both_modes(graders, text, truth):
    assert graders(text, truth) == (1, 1)


@pytest.mark.parametrize(("text", "truth"), UNMARKED_RIGHT, ids=short_id)
def test_an_unmarked_right_answer_passes_only_when_lenient(graders, text, truth):
    assert graders(text, truth) == (1, 0)


@pytest.mark.parametrize("text", NOT_42)
def test_wrong_hedged_and_unfinished_answers_earn_nothing(graders, text):
    assert graders(text, "42") == (0, 0)


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        (r"\boxed{\frac{1}{3^{49}}}", r"\frac{1}{3^{50}}"),
        (r"\boxed{0.0000002}", "0.0000001"),
        (r"\boxed{\frac{1}{99!}}", r"\frac{1}{100!}"),
        (r"\boxed{0.0}", r"\frac{1}{10^{9}}"),
        ("The answer is 4 million.", "4"),
        (r"\boxed{4\text{ billion}}", "4"),
        (r"\boxed{5}", r"\boxed{2} and \boxed{5}"),
        (r"\boxed{5}", *ground_truths([r"So $x = \boxed{2}$ or $x = \boxed{5}$."])),
        (r"\boxed{x^2 < 4}", "(-2, 2)"),
        (r"\boxed{1 < x < 3}", "[1,3)"),
        (r"\boxed{\textbf{(B) } 12}", r"\textbf{(C) } 12"),
    ],
)
def test_a_near_miss_earns_nothing(graders, text, truth):
    assert graders(text, truth) == (0, 0)


def test_a_checkpoints_digest_of_an_answer_in_several_boxes_is_that_of_the_last():
    several = [{"question": "q", "solution": r"\boxed{2} and \boxed{5}"}]
    last = [{"question": "q", "solution": r"\boxed{5}"}]
    assert opened(several).fingerprint() == opened(last).fingerprint()


@pytest.mark.parametrize("piece", ["1", "1 ", "$", r"\boxed{", "<answer>", "#### "])
def test_a_policy_stuck_in_a_loop_scores_zero_and_does_not_time_out(default_reward, piece):
    assert default_reward(completions=[piece * 3000], ground_truth=["42"]) == [0]


def test_an_answer_that_is_only_in_the_prompt_earns_nothing():
    question = [{"role": "user", "content": r"Is it \boxed{42}?"}]
    replies = [sample(text, question, ground_truth="42") for text in ("Yes.", "42")]
    assert totals(MathReward(), replies) == [0, 1]


@pytest.mark.parametrize("truth", [None, "", float("nan"), []])
def test_a_row_without_ground_truth_gets_no_score(graders, truth):
    assert graders("42", truth) == (None, None)


def test_data_without_answers_is_refused():
    with pytest.raises(UsageError, match="MathReward.*`ground_truth`.*answer column"):
        totals(MathReward(), ["42"])


def test_a_power_tower_times_out_as_wrong_and_a_right_answer_scores_from_another_thread():
    reward = MathReward(timeout=1)
    reward.setup("cpu")
    start = time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        texts = [r"\boxed{9^{9^{9^9}}}", "9^9^9^9", r"\boxed{\frac{84}{2}}"]
        scores = thread.submit(reward, completions=texts, ground_truth=["42"] * 3).result(timeout=30)
    reward.close()
    assert scores == [0, 0, 1]
    assert time.monotonic() - start < 6


def test_the_default_timeout_survives_wrapping():
    _, metrics = score(Reward(MathReward(), "sums", 2), [sample("42", ground_truth="42")])
    assert metrics["reward/sums/timed_out"] == [0]


def test_a_broken_verifier_stops_the_run(monkeypatch):
    monkeypatch.setattr(maths, "_verify", lambda gold, answer: False)
    maths._check_installation.cache_clear()
    with pytest.raises(UsageError, match="math-verify fails"):
        MathReward().setup("cpu")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.sampled_from([*"0142-+.,$%e{}()\n =", "####", r"\boxed{", "<answer>", "</answer>", " or ", "A:"])),
    st.sampled_from(["number", "algebra", "text"]),
)
def test_no_text_makes_the_search_raise(pieces, answer_type):
    text = "".join(pieces)
    marked = final_answers(text, answer_type, marked_only=True)
    answers = final_answers(text, answer_type, marked_only=False)
    assert not marked or answers == marked
    for answer in [*answers, reference_answer(text)]:
        assert plain_number(answer) is None or not is_unfinished_sum(answer)


def test_it_agrees_with_every_label_of_the_gsm8k_model_solutions(default_reward):
    rows = real_rows("gsm8k_model_solutions.jsonl")
    solutions = []
    truths = []
    for row in rows:
        by_models = [cell for cell in row.values() if isinstance(cell, dict)]
        solutions += by_models
        truths += [row["ground_truth"]] * len(by_models)
    scores = default_reward(completions=[solution["solution"] for solution in solutions], ground_truth=truths)
    assert len(scores) == 1200
    assert scores == [solution["is_correct"] for solution in solutions]


def test_it_accepts_every_reference_solution_of_math500(default_reward):
    rows = real_rows("math500.jsonl")
    scores = default_reward(completions=[row["solution"] for row in rows], ground_truth=[row["answer"] for row in rows])
    assert scores == [1] * 500


def first_use():
    """Use MathReward as a fresh process would, except that torch is imported already."""
    for name in [name for name in sys.modules if name.startswith(("lit_rlhf", "math_verify"))]:
        del sys.modules[name]
    for name in ("", "math_verify.parser", "math_verify.grader"):
        logging.getLogger(name).handlers = []
        logging.getLogger(name).filters = []
    warnings.showwarning = lambda message, *where: print(message, file=sys.stderr)
    from lit_rlhf.rewards import MathReward

    reward = MathReward()
    print("math_verify" in sys.modules, reward(completions=["1/2"], ground_truth=["0.5"]), flush=True)
    print(reward(completions=[r"\boxed{\{1,2\}}", r"\boxed{(1,2)\%}"], ground_truth=["x", "x"]))


def test_math_verify_is_imported_on_first_use_and_prints_nothing(capfd):
    process = multiprocessing.get_context("fork").Process(target=first_use)
    process.start()
    process.join()
    assert capfd.readouterr() == ("False [1.0]\n[0.0, 0.0]\n", "")


@pytest.mark.parametrize(
    ("text", "if_truncated"),
    [
        ("Each box has 6 jars and costs 72", 0.0),
        (r"It is \boxed{72}. To see why", 1.0),
        ("The answer is 72. To see", 1.0),
    ],
)
def test_the_last_number_of_a_truncated_text_is_no_answer(text, if_truncated):
    scores = MathReward(timeout=None)(completions=[text] * 2, ground_truth=["72"] * 2, truncated=[False, True])
    assert scores == [1.0, if_truncated]


@pytest.fixture(scope="module")
def grade():
    """Return a function that scores one text in this process."""
    reward = MathReward(timeout=None)
    return lambda text, truth, **options: reward(completions=[text], ground_truth=[truth], **options)[0]


CHANGED_FOURS = {
    "4k": "4000",
    "4M": "4000000",
    "4 dozen": "48",
    "4 thousand": "4000",
    "4 hundred thousand": "400000",
    "4 lakh": "400000",
    "4万": "40000",
    "minus 4": "-4",
    "negative 4": "-4",
    "4 and a half": "4.5",
    "4 hours and a half": "9/2",
    "4 and two thirds": r"\frac{14}{3}",
    "4 and three-quarters": "4.75",
    "4 tenths": "0.4",
    "4 squared": "16",
    "4 cubed": "64",
    "4²": "16",
    "4 factorial": "24",
    "the square root of 4": "2",
}
FRAMES = ["{}", "The answer is {}.", "So she has {}", "<answer>{}</answer>", "#### {}"]


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("said", CHANGED_FOURS)
def test_a_word_that_changes_a_number_counts(grade, said, frame):
    assert grade(frame.format(said), "4") == 0
    assert grade(frame.format(said), CHANGED_FOURS[said]) == 1


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"\boxed{4} million", "4000000"),
        (r"So it is $\boxed{4}$ dozen.", "48"),
        (r"\(\boxed{4}\) thousand", "4,000"),
        (r"\boxed{4k}", "4000"),
        (r"\boxed{4 \text{ and a half}}", "4.5"),
        (r"It is minus $\boxed{4}$.", "-4"),
        ("<answer>4</answer> billion", "4 billion"),
    ],
)
def test_such_a_word_counts_across_markup(grade, text, value):
    assert (grade(text, "4"), grade(text, value)) == (0, 1)


@pytest.mark.parametrize(
    "frame",
    ["{}", "3 and 4 are given. The answer is {}.", "<answer>{}</answer>", "#### {}", r"\boxed{{\text{{{}}}}}"],
)
@pytest.mark.parametrize(("said", "value"), [("zero", 0), ("Twelve", 12), ("forty", 40), ("sixty-seven", 67)])
def test_an_answer_may_be_a_number_in_words(grade, frame, said, value):
    assert [grade(frame.format(said), str(truth)) for truth in (value, value + 1, 4)] == [1, 0, 0]


@pytest.mark.parametrize(
    "text",
    ["The answer is one of them.", "The answer is one or two.", "The answer is one third.", r"\boxed{one} hundred"],
)
def test_a_number_word_that_is_not_the_whole_answer_does_not_count(grade, text):
    assert grade(text, "1") == 0


def test_a_choice_may_be_called_correct(grade):
    texts = ["Option B is correct.", "B is the correct answer", "Option C is correct.", "Option B is incorrect."]
    hedges = ["Option B is correct or option C is.", "A or B is correct."]
    assert [grade(text, "B") for text in texts + hedges] == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "text", ["half of 4", "twice 4", "3 plus 4", "10 minus 4", "8 divided by 4", "It is 4x.", "3或4"]
)
def test_the_last_number_of_a_calculation_is_no_answer(grade, text):
    assert grade(text, "4") == 0


@pytest.mark.parametrize("text", ["4 quarters", "4 km", "4m", "4kg", "4 square feet", "4 times", "4 m²", "4th", "4°C"])
def test_a_unit_does_not_change_a_number(grade, text):
    assert grade(f"The answer is {text}.", "4") == 1


@pytest.mark.parametrize("frame", [r"\boxed{{{}}}", "<answer>{}</answer>", "The answer is {}", "{}"])
@pytest.mark.parametrize(
    ("truth", "same", "other"),
    [
        ("BDAC", "BDAC", "ABCD"),
        ("B, D, A", "B,D,A", "A, B, D"),
        ("listen", "Listen", "silent"),
        ("no", "No", "on"),
        ("2031-04-09", "2031-04-09", "2031-09-04"),
        ("3/4/2031", "3/4/2031", "6/8/2031"),
        ("2019-2020", "2019-2020", "2020-2021"),
        ("6:15 p.m.", "6:15 PM", "6:15 a.m."),
        (r"6:15\text{ p.m.}", "6:15pm", "2:05 p.m."),
        ("blue sphere", "Blue sphere", "sphere blue"),
        ("blue sphere", "blue sphere", "blue sphere or red cube"),
        ("H2O", "H2O", "O2H"),
        ("C", "C. Lisbon", "B. Lisbon"),
        ("C", "(C) Lisbon", "(C) Lisbon or (D) Madrid"),
        ("C", "C) 12 metres", "C or D"),
        ("35", "35°", "53°"),
        (r"35^\circ", "35°", "53°"),
        ("4k", r"k \cdot 4", "4000"),
    ],
)
def test_text_is_compared_as_text_and_algebra_as_algebra(grade, frame, truth, same, other):
    assert (grade(frame.format(same), truth), grade(frame.format(other), truth)) == (1, 0)


def test_a_number_is_found_in_a_script_without_spaces(grade):
    assert (grade("所以答案是17。", "17"), grade("所以答案是负17。", "17")) == (1, 0)


def test_a_phrase_earlier_in_a_truncated_text_does_not_bring_back_its_last_number(grade):
    assert grade("The answer is not clear yet. Each box costs 72", "72", truncated=[True]) == 0


WORKED = "There were 5 people in the race and one of them was slower than the others. Therefore, {} people were faster."


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"\boxed{1 5}", "1 5", "2 4"),
        (r"\boxed{3 -1 2}", "3 -1 2", "3 1 2"),
        ("The answer is –5", "-5", "5"),
        ("<answer>sqrt(4)</answer>", "2", "4"),
        ("The answer is 4 pi", r"4\pi", "4"),
        (r"\boxed{5 pm}", "5 p.m.", "5 am"),
        (r"\boxed{3 km}", "3", "3 m"),
        (r"\boxed{20\% decrease}", r"20\%", r"20\% increase"),
        ("The answer is 2 hours 30 minutes", "2.5", "2"),
        (r"\boxed{3 1/2}", "3.5", "3"),
        ("The answer is ½", "0.5", "2"),
        (r"\boxed{2 b a}", "2 a b", "2 a"),
        (r"\boxed{101_2}", "101_{2}", "101_3"),
        ("The correct option is B.", "B", "A"),
        (r"\boxed{4}", WORKED.format(4), WORKED.format(3)),
    ],
)
def test_an_answer_equals_its_own_value_and_not_a_similar_one(grade, text, right, wrong):
    assert (grade(text, right), grade(text, wrong)) == (1, 0)


@pytest.mark.parametrize("said", ["less than 5", ">5", "±5", "log(5)"])
def test_a_bound_or_a_function_of_a_number_is_not_that_number(grade, said):
    assert grade(f"The answer is {said}", "5") == 0


def test_a_solution_without_a_clear_answer_gives_no_score(grade):
    assert grade("4", WORKED.format("4 of 5")) is None
