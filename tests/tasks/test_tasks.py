"""The built-in datasets, rewards, tool and game."""

import collections
import datetime
import math
import re

import pytest

from lit_rlhf import UsageError
from lit_rlhf.tasks import (
    Arithmetic,
    CalculatorDialogues,
    Dates,
    GuessingDialogues,
    GuessingGame,
    GuessingTasks,
    RatedReviews,
    ReviewOpenings,
    calculator,
    exact_match,
    word_reward,
)
from tests.rewards.samples import sample, score, totals

SPLITS = ("train", "validation", "test")


def numbers(text):
    return [int(digits) for digits in re.findall(r"\d+", text)]


def test_review_openings_are_distinct_and_64_are_held_out():
    train, validation, test = (list(ReviewOpenings(split)) for split in SPLITS)
    assert len(validation) == len(test) == 64
    assert len(train) > 200
    assert len({*train, *validation, *test}) == len(train) + 128
    assert all(text and text == text.strip() for text in train + validation + test)


def problems(rows):
    """Return the numbers in each row's prompt, in an order that does not depend on the prompt's."""
    return {tuple(sorted(numbers(str(row["prompt"])))) for row in rows}


def test_a_test_split_has_nothing_that_was_trained_or_tuned_on():
    for task, options in ((Arithmetic, {"largest": 99}), (Dates, {})):
        train, validation, test = (problems(task(split, **options)) for split in SPLITS)
        assert len(test) > 150
        assert not test & train
        assert not test & validation
    with pytest.raises(UsageError, match="only 0 test rows"):
        Arithmetic("test")


def test_rated_reviews_prefer_the_positive_sentence_and_keep_their_splits_apart(tmp_path):
    lines = []
    for word in ("it", "he"):
        for index in range(60):
            label = index % 2
            adjective = ["bad", "good"][label]
            lines.append(f"{word} is {adjective} {index}\t{label}\n")
    path = tmp_path / "rated.tsv"
    path.write_text("".join([*lines, "alone it is\t1\n", lines[0]]))

    all_texts = []
    for split in SPLITS:
        pairs = list(RatedReviews(split, kind="pairs", source=str(path)))
        labelled = list(RatedReviews(split, kind="labelled", source=str(path)))
        demonstrations = list(RatedReviews(split, kind="demonstrations", source=str(path)))
        assert all("good" in row["chosen"] and "bad" in row["rejected"] for row in pairs)
        assert all(row["label"] is ("good" in row["completion"]) for row in labelled)
        assert {"text": pairs[0]["prompt"] + pairs[0]["rejected"]} in demonstrations
        all_texts += [row["text"] for row in demonstrations]
    assert sorted(all_texts) == sorted(line.split("\t")[0] for line in lines)

    path.write_text("fine\t1\nodd\t3\n")
    with pytest.raises(UsageError, match=r"line 2.*0 or 1"):
        RatedReviews(source=str(path))


def test_arithmetic_answers_are_right_and_operands_in_range():
    signs = set()
    for row in Arithmetic(size=200, smallest=3, largest=20, operations="+-*", operands=3, template="{x} {problem}"):
        (message,) = row["prompt"]
        values = numbers(message["content"])
        sign = message["content"].split()[2]
        signs.add(sign)
        results = {"+": sum(values), "-": values[0] - sum(values[1:]), "*": math.prod(values)}
        assert row["answer"] == str(results[sign])
        assert len(values) == 3
        assert all(3 <= value <= 20 for value in values)
    assert signs == set("+-*")


def test_no_validation_sum_is_trained_on_in_any_order_or_with_other_settings():
    train = Arithmetic(smallest=10, largest=99)
    validation = Arithmetic("validation", seed=1, largest=99)
    assert (len({row["prompt"][0]["content"] for row in train}), len(validation)) == (4096, 256)
    assert not problems(train) & problems(validation)


def test_a_small_range_gives_all_its_problems():
    assert sum(len(Arithmetic(split, smallest=0, largest=9)) for split in ("train", "validation")) == 100


@pytest.mark.parametrize("task", [Arithmetic, Dates])
def test_a_seed_fixes_the_rows(task):
    assert list(task(size=9)) == list(task(size=9)) != list(task(size=9, seed=1))


def test_a_date_is_rewritten_as_its_prefix_says():
    for row in Dates(size=60):
        y, m, d = re.fullmatch(r"\w+: (\d{4})年(\d\d)月(\d\d)日=", row["prompt"]).groups()
        prefix = row["prompt"].split(":")[0]
        assert row["answer"] == {"dot": f"{y}.{m}.{d}", "slash": f"{y}/{m}/{d}", "abbr": f"{d}/{m}/{y}"}[prefix]
        assert Dates.FORMATS[row["label"]] == prefix
        assert set(row["prompt"] + row["answer"]) <= set(Dates.ALPHABET)


