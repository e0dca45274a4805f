"""The public API as lines of text: one for each exported name and for each member of a class."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

LISTING = Path(__file__).parent / "api.txt"
CORE = [
    "gradweld",
    *(f"gradweld.{name}" for name in ("ops", "optim", "schedules", "compat", "presets", "posthoc")),
]
_OPERATOR = re.compile(
    "__(r?(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)|[lg][te]|neg|abs|invert"
    "|call|getitem|iter|len)__"
)
# Without an underscore, as the package's other modules need them, but no promise to users. A
# class that is named here is handed out by gradweld, and not built by the user.
_INTERNAL = {
    "Optimizer.profile_hook_step",
    "Schedule",
    "Stats",
    "Stats.without_histograms",
    "Value",
    "Value.node",
}


class _Text(str):
    __repr__ = str.__str__


def adapters():
    path = importlib.import_module("gradweld.integrations").__path__
    names = (module.name for module in pkgutil.iter_modules(path))
    return [f"gradweld.integrations.{name}" for name in names if not name.startswith("_")]


def listed(module):
    """The released lines of one module, as a mapping of dotted names to descriptions."""
    lines = (line.split(" ", 2) for line in LISTING.read_text().splitlines() if line[0] != "#")
    return {name: description for home, name, description in lines if home == module}


def current(module):
    module, found = importlib.import_module(module), {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = _describe(value)
        if not (inspect.ismodule(value) or inspect.isroutine(value) or hasattr(value, "stage")):
            found |= {f"{name}.{key}": text for key, text in _members(value, name).items()}
    return found


def breaks(old, new):
    """Why code that was written for the description `old` might fail with `new`, or None."""
    (old_kind, *old_rest), (new_kind, *new_rest) = old.split("(", 1), new.split("(", 1)
    if old_kind != new_kind:
        return f"was {old_kind} and is {new_kind}"
    if not old_rest:
        return None
    before, after = _parameters(old_rest[0]), _parameters(new_rest[0])
    for place, (name, (kind, default)) in enumerate(before.items()):
        if name not in after:
            return f"has lost {name}"
        new_kind, new_default = after[name]
        if new_kind != kind and new_kind != inspect.Parameter.POSITIONAL_OR_KEYWORD:
            return f"takes {name} in another way"
        if kind <= inspect.Parameter.VAR_POSITIONAL and list(after).index(name) != place:
            return f"has moved {name}"
        if default is not inspect.Parameter.empty and new_default != default:
            return f"has changed the default of {name}"
    for name, (kind, default) in after.items():
        starred = kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        if name not in before and default is inspect.Parameter.empty and not starred:
            return f"now needs {name}"
    return None


def _parameters(text):
    signature = inspect.signature(eval(f"lambda {text[:-1]}: None", {"inf": float("inf")}))
    return {name: (p.kind, p.default) for name, p in signature.parameters.items()}


def _describe(value):
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value) and issubclass(value, Exception):
        return next(base for base in value.__mro__ if base.__module__ == "builtins").__name__
    if inspect.isclass(value):
        return "class" + ("" if value.__name__ in _INTERNAL else _signature(value))
    return "function" + _signature(value) if callable(value) else "value"


def _signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _default(p))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _default(parameter):
    plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
    return parameter.default if plain else _Text("...")


def _members(value, name):
    """Those that gradweld defines. What a class inherits from torch or a host is theirs."""
    kind, found = value if inspect.isclass(value) else type(value), {}
    for base in reversed(kind.__mro__):
        # The drop-in classes would only repeat the optimizer's members.
        if not base.__module__.startswith("gradweld") or base.__name__ == "Optimizer" != name:
            continue
        fields = dataclasses.fields(base) if dataclasses.is_dataclass(base) else ()
        for key, member in ({field.name: None for field in fields} | vars(base)).items():
            # torch gives a wrapped `step` to whichever optimizer class is first built.
            if key == "step" and name != "Optimizer" and hasattr(member, "hooked"):
                continue
            # A selector is only combined. Its members are for the recipe.
            public = key[0] != "_" and kind is value and f"{name}.{key}" not in _INTERNAL
            if public or _OPERATOR.fullmatch(key):
                method = inspect.isfunction(member)
                found[key] = "method" + _signature(member) if method else "attribute"
    return found
