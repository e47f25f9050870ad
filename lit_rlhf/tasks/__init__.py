"""Built-in prompts and rewards, which need no download."""

from lit_rlhf.tasks.reviews import ReviewOpenings

__all__ = ["ReviewOpenings"]
