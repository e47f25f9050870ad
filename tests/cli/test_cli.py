"""The command, called in this process to spare the start-up time. .ci/check-wheel calls the installed one."""

import json
import os
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from lit_rlhf import GRPO, Sampling, UsageError
from lit_rlhf.checkpoints.store import locate
from lit_rlhf.cli.plot import read_run
from tests.cli.common import FIT, logged, run

pytestmark = pytest.mark.usefixtures("folder_with_config")

CONFIGS = Path(__file__).parents[2] / "configs"
DATA = os.environ.get("LIT_RLHF_TEST_DATA")
DATA_FILES = [None]
if DATA:
    DATA_FILES = sorted(path for path in Path(DATA).iterdir() if path.is_file() and path.suffix != ".md")


@pytest.mark.lengthy
def test_fit_resume_validate_predict_plot_and_export_print_no_warning():
    last = ("--config", "run.yaml", "--ckpt_path", "last")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert run(*FIT) is None
        assert run("fit", *last, "--trainer.max_epochs=3") is None
        assert run("validate", *last, "--trainer.limit_val_batches=0") is None
        assert run("predict", *last) is None
        assert run("predict", *last, "--best_of=8", "--output=out/best.jsonl") is None
        assert run("plot", "run") is None
        assert run("export", "run/lightning_logs/version_1/checkpoints/last.ckpt", "tuned") is None
    assert logged(2, "val/reward/mean") == logged(1, "val/reward/mean")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert [row["step"] for row in read_run("run")["run"] if "reward/mean" in row] == [0, 1, 2]

    files = ("run/lightning_logs/version_3/predictions.jsonl", "out/best.jsonl")
    one, best = ([json.loads(line) for line in Path(file).read_text().splitlines()] for file in files)
    assert [record["prompt"] for record in best] == ["x", "y", "z"]
    gains = [b["reward"] - a["reward"] for a, b in zip(one, best, strict=True)]
    assert min(gains) >= 0
    assert max(gains) > 0

    trained = GRPO.load_from_checkpoint("run/lightning_logs/version_1/checkpoints/last.ckpt").policy.model
    exported = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not DATA, reason="set LIT_RLHF_TEST_DATA to a folder of real data files")
@pytest.mark.parametrize("path", DATA_FILES, ids=lambda path: path and path.name)
@pytest.mark.lengthy
def test_real_data_trains_for_a_round(path):
    column = ["--data.prompt_column=0"] if path.suffix == ".tsv" else []
    once = ("--data.val_prompts=null", "--data.overlong=drop", "--trainer.max_epochs=1")
    assert run(*FIT, f"--data.prompts={path}", *column, *once) is None
    (norm,) = logged(0, "optimizer/grad_norm")
    assert norm > 0


def over(**config):
    return ("--config", json.dumps(config))


def of_model(**settings):
    return over(model={"init_args": settings})


BAD_REWARD = {"class_path": "lit_rlhf.rewards.Reward", "init_args": {"fn": "tests.runs.never_ties", "timeout": -1}}
BAD_CALLBACK = {"class_path": "lit_rlhf.callbacks.ShowSamples", "init_args": {"shown": 0}}
MISTAKES = [
    (of_model(lrr=1), "There is no option `model.lrr`. Did you mean `lr`?"),
    (of_model(packing=True), "There is no option `model.packing`. Leave it out: every micro-batch is packed."),
    (("--model.per_device_train_batch_size=2",), "The data module sets the size of a step"),
    (of_model(lora={"task_type": "CAUSAL_LM"}), "Leave it out: it follows from the module."),
    (("--model.sampling.temprature=1",), "no option `model.sampling.temprature`. Did you mean `temperature`?"),
    (over(trainer={"max_epoch": 1}), "no option `trainer.max_epoch`. Did you mean `trainer.max_epochs`?"),
    (of_model(lr="fast"), "`model.lr`: Expected a float. Got value: fast"),
    (of_model(sampling={"top_p": 2}), "`top_p` must be a number above 0 and at most 1"),
    (of_model(reward=[BAD_REWARD]), "`timeout` must be a number above 0"),
    (over(trainer={"callbacks": [BAD_CALLBACK]}), "`shown` must be a whole number"),
    (of_model(policy="./no/such/model"), "`policy`: cannot load './no/such/model'"),
    (over(model={"class_path": "lit_rlhf.GRPOO"}), "no attribute 'GRPOO'"),
    (over(optimizer={"class_path": "torch.optim.SGD"}), "move it to `model.init_args.optimizer`"),
    (("--trainer.strategy=dpp",), "invalid strategy name"),
    (("--trainer.max_steps=-5",), "`max_steps` must be a non-negative integer"),  # a MisconfigurationException
    (("--ckpt_path=missing.ckpt",), "There is no checkpoint at missing.ckpt."),
    (("--config", "quikstart"), "Did you mean `quickstart`?"),
    (("--config", "model: [1"), "not valid YAML"),
]


