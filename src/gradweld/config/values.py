"""The values of a config's arguments: numbers, choices, schedules and selectors."""

from __future__ import annotations

import inspect
import re
from itertools import pairwise
from typing import Any

from gradweld import schedules
from gradweld.config import words
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Argument, Mark, brief
from gradweld.recipe.selectors import ByClassName, Selector, all_of, matrices, select, vectors
from gradweld.recipe.transform import blamed

SCHEDULES = {name: getattr(schedules, name) for name in schedules.__all__ if name.islower()}
SELECTOR_KEYS = ("glob", "regex", "class", "and", "or", "not")
_COUNTS = ("warmup", "total", "decay", "every", "at", "per_epoch")
_RANKS = {"vectors": vectors, "matrices": matrices}


def value(data: Any, argument: Argument, where: str) -> Any:
    if argument.is_label and isinstance(data, str | int | float):
        return str(data)
    is_text = isinstance(argument.default, str) and argument.choices is None
    data = data if is_text else words.numbers(data, where)
    if isinstance(data, list):
        return tuple(value(item, argument, f"{where}[{i}]") for i, item in enumerate(data))
    if isinstance(data, dict):
        return data if argument.is_object else _schedule(data, where)
    counts = Mark.AS_GIVEN in argument.marks and type(argument.default) is int
    found = words.scalar(data, argument.whole or counts)
    if isinstance(data, str):
        names = [choice for choice in argument.choices or () if isinstance(choice, str)]
        if names and (words.find(data, names) or found not in (argument.choices or ())):
            return words.pick(data, names, "choice", where)
        if is_text:
            return data
    return found


def _schedule(data: dict[Any, Any], where: str) -> Any:
    if len(data := words.rejoined(data, where)) != 1:
        raise RecipeError(
            f"{where}: a schedule is one name with its arguments under it, as in "
            f"{{warmup_cosine: {{peak: 3e-4, warmup: 100, total: 10000}}}}; got {brief(data)}"
        )
    ((key, given),) = data.items()
    name = words.pick(key, SCHEDULES, "schedule", where)
    where, parameters = f"{where}.{name}", inspect.signature(SCHEDULES[name]).parameters
    required = [key for key, p in parameters.items() if p.default is p.empty]
    # The decay of inverse_time is a rate, and that of warmup_stable_decay a count.
    counts = () if name == "inverse_time" else _COUNTS
    if isinstance(given := words.numbers(given, where), list):
        if counts and _may_be_split(given, len(required)):
            raise words.comma(where, f"part of {brief(given)}", ", or give the arguments by name")
        if len(given) > len(parameters):
            raise RecipeError(f"{where}: it takes only {', '.join(parameters)}; got {brief(given)}")
        given = dict(zip(parameters, given, strict=False))
    given = words.keyed(given, parameters, "argument", where) if isinstance(given, dict) else {}
    if missing := [key for key in required if key not in given]:
        raise RecipeError(f"{where}: it needs {', '.join(missing)}")
    values = {}
    for key, each in given.items():
        if key == "schedule" and isinstance(each, dict):
            values[key] = _schedule(each, f"{where}.{key}")
        else:
            values[key] = _of_schedule(each, key in counts, f"{where}.{key}")
    with blamed(where, TypeError):
        return SCHEDULES[name](**values)


def _of_schedule(data: Any, is_count: bool, where: str) -> Any:
    """A number, or a list of them."""
    data = words.numbers(data, where)
    items = [words.scalar(item, is_count) for item in (data if isinstance(data, list) else [data])]
    if is_count:
        for share in (item for item in items if isinstance(item, float) and 0 < item < 1):
            raise RecipeError(
                f"{where}: it counts updates, or epochs with per_epoch, and is no share of the "
                f"run. For {share} of 10_000 updates, write {share * 10_000:.0f}"
            )
        pairs = [pair for pair in pairwise(items) if type(pair[0]) is type(pair[1]) is int]
        if any(a > b for a, b in pairs) and any(_are_groups(*pair) for pair in pairs):
            raise words.comma(where, f"part of {brief(data)}", ", or list the counts in order")
    return items if isinstance(data, list) else items[0]


def _may_be_split(given: list[Any], required: int) -> bool:
    """Whether a schedule's list of arguments could as well hold a count with a thousands comma.

    YAML has cut that in two, which leaves a 0, or a count where an optional rate or factor belongs.
    """
    lower = [b for a, b in pairwise(given[1:]) if _are_groups(a, b)]
    surplus = any(type(item) is int and not 0 < item < 8 for item in given[required:])
    return 0 in lower or (bool(lower) and surplus)


def _are_groups(a: Any, b: Any) -> bool:
    return type(a) is type(b) is int and 0 < a < 1000 and 0 <= b < 1000


def selector(data: Any, where: str, kind: str | None = None) -> Selector:
    """`kind` is the key that `data` stands under, which says what its strings are."""
    if data is None or (isinstance(data, list | dict) and not data):
        raise RecipeError(
            f"{where}: it is empty. Give it a selector, or leave it out to select as usual"
        )
    if isinstance(data, list):
        return select(*(selector(item, f"{where}[{i}]", kind) for i, item in enumerate(data)))
    if isinstance(data, dict):
        parts = []
        for key, each in words.keyed(data, SELECTOR_KEYS, "kind of selector", where).items():
            if key == "and" and isinstance(each, list) and each:
                # Only this list is an intersection. One inside it means "any", as elsewhere.
                parts += [selector(item, f"{where}.and[{i}]") for i, item in enumerate(each)]
            else:
                part = selector(each, f"{where}.{key}", key)
                parts.append(~part if key == "not" else part)
        return all_of(parts)
    # The last two come from a regex with a huge count, or with groups nested too deeply.
    with blamed(where, re.error, OverflowError, RecursionError):
        if not isinstance(data, str):
            return select(data)
        if kind == "regex":
            return select(re.compile(data))
        if kind == "class":
            return ByClassName.of(data)
        rank = None if kind == "glob" else _RANKS.get(words.PREFIX.sub("", data.strip().lower()))
        return select(data if rank is None else rank)
