"""`lit-rlhf compare`: its figures against an independent computation, and its page."""

import re
import statistics
from html.parser import HTMLParser
from pathlib import Path

import pytest

from lit_rlhf import Episode, Prompt, Sample
from lit_rlhf.cli.comparison import Comparison
from lit_rlhf.functional.statistics import paired_difference
from lit_rlhf.metrics import sample_metrics
from lit_rlhf.types import Score
from tests.cli.common import FIT, logged, run

pytestmark = pytest.mark.usefixtures("folder_with_config")

CONFIG = ("--config", "run.yaml")


def figures(output):
    rows = [line.split(maxsplit=1) for line in output.splitlines() if re.match(r"\S+[/@]\S+  ", line)]
    return {name: [float(number) for number in re.findall(r"[-+]?\d+\.\d+", rest)] for name, rest in rows}


@pytest.mark.lengthy
def test_a_checkpoint_its_export_and_the_base_are_compared_as_validate_would_score_them(model, capsys):
    assert run(*FIT, "--model.lr=0.1") is None
    assert run("export", "run", "tuned") is None
    assert run("validate", *CONFIG) is None
    capsys.readouterr()
    assert run("compare", model, "run", "tuned", *CONFIG) is None
    found = figures(capsys.readouterr().out)
    base, trained, exported, *differences = found["reward/mean"]
    assert base == pytest.approx(logged(1, "val/reward/mean")[0], abs=5e-4)
    assert base != trained
    assert trained == exported == pytest.approx(logged(0, "val/reward/mean")[-1], abs=5e-4)
    assert differences[:3] == differences[3:]
    assert differences[0] == pytest.approx(trained - base, abs=2e-3)
    assert {"reward/never_ties", "pass@1", "completion/length"} < found.keys()
    assert Path("comparison.html").read_text().count("<article>") == 3

    assert run("compare", model, model, *CONFIG, "--model.val_group_size=4", "--output=out/same.html") is None
    same = figures(capsys.readouterr().out)
    assert "pass@4" in same
    assert all(row[2:] == [0, 0, 0] for row in same.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "from 2 to 26 models"),
        (["missing.ckpt"], "There is no checkpoint at missing.ckpt"),
        (["./no/such/folder"], "is no checkpoint, export or hub id"),
        (["run.yaml"], "run.yaml is truncated, damaged or no checkpoint"),
        (["run", "--data.val_prompts=null"], "There are no prompts to compare on"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sampled(model, arguments, message):
    assert message in run("compare", *CONFIG, model, *arguments)
    assert not Path("comparison.html").exists()


@pytest.mark.parametrize(("count", "critical"), [(2, 12.706), (5, 2.776), (31, 2.042), (5000, 1.962)])
def test_the_interval_is_students(count, critical):
    first = [index % 3 for index in range(count)]
    second = [index % 5 * 1.5 for index in range(count)]
    differences = [b - a for a, b in zip(first, second, strict=True)]
    expected = statistics.mean(differences), critical * statistics.stdev(differences) / count**0.5
    assert paired_difference([*first, float("nan")], [*second, 1]) == pytest.approx(expected, rel=1e-3)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.is_text = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.is_text = ("class", "text") in attributes

    def handle_data(self, data):
        if self.is_text:
            self.texts.append(data)
        self.is_text = False


def test_the_page_has_the_largest_change_first_and_text_stays_text():
    hostile = '\n  </div><script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} \x1b[31m\ud800'

    def groups(*scored):
        return [
            [
                Sample(
                    prompt=Prompt(ids=[1], text=f"<b>{index}", content=""),
                    episode=Episode(ids=[1]),
                    text=text,
                    score=Score(total=total),
                )
            ]
            for index, (text, total) in enumerate(scored)
        ]

    results = [groups(("a", 0), ("b", 5), ("c", None)), groups(("d", 1), (hostile, 2), ("f", 9))]
    html = Comparison(["<i>one", "two"], results, sample_metrics).as_html()
    page = Page(html.encode().decode())
    shown = hostile.replace("\x1b", "\\x1b").replace("\ud800", "\\ud800")
    assert page.texts == ["<b>1", "b", shown, "<b>0", "a", "d", "<b>2", "c", "f"]
    assert not page.tags & {"script", "img", "i", "link"}
    assert "http" not in html.replace("http-equiv", "")


def down(completions):
    raise ConnectionError("no judge")


def test_a_reward_that_is_down_is_named(model):
    reward = "{class_path: lit_rlhf.rewards.Reward, init_args: {fn: tests.cli.test_compare.down, on_error: skip}}"
    assert "`down` failed on every completion" in run("compare", model, model, *CONFIG, f"--model.reward={reward}")
