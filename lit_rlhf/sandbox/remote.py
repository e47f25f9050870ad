"""Lets two processes use each other's objects over a pair of pipes. `referee.py` uses it, inside a sandbox.

Plain data, such as numbers, strings and lists, crosses as a copy. Any other object stays where it is, and the other
side gets a `Remote` for it. Nothing that a side receives can run the sender's code there.
"""

import builtins
import collections
import json
import numbers
import operator
import os
import sys
from collections.abc import Callable, Collection, Mapping, Set
from importlib import import_module
from typing import Any, NoReturn

_ATOMS = frozenset({type(None), bool, int, float, str})
_TYPES = (bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict, range, type(None))
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
# These classes of the standard library are rebuilt from the arguments that their `__reduce__` gives.
_VALUE_CLASSES = {
    "builtins": ("complex", "range", "slice"),
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
}
# Every message looks for changes in the containers that were last read from attributes, so these are few and small.
_MOST_WATCHED = 4
_LONGEST_WATCHED = 4000  # Characters.


def is_refillable(value: object) -> bool:
    """Return whether a value crosses as a copy, and can be changed."""
    return isinstance(value, dict | set | list | bytearray | collections.deque) or type(value).__module__ == "numpy"


def refill(container: Any, contents: Any) -> None:
    """Replace what a mutable container holds."""
    if isinstance(container, dict | set):
        container.clear()
        container.update(contents)
    elif isinstance(container, list | bytearray | collections.deque):
        container.clear()
        container.extend(contents)
    elif type(container).__module__ == "numpy":
        container[...] = contents


def _contents_of(value: object) -> tuple[str | None, object]:
    """Return the items of a container that is not plain data, or else its class's name and its attributes."""
    for family, plain in ((list | collections.UserList, list), (Mapping, dict), (Set, set)):
        if isinstance(value, family):
            return None, plain(value)
    return type(value).__name__, dict(getattr(value, "__dict__", {}))


_WITH_ANY_OPERAND = ("getitem", "setitem", "delitem", "neg", "abs")
_ORDERINGS = ("lt", "le", "gt", "ge")
_WITH_ITS_OWN_KIND = ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "or", "xor", *_ORDERINGS)
_CONVERSIONS: dict[str, Callable] = {
    each.__name__: each for each in (bool, int, float, str, repr, len, hash, iter, next)
}
# Either side may ask the other for these.
_OPERATIONS: dict[str, Callable] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_WITH_ANY_OPERAND, *_WITH_ITS_OWN_KIND, "eq")},
    **_CONVERSIONS,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "refill": lambda owner, name, contents: refill(getattr(owner, name), contents),
    "isinstance": isinstance,
}
# These show an object's private attributes, so only the program's side performs them.
INSPECTIONS: dict[str, Callable] = {
    "contents": _contents_of,
    "deepcopy": lambda value: import_module("copy").deepcopy(value),
}


class Remote:
    """Stands for an object of the other process. It is compared with plain data only by its contents, on this side."""

    __slots__ = ("_number", "_peer")
    _peer: "Peer"
    _number: int

    def __init__(self, peer: "Peer", number: int) -> None:
        object.__setattr__(self, "_peer", peer)
        object.__setattr__(self, "_number", number)

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._peer.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name not in ("__name__", "__doc__", "__dict__"):  # Libraries would act on these.
            raise AttributeError(name)
        return self._peer.attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._peer.ask("setattr", self, name, value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Remote):
            return self is other or self._peer.ask("eq", self, other) is True
        if not self._peer.may_inspect:
            return False
        class_name, contents = self._peer.ask("contents", self)
        if class_name == type(other).__name__ and type(other).__module__ == "__main__":  # The prompt defines it.
            copy = object.__new__(type(other))
            vars(copy).update(contents)
            return bool(other == copy)
        return class_name is None and type(contents) in (list, dict, set) and bool(other == contents)

    def __contains__(self, item: object) -> bool:
        return any(each == item for each in self._peer.ask("iter", self))

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Remote) and bool(self._peer.ask("isinstance", instance, self))

    def __deepcopy__(self, memo: dict) -> object:
        return self._peer.ask("deepcopy", self)

    def __enter__(self) -> object:
        return self._peer.ask("getattr", self, "__enter__")()

    def __exit__(self, *error: object) -> None:
        """Leave a `with` block. The object never learns of an error there, so it cannot suppress a failed assertion."""
        self._peer.ask("getattr", self, "__exit__")(None, None, None)


