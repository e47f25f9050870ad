"""Compiles the kernels for this very processor, once, and keeps the result among torch's extensions."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")
_SECONDS = 300


@functools.cache
def library() -> ctypes.CDLL | None:
    """None where there are no kernels. Elsewhere than on Linux, they would bring a second OpenMP beside torch's."""
    if sys.platform != "linux" or os.environ.get("LIT_RLHF_KERNELS") == "0":
        return None
    try:
        compiler = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS]
        try:
            return _load(compiler, _cache_folder())
        except OSError:  # a home that cannot be written
            with tempfile.TemporaryDirectory() as folder:
                return _load(compiler, Path(folder))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = " ".join((getattr(error, "stderr", None) or str(error)).split())[:200]
        rank_zero_info(f"The CPU kernels need g++, so torch's slower operations take their place: {cause}")
        return None


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(cache, "torch_extensions"), "lit_rlhf")


def _load(compiler: list[str], folder: Path) -> ctypes.CDLL:
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])  # they name the compiler and the instruction sets
    if "__clang__" in macros:
        raise subprocess.SubprocessError("`CXX` is clang, whose OpenMP is not torch's")
    sources = sorted(_SOURCES.glob("*.cpp"))
    texts = [path.read_text(encoding="utf-8") for path in (*sources, *sorted(_SOURCES.glob("*.h")))]
    digest = hashlib.sha256("\n".join([*compiler, *sorted(macros.splitlines()), *texts]).encode()).hexdigest()
    built = folder.absolute() / f"kernels-{digest[:16]}.so"
    if not _is_whole(built):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # no lock: ranks may race, and a kill leaves none
            _run([*compiler, "-shared", *map(str, sources), "-o", f"{scratch}/kernels.so"])
            with open(f"{scratch}/kernels.so", "r+b") as file:
                file.write(hashlib.sha256(file.read()).digest())  # the loader ignores what follows the library
            os.replace(f"{scratch}/kernels.so", built)
    return ctypes.CDLL(str(built))


def _is_whole(library: Path) -> bool:
    """Loading a truncated library raises nothing: it kills the process."""
    content = library.read_bytes() if library.exists() else b""
    return content[-32:] == hashlib.sha256(content[:-32]).digest()


def _run(command: list[str]) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace", timeout=_SECONDS
    ).stdout
