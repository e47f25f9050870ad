"""Changes to `sys.path` and `sys.modules`, so that a config can name the user's own code.

A console script lacks the working folder on its path. Folders are added last, so that they shadow nothing.
"""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def keep_importable(folder: Path) -> None:
    """For good, since a reward may import inside its function."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def import_file(file: Path, name: str) -> ModuleType:
    """Runs the file once, as the module `name`."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look the module up
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
