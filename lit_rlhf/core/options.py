'''Lets a class declare each option once, while its signature, `help`, editors and configs show the inherited ones too.

An option that one class takes is a keyword of its constructor. An option that several classes take is a field of an
option group, which is a `TypedDict`. Either way, the docstring beside it describes it, under a topic:

    @option_group
    class ReaderOptions(TypedDict, total=False):
        """The options of every reader.

        Format options:
            chat: Whether to apply the chat template.
        """

        chat: Annotated[bool, Default(True)]


    @with_options
    class Reader:
        def __init__(self, **given: Unpack[ReaderOptions]) -> None:
            options = ReaderOptions(**given)
            self.chat = options["chat"]


    @with_options
    class FileReader(Reader):
        """Reads a file.

        Source options:
            path: The file to read.
        """

        def __init__(self, path: str, **given: Unpack[ReaderOptions]) -> None:
            options = ReaderOptions(**given)
            super().__init__(**options_of(Reader, options))

- `with_options` fills in the defaults, so `given` has every field of the group.
- Keep the line `options = ReaderOptions(**given)`. Editors that use jedi ignore `Unpack`, but follow that call.
- A class takes exactly its own keywords and the fields of its group. A group inherits from any number of others.
- To hide an option of the parent, leave it out of the group. The parent then uses its default.
- To change a default, leave the option out of the group, declare it as a keyword, and pass it to the parent by name.
  Its description is inherited, unless the docstring gives another.
'''

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from operator import attrgetter
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple, TypeVar, dataclass_transform, get_args

from lit_rlhf.core.errors import UsageError

Class = TypeVar("Class", bound=type)

# Signatures and the API pages list these topics in this order, after any others.
_TOPICS = ("Model", "Loss", "Critic", "KL", "Rewards", "Sampling", "Episodes", "Validation", "Optimizer", "Memory")
_SECTION = re.compile(r"^(?:(?P<topic>[\w ]+) options|Args):\n(?P<entries>(?: {4}.*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}(?P<name>\w+): .*(?:\n {8}.*)*", re.MULTILINE)
_DESCRIPTIONS = "_option_descriptions"  # the attribute in which a class keeps them
_NAMES_IN_TRL = {  # No spelling leads from these to ours.
    "beta": "kl_coef",
    "epsilon": "clip",
    "num_generations": "group_size",
    "peft_config": "lora",
    "lr_scheduler_type": "lr_decay",
    "min_lr_rate": "min_lr_ratio",
}
_STEP_SIZE = "The data module sets the size of a step, by `examples_per_step` or by `prompts_per_round`."
ADVICE_ON_TRL_OPTIONS = {  # These belong to another object or to none, so the nearest spelling would mislead.
    "per_device_train_batch_size": _STEP_SIZE,
    "gradient_accumulation_steps": _STEP_SIZE,
    "max_steps": "Give it to the Trainer.",
    "num_train_epochs": "Set the Trainer's `max_epochs`. Where a module samples, an epoch is one round.",
    "max_grad_norm": "Set the Trainer's `gradient_clip_val`.",
    "output_dir": "Set the Trainer's `default_root_dir`.",
    "chat_template_path": "Give the file as the data module's `chat_template`.",
    "lr_scheduler_kwargs": "Its `min_lr_rate` is the module's `min_lr_ratio`.",
    "task_type": "Leave it out: it follows from the module.",
    "packing": "Leave it out: every micro-batch is packed. The data's `examples_per_step` sets the size of a step.",
    "padding_free": "Leave it out: every micro-batch is packed.",
    "use_liger_kernel": "Leave it out: the logits are always computed in chunks, within `head_bytes`.",
    "activation_offloading": "Leave it out: on a GPU, activations are offloaded whenever a sequence needs that.",
}


class UnknownOption(UsageError, TypeError):
    """A keyword that the class does not take."""


