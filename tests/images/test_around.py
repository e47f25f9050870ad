"""Rewards, tools, tables, the command and other samplers."""

import base64
import io
import json
import re
import string
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import yaml
from lightning.pytorch.loggers import WandbLogger

from lit_rlhf import GRPO, SFT, Environment, ExampleDataModule, Experience, Sampling, Step, UsageError, VLLMSampler
from lit_rlhf.chat.conversation import with_placeholders
from lit_rlhf.core.concurrency import wait_for
from lit_rlhf.environments.session import Session, ToolRunner
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.fallback import LOOPS
from tests.cli.common import run
from tests.environments.common import END, LOOK_UP, play, says
from tests.images.common import (
    EXACT,
    ROWS,
    make_processor,
    make_vlm,
    picture,
    question,
    stock_inputs,
    stock_logprobs,
)
from tests.processes.jobs import SaveEachStep
from tests.runs import fit, make_data, make_module, make_trainer


def test_a_reward_that_names_them_gets_each_completions_images(vlm):
    seen = {}

    def looks(images, number, prompts):
        seen.update(zip(number, zip(images, prompts, strict=True), strict=True))
        return [len(each) for each in images]

    fit(make_module(GRPO, vlm("gemma3"), looks), make_data(ROWS, prompts_per_round=4))
    assert seen[1][0] == [] and seen[2][0] == [picture(1, (16, 32)), picture(2, (32, 32))]
    assert seen[2][1] == [{"role": "user", "content": "a <image> or <image> which"}]


def test_a_groups_image_is_decoded_once_for_all_rewards_and_completions(vlm):
    seen = []

    def looks(images):
        seen.extend(image for (image,) in images)
        return [0] * len(images)

    rows = datasets.Dataset.from_list([{"prompt": "a", "image": picture(0)}])
    fit(make_module(GRPO, vlm("gemma3"), [looks, looks]), make_data(rows, prompts_per_round=1))
    assert len({id(image) for image in seen}) == len(seen) > 2
    assert len({id(image.im) for image in seen}) == 1  # They all share one buffer of pixels.


def test_each_reward_and_completion_has_images_of_its_own(vlm):
    widths, others = [], []

    def shrinks(images, image):
        for each in (*(first for first, *_ in images), *image):
            widths.append(each.width)
            each.thumbnail((4, 4))
        return [0] * len(images)

    def any_keyword(**keywords):
        others.append(keywords.get("images"))
        return [0] * len(keywords["prompts"])

    rows = datasets.Dataset.from_list([{"prompt": "a", "image": picture(0)}])
    fit(make_module(GRPO, vlm("gemma3"), [shrinks, any_keyword, shrinks]), make_data(rows))
    assert set(widths) == {24} and others == [None]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (picture(0), "<image>"),
        ([picture(0), 3, " and ", {"type": "image", "image": picture(1)}], "<image>3 and <image>"),
        ({"shot": picture(0), "clicks": 2}, "shot: <image>\nclicks: 2\n"),
        ([{"type": "image", "path": "a.png"}], "[{'type': 'image', 'path': 'a.png'}]"),
        ([1, 2], "[1, 2]"),
    ],
)
def test_what_a_tool_may_return(value, text):
    def show():
        """Shows."""
        return value

    tasks = Tasks(tools=[show])
    session = Session(tasks.by_name[""], None, ToolRunner(tasks))
    (result,) = wait_for(session.answer([{"name": "show", "arguments": {}}], ["show"]))
    assert with_placeholders(result.text) == text


def test_generate_takes_an_image_after_a_run_on_text():
    (model, processor), greedy = talkative("qwen2_5_vl", stops=-30), Sampling(max_new_tokens=5, temperature=0)
    module = SFT(model, tokenizer=processor.tokenizer, vision={"processor": processor})
    fit(module, ExampleDataModule([{"question": "a", "completion": "b"}]))
    (text,) = module.generate([{"prompt": "what", "image": picture(0)}], sampling=greedy)
    inputs = stock_inputs(processor, [question(picture(0), "what")])
    expected = module.policy.model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, -5:]
    assert text == module.tokenizer.decode(expected, skip_special_tokens=True) != ""


