"""Copying a loader's containers to dicts and lists, within limits of size and nesting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradweld.errors import RecipeError
from gradweld.recipe.arguments import brief

MOST_LEVELS, MOST_VALUES, MOST_CHARACTERS = 64, 1_000_000, 20_000_000


class _Copy(NamedTuple):
    """With its measures as if every alias were written out."""

    data: Any
    levels: int = 0
    values: int = 1
    characters: int = 0


def plain(data: Any) -> Any:
    return _copied(data, 0, {}).data


def _copied(data: Any, level: int, seen: dict[int, tuple[Any, _Copy | None]]) -> _Copy:
    """Each container is read once, so aliases of aliases cost no more than their file."""
    if isinstance(data, str | bytes):
        return _Copy(data, characters=len(data))
    if isinstance(data, int) and data.bit_length() > 64:
        raise RecipeError(f"config: it has a whole number above 2**64: {brief(data)}")
    if not isinstance(data, Mapping | Sequence):
        return _Copy(data)
    if id(data) not in seen:
        _check(_Copy(data, level + 1, len(data)))
        # The container is kept, since a temporary's id could be used again.
        seen[id(data)] = data, None
        seen[id(data)] = data, _of_container(data, level + 1, seen)
    if (copy := seen[id(data)][1]) is None:
        raise RecipeError("config: a list or a mapping contains itself, as through a YAML alias")
    return copy


def _of_container(data: Any, level: int, seen: dict[int, tuple[Any, _Copy | None]]) -> _Copy:
    items, levels, values, characters = {}, 1, 1, 0
    for key in data if isinstance(data, Mapping) else range(len(data)):
        # Indexing is what makes OmegaConf resolve an interpolation.
        item = _copied(data[key], level, seen)
        items[key], levels, values = item.data, max(levels, item.levels + 1), values + item.values
        characters += item.characters + (len(key) if isinstance(key, str) else 0)
        _check(_Copy(data, levels, values, characters))
    copy = items if isinstance(data, Mapping) else list(items.values())
    return _Copy(copy, levels, values, characters)


def _check(copy: _Copy) -> None:
    for found, most, what in (
        (copy.levels, MOST_LEVELS, "levels of nesting"),
        (copy.values, MOST_VALUES, "values"),
        (copy.characters, MOST_CHARACTERS, "characters"),
    ):
        if found > most:
            raise RecipeError(
                f"config: it has more than {most:,} {what}, with each alias written out"
            )