@pytest.mark.parametrize(("arguments", "expected"), MISTAKES, ids=[expected for _, expected in MISTAKES])
@pytest.mark.lengthy
def test_a_mistake_is_one_line(arguments, expected):
    message = run(*FIT, *arguments)
    assert message.startswith("lit-rlhf: error: ")
    assert expected in message
    assert "\n" not in message
    assert "Union" not in message


def test_a_bug_in_a_users_code_keeps_its_traceback():
    Path("my_callbacks.py").write_text(
        "import lightning\nclass Broken(lightning.Callback):\n    def on_train_start(self, *_):\n        1 / 0\n"
    )
    with pytest.raises(ZeroDivisionError):
        run(*FIT, "--trainer.callbacks+=my_callbacks.Broken")


def test_shipped_configs_are_listed_and_printed(capsys):
    run("configs")
    listed = {line.split()[0] + ".yaml" for line in capsys.readouterr().out.splitlines()}
    assert listed == {path.relative_to(CONFIGS).as_posix() for path in CONFIGS.rglob("*.yaml")}
    run("configs", "quickstart")
    assert capsys.readouterr().out == (CONFIGS / "quickstart.yaml").read_text()


@pytest.mark.parametrize("names", [["quickstart", "variants/dapo"], ["ppo_lora"]], ids="+".join)
def test_a_printed_config_prints_itself(capsys, names):
    assert run("fit", *(f"--config={name}" for name in names), "--print_config") is None
    printed = capsys.readouterr().out
    Path("printed.yaml").write_text(printed)
    assert run("fit", "--config=printed.yaml", "--print_config") is None
    assert capsys.readouterr().out == printed
    assert "default_root_dir: runs/" in printed


@pytest.mark.parametrize(
    "arguments",
    [f"{command} --help" for command in ("predict", "export", "new-model", "plot", "configs")]
    + [f"fit --model.help {name}" for name in ("GRPO", "PPO", "SFT", "RewardModeling", "DPO")]
    + [f"fit --data.help {name}" for name in ("ExperienceDataModule", "ExampleDataModule")],
)
def test_help_explains_every_option(capsys, monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "1000")
    assert run(*arguments.split()) is None
    page = capsys.readouterr().out
    entries = re.findall(r"(?m)^  (\S.*?)(?:\n? {2,}(.*))?$", page.partition("\n\n")[2])
    assert len(entries) > 1
    assert "torch.nn.Linear" not in page
    assert [name for name, text in entries if not text or text.startswith("(")] == []


def write_log(version, steps, name="reward/mean"):
    path = Path(f"run/lightning_logs/version_{version}/metrics.csv")
    path.parent.mkdir(parents=True)
    path.write_text(f"{name},step,epoch\n" + "".join(f"{version},{step},0\n" for step in steps))


def test_plot_joins_a_resumed_run_and_keeps_a_new_one_apart():
    write_log(2, range(4))  # killed two steps after its checkpoint
    write_log(9, [0], "val/reward/mean")
    write_log(10, range(2, 5))
    write_log(11, range(2))
    curves = {Path(label).name: [row["reward/mean"] for row in rows] for label, rows in read_run("run").items()}
    assert curves == {"version_2": [2, 2, 10, 10, 10], "version_11": [11, 11]}


def test_plot_keeps_apart_a_new_run_with_longer_rounds():
    write_log(0, [0], "completion/length")
    write_log(1, [3], "completion/length")
    assert len(read_run("run")) == 2


@pytest.mark.parametrize(
    ("logged_metrics", "titles", "axis", "places"),
    [
        ("completion/length,reward/b,reward/$a$", ["reward/mean", r"reward/\$a\$", "reward/b"], "round", [1, 2]),
        ("completion/length,reward/b,reward/b/failed", ["reward/mean"], "round", [1, 2]),
        ("loss/mean,reward/chosen,reward/rejected", ["reward/mean"], "optimizer step", [4, 8]),
    ],
)
def test_plot_draws_each_of_several_rewards_by_round(monkeypatch, logged_metrics, titles, axis, places):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    Path("metrics.csv").write_text(f"epoch,step,reward/mean,reward/std,{logged_metrics}\n0,3,1,1,1,1,1\n1,7,2,2,2,2,2")
    assert run("plot", "metrics.csv") is None
    *rewards, last = figures[0].axes
    assert [axes.get_title() for axes in rewards] == titles
    assert (last.get_xlabel(), list(last.lines[0].get_xdata())) == (axis, places)


