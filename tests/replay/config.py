"""What the translations of all systems share."""

import re
from dataclasses import dataclass, field

_REQUIRED = object()


class Unsupported(ValueError):
    """The file asks for something that has no translation."""


class Config:
    """A file's `config`, which notes what was read so that no key is ignored in silence."""

    def __init__(self, values):
        self._values = {key: value for key, value in values.items() if value is not None}
        self._read = set()
        self._children = []

    def __call__(self, key, default=_REQUIRED):
        self._read.add(key)
        if key not in self._values and default is _REQUIRED:
            raise Unsupported(f"the config lacks {key}")
        return self._values.get(key, default)

    def adopt(self, values):
        """A nested config, whose unread keys count as this one's."""
        self._children.append(Config(values))
        return self._children[-1]

    def section(self, key):
        return None if self(key, None) is None else self.adopt(self(key))

    def unread(self):
        own = [key for key in self._values if key not in self._read]
        return own + [key for child in self._children for key in child.unread()]


@dataclass
class Translation:
    recipe: list
    # Keywords of gw.Optimizer. None of the systems skips a step unless it is told to.
    options: dict = field(default_factory=lambda: {"nonfinite": "ignore"})
    # A rate for each call. A schedule cannot give these, as it counts updates.
    rates: list | None = None
    # Tensors whose record shows a bug of the original.
    ignored: tuple = ()
    # The run was recorded in float64, and not in float32.
    float64: bool = False


def only(names, make, *args, **kwargs):
    """`make(...)` on exactly these names, or nothing for none, as the originals allow that."""
    on = [re.compile(re.escape(name)) for name in names]
    return [make(*args, **kwargs, on=on)] if on else []


def by_update(values):
    """A schedule that reads a list, and holds its last value."""
    return lambda n: values[min(n, len(values) - 1)]


def plain_rate(config):
    """The rate, for a system in which every call is an update."""
    rate = config("learning_rate")
    return by_update(rate) if isinstance(rate, list) else rate


def adam_arguments(config):
    return {"betas": (config("beta1"), config("beta2")), "eps": config("epsilon")}
