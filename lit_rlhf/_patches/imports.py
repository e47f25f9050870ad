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
    """Let the code inside import modules from a folder."""
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def keep_importable(folder: Path) -> None:
    """Put the folder of code that a config names on the import path, and leave it there.

    That code belongs to a module and not to a run. A reward may import its neighbours whenever it is called, which
    `generate` does after `fit` too.
    """
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def import_file(file: Path, name: str) -> ModuleType:
    """Import a file as the module `name`. Like any import, it runs once and stays in `sys.modules`."""
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look the module up there.
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]
