"""What made a checkpoint: the part of the recipe and of the run that its tensors do not show.

A distributed checkpoint loads exactly the keys that the new optimizer has. Under a key of its own,
this would keep older checkpoints from loading. It is therefore two JSON texts, for the group and
for the run, in a list that every group has had.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.call import View
from gradweld.errors import CheckpointError
from gradweld.params.checkpoint import names
from gradweld.params.ramps import Ramp
from gradweld.params.table import RULE
from gradweld.params.traces import Traces
from gradweld.recipe.chain import Signature
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.transform import Stage, Transform, show, show_call

KEY = "int8"
# In format 1, that list had the names with int8 state, and notes that began so.
_VIEW_NOTE = "the matrices of "
_RARE = "preset", "schedule", "ramp"


class Kind(NamedTuple):
    """What is known of a saved parameter. None stands for unknown."""

    # The keys of its state, without those of int8's scales.
    state: Sequence[str] | None = None
    has_codes: bool = False
    view: str | None = None
    # Those other than the rule.
    transforms: Sequence[str] | None = None
    # Only beside state of unknown structure, from which it cannot be told.
    shape: Sequence[int] | None = None


class GroupOrigin(NamedTuple):
    kinds: Mapping[str, Kind]
    # The rule's values that a group holds only if they are not the default.
    values: Mapping[str, Any]
    # The preset that wrote the rule, and the text of its schedule.
    preset: str | None = None
    schedule: str | None = None
    ramp: Ramp | None = None


class RunOrigin(NamedTuple):
    # The names of the trained parameters. In a pipeline, they are those of one stage.
    trained: Mapping[str, int]
    is_pipeline: bool
    seed: int | None
    average: bool
    applies_lr_scale: bool
    # How far the largest `step` was ahead of the count of updates, as after a warm start.
    extra_steps: int


def group_text(origin: GroupOrigin) -> str:
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(origin.kinds.values()))}
    members = names.folded({name: numbers[kind] for name, kind in origin.kinds.items()})
    kinds = [kind._asdict() for kind in numbers]
    rare = {key: value for key in _RARE if (value := getattr(origin, key))}
    return json.dumps({"kinds": kinds, "names": members, "values": origin.values, **rare})


def run_text(origin: RunOrigin) -> str:
    return json.dumps(origin._replace(trained=names.folded(origin.trained))._asdict())


def read(groups: Sequence[Mapping[str, Any]], format: int) -> tuple[list[GroupOrigin], Any]:
    """Each group's origin, and the run's, which is None in format 1 and for torch's."""
    texts = [group.get(RULE, {}).get(KEY, ()) for group in groups]
    if format < 2:
        return list(map(_from_notes, texts)), None
    # torch may have gone on from the checkpoint, and added a group.
    known = [each for each in texts if each]
    try:
        origins = [_group(each[0]) if each else GroupOrigin({}, {}) for each in texts]
        return origins, _run(known[0][1]) if known else None
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"the checkpoint is damaged: its {RULE} is unreadable") from error


def _group(text: str) -> GroupOrigin:
    found = json.loads(text)
    kinds = [Kind(**kind) for kind in found["kinds"]]
    if not all(isinstance(each, str) for k in kinds for each in (*k.state, *k.transforms)):  # type: ignore[misc]
        raise TypeError
    members = names.unfolded(found["names"])
    preset, schedule, ramp = map(found.get, _RARE)
    if ramp is not None:
        ramp = Ramp(float(ramp[0]), int(ramp[1]), int(ramp[2]), bool(ramp[3]))
        if not (0 <= ramp.rate < math.inf and ramp.start >= 0 and ramp.length > 0):
            raise ValueError
    by_name = {name: kinds[n] for name, n in members.items()}
    return GroupOrigin(by_name, dict(found["values"]), preset, schedule, ramp)


def _run(text: str) -> RunOrigin:
    origin = RunOrigin(**json.loads(text))
    if not (isinstance(origin.seed, int | None) and isinstance(origin.extra_steps, int)):
        raise TypeError
    return origin._replace(trained=names.unfolded(origin.trained))


def _from_notes(notes: Iterable[str]) -> GroupOrigin:
    kinds: dict[str, Kind] = {}
    for note in notes:
        name, _, view = note.removeprefix(_VIEW_NOTE).partition(": ")
        fact: Any = {"view": view} if view else {"has_codes": True}
        kinds[name] = kinds.get(name, Kind())._replace(**fact)
    return GroupOrigin(kinds, {})


class Describer:
    """Describes this optimizer's parameters, in the terms of `Kind`."""

    def __init__(self, recipe: Recipe, traces: Traces) -> None:
        self._recipe, self._traces = recipe, traces
        self.view, self.transforms = functools.cache(self._view), functools.cache(self._transforms)

    def _view(self, signature: Signature) -> str | None:
        """The matrices that its rule works on, if it works on any."""
        views = [state.shaped.view for state in self._traces.states[signature] if state.shaped]
        if not views and signature.ndim > 1:
            roots = (root for p in self._traces.programs_of(signature) for root in p.roots)
            views = [node.attr.view for node in ir.walk(roots) if node.op == "call"]
        return " and ".join(sorted({_view_text(view, signature.ndim) for view in views})) or None

    def _transforms(self, signature: Signature) -> tuple[str, ...]:
        recipe = self._recipe
        others = (recipe.transforms[i] for i, _ in signature.links if i not in recipe.rules)
        acting = [t for t in others if not (t.definition.records or t.definition.gives_view)]
        # The order of averages does not matter.
        averages = [t for t in acting if t.definition.stage is Stage.AVERAGE]
        steps = (t for t in acting if t not in averages)
        return (*map(_transform_text, steps), *sorted(map(_transform_text, averages)))


def _view_text(view: View, ndim: int) -> str:
    given = view._replace(stacked=view.stacked and ndim > 2, flatten=False)._asdict()
    shown = (f"{key}={value}" for key, value in given.items() if value != getattr(View(), key))
    return f"view({', '.join(shown)})"


def _transform_text(transform: Transform) -> str:
    """With the arguments that are constants and not the default."""
    known = transform.definition.arguments
    shown = {
        name: value
        for name, value in transform.arguments.items()
        if not (known[name].is_object or known[name].scheduled(value) or torch.is_tensor(value))
        if show(value) != show(known[name].default)
    }
    return show_call(transform.definition.__name__, shown)