def _forwarding(operation: str) -> Callable:
    def method(self: Remote, *operands: object) -> object:
        if operation in _WITH_ITS_OWN_KIND and not isinstance(operands[0], Remote):
            return NotImplemented  # In `abs(result - 0.5) < 1e-6`, the program would learn the expected value.
        return self._peer.ask(operation, self, *operands)

    return method


for _operation in (*_WITH_ANY_OPERAND, *_WITH_ITS_OWN_KIND, *_CONVERSIONS):
    setattr(Remote, f"__{_operation}__", _forwarding(_operation))


class Peer:
    """One end of the pipes. While a side waits for an answer, it answers the other side's requests.

    A message is one line of JSON. It holds `return`, `raise` or the name of an operation, and an encoded value.

    Attributes:
        may_inspect: Whether the other side performs the `INSPECTIONS`.
        shared_names: The variables that both sides define for themselves. Exception classes are looked up there.
    """

    may_inspect = False

    def __init__(self, reading: int, writing: int) -> None:
        self.shared_names: dict[str, Any] = {}
        self._incoming = os.fdopen(reading, "rb")
        self._outgoing = os.fdopen(writing, "wb")
        self._exported: dict[int, Any] = {}  # This side's objects, by the number that the other side knows.
        self._numbers: dict[int, int] = {}  # The same numbers, by the `id` of the object.
        self._remotes: dict[int, Remote] = {}
        self._stand_ins: dict[str, type[Exception]] = {}  # For the exception classes that only the other side has.
        self._watched: collections.deque[list] = collections.deque(maxlen=_MOST_WATCHED)

    def lost(self) -> NoReturn:
        """End this process, because the other has ended or has sent nonsense."""
        os._exit(1)

    def perform(self, operation: str, operands: list) -> object:
        """Do what the other side has asked for."""
        return _OPERATIONS[operation](*operands)

    def call(self, function: Remote, arguments: tuple, keywords: dict) -> object:
        return self.ask("call", function, arguments, keywords)

    def attribute(self, owner: Remote, name: str) -> object:
        """Read an attribute. A container is watched, so that `node.children.append(child)` reaches its owner."""
        value = self.ask("getattr", owner, name)
        if isinstance(value, list | dict | set | collections.deque):
            encoded = self.encode(value)
            if len(str(encoded)) <= _LONGEST_WATCHED:
                self._watched.append([owner, name, value, encoded])
        return value

    def ask(self, operation: str, *operands: object) -> Any:
        """Have the other side perform an operation, and return its result or raise its error."""
        self._send_changed_attributes()
        self._send(operation, self.encode(list(operands)))
        kind, value = self.serve()
        if kind == "return":
            return value
        error_class, arguments = value
        error = error_class.__new__(error_class, *arguments)
        if error_class.__module__ == "builtins":  # Any other `__init__` may take other arguments than these.
            error.__init__(*arguments)
        if isinstance(error, StopIteration) and operation != "next":  # It would end a test's `all(map(...))` early.
            raise RuntimeError("The program raised StopIteration.")
        raise error

    def serve(self) -> tuple[str, Any]:
        """Answer the other side's requests, until it returns or raises."""
        while True:
            try:
                kind, encoded = json.loads(self._incoming.readline())
                value = self.decode(encoded)
                is_error = kind == "raise" and issubclass(value[0], Exception)
            except Exception:
                self.lost()
            if kind == "return" or is_error:
                return kind, value
            try:
                reply = ("return", self.encode(self.perform(kind, value)))
            except Exception as error:
                reply = ("raise", self.encode([type(error), list(error.args)]))
            self._send_changed_attributes()
            self._send(*reply)

    def _send_changed_attributes(self) -> None:
        for watched in list(self._watched):
            owner, name, container, last_sent = watched
            encoded = self.encode(container)
            if encoded != last_sent:
                watched[-1] = encoded
                self.ask("refill", owner, name, container)

    def _send(self, kind: str, encoded: object) -> None:
        try:
            self._outgoing.write(json.dumps([kind, encoded]).encode() + b"\n")
            self._outgoing.flush()
        except OSError:
            self.lost()

    def encode(self, value: Any) -> object:
        """Return a value in a form that JSON can hold. A list there stands for a tag and its parts."""
        kind = type(value)
        if kind is Remote:
            return ["yours", value._number]  # noqa: SLF001
        if kind in _ATOMS or isinstance(value, str | int | float):
            return value
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *_convert_all(self.encode, value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *([self.encode(key), self.encode(item)] for key, item in value.items())]
        if kind is collections.defaultdict:
            return ["defaultdict", self.encode(value.default_factory), self.encode(dict(value))]
        if isinstance(value, tuple):
            return ["namedtuple", kind.__name__, getattr(value, "_fields", ()), *map(self.encode, value)]
        if kind in (bytes, bytearray):
            return [kind.__name__, value.hex()]
        if kind is complex:
            return ["value", "builtins", "complex", value.real, value.imag]
        if kind.__name__ in _VALUE_CLASSES.get(kind.__module__, ()):
            return ["value", kind.__module__, kind.__name__, *map(self.encode, value.__reduce__()[1])]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            items = self.encode(value.tolist())
            return ["array", items] if value.ndim else items
        if isinstance(value, numbers.Integral):  # sympy has integers of its own.
            return int(value)
        if kind is type and value in _TYPES:
            return ["type", _TYPES.index(value)]
        if kind is type and issubclass(value, Exception):
            ancestry = [each for each in value.__mro__ if issubclass(each, Exception)]
            return ["error", *([each.__module__, each.__name__] for each in ancestry)]
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._exported[number] = value
        return ["mine", number]

    def decode(self, encoded: Any) -> Any:
        """Undo `encode`. Whatever the other side has sent, this makes only plain data and `Remote`s."""
        if type(encoded) in _ATOMS:
            return encoded
        match encoded:
            case ["yours", int(number)]:
                return self._exported[number]
            case ["mine", int(number)]:
                return self._remotes.setdefault(number, Remote(self, number))
            case [str(name), *items] if name in _COLLECTIONS:
                return _COLLECTIONS[name](_convert_all(self.decode, items))
            case [str(name), *pairs] if name in _MAPPINGS:
                return _MAPPINGS[name]({self.decode(key): self.decode(item) for key, item in pairs})
            case ["defaultdict", factory, items]:
                return collections.defaultdict(self.decode(factory), self.decode(items))
            case ["namedtuple", _, [], *items]:
                return tuple(map(self.decode, items))
            case ["namedtuple", str(name), fields, *items]:
                return collections.namedtuple(name, fields, rename=True)(*map(self.decode, items))
            case ["bytes" | "bytearray" as name, str(digits)]:
                return getattr(builtins, name).fromhex(digits)
            case ["value", str(module), str(name), *arguments] if name in _VALUE_CLASSES[module]:
                return getattr(import_module(module), name)(*map(self.decode, arguments))
            case ["array", items]:
                return import_module("numpy").array(self.decode(items))
            case ["type", int(index)]:
                return _TYPES[index]
            case ["error", *ancestry]:
                return self._error_class(ancestry)
        raise ValueError("This is no encoded value.")

    def _error_class(self, ancestry: list[list[str]]) -> type[Exception]:
        """Return this side's class for the first of these exceptions, or a stand-in that derives from the others."""
        (module, name), *bases = ancestry
        variables = self.shared_names
        if module in sys.modules and module.partition(".")[0] in sys.stdlib_module_names:
            variables = vars(sys.modules[module])
        known = variables.get(name)
        if isinstance(known, type) and issubclass(known, Exception):
            return known
        if name not in self._stand_ins:
            self._stand_ins[name] = type(name, (self._error_class(bases),), {})
        return self._stand_ins[name]


def _convert_all(convert: Callable, items: Collection) -> Collection:
    if _ATOMS.issuperset(map(type, items)):  # This is ten times as fast for a long list of numbers.
        return items
    return list(map(convert, items))