def read_date(text):
    """Return a rewritten date, and the index of its format."""
    first, month, last = numbers(text)
    if "." in text:
        return datetime.date(first, month, last), 0
    if first > 31:
        return datetime.date(first, month, last), 1
    return datetime.date(last, month, first), 2


def test_demonstrations_keep_the_date_and_ignore_the_prefix():
    pairs = collections.Counter()
    for row in Dates(kind="demonstrations", size=1800):
        date, label = read_date(row["completion"])
        assert date == datetime.date(*numbers(row["prompt"]))
        pairs[row["prompt"][0], label] += 1
    assert len(pairs) == 9
    assert all(150 < count < 250 for count in pairs.values())


def test_labelled_dates_carry_their_format_and_none_is_a_validation_date():
    rows = list(Dates(kind="labelled", size=20_000))
    assert all(read_date(row["text"])[1] == row["label"] for row in rows)
    held_out = {read_date(row["answer"])[0] for row in Dates("validation", size=2000)}
    assert not held_out & {read_date(row["text"])[0] for row in rows}


def test_exact_match_wants_the_answer_and_nothing_else():
    texts = [" 2222.02.22\n", "2222/02/22", "2222.02.222"]
    samples = [sample(text, ground_truth="2222.02.22") for text in texts]
    assert totals(exact_match, [*samples, "x"]) == [1, 0, 0, None]


def test_word_rewards_follow_the_recipe_and_land_on_each_words_last_token():
    (short, long), _ = score(word_reward, ["ab c ab", "a b c d e f g h i j a"])
    assert short.per_token == pytest.approx([0, 0.3, 0, 0.3, 0, 0, -0.2, 0])
    assert long.per_token[::2] == pytest.approx([0.4] * 10 + [0.1])


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (ReviewOpenings, {"split": "dev"}),
        (Dates, {"kind": "pairs"}),
        (Arithmetic, {"size": 10_000}),
        (Arithmetic, {"largest": 5, "smallest": 6}),
        (Arithmetic, {"operations": "/"}),
        (Arithmetic, {"template": "What is it?"}),
    ],
)
def test_a_wrong_setting_is_named(task, settings):
    with pytest.raises(UsageError, match=f"`{next(iter(settings))}`"):
        task(**settings)


def test_the_calculator_takes_two_numbers_and_no_code():
    assert [calculator(text) for text in ("123 * 456", " 7-9 ", "-2+-3")] == [56088, -2, -5]
    for text in ("2 ** 3", "1 + 2 + 3", "__import__('os')", "9" * 101 + "*2", ""):
        with pytest.raises(ValueError, match="two whole numbers"):
            calculator(text)


def test_the_stated_share_of_dialogues_calls_the_calculator_and_repeats_its_answer():
    rows = [row["messages"] for row in CalculatorDialogues(size=50, with_tool=0.4)]
    right = [turns for turns in rows if numbers(turns[-1]["content"]) == [math.prod(numbers(turns[0]["content"]))]]
    assert len(right) == 20
    assert [turns for turns in rows if len(turns) == 4] == right
    for _, asking, reply, _ in right:
        assert str(calculator(**asking["tool_calls"][0]["function"]["arguments"])) == reply["content"]


def test_no_range_of_the_guessing_game_is_in_two_splits_and_training_keeps_to_its_own():
    train, validation, test = (
        {row["low"] for row in GuessingTasks(split)} for split in ("train", "validation", "test")
    )
    assert len(train | validation | test) == len(train) + len(validation) + len(test) == 900
    assert min(len(validation), len(test)) > 30
    assert {numbers(GuessingGame().reset(seed))[0] for seed in range(300)} <= train
    assert {numbers(row["messages"][0]["content"])[0] for row in GuessingDialogues(size=300)} <= train


@pytest.mark.parametrize("secret", range(1000, 1010))
def test_halving_the_range_wins_the_guessing_game_and_a_fifth_guess_is_not_allowed(secret):
    game = GuessingGame()
    low = 1000
    high = 1009
    assert game.reset(0, low, secret) == "Guess 1000 to 1009."
    while True:
        guess = (low + high) // 2
        step = game.step(str(guess))
        if step.done:
            break
        if step.reply == "higher":
            low = guess + 1
        else:
            high = guess - 1
    assert (step.reward, guess) == (1, secret)

    game.reset(0, 1000, secret)
    steps = [game.step(text) for text in ("what", "²", "0", "9999")]
    assert [(step.reply, step.reward, step.done) for step in steps] == [
        ("a number", 0, False),
        ("a number", 0, False),
        ("higher", 0, False),
        ("lower", 0, True),
    ]
