"""What both presets put around their rules: the clip, and the mark that they are a preset's."""

from dataclasses import replace
from typing import Any

from gradweld.errors import RecipeError
from gradweld.recipe.resolve import Entry
from gradweld.recipe.transform import Precondition, Preset, Stage, Transform
from gradweld.transforms.gradient import clip_norm

_LOW_MEMORY = {"state_dtype": "int8", "update_in_backward": "auto"}


def framed(
    name: str, entries: list[Entry], low_memory: Any, precondition: Precondition | None = None
) -> list[Entry]:
    if not isinstance(low_memory, bool):
        raise RecipeError(f"low_memory must be True or False; got {low_memory!r}")
    preset = Preset(name, _LOW_MEMORY if low_memory else {}, precondition)

    def marked(entry: Entry) -> Entry:
        if isinstance(entry, Transform) and entry.definition.stage >= Stage.RULE:
            return replace(entry, preset=preset)
        return entry

    # A global norm would have to wait for the last gradient.
    return [clip_norm(1.0, per="tensor" if low_memory else "global"), *map(marked, entries)]
