"""The names that users meet: what each public module exports, and the members of its classes."""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module
from importlib.util import find_spec

CORE = [
    "gradweld",
    *(
        f"gradweld.{name}"
        for name in ("ops", "linalg", "optim", "schedules", "compat", "presets", "posthoc")
    ),
]
ADAPTERS = [
    f"gradweld.integrations.{module.name}"
    for module in pkgutil.iter_modules(import_module("gradweld.integrations").__path__)
    if not module.name.startswith("_")
]
_OPERATOR = re.compile(
    "__(r?(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)|[lg][te]|neg|abs|invert"
    "|call|getitem|iter|len)__"
)
# Without an underscore, as the package's other modules need them, but not meant for users.
_INTERNAL = {"Optimizer.profile_hook_step", "Stats.without_histograms", "Value.node"}


def is_installed(module):
    return module in CORE or find_spec(module.rpartition(".")[2]) is not None


def names(module):
    for name in module.__all__:
        yield name
        value = getattr(module, name)
        if not (inspect.ismodule(value) or inspect.isroutine(value) or hasattr(value, "stage")):
            yield from (f"{name}.{key}" for key in _members(value, name))


def _members(value, name):
    """Those that gradweld defines. What a class inherits from torch or a host is theirs."""
    kind = value if inspect.isclass(value) else type(value)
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
                yield key
