"""Recipes from data. Every name is looked up in a table, and nothing is imported or evaluated."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

import gradweld
from gradweld import compat, schedules
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Argument, Mark, nearest
from gradweld.recipe.directives import freeze, override
from gradweld.recipe.resolve import Entry
from gradweld.recipe.selectors import ByClassName, Selector, matrices, select, vectors
from gradweld.recipe.transform import Definition, Stage, blamed
from gradweld.transforms.torch_optimizer import torch_optimizer

_SCHEDULES = {name: getattr(schedules, name) for name in schedules.__all__ if name.islower()}
_SCHEDULE_COUNTS = ("warmup", "total", "decay", "every", "at", "per_epoch")
_SELECTOR_KEYS = ("glob", "regex", "class", "and", "or", "not")
_RANKS = {"vectors": vectors, "matrices": matrices}
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null", "~"]),
}
_PREFIX = re.compile(r"^((gw|gradweld|compat|schedules)\.)+")


def from_config(
    config: Any, *, transforms: Mapping[str, Callable[..., Any]] | None = None
) -> list[Entry]:
    """Builds a recipe from what a YAML, JSON or TOML loader returns, or from OmegaConf's nodes.

        from_config([{"clip_norm": 1.0}, {"adamw": {"lr": "3e-4", "betas": [0.9, 0.95]}}])

    `transforms` adds your own by name. docs/config.md has the forms of schedules and selectors.
    """
    known: dict[str, Any] = {
        name: found
        for module in (gradweld, compat)
        for name in module.__all__
        if isinstance(found := getattr(module, name), Definition)
    }
    for name, own in (transforms or {}).items():
        if not (isinstance(own, Definition) or _is_class(own)):
            raise RecipeError(
                f"transforms[{name!r}] must be a function under @gw.rule, @gw.gradient or "
                f"@gw.constraint, not yet called, or a torch optimizer class; got {own!r}"
            )
        known.pop(_find(name, known) or name, None)
        known[name] = own
    return list(_entries(_plain(config), known, "config"))


def _plain(data: Any) -> Any:
    """Dicts and lists. Indexing is what makes OmegaConf resolve an interpolation."""
    if isinstance(data, Mapping):
        return {key: _plain(data[key]) for key in data}
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return [_plain(data[index]) for index in range(len(data))]
    return data


def _entries(data: Any, known: Mapping[str, Definition], where: str) -> Iterator[Entry]:
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _entries(item, known, f"{where}[{index}]")
    elif isinstance(data, str):
        yield from _entries({data: None}, known, where)
    elif isinstance(data, dict):
        own = [name for name, each in known.items() if isinstance(each, Definition)]
        names, previous = [*own, "freeze", "override", "torch_optimizer"], None
        for key, given in data.items():
            if previous and not _find(key, names) and _find(key, _arguments(previous, known)):
                raise RecipeError(
                    f"{where}: {_text(key)!r} is an argument of {previous}, but stands beside it. "
                    f"Indent it under {previous}"
                )
            previous = name = _pick(key, names, "transform", where)
            # A mapping cannot repeat a key, so TOML's [[override]] lists the repeats under one.
            if isinstance(given, list) and given and all(isinstance(g, dict) for g in given):
                for index, each in enumerate(given):
                    yield _entry(name, each, known, f"{where}.{name}[{index}]")
            else:
                yield _entry(name, given, known, f"{where}.{name}")
    elif isinstance(data, Entry):
        yield data
    else:
        raise RecipeError(
            f"{where}: expected a transform's name, a mapping such as {{adamw: {{lr: 1e-3}}}}, "
            f"or a list of these; got {data!r}"
        )


def _arguments(name: str, known: Mapping[str, Definition]) -> dict[str, Argument]:
    on = {"on": Argument("on")}
    if name == "freeze":
        return on | {"stop_gradient": Argument("stop_gradient", False)}
    if name == "torch_optimizer":
        return on | {"optimizer": Argument("optimizer"), "lr": Argument("lr")}
    if name == "override":
        rules = (each for each in known.values() if getattr(each, "stage", None) is Stage.RULE)
        return on | {key: spec for rule in rules for key, spec in rule.arguments.items()}
    return known[name].arguments | on


def _entry(name: str, given: Any, known: Mapping[str, Definition], where: str) -> Entry:
    if name == "torch_optimizer":
        return _torch_optimizer(given, known, where)
    arguments = _arguments(name, known)
    first = next(iter(arguments))
    if not isinstance(given, dict):
        word = _scalar(given)
        given = {} if word is None or word is True else {first: given}
    elif given and not any(_find(key, arguments) for key in given):
        if all(_find(key, _SELECTOR_KEYS if first == "on" else _SCHEDULES) for key in given):
            given = {first: given}

    values: dict[str, Any] = {}
    for key, value in _keyed(given, arguments, "argument", where).items():
        if key != "on":
            values[key] = _value(value, arguments[key], f"{where}.{key}")
        elif _scalar(value) is not None:
            values[key] = _selector(value, f"{where}.on")
    with blamed(where):
        if name != "freeze":
            return override(**values) if name == "override" else known[name](**values)
        if "on" not in values:
            raise RecipeError('it needs a selector, as in freeze: "embed.*"')
        return freeze(**values)


def _torch_optimizer(given: Any, known: Mapping[str, Any], where: str) -> Entry:
    """Its class is one of `torch.optim`, or one that `transforms=` names."""
    classes = {
        name: kind for name, kind in {**vars(torch.optim), **known}.items() if _is_class(kind)
    }
    given = dict(given) if isinstance(given, dict) else {"optimizer": given}
    if (key := next((key for key in given if _find(key, ["optimizer"])), None)) is None:
        raise RecipeError(f"{where}: it needs a class, as in optimizer: NAdam")
    kind = classes[_pick(str(given.pop(key)).removeprefix("torch.optim."), classes, "class", where)]
    own = [*inspect.signature(kind).parameters][1:]
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = _find(key, [*own, "on", "lr_scale", "gather"]) or str(key)
        place = f"{where}.{name}"
        values[name] = (
            _selector(value, place) if name == "on" else _value(value, Argument(name), place)
        )
    with blamed(where):
        return torch_optimizer(kind, **values)


def _is_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, torch.optim.Optimizer)


def _value(data: Any, argument: Argument, where: str) -> Any:
    if isinstance(data, list):
        return tuple(_value(item, argument, f"{where}[{i}]") for i, item in enumerate(data))
    if isinstance(data, dict):
        return data if argument.is_object else _schedule(data, where)
    if argument.is_label and isinstance(data, str | int | float):
        return str(data)
    counts = Mark.AS_GIVEN in argument.marks and type(argument.default) is int
    value = _scalar(data, argument.whole or counts)
    if isinstance(data, str):
        words = [choice for choice in argument.choices or () if isinstance(choice, str)]
        if words and (_find(data, words) or value not in (argument.choices or ())):
            return _pick(data, words, "choice", where)
        if isinstance(argument.default, str) and argument.choices is None:
            return data
    return value


def _scalar(data: Any, whole: bool = False) -> Any:
    if isinstance(data, str):
        word = data.strip().lower()
        if word in _WORDS:
            return _WORDS[word]
        with suppress(ValueError):
            return int(word)
        with suppress(ValueError):
            data = float(word.replace(".inf", "inf"))
    return int(data) if whole and isinstance(data, float) and data.is_integer() else data


def _schedule(data: dict[Any, Any], where: str) -> Any:
    if len(data) != 1:
        raise RecipeError(
            f"{where}: a schedule is one name with its arguments under it, as in "
            f"{{warmup_cosine: {{peak: 3e-4, warmup: 100, total: 10000}}}}; got {data!r}"
        )
    ((key, given),) = data.items()
    name = _pick(key, _SCHEDULES, "schedule", where)
    where, parameters = f"{where}.{name}", inspect.signature(_SCHEDULES[name]).parameters
    required = [key for key, p in parameters.items() if p.default is p.empty]
    if isinstance(given, list) and len(given) <= len(parameters):
        given = dict(zip(parameters, given, strict=False))
    given = _keyed(given, parameters, "argument", where) if isinstance(given, dict) else {}
    if missing := [key for key in required if key not in given]:
        raise RecipeError(f"{where}: it needs {', '.join(missing)}")
    values = {}
    for key, value in given.items():
        number = functools.partial(_scalar, whole=key in _SCHEDULE_COUNTS)
        if key == "schedule" and isinstance(value, dict):
            values[key] = _schedule(value, f"{where}.{key}")
            continue
        values[key] = list(map(number, value)) if isinstance(value, list) else number(value)
    with blamed(where, TypeError):
        return _SCHEDULES[name](**values)


def _selector(data: Any, where: str, kind: str | None = None) -> Selector:
    """`kind` is the key that `data` stands under, which says what its strings are."""
    if isinstance(data, list | dict) and not data:
        raise RecipeError(f"{where}: it is empty, and would select nothing")
    if isinstance(data, list):
        parts = [_selector(item, f"{where}[{i}]", kind) for i, item in enumerate(data)]
        return select(*parts)
    if isinstance(data, dict):
        parts = []
        for key, value in _keyed(data, _SELECTOR_KEYS, "kind of selector", where).items():
            if key == "and" and isinstance(value, list) and value:
                # Only this list is an intersection. One inside it means "any", as elsewhere.
                parts += [_selector(item, f"{where}.and[{i}]") for i, item in enumerate(value)]
            else:
                part = _selector(value, f"{where}.{key}", key)
                parts.append(~part if key == "not" else part)
        return functools.reduce(operator.and_, parts)
    with blamed(where, re.error):
        if not isinstance(data, str):
            return select(data)
        if kind == "regex":
            return select(re.compile(data))
        if kind == "class":
            return ByClassName.of(data)
        rank = None if kind == "glob" else _RANKS.get(_PREFIX.sub("", data.lower()))
        return select(data if rank is None else rank)


def _keyed(data: dict[Any, Any], known: Iterable[str], what: str, where: str) -> dict[str, Any]:
    result = {}
    for key, value in data.items():
        if (name := _pick(key, known, what, where)) in result:
            raise RecipeError(f"{where}: {name} is given twice")
        result[name] = value
    return result


def _text(key: Any) -> str:
    # YAML 1.1 loads the key `on` as True, and a trip through JSON makes that "true".
    return "on" if key is True or key in ("true", "True") else str(key)


def _find(key: Any, known: Iterable[str]) -> str | None:
    def bare(name: str) -> str:
        return re.sub("[-_]", "", _PREFIX.sub("", name.strip().lower()))

    if (text := _text(key)) in known:
        return text
    return next((name for name in known if bare(name) == bare(text)), None)


def _pick(key: Any, known: Iterable[str], what: str, where: str) -> str:
    if (name := _find(key, known)) is None:
        hint = nearest(_text(key).lower(), known)
        raise RecipeError(f"{where}: unknown {what} {_text(key)!r}. The nearest are {hint}")
    return name
