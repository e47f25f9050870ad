import importlib.util
import pickle
import sys

import pytest

from lit_rlhf._patches.imports import import_file, importable, keep_importable


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("users_file", None)


def test_a_folder_is_importable_for_a_while_or_for_good_and_shadows_nothing(tmp_path):
    (tmp_path / "users_file.py").touch()
    (tmp_path / "this.py").touch()
    with importable(tmp_path):
        assert importlib.util.find_spec("users_file")
    assert not importlib.util.find_spec("users_file")
    keep_importable(tmp_path)
    assert importlib.util.find_spec("users_file")
    assert importlib.util.find_spec("this").origin != str(tmp_path / "this.py")


def test_a_file_runs_once_unless_it_failed_and_its_classes_can_be_pickled(tmp_path):
    file = tmp_path / "some-file.py"
    file.write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        import_file(file, "users_file")
    file.write_text("class Thing: ...")
    kind = import_file(file, "users_file").Thing
    assert pickle.loads(pickle.dumps(kind)) is import_file(file, "users_file").Thing