class Slides(Environment):
    """Each episode opens with an image of its own, and draws on one canvas."""

    made = 0

    def reset(self):
        Slides.made += 1
        self.shown = [picture(Slides.made % 2, (16, 16))]
        self.canvas = self.shown[0].copy()
        return [self.canvas, "look"]

    def step(self, message):
        self.shown.append(picture(len(self.shown) + 5, (16, 16)))
        self.canvas.paste(self.shown[-1])
        return Step([{"type": "text", "text": "now"}, {"type": "image", "image": self.canvas}], reward=len(message))


def talkative(family, stops=3):
    """It soon ends its turn, and samples no token of an image."""
    processor = make_processor(family)
    model = make_vlm(family, processor)
    bias = torch.zeros(len(processor.tokenizer))
    bias[0], bias[len(processor.tokenizer) - len(processor.tokenizer.get_added_vocab()) + 3 :] = stops, -30
    model.get_output_embeddings().bias = torch.nn.Parameter(bias)
    return model, processor


@pytest.mark.parametrize("path", ["engine", "small cache", "fallback"])
@pytest.mark.parametrize("family", EXACT)
@pytest.mark.lengthy
def test_an_environments_images_reach_sampler_and_learner_as_they_would_the_stock_model(family, path):
    (model, processor), instances = talkative(family), []

    def keep(environments):
        instances.extend(environments)
        return [0.0] * len(environments)

    options = {"environment_factory": Slides, "max_turns": 3, "sampling": Sampling(max_new_tokens=150), "kl_coef": 0}
    options |= {"tokenizer": processor.tokenizer, "vision": {"processor": processor}, "fast_path": path != "fallback"}
    module = make_module(GRPO, model, keep, cache_tokens=256 if path == "small cache" else None, **options)
    module.verify_fast_paths()
    assert module.sampler.loop == (LOOPS[0] if path == "fallback" else None)
    data = {"room": None, "tasks": module.tasks, "processor": module.networks.processor}
    groups = module.roll_out(
        make_data().render([{"prompt": "go", "image": picture(9)}], module.tokenizer, **data), key=()
    ).groups
    batch = Experience.from_samples(groups)
    with torch.no_grad():
        trained = module.policy(batch).logprobs.split(batch.lengths.tolist())
    for sample, instance, found in zip(groups[0], instances, trained, strict=True):
        turns = [question(picture(9), "go\n\n", instance.shown[0], "look")]
        for said, shown in zip(sample.turns.messages[:-1:2], instance.shown[1:], strict=False):
            turns += [question(said["content"], role="assistant"), question("now", shown)]
        assert len(turns) == 5 and sample.turns.messages[1]["content"] == "now<image>"
        start, ids = sample.turns.last_start, sample.episode.ids
        # The episode keeps the spaces that a message loses, so only the pixels come from the processor.
        inputs, read = stock_inputs(processor, turns), torch.tensor([sample.prompt.ids + ids[:start]])
        inputs |= {name: (read == model.config.image_token_id).long() for name in inputs if "token_type" in name}
        inputs |= {"input_ids": read, "attention_mask": torch.ones_like(read)}
        expected = stock_logprobs(model, inputs, ids[start:]).detach()
        for logprobs in (torch.tensor(sample.episode.logprobs), found):
            torch.testing.assert_close(logprobs[-len(expected) :], expected, rtol=0, atol=2e-5)


def look_up() -> PIL.Image.Image:
    """Takes a screenshot."""
    return picture(3)


