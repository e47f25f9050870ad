"""What the import contracts and ruff cannot check."""

import ast
import inspect
import re
import sys
import threading
from pathlib import Path

import lightning as L
import pytest

import lit_rlhf
from lit_rlhf import DPO, GRPO, KTO, PPO, SFT, Distillation, OnlineDPO, RewardModeling, Sampling, callbacks
from tests.environments.common import look_up, turn_count
from tests.processes.launch import launch
from tests.runs import make_data, make_module, make_trainer

SOURCE, TESTS = Path(lit_rlhf.__file__).parent, Path(__file__).parent


@pytest.mark.parametrize("kind", [GRPO, PPO, SFT, RewardModeling, DPO, KTO, OnlineDPO, Distillation])
def test_at_most_three_classes_stand_between_an_algorithm_and_lightning(kind):
    assert len(kind.__mro__[1 : kind.__mro__.index(L.LightningModule)]) <= 3


def test_a_module_installs_one_callback_beside_those_that_users_can_replace():
    trainer = make_trainer()
    trainer.fit(make_module(), datamodule=make_data())
    installed = [type(each).__name__ for each in trainer.callbacks]
    assert [name for name in installed if name not in callbacks.__all__] == ["Runtime"]


def test_few_parameters_are_any():
    nodes = [node for file in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    types = [ast.unparse(node.annotation) for node in nodes if isinstance(node, ast.arg) and node.annotation]
    assert sum("Any" in each.split(" | ") for each in types) / len(types) <= 0.03


def test_every_folder_and_every_patch_has_its_tests():
    folders = [file.parent.relative_to(SOURCE) for file in SOURCE.rglob("__init__.py")]
    assert [folder for folder in folders if not any((TESTS / folder).glob("test_*.py"))] == []
    patches = [file.name for file in (SOURCE / "_patches").glob("[!_]*.py")]
    assert [name for name in patches if not (TESTS / "_patches" / f"test_{name}").exists()] == []


class FilesOfTheSecondRound(L.Callback):
    """Records the files of the package whose functions are called in the second round, on any thread."""

    def __init__(self):
        self.files = set()
        self.is_recording = False

    def on_train_epoch_start(self, trainer, pl_module):
        self.is_recording = trainer.current_epoch == 1

    def profile(self, frame, event, argument):
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        if self.is_recording and event == "call" and is_function and code.co_filename.startswith(str(SOURCE)):
            self.files.add(Path(code.co_filename).relative_to(SOURCE).as_posix())


def files_of_a_round_with_a_tool(policy, folder):
    recorder = FilesOfTheSecondRound()
    threading.setprofile(recorder.profile)  # It reaches only new threads, so this needs a process of its own.
    sys.setprofile(recorder.profile)
    module = GRPO(policy, turn_count, tools=[look_up], group_size=4, sampling=Sampling(max_new_tokens=200), seed=0)
    trainer = L.Trainer(
        max_epochs=3, default_root_dir=folder, callbacks=[recorder], enable_checkpointing=False, accelerator="cpu"
    )
    trainer.fit(module, datamodule=lit_rlhf.ExperienceDataModule(["a", "b", "c"], prompts_per_round=2))
    return recorder.files


@pytest.mark.slow
def test_a_round_with_a_tool_runs_code_in_few_files_and_the_manuals_reading_order_is_among_them(caller, tmp_path):
    files = launch(files_of_a_round_with_a_tool, 1, caller, tmp_path)
    assert len(files) <= 70
    page = (TESTS.parent / "docs" / "architecture.md").read_text("utf-8")
    reading_order = re.findall(r"(?m)^\| \d+ \| `(\S+\.py)`", page)
    assert len(reading_order) == 12
    assert set(reading_order) <= files


def test_every_file_that_the_architecture_page_names_exists():
    page = (TESTS.parent / "docs" / "architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", page.partition("## Checks")[0])
    assert len(paths) > 30
    assert [path for path in paths if not (SOURCE / path).exists() and not (TESTS.parent / path).exists()] == []
