"""A recipe as plain data, so that a pickle of it names no internal class."""

from __future__ import annotations

import copy
import dataclasses
import pkgutil
from typing import Any

from gradweld.recipe import selectors
from gradweld.recipe.directives import Freeze, Override
from gradweld.recipe.resolve import Entry
from gradweld.recipe.selectors import Selector
from gradweld.recipe.transform import Definition, Precondition, Preset, Transform

# These tags, and the order of each class's fields, are part of the format.
_CLASSES: dict[str, Any] = {
    "name": selectors.ByName,
    "class name": selectors.ByClassName,
    "class": selectors.ByClass,
    "predicate": selectors._ByPredicate,
    "rank": selectors._ByRank,
    "restored": selectors._Restored,
    "combined": selectors._Combined,
    "not": selectors._Not,
    "freeze": Freeze,
    "override": Override,
}
# The arguments that earlier pickles lack, and whose default would change their run.
_AS_RELEASED = {"gradweld:lazy": {"strict": False}}
_TAGS = {kind: tag for tag, kind in _CLASSES.items()}


class RecipeEntries(list[Entry]):
    """A recipe's entries. Their pickle is a list of plain data, which `entries` turns back."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(map(_plain, self)),)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Entry]:
        return [copy.deepcopy(entry, memo) for entry in self]


def entries(saved: list[Any]) -> list[Entry]:
    return list(map(_rebuilt, saved))


def completed(entry: Entry) -> Entry:
    """With the defaults of the arguments that its transform has gained since it was pickled."""
    if not isinstance(entry, Transform):
        return entry
    known, given = entry.definition.arguments, entry.arguments
    arguments = {name: given.get(name, spec.default) for name, spec in known.items()}
    return dataclasses.replace(entry, arguments=arguments)


def _plain(thing: Any) -> Any:
    if type(thing) in _TAGS:
        fields = (getattr(thing, field.name) for field in dataclasses.fields(thing))
        return [_TAGS[type(thing)], *map(_plain, fields)]
    if isinstance(thing, Entry):
        definition: Definition = thing.definition  # type: ignore[union-attr]
        arguments = definition.as_given(thing.arguments)  # type: ignore[union-attr]
        arguments = {k: _plain(v) if isinstance(v, Transform) else v for k, v in arguments.items()}
        plain = ["transform", _public_name(definition.public), arguments, _plain(thing.on)]
        if (preset := thing.preset) is None:  # type: ignore[union-attr]
            return plain
        return [*plain, preset.name, preset.options, *(preset.precondition or ())]
    return tuple(map(_plain, thing)) if isinstance(thing, tuple) else thing


def _rebuilt(saved: Any) -> Any:
    if isinstance(saved, tuple):
        return tuple(map(_rebuilt, saved))
    if not isinstance(saved, list):
        return saved
    tag, *fields = saved
    if tag != "transform":
        return _interned(_CLASSES[tag](*map(_rebuilt, fields)))
    definition, arguments, on, *marks = fields
    if isinstance(definition, str):
        arguments = _AS_RELEASED.get(definition, {}) | arguments
        definition = pkgutil.resolve_name(definition)
    # A checked argument is never a list, so these are the rules inside a rule.
    arguments = {
        k: _rebuilt(v) if isinstance(v, list) and v[:1] == ["transform"] else v
        for k, v in arguments.items()
    }
    preset = (
        Preset(marks[0], marks[1], Precondition(*marks[2:]) if marks[2:] else None)
        if marks
        else None
    )
    return dataclasses.replace(definition(**arguments), on=_rebuilt(on), preset=preset)


def _public_name(definition: Definition) -> str | Definition:
    """A built-in transform's name as users import it. A user's own has its name already."""
    built_in = definition.__module__.startswith("gradweld.transforms.")
    return f"gradweld:{definition.public_name or definition.__name__}" if built_in else definition


def _interned(thing: Selector | Entry) -> Selector | Entry:
    known = selectors.everything, selectors.vectors, selectors.matrices
    return next((selector for selector in known if selector == thing), thing)
