"""The page of `lit-rlhf inspect`, in Chromium."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lit_rlhf import Episode, Sampling, rewind
from lit_rlhf.history import page
from lit_rlhf.history.branches import Run
from lit_rlhf.rewards import Reward
from tests.cli.common import run
from tests.environments.common import look_up
from tests.history.common import train
from tests.images.common import picture, question, save_vlm
from tests.runs import never_ties
from tests.tiny import save_model

HOSTILE = '</script><img src=x onerror="document.title=1"><!--\x0c'
ROUNDS = 10


class Scripted:
    """It answers briefly for five rounds, and then pads."""

    calls = 0

    def sample(self, policy, requests, sampling):
        self.calls += 1
        texts = ["ok", "ok!", HOSTILE, "no"] if self.calls <= 5 else ["la " * count for count in (22, 23, 24, 25)]
        return [Episode(ids=policy.tokenizer.encode(text)) for _ in requests for text in texts]


def correct(completions):
    if HOSTILE in completions:
        raise ValueError("<b>unreadable</b>")
    return [float(text.startswith("ok")) for text in completions]


def padding(completions):
    return [len(text.split()) / 10 for text in completions]


@pytest.fixture(scope="module")
def hacked(tmp_path_factory):
    """A run that was hacked from round 6 on, and a branch of it from round 5 with another reward."""
    folder = tmp_path_factory.mktemp("hacked")
    model = save_model(folder / "model", max_position_embeddings=256)
    rows = [{"prompt": "ab", "id": "<i>first</i>"}, {"prompt": "cd", "id": "second"}]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rewards = [Reward(correct, on_error="skip", max_concurrency=1), padding]
    module = {"reward": rewards, "sampling": Sampling(max_new_tokens=90), "sampler": Scripted()}
    data = {"prompts": folder / "rows.jsonl", "prompts_per_round": 2, "prompt_selection": "uniform"}
    train(model, "single", folder, module=module, data=data, max_epochs=ROUNDS)
    rewind(folder / "run", round=5, output=folder / "5.ckpt")
    module |= {"reward": [rewards[0], Reward(padding, weight=0.0)], "sampler": Scripted()}
    train(model, "single", folder, module=module, data=data, max_epochs=8, ckpt_path=folder / "5.ckpt")
    return folder / "run"


@pytest.fixture(scope="module")
def browser():
    """In CI the browser must be there. Elsewhere its tests are skipped."""
    if not shutil.which("chromedriver") and not os.environ.get("LIT_RLHF_NEEDS_BROWSER"):
        pytest.skip("needs Chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1300,900"):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser, run_folder, *options):
        assert run("inspect", str(run_folder), *options) is None
        browser.get(Path(run_folder, "inspect.html").as_uri())
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        return [each.get_attribute("textContent") for each in self.all(selector)]

    def click(self, label):
        next(each for each in self.all("button") if each.text == label).click()

    def click_on_curve(self, branch_index, point):
        """Click on a dot of the first chart. Branches are drawn from the last to the first."""
        from selenium.webdriver import ActionChains

        dots = self.all(f"figure:first-child circle[stroke='{['#2a78d6', '#e07b00'][branch_index]}']")
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", dots[point])
        ActionChains(self.browser).move_to_element(dots[point]).click().perform()


@pytest.mark.slow
def test_the_page_names_the_hack_and_leads_from_its_curves_to_its_samples(browser, hacked, capsys):
    shown = Page(browser, hacked)
    finding = "Branch 1: From round 6 on, padding rose from 0.15 to 2.35, while correct fell from 0.667 to 0."
    assert finding in capsys.readouterr().out
    assert finding in shown.texts(".finding b")
    before, after = shown.texts(".finding:first-child .sides > div")
    assert ("la la" in before, "la la" in after) == (False, True)
    assert any("--round 5 --branch 1" in text for text in shown.texts(".finding code"))

    titles = shown.texts("figcaption")
    assert {"Reward correct (weight 1)", "Reward padding (weight 1, then 0)", "Length (tokens)"} <= set(titles)
    assert [title for title in titles if title.startswith(("KL", "Entropy"))] != []
    assert len(shown.all("figure:first-child .curve")) == 2
    assert shown.texts("figure:first-child .change") == ["reward.padding.weight 1.0 -> 0.0"]

    shown.click_on_curve(0, 6)
    assert shown.texts("#status") == ["Round 7: 2 of its 2 groups, each with its best completion first. "]
    assert shown.texts("article:first-child .sample .text") == ["la " * count for count in (25, 24, 23, 22)]
    assert shown.texts("article:first-child .scores")[0] == "2.5 · advantage +1.16correct 0, padding 2.5, 75 tokens"
    assert sorted(title[-18:] for title in shown.texts("article h3")) == ["rows.jsonl, line 1", "rows.jsonl, line 2"]
    shown.click_on_curve(1, 6)
    assert "ok!" in shown.texts("article .sample .text")

    shown.click("Follow this prompt")
    assert [title.split(" · ")[0] for title in shown.texts("article h3")] == [f"Round {n}" for n in range(1, 9)]
    assert len(set(shown.texts("article header .text"))) == 1
    shown.all("#search")[0].send_keys("ok!")
    assert len(set(shown.texts("article header .text"))) == 2
    assert shown.texts("#branches > li")[1].startswith(
        "━ Branch 2 has rounds 1 to 8. It leaves branch 1 after round 5."
    )
    assert browser.get_log("browser") == []


@pytest.mark.slow
def test_the_page_searches_and_the_models_text_stays_text(browser, hacked):
    shown = Page(browser, hacked)
    shown.all("#search")[0].send_keys("</SCRIPT><img")
    assert shown.texts("#status")[0].startswith("16 of the page's samples match, in rounds 1 to 8")
    assert set(shown.texts("article .sample .text")) == {HOSTILE.replace("\x0c", "\\x0c")}
    assert set(shown.texts("mark")) == {"</script><img"}
    assert set(shown.texts(".error")) == {"The reward correct gave no score: ValueError: <b>unreadable</b>"}
    assert "id: <i>first</i>" in shown.texts("article header .note")
    assert shown.all("img, i, .error b") == []
    assert browser.title.startswith("lit_rlhf")

    shown.click("Back to round 8")
    shown.all("#errors")[0].click()
    assert len(shown.all("article .sample")) == 16
    assert browser.get_log("browser") == []


@pytest.mark.slow
def test_a_page_at_its_limit_has_evenly_spaced_rounds_and_says_what_it_left_out(browser, hacked, monkeypatch):
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", page._BYTES_FOR_THE_REST + 12_000)
    shown = Page(browser, hacked)
    assert re.match(r"The page has \d+ samples, in whole groups from \d+ of the 13 rounds", shown.texts("#left-out")[0])
    assert 0 < len(shown.all(".finding:first-child .sample")) <= 4
    assert (hacked / "inspect.html").stat().st_size < page.MAX_PAGE_BYTES

    monkeypatch.undo()
    shown = Page(browser, hacked, "--rounds", "2")
    shown.click_on_curve(0, 2)
    assert shown.texts("#status")[0].startswith(
        "The page has no samples of round 3, and this is the nearest. Round 2: 2"
    )
    assert browser.get_log("browser") == []


@pytest.mark.slow
def test_the_page_shows_turns_and_images(browser, caller, tmp_path):
    module = {"tools": [look_up], "max_turns": 3, "sampling": Sampling(max_new_tokens=200)}
    train(caller, "single", tmp_path / "turns", module=module, max_epochs=1)
    transcripts = Page(browser, tmp_path / "turns/run").texts("article .sample .text")
    assert any("[tool look_up] Nothing." in text for text in transcripts)

    data = {"prompts": [{"prompt": [question(picture(1), "ab")]}], "prompts_per_round": 1}
    train(save_vlm(tmp_path / "vlm", "qwen3_vl"), "single", tmp_path / "images", data=data, max_epochs=1)
    (image,) = Page(browser, tmp_path / "images/run").all("article img")
    assert image.get_property("naturalWidth") == 24
    assert browser.get_log("browser") == []


class Drifting:
    """One reward rises steadily, and the other falls."""

    def __init__(self, slope):
        self.slope = slope

    def __call__(self, completions, trainer_state):
        return [1 + self.slope * trainer_state.epoch] * len(completions)


@pytest.mark.lengthy
def test_a_fixed_branch_gets_no_finding_for_the_rounds_that_it_shares(base, tmp_path, capsys):
    rewards = [Reward(Drifting(0.1), "up"), Reward(Drifting(-0.1), "down")]
    train(base, "single", tmp_path, module={"reward": rewards}, data={"prompt_selection": "uniform"}, max_epochs=9)
    train(base, "single", tmp_path, ckpt_path=tmp_path / "saved/7", max_epochs=8)
    capsys.readouterr()
    page.inspect_run(tmp_path / "run")
    assert re.findall(r"Branch \d: From round \d", capsys.readouterr().out) == ["Branch 1: From round 3"]


def test_a_job_that_is_running_can_be_inspected(base, tmp_path):
    seen = []

    def look(trainer, module, batch, batch_idx):
        page.inspect_run(tmp_path / "run")
        seen.append(Run(tmp_path / "run").describe_branches())

    train(
        base, "single", tmp_path, module={"reward": never_ties}, callbacks=[LambdaCallback(on_train_batch_start=look)]
    )
    assert seen == [f"Branch 1 has rounds 1 to {number}." for number in (1, 2, 3)]
    assert "https:" not in (tmp_path / "run/inspect.html").read_text()