class Description(NamedTuple):
    """What a docstring says about an option."""

    topic: str  # empty under a plain `Args:`
    entry: str  # the lines as they were written, starting with the option's name


class Default:
    """Gives a field of an option group its default, as in `Annotated[int, Default(8)]`."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.description: Description | None = None


@dataclass_transform(kw_only_default=True)  # This makes jedi list the fields as the keywords of a call.
def option_group(group: Class) -> Class:
    """Attach the descriptions in a `TypedDict`'s docstring to its fields, so that other groups inherit them."""
    for name, description in _parse_descriptions(group).items():
        _, default = get_args(group.__annotations__[name])
        default.description = description
    return group


def with_options(cls: Class) -> Class:
    """Put every option in the class's signature and docstring, fill in defaults, and reject unknown keywords."""
    descriptions: dict[str, Description] = {}
    for parent in reversed(cls.__mro__[1:]):
        descriptions |= vars(parent).get(_DESCRIPTIONS) or _parse_descriptions(parent)
    init = vars(cls).get("__init__")
    if init is not None:
        for name, (_, default) in _group_fields(init).items():
            if default.description is not None:
                descriptions[name] = default.description
    descriptions |= _parse_descriptions(cls)

    if init is not None:
        cls.__init__ = _checked_constructor(init, descriptions)  # type: ignore[misc]
    descriptions = {name: descriptions[name] for name in _parameters(cls) if name in descriptions}
    setattr(cls, _DESCRIPTIONS, descriptions)
    summary = _SECTION.sub("", inspect.cleandoc(cls.__doc__ or "")).strip()
    entries = "\n".join(description.entry for description in descriptions.values())
    cls.__doc__ = f"{summary}\n\nArgs:\n{entries}"
    return cls


def options_of(cls: type, options: Mapping[str, object]) -> dict[str, Any]:
    """Return those of `options` that the constructor of `cls` takes."""
    return {name: options[name] for name in _parameters(cls) if name in options}


def options_by_topic(cls: type) -> dict[str, list[str]]:
    """Return the docstring entries of a class that has `with_options`, by topic."""
    descriptions: dict[str, Description] = vars(cls)[_DESCRIPTIONS]
    entries: dict[str, list[str]] = {}
    for description in sorted(descriptions.values(), key=_topic_rank):
        entries.setdefault(description.topic, []).append(description.entry)
    return entries


def read_only(path: str) -> Any:
    """Return a property that reads the attribute at a dotted `path`, and raises when it is assigned."""
    name = path.rpartition(".")[2]

    def refuse(instance: object, value: object) -> None:
        raise AttributeError(f"`{name}` is read-only. Give options to `{type(instance).__name__}(...)` as arguments.")

    return property(attrgetter(path), refuse, doc="This attribute is read-only.")


def constructor_arguments(instance: object) -> dict[str, Any]:
    """Return the arguments of the outermost constructor that is running on `instance`, by name."""
    frames = [frame for frame, _ in walk_stack(inspect.currentframe()) if _is_constructor_of(instance, frame)]
    *parent_frames, outermost_frame = frames
    call = inspect.getargvalues(outermost_frame)
    arguments = {name: call.locals[name] for name in call.args[1:]}
    if call.keywords:
        arguments |= call.locals[call.keywords]

    # A user's subclass may take `*args`. The constructors of its parents have names for those.
    unnamed = list(call.locals.get(call.varargs or "", ()))
    for frame in reversed(parent_frames):
        for name in frame.f_code.co_varnames[1 : frame.f_code.co_argcount]:
            if name not in arguments and unnamed and frame.f_locals.get(name) is unnamed[0]:
                arguments[name] = unnamed.pop(0)
    return arguments


