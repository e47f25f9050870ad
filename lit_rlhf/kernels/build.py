"""Compiles the CPU kernels once for this processor, and keeps the library among torch's extensions."""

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
_TIMEOUT_SECONDS = 300
_CHECKSUM_BYTES = 32


@functools.cache
def library() -> ctypes.CDLL | None:
    """Return the compiled kernels, or None if they are switched off or cannot be built.

    They are only built on Linux. Elsewhere they would load a second OpenMP runtime beside torch's.
    """
    if sys.platform != "linux" or os.environ.get("LIT_RLHF_KERNELS") == "0":
        return None
    try:
        compiler = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS]
        try:
            return _load(compiler, _cache_folder())
        except OSError:  # The cache folder cannot be written.
            with tempfile.TemporaryDirectory() as folder:
                return _load(compiler, Path(folder))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        message = getattr(error, "stderr", None) or str(error)
        cause = " ".join(message.split())[:200]
        rank_zero_info(f"The CPU kernels need g++, so torch's slower operations take their place: {cause}")
        return None


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    extensions = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(cache, "torch_extensions")
    return Path(extensions, "lit_rlhf")


def _load(compiler: list[str], folder: Path) -> ctypes.CDLL:
    """Load the library for these sources, this compiler and this processor. Compile it if `folder` lacks it."""
    # The predefined macros name the compiler and the processor's instruction sets.
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    if "__clang__" in macros:
        raise subprocess.SubprocessError("`CXX` is clang, whose OpenMP is not torch's")
    sources = sorted(_SOURCES.glob("*.cpp"))
    headers = sorted(_SOURCES.glob("*.h"))
    texts = [path.read_text(encoding="utf-8") for path in sources + headers]
    build_inputs = "\n".join([*compiler, *sorted(macros.splitlines()), *texts])
    digest = hashlib.sha256(build_inputs.encode()).hexdigest()
    path = folder.absolute() / f"kernels-{digest[:16]}.so"
    if not _is_intact(path):
        _compile(compiler, sources, path)
    return ctypes.CDLL(str(path))


def _compile(compiler: list[str], sources: list[Path], target: Path) -> None:
    """Compile the library, append its checksum, and move it to `target` in one step.

    Ranks may safely race here. There is no lock, so a killed process cannot leave one behind.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        output = f"{scratch}/kernels.so"
        _run([*compiler, "-shared", *map(str, sources), "-o", output])
        with open(output, "r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())  # The loader ignores whatever follows the library.
        os.replace(output, target)


def _is_intact(path: Path) -> bool:
    """Return whether the library exists and matches its checksum. Loading a truncated one would kill the process."""
    if not path.exists():
        return False
    content = path.read_bytes()
    return content[-_CHECKSUM_BYTES:] == hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest()


def _run(command: list[str]) -> str:
    done = subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
    )
    return done.stdout
