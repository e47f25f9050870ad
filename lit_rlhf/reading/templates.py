"""Text templates over a row's columns. They are filled in one pass, so the values stay as typed."""

import re
from collections.abc import Callable
from functools import lru_cache

from lit_rlhf.reading.rows import normalize_name

# Unlike str.format, this leaves `\boxed{}` and JSON alone: only a name in braces is a placeholder.
_PLACEHOLDER = re.compile(r"\{(\{[^{}]*\})\}|\{([^\W\d][\w -]*)\}")


@lru_cache(maxsize=64)
def placeholders(template: str | None) -> tuple[str, ...]:
    return tuple(normalize_name(name) for _, name in _PLACEHOLDER.findall(template or "") if name)


def fill(template: str, value_of: Callable[[str], str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or value_of(normalize_name(match[2])), template)
