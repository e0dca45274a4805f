"""Selectors: which parameters a transform acts on."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

import torch
from torch import nn

from gradweld.errors import RecipeError
from gradweld.recipe.parameters import Parameter, clean

On = Union[
    "Selector",
    str,
    re.Pattern[str],
    type[nn.Module],
    Callable[[str, torch.Tensor], bool],
    Sequence["On"],
]


class Selector:
    """A set of parameters. Combine selectors with `&`, `|` and `~`."""

    def matches(self, parameter: Parameter) -> bool:
        raise NotImplementedError

    def leaves(self) -> Iterator[Selector]:
        yield self

    def __and__(self, other: On) -> Selector:
        """The parameters that both sides select."""
        return _Combined("&", (self, select(other)))

    def __or__(self, other: On) -> Selector:
        """The parameters that either side selects."""
        return _Combined("|", (self, select(other)))

    def __rand__(self, other: On) -> Selector:
        """The parameters that both sides select."""
        return select(other) & self

    def __ror__(self, other: On) -> Selector:
        """The parameters that either side selects."""
        return select(other) | self

    def __invert__(self) -> Selector:
        """The parameters that this selector leaves out."""
        return _Not(self)

    def __bool__(self) -> bool:
        raise RecipeError("combine selectors with &, | and ~, not with `and`, `or` and `not`")


def select(*on: On) -> Selector:
    """The parameters that any of the arguments selects.

    An argument is a glob over the whole name (`*` crosses dots), a compiled regex (full match),
    a module class (its own parameters), a predicate `(name, parameter)`, or a list of these.
    Selectors combine with `&`, `|` and `~`.

    The segments that DDP, `torch.compile` and activation checkpointing add are no part of a name. A
    tied weight answers to all its names, and is updated once. A pattern that matches nothing
    raises, and shows the nearest names.

    Names, globs and regexes are looked up by their plain text, so a recipe may have an entry for
    each of thousands of parameters. A predicate is called for every parameter.
    """
    if len(on) != 1:
        return _Combined("|", tuple(map(select, on)))
    (one,) = on
    if isinstance(one, Selector):
        return one
    if isinstance(one, str):
        return ByName(one, re.compile(fnmatch.translate(one)))
    if isinstance(one, re.Pattern):
        return ByName(one.pattern, one)
    if isinstance(one, type) and issubclass(one, nn.Module):
        return ByClass(one)
    if isinstance(one, list | tuple):
        return select(*one)
    if callable(one) and not isinstance(one, nn.Module | type):
        return _ByPredicate(one)
    raise RecipeError(
        "on= takes a glob, a compiled regex, a module class, a predicate (name, parameter) "
        f"or a list of these; got {type(one).__name__}"
    )


def all_of(parts: Sequence[Selector]) -> Selector:
    """As `&` between them, which would nest as deeply as there are parts."""
    return parts[0] if len(parts) == 1 else _Combined("&", tuple(parts))


def named(names: Iterable[str]) -> Selector:
    """The parameters with exactly these names."""
    return select(*(ByName(name, re.compile(re.escape(name))) for name in dict.fromkeys(names)))


def restored(state_dict: Mapping[str, Any]) -> Selector:
    """The parameters that a model's state dict holds, under one of their names and in their shape.

    `gw.freeze(gw.restored(pretrained))` trains only what the checkpoint lacks.
    """
    if not isinstance(state_dict, Mapping):
        raise RecipeError(f"restored: expected a state dict; got {type(state_dict).__name__}")
    shapes = {k: tuple(v.shape) for k, v in state_dict.items() if isinstance(v, torch.Tensor)}
    return _Restored(shapes | dict(zip(clean(list(shapes)), shapes.values(), strict=True)))


@dataclass(frozen=True, repr=False)
class ByName(Selector):
    text: str
    pattern: re.Pattern[str]

    def matches(self, parameter: Parameter) -> bool:
        return any(map(self.pattern.fullmatch, parameter.all_names))

    def __repr__(self) -> str:
        return repr(self.pattern if self.text == self.pattern.pattern else self.text)


class ByClassName(ByName):
    """For configs, which cannot import a class. A name can be misspelt, so each must match."""

    @classmethod
    def of(cls, path: str) -> ByClassName:
        name = path.rpartition(".")[2]
        return cls(name, re.compile(re.escape(name), re.IGNORECASE))

    def matches(self, parameter: Parameter) -> bool:
        bases = (base for owner in parameter.owners for base in owner.__mro__)
        return any(self.pattern.fullmatch(base.__name__) for base in bases)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class ByClass(Selector):
    owner: type

    def matches(self, parameter: Parameter) -> bool:
        return any(issubclass(owner, self.owner) for owner in parameter.owners)

    def __repr__(self) -> str:
        return self.owner.__name__


@dataclass(frozen=True, repr=False)
class _ByPredicate(Selector):
    predicate: Callable[[str, torch.Tensor], bool]

    def matches(self, parameter: Parameter) -> bool:
        return any(self.predicate(name, parameter.tensor) for name in parameter.all_names or [""])

    def __repr__(self) -> str:
        return getattr(self.predicate, "__name__", "<predicate>")


@dataclass(frozen=True, repr=False)
class _ByRank(Selector):
    """Selects by number of dimensions: 0 or 1 for `gw.vectors`, 2 or more for `gw.matrices`."""

    name: str
    ranks: range

    def matches(self, parameter: Parameter) -> bool:
        return parameter.tensor.ndim in self.ranks

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False, eq=False)
class _Restored(Selector):
    shapes: dict[str, tuple[int, ...]]

    def matches(self, parameter: Parameter) -> bool:
        return any(self.shapes.get(name) == parameter.tensor.shape for name in parameter.all_names)

    def __repr__(self) -> str:
        return f"gw.restored(<{len(self.shapes)} tensors>)"


@dataclass(frozen=True, repr=False)
class _Combined(Selector):
    symbol: str
    parts: tuple[Selector, ...]

    def matches(self, parameter: Parameter) -> bool:
        return (all if self.symbol == "&" else any)(p.matches(parameter) for p in self.parts)

    def leaves(self) -> Iterator[Selector]:
        return (leaf for part in self.parts for leaf in part.leaves())

    def __repr__(self) -> str:
        if self.symbol == "|" and all(type(part) is ByName for part in self.parts):
            # Python has no `|` for two strings.
            return f"gw.select({', '.join(map(repr, self.parts))})"
        return "(" + f" {self.symbol} ".join(map(repr, self.parts)) + ")"


@dataclass(frozen=True, repr=False)
class _Not(Selector):
    part: Selector

    def matches(self, parameter: Parameter) -> bool:
        return not self.part.matches(parameter)

    def leaves(self) -> Iterator[Selector]:
        return self.part.leaves()

    def __repr__(self) -> str:
        return f"~{self.part!r}"


everything: Selector = _ByRank("everything", range(2**31))
vectors: Selector = _ByRank("gw.vectors", range(2))
"""The parameters with fewer than two dimensions, such as biases and the gains of norm layers."""
matrices: Selector = _ByRank("gw.matrices", range(2, 2**31))
"""The parameters with two or more dimensions, such as linear, embedding and convolution weights."""