def _is_constructor_of(instance: object, frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name != "__init__" or not code.co_argcount:
        return False
    calls_super = "__class__" in code.co_freevars  # As in Lightning, only such a constructor counts.
    return calls_super and frame.f_locals.get(code.co_varnames[0]) is instance


def _checked_constructor(init: Any, descriptions: Mapping[str, Description]) -> Callable[..., None]:
    """Wrap a constructor so that it gets its group's defaults and no unknown keyword."""
    defaults = {name: default.value for name, (_, default) in _group_fields(init).items()}
    signature = _full_signature(init, descriptions)

    @functools.wraps(init)
    def checked(self: object, *args: object, **kwargs: object) -> None:
        for keyword in kwargs:
            if keyword not in signature.parameters:
                raise UnknownOption(_unknown_option_message(type(self), keyword))
        init(self, *args, **(defaults | kwargs))

    # `inspect.signature` finds this through `__wrapped__`. If `checked` had it too, Lightning would silently drop the
    # unknown keywords that `load_from_checkpoint` is given.
    init.__signature__ = signature
    return checked


def _full_signature(init: Callable, descriptions: Mapping[str, Description]) -> inspect.Signature:
    """Return the signature with its group's fields in place of `**given`, and its keywords sorted by topic."""
    signature = inspect.signature(init)
    parameters = signature.parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind == Parameter.POSITIONAL_OR_KEYWORD]
    keywords = [parameter for parameter in parameters if parameter.kind == Parameter.KEYWORD_ONLY]
    for name, (annotation, default) in _group_fields(init).items():
        keywords.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default.value, annotation=annotation))
    keywords.sort(key=lambda parameter: _topic_rank(descriptions.get(parameter.name)))
    return signature.replace(parameters=[*positional, *keywords])


def _group_fields(init: Callable) -> dict[str, tuple[Any, ...]]:
    """Return the type and the `Default` of each field of the group that a constructor takes as `**given`."""
    for parameter in inspect.signature(init).parameters.values():
        if parameter.kind == Parameter.VAR_KEYWORD:
            (group,) = get_args(parameter.annotation)
            return {name: get_args(annotation) for name, annotation in group.__annotations__.items()}
    return {}


def _parse_descriptions(cls: type) -> dict[str, Description]:
    descriptions = {}
    for section in _SECTION.finditer(inspect.cleandoc(cls.__doc__ or "")):
        for entry in _ENTRY.finditer(section["entries"]):
            descriptions[entry["name"]] = Description(section["topic"] or "", entry[0])
    return descriptions


def _topic_rank(description: Description | None) -> int:
    if description is None or description.topic not in _TOPICS:
        return -1
    return _TOPICS.index(description.topic)


@functools.lru_cache(maxsize=64)
def _parameters(cls: type) -> dict[str, Parameter]:
    """Return the named parameters of a class's constructor, without `self`."""
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic}


def _unknown_option_message(called: type, keyword: str) -> str:
    """Return the error for a misspelt keyword, which names the nearest option."""
    if keyword in ADVICE_ON_TRL_OPTIONS:
        return f"{called.__name__} has no option `{keyword}`. {ADVICE_ON_TRL_OPTIONS[keyword]}"
    options: dict[str, Parameter] = {}
    for cls in called.__mro__:  # A user's subclasses add their keywords to the first full signature.
        options |= _parameters(cls)
        if _DESCRIPTIONS in vars(cls):
            break

    spellings = {name: name for name in options}
    for name, option in options.items():  # For example, `temperature` leads to `sampling.temperature`.
        for settings in filter(dataclasses.is_dataclass, get_args(option.annotation)):
            for field in dataclasses.fields(settings):
                spellings.setdefault(field.name, f"{name}.{field.name}")

    nearest = "".join(word[:1] for word in keyword.split("_"))  # The initials lead from `learning_rate` to `lr`.
    if _NAMES_IN_TRL.get(keyword) in spellings:
        nearest = _NAMES_IN_TRL[keyword]
    elif nearest not in options:
        nearest = difflib.get_close_matches(keyword, spellings, n=1, cutoff=0)[0]
    return f"{called.__name__} has no option `{keyword}`. The nearest is `{spellings[nearest]}`."
