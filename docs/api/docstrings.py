"""Gives the API pages what they would miss by reading the source alone."""

from collections.abc import Iterator
from inspect import signature

import griffe

from lit_rlhf.core.options import options_by_topic


class Docstrings(griffe.Extension):
    """Spells out the options of classes that have `with_options`, and describes the fields of dataclasses."""

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """Give each class with options its full signature, and a table of options for each topic."""
        # A class may inherit its constructor, so all of them are read before any is replaced.
        constructors = [(cls, _full_constructor(cls)) for cls in _classes_with_options(pkg)]
        for cls, constructor in constructors:
            cls.set_member("__init__", constructor)
            cls.docstring = griffe.Docstring(_docstring_by_topic(cls), parent=cls, parser="google")

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        """Describe a dataclass's field by the comment on its line."""
        comment = attr.source.partition("  # ")[2]
        if attr.docstring is None and "dataclass" in attr.parent.labels and comment:
            attr.docstring = griffe.Docstring(comment, parent=attr)


def _classes_with_options(module: griffe.Module) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if member.is_alias:
            continue
        if member.is_module:
            yield from _classes_with_options(member)
        elif member.is_class and any(str(decorator.value) == "with_options" for decorator in member.decorators):
            yield member


def _full_constructor(cls: griffe.Class) -> griffe.Function:
    """Return the constructor with the fields of its option group in place of `**given`."""
    written = {parameter.name: parameter for parameter in cls.parameters}
    fields = {}
    for parameter in cls.parameters:
        if parameter.kind is griffe.ParameterKind.var_keyword:
            fields = cls.modules_collection[parameter.annotation.slice.canonical_path].all_members

    parameters = []
    for name, imported in signature(griffe.dynamic_import(cls.path).__init__).parameters.items():
        if name in written:
            parameters.append(written[name])
            continue
        annotation, _ = fields[name].annotation.slice.elements  # The field is `Annotated[type, Default(value)]`.
        kind = griffe.ParameterKind.keyword_only
        parameters.append(griffe.Parameter(name, annotation=annotation, kind=kind, default=repr(imported.default)))
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


def _docstring_by_topic(cls: griffe.Class) -> str:
    imported = griffe.dynamic_import(cls.path)
    sections = [imported.__doc__.partition("\n\nArgs:\n")[0]]
    for topic, entries in options_by_topic(imported).items():
        heading = f"Args: {topic}".strip()
        sections.append("\n".join([heading, *entries]))
    return "\n\n".join(sections)