def test_plot_draws_a_log_without_epochs_by_step(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    Path("metrics.csv").write_text("step,completion/length\n3,1\n7,2")
    assert run("plot", "metrics.csv") is None
    (axes,) = figures[0].axes
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == ("optimizer step", [4, 8])


def test_plot_names_what_it_cannot_draw():
    assert "There is no run at run" in run("plot", "run")
    write_log(0, range(2))
    assert "No run logged nope. Give `--metrics` from: reward/mean." in run("plot", "run", "--metrics", "nope")
    with pytest.raises(UsageError, match="no `step` column"):
        read_run("run.yaml")


@pytest.mark.parametrize("by", ["file", "option"])
@pytest.mark.lengthy
def test_a_data_set_and_a_source_replace_each_other_whole(by, monkeypatch):
    said = []
    monkeypatch.setattr("lit_rlhf.data.prompts.rank_zero_info", said.append)

    def first_prompt(earlier, later):
        for name, value in (("earlier", earlier), ("later", later)):
            Path(f"{name}.yaml").write_text(json.dumps({"data": {"init_args": {"prompts": value}}}))
        override = "--config=later.yaml" if by == "file" else f"--data.prompts={json.dumps(later)}"
        assert run(*FIT, "--config=earlier.yaml", override, "--trainer.max_epochs=1") is None
        return said[-2].rpartition("The first reads ")[2]

    Path("train.txt").write_text("from a file\n")
    task = {"class_path": "lit_rlhf.tasks.Arithmetic", "init_args": {"size": 4}}
    assert "What is" in first_prompt({"path": "org/set", "split": "test", "template": "{prompt}!"}, task)
    assert first_prompt(task | {"init_args": {"split": "train"}}, {"path": "train.txt"}) == "'from a file'"


def test_overlays_change_part_of_val_sampling():
    greedy = {"model": {"init_args": {"val_sampling": {"temperature": 0}}}}
    assert run(*FIT, "--config", json.dumps(greedy), "--model.val_sampling.top_k=3") is None
    loaded = GRPO.load_from_checkpoint("run/lightning_logs/version_0/checkpoints/last.ckpt")
    assert loaded.val_sampling == Sampling(max_new_tokens=4, temperature=0, top_k=3)


def test_a_rerun_into_one_folder_keeps_the_first_runs_checkpoint_and_config():
    unlogged = (*FIT, "--trainer.logger=false")
    assert run(*unlogged) is None
    first = Path("run/config.yaml").read_text()
    assert run(*unlogged, "--model.lr=0.5") is None
    assert Path("run/earlier/unknown/config.yaml").read_text() == first != Path("run/config.yaml").read_text()
    assert len(list(Path("run/checkpoints").rglob("last.ckpt"))) == 2
    edited = Path("run/config.yaml").read_text() + "# mine\n"
    Path("run/config.yaml").write_text(edited)
    assert run("fit", "--config=run/config.yaml", "--ckpt_path=last") is None
    assert Path("run/config.yaml").read_text() == edited


def test_test_takes_the_best_checkpoint_or_says_that_there_is_none():
    tested = ("test", "--config=run.yaml", "--data.test_prompts=[x]", "--ckpt_path=best")
    assert "There is no best checkpoint" in run(*tested)
    best = "{class_path: ModelCheckpoint, init_args: {monitor: val/reward/mean, mode: max}}"
    assert run(*FIT, f"--trainer.callbacks=[{best}]") is None
    assert run(*tested) is None
    assert len(logged(1, "test/reward/mean")) == 1


def crash_in_round_four(completion_ids, trainer_state):
    if trainer_state.global_step == 3:
        raise UsageError("crashed")
    return [-trainer_state.global_step + ids[0] / 1000 for ids in completion_ids]


@pytest.mark.parametrize(
    "option",
    [
        "--trainer.check_val_every_n_epoch=5",
        "--trainer.callbacks=[{class_path: ModelCheckpoint, "
        "init_args: {monitor: reward/mean, mode: max, save_last: true}}]",
    ],
)
def test_a_crash_costs_no_finished_round(option):
    crashing = ("--model.reward=tests.cli.test_cli.crash_in_round_four", "--data.val_prompts=null")
    assert "crashed" in run(*FIT, *crashing, "--trainer.max_epochs=9", option)
    assert torch.load(locate(Path("run")))["global_step"] == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trainer:\n  max_epochs: 1\ndata: {}\ntrainer:\n  devices: 1\n", "has `trainer` twice, in lines 1 and 4"),
        ("trainer:\n  callbacks:\n  - {class_path: a, class_path: b}\n", "has `class_path` twice"),
        ("# nothing yet\n", "other.yaml is empty"),
    ],
)
def test_a_config_that_yaml_would_misread_is_refused(text, cause):
    Path("other.yaml").write_text(text)
    assert cause in run(*FIT, "--config", "other.yaml")


def test_spawning_is_refused_with_the_way_out():
    assert "Use `ddp`" in run(*FIT, "--trainer.strategy", "ddp_spawn")


def test_predictions_and_new_models_destroy_nothing(model):
    Path("out.jsonl").write_text("earlier work")
    assert run("predict", "--config", "run.yaml", "--output", "out.jsonl") is None
    assert Path("earlier/unknown/out.jsonl").read_text() == "earlier work"
    assert "completion" in Path("out.jsonl").read_text()
    assert run("new-model", "new") is None
    assert run("new-model", "new") is None
    weights = Path("new/model.safetensors").read_bytes()
    assert "holds another model already" in run("new-model", "new", "--seed", "1")
    assert Path("new/model.safetensors").read_bytes() == weights


def test_scoring_without_a_checkpoint_says_which_weights_it_scores(caplog):
    run(*FIT)
    with caplog.at_level("INFO", logger="lightning.pytorch"):
        run("validate", "--config", "run.yaml")
    assert re.search("scores `policy` as it was loaded. To score the run in .*last.ckpt", caplog.text)
