"""The entries of a recipe, from a config's lists and mappings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import gradweld
from gradweld import compat, presets
from gradweld.config.limits import plain
from gradweld.config.presets import Bound
from gradweld.config.values import SCHEDULES, SELECTOR_KEYS, selector, value
from gradweld.config.words import find, keyed, pick, rejoined, scalar, text
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import REQUIRED, Argument, brief
from gradweld.recipe.directives import freeze, override
from gradweld.recipe.resolve import Entry
from gradweld.recipe.transform import Definition, Stage, blamed
from gradweld.transforms.torch_optimizer import torch_optimizer


def from_config(
    config: Any,
    *,
    transforms: Mapping[str, Callable[..., Any]] | None = None,
    model: torch.nn.Module | None = None,
    steps: int | None = None,
) -> list[Entry]:
    """Builds a recipe from what a YAML, JSON or TOML loader returns, or from OmegaConf's nodes.

        from_config([{"clip_norm": 1.0}, {"adamw": {"lr": "3e-4", "betas": [0.9, 0.95]}}])

    `transforms` adds your own by name. A preset, such as `{"finetune": {"layer_decay": 0.9}}`,
    needs `model`, and takes `steps` unless it has its own. The manual has all the forms.
    """
    known: dict[str, Any] = {
        name: found
        for module in (gradweld, compat)
        for name in module.__all__
        if isinstance(found := getattr(module, name), Definition)
    }
    known |= {name: Bound(name, model, steps) for name in presets.__all__}
    for name, own in (transforms or {}).items():
        if not (isinstance(own, Definition) or _is_class(own)):
            raise RecipeError(
                f"transforms[{name!r}] must be a function under @gw.rule, @gw.gradient or "
                f"@gw.constraint, not yet called, or a torch optimizer class; got {own!r}"
            )
        known.pop(find(name, known) or name, None)
        known[name] = own
    return list(_entries(plain(config), known, "config"))


def _entries(data: Any, known: Mapping[str, Any], where: str) -> Iterator[Entry]:
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _entries(item, known, f"{where}[{index}]")
    elif isinstance(data, str):
        yield from _entries({data: None}, known, where)
    elif isinstance(data, dict):
        own = [name for name, each in known.items() if isinstance(each, Definition | Bound)]
        names, previous = [*own, "freeze", "override", "torch_optimizer"], None
        for key, given in rejoined(data, where).items():
            if previous and not find(key, names) and find(key, _arguments(previous, known)):
                raise RecipeError(
                    f"{where}: {text(key)!r} is an argument of {previous}, but stands beside it. "
                    f"Indent it under {previous}"
                )
            previous = name = pick(key, names, "transform", where)
            # A mapping cannot repeat a key, so TOML's [[override]] lists the repeats under one.
            if isinstance(preset := known.get(name), Bound):
                yield from preset.entries(given, f"{where}.{name}")
            elif isinstance(given, list) and given and all(isinstance(g, dict) for g in given):
                for index, each in enumerate(given):
                    yield _entry(name, each, known, f"{where}.{name}[{index}]")
            else:
                yield _entry(name, given, known, f"{where}.{name}")
    elif isinstance(data, Entry):
        yield data
    else:
        raise RecipeError(
            f"{where}: expected a transform's name, a mapping such as {{adamw: {{lr: 1e-3}}}}, "
            f"or a list of these; got {brief(data)}"
        )


def _arguments(name: str, known: Mapping[str, Any]) -> dict[str, Argument]:
    on = {"on": Argument("on")}
    if isinstance(preset := known.get(name), Bound):
        return preset.arguments
    if name == "freeze":
        return on | {"stop_gradient": Argument("stop_gradient", False)}
    if name == "torch_optimizer":
        return on | {"optimizer": Argument("optimizer"), "lr": Argument("lr")}
    if name == "override":
        rules = (each for each in known.values() if getattr(each, "stage", None) is Stage.RULE)
        return on | {key: spec for rule in rules for key, spec in rule.arguments.items()}
    return dict(known[name].arguments) | on


def _entry(name: str, given: Any, known: Mapping[str, Definition], where: str) -> Entry:
    if name == "torch_optimizer":
        return _torch_optimizer(given, known, where)
    arguments = _arguments(name, known)
    first = next(iter(arguments))
    if not isinstance(given, dict):
        word = scalar(given)
        given = {} if word is None or word is True else {first: given}
    elif (given := rejoined(given, where)) and not any(find(key, arguments) for key in given):
        if all(find(key, SELECTOR_KEYS if first == "on" else SCHEDULES) for key in given):
            given = {first: given}

    values: dict[str, Any] = {}
    for key, data in keyed(given, arguments, "argument", where).items():
        if key != "on" and _is_rule(data, arguments[key], known):
            (values[key],) = _entries(data, known, f"{where}.{key}")
        elif key != "on":
            values[key] = value(data, arguments[key], f"{where}.{key}")
        elif data is None or scalar(data) is not None:
            values[key] = selector(data, f"{where}.on")
    with blamed(where):
        if name != "freeze":
            return override(**values) if name == "override" else known[name](**values)
        if "on" not in values:
            raise RecipeError('it needs a selector, as in freeze: "embed.*"')
        return freeze(**values)


def _is_rule(data: Any, argument: Argument, known: Mapping[str, Definition]) -> bool:
    """Whether it gives a rule to an argument that takes no number, as `graft`'s do."""
    names = [data] if isinstance(data, str) else list(data) if isinstance(data, dict) else []
    is_open = argument.default is REQUIRED and argument.range is None and not argument.marks
    name = find(names[0], known) if is_open and len(names) == 1 else None
    return name is not None and getattr(known[name], "stage", None) is Stage.RULE


def _torch_optimizer(given: Any, known: Mapping[str, Any], where: str) -> Entry:
    """Its class is one of `torch.optim`, or one that `transforms=` names."""
    classes = {
        name: kind for name, kind in {**vars(torch.optim), **known}.items() if _is_class(kind)
    }
    given = rejoined(given, where) if isinstance(given, dict) else {"optimizer": given}
    if (key := next((key for key in given if find(key, ["optimizer"])), None)) is None:
        raise RecipeError(f"{where}: it needs a class, as in optimizer: NAdam")
    kind = classes[pick(text(given.pop(key)).removeprefix("torch.optim."), classes, "class", where)]
    own = [*inspect.signature(kind).parameters][1:]
    values: dict[str, Any] = {}
    for key, data in given.items():
        name = find(key, [*own, "on", "lr_scale", "gather"]) or text(key)
        place = f"{where}.{name}"
        values[name] = selector(data, place) if name == "on" else value(data, Argument(name), place)
    with blamed(where):
        return torch_optimizer(kind, **values)


def _is_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, torch.optim.Optimizer)
