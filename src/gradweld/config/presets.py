"""A preset that a config names."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch import nn

from gradweld import presets
from gradweld.config import words
from gradweld.config.values import selector
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Argument
from gradweld.recipe.resolve import Entry
from gradweld.recipe.transform import blamed


class NeedsModel(RecipeError):
    """Trainer takes this to mean that it must read the config again when training starts."""


class Bound(NamedTuple):
    """A preset's name, with what the program knows and a file cannot."""

    name: str
    model: nn.Module | None
    steps: int | None

    @property
    def arguments(self) -> dict[str, Argument]:
        _, *keywords = inspect.signature(getattr(presets, self.name)).parameters
        return {key: Argument(key) for key in keywords}

    def entries(self, given: Any, where: str) -> list[Entry]:
        if not isinstance(given, dict):
            word = words.scalar(given)
            given = {} if word is None or word is True else {"steps": given}
        values: dict[str, Any] = {} if self.steps is None else {"steps": self.steps}
        for key, data in words.keyed(given, self.arguments, "argument", where).items():
            place = f"{where}.{key}"
            if key == "hidden":
                values[key] = selector(data, place)
            else:
                values[key] = words.scalar(words.numbers(data, place))
        for key in values.keys() & {"steps", "warmup", "cooldown"}:
            # 1e4 is a count, but 1.0 is the whole run.
            if isinstance(count := values[key], float) and count > 1 and count.is_integer():
                values[key] = int(count)
        if self.model is None:
            raise NeedsModel(f"{where}: a preset needs the model. Pass model= to from_config")
        if "steps" not in values:
            raise RecipeError(
                f"{where}: it needs steps, here or as steps= of from_config. For a run without "
                "an end, write steps: null"
            )
        with blamed(where):
            return getattr(presets, self.name)(self.model, **values)  # type: ignore[no-any-return]
