"""Keeps secrets out of all that a run writes: checkpoints, saved configs, logs, loggers and model cards."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

SECRET = "<secret>"  # what stands in a secret's place

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|auth|private)_?(?:key|token)|secret(?:_key(?:_base)?)?|password|passwd|passphrase|pwd"
    r"|pass(?<=_pass)|authorization|bearer|cookie|credential|webhook(?:_url)?)s?(?:_?\d+)?$"
)
# These may as well name a row's key or a tokenizer's token, so the value decides.
_PERHAPS_SECRET_NAME = re.compile(r"(?:^|_)(?:key|token|auth|signature|sig)s?(?:_?\d+)?$")
_PLAIN_WORDS = re.compile(r"(?!.*(?i:secret|pass|token|key))(?:[A-Z]?[a-z]{1,10}(?:[_ ][a-z]{1,10}){0,2}|\W.{0,24}|.)")
_HUB_TOKENS = ("token", "use_auth_token")
_IN_TEXT = re.compile(
    r"(?<=://)(?:[^/\s'\":]+:(?!\d+/)[^\s'\"]+|[^/\s'\"]+)(?=@[\w\[])"  # a URL's user and password
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
    r"|(?<![\w-])(?:sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,})"
)
_ASSIGNMENTS = (  # each has the secret's name in its first group, and its value after that
    re.compile(r"([?&][\w.-]+=)[^&#\s'\"]+"),  # in a URL's query
    re.compile(r"((?<!\S)--[\w.-]+[= ]|\b[A-Z][A-Z\d]*_[A-Z\d_]+=)[^\s'\"]+"),  # in a command
    re.compile(r"(?i)(\b(?:password|pwd)=)[^;\s'\"]+"),  # in a connection string
    re.compile(r"(?i)(\b\w*(?:api_?key|access_?token|password)(?:['\"]: ?|=)['\"])[^'\"]+"),  # in a printed object
    re.compile(r"(?i)(\b(?:authorization|cookie|x-api-key)['\"]?: ?['\"]?)[^'\"\n]+"),  # in a header
)
_SHORTEST_KEY = 10  # characters, of a known key that is searched for in texts


def without_secrets(value: Any, known: Mapping[str, object] | None = None) -> Any:
    """Return a text, or nested settings, with `SECRET` in place of each secret.

    A secret is known by its setting's name, by its place in a URL, a command or a header, or by the shape of a common
    API key. The value of a secret environment variable, or of a secret among the `known` settings, is one too.
    """
    if isinstance(value, str):
        return _text_without_secrets(value, known or {})
    if isinstance(value, Mapping):
        return {name: _setting_without_secrets(str(name), item) for name, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    redacted = []
    for before, item in zip(("", *value), value, strict=False):
        is_flag = isinstance(before, str) and before.startswith("--")
        is_header = len(value) == 2 and isinstance(before, str) and re.match(r"[A-Z]|x-|authorization|cookie", before)
        redacted.append(_setting_without_secrets(before if is_flag or is_header else "", item))
    return redacted


def _setting_without_secrets(name: str, value: object) -> object:
    if _matches(_SECRET_NAME, name):
        is_numeric_password = type(value) is int and value > 999
        return SECRET if is_numeric_password else _hidden(value, keeps_words=False)
    if _matches(_PERHAPS_SECRET_NAME, name):
        return _hidden(value, keeps_words=True)
    if name in ("model_kwargs", "processor_kwargs") and isinstance(value, Mapping):
        value = {key: item for key, item in value.items() if key not in _HUB_TOKENS}  # the hub's login stands in
    return without_secrets(value)


def _matches(pattern: re.Pattern, name: str) -> bool:
    return bool(pattern.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower().strip("_")))


def _is_secret_name(name: str) -> bool:
    return _matches(_SECRET_NAME, name) or _matches(_PERHAPS_SECRET_NAME, name)


def _hidden(value: object, *, keeps_words: bool) -> object:
    if isinstance(value, Mapping):
        return {name: _hidden(item, keeps_words=False) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, keeps_words=keeps_words) for item in value]
    if not isinstance(value, str) or not value or (keeps_words and _PLAIN_WORDS.fullmatch(value)):
        return value
    return SECRET


def _text_without_secrets(text: str, known: Mapping[str, object]) -> str:
    for name, key in (*os.environ.items(), *known.items()) if len(text) >= _SHORTEST_KEY else ():
        is_in_text = isinstance(key, str) and len(key) >= _SHORTEST_KEY and key in text
        if is_in_text and name != "PWD" and _is_secret_name(name):
            text = text.replace(str(key), SECRET)
    text = _IN_TEXT.sub(SECRET, text)
    for assignment in _ASSIGNMENTS:
        text = assignment.sub(_assignment_without_secret, text)
    return text


def _assignment_without_secret(found: re.Match[str]) -> str:
    return found[1] + SECRET if _is_secret_name(found[1]) else found[0]


def settings_with(mark: str, settings: object, name: str = "") -> Iterator[str]:
    """Yield the dotted name of each setting whose text holds this mark."""
    if isinstance(settings, str) and mark in settings:
        yield name
    elif isinstance(settings, Mapping | list):
        for key, item in settings.items() if isinstance(settings, Mapping) else enumerate(settings):
            yield from settings_with(mark, item, f"{name}.{key}" if name else str(key))


def command_without_secrets(arguments: list[str]) -> list[str]:
    """Return a command line in which each value that is or holds a secret is replaced."""
    redacted = []
    option = ""
    for argument in arguments:
        start = ""
        value = argument
        if argument.startswith("--"):
            option, equals, value = argument.partition("=")
            start = option + equals
        names = [option, *re.findall(r"([\w-]+)['\"]?:", value)]  # a value may be a mapping, in JSON or YAML
        redacted.append(start + (SECRET if value and any(map(_is_secret_name, names)) else without_secrets(value)))
    return redacted