def test_a_run_in_which_a_tool_returns_an_image_resumes_exactly(tmp_path):
    def train(**options):
        processor = make_processor("qwen3_vl", string.printable)
        processor.tokenizer.add_tokens(["<|im_start|>", END], special_tokens=True)
        processor.tokenizer.add_tokens([LOOK_UP])
        model = make_vlm("qwen3_vl", processor)
        model.config.text_config.max_position_embeddings = 2048
        bias = torch.full([len(processor.tokenizer)], -30.0)
        bias[processor.tokenizer.convert_tokens_to_ids([LOOK_UP, END, "a"])] = 0
        model.lm_head.bias = torch.nn.Parameter(bias)

        def counts(images, completions):
            assert [len(each) for each in images] == [sum(t["content"] == "<image>" for t in c) for c in completions]
            return [len(each) for each in images]

        agent = {"tools": [look_up], "sampling": Sampling(max_new_tokens=200), "tokenizer": processor.tokenizer}
        module = make_module(GRPO, model, counts, vision={"processor": processor}, **agent)
        data = make_data(["go"], prompts_per_round=2, epochs_per_round=2, chat_template="chatml_tools")
        return fit(module, data, callbacks=[SaveEachStep(tmp_path)], **options), module.state_dict()

    recorder, weights = train()
    assert recorder.metrics[0]["reward/mean"] > 0 and recorder.metrics[0]["policy/sampler_gap"] < 1e-2
    torch.testing.assert_close(train(ckpt_path=tmp_path / "step-1.ckpt")[1], weights, rtol=0, atol=0)


def test_a_tools_image_for_a_policy_that_cannot_see_is_an_environment_error():
    with pytest.warns(UserWarning, match="no score"):
        assert (
            play(says(LOOK_UP), tools=[look_up]).fault == "look_up: it returned an image, which the policy cannot see."
        )


def test_another_sampler_refuses_images_before_it_is_asked_anything(vlm):
    module = make_module(GRPO, vlm("gemma3"), sampler=VLLMSampler("http://127.0.0.1:9"))
    with pytest.raises(UsageError, match=r"index 0: `sampler` \(VLLMSampler\) cannot be given images"):
        fit(module, make_data(ROWS))


@pytest.mark.slow
def test_wandb_shows_them_in_its_table(vlm, tmp_path, offline_wandb):
    logger = WandbLogger(save_dir=tmp_path)
    fit(make_module(GRPO, vlm("gemma3"), group_size=2), make_data(ROWS, shuffle=False), logger=logger)
    offline_wandb.finish()
    table = json.loads(next(tmp_path.glob("wandb/offline*/files/media/table/samples/*.json")).read_text())
    cells = [row[table["columns"].index("images")] for row in table["data"]]
    assert [len(cell or ()) for cell in cells] == [1, 1, 0, 0, 2, 2]
    (written,) = tmp_path.rglob("samples.jsonl")
    assert json.loads(written.read_text().splitlines()[0])["images"][0].startswith("sha256:")


def test_predictions_are_rows_that_sft_reads_with_their_images(vlm):
    module = make_module(GRPO, vlm("gemma3"))
    (rows,) = make_trainer().predict(module, datamodule=make_data(ROWS))
    rows = [row | {"completion": "a", "truncated": False} for row in json.loads(json.dumps(rows))]
    (learner := SFT(vlm("gemma3"))).build()
    found = ExampleDataModule(rows).first_examples(learner)
    assert [each.image.open() for each in found[2].images[0]] == [picture(1, (16, 32)), picture(2, (32, 32))]


@pytest.mark.lengthy
def test_the_command_trains_previews_checks_and_compares(vlm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    picture(0).save("a.png")
    Path("rows.csv").write_text("question,image\nwhat,a.png\n")
    model = {"policy": vlm("idefics3"), "reward": "tests.runs.never_ties", "sampling": {"max_new_tokens": 4}}
    model["vision"] = {"train": True, "processor_kwargs": {"do_image_splitting": False}}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {
            "class_path": "lit_rlhf.ExperienceDataModule",
            "init_args": {"prompts": "rows.csv", "val_prompts": "rows.csv", "prompts_per_round": 1},
        },
        "trainer": {"max_epochs": 1, "default_root_dir": "run", "accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    for command in (["fit"], ["preview"], ["compare", vlm("idefics3"), "run"]):
        assert run(*command, "--config=run.yaml") is None
    assert "<global-img><image>(x4)<fake_token_around_image>what" in capsys.readouterr().out
    (shown,) = re.findall(r'<img [^>]*src="data:image/png;base64,([^"]+)"', Path("comparison.html").read_text())
    assert PIL.Image.open(io.BytesIO(base64.b64decode(shown))).tobytes() == picture(0).tobytes()
    assert run("check", vlm("idefics3")) is None
    assert "Images: verified" in capsys.readouterr().out
