"""The path by which saved configs and checkpoints may name `Source`."""

from lit_rlhf.formats.sources import Source

__all__ = ["Source"]
