"""Text in a config stays text.

jsonargparse reads a string as YAML once more unless its option is a plain `str`. For `str | None` the value
"### Human:" is then a comment, for `int | str` "007" is 7, and without an annotation "Q: a" is a dict.
"""

from argparse import Action
from contextvars import ContextVar
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser, Namespace
from jsonargparse._typehints import ActionTypeHint, accepts_any_value

_SCALARS = (str, int, float, bool, NoneType)
# The value on the command line that is being parsed. All is text there, so `0` and `false` do have to be read.
_typed: ContextVar[object] = ContextVar("typed", default=None)


class VerbatimParser(ArgumentParser):
    """jsonargparse makes the parsers of nested classes from the same class."""

    def before_option(self, config: Namespace, option: str, value: object) -> None:
        """Is told of each typed option on the command line, before it is applied."""

    def add_argument(self, *args: str, **kwargs: Any) -> Action:
        action = super().add_argument(*args, **kwargs)
        if type(action) is ActionTypeHint and action.nargs is None:
            action.__class__ = _Verbatim
        return action


class _Verbatim(ActionTypeHint):
    def __call__(self, *args: object, **kwargs: object) -> Any:
        if len(args) > 3 and isinstance(args[0], VerbatimParser):
            args[0].before_option(args[1], str(args[3]), args[2])  # type: ignore[arg-type]
            config, key = cast(Namespace, args[1]), str(args[3]).partition(f"--{self.dest}.")[2]
            if type(spec := config.get(self.dest)) is dict:
                if changed := _with_init_arg(spec, key, args[2]):
                    config[self.dest] = changed
                    return None
                if "class_path" in spec and not key:  # it would be taken for a Namespace
                    config[self.dest] = None
            elif key and isinstance(spec, Namespace) and "class_path" in spec and self._takes_a_list():
                # The key and its value would be taken for a list's one item, and replace the object.
                config[self.dest] = None
                args = (*args[:2], _with_init_arg(spec.as_dict(), key, args[2]), f"--{self.dest}")
        token = _typed.set(args[2] if args else None)  # argparse's parser, namespace, value and option
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _typed.reset(token)

    def _check_type(  # jsonargparse passes only the keywords that are named here
        self,
        value: object,
        append: bool = False,
        cfg: Namespace | None = None,
        mode: str | None = None,
        prior_init_args: str | None = None,
    ) -> object:
        if self._is_verbatim(value) and (value != _typed.get() or str(value).lstrip().startswith("#")):
            return value
        return super()._check_type(value, append, cfg, mode, prior_init_args)

    def serialize(self, value: object, dump_kwargs: dict | None = None) -> object:
        return value if self._is_verbatim(value) else super().serialize(value, dump_kwargs)

    def instantiate_classes(self, value: object) -> object:
        return value if self._is_verbatim(value) else super().instantiate_classes(value)

    def _takes_a_list(self) -> bool:
        return any(get_origin(kind) is list for kind in get_args(self._typehint))

    def _is_verbatim(self, value: object) -> bool:
        hint = self._typehint
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        if type(value) is str:
            return any(map(accepts_any_value, kinds)) or (str in kinds and all(kind in _SCALARS for kind in kinds))
        is_options = all(kind in (dict[str, Any], NoneType) for kind in kinds)
        return is_options and type(value) is dict and all(type(item) in _SCALARS for item in value.values())


def _with_init_arg(spec: object, key: str, value: object) -> dict[str, Any] | None:
    """For a class that is kept as a plain dict, where jsonargparse would set the key beside `class_path`."""
    head, _, rest = key.partition(".")
    if not isinstance(spec, dict) or not key:
        return None
    if key == "class_path" and key in spec:
        return spec if value == spec[key] else {key: value}
    if "class_path" in spec:
        return _with_key(spec, key if head in ("init_args", "dict_kwargs") else f"init_args.{key}", value)
    inner = _with_init_arg(spec.get(head), rest, value)  # one class for each task
    return inner and spec | {head: inner}


def _with_key(options: dict[str, Any] | None, key: str, value: object) -> dict[str, Any]:
    options, (head, _, rest) = options or {}, key.partition(".")
    if key in ("init_args", "dict_kwargs"):
        value = options.get(key, {}) | yaml.safe_load(str(value))
    return options | {head: _with_key(options.get(head), rest, value) if rest else value}
