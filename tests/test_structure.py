"""What the import contracts and ruff cannot check."""

import ast
from pathlib import Path

import lightning as L
import pytest

import lit_rlhf
from lit_rlhf import DPO, GRPO, KTO, PPO, SFT, Distillation, OnlineDPO, RewardModeling, callbacks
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
