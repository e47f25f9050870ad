"""Finds damage inside a checkpoint.

`torch.save` writes a zip archive, with a CRC-32 of every tensor, and `torch.load` does not check them. We do, so a save
pays nothing more. DeepSpeed's shards are such archives too, and FSDP2's are runs of them.
"""

import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lit_rlhf._patches.distributed_checkpoint import stored_ranges
from lit_rlhf.distributed.ranks import Ranks

_ARCHIVES = (".pt", ".distcp")
_TAIL_BYTES, _BLOCK_BYTES = 2**16, 2**22


def digest(file: Path) -> int:
    """Tells one save's file from another's. Of an archive it reads only the end, which lists the members' CRCs."""
    with file.open("rb") as opened:
        if file.suffix in _ARCHIVES or zipfile.is_zipfile(opened):
            opened.seek(max(0, opened.seek(0, os.SEEK_END) - _TAIL_BYTES))
        else:
            opened.seek(0)
        return zlib.crc32(opened.read())


def first_damaged(checkpoint: Path, ranks: Ranks) -> Path | None:
    """The ranks share out the reading, and all get the same answer."""
    found, file = None, checkpoint
    try:
        for file, stream in _archives(checkpoint, ranks):  # noqa: B007
            with zipfile.ZipFile(stream) as archive:
                members = [each for each in archive.infolist() if each.CRC]  # torch can be told to write none
                for member in members if checkpoint.is_dir() else members[ranks.rank :: ranks.size]:
                    with archive.open(member) as opened:
                        while opened.read(_BLOCK_BYTES):
                            pass
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        found = file
    return next(filter(None, ranks.gather(found)), None)


def _archives(checkpoint: Path, ranks: Ranks) -> Iterator[tuple[Path, Path | IO[bytes]]]:
    if not checkpoint.is_dir():
        yield checkpoint, checkpoint
        return
    yield from ((file, file) for file in sorted(checkpoint.rglob("*.pt"))[ranks.rank :: ranks.size])
    for file, start, length in stored_ranges(checkpoint)[ranks.rank :: ranks.size]:
        with file.open("rb") as opened:
            opened.seek(start)
            yield file, io.BytesIO(opened.read(length))
