"""What a config's names, numbers and tuples mean, as people type them."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from gradweld.config.limits import plain
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import brief, nearest

PREFIX = re.compile(r"^((gw|gradweld|compat|presets|schedules)\.)+")
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null", "~"]),
}
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)+(\.\d*)?([eE][-+]?\d+)?")


def scalar(data: Any, whole: bool = False) -> Any:
    if isinstance(data, str):
        word = data.strip().lower()
        if word in _WORDS:
            return _WORDS[word]
        with suppress(ValueError):
            return int(word)
        with suppress(ValueError):
            data = float(word.replace(".inf", "inf"))
    return int(data) if whole and isinstance(data, float) and data.is_integer() else data


def numbers(data: Any, where: str) -> Any:
    """`data`, with a tuple in Python's form as a list. A comma within a number is refused."""
    if isinstance(data, list) and any(map(_opens, data)):
        # YAML has cut "[(1, 2), (3, 4)]" at its commas.
        if not any(isinstance(item, list | dict) for item in data):
            data = f"[{', '.join(map(str, data))}]"
    if isinstance(data, str):
        if _WITH_COMMA.fullmatch(data.strip()):
            raise comma(where, brief(data))
        if "," in data:
            data = _parsed(data)
    for item in data if isinstance(data, list) else ():
        if isinstance(item, str) and re.fullmatch(r"0\d\d", item):
            raise comma(where, brief(data))
    return data


def comma(where: str, what: str, otherwise: str = "") -> RecipeError:
    return RecipeError(
        f"{where}: {what} looks like a number with a comma in it. Write 200_000 for 200,000, and "
        f"0.5 for 0,5{otherwise}"
    )


def rejoined(data: dict[Any, Any], where: str) -> dict[Any, Any]:
    """Between braces, YAML makes a key without a value of what follows a comma in a value."""
    parts: dict[Any, list[Any]] = {}
    last: list[Any] = [None]
    for key, value in data.items():
        if value is None and _opens(last[0]) and not str(last[-1]).endswith(")"):
            last.append(key)
        elif value is None and type(scalar(key)) in (int, float):
            raise comma(where, f"{brief(last[-1])}, before the key {brief(key)},")
        else:
            last = parts[key] = [value]
    return {
        k: each[0] if len(each) == 1 else ", ".join(map(str, each)) for k, each in parts.items()
    }


def keyed(data: dict[Any, Any], known: Collection[str], what: str, where: str) -> dict[str, Any]:
    result = {}
    for key, value in rejoined(data, where).items():
        if (name := pick(key, known, what, where)) in result:
            raise RecipeError(f"{where}: {name} is given twice")
        result[name] = value
    return result


def text(key: Any) -> str:
    # YAML 1.1 loads the key `on` as True, and a trip through JSON makes that "true".
    if key is True or key in ("true", "True"):
        return "on"
    return key if isinstance(key, str) else brief(key)


def find(key: Any, known: Collection[str]) -> str | None:
    if (given := text(key)) in known:
        return given
    bare = _bare(given)
    return next((name for name in known if _bare(name) == bare), None)


def pick(key: Any, known: Collection[str], what: str, where: str) -> str:
    if (name := find(key, known)) is None:
        hint = nearest(text(key).lower(), known)
        raise RecipeError(f"{where}: unknown {what} {brief(text(key))}. The nearest are {hint}")
    return name


@functools.lru_cache(maxsize=1024)
def _bare(name: str) -> str:
    return re.sub("[-_]", "", PREFIX.sub("", name.strip().lower()))


def _opens(data: Any) -> bool:
    return isinstance(data, str) and data.startswith("(") and not data.endswith(")")


def _parsed(data: str) -> Any:
    """The list of words in "(0.9, 0.95)" or "0.9, 0.95". Any other text stays as it is."""
    listed = data.strip().replace("(", "[").replace(")", "]")
    listed = re.sub(r"[^\s,\[\]]+", r'"\g<0>"', listed if listed[0] == "[" else f"[{listed}]")
    try:
        return plain(json.loads(re.sub(r",\s*\]", "]", listed)))
    except (ValueError, RecursionError):
        return data
