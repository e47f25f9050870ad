"""A jsonargparse parser under which text in a config stays text.

jsonargparse reads a string as YAML once more unless its option is a plain `str`. For `str | None` the value
"### Human:" is then a comment, for `int | str` "007" is 7, and without an annotation "Q: a" is a dict.

The parser also lets the command line set one argument of a class that jsonargparse keeps as a plain dict.
"""

from argparse import Action
from contextvars import ContextVar
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser, Namespace
from jsonargparse._typehints import ActionTypeHint, accepts_any_value

_SCALARS = (str, int, float, bool, NoneType)
_ARGUMENT_SECTIONS = ("init_args", "dict_kwargs")

# This holds the value on the command line that is being parsed. All is text there, so `0` and `false` must be read.
_command_line_value: ContextVar[object] = ContextVar("command_line_value", default=None)


class VerbatimParser(ArgumentParser):
    """Keeps text as it is written. jsonargparse makes the parsers of nested classes from this class too."""

    def before_option(self, config: Namespace, option: str, value: object) -> None:
        """Let a subclass see each option on the command line that has a type hint, before it is applied."""

    def add_argument(self, *args: str, **kwargs: Any) -> Action:
        action = super().add_argument(*args, **kwargs)
        if type(action) is ActionTypeHint and action.nargs is None:
            action.__class__ = _VerbatimAction
        return action


class _VerbatimAction(ActionTypeHint):
    """Replaces jsonargparse's action for an option that has a type hint."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Apply an option of the command line. argparse passes its parser, the config, the value and the option."""
        if len(args) <= 3 or not isinstance(args[0], VerbatimParser):
            return self._apply(*args, **kwargs)
        parser = args[0]
        config = cast(Namespace, args[1])
        value = args[2]
        option = str(args[3])
        parser.before_option(config, option, value)
        key = option.partition(f"--{self.dest}.")[2]  # For `--reward.weight`, this is `weight`.
        spec = config.get(self.dest)
        if type(spec) is dict:
            changed_spec = _with_init_arg(spec, key, value)
            if changed_spec:
                config[self.dest] = changed_spec
                return None
            if "class_path" in spec and not key:  # jsonargparse would take the earlier dict for a Namespace.
                config[self.dest] = None
        elif key and isinstance(spec, Namespace) and "class_path" in spec and self._takes_a_list():
            # jsonargparse would take the key and its value for a list's one item, and replace the object by that list.
            config[self.dest] = None
            return self._apply(parser, config, _with_init_arg(spec.as_dict(), key, value), f"--{self.dest}", **kwargs)
        return self._apply(*args, **kwargs)

    def _apply(self, *args: object, **kwargs: object) -> Any:
        """Call jsonargparse's own action, and note meanwhile which value came from the command line."""
        token = _command_line_value.set(args[2] if args else None)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _command_line_value.reset(token)

    def _check_type(  # jsonargparse passes only the keywords that are named here.
        self,
        value: object,
        append: bool = False,
        cfg: Namespace | None = None,
        mode: str | None = None,
        prior_init_args: str | None = None,
    ) -> object:
        if self._is_verbatim(value):
            is_from_command_line = value == _command_line_value.get()
            looks_like_a_comment = str(value).lstrip().startswith("#")
            if not is_from_command_line or looks_like_a_comment:
                return value
        return super()._check_type(value, append, cfg, mode, prior_init_args)

    def serialize(self, value: object, dump_kwargs: dict | None = None) -> object:
        if self._is_verbatim(value):
            return value
        return super().serialize(value, dump_kwargs)

    def instantiate_classes(self, value: object) -> object:
        if self._is_verbatim(value):
            return value
        return super().instantiate_classes(value)

    def _takes_a_list(self) -> bool:
        return any(get_origin(member) is list for member in get_args(self._typehint))

    def _is_verbatim(self, value: object) -> bool:
        """Return whether the value is text, or a dict of scalars, that the option accepts as it is."""
        members: tuple[Any, ...] = (self._typehint,)
        if get_origin(self._typehint) in (Union, UnionType):
            members = get_args(self._typehint)
        if type(value) is str:
            takes_only_scalars = all(member in _SCALARS for member in members)
            return any(map(accepts_any_value, members)) or (str in members and takes_only_scalars)
        takes_only_a_dict = all(member in (dict[str, Any], NoneType) for member in members)
        return takes_only_a_dict and type(value) is dict and all(type(item) in _SCALARS for item in value.values())


def _with_init_arg(spec: object, key: str, value: object) -> dict[str, Any] | None:
    """Return a `class_path` dict with one argument set, or None if `key` leads to no such dict.

    jsonargparse would set the key beside `class_path`, and not among the `init_args`.
    """
    if not isinstance(spec, dict) or not key:
        return None
    head, _, rest = key.partition(".")
    if "class_path" not in spec:  # It may hold one class for each task.
        inner = _with_init_arg(spec.get(head), rest, value)
        if not inner:
            return None
        return spec | {head: inner}
    if key == "class_path":
        if value == spec[key]:
            return spec
        return {key: value}  # Another class does not take the earlier one's arguments.
    if head not in _ARGUMENT_SECTIONS:
        key = f"init_args.{key}"
    return _with_key(spec, key, value)


def _with_key(options: dict[str, Any] | None, key: str, value: object) -> dict[str, Any]:
    """Return a copy of nested dicts with a dotted key set. A whole section of arguments is merged, and not replaced."""
    options = options or {}
    head, _, rest = key.partition(".")
    if key in _ARGUMENT_SECTIONS:
        value = options.get(key, {}) | yaml.safe_load(str(value))
    elif rest:
        value = _with_key(options.get(head), rest, value)
    return options | {head: value}
