"""Keeps secrets out of everything that a run writes: checkpoints, saved configs, logs, loggers and model cards."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

SECRET = "<secret>"  # This text is written in place of a secret.

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|auth|private)_?(?:key|token)|secret(?:_key(?:_base)?)?|password|passwd|passphrase|pwd"
    r"|pass(?<=_pass)|authorization|bearer|cookie|credential|webhook(?:_url)?)s?(?:_?\d+)?$"
)
# These names may just as well mean a row's key or a tokenizer's token, so the value decides.
_AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:key|token|auth|signature|sig)s?(?:_?\d+)?$")
_PLAIN_WORDS = re.compile(r"(?!.*(?i:secret|pass|token|key))(?:[A-Z]?[a-z]{1,10}(?:[_ ][a-z]{1,10}){0,2}|\W.{0,24}|.)")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|\W")
_HEADER_NAME = re.compile(r"[A-Z]|x-|authorization|cookie")
_KEY_OF_A_MAPPING = re.compile(r"([\w-]+)['\"]?:")  # It matches in JSON and in YAML.
_HUB_TOKEN_NAMES = ("token", "use_auth_token")
_SECRET_BY_SHAPE = re.compile(
    r"(?<=://)(?:[^/\s'\":]+:(?!\d+/)[^\s'\"]+|[^/\s'\"]+)(?=@[\w\[])"  # a URL's user and password
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
    r"|(?<![\w-])(?:sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,})"
)
# Each pattern has the secret's name in its first group, and the value after that group.
_ASSIGNMENTS = (
    re.compile(r"([?&][\w.-]+=)[^&#\s'\"]+"),  # in a URL's query
    re.compile(r"((?<!\S)--[\w.-]+[= ]|\b[A-Z][A-Z\d]*_[A-Z\d_]+=)[^\s'\"]+"),  # in a command
    re.compile(r"(?i)(\b(?:password|pwd)=)[^;\s'\"]+"),  # in a connection string
    re.compile(r"(?i)(\b\w*(?:api_?key|access_?token|password)(?:['\"]: ?|=)['\"])[^'\"]+"),  # in a printed object
    re.compile(r"(?i)(\b(?:authorization|cookie|x-api-key)['\"]?: ?['\"]?)[^'\"\n]+"),  # in a header
)
_MIN_KEY_CHARS = 8  # Texts are searched only for known secrets of at least this length.


def without_secrets(value: Any, known: Mapping[str, object] | None = None) -> Any:
    """Return a text, or nested settings, with `SECRET` in place of each secret.

    A secret is recognised by its setting's name, by its place in a URL, a command or a header, or by the shape of a
    common API key. The value of a secret environment variable, or of a secret among the `known` settings, is one too.
    """
    if isinstance(value, str):
        return _text_without_secrets(value, known or {})
    if isinstance(value, Mapping):
        return {name: _setting_without_secrets(str(name), item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_setting_without_secrets(_name_of_item(value, index), item) for index, item in enumerate(value)]
    return value


def command_without_secrets(arguments: list[str]) -> list[str]:
    """Return a command line in which each value that is or holds a secret is replaced."""
    redacted = []
    option = ""
    for argument in arguments:
        prefix = ""
        value = argument
        if argument.startswith("--"):
            option, equals, value = argument.partition("=")
            prefix = option + equals
        names = [option, *_KEY_OF_A_MAPPING.findall(value)]
        if value and any(map(_is_secret_name, names)):
            redacted.append(prefix + SECRET)
        else:
            redacted.append(prefix + without_secrets(value))
    return redacted


def settings_with(mark: str, settings: object, name: str = "") -> Iterator[str]:
    """Yield the dotted name of each setting whose text holds this mark."""
    children: Iterable[tuple[object, object]] = ()
    if isinstance(settings, Mapping):
        children = settings.items()
    elif isinstance(settings, list):
        children = enumerate(settings)
    elif isinstance(settings, str) and mark in settings:
        yield name
    prefix = f"{name}." if name else ""
    for key, child in children:
        yield from settings_with(mark, child, prefix + str(key))


def _name_of_item(items: Sequence[object], index: int) -> str:
    """Return the item before this one if that names it, as a command's flag or an HTTP header does, or else ""."""
    if index == 0:
        return ""
    previous = items[index - 1]
    if not isinstance(previous, str):
        return ""
    is_header = len(items) == 2 and _HEADER_NAME.match(previous)
    if is_header or previous.startswith("--"):
        return previous
    return ""


def _setting_without_secrets(name: str, value: object) -> object:
    if _matches(_SECRET_NAME, name):
        is_numeric_password = type(value) is int and value > 999
        if is_numeric_password:
            return SECRET
        return _hidden(value, keeps_words=False)
    if _matches(_AMBIGUOUS_NAME, name):
        return _hidden(value, keeps_words=True)
    if name in ("model_kwargs", "processor_kwargs") and isinstance(value, Mapping):
        # The token is left out and not marked, so that loading falls back on the user's login to the hub.
        value = {key: item for key, item in value.items() if key not in _HUB_TOKEN_NAMES}
    return without_secrets(value)


def _matches(pattern: re.Pattern, name: str) -> bool:
    """Return whether the pattern is found in the name, once that is written in snake case."""
    snake_case = _WORD_BOUNDARY.sub("_", name).lower().strip("_")
    return bool(pattern.search(snake_case))


def _is_secret_name(name: str) -> bool:
    return _matches(_SECRET_NAME, name) or _matches(_AMBIGUOUS_NAME, name)


def _hidden(value: object, *, keeps_words: bool) -> object:
    """Return the value with `SECRET` in place of every text. With `keeps_words`, a few plain words stay as they are."""
    if isinstance(value, Mapping):
        return {name: _hidden(item, keeps_words=False) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, keeps_words=keeps_words) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if keeps_words and _PLAIN_WORDS.fullmatch(value):
        return value
    return SECRET


def _text_without_secrets(text: str, known: Mapping[str, object]) -> str:
    if len(text) >= _MIN_KEY_CHARS:
        text = _without_known_values(text, os.environ)
        text = _without_known_values(text, known)
    text = _SECRET_BY_SHAPE.sub(SECRET, text)
    for pattern in _ASSIGNMENTS:
        text = pattern.sub(_assignment_without_secret, text)
    return text


def _without_known_values(text: str, settings: Mapping[str, object]) -> str:
    """Return the text with `SECRET` in place of the value of each setting that has a secret's name."""
    for name, value in list(settings.items()):  # Another thread may change the environment meanwhile.
        if not isinstance(value, str) or len(value) < _MIN_KEY_CHARS or value not in text:
            continue
        if name != "PWD" and _is_secret_name(name):  # The variable PWD is the working folder, not a password.
            text = text.replace(value, SECRET)
    return text


def _assignment_without_secret(assignment: re.Match[str]) -> str:
    name = assignment[1]
    if _is_secret_name(name):
        return name + SECRET
    return assignment[0]
